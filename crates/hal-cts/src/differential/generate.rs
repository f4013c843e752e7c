//! Making up a program. No step is told of the steps that it conflicts with.

use fastrand::Rng;
use hal_core::Order;

use super::commands::{self, bytes, span};
use super::program::{
    Action, BUFFER_LEN, Base, Binding, Call, Command, Event, Gate, LASTING, List, PAGE, Program,
    SLOT_LEN, Span, Step, Wait,
};

pub(super) fn program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let memory = bytes(&mut rng, LASTING * BUFFER_LEN);
    let mut generator = Generator {
        program: Program { memory, lists: Vec::new(), steps: Vec::new(), schedule: Vec::new() },
        queues: rng.usize(1..=4),
        live: (0..LASTING).collect(),
        buffers: LASTING,
        has_failures: rng.bool(),
        is_damaged: false,
        commands: 0,
        rng,
    };
    while generator.commands < 200 {
        generator.add();
    }
    generator.finish()
}

struct Generator {
    rng: Rng,
    program: Program,
    queues: usize,
    /// The buffers that may be used now.
    live: Vec<usize>,
    /// How many there have been.
    buffers: usize,
    has_failures: bool,
    /// Whether a step has been made to fail since the last repair.
    is_damaged: bool,
    /// How many have been submitted.
    commands: usize,
}

impl Generator {
    fn add(&mut self) {
        if self.is_damaged && self.rng.u8(0..5) == 0 {
            self.repair();
        }
        match self.rng.u8(0..22) {
            0..8 => {
                let list = commands::list(&mut self.rng, &self.program, &self.live);
                self.program.lists.push(list);
                self.submit(self.program.lists.len() - 1);
            }
            8..13 if !self.program.lists.is_empty() => {
                let list = self.rng.usize(..self.program.lists.len());
                if self.named_buffers(list).iter().all(|buffer| self.live.contains(buffer)) {
                    self.submit(list);
                }
            }
            13 => {
                let base = Base::Buffer(self.pick_live());
                let target = span(&mut self.rng, &[base], 1, None);
                let bytes = bytes(&mut self.rng, target.bytes.len());
                self.step(Action::Upload { target, bytes });
            }
            14 => {
                let fails = self.has_failures && self.rng.bool();
                self.step(Action::Call { fails });
            }
            20 | 21 => {
                let base = Base::Buffer(self.pick_live());
                let source = span(&mut self.rng, &[base], 1, None);
                self.step(Action::Download(source));
            }
            15 => self.step(Action::Barrier),
            16 | 17 => self.alloca(),
            _ if self.live.len() > LASTING => {
                let index = self.rng.usize(LASTING..self.live.len());
                let buffer = self.live.remove(index);
                self.free_step(Action::Dealloca(buffer));
            }
            _ => {}
        }
    }

    fn pick_live(&mut self) -> usize {
        self.live[self.rng.usize(..self.live.len())]
    }

    /// An alloca, and a fill of all of it, since it starts with unspecified contents.
    fn alloca(&mut self) {
        let buffer = self.buffers;
        self.buffers += 1;
        self.live.push(buffer);
        self.free_step(Action::Alloca(buffer));
        let target = Span { base: Base::Buffer(buffer), bytes: 0..BUFFER_LEN };
        let commands = vec![Command::Fill { target, pattern: bytes(&mut self.rng, 4) }];
        self.program.lists.push(List {
            reusable: false,
            order: Order::Inferred,
            slots: 0,
            has_variables: false,
            has_scratch: false,
            commands,
        });
        let list = self.program.lists.len() - 1;
        let call = Call { list, table: Vec::new(), values: commands::values(&mut self.rng) };
        self.free_step(Action::Submit(call));
    }

    /// Overwrites most buffers, so that one failure does not fail all the rest of the program.
    fn repair(&mut self) {
        for buffer in self.live.clone() {
            if self.rng.u8(0..8) > 0 {
                let target = Span { base: Base::Buffer(buffer), bytes: 0..BUFFER_LEN };
                let bytes = bytes(&mut self.rng, BUFFER_LEN);
                self.free_step(Action::Upload { target, bytes });
            }
        }
        self.is_damaged = false;
    }

    fn named_buffers(&self, list: usize) -> Vec<usize> {
        self.program.footprint(&self.program.lists[list].commands).buffers()
    }

    fn submit(&mut self, list: usize) {
        // A table that aliases makes the commands run serially, which would hide a missing edge.
        let aliases = self.rng.u8(0..3) == 0;
        let named = self.named_buffers(list);
        let mut choices = self.live.clone();
        self.rng.shuffle(&mut choices);
        choices.sort_by_key(|buffer| named.contains(buffer));
        let shared = named.first().copied().unwrap_or(choices[0]);
        let table = (0..self.program.lists[list].slots).map(|slot| {
            let buffer = if aliases && self.rng.u8(0..4) > 0 { shared } else { choices[slot] };
            let offset = PAGE * self.rng.usize(..=(BUFFER_LEN - SLOT_LEN) / PAGE);
            Binding { base: Base::Buffer(buffer), offset }
        });
        let table = table.collect();
        let call = Call { list, table, values: commands::values(&mut self.rng) };
        if self.rng.u8(0..12) == 0 {
            return self.step(Action::Prepare(call));
        }
        self.commands += self.program.footprint_of_call(&call).commands;
        self.step(Action::Submit(call));
    }

    /// A step that takes its place as soon as it is sent.
    fn free_step(&mut self, action: Action) {
        let queue = self.rng.usize(..self.queues);
        self.program.steps.push(Step { action, queue, ordered: false, wait: None });
    }

    fn step(&mut self, action: Action) {
        let Self { rng, program: Program { steps, .. }, .. } = self;
        let earlier = steps.len().checked_sub(rng.usize(1..=4));
        // When a dealloca takes its place is the HAL's choice.
        let earlier = earlier.filter(|&it| !matches!(steps[it].action, Action::Dealloca(_)));
        let wait = match rng.u8(0..24) {
            0..4 => Some(Wait::Gate(Gate::Signal)),
            4 | 5 if self.has_failures => Some(Wait::Gate(Gate::Fail)),
            6..12 => earlier.map(Wait::Step),
            _ => None,
        };
        self.is_damaged |=
            wait == Some(Wait::Gate(Gate::Fail)) || matches!(action, Action::Call { fails: true });
        steps.push(Step {
            action,
            queue: rng.usize(..self.queues),
            ordered: rng.u8(0..3) > 0,
            wait,
        });
    }

    /// Sends some unordered steps early, before what they wait for, and opens gates late.
    fn finish(self) -> Program {
        let Self { mut rng, mut program, .. } = self;
        let mut schedule = Vec::new();
        // A buffer must exist before it is used, so nothing moves ahead of an alloca or its fill.
        let mut earliest = 0;
        for (index, step) in program.steps.iter().enumerate() {
            if matches!(step.action, Action::Alloca(_)) {
                earliest = index + 2;
            }
            let may_move = !step.ordered && step.wait.is_some();
            let place = if may_move { rng.usize(earliest..=index) } else { index };
            schedule.insert(place, Event::Send(index));
        }
        for (index, step) in program.steps.iter().enumerate() {
            if let Some(Wait::Gate(_)) = step.wait {
                let place = rng.usize(index.saturating_sub(2)..=schedule.len().min(index + 12));
                schedule.insert(place, Event::Open(index));
            }
        }
        program.schedule = schedule;
        program
    }
}
