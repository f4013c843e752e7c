//! A thread that outlives its one job, to keep what that left in thread-local storage.
//!
//! candle caches uploads by thread, and a graph copies from that cache. On the caller's thread it
//! would be freed when that ends, and otherwise only grow. On a keeper it lives as long as the graph.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use candle_core::{Error, Result, bail};

/// That of a main thread, where the closure may be used to running.
const STACK_SIZE: usize = 8 << 20;

thread_local!(static IS_KEEPER: Cell<bool> = const { Cell::new(false) });

/// The thread ends when this is dropped.
pub(super) struct Keeper {
    release: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    /// Runs `job` on a new thread, and waits for it. Its panic goes on in the caller.
    pub(super) fn run<T: Send + 'static>(
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<(Self, T)> {
        let (report, reported) = mpsc::channel();
        let (release, released) = mpsc::channel();
        let builder = thread::Builder::new().name("hal-candle".into()).stack_size(STACK_SIZE);
        let thread = builder.spawn(move || {
            IS_KEEPER.set(true);
            _ = report.send(catch_unwind(AssertUnwindSafe(job)));
            _ = released.recv();
        })?;
        let keeper = Self { release, thread: Some(thread) };
        let outcome = reported.recv().map_err(Error::wrap)?;
        Ok((keeper, outcome.unwrap_or_else(|panic| resume_unwind(panic))))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        _ = self.release.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Refuses to go on inside a closure that is being recorded.
pub(super) fn check_not_recording() -> Result<()> {
    if IS_KEEPER.get() {
        bail!("a recording cannot be made or called inside another: run the model itself there");
    }
    Ok(())
}
