//! Waiting for timepoints on the host, by blocking or as a future.

use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{fmt, hint, thread};

use smallvec::SmallVec;

use super::Timepoint;
use super::deadlock::{self, Origin};
use super::join::{Join, MAX_WATCHED};
use super::monitor::Urgency;
use super::timeline::{Promise, Status, WatchId};
use super::wakeups::{Wakeups, Watcher};
use crate::trace::{self, Activity};
use crate::{Error, Result, error};

/// How long a waiter keeps its core. Waking a thread costs about this much, so a future spins too.
/// Under loom, nothing may depend on the clock.
const SPIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 25 });
/// How long an eager one then yields between polls. A sleep overshoots by some 60 µs, which is
/// small only beside a wait this long.
const YIELD: Duration = Duration::from_millis(2);
/// The longest it sleeps, and so the longest it takes to see a failure or another signal.
const NAP: Duration = Duration::from_millis(1);

/// A wait for [all](Timepoint::all) or [any](Timepoint::any) of some timepoints.
#[must_use = "a wait does nothing until it is awaited or `wait` is called"]
pub struct Wait<T> {
    points: Points,
    quorum: Quorum,
    output: fn(usize) -> T,
    watching: Option<WatchId>,
    /// Whether it drops what is [slow](crate::util::deferred) to drop itself.
    is_patient: bool,
    /// What `points` stands for, if there were many.
    join: Option<Join>,
}

type Points = SmallVec<[Timepoint; 2]>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Quorum {
    All,
    /// All, where one that has failed counts too.
    AllEnded,
    Any,
}

impl Wait<()> {
    pub(super) fn all(mut points: Points) -> Self {
        let join =
            (points.len() > MAX_WATCHED).then(|| Join::new(points.drain(..), Urgency::Relaxed));
        points.extend(join.as_ref().map(|join| join.done().clone()));
        let mut wait = Self::new(points, Quorum::All, drop);
        wait.join = join;
        wait
    }

    /// A wait for `point`, if there is one, to be reached or to fail.
    pub(super) fn end_of(point: Option<Timepoint>) -> Self {
        Self::new(point.into_iter().collect(), Quorum::AllEnded, drop)
    }
}

impl Wait<usize> {
    pub(super) fn any(points: Points) -> Self {
        Self::new(points, Quorum::Any, |index| index)
    }
}

impl Timepoint {
    /// Blocks, for the host's access to a buffer, until the work is over, whatever its outcome.
    pub(crate) fn wait_for_end(&self) -> Result<()> {
        match self.is_settled() {
            true => Ok(()),
            false => Wait::end_of(Some(self.clone())).block(Duration::MAX, Origin::HostAccess),
        }
    }
}

impl<T> Wait<T> {
    fn new(points: Points, quorum: Quorum, output: fn(usize) -> T) -> Self {
        Self { points, quorum, output, watching: None, is_patient: false, join: None }
    }

    /// Blocks until the wait ends.
    ///
    /// # Errors
    ///
    /// Those of [`Timepoint::wait`], and `InvalidArgument` for any of no timepoints.
    pub fn wait(self) -> Result<T> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), but gives up after `timeout`.
    ///
    /// # Errors
    ///
    /// `DeadlineExceeded`, or the error of the work.
    pub fn wait_timeout(self, timeout: Duration) -> Result<T> {
        self.block(timeout, Origin::User)
    }

    fn block(mut self, timeout: Duration, origin: Origin) -> Result<T> {
        let _span = trace::span(Activity::Wait);
        let start = Instant::now();
        let is_endless = timeout == Duration::MAX && self.quorum != Quorum::Any;
        let may_deadlock = is_endless && deadlock::is_blocking_a_job();
        // It would only wait for a worker to do the same, and waking one takes some 50 µs.
        self.is_patient = is_endless && !may_deadlock;
        // What is held behind this thread changes as it waits, so it looks ever less often.
        let mut next_look = Duration::ZERO;
        loop {
            let promise = match self.check() {
                Break(outcome) => return outcome,
                Continue(promise) => promise,
            };
            let waited = start.elapsed();
            let Some(mut left) = timeout.checked_sub(waited) else {
                return Err(self.timed_out(timeout));
            };
            if may_deadlock {
                if waited >= next_look {
                    deadlock::check(&self.points, origin)?;
                    next_look = 2 * waited + NAP;
                }
                left = next_look - waited;
            }
            match promise {
                Some(_) if waited < SPIN => hint::spin_loop(),
                Some(promise) if promise.block(waited, left) => {}
                Some(_) => match nap(waited, Urgency::Eager) {
                    None => thread::yield_now(),
                    Some(nap) => thread::sleep(nap.min(left)),
                },
                None => {
                    self.watch(Arc::new(Unpark(thread::current())).into(), Urgency::Eager);
                    if let Break(outcome) = self.check() {
                        return outcome;
                    }
                    thread::park_timeout(left);
                }
            }
        }
    }

    #[cold]
    fn timed_out(&self, timeout: Duration) -> Error {
        let mut points = self.join.iter().flat_map(Join::points).chain(&self.points);
        let error = error!(DeadlineExceeded, "still waiting after {timeout:?}");
        match points.find(|point| !point.is_settled()) {
            Some(point) => error.with_note(|| point.explain()),
            None => error,
        }
    }

    /// The outcome, or else the promise that must be kept before the wait can succeed, if any.
    fn check(&self) -> ControlFlow<Result<T>, Option<Arc<Promise>>> {
        let mut wakeups = Wakeups::default();
        wakeups.is_patient = self.is_patient;
        let mut first_unsettled = None;
        for (index, point) in self.points.iter().enumerate() {
            match (point.advance(&mut wakeups), self.quorum) {
                (Status::Settled(_), Quorum::AllEnded) | (Status::Settled(Ok(())), Quorum::All) => {
                }
                (Status::Settled(outcome), _) => {
                    return Break(outcome.map(|()| (self.output)(index)));
                }
                (unsettled, _) => _ = first_unsettled.get_or_insert(unsettled),
            }
        }
        match (first_unsettled, self.quorum) {
            (None, Quorum::Any) => Break(Err(error!(InvalidArgument, "`any` needs a timepoint"))),
            (None, _) => Break(Ok((self.output)(0))),
            (Some(Status::Promised(promise)), Quorum::All | Quorum::AllEnded) => {
                Continue(Some(promise))
            }
            (Some(_), _) => Continue(None),
        }
    }

    /// Has `waker` woken on any change. The caller must [`check`](Self::check) again afterwards.
    fn watch(&mut self, waker: Waker, urgency: Urgency) {
        let id = *self.watching.get_or_insert_with(WatchId::new);
        let watcher = Watcher::Task(waker);
        for point in &self.points {
            if let Status::Promised(promise) = point.status(Some((id, &watcher))) {
                promise.ask_monitor(urgency);
            }
        }
    }
}

impl<T> Future for Wait<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let start = Instant::now();
        loop {
            match self.check() {
                Break(outcome) => return Poll::Ready(outcome),
                Continue(Some(_)) if self.watching.is_none() && start.elapsed() < SPIN => {}
                Continue(_) => break,
            }
        }
        self.watch(context.waker().clone(), Urgency::Relaxed);
        self.check().break_value().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Wait<T> {
    fn drop(&mut self) {
        if let Some(id) = self.watching {
            self.points.iter().for_each(|point| point.unwatch(id));
        }
    }
}

impl<T> fmt::Debug for Wait<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wait").field(&self.quorum).field(&self.points).finish()
    }
}

/// How long a thread that has polled for `waited` sleeps before it polls again, if at all.
pub(super) fn nap(waited: Duration, urgency: Urgency) -> Option<Duration> {
    match urgency {
        Urgency::Eager => (waited >= YIELD).then(|| (waited / 256).min(NAP)),
        Urgency::Relaxed => (waited >= SPIN).then(|| (waited / 32).min(NAP)),
    }
}

impl Promise {
    /// Sleeps on the event for at most `left`, if the backend can and that is worth it by now.
    pub(super) fn block(&self, waited: Duration, left: Duration) -> bool {
        // An event that is ready would return at once, for as long as its job is being released.
        let block = || self.event.query().is_pending() && self.event.block(left.min(NAP));
        waited >= SPIN && self.scheduler.device.guard(block).unwrap_or(false)
    }
}

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
