//! The memory that a command buffer names: one entry per allocation or slot.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::operand::{Operand, Slot, Target};
use crate::ir::{Access, REPORTS, Region};
use crate::memory::{Allocation, Touch, overlap};
use crate::{Buffer, Device, Result, ensure};

pub(crate) struct Table {
    id: u64,
    pub(crate) entries: Vec<Entry>,
    /// Each slot's entry and length.
    slots: Vec<(u32, usize)>,
    /// The entries past the first [`SCANNED`], by the address of their allocation.
    by_allocation: HashMap<usize, u32>,
}

/// Searching this many entries is faster than hashing, and most command buffers have no more.
const SCANNED: usize = 16;

pub(crate) struct Entry {
    pub(crate) source: Source,
    /// From the first byte that commands touch to the last.
    pub(crate) touched: Range<usize>,
    pub(crate) access: Access,
    /// The end of the bytes that must be backed: all but those that only kernels name.
    pub(super) backed_to: usize,
    alignment: u32,
}

pub(crate) enum Source {
    Updates,
    Reports,
    Allocation(Arc<Allocation>),
    Slot(usize),
}

impl Table {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut entries = Vec::with_capacity(8);
        entries.extend([Source::Updates, Source::Reports].map(Entry::new));
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, entries, slots: Vec::new(), by_allocation: HashMap::new() }
    }

    pub(super) fn slot(&mut self, len: usize) -> Slot {
        let entry = self.entries.len() as u32;
        self.entries.push(Entry::new(Source::Slot(self.slots.len())));
        self.slots.push((entry, len));
        Slot { recorder: self.id, entry, start: 0, end: len }
    }

    /// The slots' entries.
    pub(crate) fn slots(&self) -> impl Iterator<Item = &Entry> {
        self.slots.iter().map(|&(entry, _)| &self.entries[entry as usize])
    }

    /// The entries whose addresses may differ between submissions.
    pub(crate) fn varying(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().map(|&(entry, _)| entry).chain([REPORTS]).map(|entry| entry as usize)
    }

    /// Checks what can be known of `operand` before slots are bound.
    pub(super) fn check(
        &self,
        device: &Device,
        operand: &Operand<'_>,
        alignment: u32,
    ) -> Result<()> {
        let offset = operand.range().start;
        let aligned = match operand.target {
            Target::Buffer(buffer) => {
                device.check_owns("the buffer", buffer.device())?;
                buffer.allocation.is_aligned(offset, alignment)
            }
            Target::Slot(slot) => {
                ensure!(
                    slot.recorder == self.id,
                    InvalidArgument,
                    "the slot is another recorder's"
                );
                offset.is_multiple_of(alignment as usize)
            }
        };
        ensure!(
            aligned || operand.len() == 0,
            InvalidArgument,
            "bytes {:?} are not aligned to {alignment}",
            operand.range()
        );
        Ok(())
    }

    /// Notes a use of an operand that passed [`check`](Self::check).
    pub(super) fn region(&mut self, operand: &Operand<'_>, alignment: u32) -> Region {
        let region = self.kernel_region(operand, alignment);
        if !region.is_empty() {
            let entry = &mut self.entries[region.entry()];
            entry.backed_to = entry.backed_to.max(region.range().end);
        }
        region
    }

    /// The same for a kernel, which may name more of a growable buffer than is backed.
    pub(super) fn kernel_region(&mut self, operand: &Operand<'_>, alignment: u32) -> Region {
        let index = match operand.target {
            Target::Slot(slot) => slot.entry,
            Target::Buffer(Buffer { allocation, .. }) => {
                self.find(allocation).unwrap_or_else(|| self.insert(allocation))
            }
        };
        let (entry, range) = (&mut self.entries[index as usize], operand.range());
        if !range.is_empty() {
            let known = if entry.touched.is_empty() { &range } else { &entry.touched };
            entry.touched = known.start.min(range.start)..known.end.max(range.end);
            entry.access = entry.access.max(operand.access);
            entry.alignment = entry.alignment.max(alignment);
        }
        Region { entry: index, access: operand.access, offset: range.start, len: range.len() }
    }

    fn find(&self, allocation: &Arc<Allocation>) -> Option<u32> {
        let is_it = |entry: &Entry| match &entry.source {
            Source::Allocation(it) => Arc::ptr_eq(it, allocation),
            _ => false,
        };
        let scanned = self.entries.iter().take(SCANNED).position(is_it).map(|index| index as u32);
        scanned.or_else(|| self.by_allocation.get(&Arc::as_ptr(allocation).addr()).copied())
    }

    fn insert(&mut self, allocation: &Arc<Allocation>) -> u32 {
        let index = self.entries.len();
        if index >= SCANNED {
            self.by_allocation.insert(Arc::as_ptr(allocation).addr(), index as u32);
        }
        self.entries.push(Entry::new(Source::Allocation(allocation.clone())));
        index as u32
    }

    /// Checks one submission's buffers against the slots.
    pub(super) fn check_bindings(&self, device: &Device, bindings: &[Buffer]) -> Result<()> {
        let (wanted, given) = (self.slots.len(), bindings.len());
        ensure!(wanted == given, InvalidArgument, "{given} buffers were bound to {wanted} slots");
        for (slot, (&(entry, len), buffer)) in self.slots.iter().zip(bindings).enumerate() {
            device.check_owns(format_args!("the buffer for slot {slot}"), buffer.device())?;
            let (bound, alignment) = (buffer.len(), self.entries[entry as usize].alignment);
            ensure!(
                bound >= len,
                OutOfRange,
                "slot {slot} needs {len} bytes, but its buffer has {bound}"
            );
            ensure!(
                buffer.allocation.is_aligned(buffer.range.start, alignment),
                InvalidArgument,
                "slot {slot} must be aligned to {alignment}, but its buffer starts at byte {}",
                buffer.range.start
            );
        }
        Ok(())
    }

    /// Whether `bindings` make two entries share bytes that one of them writes.
    pub(super) fn aliases(&self, bindings: &[Buffer]) -> bool {
        let mut uses = smallvec::SmallVec::<[_; 16]>::new();
        for &(entry, _) in &self.slots {
            let entry = &self.entries[entry as usize];
            let Some((allocation, range)) = entry.locate(bindings, &entry.touched) else {
                continue;
            };
            if let Some(direct) = self.find(allocation).map(|index| &self.entries[index as usize])
                && direct.access.max(entry.access) == Access::Write
                && overlap(&direct.touched, &range)
            {
                return true;
            }
            uses.push((Arc::as_ptr(allocation), range, entry.access));
        }
        uses.retain(|(_, range, _)| range.start < range.end);
        uses.sort_unstable_by_key(|(allocation, range, _)| (*allocation, range.start));
        uses.chunk_by(|a, b| a.0 == b.0).any(|same_allocation| {
            let (mut touched_to, mut written_to) = (0, 0);
            same_allocation.iter().any(|(_, range, access)| {
                let clear_from = if *access == Access::Write { touched_to } else { written_to };
                touched_to = touched_to.max(range.end);
                if *access == Access::Write {
                    written_to = written_to.max(range.end);
                }
                range.start < clear_from
            })
        })
    }
}

impl Entry {
    fn new(source: Source) -> Self {
        Self { source, touched: 0..0, access: Access::Read, backed_to: 0, alignment: 1 }
    }

    /// What a submission with `bindings` does to this entry, if that is in the user's memory.
    pub(crate) fn touch<'a>(
        &'a self,
        bindings: &'a [Buffer],
    ) -> Option<(&'a Arc<Allocation>, Touch)> {
        let (allocation, range) = self.locate(bindings, &self.touched)?;
        let backed_to = match self.backed_to {
            0 => 0,
            end => end + (range.start - self.touched.start),
        };
        Some((allocation, Touch { range, access: self.access, backed_to }))
    }

    /// Where `range` of this entry lies under `bindings`, if that is in the user's memory.
    pub(crate) fn locate<'a>(
        &'a self,
        bindings: &'a [Buffer],
        range: &Range<usize>,
    ) -> Option<(&'a Arc<Allocation>, Range<usize>)> {
        match &self.source {
            Source::Updates | Source::Reports => None,
            Source::Allocation(allocation) => Some((allocation, range.clone())),
            Source::Slot(slot) => {
                let Buffer { allocation, range: bound } = &bindings[*slot];
                Some((allocation, bound.start + range.start..bound.start + range.end))
            }
        }
    }
}
