//! Refusing a wait that can never end, because the waiting thread is what holds the work up.
//!
//! A host call, and a destructor that runs as a job is released, keep that job from settling. Such
//! a thread is *on duty*, and before it blocks it follows the job's watchers to see whether they
//! lead to the timepoint that it waits for. It does not follow semaphores, which others may signal.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use super::timeline::Status;
use super::{Scheduler, Timepoint};
use crate::{Result, error};

thread_local!(static BLOCKING: RefCell<Option<(Blocker, Timepoint)>> = const { RefCell::new(None) });

pub(super) enum Blocker {
    /// A host call, which ends when its function returns.
    Call,
    /// A host call that another thread may end, so that an explicit wait may be meant.
    DeferredCall,
    /// Dropping what a job held. If it was in flight, its scheduler retires no other meanwhile.
    Release(Option<Arc<Scheduler>>),
}

/// Who asked for a wait.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    User,
    /// The host's access to a buffer, which waits for the work that conflicts with it.
    HostAccess,
}

/// Runs `function`, which must not unwind, as the thread that keeps a job from being `done`.
pub(super) fn while_blocking(blocker: Blocker, done: Timepoint, function: impl FnOnce()) {
    let outer = BLOCKING.replace(Some((blocker, done)));
    function();
    BLOCKING.set(outer);
}

pub(super) fn is_blocking_a_job() -> bool {
    BLOCKING.try_with(|blocker| blocker.borrow().is_some()).unwrap_or(false)
}

/// Refuses to wait for all of `points`, if this thread holds one of them up.
pub(super) fn check(points: &[Timepoint], origin: Origin) -> Result<()> {
    BLOCKING.with_borrow(|blocker| match blocker {
        Some((Blocker::DeferredCall, _)) if origin == Origin::User => Ok(()),
        Some((Blocker::Call | Blocker::DeferredCall, done))
            if leads_to(vec![done.clone()], points) =>
        {
            Err(error!(
                FailedPrecondition,
                "a host call would wait for work that is ordered after it: to read the result of \
                 its own step, declare the buffer to `Queue::call_with`, or use `Queue::download`"
            ))
        }
        Some((Blocker::Release(retiring), done)) => {
            let behind = retiring.iter().flat_map(|scheduler| scheduler.ends_in_flight());
            let is_ours = |point: &Timepoint| match (point.status(None), retiring) {
                (Status::Promised(it), Some(ours)) => Arc::ptr_eq(&it.scheduler, ours),
                _ => false,
            };
            if points.iter().any(is_ours)
                || leads_to(behind.chain([done.clone()]).collect(), points)
            {
                return Err(error!(
                    FailedPrecondition,
                    "a destructor would wait for work that follows the submission which is \
                     dropping it: keep a handle of your own until that submission has ended"
                ));
            }
            Ok(())
        }
        _ => Ok(()),
    })
}

/// Whether one of `points` is among `ends`, or those of whatever waits behind them on the host.
fn leads_to(mut ends: Vec<Timepoint>, points: &[Timepoint]) -> bool {
    // Only a point that no work in flight will settle can be held up.
    let pending = |point: &&Timepoint| matches!(point.status(None), Status::Pending);
    let points: Vec<_> = points.iter().filter(pending).collect();
    let mut seen = HashSet::new();
    // Kept alive, so that no address in `seen` is reused.
    let mut explored = Vec::new();
    while !points.is_empty()
        && let Some(end) = ends.pop()
    {
        if end.is_settled() {
            continue;
        } else if points.iter().any(|point| point.is(&end)) {
            return true;
        }
        for dependent in end.timeline.dependents(end.value) {
            if seen.insert(Arc::as_ptr(&dependent).addr()) {
                ends.extend(dependent.end());
                explored.push(dependent);
            }
        }
    }
    false
}
