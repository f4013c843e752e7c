//! The bytes of one allocation that unfinished work reads and writes.
//!
//! Every job *claims* the bytes that it touches until it has settled, and follows the earlier claims
//! that conflict with its own. That orders work between queues, and tells the host what to wait for.
//!
//! Three rules keep the cost of a claim constant, however much work is queued:
//!
//! - Claims are grouped by queue, and a job skips its own queue's, which it follows anyway.
//! - A write replaces the claims that it covers, since it finishes after them.
//! - A job that meets very many claims writes all their bytes, and so replaces them.

mod intervals;
mod standing;

use std::ops::Range;

use smallvec::SmallVec;

use self::intervals::{Interval, Intervals};
pub(super) use self::standing::StandingClaim;
pub(crate) use self::standing::StandingClaims;
use crate::Timepoint;
use crate::schedule::{Admission, Need, QueueId};

/// The most claims that a job follows without replacing them.
const MAX_FOLLOWED: usize = 32;

/// The groups of claims: one for each queue, and one for unordered jobs and the host.
#[derive(Default)]
pub(crate) struct Claims(SmallVec<[(Option<QueueId>, Intervals<Until>); 1]>);

/// When a claim ends.
pub(crate) enum Until {
    Settled(Timepoint),
    Recalled(StandingClaim),
}

impl Claims {
    /// Adds a claim that follows nothing.
    pub(crate) fn add(
        &mut self,
        queue: Option<QueueId>,
        range: Range<usize>,
        is_write: bool,
        until: Until,
    ) {
        let known = self.0.iter().position(|(owner, _)| *owner == queue);
        let group = known.unwrap_or_else(|| {
            self.0.push((queue, Intervals::default()));
            self.0.len() - 1
        });
        let group = &mut self.0[group].1;
        // A queue's jobs finish in order, so a loop needs only its latest claim.
        let is_repeated = |it: &&mut Interval<Until>| {
            (&it.range, it.is_write) == (&range, is_write) && matches!(it.value, Until::Settled(_))
        };
        match queue.and_then(|_| group.recent().find(is_repeated)) {
            Some(earlier) => earlier.value = until,
            None => group.push(Interval { range, is_write, value: until }, Until::is_open),
        }
    }

    /// Orders a job after the claims that conflict with its use of `range`. Some are removed, so the
    /// caller must [`add`](Self::add) the job's own claim on that range.
    pub(crate) fn follow(&mut self, range: &Range<usize>, is_write: bool, job: &mut Admission<'_>) {
        let (count, all) = self.follow_each(range, is_write, job);
        if count > MAX_FOLLOWED {
            self.follow_each(&all, true, job);
            self.add(job.queue, all, true, Until::Settled(job.done.clone()));
        }
    }

    /// Returns how many claims it has followed and left, and the bytes of those and of `range`.
    fn follow_each(
        &mut self,
        range: &Range<usize>,
        is_write: bool,
        job: &mut Admission<'_>,
    ) -> (usize, Range<usize>) {
        let (mut count, mut all) = (0, range.clone());
        let others = self.0.iter_mut().filter(|(queue, _)| queue.is_none() || *queue != job.queue);
        for (_, group) in others {
            group.retain_conflicts(range, is_write, |claim| {
                let Some(end) = claim.value.open_end() else { return false };
                if end.is(job.done) {
                    return true;
                }
                job.needs.push(end.clone(), Need::Conflict);
                let Range { start, end } = claim.range;
                let is_replaced = is_write && range.start <= start && end <= range.end;
                count += usize::from(!is_replaced);
                all = all.start.min(start)..all.end.max(end);
                !is_replaced
            });
        }
        (count, all)
    }

    /// Adds to `ends` those of the open claims that conflict with a read or a write of `range`.
    pub(super) fn conflicts(
        &mut self,
        range: &Range<usize>,
        is_write: bool,
        ends: &mut Vec<Timepoint>,
    ) {
        for (_, group) in &mut self.0 {
            group.retain_conflicts(range, is_write, |claim| collect(claim, ends));
        }
    }

    /// The same for every open claim, even one on no bytes.
    pub(super) fn all(&mut self, ends: &mut Vec<Timepoint>) {
        self.0.iter_mut().for_each(|(_, group)| group.retain(|claim| collect(claim, ends)));
    }
}

/// Adds the end of `claim` to `ends` if it is open, and returns whether it is.
fn collect(claim: &mut Interval<Until>, ends: &mut Vec<Timepoint>) -> bool {
    claim.value.open_end().map(|end| ends.push(end.clone())).is_some()
}

impl Until {
    fn is_open(&self) -> bool {
        match self {
            Self::Settled(end) => !end.is_settled(),
            Self::Recalled(standing) => standing.is_live(),
        }
    }

    /// What to wait for, unless the claim has ended. A standing claim becomes an ordinary one.
    fn open_end(&mut self) -> Option<&Timepoint> {
        if let Self::Recalled(standing) = self {
            *self = Self::Settled(standing.recall()?);
        }
        match self {
            Self::Settled(end) if !end.is_settled() => Some(end),
            _ => None,
        }
    }
}
