//! `hal.device.queue.*`. Each starts with a device, an affinity, and fences to wait for and signal.

use hal_core::{Buffer, MemoryKind, Result, ensure, error};
use smallvec::SmallVec;

use super::buffer::{Allocation, Request, WHOLE};
use super::command_buffer::CommandBuffer;
use super::commands::{Pattern, Recorded};
use super::mirror::Mirrors;
use super::schedule::Fences;
use super::{Memory, Runtime};
use crate::bytes::SharedBytes;
use crate::vm::{Args, Bytes, Slot, lock, objects};

/// Host bytes that a queue can read. As in IREE, it cannot write them.
#[derive(Debug)]
struct File(SharedBytes);

objects!(File => "hal.file");

pub(super) fn fences(args: Args<'_>) -> Result<Fences<'_>> {
    Ok(Fences { wait: args.nullable(2)?, signal: args.nullable(3)? })
}

pub(super) fn alloca(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let request = Request::new(args, 5);
    let len: u64 = args.scalar(7);
    let queue = runtime.queue(args)?;
    if request.kind != MemoryKind::Device {
        let memory = request.allocate(queue.device(), len)?;
        return barrier(runtime, args).map(|()| Slot::object(memory));
    }
    let alloca = queue.alloca(len as usize);
    let (whole, _) = runtime.schedule.send(fences(args)?, alloca)?;
    let allocation =
        Allocation { constant: request.constant, from_alloca: true, ..Allocation::new(whole) };
    Ok(Slot::object(Memory::all_of(allocation)))
}

/// Memory that is not from an alloca is freed with its last reference instead.
pub(super) fn dealloca(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let memory = Memory::argument(args, 4)?;
    let Allocation { whole, from_alloca: true, .. } = &*memory.allocation else {
        return barrier(runtime, args);
    };
    let dealloca = runtime.schedule.queue_on(whole.device())?.dealloca(whole);
    runtime.schedule.send(fences(args)?, dealloca).map(drop)
}

pub(super) fn barrier(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    runtime.schedule.barrier(fences(args)?)
}

pub(super) fn fill(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let target = Memory::range(args, 4, args.scalar(6))?;
    let mut recorder = target.device().record();
    Pattern { value: args.scalar(7), size: args.scalar(8) }.fill(&mut recorder, target.write())?;
    let fill = runtime.schedule.queue_on(target.device())?.submit(&recorder.finish()?);
    runtime.schedule.send(fences(args)?, fill).map(drop)
}

pub(super) fn update(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let target = Memory::range(args, 6, args.scalar(8))?;
    let bytes = args.object::<Bytes>(4)?.snapshot(args.scalar(5), target.len() as u64)?;
    let update = runtime.schedule.queue_on(target.device())?.update(&target, &bytes);
    runtime.schedule.send(fences(args)?, update).map(drop)
}

pub(super) fn copy(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let len = args.scalar(8);
    let source = Memory::range(args, 4, len)?;
    let target = Memory::range(args, 6, len)?;
    let copy = runtime.schedule.queue_on(target.device())?.copy_between_devices(&source, &target);
    runtime.schedule.send(fences(args)?, copy).map(drop)
}

pub(super) fn file_from_memory(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::object(File(args.object::<Bytes>(3)?.snapshot(args.scalar(4), args.scalar(5))?)))
}

pub(super) fn read(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let target = Memory::range(args, 6, args.scalar(8))?;
    let bytes = args.object::<File>(4)?.0.slice(args.scalar(5), target.len() as u64)?;
    runtime.upload(fences(args)?, bytes, &target).map(drop)
}

pub(super) fn write(_: &mut Runtime, _: Args<'_>) -> Result<()> {
    Err(error!(Unsupported, "the module writes to a file, and all of its files are read-only"))
}

pub(super) fn execute(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    submit(runtime, args, std::iter::empty())
}

pub(super) fn execute_indirect(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    submit(runtime, args, args.repeated(6, 3).0)
}

/// Each entry of `table` is a buffer, an offset and a length.
fn submit<'a>(
    runtime: &mut Runtime,
    args: Args<'_>,
    table: impl ExactSizeIterator<Item = Args<'a>>,
) -> Result<()> {
    let command_buffer = args.object::<CommandBuffer>(4)?;
    let Recorded { commands, slots, foreign } = command_buffer.finished()?;
    let given = table.len();
    ensure!(given >= *slots, InvalidArgument, "{given} buffers are bound to {slots} slots");
    let queue = runtime.queue(args)?;
    let mut mirrors = Mirrors::default();
    let mut bindings = SmallVec::<[Buffer; 8]>::new();
    let mut weights = Vec::new();
    for (slot, entry) in table.take(*slots).enumerate() {
        let Some(memory) = Memory::nullable(entry, 0)? else {
            bindings.push(queue.device().allocate(0)?);
            continue;
        };
        bindings.push(mirrors.reach(queue, &memory, entry.scalar(1), entry.scalar(2))?);
        if memory.has_weights() {
            weights.resize(slot, None);
            weights.push(Some((memory, entry.scalar(1))));
        }
    }
    for memory in foreign {
        bindings.push(mirrors.reach(queue, memory, 0, WHOLE)?);
    }
    let submission = queue.submit(commands).bind(&bindings);
    if !weights.is_empty() {
        runtime.weight_check.check_types(&lock(&command_buffer.commands), &weights)?;
    }
    mirrors.send(runtime, fences(args)?, submission)
}
