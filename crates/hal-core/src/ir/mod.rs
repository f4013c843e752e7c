//! The validated, backend-neutral command list, and the passes over it.
//!
//! A [`Builder`] is the only way to make a list. A pass reads one list and builds the next, in this
//! order:
//!
//! 1. [`collectives::lower`] gathers neighbouring collectives into native operations;
//! 2. [`dependencies::link`] turns program order into edges;
//! 3. `trace::Zones` adds timestamps, if tracing is on;
//! 4. `record::steps` cuts the list wherever the host has to act.
//!
//! A backend reads the result as [`Command`]s.

mod builder;
pub(crate) mod collectives;
mod command;
pub(crate) mod dependencies;
mod hazards;
mod region;

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use self::builder::Builder;
pub use self::command::{Argument, Command, Dispatch, Launch, Native};
pub use self::dependencies::Order;
pub(crate) use self::region::{Access, REPORTS, UPDATES};
pub use self::region::{Extent, Region};
use crate::kernel::Configured;

/// Commands in program order, with the dependencies between them.
///
/// Running them one after another is always right. Commands name no addresses, only [`Region`]s of
/// a table that each submission supplies, so one list serves every binding table.
#[derive(Default)]
pub struct CommandList {
    // Flat arrays, so that recording a command allocates nothing of its own.
    nodes: Vec<Node>,
    edges: Vec<u32>,
    regions: Vec<Region>,
    arguments: Vec<Stored>,
    values: Vec<u8>,
    kernels: Vec<Arc<Configured>>,
    natives: Vec<NativeOp>,
    collectives: Vec<collectives::Recorded>,
    groups: Vec<Group>,
    reusable: bool,
}

impl CommandList {
    /// How many commands there are.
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

    /// Every region that command `index` names.
    pub fn regions(&self, index: usize) -> &[Region] {
        &self.regions[self.nodes[index].regions.range()]
    }

    pub(crate) fn op(&self, index: usize) -> Op {
        self.nodes[index].op
    }

    pub(crate) fn kernel(&self, kernel: u32) -> &Configured {
        &self.kernels[kernel as usize]
    }

    pub(crate) fn has_natives(&self) -> bool {
        !self.natives.is_empty()
    }

    /// The groups in the order they were opened, so each after its parent.
    pub(crate) fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The innermost group that holds command `index`.
    pub(crate) fn group_of(&self, index: usize) -> Option<u32> {
        self.nodes[index].group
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
    Dispatch {
        kernel: u32,
        grid: Grid,
        arguments: Indices,
    },
    Native {
        native: u32,
        is_collective: bool,
    },
    /// Its regions are what it sends and what it receives. No backend sees one.
    Collective {
        collective: u32,
    },
    Barrier,
    Timestamp,
}

/// How many workgroups a dispatch runs.
#[derive(Clone, Copy)]
pub(crate) enum Grid {
    Fixed([u32; 3]),
    /// The command's first region holds the counts. No backend sees that.
    Indirect,
}

/// One argument of a dispatch.
#[derive(Clone, Copy)]
enum Stored {
    /// One of the command's own regions.
    Buffer(u32),
    Value(Indices),
}

#[derive(Clone)]
struct NativeOp {
    name: Box<str>,
    payload: Arc<dyn Any + Send + Sync>,
}

/// Commands that the user has named, with [`Recorder::push_group`](crate::Recorder::push_group).
#[derive(Clone)]
pub(crate) struct Group {
    pub(crate) name: Box<str>,
    pub(crate) parent: Option<u32>,
}

/// A range of one of the list's arrays. [`Builder::CAPACITY`] keeps their lengths within `u32`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Indices {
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
