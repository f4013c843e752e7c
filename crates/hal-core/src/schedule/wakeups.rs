//! What one call into the scheduler has set in motion, and how much of that it may do itself.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::Timepoint;
use super::parked::Parked;
use crate::util::panics::catch_panic;

/// What one call may spend, in commands issued and jobs retired: about a millisecond's work.
pub(super) const BUDGET: usize = 512;

/// Whoever watches a timeline.
#[derive(Clone)]
pub(super) enum Watcher {
    /// A future, or a blocked thread.
    Task(Waker),
    Dependent(Arc<dyn Dependent>),
    Parked(Arc<Parked>),
}

/// A watcher that will settle timepoints in its turn: a held job, a host task or a point of a join.
pub(super) trait Dependent: Send + Sync {
    /// Looks again at what it waits for. Whom that wakes is added to `wakeups`, so that a long
    /// chain is a loop and no recursion.
    fn wake(self: Arc<Self>, wakeups: &mut Wakeups);

    /// The timepoint that only it can settle, while it waits.
    fn end(&self) -> Option<Timepoint>;
}

/// Watchers that are woken when this is dropped, which must be outside every lock.
#[derive(Default)]
pub(super) struct Wakeups {
    due: SmallVec<[Watcher; 2]>,
    spent: usize,
    /// Whether the caller may be kept by what is [slow](crate::util::deferred) to drop.
    pub(super) is_patient: bool,
    /// Whether it has left that to a worker instead.
    pub(super) has_handed_over: bool,
}

impl Wakeups {
    pub(super) fn push(&mut self, watcher: Watcher) {
        if let Watcher::Parked(parked) = &watcher {
            parked.mark_due();
        }
        self.due.push(watcher);
    }

    /// Takes `cost` from the budget, if it has that much left.
    pub(super) fn spend(&mut self, cost: usize) -> bool {
        let is_affordable = cost <= BUDGET - self.spent;
        if is_affordable {
            self.spent += cost;
        }
        is_affordable
    }

    /// Takes one from the first half of the budget, which leaves the rest for issuing jobs.
    pub(super) fn spend_on_resuming(&mut self) -> bool {
        self.spent < BUDGET / 2 && self.spend(1)
    }

    #[cold]
    pub(super) fn wake_all(&mut self) {
        while !self.due.is_empty() {
            for watcher in std::mem::take(&mut self.due) {
                match watcher {
                    // One executor's panic must not cost the others their wake-ups.
                    Watcher::Task(waker) => _ = catch_panic(|| waker.wake()),
                    Watcher::Dependent(dependent) => dependent.wake(self),
                    Watcher::Parked(parked) => parked.wake(self),
                }
            }
        }
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if !self.due.is_empty() {
            self.wake_all();
        }
    }
}
