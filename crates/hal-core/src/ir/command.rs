//! Commands as a backend reads them.

use std::any::Any;
use std::fmt;

use super::kernel::Configured;
use super::{
    CommandList, DispatchOp, Grid, Kernel, NativeOp, Op, Patch, Region, Stored, VariableId,
};
use crate::ScalarKind;

impl CommandList {
    /// Command `index`.
    #[inline]
    pub fn command(&self, index: usize) -> Command<'_> {
        let regions = self.regions(index);
        match self.nodes[index].op {
            Op::Fill { pattern, width } => Command::Fill { target: regions[0], pattern, width },
            Op::Copy => Command::Copy { source: regions[0], target: regions[1] },
            Op::Barrier | Op::Join => Command::Barrier,
            Op::Timestamp => Command::Timestamp { target: regions[0] },
            Op::Native { native, is_collective } => {
                let NativeOp { name, payload, variables: names } = &self.natives[native as usize];
                let (operands, variables) = regions.split_at(regions.len() - names.len());
                Command::Native(Native {
                    name,
                    payload: &**payload,
                    operands,
                    variables,
                    names,
                    is_collective,
                })
            }
            Op::Dispatch(op @ DispatchOp { grid: Grid::Direct(grid), .. }) => {
                Command::Dispatch(self.dispatch(index, op, grid))
            }
            Op::Loop { body, divisor } => Command::Loop(Loop {
                condition: regions[0],
                counter: regions[1],
                body: &self.bodies[body as usize],
                limit: regions[2],
                divisor,
            }),
            Op::Branch { then } => Command::Branch(Branch {
                condition: regions[0],
                then: &self.bodies[then as usize],
                otherwise: &self.bodies[then as usize + 1],
            }),
            Op::Collective { .. } | Op::Dispatch(DispatchOp { grid: Grid::Indirect, .. }) => {
                unreachable!("the passes lower these before a backend gets the list")
            }
        }
    }

    /// Command `index`, which is `op`, over `grid`.
    #[inline]
    pub(super) fn dispatch(&self, index: usize, op: DispatchOp, grid: [u32; 3]) -> Dispatch<'_> {
        let kernel = self.kernel(op.kernel);
        Dispatch {
            name: &kernel.info.name,
            kernel: &*kernel.backend,
            launch: &kernel.launch,
            grid: kernel.in_workgroups(grid),
            mark: self.mark(index),
            configured: kernel,
            arguments: &self.arguments[op.arguments.range()],
            regions: self.regions(index),
            values: &self.values[op.values.range()],
            patches: &self.patches[op.patches.range()],
        }
    }
}

/// One command. None is empty: those that would do nothing are never recorded.
#[derive(Debug)]
#[non_exhaustive]
pub enum Command<'a> {
    /// Repeats a pattern.
    Fill {
        /// Its address and length are multiples of `width`.
        target: Region,
        /// The pattern, repeated to fill all four bytes.
        pattern: u32,
        /// 1, 2 or 4.
        width: u8,
    },
    /// Copies between regions of equal length that do not overlap.
    Copy {
        /// What is read.
        source: Region,
        /// What is written.
        target: Region,
    },
    /// Runs a kernel.
    Dispatch(Dispatch<'a>),
    /// Runs an operation that only this backend understands.
    Native(Native<'a>),
    /// Does nothing but join its dependencies.
    Barrier,
    /// Stores the device's clock, in nanoseconds from any fixed moment.
    Timestamp {
        /// An aligned `u64` in pinned memory.
        target: Region,
    },
    /// Repeats a body. Only for backends with [`control_flow`](crate::Features::control_flow).
    Loop(Loop<'a>),
    /// Runs one of two bodies. Only for those backends too.
    Branch(Branch<'a>),
}

/// Runs `body` while `condition` is not zero, at most [`max_turns`](Self::max_turns) times.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loop<'a> {
    /// An aligned `u32`, to be read before each turn. The host may store to it at any time.
    pub condition: Region,
    /// An aligned `u32` of device memory, with any contents, in which the backend may count turns.
    pub counter: Region,
    /// One turn, which starts only once the turn before has ended. It may be empty.
    pub body: &'a CommandList,
    limit: Region,
    divisor: u32,
}

impl Loop<'_> {
    /// The most turns in a submission with `table`.
    pub fn max_turns(&self, table: &[u64]) -> u32 {
        self.limit.word(table).count().div_ceil(self.divisor)
    }
}

/// Runs one of two bodies, either of which may be empty.
#[derive(Debug)]
#[non_exhaustive]
pub struct Branch<'a> {
    /// An aligned `u32`. The host may store to it at any time.
    pub condition: Region,
    /// What runs unless that is zero.
    pub then: &'a CommandList,
    /// What runs if it is.
    pub otherwise: &'a CommandList,
}

/// A kernel, its launch shape and its arguments.
pub struct Dispatch<'a> {
    /// The kernel's name.
    pub name: &'a str,
    /// The kernel, from an executable of this device.
    pub kernel: &'a dyn Kernel,
    /// The shape of each workgroup.
    pub launch: &'a Launch,
    /// How many workgroups to run: within the device's limits, and not zero unless
    /// [`resolve`](Self::resolve) has made it so.
    pub grid: [u32; 3],
    /// See [`CommandList::mark`].
    pub mark: u64,
    pub(super) configured: &'a Configured,
    pub(super) arguments: &'a [Stored],
    pub(super) regions: &'a [Region],
    pub(super) values: &'a [u8],
    pub(super) patches: &'a [Patch],
}

impl<'a> Dispatch<'a> {
    /// The arguments, which match the kernel's parameters where those are known.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = Argument<'a>> + Clone + use<'a> {
        let Self { regions, values, .. } = *self;
        self.arguments.iter().map(move |argument| match *argument {
            Stored::Buffer(region) => Argument::Buffer(regions[region as usize]),
            Stored::Value(bytes, _) => Argument::Value(&values[bytes.range()]),
        })
    }

    /// The kind of number that argument `index` was given as, for a backend that learns what a
    /// kernel wants only as it runs.
    pub fn scalar_kind(&self, index: usize) -> Option<ScalarKind> {
        if let Stored::Value(_, kind) = self.arguments[index] { kind } else { None }
    }
}

/// One argument of a [`Dispatch`].
#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    /// Passed as its 64-bit address.
    Buffer(Region),
    /// Passed by value. The bytes are not aligned.
    Value(&'a [u8]),
}

/// The shape of a kernel's workgroups, within the limits of the device and the kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// Threads along each axis.
    pub workgroup_size: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared_memory: u32,
    /// Workgroups per cluster, which divide the grid.
    pub cluster_size: Option<[u32; 3]>,
    /// See [`Kernel::with_early_launch`](crate::Kernel::with_early_launch). It may be ignored.
    pub early: bool,
    /// Whether all workgroups must run at once. The grid is then within the kernel's occupancy.
    pub cooperative: bool,
}

/// An operation recorded by [`native`](crate::RecordNative::native) or lowered by a
/// [`Channel`](crate::backend::Channel).
#[derive(Debug)]
#[non_exhaustive]
pub struct Native<'a> {
    /// Its name, for errors.
    pub name: &'a str,
    /// What to run.
    pub payload: &'a (dyn Any + Send + Sync),
    /// The bytes it touches, in the order declared.
    pub operands: &'a [Region],
    /// The variables that it reads, as regions of no bytes.
    pub variables: &'a [Region],
    pub(crate) names: &'a [VariableId],
    /// Whether a channel made it, so that other ranks take part.
    pub is_collective: bool,
}

impl fmt::Debug for Dispatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatch").field("name", &self.name).field("grid", &self.grid).finish()
    }
}
