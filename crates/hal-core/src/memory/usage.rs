//! Who is using an allocation, and what new uses it allows.

use std::collections::BTreeMap;
use std::ops::Range;

use super::claims::{Claim, Claims};
use super::standing::StandingClaim;
use crate::ir::Access;
use crate::{Result, Timepoint, ensure, error};

/// What one job, or one access by the host, does to an allocation.
#[derive(Clone)]
pub(crate) struct Touch {
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    /// The allocation must be backed up to here. A kernel may name bytes that it will not touch.
    pub(crate) backed_to: usize,
}

#[derive(Default)]
pub(super) struct Usage {
    claims: Claims,
    standing: Vec<StandingClaim>,
    /// Where each mapping ends, by its start. None is empty, and no two overlap.
    mapped: BTreeMap<usize, usize>,
    /// How many times it is lent to another library, whose use of it no claim shows.
    pub(super) loans: usize,
    rules: Rules,
}

/// What an allocation refuses.
#[derive(Clone, Copy, Default)]
pub(super) struct Rules {
    pub(super) is_deallocated: bool,
    pub(super) is_asleep: bool,
    pub(super) is_read_only: bool,
    /// How many of its bytes have memory behind them, if not all.
    pub(super) backed: Option<usize>,
}

impl Touch {
    /// A touch of every byte of `range`.
    pub(crate) fn all_of(range: Range<usize>, access: Access) -> Self {
        Self { backed_to: if range.is_empty() { 0 } else { range.end }, range, access }
    }
}

impl Usage {
    /// Refuses a touch that the rules or a mapping forbid.
    pub(super) fn check(&self, touch: &Touch) -> Result<()> {
        if let Some((&start, &end)) = self.mapped.range(..touch.range.end).next_back()
            && super::overlap(&(start..end), &touch.range)
        {
            return Err(error!(
                FailedPrecondition,
                "bytes {start}..{end} of the buffer are mapped: drop the mapping first"
            ));
        }
        self.rules.check(touch)
    }

    pub(super) fn claim(&mut self, touch: &Touch, until: &Timepoint) {
        let (range, access) = (touch.range.clone(), touch.access);
        self.claims.push(Claim { range, access, until: until.clone() });
    }

    pub(super) fn stand(&mut self, claim: StandingClaim) {
        if self.standing.len() == self.standing.capacity() {
            self.standing.retain(StandingClaim::is_live);
            self.standing.reserve(self.standing.len()); // Keeps these sweeps amortized.
        }
        self.standing.push(claim);
    }

    /// All of the claims. Those made from now on are [checked](Self::check) afresh.
    pub(super) fn claims(&mut self) -> &mut Claims {
        for standing in self.standing.drain(..) {
            standing.recall(|claim| self.claims.push(claim));
        }
        &mut self.claims
    }

    pub(super) fn rules(&self) -> Rules {
        self.rules
    }

    pub(super) fn change_rules(&mut self) -> &mut Rules {
        self.claims();
        &mut self.rules
    }

    /// Raises the backed length. That refuses nothing new, so standing claims can stay.
    pub(super) fn back_more(&mut self, len: usize) {
        self.rules.backed = self.rules.backed.max(Some(len));
    }

    /// Refuses all use of `range` until it is unmapped, and returns the claims to wait for.
    pub(super) fn map(&mut self, range: &Range<usize>) -> Vec<Timepoint> {
        self.mapped.insert(range.start, range.end);
        self.claims().conflicts(range, Access::Write)
    }

    pub(super) fn unmap(&mut self, range: &Range<usize>) {
        self.mapped.remove(&range.start);
    }

    /// Refuses to take memory away from under another library.
    pub(super) fn check_not_lent(&self) -> Result<()> {
        ensure!(
            self.loans == 0,
            FailedPrecondition,
            "the buffer is lent through DLPack: its consumer must let go of it first"
        );
        Ok(())
    }
}

impl Rules {
    pub(super) fn check(&self, touch: &Touch) -> Result<()> {
        self.check_live()?;
        self.check_awake()?;
        ensure!(
            !(self.is_read_only && touch.access == Access::Write),
            FailedPrecondition,
            "the buffer was imported read-only: a kernel must declare it with `read()`"
        );
        match self.backed {
            Some(backed) if touch.backed_to > backed => Err(error!(
                OutOfRange,
                "bytes up to {} of the buffer are used, but only {backed} are backed: resize it",
                touch.backed_to
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_awake(&self) -> Result<()> {
        ensure!(!self.is_asleep, FailedPrecondition, "the buffer is asleep: wake it first");
        Ok(())
    }

    pub(super) fn check_live(&self) -> Result<()> {
        ensure!(!self.is_deallocated, FailedPrecondition, "the buffer was given to dealloca");
        Ok(())
    }
}
