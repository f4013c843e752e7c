//! Giving a job its place: behind its queue's previous job, and behind the work it conflicts with.

use std::sync::Arc;

use smallvec::SmallVec;

use super::needs::Needs;
use super::wakeups::Wakeups;
use super::{DeviceState, Job, Scheduler, Timepoint};
use crate::Result;
use crate::util::sync::MutexGuard;

/// How a job is to be ordered.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// After the previous ordered job of its queue.
    pub(crate) is_ordered: bool,
    /// After the parked jobs that it conflicts with too.
    pub(crate) follows_parked: bool,
}

/// Identifies a queue among those of all devices.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct QueueId(pub(super) u64);

/// A job as its claims see it. Its devices are [locked](DeviceState::lock) meanwhile.
pub(crate) struct Admission<'a> {
    /// When its claims end.
    pub(crate) done: &'a Timepoint,
    /// The queue whose order it follows, unless it is unordered.
    pub(crate) queue: Option<QueueId>,
    pub(crate) needs: &'a mut Needs,
}

/// Which claims a job makes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// Parked ones, which follow nothing. Only the host and `AfterParked` wait for them.
    Parked,
    /// Parked ones, which follow the parked ones that they conflict with.
    AfterParked,
    /// Ordinary ones, which follow the ordinary ones that they conflict with.
    Placed,
}

impl Scheduler {
    /// Checks and claims the memory of `job`, and returns whether it is to be parked.
    pub(super) fn admit(
        &self,
        job: &mut Job,
        follows_parked: bool,
        wakeups: &mut Wakeups,
    ) -> Result<bool> {
        let others = job.action.devices();
        let _locks = self.lock_with(&others);
        let Job { action, needs, done, queue, .. } = job;
        let mut admission = Admission { done, queue: *queue, needs };
        action.admit(&mut admission)?;
        if follows_parked {
            action.claim(Stage::AfterParked, &mut admission);
        }
        let is_parked = admission.needs.find_unexpected()
            || others.iter().chain([&self.device]).any(|device| !device.due.is_empty());
        if is_parked {
            done.timeline.expect_nothing();

            if !follows_parked {
                action.claim(Stage::Parked, &mut admission);
            }
        } else {
            action.claim(Stage::Placed, &mut admission);
            job.signals.iter().for_each(|it| it.point.timeline.expect(it.point.value, wakeups));
        }
        Ok(is_parked)
    }

    /// Gives a job that was parked its place.
    pub(super) fn unpark(&self, job: &mut Job, wakeups: &mut Wakeups) {
        let others = job.action.devices();
        let _locks = self.lock_with(&others);

        let Job { action, needs, done, queue, .. } = job;
        action.claim(Stage::Placed, &mut Admission { done, queue: *queue, needs });
        job.outputs().for_each(|output| output.timeline.expect(output.value, wakeups));
    }

    /// Locks this queue's device and `others`, in an order that all threads agree on.
    fn lock_with<'a>(
        &'a self,
        others: &'a [Arc<DeviceState>],
    ) -> SmallVec<[MutexGuard<'a, ()>; 1]> {
        if others.is_empty() {
            return SmallVec::from_buf([self.device.lock()]);
        }
        let mut devices: Vec<_> = others.iter().chain([&self.device]).collect();
        devices.sort_by_key(|device| Arc::as_ptr(device));
        devices.dedup_by_key(|device| Arc::as_ptr(device));
        devices.into_iter().map(|device| device.lock()).collect()
    }
}
