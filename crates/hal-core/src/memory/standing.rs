//! Claiming all of a reusable command buffer's memory at once, however many allocations that is.
//!
//! The command buffer keeps a list of its open submissions, and leaves with each allocation a
//! *standing claim*: "whatever is on that list touches these bytes". A send only adds to the list.
//!
//! Whoever wants to know an allocation's claims, or to refuse new ones, first *recalls* its
//! standing claims, which turns them into ordinary ones. The next send finds that claim missing,
//! makes an ordinary one with all its checks, and leaves a standing one again.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::claims::Claim;
use super::{Allocation, Touch};
use crate::ir::Access;
use crate::schedule::Admission;
use crate::sync::Mutex;
use crate::{Result, Timepoint};

/// The memory that every submission of one command buffer touches.
pub(crate) struct Standing {
    touches: Vec<(Arc<Allocation>, Touch)>,
    submissions: Arc<Mutex<Submissions>>,
}

struct Submissions {
    /// The ends of those that may be open, by serial number.
    open: VecDeque<(u64, Timepoint)>,
    count: u64,
    /// The length of `open` at which it is next swept.
    next_sweep: usize,
    /// The touches that have no standing claim.
    missing: BTreeSet<usize>,
}

/// What an allocation keeps. Its lock comes before that of the submissions.
pub(super) struct StandingClaim {
    submissions: Weak<Mutex<Submissions>>,
    touch: usize,
    /// It stands for the submissions from this one on.
    first: u64,
    range: Range<usize>,
    access: Access,
}

impl Standing {
    pub(crate) fn new(touches: Vec<(Arc<Allocation>, Touch)>) -> Self {
        let missing = (0..touches.len()).collect();
        let submissions = Submissions { open: VecDeque::new(), count: 0, next_sweep: 0, missing };
        Self { touches, submissions: Arc::new(Mutex::new(submissions)) }
    }

    /// Claims all of the memory for a job that does not follow its conflicts.
    pub(crate) fn claim(&self, admission: &mut Admission<'_>) -> Result<()> {
        let missing = self.submissions.lock().add(admission.done);
        missing.into_iter().try_for_each(|index| {
            let (allocation, touch) = &self.touches[index];
            allocation.claim_and_stand(touch, admission, || {
                let mut submissions = self.submissions.lock();
                submissions.missing.remove(&index).then(|| StandingClaim {
                    submissions: Arc::downgrade(&self.submissions),
                    touch: index,
                    first: submissions.count,
                    range: touch.range.clone(),
                    access: touch.access,
                })
            })
        })
    }
}

impl Submissions {
    /// Adds a submission, and returns the touches that it must claim for itself.
    fn add(&mut self, done: &Timepoint) -> Vec<usize> {
        for _ in 0..2 {
            self.open.pop_front_if(|(_, end)| end.is_settled());
        }
        // One that is held for long must not keep those behind it.
        if self.open.len() >= self.next_sweep {
            self.open.retain(|(_, end)| !end.is_settled());
            self.next_sweep = 2 * self.open.len() + 64;
        }
        self.open.push_back((self.count, done.clone()));
        self.count += 1;
        self.missing.iter().copied().collect()
    }
}

impl StandingClaim {
    pub(super) fn is_live(&self) -> bool {
        self.submissions.strong_count() > 0
    }

    /// Ends it, and gives `keep` an ordinary claim for each submission that it stood for.
    pub(super) fn recall(self, mut keep: impl FnMut(Claim)) {
        let Some(submissions) = self.submissions.upgrade() else { return };
        let mut submissions = submissions.lock();
        submissions.missing.insert(self.touch);
        let ours = submissions.open.iter().rev().take_while(|(serial, _)| *serial >= self.first);
        for (_, end) in ours.filter(|(_, end)| !end.is_settled()) {
            keep(Claim { range: self.range.clone(), access: self.access, until: end.clone() });
        }
    }
}
