//! Commands as a backend reads them.

use std::any::Any;
use std::fmt;

use super::{CommandList, Grid, NativeOp, Op, Region, Stored};
use crate::backend::Kernel;

impl CommandList {
    /// Command `index`.
    #[inline]
    pub fn command(&self, index: usize) -> Command<'_> {
        let regions = self.regions(index);
        match self.nodes[index].op {
            Op::Fill { pattern, width } => Command::Fill { target: regions[0], pattern, width },
            Op::Copy => Command::Copy { source: regions[0], target: regions[1] },
            Op::Barrier => Command::Barrier,
            Op::Timestamp => Command::Timestamp { target: regions[0] },
            Op::Native { native, .. } => {
                let NativeOp { name, payload } = &self.natives[native as usize];
                Command::Native(Native { name, payload: &**payload, operands: regions })
            }
            Op::Collective { .. } | Op::Dispatch { grid: Grid::Indirect, .. } => {
                unreachable!("the passes lower these before a backend gets the list")
            }
            Op::Dispatch { kernel, grid: Grid::Fixed(grid), arguments } => {
                let kernel = &self.kernels[kernel as usize];
                Command::Dispatch(Dispatch {
                    name: &kernel.info.name,
                    kernel: &*kernel.backend,
                    launch: &kernel.launch,
                    grid,
                    arguments: &self.arguments[arguments.range()],
                    regions,
                    values: &self.values,
                })
            }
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
}

/// A kernel, its launch shape and its arguments.
pub struct Dispatch<'a> {
    /// The kernel's name.
    pub name: &'a str,
    /// The kernel, from an executable of this device.
    pub kernel: &'a dyn Kernel,
    /// The shape of each workgroup.
    pub launch: &'a Launch,
    /// How many workgroups to run: not zero, and within the device's limits.
    pub grid: [u32; 3],
    arguments: &'a [Stored],
    regions: &'a [Region],
    values: &'a [u8],
}

impl<'a> Dispatch<'a> {
    /// The arguments, which match the kernel's parameters where those are known.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = Argument<'a>> + use<'a> {
        let Self { regions, values, .. } = *self;
        self.arguments.iter().map(move |argument| match *argument {
            Stored::Buffer(region) => Argument::Buffer(regions[region as usize]),
            Stored::Value(bytes) => Argument::Value(&values[bytes.range()]),
        })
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

/// An operation recorded by [`record_native`](crate::backend::record_native) or lowered by a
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
}

impl fmt::Debug for Dispatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatch").field("name", &self.name).field("grid", &self.grid).finish()
    }
}
