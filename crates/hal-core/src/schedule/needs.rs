//! What a job waits for, and whether its stream can do the waiting.

use std::sync::Arc;

use smallvec::SmallVec;

use super::join::{Join, MAX_WATCHED};
use super::monitor::Urgency;
use super::timeline::{Status, Watch, WatchId};
use super::{Scheduler, Timepoint};
use crate::Error;
use crate::backend::{Event, Stream};

/// What a job needs of a timepoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// To run after it, and to fail if it fails.
    Success,
    /// To run after it, whatever its outcome.
    Order,
    /// The same, and not to overtake it even by failing.
    StrictOrder,
    /// The host must have seen it settle.
    Settled,
}

#[derive(Default)]
pub(crate) struct Needs {
    /// Those of [`Need::Success`]. Any may fail at any time, so all are looked at each time.
    inputs: SmallVec<[Timepoint; 1]>,
    /// The rest, which are met from first to last.
    others: SmallVec<[(Timepoint, Need); 1]>,
    /// How many of `others` are met.
    met: usize,
    /// The events that the stream must wait for on their account.
    events: Events,
    join: Option<Box<Join>>,
}

pub(super) type Events = SmallVec<[Arc<dyn Event>; 2]>;

pub(super) enum Readiness {
    /// The job can be issued, behind these events of other streams.
    Ready(Events),
    Waiting,
    InputFailed(Error),
}

/// The stream that a job is for, and its scheduler. A host call or a failed job has none.
pub(super) type Target<'a> = Option<(&'a Arc<Scheduler>, &'a dyn Stream)>;

impl Needs {
    pub(crate) fn push(&mut self, point: Timepoint, need: Need) {
        match need {
            Need::Success => self.inputs.push(point),
            _ => self.others.push((point, need)),
        }
    }

    /// Puts a job behind the `previous` one of its queue. If that `is_issued`, the stream's own
    /// order does that.
    pub(super) fn follow(&mut self, previous: Timepoint, is_issued: bool) {
        // It goes first: it is the likeliest to hold the job up, which then looks at no other.
        self.others.insert(0, (previous, Need::StrictOrder));
        self.met = usize::from(is_issued);
    }

    /// Replaces many inputs by one that stands for them.
    pub(super) fn join_many_inputs(&mut self) {
        if self.inputs.len() > MAX_WATCHED {
            let join = Join::new(self.inputs.drain(..), Urgency::Eager);
            self.inputs.push(join.done().clone());
            self.join = Some(Box::new(join));
        }
    }

    pub(super) fn inputs(&self) -> &[Timepoint] {
        &self.inputs
    }

    pub(super) fn points(&self) -> impl Iterator<Item = &Timepoint> {
        let joined = self.join.iter().flat_map(|join| join.points());
        self.inputs.iter().chain(joined).chain(self.others.iter().map(|(point, _)| point))
    }

    /// Looks at the needs. While the job must wait, `watch` is woken when that may have changed.
    pub(super) fn readiness(&mut self, target: Target<'_>, watch: Watch<'_>) -> Readiness {
        let mut events = Events::new();
        let mut is_ready = true;
        for input in &self.inputs {
            match input.status(watch) {
                Status::Settled(Err(error)) => return Readiness::InputFailed(error),
                status => is_ready &= meet(status, Need::Success, target, &mut events),
            }
        }
        while is_ready && let Some((point, need)) = self.others.get(self.met) {
            is_ready = meet(point.status(watch), *need, target, &mut self.events);
            if is_ready {
                watch.inspect(|(id, _)| point.unwatch(*id));
                self.met += 1;
            }
        }
        if !is_ready {
            return Readiness::Waiting;
        }
        watch.inspect(|(id, _)| self.unwatch(*id));
        if !self.events.is_empty() {
            events.append(&mut self.events);
        }
        Readiness::Ready(events)
    }

    /// Leaves only what a failed job must still wait for.
    pub(super) fn fail(&mut self, watch: Watch<'_>) {
        watch.inspect(|(id, _)| self.unwatch(*id));
        let mut others = std::mem::take(&mut self.others);
        others.retain(|(_, need)| *need == Need::StrictOrder);
        *self = Self { others, ..Self::default() };
    }

    fn unwatch(&self, id: WatchId) {
        let next = self.others.get(self.met).map(|(point, _)| point);
        self.inputs.iter().chain(next).for_each(|point| point.unwatch(id));
    }
}

/// Whether a `need` of a timepoint with `status` is met, once the stream has waited for `events`.
fn meet(status: Status, need: Need, target: Target<'_>, events: &mut Events) -> bool {
    let promise = match status {
        Status::Settled(_) => return true,
        Status::Pending => return false,
        Status::Promised(promise) => promise,
    };
    let is_met = target.is_some_and(|(scheduler, stream)| {
        let is_same_stream = Arc::ptr_eq(&promise.scheduler, scheduler);
        let can_wait = match need {
            Need::Settled => false,
            Need::Order | Need::StrictOrder if is_same_stream => true,
            _ => stream.can_wait(&*promise.event),
        };
        if can_wait && !is_same_stream {
            events.push(promise.event.clone());
        }
        can_wait
    });
    if !is_met {
        promise.ask_monitor(Urgency::Eager);
    }
    is_met
}
