//! A program's commands, and their translation to hal-core's.
//!
//! They are kept until the end of recording because only then are the slots' lengths known, and
//! after it so that a fork can record them again over its own state.

use std::sync::Arc;

use hal_core::{Arg, Buffer, Channel, Device, Operand, Order, ParamUse, Recorder, Result, error};
use smallvec::SmallVec;

use super::device::NamedKernel;
use super::{Memory, channel};
use crate::bytes::SharedBytes;

#[derive(Clone, Debug, Default)]
pub(super) struct Commands {
    list: Vec<Command>,
    /// The operands of all commands, in order.
    pub(super) regions: Vec<Region>,
    /// The constants of all dispatches, in order.
    pub(super) constants: Vec<u32>,
    /// How much of each slot is used.
    slots: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Command {
    Fill(Pattern),
    Update(SharedBytes),
    /// Its operands are the source and the target.
    Copy,
    /// With no grid, its first operand holds one.
    Dispatch {
        kernel: Arc<NamedKernel>,
        grid: Option<[u32; 3]>,
        bindings: usize,
        constants: usize,
    },
    /// Its operands are what it sends and what it receives.
    Collective {
        channel: Channel,
        code: u32,
        peers: u32,
    },
    Barrier,
    PushGroup(String),
    PopGroup,
}

#[derive(Clone, Debug)]
pub(super) struct Region {
    pub(super) place: Place,
    pub(super) offset: u64,
    pub(super) len: u64,
}

#[derive(Clone, Debug)]
pub(super) enum Place {
    Memory(Arc<Memory>),
    Slot(usize),
}

/// A value to fill with, and its size in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pattern {
    pub(super) value: u64,
    pub(super) size: u32,
}

impl Pattern {
    pub(super) fn fill(self, recorder: &mut Recorder, target: Operand<'_>) -> Result<()> {
        let Self { value, size } = self;
        match size {
            1 => recorder.fill(target, value as u8),
            2 => recorder.fill(target, value as u16),
            4 => recorder.fill(target, value as u32),
            8 => recorder.fill(target, value),
            _ => Err(error!(InvalidArgument, "cannot fill with a {size}-byte pattern")),
        }
    }
}

/// The commands, recorded into a hal-core command buffer.
#[derive(Debug)]
pub(super) struct Recorded {
    pub(super) commands: hal_core::CommandBuffer,
    /// How many slots the program binds.
    pub(super) slots: usize,
    /// Memory on other devices. Each has an extra slot, after the program's own.
    pub(super) foreign: Vec<Arc<Memory>>,
}

/// A [`Region`] as hal-core takes it.
enum Bound {
    Buffer(Buffer),
    Slot(hal_core::Slot),
}

impl Commands {
    /// Adds a command over the regions and constants added since the last.
    pub(super) fn push(&mut self, command: Command) {
        self.list.push(command);
    }

    pub(super) fn push_region(&mut self, region: Region) {
        if let Place::Slot(slot) = region.place {
            self.slots.resize(self.slots.len().max(slot + 1), 0);
            self.slots[slot] = self.slots[slot].max(region.end());
        }
        self.regions.push(region);
    }

    /// The kernel and the bindings of each dispatch.
    pub(super) fn dispatches(&self) -> impl Iterator<Item = (&NamedKernel, &[Region])> {
        let mut end = 0;
        self.list.iter().filter_map(move |command| {
            end += match command {
                Command::Dispatch { grid, bindings, .. } => bindings + usize::from(grid.is_none()),
                Command::Copy | Command::Collective { .. } => 2,
                Command::Fill(_) | Command::Update(_) => 1,
                Command::Barrier | Command::PushGroup(_) | Command::PopGroup => 0,
            };
            let Command::Dispatch { kernel, bindings, .. } = command else { return None };
            Some((&**kernel, &self.regions[end - bindings..end]))
        })
    }

    /// # Safety
    ///
    /// The dispatches are sound.
    pub(super) unsafe fn record(&self, device: &Device, recorder: Recorder) -> Result<Recorded> {
        let mut rec = recorder.with_order(Order::Explicit);
        let slots: SmallVec<[_; 8]> = self.slots.iter().map(|&len| rec.slot(len)).collect();
        let mut foreign = Vec::new();
        let bound = self.regions.iter().map(|region| match &region.place {
            Place::Memory(memory) if memory.buffer.device() != device => {
                let memory = memory.clone().subspan(region.offset, region.len)?;
                let slot = rec.slot(memory.buffer.len());
                foreign.push(memory);
                Ok(Bound::Slot(slot))
            }
            Place::Memory(memory) => memory.slice(region.offset, region.len).map(Bound::Buffer),
            Place::Slot(slot) => {
                slots[*slot].slice(region.offset as usize..region.end()).map(Bound::Slot)
            }
        });
        let bound = bound.collect::<Result<Vec<_>>>()?;
        let mut operands = bound.iter().zip(&self.regions).map(|(bound, region)| match bound {
            Bound::Buffer(buffer) if region.is_constant() => (buffer.read(), buffer.read()),
            Bound::Buffer(buffer) => (buffer.may_write(), buffer.read()),
            Bound::Slot(slot) => (slot.may_write(), slot.read()),
        });
        // A module does not say which bindings a kernel writes, but its PTX may.
        let mut next_binding = |is_read_only: bool| {
            let (any, read) = operands.next().expect("a command is pushed after its operands");
            if is_read_only { read } else { any }
        };
        let mut values = self.constants.iter().map(|value| Arg::bytes(bytemuck::bytes_of(value)));
        let mut args = Vec::new();
        for command in &self.list {
            let mut next = || next_binding(false);
            match command {
                Command::Fill(pattern) => pattern.fill(&mut rec, next())?,
                Command::Update(bytes) => rec.update(next(), bytes)?,
                Command::Copy => rec.copy(next(), next())?,
                Command::Dispatch { kernel, grid, bindings, constants } => {
                    let (kernel, grid) = (&kernel.kernel, grid.ok_or_else(&mut next));
                    args.clear();
                    let uses = &kernel.info().param_uses;
                    let is_read_only = |index| uses.get(index).is_some_and(ParamUse::is_read_only);
                    args.extend((0..*bindings).map(|it| Arg::from(next_binding(is_read_only(it)))));
                    args.extend(values.by_ref().take(*constants));
                    match grid {
                        // SAFETY: the caller vouches for the dispatch.
                        Ok(grid) => unsafe { rec.dispatch(kernel, grid, &args) }?,
                        // SAFETY: as above.
                        Err(counts) => unsafe { rec.dispatch_indirect(kernel, counts, &args) }?,
                    }
                }
                Command::Collective { channel, code, peers } => {
                    rec.collective(channel, channel::collective(*code, *peers, next(), next())?)?;
                }
                Command::Barrier => rec.barrier(),
                Command::PushGroup(label) => rec.push_group(label)?,
                Command::PopGroup => rec.pop_group()?,
            }
        }
        Ok(Recorded { commands: rec.finish()?, slots: self.slots.len(), foreign })
    }
}

impl Region {
    fn is_constant(&self) -> bool {
        matches!(&self.place, Place::Memory(memory) if memory.allocation.constant)
    }

    fn end(&self) -> usize {
        self.offset.saturating_add(self.len) as usize
    }
}
