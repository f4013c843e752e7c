//! What a job waits for, and whether its stream can do the waiting.

use std::sync::Arc;

use smallvec::SmallVec;

use super::join::{Join, MAX_WATCHED};
use super::monitor::Urgency;
use super::timeline::{Promise, Status, Watch, WatchId};
use super::wakeups::Wakeups;
use super::{QueueId, Scheduler, Timepoint};
use crate::backend::{Event, Stream};
use crate::{Error, Result};

/// What a job needs of a timepoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// To run after it, and to fail if it fails.
    Success,
    /// To run after it, whatever its outcome.
    Order,
    /// The same, and to finish after it even if the job fails without running.
    StrictOrder,
    /// Like `StrictOrder`, for work of another queue that touches the same bytes.
    Conflict,
    /// The host must have seen it settle.
    Settled,
}

#[derive(Default)]
pub(crate) struct Needs {
    /// Those of [`Need::Success`]. Any may fail at any time, so all are looked at each time.
    inputs: SmallVec<[Timepoint; 1]>,
    /// The rest, which are met from first to last.
    others: SmallVec<[(Timepoint, Need); 2]>,
    /// How many of `others` are met.
    met: usize,
    /// What the stream must wait for on account of those, and of the inputs.
    events: Events,
    join: Option<Box<Join>>,
    /// While the job is parked, the points that were not expected when last looked at.
    unexpected: Vec<Timepoint>,
    /// The stream is to wait for nothing: the host must see everything settle first.
    is_on_host: bool,
    /// The job has had to wait for a conflict that none of its inputs covers.
    pub(super) has_added_wait: bool,
}

/// For each other stream that a job follows, the latest event to wait for.
#[derive(Default)]
struct Events {
    events: SmallVec<[Arc<dyn Event>; 1]>,
    /// The queue and the serial number of each.
    sources: SmallVec<[(QueueId, u64); 1]>,
}

pub(super) enum Readiness {
    /// The job can be issued, behind its [events](Needs::take_events).
    Ready,
    Waiting,
    InputFailed(Error),
}

/// The stream that a job is for, and its scheduler. A host call or a failed job has none.
pub(super) type Target<'a> = Option<(&'a Arc<Scheduler>, &'a dyn Stream)>;

impl Need {
    fn is_strict(self) -> bool {
        matches!(self, Self::StrictOrder | Self::Conflict)
    }
}

impl Needs {
    pub(crate) fn push(&mut self, point: Timepoint, need: Need) {
        match need {
            Need::Success => self.inputs.push(point),
            // One job often conflicts with another over many buffers.
            _ if self.others.last().is_some_and(|it| it.0.is(&point) && it.1 == need) => {}
            _ => self.others.push((point, need)),
        }
    }

    /// Puts a job behind the `previous` one of its queue. If that `is_issued`, the stream's own
    /// order does that.
    pub(super) fn follow(&mut self, previous: Timepoint, is_issued: bool) {
        // It goes first: it is the likeliest to hold the job up, which then looks at no other.
        self.others.insert(0, (previous, Need::StrictOrder));
        self.met = usize::from(is_issued && !self.is_on_host);
    }

    /// Replaces many inputs by one that stands for them.
    pub(super) fn join_many_inputs(&mut self) {
        if self.inputs.len() > MAX_WATCHED {
            let join = Join::new(self.inputs.drain(..), Urgency::Eager);
            self.inputs.push(join.done().clone());
            self.join = Some(Box::new(join));
        }
    }

    pub(super) fn points(&self) -> impl Iterator<Item = &Timepoint> {
        let joined = self.join.iter().flat_map(|join| join.points());
        self.inputs.iter().chain(joined).chain(self.others.iter().map(|(point, _)| point))
    }

    /// Notes the points that are not expected yet, and returns whether there are any.
    pub(super) fn find_unexpected(&mut self) -> bool {
        let are_expected = self.join.is_none()
            && self.inputs.iter().all(Timepoint::is_expected)
            && self.others.iter().all(|(point, _)| point.is_expected());
        if !are_expected {
            self.unexpected = self.points().filter(|it| !it.is_expected()).cloned().collect();
        }
        !self.unexpected.is_empty()
    }

    /// Whether those points are all expected by now. If not, `watch` is woken when they may be.
    pub(super) fn are_expected(&mut self, watch: Watch<'_>) -> bool {
        while let Some(point) = self.unexpected.last() {
            point.status(watch);
            if !point.is_expected() {
                return false;
            }
            watch.inspect(|(id, _)| point.unwatch(*id));
            self.unexpected.pop();
        }
        watch.inspect(|(id, _)| self.unwatch(*id));
        true
    }

    /// The error of an input that has failed. Without one, `watch` is woken when one changes.
    pub(super) fn check(&self, watch: Watch<'_>) -> Result<()> {
        self.inputs.iter().try_for_each(|input| match input.status(watch) {
            Status::Settled(outcome) => outcome,
            _ => Ok(()),
        })
    }

    /// Looks at the needs. While the job must wait, `watch` is woken when that may have changed.
    pub(super) fn readiness(&mut self, target: Target<'_>, watch: Watch<'_>) -> Readiness {
        let target = target.filter(|_| !self.is_on_host);
        let mut is_ready = true;
        for input in &self.inputs {
            match input.status(watch) {
                Status::Settled(Err(error)) => return Readiness::InputFailed(error),
                status => is_ready &= self.events.meet(status, Need::Success, target).is_some(),
            }
        }
        while is_ready && let Some((point, need)) = self.others.get(self.met) {
            let met = self.events.meet(point.status(watch), *need, target);
            self.has_added_wait |= *need == Need::Conflict && met != Some(Met::Already);
            is_ready = met.is_some();
            if is_ready {
                watch.inspect(|(id, _)| point.unwatch(*id));
                self.met += 1;
            }
        }
        if !is_ready {
            return Readiness::Waiting;
        }
        watch.inspect(|(id, _)| self.unwatch(*id));
        Readiness::Ready
    }

    /// The events of other streams that a ready job's stream must wait for.
    pub(super) fn take_events(&mut self) -> SmallVec<[Arc<dyn Event>; 1]> {
        self.events.sources.clear();
        std::mem::take(&mut self.events.events)
    }

    /// Has the host wait for all that the stream could, and returns whether that is a change.
    pub(super) fn move_to_host(&mut self) -> bool {
        self.met = 0;
        self.events = Events::default();
        !std::mem::replace(&mut self.is_on_host, true)
    }

    /// Whether the outcome of all that an issued job must finish after is known. Its stream has
    /// waited for that work, but only retiring it tells whether it succeeded.
    pub(super) fn advance(&mut self, has_failed: bool, wakeups: &mut Wakeups) -> bool {
        let mut is_known = |point: &Timepoint| {
            point.is_settled() || matches!(point.advance(wakeups), Status::Settled(_))
        };
        while let Some((point, need)) = self.others.last() {
            if *need == Need::Conflict && !is_known(point) {
                return false;
            }
            self.others.pop();
        }
        has_failed || self.inputs.iter().all(is_known)
    }

    /// The first error among the inputs that have settled.
    pub(super) fn outcome(&self) -> Result<()> {
        self.inputs.iter().try_for_each(|input| input.outcome().unwrap_or(Ok(())))
    }

    /// Leaves only what a failed job must still wait for.
    pub(super) fn fail(&mut self, watch: Watch<'_>) {
        watch.inspect(|(id, _)| self.unwatch(*id));
        let mut others = std::mem::take(&mut self.others);
        others.retain(|(_, need)| need.is_strict());
        *self = Self { others, ..Self::default() };
        self.find_unexpected();
    }

    fn unwatch(&self, id: WatchId) {
        let next = self.others.get(self.met).map(|(point, _)| point);
        let watched = self.inputs.iter().chain(next).chain(self.unexpected.last());
        watched.for_each(|point| point.unwatch(id));
    }
}

/// How a need is met.
#[derive(Clone, Copy, PartialEq)]
enum Met {
    Already,
    ByWaiting,
}

impl Events {
    /// Whether a `need` of a timepoint with `status` is met, once the stream has waited for these.
    fn meet(&mut self, status: Status, need: Need, target: Target<'_>) -> Option<Met> {
        let promise = match status {
            Status::Settled(_) => return Some(Met::Already),
            Status::Pending => return None,
            Status::Promised(promise) => promise,
        };
        if let Some((scheduler, stream)) = target.filter(|_| need != Need::Settled) {
            let is_same_stream = Arc::ptr_eq(&promise.scheduler, scheduler);
            if is_same_stream && need != Need::Success {
                return Some(Met::Already);
            } else if stream.can_wait(&*promise.event) {
                return Some(if is_same_stream { Met::Already } else { self.add(&promise) });
            }
        }
        promise.ask_monitor(Urgency::Eager);
        None
    }

    /// Adds the event of `promise`, unless a later one of its stream covers it.
    fn add(&mut self, promise: &Promise) -> Met {
        let source = (promise.scheduler.id, promise.serial);
        match self.sources.iter().position(|(queue, _)| *queue == source.0) {
            Some(known) if self.sources[known].1 >= promise.serial => return Met::Already,
            Some(known) => {
                (self.sources[known], self.events[known]) = (source, promise.event.clone())
            }
            None => {
                self.sources.push(source);
                self.events.push(promise.event.clone());
            }
        }
        Met::ByWaiting
    }
}
