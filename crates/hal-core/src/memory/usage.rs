//! Who is using an allocation, and what new uses it allows.

use std::collections::BTreeMap;
use std::ops::Range;

use super::claims::{Claims, StandingClaim, Until};
use crate::ir::Access;
use crate::schedule::{Admission, Stage};
use crate::{Result, Timepoint, ensure, error};

/// What one job, or one access by the host, does to some bytes of an allocation.
#[derive(Clone, PartialEq)]
pub(crate) struct Touch {
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    pub(crate) by: Toucher,
}

/// What kind of operation makes a [`Touch`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Toucher {
    /// A fill, a copy, a collective or the host, which touches every byte that it names.
    Transfer,
    /// A native operation or a declared kernel, which may leave some alone.
    Code,
    /// Any other kernel, which may even name bytes that are not backed.
    Dispatch,
}

/// It is read and changed under its [device's lock](crate::schedule::DeviceState::lock), wherever
/// claims are involved.
#[derive(Default)]
pub(crate) struct Usage {
    placed: Claims,
    /// Boxed, since few allocations ever have any.
    parked: Option<Box<Claims>>,
    /// Where each mapping ends, by its start. None is empty, and no two overlap.
    mapped: BTreeMap<usize, usize>,
    /// How many times it is lent to another library, whose use of it no claim shows.
    pub(crate) loans: usize,
    rules: Rules,
}

/// What an allocation allows.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Rules {
    pub(crate) is_deallocated: bool,
    pub(crate) is_asleep: bool,
    pub(crate) is_read_only: bool,
    /// See [`Buffer::allow_concurrent_use`](crate::Buffer::allow_concurrent_use).
    pub(crate) is_concurrent: bool,
    /// How many of its bytes have memory behind them, if not all.
    pub(crate) backed: Option<usize>,
}

impl Touch {
    /// A touch of every byte of `range`.
    pub(crate) fn all_of(range: Range<usize>, access: Access) -> Self {
        Self { range, access, by: Toucher::Transfer }
    }
}

impl Usage {
    /// Refuses a touch that the rules or a mapping forbid.
    pub(crate) fn check(&self, touch: &Touch) -> Result<()> {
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

    /// Claims `touch` for a job. The claim is the `standing` one if the next replay would pass the
    /// checks too; returns whether it is.
    pub(crate) fn claim(
        &mut self,
        touch: &Touch,
        stage: Stage,
        job: &mut Admission<'_>,
        standing: Option<StandingClaim>,
    ) -> bool {
        // The rules may have changed while the job was parked.
        let standing = standing.filter(|_| self.check(touch).is_ok());
        let stands = standing.is_some();
        // A claim on no bytes conflicts with nothing, but still holds up a dealloca.
        let is_exempt = self.rules.is_concurrent && touch.by != Toucher::Transfer;
        let range = if is_exempt { 0..0 } else { touch.range.clone() };
        let claims = match stage {
            Stage::Placed => &mut self.placed,
            Stage::Parked | Stage::AfterParked => self.parked.get_or_insert_default(),
        };
        if stage != Stage::Parked {
            claims.follow(&range, touch.access.writes(), job);
        }
        let until = standing.map_or_else(|| Until::Settled(job.done.clone()), Until::Recalled);
        claims.add(job.queue, range, touch.access.writes(), until);
        stands
    }

    /// Claims `touch` for the host, and returns the ends of the ordinary claims that it must follow.
    pub(crate) fn claim_for_host(&mut self, touch: &Touch, until: &Timepoint) -> Vec<Timepoint> {
        let mut ends = Vec::new();
        self.placed.conflicts(&touch.range, touch.access.writes(), &mut ends);
        let until = Until::Settled(until.clone());
        self.placed.add(None, touch.range.clone(), touch.access.writes(), until);
        ends
    }

    /// The ends of the parked claims that conflict with `touch`.
    pub(crate) fn parked_conflicts(&mut self, touch: &Touch) -> Vec<Timepoint> {
        let mut ends = Vec::new();
        if let Some(parked) = &mut self.parked {
            parked.conflicts(&touch.range, touch.access.writes(), &mut ends);
        }
        ends
    }

    /// The ends of all the claims on some of `range`, parked ones included.
    pub(crate) fn users_of(&mut self, range: &Range<usize>) -> Vec<Timepoint> {
        let mut ends = self.parked_conflicts(&Touch::all_of(range.clone(), Access::Write));
        self.placed.conflicts(range, true, &mut ends);
        ends
    }

    /// The ends of all the claims. Every standing claim is recalled.
    pub(crate) fn users(&mut self) -> Vec<Timepoint> {
        let mut ends = Vec::new();
        self.parked.iter_mut().for_each(|parked| parked.all(&mut ends));
        self.placed.all(&mut ends);
        ends
    }

    /// Refuses all later use, and returns the ends of the open claims.
    pub(crate) fn deallocate(&mut self) -> Vec<Timepoint> {
        self.rules.is_deallocated = true;
        self.users()
    }

    /// Whether [`check`](Self::check) may refuse anything.
    pub(crate) fn is_restricted(&self) -> bool {
        self.rules != Rules::default() || !self.mapped.is_empty()
    }

    pub(crate) fn rules(&self) -> Rules {
        self.rules
    }

    /// Every later claim is [checked](Self::check) against the new rules.
    pub(crate) fn change_rules(&mut self) -> &mut Rules {
        self.users();
        &mut self.rules
    }

    /// Raises the backed length. That refuses nothing new, so standing claims can stay.
    pub(crate) fn back_more(&mut self, len: usize) {
        self.rules.backed = self.rules.backed.max(Some(len));
    }

    /// Refuses all use of `range` until it is unmapped, and returns the claims to wait for.
    pub(crate) fn map(&mut self, range: &Range<usize>) -> Vec<Timepoint> {
        self.mapped.insert(range.start, range.end);
        if self.rules.is_concurrent { self.users() } else { self.users_of(range) }
    }

    pub(crate) fn unmap(&mut self, range: &Range<usize>) {
        self.mapped.remove(&range.start);
    }

    /// Refuses to take memory away from under another library.
    pub(crate) fn check_not_lent(&self) -> Result<()> {
        ensure!(
            self.loans == 0,
            FailedPrecondition,
            "the buffer is lent through DLPack: its consumer must let go of it first"
        );
        Ok(())
    }
}

impl Rules {
    pub(crate) fn check(&self, touch: &Touch) -> Result<()> {
        self.check_live()?;
        self.check_awake()?;
        ensure!(
            !(self.is_read_only && touch.access >= Access::Write),
            FailedPrecondition,
            "the buffer is read-only: a kernel must declare it with `read()`"
        );
        let needs_backing = touch.by != Toucher::Dispatch && !touch.range.is_empty();
        match self.backed {
            Some(backed) if needs_backing && touch.range.end > backed => Err(error!(
                OutOfRange,
                "bytes up to {} of the buffer are used, but only {backed} are backed: resize it",
                touch.range.end
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_awake(&self) -> Result<()> {
        ensure!(!self.is_asleep, FailedPrecondition, "the buffer is asleep: wake it first");
        Ok(())
    }

    pub(crate) fn check_live(&self) -> Result<()> {
        ensure!(!self.is_deallocated, FailedPrecondition, "the buffer was given to dealloca");
        Ok(())
    }
}
