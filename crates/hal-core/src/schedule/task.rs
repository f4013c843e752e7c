//! Something that a caller does on its own thread, and that others may have to wait for.

use std::sync::Arc;

use super::Timepoint;
use super::timeline::WatchId;
use super::wakeups::{Dependent, Wakeups, Watcher};
use crate::Result;

/// It ends when it is dropped, by a panic too.
pub(crate) struct HostTask(Timepoint);

/// Shows [the search for deadlocks](super::deadlock) that a task waits for `point`.
struct Behind {
    point: Timepoint,
    id: WatchId,
    task: Timepoint,
}

impl HostTask {
    pub(crate) fn new() -> Self {
        Self(Timepoint::new())
    }

    pub(crate) fn end(&self) -> &Timepoint {
        &self.0
    }

    /// Blocks until each of `points` has been reached, or has failed.
    pub(crate) fn wait_for(&self, points: &[Timepoint]) -> Result<()> {
        let watch = |point: &Timepoint| {
            let behind =
                Arc::new(Behind { point: point.clone(), id: WatchId::new(), task: self.0.clone() });
            behind.clone().wake(&mut Wakeups::default());
            behind
        };
        let watches: Vec<_> = points.iter().map(watch).collect();
        let outcome = points.iter().try_for_each(Timepoint::wait_for_end);
        watches.iter().for_each(|it| it.point.unwatch(it.id));
        outcome
    }
}

impl Drop for HostTask {
    fn drop(&mut self) {
        self.0.settle(&Ok(()));
    }
}

impl Dependent for Behind {
    /// A promise uses up its watch, so it takes another.
    fn wake(self: Arc<Self>, _: &mut Wakeups) {
        self.point.status(Some((self.id, &Watcher::Dependent(self.clone()))));
    }

    fn end(&self) -> Option<Timepoint> {
        Some(self.task.clone())
    }
}
