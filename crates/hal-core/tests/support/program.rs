//! Random programs, and the order between their commands worked out by brute force.

use std::ops::Range;

use fastrand::Rng;
use hal_core::{Buffer, Collective, Device, Operand, Order, Recorder, backend};

use super::spy::{Prepared, Spy};

pub(crate) const BUFFERS: usize = 3;

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Touch(Vec<Use>),
    /// In place, on a channel of its own.
    Collective(Use),
    Barrier,
}

#[derive(Clone, Debug)]
pub(crate) struct Use {
    pub(crate) buffer: usize,
    pub(crate) bytes: Range<usize>,
    pub(crate) writes: bool,
}

impl Use {
    pub(crate) fn random(random: &mut Rng, len: usize) -> Self {
        let (start, longest) = (random.usize(..len), 1 << random.u32(..6));
        let bytes = start..len.min(start + random.usize(..=longest));
        Self { buffer: random.usize(..BUFFERS), bytes, writes: random.u8(..3) == 0 }
    }

    pub(crate) fn conflicts(&self, other: &Self) -> bool {
        let (a, b) = (&self.bytes, &other.bytes);
        self.buffer == other.buffer
            && (self.writes || other.writes)
            && a.start.max(b.start) < a.end.min(b.end)
    }
}

impl Step {
    fn uses(&self) -> &[Use] {
        match self {
            Self::Touch(uses) => uses,
            Self::Collective(only) => std::slice::from_ref(only),
            Self::Barrier => &[],
        }
    }
}

/// Steps over buffers of `len` bytes, each of which becomes exactly one command.
pub(crate) fn random(random: &mut Rng, steps: usize, len: usize) -> Vec<Step> {
    let (mut program, rarity) = (Vec::new(), random.u32(5..400));
    for _ in 0..steps {
        let first = Use::random(random, len);
        program.push(match (random.u32(..rarity), program.last()) {
            (0, Some(Step::Touch(_) | Step::Collective(_))) => Step::Barrier,
            (1, _) if !first.bytes.is_empty() => Step::Collective(Use { writes: true, ..first }),
            _ => Step::Touch((0..random.usize(..4)).map(|_| Use::random(random, len)).collect()),
        });
    }
    program
}

/// The commands that the backend is given for `program`. `before` is called ahead of each step, and
/// once more at the end.
pub(crate) fn prepare(
    (device, spy): &(Device, std::sync::Arc<Spy>),
    program: &[Step],
    order: Order,
    mut before: impl FnMut(&mut Recorder, usize),
) -> Vec<Prepared> {
    let len = program.iter().flat_map(Step::uses).map(|it| it.bytes.end).max().unwrap_or(0);
    let buffers = [(); BUFFERS].map(|()| device.allocate(len).unwrap());
    let mut rec = device.record().with_order(order);
    for (index, step) in program.iter().enumerate() {
        before(&mut rec, index);
        let slice = |it: &Use| buffers[it.buffer].slice(it.bytes.clone()).unwrap();
        let slices: Vec<Buffer> = step.uses().iter().map(slice).collect();
        match step {
            Step::Touch(uses) => {
                let operands = slices.iter().zip(uses);
                let operands = operands.map(|(s, it)| if it.writes { s.write() } else { s.read() });
                touch(&mut rec, &operands.collect::<Vec<_>>());
            }
            Step::Collective(_) => {
                let broadcast = Collective::broadcast(0, &slices[0], &slices[0]);
                rec.collective(&spy.channel(device), broadcast).unwrap();
            }
            Step::Barrier => rec.barrier(),
        }
    }
    before(&mut rec, program.len());
    rec.finish().unwrap();
    std::mem::take(&mut spy.prepared.lock().unwrap())
}

/// Records a command that declares `operands`.
pub(crate) fn touch(rec: &mut Recorder, operands: &[Operand<'_>]) {
    struct Nothing;
    impl backend::NativeOperation for Nothing {}
    // SAFETY: a spy runs nothing.
    unsafe { hal_core::RecordNative::native(rec, "touch", operands, Nothing) }.unwrap();
}

/// `follows[b][a]` says whether `b` starts only after the earlier `a` has finished.
pub(crate) type Follows = Vec<Vec<bool>>;

/// The order that the documentation promises, from comparing every pair of steps.
pub(crate) fn required(program: &[Step], order: Order) -> Follows {
    let must_follow = |a: &Step, b: &Step| match (a, b) {
        (Step::Barrier, _) | (_, Step::Barrier) | (Step::Collective(_), Step::Collective(_)) => {
            true
        }
        _ if order == Order::Explicit => false,
        _ => a.uses().iter().any(|a| b.uses().iter().any(|b| a.conflicts(b))),
    };
    let direct = |b| (0..b).filter(move |&a| must_follow(&program[a], &program[b]));
    closure((0..program.len()).map(direct))
}

/// The order that the edges of `commands` give.
pub(crate) fn actual(commands: &[Prepared]) -> Follows {
    closure(commands.iter().map(|it| it.dependencies.iter().map(|&earlier| earlier as usize)))
}

fn closure(edges: impl Iterator<Item = impl DoubleEndedIterator<Item = usize>>) -> Follows {
    let mut follows = Follows::new();
    for direct in edges {
        let mut row = vec![false; follows.len()];
        for earlier in direct.rev() {
            if !std::mem::replace(&mut row[earlier], true) {
                row.iter_mut().zip(&follows[earlier]).for_each(|(ours, theirs)| *ours |= theirs);
            }
        }
        follows.push(row);
    }
    follows
}
