//! A device's threads, for whatever a caller must not be kept waiting by.
//!
//! A task gets an idle thread, or else a new one, so no task ever waits for another. Their number
//! is bounded by their sources: a few for each queue, and one for the pools.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::util::panics::catch_panic;
use crate::{Error, Result, error};

type Task = Box<dyn FnOnce() + Send>;

thread_local!(static IS_WORKER: Cell<bool> = const { Cell::new(false) });

#[derive(Default)]
pub(crate) struct Workers {
    state: Mutex<State>,
    /// Tells an idle thread of a task.
    new_task: Condvar,
    /// Cuts [`sleep`](Self::sleep) short.
    closing: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    threads: Vec<JoinHandle<()>>,
    idle: usize,
    is_closed: bool,
}

impl Workers {
    /// Runs `task` on another thread, or on this one if the system has no more.
    pub(crate) fn run(self: &Arc<Self>, task: impl FnOnce() + Send + 'static) {
        if let Err((task, _)) = self.hand_over(Box::new(task)) {
            task();
        }
    }

    /// Runs a `task` that may last as long as the device on another thread.
    pub(crate) fn start(self: &Arc<Self>, task: impl FnOnce() + Send + 'static) -> Result<()> {
        self.hand_over(Box::new(task)).map_err(|(_, error)| error)
    }

    fn hand_over(self: &Arc<Self>, task: Task) -> Result<(), (Task, Error)> {
        let mut state = self.state();
        // loom's models have no threads but their own, which call `run_waiting`.
        if state.idle <= state.tasks.len() && !cfg!(loom) {
            let workers = self.clone();
            match thread::Builder::new().name("hal-worker".into()).spawn(move || workers.work()) {
                Ok(thread) => state.threads.push(thread),
                Err(why) => {
                    return Err((task, error!(ResourceExhausted, "cannot start a thread: {why}")));
                }
            }
            state.idle += 1;
        }
        state.tasks.push_back(task);
        drop(state);
        self.new_task.notify_one();
        Ok(())
    }

    fn work(&self) {
        IS_WORKER.set(true);
        let mut state = self.state();
        loop {
            if let Some(task) = state.tasks.pop_front() {
                state.idle -= 1;
                drop(state);
                catch_panic(task);
                state = self.state();
                state.idle += 1;
            } else if state.is_closed {
                state.idle -= 1;
                return;
            } else {
                state = self.new_task.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    /// Lets a task wait for `duration`, and says whether the device is still open.
    pub(crate) fn sleep(&self, duration: Duration) -> bool {
        let woken = self.closing.wait_timeout_while(self.state(), duration, |it| !it.is_closed);
        !woken.unwrap_or_else(PoisonError::into_inner).0.is_closed
    }

    /// Ends the threads, once their tasks have returned.
    pub(crate) fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.new_task.notify_all();
        self.closing.notify_all();
        // Joining leaves no thread inside the driver as the process exits. A worker that releases
        // a device's last job must not join: it could be waiting for itself.
        if !IS_WORKER.get() {
            threads.into_iter().for_each(|thread| _ = thread.join());
        }
    }

    /// Runs one task, if there is one.
    #[cfg(all(test, loom))]
    pub(crate) fn run_waiting(&self) -> bool {
        let task = self.state().tasks.pop_front();
        task.map(|task| task()).is_some()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
