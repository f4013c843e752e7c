//! `hal.allocator.*` and `hal.buffer.*`: untyped device memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use hal_core::{Buffer, Device, MemoryKind, Result, Timepoint, ensure, error};

use super::schedule::Fences;
use super::{Runtime, Upload, View};
use crate::bytes::{SharedBytes, little_endian, span};
use crate::vm::{Args, Bytes, Slot, downcast, objects};

/// The length that means "up to the end".
pub(super) const WHOLE: u64 = u64::MAX;

/// A range of an allocation.
#[derive(Debug)]
pub(crate) struct Memory {
    pub(crate) buffer: Buffer,
    pub(super) allocation: Arc<Allocation>,
    /// Where `buffer` starts in it.
    pub(super) offset: usize,
}

#[derive(Debug)]
pub(crate) struct Allocation {
    pub(super) whole: Buffer,
    /// Written only while the module loads, so that forks and other models can share it.
    pub(super) constant: bool,
    pub(super) from_alloca: bool,
    /// If it holds a weight that other models may share, the end of its upload.
    pub(super) uploaded: OnceLock<Timepoint>,
    /// The weights that were loaded into it, by offset.
    pub(super) weights: Mutex<BTreeMap<u64, hal_weights::Tensor>>,
}

impl Allocation {
    pub(super) fn new(whole: Buffer) -> Self {
        let (uploaded, weights) = Default::default();
        Self { whole, constant: false, from_alloca: false, uploaded, weights }
    }
}

objects!(Memory => "hal.buffer");

/// What a program says about the memory that it asks for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) kind: MemoryKind,
    pub(super) constant: bool,
}

impl Request {
    /// Reads the memory type at `position`, and the usage after it.
    pub(super) fn new(args: Args<'_>, position: usize) -> Self {
        const HOST_VISIBLE: u32 = 1 << 1;
        const DEVICE_LOCAL: u32 = 1 << 5;
        const IMMUTABLE: u32 = 1 << 19;
        let kind = match args.scalar::<u32>(position) & (HOST_VISIBLE | DEVICE_LOCAL) {
            HOST_VISIBLE => MemoryKind::Pinned,
            _ => MemoryKind::Device,
        };
        Self { kind, constant: args.scalar::<u32>(position + 1) & IMMUTABLE != 0 }
    }

    pub(super) fn allocate(self, device: &Device, len: u64) -> Result<Memory> {
        // A program writes what it allocates before it reads it.
        device.allocate_uninit_in(self.kind, len as usize).map(|buffer| self.wrap(buffer))
    }

    /// Wraps `whole`, which was allocated for this request.
    pub(super) fn wrap(self, whole: Buffer) -> Memory {
        Memory::all_of(Allocation { constant: self.constant, ..Allocation::new(whole) })
    }
}

impl Memory {
    pub(crate) fn external(whole: Buffer) -> Self {
        Self::all_of(Allocation::new(whole))
    }

    pub(super) fn all_of(allocation: impl Into<Arc<Allocation>>) -> Self {
        let allocation = allocation.into();
        Self { buffer: allocation.whole.clone(), allocation, offset: 0 }
    }

    /// The argument at `position`, if not null. A caller's tensor stands for its buffer.
    pub(super) fn nullable(args: Args<'_>, position: usize) -> Result<Option<Arc<Self>>> {
        match args.reference(position).as_ref().and_then(downcast::<View>) {
            Some(view) => Ok(Some(view.memory.clone())),
            None => args.shared(position),
        }
    }

    pub(super) fn argument(args: Args<'_>, position: usize) -> Result<Arc<Self>> {
        Self::nullable(args, position)?.ok_or_else(|| error!(InvalidArgument, "a buffer is null"))
    }

    /// `len` bytes of the argument at `position`, from the offset that is the next argument.
    pub(super) fn range(args: Args<'_>, position: usize, len: u64) -> Result<Buffer> {
        Self::argument(args, position)?.slice(args.scalar(position + 1), len)
    }

    pub(super) fn slice(&self, offset: u64, len: u64) -> Result<Buffer> {
        let size = self.buffer.len();
        let len = if len == WHOLE { (size as u64).saturating_sub(offset) } else { len };
        self.buffer.slice(span(offset, len, size)?)
    }

    pub(super) fn subspan(self: Arc<Self>, offset: u64, len: u64) -> Result<Arc<Self>> {
        if offset == 0 && len == self.buffer.len() as u64 {
            return Ok(self);
        }
        Ok(Arc::new(Self {
            buffer: self.slice(offset, len)?,
            allocation: self.allocation.clone(),
            offset: self.offset + offset as usize,
        }))
    }
}

impl Runtime {
    /// Streams `bytes` to `target`.
    pub(super) fn upload(
        &mut self,
        fences: Fences<'_>,
        bytes: SharedBytes,
        target: &Buffer,
    ) -> Result<Timepoint> {
        let upload = self.schedule.queue_on(target.device())?.upload(bytes, target);
        let done = self.schedule.send(fences, upload)?;
        if let Some(loading) = &mut self.loading {
            let sizes = vec![target.len() as u64];
            loading.uploads.push(Upload { end: done.clone(), sizes, progress: None });
        }
        Ok(done)
    }
}

pub(super) fn allocate(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Request::new(args, 2).allocate(runtime.queue(args)?.device(), args.scalar(4)).map(Slot::object)
}

/// Copies the bytes, since a device cannot in general use the host's where they are.
pub(super) fn import(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let source = args.object::<Bytes>(5)?;
    let offset = args.scalar(6);
    let len = match args.scalar(7) {
        WHOLE => (source.len() as u64).saturating_sub(offset),
        len => len,
    };
    let bytes = source.snapshot(offset, len)?;
    let memory = Request::new(args, 3).allocate(runtime.queue(args)?.device(), len)?;
    let done = runtime.upload(Fences::default(), bytes, &memory.buffer)?;
    runtime.schedule.follow(&[done]);
    Ok(Slot::object(memory))
}

/// Picks one of several pairs of a device and its queues. Any will do, since each device
/// can [reach](super::mirror) the others' memory.
pub(super) fn select(_: &mut Runtime, args: Args<'_>) -> Result<[Slot; 2]> {
    let first = args.repeated(3, 2).0.next();
    let first = first.ok_or_else(|| error!(InvalidArgument, "no device is offered to select"))?;
    Ok([Slot::Ref(first.reference(0).clone()), Slot::Bits(first.scalar(1))])
}

/// Answers whether the program is a buffer's only owner, and so should free it. Always no: a caller
/// may have a tensor of it, and it is freed anyway with its last reference.
pub(super) fn is_last_owner(_: &mut Runtime, _: Args<'_>) -> Result<Slot> {
    Ok(Slot::scalar(false))
}

/// All memory has every usage, so only the length can be wrong.
pub(super) fn assert(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    let len = Memory::argument(args, 0)?.buffer.len() as u64;
    let wanted: u64 = args.scalar(3);
    ensure!(
        len >= wanted,
        InvalidArgument,
        "{} has {len} bytes, but needs {wanted}",
        args.text(1)?
    );
    Ok(())
}

pub(super) fn length(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::Bits(Memory::argument(args, 0)?.buffer.len() as u64))
}

pub(super) fn subspan(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::Ref(Some(Memory::argument(args, 0)?.subspan(args.scalar(1), args.scalar(2))?)))
}

pub(super) fn load(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let source = word(runtime, args, 0)?;
    Ok(Slot::Bits(match source.kind() {
        MemoryKind::Pinned => little_endian(&source.map()?),
        _ => little_endian(&source.download()?),
    }))
}

pub(super) fn store(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let target = word(runtime, args, 1)?;
    target.upload(&args.scalar::<u32>(0).to_le_bytes()[..target.len()])
}

/// The bytes that a buffer, an offset and a length name, made ready for the host to touch.
fn word(runtime: &Runtime, args: Args<'_>, position: usize) -> Result<Buffer> {
    let len: u32 = args.scalar(position + 2);
    ensure!(len <= 4, InvalidArgument, "the host accesses at most 4 bytes at once, not {len}");
    runtime.schedule.synchronize()?;
    Memory::range(args, position, len.into())
}
