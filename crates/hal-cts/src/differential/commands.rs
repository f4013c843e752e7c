//! Making up one command buffer.

use fastrand::Rng;
use hal_core::Order;

use super::program::{
    BUFFER_LEN, Base, Binding, Call, Command, Groups, List, MAX_COUNT, Number, PAGE, Passing,
    Program, SLOT_LEN, Span,
};

/// How deep loops and branches nest within one list.
const MAX_DEPTH: usize = 2;
/// The most commands in a list that another runs.
const MAX_CHILD: usize = 25;

/// A new list for `program`, whose buffers `live` may be used.
pub(super) fn list(rng: &mut Rng, program: &Program, live: &[usize]) -> List {
    let slots = rng.usize(0..=3);
    let direct = rng.usize(usize::from(slots == 0)..=2);
    let has_scratch = rng.u8(0..4) == 0;
    let mut bases: Vec<_> =
        (0..direct).map(|_| Base::Buffer(live[rng.usize(..live.len())])).collect();
    bases.extend((0..slots).map(Base::Slot));
    bases.extend(has_scratch.then_some(Base::Scratch));

    let can_run = |&list: &usize| {
        let footprint = program.footprint(&program.lists[list].commands);
        footprint.commands <= MAX_CHILD && footprint.buffers().iter().all(|it| live.contains(it))
    };
    let mut writer = Writer {
        program,
        children: (0..program.lists.len()).filter(can_run).collect(),
        order: if rng.u8(0..5) == 0 { Order::Explicit } else { Order::Inferred },
        has_variables: rng.bool(),
        is_flat: rng.bool(),
        bases,
        rng,
    };
    let len =
        if writer.rng.u8(0..4) == 0 { writer.rng.usize(0..3) } else { writer.rng.usize(3..60) };
    let target = Span { base: Base::Scratch, bytes: 0..SLOT_LEN };
    let first = has_scratch.then(|| Command::Fill { target, pattern: bytes(writer.rng, 4) });
    let commands = writer.commands(first.into_iter().collect(), len, 0);
    let Writer { order, has_variables, rng, .. } = writer;
    List { reusable: rng.bool(), order, slots, has_variables, has_scratch, commands }
}

/// Values for a list's variables. An odd multiplier loses nothing, so a mistake stays visible.
pub(super) fn values(rng: &mut Rng) -> [Number; 2] {
    let count = if rng.u8(0..8) == 0 { 0 } else { rng.u32(1..=MAX_COUNT) };
    [count, rng.u32(..) | 1].map(Number::Fixed)
}

struct Writer<'a> {
    rng: &'a mut Rng,
    program: &'a Program,
    /// The lists that it may run.
    children: Vec<usize>,
    bases: Vec<Base>,
    order: Order,
    has_variables: bool,
    /// Whether it does without loops, branches and children, which bring order of their own.
    is_flat: bool,
}

impl Writer<'_> {
    /// Makes `commands` at least `len` long, within `depth` loops and branches.
    fn commands(&mut self, mut commands: Vec<Command>, len: usize, depth: usize) -> Vec<Command> {
        while commands.len() < len {
            let nests = !self.is_flat && depth < MAX_DEPTH && self.rng.u8(0..12) == 0;
            for command in if nests { self.nested(depth) } else { self.plain() } {
                self.push(&mut commands, command);
            }
        }
        commands
    }

    fn push(&self, commands: &mut Vec<Command>, command: Command) {
        let mut since_barrier =
            commands.iter().rev().take_while(|it| !matches!(it, Command::Barrier));
        if self.order == Order::Explicit && since_barrier.any(|it| may_conflict(it, &command)) {
            commands.push(Command::Barrier);
        }
        commands.push(command);
    }

    /// A count and a multiplier, each of which may be the list's variable.
    fn numbers(&mut self) -> [Number; 2] {
        let [count, multiplier] = values(self.rng);
        [(count, Number::Count), (multiplier, Number::Multiplier)].map(|(fixed, variable)| {
            if self.has_variables && self.rng.u8(0..3) == 0 { variable } else { fixed }
        })
    }

    /// One command, or two that belong together.
    fn plain(&mut self) -> Vec<Command> {
        let [count, k] = self.numbers();
        let Self { rng, bases, .. } = self;
        let command = match rng.u8(0..40) {
            0..5 => {
                let width = 1 << rng.usize(0..3);
                Command::Fill { target: span(rng, bases, width, None), pattern: bytes(rng, width) }
            }
            5..9 => {
                let target = span(rng, bases, 1, None);
                Command::Update { bytes: bytes(rng, target.bytes.len()), target }
            }
            9..17 => {
                let (source, target) = pair(rng, bases, 1, None);
                Command::Copy { source, target }
            }
            17..19 => {
                let (a, b) = pair(rng, bases, 4, Some(4));
                Command::Delay { a, b, micros: rng.u32(0..20) }
            }
            19 => Command::Barrier,
            kind => {
                let (a, b) = pair(rng, bases, 4, None);
                let passing = match rng.u8(0..6) {
                    0 => Passing::Fields,
                    1 => Passing::Addresses,
                    _ => Passing::Arguments,
                };
                let counts = span(rng, bases, 4, Some(12));
                if kind == 20
                    && let Number::Fixed(x) = count
                    && !counts.may_overlap(&b)
                {
                    let bytes = [x, 1, 1].map(u32::to_ne_bytes).concat();
                    let update = Command::Update { target: counts.clone(), bytes };
                    let groups = Groups::Indirect(counts);
                    return vec![update, Command::Mix { a, b, k, groups, passing }];
                }
                Command::Mix { a, b, k, groups: Groups::Direct(count), passing }
            }
        };
        vec![command]
    }

    /// A child, or a loop or a branch. Most words are not zero, so some conditions are cleared.
    fn nested(&mut self, depth: usize) -> Vec<Command> {
        if self.rng.u8(0..3) == 0
            && let Some(&list) = self.rng.choice(&self.children)
        {
            let table = (0..self.program.lists[list].slots).map(|_| self.binding()).collect();
            return vec![Command::Run(Call { list, table, values: self.numbers() })];
        }
        let condition = span(self.rng, &self.bases, 4, Some(4));
        let clear = || Command::Fill { target: condition.clone(), pattern: vec![0] };
        let mut commands = Vec::from_iter((self.rng.u8(0..3) == 0).then(clear));
        let mut body = self.body(depth);
        commands.push(if self.rng.bool() {
            if self.rng.u8(0..4) == 0 {
                self.push(&mut body, clear());
            }
            let [turns, _] = self.numbers();
            Command::Loop { condition, turns, body }
        } else {
            Command::Branch { condition, then: body, otherwise: self.body(depth) }
        });
        commands
    }

    fn body(&mut self, depth: usize) -> Vec<Command> {
        let len = self.rng.usize(0..7);
        self.commands(Vec::new(), len, depth + 1)
    }

    fn binding(&mut self) -> Binding {
        let base = self.bases[self.rng.usize(..self.bases.len())];
        let spare = if base.buffer().is_some() { BUFFER_LEN - SLOT_LEN } else { 0 };
        Binding { base, offset: PAGE * self.rng.usize(..=spare / PAGE) }
    }
}

/// A span of `len` bytes, or of any length, in multiples of `unit`.
pub(super) fn span(rng: &mut Rng, bases: &[Base], unit: usize, len: Option<usize>) -> Span {
    let len = len.unwrap_or_else(|| {
        let longest = [16, 64, PAGE / 3][rng.usize(..3)];
        unit * rng.usize(..=longest / unit)
    });
    let base = bases[rng.usize(..bases.len())];
    let pages = if base.buffer().is_some() { BUFFER_LEN } else { SLOT_LEN } / PAGE;
    let start = PAGE * rng.usize(..pages) + unit * rng.usize(..=(PAGE - len) / unit);
    Span { base, bytes: start..start + len }
}

/// Two spans of one length that no table makes overlap.
fn pair(rng: &mut Rng, bases: &[Base], unit: usize, len: Option<usize>) -> (Span, Span) {
    loop {
        let first = span(rng, bases, unit, len);
        let second = span(rng, bases, unit, Some(first.bytes.len()));
        if !first.may_overlap(&second) {
            return (first, second);
        }
    }
}

fn may_conflict(first: &Command, second: &Command) -> bool {
    let clobbers = |writer: &Command, other: &Command| {
        let (read, written) = other.spans();
        let mut touched = read.into_iter().chain(written);
        writer.spans().1.is_some_and(|target| touched.any(|span| span.may_overlap(target)))
    };
    first.has_commands()
        || second.has_commands()
        || clobbers(first, second)
        || clobbers(second, first)
}

pub(super) fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}
