//! What is kept of a submission for those who ask about it, and cancelling it.

use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::held::Held;
use super::parked::Parked;
use super::wakeups::{Wakeups, Watcher};
use super::{Scheduler, Timepoint};
use crate::util::name::Name;
use crate::util::sync::AtomicU64;
use crate::{Error, Result, error};

/// It lives in the timeline of the submission's own timepoint.
pub(super) struct About {
    pub(super) scheduler: Weak<Scheduler>,
    /// Its place among those sent to its queue, from 1.
    pub(super) number: u64,
    pub(super) sent: Instant,
    pub(super) title: Title,
    phase: AtomicU64,
}

/// What the user calls a submission.
#[derive(Clone, Default)]
pub(crate) struct Title {
    pub(crate) label: Name,
    /// Such as "fill" or "command buffer".
    pub(crate) kind: &'static str,
    /// The command buffer's label.
    pub(crate) commands: Name,
}

const WAITING: u64 = 0;
const STARTED: u64 = 1;
const CANCELLED: u64 = 2;

/// An unfinished submission that did not go straight to the stream.
#[derive(Clone)]
pub(super) struct Listed {
    pub(super) done: Timepoint,
    pub(super) is_ordered: bool,
    pub(super) place: Whereabouts,
}

#[derive(Clone)]
pub(super) enum Whereabouts {
    /// With the thread that sends it, or with the queue's host thread.
    InHand,
    Parked(Weak<Parked>),
    Held(Weak<Held>),
}

impl Title {
    /// Puts the labels that there are before `error`.
    pub(crate) fn blame(&self, scheduler: &Scheduler, error: Error) -> Error {
        let error = self.label.blame("submission", self.commands.blame("command buffer", error));
        scheduler.label.get().blame("queue", error)
    }
}

impl About {
    pub(super) fn new(scheduler: &Arc<Scheduler>, number: u64, title: Title) -> Self {
        let scheduler = Arc::downgrade(scheduler);
        Self { scheduler, number, sent: Instant::now(), title, phase: AtomicU64::new(WAITING) }
    }

    /// Ends the time in which it can be cancelled, unless it has been.
    pub(super) fn start(&self) -> Result<()> {
        _ = self.phase.compare_exchange(WAITING, STARTED, AcqRel, Acquire);
        self.check()
    }

    pub(super) fn has_started(&self) -> bool {
        self.phase.load(Acquire) == STARTED
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.phase.load(Acquire) {
            CANCELLED => Err(error!(Cancelled, "{self} was cancelled")),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for About {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Title { label, kind, commands } = &self.title;
        write!(f, "submission {}{label} ({kind}{commands})", self.number)?;
        self.scheduler.upgrade().map_or(Ok(()), |queue| write!(f, " on {queue}"))
    }
}

impl Timepoint {
    /// Cancels the submission whose end this is, and returns whether that was in time.
    ///
    /// If so, none of it runs. It fails as [`Cancelled`](crate::ErrorKind::Cancelled) when its turn
    /// comes, and that spreads like any failure. A submission is past cancelling once the device has
    /// it, which is usually at once: see [`Submission::cancellable`](crate::Submission::cancellable).
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let (buffer, never) = (device.allocate(4)?, hal_core::Semaphore::new());
    /// let filled = device.queue(0).fill(&buffer, 7u32).after(&never.at(1)).send()?;
    /// assert!(filled.cancel());
    /// assert_eq!(filled.wait().unwrap_err().kind(), hal_core::ErrorKind::Cancelled);
    /// # Ok(()) }
    /// ```
    pub fn cancel(&self) -> bool {
        let Some(about) = self.timeline.about.get() else { return false };
        if about.phase.compare_exchange(WAITING, CANCELLED, AcqRel, Acquire) == Err(STARTED) {
            return false;
        }
        // A job that is between two places looks at its phase when it gets to the next.
        let listed =
            about.scheduler.upgrade().and_then(|it| it.listed.lock().get(&about.number).cloned());
        let watcher = match listed.map(|it| it.place) {
            Some(Whereabouts::Parked(parked)) => parked.upgrade().map(Watcher::Parked),
            Some(Whereabouts::Held(held)) => held.upgrade().map(|it| Watcher::Dependent(it)),
            _ => None,
        };
        watcher.into_iter().for_each(|it| Wakeups::default().push(it));
        true
    }
}
