//! Claiming all of a reusable command buffer's memory at once, however many allocations that is.
//!
//! For each queue that it is sent to, the command buffer leaves a *standing claim* with each
//! allocation: "its latest submission to that queue touches these bytes". A replay then only says
//! that it is the latest.
//!
//! Whoever conflicts with a standing claim, or changes what the allocation allows, *recalls* it,
//! which turns it into an ordinary one. The next replay finds that claim missing, makes it again with
//! all its checks, and so follows whoever recalled it.

use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use crate::memory::{Allocation, Touch};
use crate::schedule::{Admission, QueueId, Stage};
use crate::util::sync::Mutex;
use crate::{Result, Timepoint};

/// What a command buffer keeps. Its lock comes after those of the allocations.
#[derive(Default)]
pub(crate) struct StandingClaims(Arc<Mutex<Vec<Replays>>>);

/// The submissions to one queue, in one stage.
struct Replays {
    key: (QueueId, Stage),
    latest: Timepoint,
    /// The touches that have no standing claim.
    missing: SmallVec<[usize; 4]>,
}

/// What an allocation keeps.
pub(crate) struct StandingClaim {
    owner: Weak<Mutex<Vec<Replays>>>,
    replays: usize,
    touch: usize,
}

/// The command buffer's own memory, which is the same in every call.
type Touches = [(Arc<Allocation>, Touch)];

impl StandingClaims {
    /// Checks the touches that have no standing claim. The others passed when theirs was made.
    pub(crate) fn admit(&self, touches: &Touches, job: &mut Admission<'_>) -> Result<()> {
        let key = job.queue.map(|queue| (queue, Stage::Placed));
        let all = self.0.lock();
        let missing = all.iter().find(|it| Some(it.key) == key).map(|it| it.missing.clone());
        drop(all);
        let admit = |index: usize| touches[index].0.admit(&touches[index].1, job);
        match missing {
            Some(missing) => missing.into_iter().try_for_each(admit),
            None => (0..touches.len()).try_for_each(admit),
        }
    }

    /// Claims all of `touches`. An unordered job makes only ordinary claims.
    pub(crate) fn claim(&self, touches: &Touches, stage: Stage, job: &mut Admission<'_>) {
        let Some(queue) = job.queue else {
            return touches.iter().for_each(|(it, touch)| _ = it.claim(touch, stage, job, None));
        };
        let mut all = self.0.lock();
        let key = (queue, stage);
        let replays = all.iter().position(|it| it.key == key).unwrap_or_else(|| {
            let missing = (0..touches.len()).collect();
            all.push(Replays { key, latest: job.done.clone(), missing });
            all.len() - 1
        });
        all[replays].latest = job.done.clone();
        if all[replays].missing.is_empty() {
            return;
        }
        let mut missing = std::mem::take(&mut all[replays].missing);
        drop(all);
        missing.retain(|&mut touch| {
            let standing = StandingClaim { owner: Arc::downgrade(&self.0), replays, touch };
            !touches[touch].0.claim(&touches[touch].1, stage, job, Some(standing))
        });
        if !missing.is_empty() {
            self.0.lock()[replays].missing.append(&mut missing);
        }
    }
}

impl StandingClaim {
    pub(super) fn is_live(&self) -> bool {
        self.owner.strong_count() > 0
    }

    /// The end of the latest submission that it stood for. The caller then drops it.
    pub(super) fn recall(&self) -> Option<Timepoint> {
        let owner = self.owner.upgrade()?;
        let replays = &mut owner.lock()[self.replays];
        replays.missing.push(self.touch);
        Some(replays.latest.clone())
    }
}
