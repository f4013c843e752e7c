//! The right to raise a timeline.
//!
//! A semaphore's timeline counts its *signallers*: the handles, and the jobs that will raise it. A
//! held job that is itself behind a value of the semaphore, its *gate*, does not count until that
//! value is reached. When none is left, the timeline fails.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::timeline::{Status, Timeline, WatchId};
use super::wakeups::Wakeups;
use super::{Job, Timepoint};
use crate::util::name::Name;
use crate::{Error, Result, ensure, error};

/// How many semaphores a held job remembers that it is behind, so that holding takes constant time.
const MAX_GATES: usize = 4;

/// A 64-bit timeline that starts at 0 and only rises. It belongs to no device.
///
/// The host or any queue may signal it or wait for it, in either order. When the last handle is
/// dropped and no submission is left to signal it, other than those that are waiting for it, the
/// values it never reached fail as [`Cancelled`](crate::ErrorKind::Cancelled).
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let buffer = device.allocate(8)?;
/// let gate = hal_core::Semaphore::new();
/// let filled = device.queue(0).fill(&buffer, 7u32).after(&gate.at(1)).send()?;
/// assert!(filled.query().is_pending());
/// gate.signal(1)?;
/// filled.wait()?;
/// # Ok(()) }
/// ```
pub struct Semaphore(Arc<Timeline>);

impl Semaphore {
    /// A semaphore at 0.
    pub fn new() -> Self {
        Self(join_signallers(&Arc::default()))
    }

    /// Names it in errors and snapshots, for all its handles.
    #[must_use]
    pub fn with_label(self, label: &str) -> Self {
        self.0.set_label(Name::new(label));
        self
    }

    /// The moment at which this semaphore reaches `value` or more.
    pub fn at(&self, value: u64) -> Timepoint {
        Timepoint { timeline: self.0.clone(), value }
    }

    /// The value now.
    ///
    /// # Errors
    ///
    /// Its failure, if it has failed.
    pub fn value(&self) -> Result<u64> {
        let timeline = &self.0;
        let mut wakeups = Wakeups::default();
        while let Some(next) = timeline.value().checked_add(1)
            && let Status::Settled(Ok(())) = self.at(next).advance(&mut wakeups)
            && wakeups.spend(1)
        {}
        timeline.failure().map_or(Ok(timeline.value()), |failure| Err(failure.clone()))
    }

    /// Raises the semaphore to `value`, and starts the work that was waiting for that.
    ///
    /// # Errors
    ///
    /// Its failure if it has failed, and `InvalidArgument` if it is already past `value`.
    pub fn signal(&self, value: u64) -> Result<()> {
        self.0.failure().cloned().map_or(Ok(()), Err)?;
        let now = self.0.value();
        ensure!(value >= now, InvalidArgument, "a semaphore at {now} cannot go back to {value}");
        self.0.signal(value, &mut Wakeups::default());
        Ok(())
    }

    /// Fails every value not yet reached, and all that waits for them. The first failure stays.
    pub fn fail(&self, error: Error) {
        self.0.fail(error, &mut Wakeups::default());
    }
}

impl Default for Semaphore {
    fn default() -> Self {
        Self::new()
    }
}

impl Clone for Semaphore {
    fn clone(&self) -> Self {
        Self(join_signallers(&self.0))
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        leave_signallers(&self.0, &mut Wakeups::default());
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(&format!("Semaphore{}", self.0.label()))
            .field(&self.0.value())
            .field(&self.0.failure())
            .finish()
    }
}

/// A job's duty to raise a semaphore.
pub(super) struct Signal {
    pub(super) point: Timepoint,
    state: State,
}

enum State {
    Counted,
    /// Not counted until the semaphore reaches this value.
    Blocked(u64, WatchId),
    Left,
}

impl Signal {
    pub(super) fn new(semaphore: &Semaphore, value: u64) -> Self {
        let point = Timepoint { timeline: join_signallers(&semaphore.0), value };
        Self { point, state: State::Counted }
    }

    pub(super) fn settle(&mut self, outcome: &Result<()>, wakeups: &mut Wakeups) {
        self.point.timeline.settle(self.point.value, outcome, wakeups);
        self.leave(wakeups);
    }

    fn leave(&mut self, wakeups: &mut Wakeups) {
        let timeline = &self.point.timeline;
        match std::mem::replace(&mut self.state, State::Left) {
            State::Left => {}
            State::Blocked(value, id) if timeline.forget_blocked(value, id) => {}
            State::Blocked(..) | State::Counted => leave_signallers(timeline, wakeups),
        }
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        self.leave(&mut Wakeups::default());
    }
}

/// Finds the gates of a `job` that is about to be held, and blocks its signals of their semaphores.
pub(super) fn note_gates(job: &mut Job, wakeups: &mut Wakeups) {
    let mut gates = Vec::<Timepoint>::new();
    for point in job.needs.points().filter(|point| !point.is_settled()) {
        let is_semaphore = point.timeline.signallers.load(Ordering::Relaxed) > 0;
        let found = if is_semaphore { vec![point.clone()] } else { point.timeline.gates() };
        for gate in found.into_iter().filter(|gate| !gate.is_settled()) {
            let is_full = gates.len() == MAX_GATES;
            match gates.iter_mut().find(|known| Arc::ptr_eq(&known.timeline, &gate.timeline)) {
                Some(known) => known.value = known.value.max(gate.value),
                None if !is_full => gates.push(gate),
                None => {}
            }
        }
    }
    for signal in &mut job.signals {
        let timeline = &signal.point.timeline;
        let id = WatchId::new();
        if let Some(gate) = gates.iter().find(|gate| Arc::ptr_eq(&gate.timeline, timeline))
            && timeline.block(gate.value, id)
        {
            leave_signallers(timeline, wakeups);
            signal.state = State::Blocked(gate.value, id);
        }
    }
    if !gates.is_empty() {
        job.done.timeline.set_gates(gates);
    }
}

fn join_signallers(timeline: &Arc<Timeline>) -> Arc<Timeline> {
    timeline.signallers.fetch_add(1, Ordering::Relaxed);
    timeline.clone()
}

fn leave_signallers(timeline: &Arc<Timeline>, wakeups: &mut Wakeups) {
    let was_last = timeline.signallers.fetch_sub(1, Ordering::AcqRel) == 1;
    // With no other reference there is no timepoint, and none can be made now.
    if was_last && Arc::strong_count(timeline) > 1 {
        let error = error!(
            Cancelled,
            "a semaphore{} was dropped at value {}",
            timeline.label(),
            timeline.value()
        );
        timeline.fail(error, wakeups);
    }
}
