//! `hal.command_buffer.*`: collects a program's [`Commands`].

use std::sync::{Arc, Mutex, OnceLock};

use hal_core::{Channel, Device, Result, ensure, error};

use super::buffer::WHOLE;
use super::commands::{Command, Commands, Pattern, Place, Recorded, Region};
use super::device::Executable;
use super::{Memory, Runtime};
use crate::vm::{Args, Bytes, Slot, lock, objects};

const ONE_SHOT: u32 = 1;
/// Far above the one slot for each input, output and transient buffer that a program needs.
const MAX_SLOTS: u32 = 1 << 20;

#[derive(Debug)]
pub(super) struct CommandBuffer {
    pub(super) commands: Mutex<Commands>,
    finished: OnceLock<Recorded>,
    device: Device,
    slot_capacity: u32,
    reusable: bool,
}

objects!(CommandBuffer => "hal.command_buffer");

impl CommandBuffer {
    pub(super) fn finished(&self) -> Result<&Recorded> {
        let unfinished = || error!(FailedPrecondition, "a command buffer is still being recorded");
        self.finished.get().ok_or_else(unfinished)
    }

    /// A copy of this command buffer that holds `commands` instead.
    pub(super) fn with_commands(&self, commands: Commands) -> Result<Self> {
        let copy = Self {
            commands: Mutex::new(commands),
            finished: OnceLock::new(),
            device: self.device.clone(),
            ..*self
        };
        if self.finished.get().is_some() {
            copy.finish()?;
        }
        Ok(copy)
    }

    fn finish(&self) -> Result<()> {
        let device = &self.device;
        let recorder = if self.reusable { device.record_reusable() } else { device.record() };
        // SAFETY: whoever linked the runtime vouched for the module's dispatches.
        let recorded = unsafe { lock(&self.commands).record(device, recorder) }?;
        self.finished.get_or_init(|| recorded);
        Ok(())
    }

    /// The buffer that is argument `buffer` or, if that is null, the slot that is argument `slot`.
    fn region(
        &self,
        args: Args<'_>,
        [slot, buffer]: [usize; 2],
        [offset, len]: [u64; 2],
    ) -> Result<Region> {
        let slot: u32 = args.scalar(slot);
        let place = match Memory::nullable(args, buffer)? {
            Some(memory) => Place::Memory(memory),
            None if slot < self.slot_capacity => {
                ensure!(len != WHOLE, Unsupported, "a command uses slot {slot} with no length");
                Place::Slot(slot as usize)
            }
            None if len == 0 => Place::Memory(Arc::new(Memory::external(self.device.allocate(0)?))),
            None => return Err(error!(OutOfRange, "a command buffer has no slot {slot}")),
        };
        Ok(Region { place, offset, len })
    }

    /// Adds `command`, or on an error nothing.
    fn push(
        &self,
        command: Command,
        regions: impl IntoIterator<Item = Result<Region>>,
        constants: impl IntoIterator<Item = u32>,
    ) -> Result<()> {
        ensure!(self.finished.get().is_none(), FailedPrecondition, "a command buffer is finished");
        let mut commands = lock(&self.commands);
        let before = commands.regions.len();
        for region in regions {
            let region = region.inspect_err(|_| commands.regions.truncate(before))?;
            commands.push_region(region);
        }
        commands.constants.extend(constants);
        commands.push(command);
        Ok(())
    }
}

/// Adds a command with `regions`, each as the positions of its slot, buffer, offset and length.
fn push<const N: usize>(args: Args<'_>, command: Command, regions: [[usize; 4]; N]) -> Result<()> {
    let this = args.object::<CommandBuffer>(0)?;
    let regions = regions.map(|[slot, buffer, offset, len]| {
        this.region(args, [slot, buffer], [args.scalar(offset), args.scalar(len)])
    });
    this.push(command, regions, [])
}

/// Only what the initializer records is kept between calls. A command buffer that a call records
/// runs once even if it is not marked so, and a graph would cost it more than it saves.
pub(super) fn create(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let reusable = args.scalar::<u32>(1) & ONE_SHOT == 0 && runtime.loading.is_some();
    let slot_capacity: u32 = args.scalar(4);
    ensure!(slot_capacity <= MAX_SLOTS, OutOfRange, "a command buffer has over {MAX_SLOTS} slots");
    Ok(Slot::object(CommandBuffer {
        commands: Mutex::default(),
        finished: OnceLock::new(),
        device: runtime.queue(args)?.device().clone(),
        slot_capacity,
        reusable,
    }))
}

pub(super) fn finalize(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let this = args.object::<CommandBuffer>(0)?;
    runtime.weight_check.check_types(&lock(&this.commands), &[])?;
    this.finish()
}

pub(super) fn begin_group(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    push(args, Command::PushGroup(args.text(1)?.into_owned()), [])
}

pub(super) fn end_group(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    push(args, Command::PopGroup, [])
}

pub(super) fn barrier(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    push(args, Command::Barrier, [])
}

pub(super) fn fill(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    let pattern = Pattern { value: args.scalar(5), size: args.scalar(6) };
    push(args, Command::Fill(pattern), [[4, 1, 2, 3]])
}

pub(super) fn update(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    let bytes = args.object::<Bytes>(1)?.snapshot(args.scalar(2), args.scalar(5))?;
    push(args, Command::Update(bytes), [[6, 3, 4, 5]])
}

pub(super) fn copy(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    push(args, Command::Copy, [[1, 3, 4, 7], [2, 5, 6, 7]])
}

pub(super) fn collective(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    let channel = args.object::<Channel>(1)?.clone();
    let command = Command::Collective { channel, code: args.scalar(2), peers: args.scalar(3) };
    push(args, command, [[4, 6, 8, 9], [5, 7, 10, 11]])
}

pub(super) fn dispatch(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    push_dispatch(args, Some([3, 4, 5].map(|position| args.scalar(position))))
}

pub(super) fn dispatch_indirect(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    push_dispatch(args, None)
}

/// With no `grid`, arguments 3 to 5 are the slot, buffer and offset at which the device finds one.
fn push_dispatch(args: Args<'_>, grid: Option<[u32; 3]>) -> Result<()> {
    let this = args.object::<CommandBuffer>(0)?;
    let kernel = args.object::<Executable>(1)?.kernel(args.scalar(2))?.clone();
    let (constants, rest) = args.repeated(7, 1);
    let (bindings, _) = rest.repeated(0, 5);
    let command =
        Command::Dispatch { kernel, grid, bindings: bindings.len(), constants: constants.len() };
    let counts_len = size_of::<[u32; 3]>() as u64;
    let counts = grid.is_none().then(|| this.region(args, [3, 4], [args.scalar(5), counts_len]));
    let bindings = bindings.map(|it| this.region(it, [1, 2], [it.scalar(3), it.scalar(4)]));
    this.push(command, counts.into_iter().chain(bindings), constants.map(|it| it.scalar(0)))
}
