//! One value of a timeline, to wait for.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::Wait;
use super::timeline::{Status, Timeline, Watch, WatchId};
use super::wakeups::Wakeups;
use crate::Result;

/// How long a query waits for the worker that it has asked to drop what finished work held.
const GRACE: Duration = Duration::from_millis(2);

/// A moment to wait for: the end of a submission, or one value of a
/// [`Semaphore`](crate::Semaphore).
///
/// Block on it, `.await` it on any executor, or give it to [`after`](crate::Submission::after).
/// Work runs whether or not anyone waits. Once reached, a timepoint never fails.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// use std::time::Duration;
/// use hal_core::{ErrorKind, Semaphore, Timepoint};
///
/// let never = Semaphore::new();
/// let done = device.queue(0).barrier().send()?;
/// assert_eq!(Timepoint::any([&never.at(1), &done]).wait()?, 1);
/// let timeout = never.at(1).wait_timeout(Duration::from_millis(1));
/// assert_eq!(timeout.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
/// # Ok(()) }
/// ```
#[doc(alias("event", "CUevent", "fence"))]
#[derive(Clone)]
pub struct Timepoint {
    pub(super) timeline: Arc<Timeline>,
    pub(super) value: u64,
}

impl Timepoint {
    /// A timepoint on a timeline of its own.
    pub(crate) fn new() -> Self {
        Self { timeline: Arc::new(Timeline::expecting(1)), value: 1 }
    }

    /// Blocks until the timepoint is reached or fails.
    ///
    /// # Errors
    ///
    /// - The error of the work, or of the semaphore, if that failed.
    /// - `FailedPrecondition` in a host call or destructor that the work is ordered after.
    #[doc(alias = "cuEventSynchronize")]
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), but gives up after `timeout`. The work goes on.
    ///
    /// # Errors
    ///
    /// `DeadlineExceeded`, which says what the work is doing or waiting for; or the error of the work.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.outcome().unwrap_or_else(|| Self::all([self]).wait_timeout(timeout))
    }

    /// The outcome so far. It never waits for the device, and at most 2 ms for the destructors of
    /// what finished work kept alive.
    #[doc(alias = "cuEventQuery")]
    pub fn query(&self) -> Poll<Result<()>> {
        let mut wakeups = Wakeups::default();
        self.advance(&mut wakeups);
        let is_being_released = wakeups.has_handed_over;
        drop(wakeups);
        // Work that the device has finished should read as finished, and most destructors are quick.
        if is_being_released && !cfg!(loom) {
            _ = self.wait_timeout(GRACE);
        }
        self.outcome().map_or(Poll::Pending, Poll::Ready)
    }

    /// A wait that ends when all of `points` are reached, or as soon as one fails.
    pub fn all<'a>(points: impl IntoIterator<Item = &'a Timepoint>) -> Wait<()> {
        Wait::all(points.into_iter().cloned().collect())
    }

    /// A wait that ends when one of `points` is reached, giving its index, or fails.
    pub fn any<'a>(points: impl IntoIterator<Item = &'a Timepoint>) -> Wait<usize> {
        Wait::any(points.into_iter().cloned().collect())
    }

    /// The outcome as last seen, without asking the device.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.timeline.outcome(self.value)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.timeline.is_settled(self.value)
    }

    /// Whether it is settled, or will be with no further signal or submission.
    pub(super) fn is_expected(&self) -> bool {
        self.timeline.is_expected(self.value)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline) && self.value == other.value
    }

    /// Settles a timepoint from [`new`](Self::new) that no job owns.
    pub(crate) fn settle(&self, outcome: &Result<()>) {
        self.timeline.settle(self.value, outcome, &mut Wakeups::default());
    }

    pub(super) fn status(&self, watch: Watch<'_>) -> Status {
        self.timeline.status(self.value, watch)
    }

    pub(super) fn unwatch(&self, id: WatchId) {
        self.timeline.unwatch(self.value, id);
    }

    /// The status, after retiring the promised work if the device has finished it.
    pub(super) fn advance(&self, wakeups: &mut Wakeups) -> Status {
        match self.status(None) {
            Status::Promised(promise) if promise.query().is_ready() => {
                promise.scheduler.retire_through(promise.serial, wakeups);
                self.status(None)
            }
            status => status,
        }
    }
}

impl IntoFuture for Timepoint {
    type Output = Result<()>;
    type IntoFuture = Wait<()>;

    fn into_future(self) -> Wait<()> {
        Wait::all(smallvec::smallvec![self])
    }
}

impl IntoFuture for &Timepoint {
    type Output = Result<()>;
    type IntoFuture = Wait<()>;

    fn into_future(self) -> Wait<()> {
        Timepoint::all([self])
    }
}

impl fmt::Debug for Timepoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of = self.timeline.about.get().map(|about| format!(" of {about}")).unwrap_or_default();
        f.debug_tuple(&format!("Timepoint{of}")).field(&self.outcome()).finish()
    }
}
