//! All that a command buffer's commands refer to: one entry per allocation, slot or variable.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::variable::Declared;
use crate::ir::{REPORTS, Region, Word};
use crate::memory::{Allocation, Operand, Slot, Target};
use crate::{Buffer, Device, ElementInfo, Result, ensure, error};

pub(crate) struct Table {
    pub(super) id: u64,
    pub(crate) entries: Vec<Entry>,
    pub(super) slots: Vec<Bindable>,
    pub(super) variables: Vec<Declared>,
    /// Its own scratch memory. After that comes what the command buffers that it runs all share.
    own_scratch: ScratchPart,
    child_scratch: ScratchPart,
    /// The entries past the first [`SCANNED`], by the address of their allocation.
    by_allocation: HashMap<usize, u32>,
    /// What to [undo](Self::undo) should a body fail, oldest first. It is kept while any is open.
    pub(super) changes: Option<Vec<Undo>>,
}

/// What was so before one change.
pub(super) enum Undo {
    Added(u32),
    Aligned { entry: u32, alignment: u32 },
    Narrowed { variable: usize, range: RangeInclusive<u32> },
}

/// A slot that each submission binds.
#[derive(Clone, Copy)]
pub(super) struct Bindable {
    entry: u32,
    pub(super) len: usize,
    pub(super) element: Option<ElementInfo>,
}

#[derive(Default)]
struct ScratchPart {
    entry: Option<u32>,
    len: usize,
}

/// Each piece of scratch memory starts at a multiple of this.
const SCRATCH_ALIGNMENT: usize = 256;

/// Searching this many entries is faster than hashing, and most command buffers have no more.
const SCANNED: usize = 16;

pub(crate) struct Entry {
    pub(crate) source: Source,
    pub(super) alignment: u32,
}

pub(crate) enum Source {
    Updates,
    Reports,
    Allocation(Arc<Allocation>),
    Slot(usize),
    OwnScratch,
    ChildScratch,
    Variable(usize),
    /// A fixed value used in place of a variable.
    Constant(Word),
}

impl Table {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut entries = Vec::with_capacity(8);
        entries.extend([Source::Updates, Source::Reports].map(Entry::new));
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            entries,
            slots: Vec::new(),
            variables: Vec::new(),
            own_scratch: ScratchPart::default(),
            child_scratch: ScratchPart::default(),
            by_allocation: HashMap::new(),
            changes: None,
        }
    }

    pub(super) fn add(&mut self, source: Source) -> u32 {
        self.entries.push(Entry::new(source));
        self.entries.len() as u32 - 1
    }

    pub(super) fn slot(&mut self, len: usize, element: Option<ElementInfo>) -> Slot {
        let entry = self.add(Source::Slot(self.slots.len()));
        self.slots.push(Bindable { entry, len, element });
        Slot { recorder: self.id, entry, start: 0, end: len }
    }

    /// More of its own scratch memory. A total that no memory could have is refused at `finish`.
    pub(super) fn scratch(&mut self, len: usize) -> Slot {
        let entry = self.own_scratch.entry.unwrap_or_else(|| self.add(Source::OwnScratch));
        let start = self.own_scratch.len;
        let end = start.saturating_add(len);
        let padded = end.checked_next_multiple_of(SCRATCH_ALIGNMENT).unwrap_or(usize::MAX);
        self.own_scratch = ScratchPart { entry: Some(entry), len: padded };
        Slot { recorder: self.id, entry, start, end }
    }

    /// The first `len` bytes of the scratch memory for the command buffers that it runs.
    pub(super) fn scratch_for_child(&mut self, len: usize) -> Slot {
        let entry = self.child_scratch.entry.unwrap_or_else(|| self.add(Source::ChildScratch));
        self.child_scratch =
            ScratchPart { entry: Some(entry), len: self.child_scratch.len.max(len) };
        Slot { recorder: self.id, entry, start: 0, end: len }
    }

    /// The bytes of scratch memory that a submission needs.
    pub(crate) fn scratch_len(&self) -> usize {
        self.own_scratch.len.saturating_add(self.child_scratch.len)
    }

    /// Where in those [`Source::ChildScratch`] starts.
    pub(crate) fn child_scratch_start(&self) -> usize {
        self.own_scratch.len
    }

    /// The entries that may differ between submissions.
    pub(crate) fn varying(&self) -> impl Iterator<Item = usize> {
        let slots = self.slots.iter().map(|slot| slot.entry);
        let variables = self.variables.iter().map(|variable| variable.entry);
        let scratch = self.own_scratch.entry.into_iter().chain(self.child_scratch.entry);
        slots.chain(variables).chain(scratch).chain([REPORTS]).map(|entry| entry as usize)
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
            Target::Variable(_) => {
                return Err(error!(InvalidArgument, "memory is wanted, not a variable"));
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

    /// The region of an operand that passed [`check`](Self::check) with this `alignment`.
    pub(super) fn region(&mut self, operand: &Operand<'_>, alignment: u32) -> Region {
        let entry = match operand.target {
            Target::Variable(variable) => return self.variable_region(variable),
            Target::Slot(slot) => slot.entry,
            Target::Buffer(Buffer { allocation, .. }) => {
                self.find(allocation).unwrap_or_else(|| self.insert(allocation))
            }
        };
        let range = operand.range();
        let Entry { source, alignment: known } = &mut self.entries[entry as usize];
        if alignment > *known && !range.is_empty() {
            let undo = Undo::Aligned { entry, alignment: std::mem::replace(known, alignment) };
            self.changes.as_mut().map(|changes| changes.push(undo)).unwrap_or_default();
        }
        let is_bound = matches!(source, Source::Slot(_));
        Region { entry, access: operand.access, offset: range.start, len: range.len(), is_bound }
    }

    /// Has submissions take turns with all others that name this [token](Allocation::token).
    pub(super) fn name_token(&mut self, token: &Arc<Allocation>) {
        self.find(token).unwrap_or_else(|| self.insert(token));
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
        self.changes.iter_mut().for_each(|changes| changes.push(Undo::Added(index as u32)));
        index as u32
    }

    /// Undoes all changes but the first `kept`.
    pub(super) fn undo(&mut self, kept: usize) {
        for change in self.changes.iter_mut().flat_map(|changes| changes.drain(kept..).rev()) {
            match change {
                Undo::Added(entry) => {
                    let unused = Source::Constant(Word(0));
                    let source =
                        std::mem::replace(&mut self.entries[entry as usize].source, unused);
                    if let Source::Allocation(allocation) = source {
                        self.by_allocation.remove(&Arc::as_ptr(&allocation).addr());
                    }
                }
                Undo::Aligned { entry, alignment } => {
                    self.entries[entry as usize].alignment = alignment
                }
                Undo::Narrowed { variable, range } => self.variables[variable].range = range,
            }
        }
    }

    /// Refuses an array of the `given` type for a slot of another.
    pub(crate) fn check_element(&self, slot: usize, given: Option<ElementInfo>) -> Result<()> {
        ElementInfo::check(self.slots.get(slot).and_then(|it| it.element), given)
            .map_err(|error| error.context(format_args!("slot {slot}")))
    }

    /// Checks one submission's buffers against the slots.
    pub(super) fn check_bindings(&self, device: &Device, bindings: &[Buffer]) -> Result<()> {
        let wanted = self.slots.len();
        let given = bindings.len();
        ensure!(wanted == given, InvalidArgument, "{given} buffers were bound to {wanted} slots");
        for (slot, (&Bindable { entry, len, .. }, buffer)) in
            self.slots.iter().zip(bindings).enumerate()
        {
            device.check_owns(format_args!("the buffer for slot {slot}"), buffer.device())?;
            let bound = buffer.len();
            let alignment = self.entries[entry as usize].alignment;
            ensure!(
                bound >= len,
                OutOfRange,
                "slot {slot} needs {len} bytes, but its buffer{} has {bound}",
                buffer.allocation.label.get()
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
}

impl Entry {
    fn new(source: Source) -> Self {
        Self { source, alignment: 1 }
    }

    /// Where `range` of this entry lies under `bindings`, if that is in the user's memory.
    pub(crate) fn locate<'a>(
        &'a self,
        bindings: &'a [Buffer],
        range: &Range<usize>,
    ) -> Option<(&'a Arc<Allocation>, Range<usize>)> {
        match &self.source {
            Source::Allocation(allocation) => Some((allocation, range.clone())),
            Source::Slot(slot) => {
                let Buffer { allocation, range: bound } = &bindings[*slot];
                Some((allocation, bound.start + range.start..bound.start + range.end))
            }
            _ => None,
        }
    }
}
