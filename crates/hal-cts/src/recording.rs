//! Writing a test once, and recording it in each of the four styles.

use std::fmt;
use std::mem::offset_of;
use std::ops::{Deref, DerefMut, RangeBounds};

use hal_core::{
    Arg, AsArg, Buffer, CommandBuffer, Device, Holds, Kernel, Operand, Order, Queue, Recorder,
    Result, Slot, Struct, Submission, args,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    DirectOneShot,
    DirectReusable,
    TableOneShot,
    TableReusable,
}

impl Style {
    pub(crate) const ALL: &[Self] =
        &[Self::DirectOneShot, Self::DirectReusable, Self::TableOneShot, Self::TableReusable];
}

impl fmt::Display for Style {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DirectOneShot => "direct_one_shot",
            Self::DirectReusable => "direct_reusable",
            Self::TableOneShot => "table_one_shot",
            Self::TableReusable => "table_reusable",
        })
    }
}

/// A recorder that remembers the buffer meant for each slot.
pub(crate) struct Recording {
    recorder: Recorder,
    queue: Queue,
    style: Style,
    table: Vec<Buffer>,
}

impl Recording {
    pub(crate) fn new(device: &Device, style: Style) -> Self {
        let recorder = match style {
            Style::DirectOneShot | Style::TableOneShot => device.record(),
            Style::DirectReusable | Style::TableReusable => device.record_reusable(),
        };
        Self { recorder, queue: device.queue(0), style, table: Vec::new() }
    }

    pub(crate) fn with_order(self, order: Order) -> Self {
        Self { recorder: self.recorder.with_order(order), ..self }
    }

    /// `buffer` itself or a slot for it, as the style has it.
    pub(crate) fn place(&mut self, buffer: &Buffer) -> Place {
        match self.style {
            Style::DirectOneShot | Style::DirectReusable => Place::Direct(buffer.clone()),
            Style::TableOneShot | Style::TableReusable => Place::Slot(self.slot_for(buffer)),
        }
    }

    /// A slot for `buffer`, whatever the style.
    pub(crate) fn slot_for(&mut self, buffer: &Buffer) -> Slot {
        self.table.push(buffer.clone());
        self.recorder.slot(buffer.len())
    }

    /// Dispatches the kernel `mix` over all of `a` and `b`, which are as long and do not overlap.
    pub(crate) fn mix(&mut self, mix: &Kernel, a: &Place, b: &Place, k: u32) -> Result<()> {
        assert_eq!(a.len(), b.len());
        let n = (a.len() / 4) as u32;
        // SAFETY: the kernel reads `n` words of `a` and writes `n` of `b`.
        unsafe { self.dispatch(mix, [n.div_ceil(64), 1, 1], args![a.read(), *b, n, k]) }
    }

    /// Dispatches the kernel `delay`, for long enough that any command not ordered after it wins.
    pub(crate) fn slow_copy(&mut self, delay: &Kernel, a: &Place, b: &Place) -> Result<()> {
        assert!(a.len() >= 4 && b.len() >= 4);
        // SAFETY: the kernel reads one word of `a` and writes one of `b`.
        unsafe { self.dispatch(delay, [1; 3], args![a.read(), *b, 300u32]) }
    }

    pub(crate) fn build(self) -> Result<Built> {
        Ok(Built { commands: self.recorder.finish()?, table: self.table })
    }

    /// Submits the commands to the first queue, and waits for them.
    pub(crate) fn run(self) -> Result<()> {
        let queue = self.queue.clone();
        self.build()?.on(&queue).send()?.wait()
    }
}

impl Deref for Recording {
    type Target = Recorder;

    fn deref(&self) -> &Recorder {
        &self.recorder
    }
}

impl DerefMut for Recording {
    fn deref_mut(&mut self) -> &mut Recorder {
        &mut self.recorder
    }
}

/// A command buffer with its binding table.
pub(crate) struct Built {
    pub(crate) commands: CommandBuffer,
    table: Vec<Buffer>,
}

impl Built {
    pub(crate) fn on(&self, queue: &Queue) -> Submission {
        queue.submit(&self.commands).bind(&self.table)
    }

    pub(crate) fn prepare_on(&self, queue: &Queue) -> Submission {
        queue.prepare(&self.commands).bind(&self.table)
    }
}

/// An operand that owns its buffer.
#[derive(Clone)]
pub(crate) enum Place {
    Direct(Buffer),
    Slot(Slot),
}

impl Place {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Direct(buffer) => buffer.len(),
            Self::Slot(slot) => slot.len(),
        }
    }

    pub(crate) fn slice(&self, bytes: impl RangeBounds<usize>) -> Result<Self> {
        match self {
            Self::Direct(buffer) => buffer.slice(bytes).map(Self::Direct),
            Self::Slot(slot) => slot.slice(bytes).map(Self::Slot),
        }
    }

    pub(crate) fn word(&self, index: usize) -> Result<Self> {
        self.slice(4 * index..4 * index + 4)
    }

    pub(crate) fn overwrite(&self) -> Operand<'_> {
        match self {
            Self::Direct(buffer) => buffer.overwrite(),
            Self::Slot(slot) => slot.overwrite(),
        }
    }

    pub(crate) fn read(&self) -> Operand<'_> {
        match self {
            Self::Direct(buffer) => buffer.read(),
            Self::Slot(slot) => slot.read(),
        }
    }
}

impl<'a> From<&'a Place> for Operand<'a> {
    fn from(place: &'a Place) -> Self {
        match place {
            Place::Direct(buffer) => buffer.write(),
            Place::Slot(slot) => slot.write(),
        }
    }
}

impl<T> Holds<T> for Place {}

impl AsArg for Place {
    fn as_arg(&self) -> Arg<'_> {
        Operand::from(self).into()
    }
}

/// The one argument of the kernel `mix_packed`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Packed {
    pub(crate) a: u64,
    pub(crate) b: u64,
    pub(crate) n: u32,
    pub(crate) k: u32,
}

// SAFETY: its fields are integers, with no padding between them.
unsafe impl bytemuck::Zeroable for Packed {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Packed {}

impl Packed {
    pub(crate) const K: usize = offset_of!(Self, k);

    /// For all of `a` and `b`, with `k` still to be given.
    pub(crate) fn over<'a>(a: &'a Place, b: &'a Place) -> Struct<'a> {
        Struct::new(&Self { n: (b.len() / 4) as u32, ..Self::default() })
            .with(offset_of!(Self, a), a.read())
            .with(offset_of!(Self, b), Operand::from(b))
    }
}
