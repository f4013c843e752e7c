//! The bytes of the user's memory that a command buffer touches, and what follows from them for each
//! submission: its claims, whether its slots alias, and the errors that it reads or leaves.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::Recorded;
use super::table::{Source, Table};
use crate::ir::{Access, CommandList, DispatchOp, Grid, Op, Region};
use crate::memory::{Allocation, Overwritten, StandingClaims, Touch, Toucher, overlap};
use crate::schedule::{Admission, Stage};
use crate::{Buffer, Result};

/// Claiming this many ranges anew is as quick as keeping standing claims on them.
const FEW: usize = 2;

pub(crate) struct Footprint {
    /// The exact bytes of the allocations that it names, sorted by allocation.
    direct: SmallVec<[(Arc<Allocation>, Touch); 3]>,
    /// For each slot and each kind of touch, the first byte to the last, sorted by slot. These are
    /// claimed anew for each submission, so they must be few.
    bound: Vec<(usize, Touch)>,
    /// Only for a reusable command buffer with enough of those for it to pay.
    standing: Option<StandingClaims>,
    /// The device's count of failed writes when `direct` was last seen to hold no error.
    clean_at: AtomicU64,
}

/// Whose bytes a touch is of: an allocation, by its address, or a slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Allocation(usize),
    Slot(usize),
}

impl Footprint {
    pub(super) fn of(list: &CommandList, table: &Table) -> Self {
        let mut touches = SmallVec::<[(Owner, usize, Touch); 8]>::new();
        let mut add = |entry: usize, touch: Touch| {
            let owner = match &table.entries[entry].source {
                Source::Allocation(it) => Owner::Allocation(Arc::as_ptr(it).addr()),
                Source::Slot(slot) => Owner::Slot(*slot),
                _ => return,
            };
            touches.push((owner, entry, touch));
        };
        // Most commands repeat an entry's last touch, which need not be sorted again.
        let mut last = SmallVec::<[Option<Touch>; 8]>::from_elem(None, table.entries.len());
        list.for_each_command(&mut |list, index| {
            for (place, region) in
                list.regions(index).iter().enumerate().filter(|it| !it.1.is_empty())
            {
                let (access, by) = (region.access.min(Access::Write), toucher(list, index, place));
                let touch = Touch { range: region.range(), access, by };
                if last[region.entry()].as_ref() != Some(&touch) {
                    add(region.entry(), last[region.entry()].insert(touch).clone());
                }
            }
        });
        // Memory that is named must be usable, even if none of its bytes is touched.
        for entry in (0..last.len()).filter(|&entry| last[entry].is_none()) {
            let is_token =
                matches!(&table.entries[entry].source, Source::Allocation(it) if it.is_token);
            let (range, access) =
                if is_token { (0..1, Access::MayWrite) } else { (0..0, Access::Read) };
            add(entry, Touch::all_of(range, access));
        }

        touches.sort_unstable_by_key(|(owner, _, it)| (*owner, it.access, it.by, it.range.start));
        touches.dedup_by(|(owner, _, next), (last_owner, _, last)| {
            let is_alike = (*owner, next.access, next.by) == (*last_owner, last.access, last.by);
            let is_near = matches!(owner, Owner::Slot(_)) || next.range.start <= last.range.end;
            if is_alike && is_near {
                last.range.end = last.range.end.max(next.range.end);
            }
            is_alike && is_near
        });
        let (mut direct, mut bound) = (SmallVec::new(), Vec::new());
        for (_, entry, touch) in touches {
            match &table.entries[entry].source {
                Source::Allocation(allocation) => direct.push((allocation.clone(), touch)),
                Source::Slot(slot) => bound.push((*slot, touch)),
                _ => {}
            }
        }
        let standing = (list.is_reusable() && direct.len() > FEW).then(StandingClaims::default);
        Self { direct, bound, standing, clean_at: AtomicU64::new(0) }
    }

    /// Whether a command is declared to write `slot`.
    pub(super) fn writes_slot(&self, slot: usize) -> bool {
        let from = self.bound.partition_point(|(other, _)| *other < slot);
        let mut touches = self.bound[from..].iter().take_while(|(other, _)| *other == slot);
        touches.any(|(_, touch)| touch.access >= Access::Write)
    }

    /// Refuses a submission with `bindings` if some of its memory cannot be used now.
    pub(crate) fn admit(&self, bindings: &[Buffer], job: &mut Admission<'_>) -> Result<()> {
        match &self.standing {
            Some(standing) => standing.admit(&self.direct, job),
            None => self.direct.iter().try_for_each(|(it, touch)| it.admit(touch, job)),
        }?;
        self.bound(bindings).try_for_each(|(_, it, touch)| it.admit(&touch, job))
    }

    pub(crate) fn claim(&self, bindings: &[Buffer], stage: Stage, job: &mut Admission<'_>) {
        // A parked claim recalls no other, so a replay that follows parked work must look for it.
        match self.standing.as_ref().filter(|_| stage != Stage::AfterParked) {
            Some(standing) => standing.claim(&self.direct, stage, job),
            None => {
                self.direct.iter().for_each(|(it, touch)| _ = it.claim(touch, stage, job, None))
            }
        }
        self.bound(bindings).for_each(|(_, it, touch)| _ = it.claim(&touch, stage, job, None));
    }

    /// Whether `bindings` make a slot share bytes with another or with a buffer that the commands
    /// name, where one of the two is written.
    pub(super) fn aliases(&self, bindings: &[Buffer]) -> bool {
        if bindings.is_empty() {
            return false;
        }
        let conflict = |a: &Touch, b: &Touch| {
            (a.access.writes() || b.access.writes()) && overlap(&a.range, &b.range)
        };
        let mut bound: SmallVec<[_; 16]> = self.bound(bindings).collect();
        bound.sort_unstable_by_key(|(_, it, touch)| (Arc::as_ptr(it), touch.range.start));
        bound.chunk_by(|a, b| Arc::ptr_eq(a.1, b.1)).any(|slots| {
            let address = Arc::as_ptr(slots[0].1);
            let direct =
                &self.direct[self.direct.partition_point(|it| Arc::as_ptr(&it.0) < address)..];
            let direct = &direct[..direct.partition_point(|it| Arc::as_ptr(&it.0) == address)];
            slots.iter().enumerate().any(|(index, (slot, _, touch))| {
                let mut later =
                    slots[index + 1..].iter().take_while(|it| it.2.range.start < touch.range.end);
                later.any(|(other, _, it)| other != slot && conflict(touch, it))
                    || direct.iter().any(|(_, it)| conflict(touch, it))
            })
        })
    }

    /// The touches of the slots, as touches of the allocations in `bindings`.
    fn bound<'a>(
        &'a self,
        bindings: &'a [Buffer],
    ) -> impl Iterator<Item = (usize, &'a Arc<Allocation>, Touch)> {
        self.bound.iter().map(|(slot, touch)| {
            let Buffer { allocation, range } = &bindings[*slot];
            let range = range.start + touch.range.start..range.start + touch.range.end;
            (*slot, allocation, Touch { range, ..*touch })
        })
    }

    /// Whether any byte that a submission touches holds an error. For a replay, this takes constant
    /// time unless more work has failed since the last one.
    fn has_failed(&self, bindings: &[Buffer], failed_writes: u64) -> bool {
        if self.clean_at.load(Relaxed) != failed_writes {
            if self.direct.iter().any(|(it, touch)| it.has_failed(&touch.range)) {
                return true;
            }
            self.clean_at.store(failed_writes, Relaxed);
        }
        self.bound(bindings).any(|(_, it, touch)| it.has_failed(&touch.range))
    }
}

/// What touches the region at `place` among those of command `index`.
fn toucher(list: &CommandList, index: usize, place: usize) -> Toucher {
    match list.op(index) {
        Op::Dispatch(DispatchOp { grid: Grid::Indirect, .. }) if place == 0 => Toucher::Transfer,
        Op::Dispatch(op) if list.kernel(op.kernel).contract.is_none() => Toucher::Dispatch,
        Op::Dispatch(_) | Op::Native { is_collective: false, .. } => Toucher::Code,
        _ => Toucher::Transfer,
    }
}

impl Recorded {
    /// The error that a submission with `bindings` would read. Without one, the errors that it would
    /// overwrite, if it touches any.
    #[inline]
    pub(crate) fn check_contents<'a>(
        &'a self,
        bindings: &'a [Buffer],
    ) -> Result<Option<Overwritten<'a>>> {
        let failed_writes = self.device.state().failed_writes();
        if failed_writes == 0 || !self.footprint.has_failed(bindings, failed_writes) {
            return Ok(None);
        }
        let mut overwritten = Overwritten::default();
        self.follow_accesses(&self.list, bindings, &mut overwritten).map(|()| Some(overwritten))
    }

    fn follow_accesses<'a>(
        &'a self,
        list: &CommandList,
        bindings: &'a [Buffer],
        overwritten: &mut Overwritten<'a>,
    ) -> Result<()> {
        for index in 0..list.len() {
            // A command reads before it writes. Collectives that share one are in program order.
            let is_in_order = matches!(list.op(index), Op::Native { is_collective: true, .. });
            let mut regions = SmallVec::<[Region; 8]>::from_slice(list.regions(index));
            regions.sort_by_key(|it| !is_in_order && it.access == Access::Overwrite);
            for region in regions {
                if let Some((allocation, range)) = self.locate(region, bindings) {
                    overwritten.access(allocation, range, region.access)?;
                }
            }
            // A body may not run, so what it overwrites counts only within it.
            for body in list.bodies(index) {
                self.follow_accesses(body, bindings, &mut overwritten.clone())?;
            }
        }
        Ok(())
    }

    /// Updates the errors that the bytes of a finished submission hold, and returns its outcome.
    pub(crate) fn note_outcome(&self, bindings: &[Buffer], outcome: Result<()>) -> Result<()> {
        let overwritten = outcome.and_then(|()| self.check_contents(bindings));
        let outcome = overwritten.map(|it| it.into_iter().for_each(Overwritten::clear_errors));
        if outcome.is_err() {
            self.list.for_each_command(&mut |list, index| {
                for &region in list.regions(index) {
                    if let Some((allocation, range)) = self.locate(region, bindings) {
                        allocation.note_outcome(&range, region.access, &outcome);
                    }
                }
            });
        }
        outcome
    }

    /// Where `region` lies under `bindings`, if that is in the user's memory.
    pub(super) fn locate<'a>(
        &'a self,
        region: Region,
        bindings: &'a [Buffer],
    ) -> Option<(&'a Arc<Allocation>, Range<usize>)> {
        self.table.entries[region.entry()].locate(bindings, &region.range())
    }
}
