//! Streams, each a thread that runs what it is sent in order, and their events.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hal_core::Result;
use hal_core::backend::{self, CommandList, Progress, Work};

use crate::execute::Engine;
use crate::lock;

pub(crate) struct Stream {
    engine: Arc<Engine>,
    partition: Option<u32>,
    /// Started by the first submission, since most programs leave most queues unused.
    thread: Option<(Sender<Batch>, JoinHandle<()>)>,
}

type Submitted = (Arc<CommandList>, Box<[u64]>);
type Batch = (Option<Submitted>, Arc<Event>);

impl Stream {
    pub(crate) fn new(engine: Arc<Engine>, partition: Option<u32>) -> Self {
        Self { engine, partition, thread: None }
    }
}

impl backend::Stream for Stream {
    fn compute_units(&self) -> Option<u32> {
        self.partition
    }

    unsafe fn submit(
        &mut self,
        _: &[Arc<dyn backend::Event>],
        work: Option<&Work<'_>>,
    ) -> Result<Arc<dyn backend::Event>> {
        let work = work.map(|work| (work.commands.clone(), work.table.into()));
        let (sender, _) = match &self.thread {
            Some(thread) => thread,
            None => {
                let ((sender, batches), engine) = (mpsc::channel(), self.engine.clone());
                let builder = thread::Builder::new().name("cpu-queue".into());
                self.thread.insert((sender, builder.spawn(move || run(&engine, batches))?))
            }
        };
        let event = Arc::new(Event::default());
        sender.send((work, event.clone())).expect("panics are caught, so the thread is running");
        Ok(event)
    }
}

fn run(engine: &Engine, batches: Receiver<Batch>) {
    for (work, event) in batches {
        // SAFETY: by the contract of `submit`, the memory is valid until the event is ready.
        let outcome = work
            .iter()
            .try_for_each(|(list, table)| unsafe { engine.run(list, table, &event.mark) });
        drop(work);
        *lock(&event.outcome) = Some(outcome);
        event.ready.notify_all();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The thread is idle and is not this one: hal-core keeps a device open while it has work.
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

#[derive(Default)]
struct Event {
    outcome: Mutex<Option<Result<()>>>,
    ready: Condvar,
    /// That of the command which started last.
    mark: AtomicU64,
}

impl backend::Event for Event {
    fn query(&self) -> Poll<Result<()>> {
        lock(&self.outcome).clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn progress(&self) -> Progress {
        Progress { mark: self.mark.load(Relaxed), marks_all: true }
    }

    fn block(&self, timeout: Duration) -> bool {
        drop(self.ready.wait_timeout_while(lock(&self.outcome), timeout, |it| it.is_none()));
        true
    }
}
