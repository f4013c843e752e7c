//! What a program means: its steps and their commands, one after another.

use std::ops::Range;

use super::program::{
    Action, BUFFER_LEN, Base, Call, Command, Groups, LASTING, Number, Program, SLOT_LEN, Span,
};

/// The lasting buffers at the end.
pub(super) fn run(program: &Program) -> Vec<u8> {
    let mut model = Model { program, memory: program.memory.clone() };
    let host = Frame::default();
    for step in program.steps.iter().filter(|step| !step.fails) {
        match &step.action {
            Action::Submit(call) => model.call(call, &host),
            Action::Upload { target, bytes } => {
                model.memory[host.locate(target)].copy_from_slice(bytes);
            }
            Action::Alloca(buffer) => model.memory.resize((buffer + 1) * BUFFER_LEN, 0),
            Action::Prepare(_) | Action::Call | Action::Barrier | Action::Dealloca(_) => {}
        }
    }
    model.memory.truncate(LASTING * BUFFER_LEN);
    model.memory
}

struct Model<'a> {
    program: &'a Program,
    /// The buffers, and then the scratch memory of each call that is under way.
    memory: Vec<u8>,
}

/// Where one call's slots and scratch memory start, and its variables' values.
#[derive(Default)]
struct Frame {
    slots: Vec<usize>,
    scratch: usize,
    values: [u32; 2],
}

impl Model<'_> {
    fn call(&mut self, call: &Call, caller: &Frame) {
        let frame = Frame {
            slots: call.table.iter().map(|it| caller.start(it.base) + it.offset).collect(),
            scratch: self.memory.len(),
            values: call.values.map(|number| caller.value(number)),
        };
        self.memory.resize(frame.scratch + SLOT_LEN, 0);
        self.apply_all(&self.program.lists[call.list].commands, &frame);
        self.memory.truncate(frame.scratch);
    }

    fn apply_all(&mut self, commands: &[Command], frame: &Frame) {
        commands.iter().for_each(|command| self.apply(command, frame));
    }

    fn apply(&mut self, command: &Command, frame: &Frame) {
        let at = |span| frame.locate(span);
        match command {
            Command::Fill { target, pattern } => {
                let repeats = self.memory[at(target)].chunks_mut(pattern.len());
                repeats.for_each(|it| it.copy_from_slice(pattern));
            }
            Command::Update { target, bytes } => self.memory[at(target)].copy_from_slice(bytes),
            Command::Copy { source: a, target: b } | Command::Delay { a, b, .. } => {
                self.memory.copy_within(at(a), at(b).start);
            }
            Command::Mix { a, b, k, groups, .. } => {
                let groups = match groups {
                    Groups::Direct(groups) => frame.value(*groups),
                    Groups::Indirect(counts) => self.word(at(counts).start),
                };
                for (a, b) in at(a).zip(at(b)).step_by(4).take(64 * groups as usize) {
                    let mixed =
                        self.word(b).wrapping_mul(frame.value(*k)).wrapping_add(self.word(a));
                    self.memory[b..b + 4].copy_from_slice(&mixed.to_ne_bytes());
                }
            }
            Command::Barrier => {}
            Command::Loop { condition, turns, body } => {
                for _ in 0..frame.value(*turns) {
                    if self.word(at(condition).start) == 0 {
                        break;
                    }
                    self.apply_all(body, frame);
                }
            }
            Command::Branch { condition, then, otherwise } => {
                let is_set = self.word(at(condition).start) != 0;
                self.apply_all(if is_set { then } else { otherwise }, frame);
            }
            Command::Run(call) => self.call(call, frame),
        }
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_ne_bytes(std::array::from_fn(|byte| self.memory[at + byte]))
    }
}

impl Frame {
    fn start(&self, base: Base) -> usize {
        match base {
            Base::Buffer(buffer) => buffer * BUFFER_LEN,
            Base::Slot(slot) => self.slots[slot],
            Base::Scratch => self.scratch,
        }
    }

    fn locate(&self, span: &Span) -> Range<usize> {
        let start = self.start(span.base);
        start + span.bytes.start..start + span.bytes.end
    }

    fn value(&self, number: Number) -> u32 {
        match number {
            Number::Fixed(value) => value,
            Number::Count => self.values[0],
            Number::Multiplier => self.values[1],
        }
    }
}
