//! One timepoint that stands for many.
//!
//! A waiter looks at all of its timepoints whenever one changes. Past [`MAX_WATCHED`] of them it
//! waits for a join instead, whose members each watch one, so that its time stays linear.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Timepoint;
use super::monitor::Urgency;
use super::timeline::{Status, WatchId};
use super::wakeups::{Dependent, Wakeups, Watcher};
use crate::util::sync::{AtomicBool, AtomicU64};

pub(super) const MAX_WATCHED: usize = 64;

/// Its timepoint is reached when all of its points are, and fails as soon as one does. Dropping it
/// takes its watches back.
pub(super) struct Join(Vec<Arc<Member>>);

struct Shared {
    done: Timepoint,
    unreached: AtomicU64,
    is_dropped: AtomicBool,
    urgency: Urgency,
}

/// Each wake uses up its one watch, and a settled point takes no new one, so it counts once.
struct Member {
    point: Timepoint,
    id: WatchId,
    shared: Arc<Shared>,
}

impl Join {
    /// There must be some `points`.
    pub(super) fn new(points: impl ExactSizeIterator<Item = Timepoint>, urgency: Urgency) -> Self {
        let shared = Arc::new(Shared {
            done: Timepoint::new(),
            unreached: AtomicU64::new(points.len() as u64),
            is_dropped: AtomicBool::new(false),
            urgency,
        });
        let member = |point| Arc::new(Member { point, id: WatchId::new(), shared: shared.clone() });
        let members: Vec<_> = points.map(member).collect();
        let mut wakeups = Wakeups::default();
        members.iter().for_each(|member| member.clone().wake(&mut wakeups));
        Self(members)
    }

    pub(super) fn done(&self) -> &Timepoint {
        &self.0[0].shared.done
    }

    pub(super) fn points(&self) -> impl Iterator<Item = &Timepoint> {
        self.0.iter().map(|member| &member.point)
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        self.0[0].shared.is_dropped.store(true, Ordering::Release);
        self.0.iter().for_each(|member| member.point.unwatch(member.id));
    }
}

impl Dependent for Member {
    fn wake(self: Arc<Self>, wakeups: &mut Wakeups) {
        let Shared { done, unreached, is_dropped, urgency } = &*self.shared;
        match self.point.status(Some((self.id, &Watcher::Dependent(self.clone())))) {
            Status::Settled(outcome) => {
                if outcome.is_err() || unreached.fetch_sub(1, Ordering::AcqRel) == 1 {
                    done.timeline.settle(done.value, &outcome, wakeups);
                }
            }
            _ if is_dropped.load(Ordering::Acquire) => self.point.unwatch(self.id),
            Status::Promised(promise) => promise.ask_monitor(*urgency),
            Status::Pending => {}
        }
    }

    fn end(&self) -> Option<Timepoint> {
        Some(self.shared.done.clone())
    }
}
