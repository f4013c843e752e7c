//! Native operations as child graphs, which are captured alone and can be swapped for others.

use std::collections::VecDeque;
use std::ptr;

use cuda_driver_sys::{Api, CUgraph, CUgraphNode, CUgraphNodeType as Type, CUstream};
use hal_core::Result;
use hal_core::backend::{Extent, Native, Work};

use super::{KEPT, capture};
use crate::driver::{Owned, Watch, call, graph_nodes};

/// The node of one operation, and what that has lately enqueued.
pub(super) struct Child {
    pub(super) node: CUgraphNode,
    contents: Contents,
    /// Least recently used first.
    recent: VecDeque<Captured>,
}

struct Captured {
    graph: Owned<CUgraph>,
    operands: Vec<Extent>,
    watch: Option<Watch>,
}

/// The most demanding kind of node in a graph.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Contents {
    /// They hold nothing of their memory but addresses.
    Kernels,
    /// Fills and copies.
    Transfers,
    /// Host functions, events and the like, which a body cannot have.
    HostWork,
    /// Allocations and conditional nodes, which a child cannot have.
    Unclonable,
}

impl Child {
    /// `graph`, with those `contents`, is what `op` enqueued for `work` and what `node` has.
    pub(super) fn new(
        node: CUgraphNode,
        graph: Owned<CUgraph>,
        contents: Contents,
        op: &Native<'_>,
        work: &Work<'_>,
    ) -> Self {
        let mut child = Self { node, contents, recent: VecDeque::new() };
        child.keep(graph, operands(op, work));
        child
    }

    /// What `op` enqueues for `work`. Unless it has lately done so, it is captured on `stream`.
    pub(super) fn graph_for(
        &mut self,
        op: &Native<'_>,
        work: &Work<'_>,
        stream: &Owned<CUstream>,
    ) -> Result<&Owned<CUgraph>> {
        let operands = operands(op, work);
        let is_it = |known: &Captured| {
            known.operands == operands && !known.watch.as_ref().is_some_and(Watch::is_released)
        };
        match self.recent.iter().position(is_it).and_then(|place| self.recent.remove(place)) {
            Some(known) => self.recent.push_back(known),
            None => self.keep(capture::alone(op, work, stream)?, operands),
        }
        Ok(&self.recent.back().expect("one has just been added").graph)
    }

    fn keep(&mut self, graph: Owned<CUgraph>, operands: Vec<Extent>) {
        let watch = || graph.context().releases().watch(operands.iter().map(|it| it.address));
        let watch = (self.contents > Contents::Kernels).then(watch);
        self.recent.push_back(Captured { graph, operands, watch });
    }

    pub(super) fn forget_oldest(&mut self) {
        self.recent.drain(..self.recent.len().saturating_sub(KEPT));
    }
}

fn operands(op: &Native<'_>, work: &Work<'_>) -> Vec<Extent> {
    op.operands.iter().map(|region| region.resolve(work.table)).collect()
}

impl Contents {
    pub(super) fn of(graph: &Owned<CUgraph>) -> Result<Self> {
        // SAFETY: the graph is live.
        unsafe { Self::of_raw(graph.context().api(), graph.raw()) }
    }

    /// # Safety
    ///
    /// `graph` is live.
    unsafe fn of_raw(api: &Api, graph: CUgraph) -> Result<Self> {
        let mut contents = Self::Kernels;
        // SAFETY: the nodes are of a live graph, and only a child's node is asked for its graph.
        unsafe {
            for node in graph_nodes(api, graph)? {
                let mut kind = Type::CU_GRAPH_NODE_TYPE_EMPTY;
                call!(api, cuGraphNodeGetType(node, &raw mut kind))?;
                contents = contents.max(match kind {
                    Type::CU_GRAPH_NODE_TYPE_KERNEL | Type::CU_GRAPH_NODE_TYPE_EMPTY => {
                        Self::Kernels
                    }
                    Type::CU_GRAPH_NODE_TYPE_MEMSET | Type::CU_GRAPH_NODE_TYPE_MEMCPY => {
                        Self::Transfers
                    }
                    Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC
                    | Type::CU_GRAPH_NODE_TYPE_MEM_FREE
                    | Type::CU_GRAPH_NODE_TYPE_CONDITIONAL => Self::Unclonable,
                    Type::CU_GRAPH_NODE_TYPE_GRAPH => {
                        let mut child = ptr::null_mut();
                        call!(api, cuGraphChildGraphNodeGetGraph(node, &raw mut child))?;
                        Self::of_raw(api, child)?
                    }
                    _ => Self::HostWork,
                });
            }
        }
        Ok(contents)
    }
}
