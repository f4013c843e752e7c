//! The validated, backend-neutral command list, and the passes over it.
//!
//! A [`Builder`] is the only way to make a list. A loop or a branch is one command, whose *bodies*
//! are lists of their own over the same table. The passes run in this order, bodies included:
//!
//! 1. [`collectives::lower`] gathers neighbouring collectives into native operations;
//! 2. [`dependencies::link`] turns program order into edges;
//! 3. `trace::Zones` adds timestamps, if tracing is on;
//! 4. `record::steps` cuts the list wherever the host has to act.
//!
//! A backend reads the result as [`Command`]s.

mod builder;
mod channel;
pub(crate) mod collectives;
mod command;
pub(crate) mod dependencies;
pub(crate) mod graphviz;
mod hazards;
pub(crate) mod kernel;
mod patch;
mod region;
mod running;
mod variable_grids;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use self::builder::Builder;
pub use self::channel::{Channel, CollectiveCall, CollectiveGroup, CollectiveOp};
pub use self::command::{Argument, Branch, Command, Dispatch, Launch, Loop, Native};
pub use self::dependencies::Order;
pub(crate) use self::kernel::Given;
pub use self::kernel::{GlobalUse, Kernel, OccupancyQueries};
pub use self::patch::Descriptor;
pub(crate) use self::patch::{Patch, Patched};
pub use self::region::{Access, Extent, Region};
pub(crate) use self::region::{REPORTS, VariableId, Word};
pub use self::running::Progress;
pub(crate) use self::variable_grids::VariableGrids;
use crate::ir::kernel::Configured;
use crate::{Result, ScalarKind, error};

/// Commands in program order, with the dependencies between them.
///
/// Running them one after another is always right. Commands name no addresses, only [`Region`]s of
/// a table that each submission supplies, so one list serves every binding table.
#[derive(Clone, Default)]
pub struct CommandList {
    // Flat arrays, so that recording a command allocates nothing of its own.
    nodes: Vec<Node>,
    edges: Vec<u32>,
    regions: Vec<Region>,
    arguments: Vec<Stored>,
    values: Vec<u8>,
    patches: Vec<Patch>,
    kernels: Vec<Arc<Configured>>,
    natives: Vec<NativeOp>,
    collectives: Vec<collectives::Recorded>,
    bodies: Vec<CommandList>,
    /// The sum of the bodies' [sizes](Self::size).
    bodies_size: usize,
    groups: Vec<Group>,
    reusable: bool,
}

impl CommandList {
    /// How many commands there are, not counting those in bodies.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Whether the list was recorded to be submitted many times.
    pub fn is_reusable(&self) -> bool {
        self.reusable
    }

    /// The commands in program order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Command<'_>> {
        (0..self.len()).map(|index| self.command(index))
    }

    /// The earlier commands that must finish before command `index` starts, latest first.
    pub fn dependencies(&self, index: usize) -> &[u32] {
        &self.edges[self.nodes[index].edges.range()]
    }

    /// Every region that command `index` names, and an empty one for each variable that it reads.
    /// Those of its bodies are not among them.
    pub fn regions(&self, index: usize) -> &[Region] {
        &self.regions[self.nodes[index].regions.range()]
    }

    /// The lists that command `index` runs: one for a loop, two for a branch, and otherwise none.
    pub fn bodies(&self, index: usize) -> &[CommandList] {
        &self.bodies[self.op(index).bodies()]
    }

    /// For a pass to replace them.
    pub(crate) fn bodies_mut(&mut self, index: usize) -> &mut [CommandList] {
        &mut self.bodies[self.nodes[index].op.bodies()]
    }

    pub(crate) fn op(&self, index: usize) -> Op {
        self.nodes[index].op
    }

    pub(crate) fn kernel(&self, kernel: u32) -> &Configured {
        &self.kernels[kernel as usize]
    }

    /// Whether `test` holds for this list or for a body at any depth.
    fn any_list(&self, test: &mut impl FnMut(&Self) -> bool) -> bool {
        test(self) || self.bodies.iter().any(|body| body.any_list(test))
    }

    /// Calls `visit` with each command's list and index, bodies included.
    pub(crate) fn for_each_command<'a>(&'a self, visit: &mut impl FnMut(&'a Self, usize)) {
        (0..self.len()).for_each(|index| visit(self, index));
        self.bodies.iter().for_each(|body| body.for_each_command(visit));
    }

    /// Refuses a copy or a declared kernel, in bodies too, that writes bytes of another of its
    /// operands. `locate` gives a region's memory and its bytes there, if it could be shared.
    pub(crate) fn check_apart<Memory: PartialEq>(
        &self,
        locate: &impl Fn(Region) -> Option<(Memory, Range<usize>)>,
    ) -> Result<()> {
        let overlap = |first, second| {
            let ((first, from), (second, to)) = locate(first).zip(locate(second))?;
            (first == second && from.start.max(to.start) < from.end.min(to.end))
                .then_some((from, to))
        };
        for index in 0..self.len() {
            match (self.op(index), self.regions(index)) {
                (Op::Copy, &[source, target]) => {
                    if let Some((from, to)) = overlap(source, target) {
                        return Err(error!(
                            InvalidArgument,
                            "a copy's source {from:?} overlaps its target {to:?}"
                        ));
                    }
                }
                (Op::Dispatch(op), _) if self.kernel(op.kernel).contract.is_some() => {
                    let dispatch = self.dispatch(index, op, [1; 3]);
                    let arrays =
                        dispatch.arguments().enumerate().filter_map(|(place, it)| match it {
                            Argument::Buffer(region) => Some((place, region, region.access)),
                            Argument::Value(_) => None,
                        });
                    kernel::check_apart(arrays, |first, second| overlap(first, second).is_some())
                        .map_err(|it| dispatch.configured.blame(it))?;
                }
                _ => {}
            }
        }
        self.bodies.iter().try_for_each(|body| body.check_apart(locate))
    }

    /// How many commands there are, bodies included.
    pub(crate) fn command_count(&self) -> usize {
        self.len() + self.bodies.iter().map(Self::command_count).sum::<usize>()
    }

    pub(crate) fn has_natives(&self) -> bool {
        self.any_list(&mut |list| !list.natives.is_empty())
    }

    /// Whether it has any that are not lowered yet.
    pub(crate) fn has_collectives(&self) -> bool {
        self.any_list(&mut |list| !list.collectives.is_empty())
    }

    pub(crate) fn has_patches(&self) -> bool {
        self.any_list(&mut |list| !list.patches.is_empty())
    }

    /// How deep its bodies nest.
    pub(crate) fn depth(&self) -> usize {
        self.bodies.iter().map(|body| body.depth() + 1).max().unwrap_or(0)
    }

    /// What counts against [`Builder::CAPACITY`]: its longest array, and the sizes of its bodies.
    pub(crate) fn size(&self) -> usize {
        let Self { nodes, regions, values, arguments, groups, .. } = self;
        let longest = nodes.len().max(regions.len()).max(values.len()).max(arguments.len());
        longest.max(groups.len()) + self.bodies_size
    }

    /// The groups in the order they were opened, so each after its parent.
    pub(crate) fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The innermost group that holds command `index`.
    pub(crate) fn group_of(&self, index: usize) -> Option<u32> {
        self.nodes[index].group
    }

    /// Moves the list onto another table.
    pub(crate) fn map_regions(&mut self, map: &mut impl FnMut(Region) -> Region) {
        self.regions.iter_mut().for_each(|region| *region = map(*region));
        self.bodies.iter_mut().for_each(|body| body.map_regions(map));
    }
}

impl fmt::Debug for CommandList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[derive(Clone, Copy)]
struct Node {
    op: Op,
    regions: Indices,
    edges: Indices,
    group: Option<u32>,
}

/// What a command does with its regions. Numbers index the list's arrays.
#[derive(Clone, Copy)]
pub(crate) enum Op {
    Fill {
        pattern: u32,
        width: u8,
    },
    Copy,
    Dispatch(DispatchOp),
    Native {
        native: u32,
        is_collective: bool,
    },
    /// Its regions are what it sends and what it receives. No backend sees one.
    Collective {
        collective: u32,
    },
    /// Its regions are its condition, its counter and its limit, which is divided by `divisor`.
    Loop {
        body: u32,
        divisor: u32,
    },
    /// Its region is its condition. The other body comes next.
    Branch {
        then: u32,
    },
    Barrier,
    /// Stands for many dependencies that many commands share. Unlike a barrier, it is not recorded.
    Join,
    Timestamp,
}

impl Op {
    fn bodies(self) -> Range<usize> {
        match self {
            Self::Loop { body, .. } => body as usize..body as usize + 1,
            Self::Branch { then } => then as usize..then as usize + 2,
            _ => 0..0,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct DispatchOp {
    pub(crate) kernel: u32,
    pub(crate) grid: Grid,
    arguments: Indices,
    values: Indices,
    patches: Indices,
}

/// How many workgroups a dispatch runs.
#[derive(Clone, Copy)]
pub(crate) enum Grid {
    /// An axis that a [`Patch`] sets is 1 until then.
    Direct([u32; 3]),
    /// The command's first region holds the counts. No backend sees that.
    Indirect,
}

/// One argument of a dispatch.
#[derive(Clone, Copy)]
enum Stored {
    /// One of the command's own regions.
    Buffer(u32),
    /// Some of the dispatch's own values.
    Value(Indices, Option<ScalarKind>),
}

#[derive(Clone)]
struct NativeOp {
    name: Box<str>,
    payload: Arc<dyn Any + Send + Sync>,
    /// What it calls the variables that are its last regions.
    variables: Box<[VariableId]>,
}

/// Commands that the user has named, with [`Recorder::push_group`](crate::Recorder::push_group).
#[derive(Clone)]
pub(crate) struct Group {
    pub(crate) name: Box<str>,
    pub(crate) parent: Option<u32>,
}

/// A range of one of the list's arrays. [`Builder::CAPACITY`] keeps their lengths within `u32`.
#[derive(Clone, Copy, Default)]
struct Indices {
    start: u32,
    end: u32,
}

impl Indices {
    /// From `start` to the end of `array`.
    fn tail<T>(array: &[T], start: usize) -> Self {
        Self { start: start as u32, end: array.len() as u32 }
    }

    /// Adds `items` to `array`, and returns where they are.
    fn append<T>(array: &mut Vec<T>, items: impl IntoIterator<Item = T>) -> Self {
        let start = array.len();
        array.extend(items);
        Self::tail(array, start)
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}
