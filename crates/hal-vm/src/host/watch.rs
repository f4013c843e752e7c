//! Ends a call that has run out of time or been stopped, whether it computes or waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use hal_core::{ErrorKind, Result, Timepoint, ensure};

/// How often a waiting call checks whether it has been stopped.
const INTERVAL: Duration = Duration::from_millis(20);

/// Stops a [`Model`](crate::Model)'s call from another thread.
///
/// ```
/// # use hal_vm::Module;
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/endless.vmfb");
/// # let mut model = unsafe { Module::open(path)?.load(&device)? };
/// let stopper = model.stopper();
/// let call = std::thread::spawn(move || model.call("spin", &[]));
/// while !call.is_finished() {
///     stopper.stop();
///     std::thread::yield_now();
/// }
/// assert_eq!(call.join().unwrap().unwrap_err().kind(), hal_core::ErrorKind::Cancelled);
/// # Ok(()) }
/// ```
#[doc(alias("cancel", "interrupt"))]
#[derive(Clone, Debug)]
pub struct Stopper(Arc<AtomicBool>);

impl Stopper {
    /// Fails the call that is running now, if there is one, with `Cancelled`.
    ///
    /// What it has submitted still runs: nothing can stop a kernel.
    pub fn stop(&self) {
        self.0.store(true, Relaxed);
    }
}

pub(crate) struct Watch {
    pub(crate) timeout: Option<Duration>,
    deadline: Option<Instant>,
    is_stopped: Arc<AtomicBool>,
}

impl Watch {
    pub(super) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, deadline: None, is_stopped: Arc::default() }
    }

    pub(crate) fn stopper(&self) -> Stopper {
        Stopper(self.is_stopped.clone())
    }

    /// Begins a call.
    pub(crate) fn start(&mut self) {
        self.is_stopped.store(false, Relaxed);
        self.deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    /// Fails if the call must end.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(!self.is_stopped.load(Relaxed), Cancelled, "it was stopped");
        if let Some((timeout, deadline)) = self.timeout.zip(self.deadline) {
            ensure!(Instant::now() < deadline, DeadlineExceeded, "it took over {timeout:?}");
        }
        Ok(())
    }

    /// Waits for `points`, and fails if they do or the call must end.
    pub(super) fn wait(&self, points: &[Timepoint]) -> Result<()> {
        while self.poll(points, INTERVAL)?.is_pending() {}
        Ok(())
    }

    /// Waits until `point` is reached or has failed.
    pub(super) fn settle(&self, point: &Timepoint) -> Result<()> {
        let outcome = self.wait(std::slice::from_ref(point));
        if point.query().is_ready() { Ok(()) } else { outcome }
    }

    /// Like [`wait`](Self::wait), but only for a short while, and at most for `limit`.
    pub(super) fn poll(&self, points: &[Timepoint], limit: Duration) -> Result<Poll<()>> {
        let left = self.deadline.map_or(limit, |it| it.saturating_duration_since(Instant::now()));
        match Timepoint::all(points).wait_timeout(INTERVAL.min(limit).min(left)) {
            Err(error) if error.kind() == ErrorKind::DeadlineExceeded => {}
            outcome => return outcome.map(Poll::Ready),
        }
        // That error may also be one that the work itself failed with.
        for point in points {
            _ = point.query()?;
        }
        self.check().map(|()| Poll::Pending)
    }
}
