//! What a program means: its steps and their commands, one after another.

use std::ops::Range;

use super::program::{
    Action, BUFFER_LEN, Base, Call, Command, Event, Gate, Groups, LASTING, Number, Program,
    SLOT_LEN, Span, Wait,
};

/// What a program gives.
pub(super) struct Expected {
    /// For each step, `None` if it fails, and otherwise the bytes that it downloads.
    pub(super) outcomes: Vec<Option<Vec<u8>>>,
    /// The lasting buffers at the end. A byte that holds an error is `None`.
    pub(super) memory: Vec<Option<u8>>,
}

pub(super) fn run(program: &Program) -> Expected {
    let failed = vec![false; program.memory.len()];
    let mut model = Model { program, memory: program.memory.clone(), failed };
    let mut outcomes = vec![None; program.steps.len()];
    for index in order(program) {
        let step = &program.steps[index];
        let is_cancelled = match step.wait {
            Some(Wait::Step(earlier)) => outcomes[earlier].is_none(),
            wait => wait == Some(Wait::Gate(Gate::Fail)),
        };
        outcomes[index] = model.step(&step.action, is_cancelled);
    }
    let memory = model.memory.into_iter().zip(model.failed).take(LASTING * BUFFER_LEN);
    Expected { outcomes, memory: memory.map(|(byte, failed)| (!failed).then_some(byte)).collect() }
}

/// The steps in the order they were sent, where one that waits for a signal counts as sent only once
/// that signal is, as do the ordered ones behind it.
fn order(program: &Program) -> Vec<usize> {
    let steps = &program.steps;
    let (mut order, mut waiting, mut opened) = (Vec::new(), Vec::new(), Vec::new());
    for event in &program.schedule {
        match *event {
            Event::Send(step) => waiting.push(step),
            Event::Open(step) => opened.push(step),
        }
        let is_ready = |place: usize, waiting: &[usize], order: &[usize]| {
            let step = &steps[waiting[place]];
            let holds_up =
                |&other: &usize| steps[other].ordered && steps[other].queue == step.queue;
            let is_signalled = match step.wait {
                Some(Wait::Step(earlier)) => order.contains(&earlier),
                Some(Wait::Gate(_)) => opened.contains(&waiting[place]),
                None => true,
            };
            is_signalled && !(step.ordered && waiting[..place].iter().any(holds_up))
        };
        while let Some(place) = (0..waiting.len()).find(|&it| is_ready(it, &waiting, &order)) {
            order.push(waiting.remove(place));
        }
    }
    order
}

struct Model<'a> {
    program: &'a Program,
    /// The buffers, and then the scratch memory of each call that is under way.
    memory: Vec<u8>,
    /// For each byte of the buffers, whether it holds an error.
    failed: Vec<bool>,
}

/// What a step does to the errors in memory.
#[derive(Default)]
struct Effect {
    reads_error: bool,
    written: Vec<Range<usize>>,
}

/// Where one call's slots and scratch memory start, and its variables' values.
#[derive(Default)]
struct Frame {
    slots: Vec<usize>,
    scratch: usize,
    values: [u32; 2],
}

impl Model<'_> {
    /// The bytes that the step downloads, unless it fails.
    fn step(&mut self, action: &Action, is_cancelled: bool) -> Option<Vec<u8>> {
        let host = Frame::default();
        let (mut effect, mut failed) = (Effect::default(), self.failed.clone());
        match action {
            Action::Submit(call) => _ = self.trace_call(call, &host, &mut failed, &mut effect),
            Action::Upload { target, .. } => {
                failed[host.locate(target)].fill(false);
                effect.written.push(host.locate(target));
            }
            Action::Download(source) => {
                effect.reads_error = failed[host.locate(source)].contains(&true)
            }
            _ => {}
        }
        if is_cancelled || effect.reads_error || matches!(action, Action::Call { fails: true }) {
            effect.written.into_iter().for_each(|range| self.failed[range].fill(true));
            return None;
        }
        self.failed = failed;
        match action {
            Action::Submit(call) => self.call(call, &host),
            Action::Upload { target, bytes } => {
                self.memory[host.locate(target)].copy_from_slice(bytes)
            }
            Action::Download(source) => return Some(self.memory[host.locate(source)].to_vec()),
            Action::Alloca(buffer) => {
                self.memory.resize((buffer + 1) * BUFFER_LEN, 0);
                self.failed.resize(self.memory.len(), false);
            }
            Action::Prepare(_) | Action::Call { .. } | Action::Barrier | Action::Dealloca(_) => {}
        }
        Some(Vec::new())
    }

    fn trace_call(
        &self,
        call: &Call,
        caller: &Frame,
        failed: &mut [bool],
        effect: &mut Effect,
    ) -> bool {
        let commands = &self.program.lists[call.list].commands;
        self.trace(commands, &caller.enter(call, failed.len()), failed, effect)
    }

    /// Follows the accesses of `commands`, whether or not they would run, and clears in `failed`
    /// what they are sure to overwrite. Returns whether there is any.
    fn trace(
        &self,
        commands: &[Command],
        frame: &Frame,
        failed: &mut [bool],
        effect: &mut Effect,
    ) -> bool {
        let mut has_any = false;
        for command in commands {
            let mut trace_body = |body| self.trace(body, frame, &mut failed.to_vec(), effect);
            let is_recorded = match command {
                Command::Barrier
                | Command::Mix { groups: Groups::Direct(Number::Fixed(0)), .. } => false,
                Command::Loop { body, .. } => trace_body(body) | true,
                Command::Branch { then, otherwise, .. } => trace_body(then) | trace_body(otherwise),
                Command::Run(call) => self.trace_call(call, frame, failed, effect),
                _ => true,
            };
            if !is_recorded {
                continue;
            }
            has_any = true;
            // Scratch memory lies past the buffers, and holds no errors.
            let len = failed.len();
            let at = |span| Some(frame.locate(span)).filter(|range| range.start < len);
            let (read, written) = command.spans();
            let is_kernel = matches!(command, Command::Mix { .. } | Command::Delay { .. });
            let mut read = read.into_iter().chain(written.filter(|_| is_kernel)).filter_map(at);
            effect.reads_error |= read.any(|range| failed[range].contains(&true));
            if let Some(range) = written.and_then(at) {
                failed[range.clone()].fill(false);
                effect.written.push(range);
            }
        }
        has_any
    }

    fn call(&mut self, call: &Call, caller: &Frame) {
        let frame = caller.enter(call, self.memory.len());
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
    /// The frame of a `call` that is made from this one.
    fn enter(&self, call: &Call, scratch: usize) -> Self {
        let slots = call.table.iter().map(|it| self.start(it.base) + it.offset).collect();
        Self { slots, scratch, values: call.values.map(|number| self.value(number)) }
    }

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
