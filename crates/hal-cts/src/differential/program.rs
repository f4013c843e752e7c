//! What a random program is made of.
//!
//! Buffers consist of pages, and slots are bound at whole pages. So two ranges that do not overlap
//! *within their pages* never do, whatever the table: that keeps each command valid under aliasing.

use std::ops::Range;

use hal_core::Order;

pub(super) const PAGE: usize = 512;
pub(super) const BUFFER_LEN: usize = 3 * PAGE;
pub(super) const SLOT_LEN: usize = 2 * PAGE;
/// Buffers below this index live throughout, and are the program's result. Allocas make the rest.
pub(super) const LASTING: usize = 6;
/// The most workgroups of a dispatch, and the most turns of a loop.
pub(super) const MAX_COUNT: u32 = 3;

pub(super) struct Program {
    /// The first contents of the lasting buffers, end to end.
    pub(super) memory: Vec<u8>,
    pub(super) lists: Vec<List>,
    pub(super) steps: Vec<Step>,
    /// In the order that the host acts.
    pub(super) schedule: Vec<Event>,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Send(usize),
    /// The host signals or fails the [`Gate`] of a step.
    Open(usize),
}

/// One submission.
#[derive(Debug)]
pub(super) struct Step {
    pub(super) action: Action,
    pub(super) queue: usize,
    pub(super) ordered: bool,
    /// Nothing else orders it but its queue and the bytes that it touches.
    pub(super) wait: Option<Wait>,
}

/// What a step is sent `after`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wait {
    /// An earlier step, which may be sent later.
    Step(usize),
    Gate(Gate),
}

/// What the host does, some time later, to a semaphore that a step waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gate {
    Signal,
    Fail,
}

#[derive(Debug)]
pub(super) enum Action {
    Submit(Call),
    Prepare(Call),
    Upload {
        target: Span,
        bytes: Vec<u8>,
    },
    Download(Span),
    /// A host call that does nothing, or fails.
    Call {
        fails: bool,
    },
    Barrier,
    Alloca(usize),
    Dealloca(usize),
}

/// A command buffer, with what its slots and variables get.
#[derive(Debug)]
pub(super) struct Call {
    pub(super) list: usize,
    pub(super) table: Vec<Binding>,
    /// For [`Number::Count`] and [`Number::Multiplier`], if the list has variables.
    pub(super) values: [Number; 2],
}

/// Memory from a byte offset on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Binding {
    pub(super) base: Base,
    pub(super) offset: usize,
}

/// A value, or one of the two variables.
#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    Fixed(u32),
    /// It is at most [`MAX_COUNT`].
    Count,
    Multiplier,
}

/// A command buffer.
pub(super) struct List {
    pub(super) reusable: bool,
    pub(super) order: Order,
    pub(super) slots: usize,
    pub(super) has_variables: bool,
    /// Whether it has [`SLOT_LEN`] bytes of scratch memory, which it fills first.
    pub(super) has_scratch: bool,
    pub(super) commands: Vec<Command>,
}

pub(super) enum Command {
    Fill { target: Span, pattern: Vec<u8> },
    Update { target: Span, bytes: Vec<u8> },
    Copy { source: Span, target: Span },
    Mix { a: Span, b: Span, k: Number, groups: Groups, passing: Passing },
    Delay { a: Span, b: Span, micros: u32 },
    Barrier,
    Loop { condition: Span, turns: Number, body: Vec<Command> },
    Branch { condition: Span, then: Vec<Command>, otherwise: Vec<Command> },
    Run(Call),
}

/// How a dispatch reaches its buffers, where the backend has a kernel for that.
#[derive(Clone, Copy)]
pub(super) enum Passing {
    Arguments,
    Fields,
    /// By addresses in a struct that the HAL knows nothing of, and `uses`.
    Addresses,
}

pub(super) enum Groups {
    Direct(Number),
    /// The command before writes the counts here.
    Indirect(Span),
}

/// Bytes within one page, except in the fill that starts an alloca or scratch memory.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub(super) base: Base,
    pub(super) bytes: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Base {
    Buffer(usize),
    Slot(usize),
    Scratch,
}

impl Command {
    /// What it reads, and what it writes, apart from the commands inside it.
    pub(super) fn spans(&self) -> (Vec<&Span>, Option<&Span>) {
        match self {
            Self::Fill { target, .. } | Self::Update { target, .. } => (vec![], Some(target)),
            Self::Mix { a, b, groups: Groups::Indirect(counts), .. } => (vec![a, counts], Some(b)),
            Self::Copy { source: a, target: b }
            | Self::Mix { a, b, .. }
            | Self::Delay { a, b, .. } => (vec![a], Some(b)),
            Self::Loop { condition, .. } | Self::Branch { condition, .. } => {
                (vec![condition], None)
            }
            Self::Barrier | Self::Run(_) => (vec![], None),
        }
    }

    pub(super) fn has_commands(&self) -> bool {
        matches!(self, Self::Loop { .. } | Self::Branch { .. } | Self::Run(_))
    }
}

/// All that some commands may touch, and how many they are, with those inside them.
#[derive(Default)]
pub(super) struct Footprint {
    pub(super) reads: Vec<Base>,
    pub(super) writes: Vec<Base>,
    pub(super) commands: usize,
}

impl Program {
    pub(super) fn footprint(&self, commands: &[Command]) -> Footprint {
        let mut all = Footprint { commands: commands.len(), ..Footprint::default() };
        for command in commands {
            let (read, written) = command.spans();
            all.reads.extend(read.iter().map(|span| span.base));
            all.writes.extend(written.map(|span| span.base));
            match command {
                Command::Loop { body, .. } => all.add(self.footprint(body)),
                Command::Branch { then, otherwise, .. } => {
                    all.add(self.footprint(then));
                    all.add(self.footprint(otherwise));
                }
                Command::Run(call) => all.add(self.footprint_of_call(call)),
                _ => {}
            }
        }
        all
    }

    /// In the caller's terms. A slot counts as read even if no command names it.
    pub(super) fn footprint_of_call(&self, call: &Call) -> Footprint {
        let Footprint { reads, writes, commands } = self.footprint(&self.lists[call.list].commands);
        let outside = |base| match base {
            Base::Buffer(_) => Some(base),
            Base::Slot(slot) => Some(call.table[slot].base),
            Base::Scratch => None,
        };
        let bound = call.table.iter().map(|binding| binding.base);
        Footprint {
            reads: reads.into_iter().filter_map(outside).chain(bound).collect(),
            writes: writes.into_iter().filter_map(outside).collect(),
            commands,
        }
    }
}

impl Footprint {
    fn add(&mut self, other: Self) {
        self.reads.extend(other.reads);
        self.writes.extend(other.writes);
        self.commands += other.commands;
    }

    /// The buffers that it names directly.
    pub(super) fn buffers(&self) -> Vec<usize> {
        self.reads.iter().chain(&self.writes).filter_map(|base| base.buffer()).collect()
    }
}

impl Base {
    pub(super) fn buffer(self) -> Option<usize> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

impl Span {
    /// Whether some table could make the two share a byte.
    pub(super) fn may_overlap(&self, other: &Self) -> bool {
        let (a, b) = (self.bytes.start % PAGE, other.bytes.start % PAGE);
        a < b + other.bytes.len() && b < a + self.bytes.len()
    }
}
