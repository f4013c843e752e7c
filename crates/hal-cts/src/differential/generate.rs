//! Making up a program that has one possible result, and no more order than that takes.

use fastrand::Rng;
use hal_core::Order;

use super::commands::{self, bytes, span};
use super::program::{
    Action, BUFFER_LEN, Base, Binding, Call, Command, Event, Footprint, Gate, LASTING, List, PAGE,
    Program, SLOT_LEN, Span, Step,
};

pub(super) fn program(seed: u64) -> Program {
    let mut rng = Rng::with_seed(seed);
    let memory = bytes(&mut rng, LASTING * BUFFER_LEN);
    let mut generator = Generator {
        program: Program { memory, lists: Vec::new(), steps: Vec::new(), schedule: Vec::new() },
        queues: rng.usize(1..=4),
        live: (0..LASTING).collect(),
        users: (0..LASTING).map(|_| Users::default()).collect(),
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
    users: Vec<Users>,
    /// How many have been submitted.
    commands: usize,
}

/// The last step that wrote a buffer, and those that have read it since.
#[derive(Default)]
struct Users {
    writer: Option<usize>,
    readers: Vec<usize>,
}

/// Whether a step may be chosen to fail.
#[derive(PartialEq)]
enum Need {
    Optional,
    Essential,
}

impl Generator {
    fn add(&mut self) {
        match self.rng.u8(0..20) {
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
                self.step(Action::Upload { target, bytes }, Need::Optional);
            }
            14 => self.step(Action::Call, Need::Optional),
            15 => self.step(Action::Barrier, Need::Optional),
            16 | 17 => self.alloca(),
            _ if self.live.len() > LASTING => {
                let index = self.rng.usize(LASTING..self.live.len());
                let buffer = self.live.remove(index);
                self.step(Action::Dealloca(buffer), Need::Essential);
            }
            _ => {}
        }
    }

    fn pick_live(&mut self) -> usize {
        self.live[self.rng.usize(..self.live.len())]
    }

    /// An alloca, and a fill of all of it, since it starts with unspecified contents.
    fn alloca(&mut self) {
        let buffer = self.users.len();
        self.users.push(Users::default());
        self.live.push(buffer);
        self.step(Action::Alloca(buffer), Need::Essential);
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
        self.step(Action::Submit(call), Need::Essential);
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
            return self.step(Action::Prepare(call), Need::Optional);
        }
        self.commands += self.program.footprint_of_call(&call).commands;
        self.step(Action::Submit(call), Need::Optional);
    }

    /// The buffers that `action` reads, and those that it writes. An alloca and a dealloca have
    /// none, since ordering them is the HAL's job.
    fn accesses(&self, action: &Action) -> (Vec<usize>, Vec<usize>) {
        let Footprint { reads, writes, .. } = match action {
            Action::Submit(call) => self.program.footprint_of_call(call),
            Action::Upload { target, .. } => {
                Footprint { writes: vec![target.base], ..Footprint::default() }
            }
            _ => Footprint::default(),
        };
        [reads, writes].map(|it| it.into_iter().filter_map(Base::buffer).collect()).into()
    }

    fn step(&mut self, action: Action, need: Need) {
        let (reads, writes) = self.accesses(&action);
        let Self { rng, users, program: Program { steps, .. }, .. } = self;
        let index = steps.len();
        let queue = rng.usize(..self.queues);
        let ordered = rng.u8(0..3) > 0;

        let mut after: Vec<_> =
            reads.iter().chain(&writes).filter_map(|it| users[*it].writer).collect();
        after.extend(writes.iter().flat_map(|it| &users[*it].readers));
        after.retain(|&it| !(ordered && steps[it].ordered && steps[it].queue == queue));
        let mut gate = (rng.u8(0..6) == 0).then_some(Gate::Signal);
        let mut fails = false;
        if need == Need::Optional {
            if index > 0 && rng.u8(0..3) == 0 {
                after.push(rng.usize(index.saturating_sub(4)..index));
            }
            if rng.u8(0..20) == 0 {
                gate = Some(Gate::Fail);
            }
            fails = gate == Some(Gate::Fail)
                || after.iter().any(|it| steps[*it].fails)
                || (matches!(action, Action::Call) && rng.bool());
        }
        after.sort_unstable();
        after.dedup();

        if !fails {
            reads.iter().for_each(|it| users[*it].readers.push(index));
            for buffer in writes {
                users[buffer] = Users { writer: Some(index), readers: Vec::new() };
            }
        }
        steps.push(Step { action, queue, ordered, after, gate, fails });
    }

    /// Sends some unordered steps early, before what they wait for, and opens gates late.
    fn finish(self) -> Program {
        let Self { mut rng, mut program, .. } = self;
        let mut schedule = Vec::new();
        // A buffer must exist before it is used, so nothing moves ahead of an alloca.
        let mut earliest = 0;
        for (index, step) in program.steps.iter().enumerate() {
            let allocates = matches!(step.action, Action::Alloca(_) | Action::Dealloca(_));
            let may_move = !step.ordered && !allocates;
            let place = if may_move { rng.usize(earliest..=index) } else { index };
            schedule.insert(place, Event::Send(index));
            if matches!(step.action, Action::Alloca(_)) {
                earliest = index + 1;
            }
        }
        for (index, _) in program.steps.iter().enumerate().filter(|(_, step)| step.gate.is_some()) {
            let place = rng.usize(index.saturating_sub(2)..=schedule.len());
            schedule.insert(place, Event::Open(index));
        }
        program.schedule = schedule;
        program
    }
}
