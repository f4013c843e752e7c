//! Loops and branches as conditional nodes.
//!
//! The driver looks at a node's *handle* when it gets to the node, and after each turn of a loop.
//! A kernel of one thread sets it just before each of those moments.

use cuda_driver_sys::{
    CUDA_CONDITIONAL_NODE_PARAMS, CUgraph, CUgraphConditionalHandle,
    CUgraphConditionalNodeType as Kind, CUgraphNode, CUgraphNodeParams, CUgraphNodeType,
};
use hal_core::Result;
use hal_core::backend::Command;

use super::node::Place;
use crate::driver::call;
use crate::exec::lower::{self, Launch, Lowering};

/// The handle of one conditional node.
#[derive(Clone, Copy)]
pub(super) struct Handle(CUgraphConditionalHandle);

/// When a kernel sets a handle.
#[derive(Clone, Copy)]
pub(super) enum Moment {
    Entry,
    EndOfTurn,
}

/// A conditional node, and the empty graphs of its bodies, which it owns.
pub(super) struct Conditional {
    pub(super) node: CUgraphNode,
    pub(super) bodies: Vec<CUgraph>,
}

impl Handle {
    /// For a node that will be in the graph of `place`.
    pub(super) fn new(place: Place<'_>) -> Result<Self> {
        let context = place.context();
        let mut raw = 0;
        // SAFETY: a place's graph is live.
        unsafe {
            call!(
                context.api(),
                cuGraphConditionalHandleCreate?(&raw mut raw, place.graph(), context.raw(), 0, 0)
            )
        }?;
        Ok(Self(raw))
    }

    /// The kernel that sets it for `command`, a loop or a branch.
    pub(super) fn decider<'a>(
        self,
        command: &Command<'_>,
        moment: Moment,
        table: &[u64],
        lowering: &'a mut Lowering,
    ) -> Result<Launch<'a>> {
        let [condition, turns, resumed, counter] = match command {
            Command::Branch(it) => [it.condition.resolve(table).address, 1, 0, 0],
            Command::Loop(it) => {
                let condition = it.condition.resolve(table).address;
                let counter = it.counter.resolve(table).address;
                match moment {
                    Moment::Entry => [condition, it.max_turns(table).into(), 0, counter],
                    Moment::EndOfTurn => [condition, 0, counter, counter],
                }
            }
            _ => return Err(lower::unsupported(command)),
        };
        lowering.decide([self.0, condition, turns, resumed, counter])
    }

    /// Adds the node of `command`. Drivers before 12.8 refuse a branch with two bodies.
    pub(super) fn add_node(self, command: &Command<'_>, place: Place<'_>) -> Result<Conditional> {
        let (kind, size) = match command {
            Command::Branch(it) if it.otherwise.is_empty() => (Kind::CU_GRAPH_COND_TYPE_IF, 1),
            Command::Branch(_) => (Kind::CU_GRAPH_COND_TYPE_IF, 2),
            _ => (Kind::CU_GRAPH_COND_TYPE_WHILE, 1),
        };
        let context = place.context();
        let type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL;
        let mut params = CUgraphNodeParams { type_, ..Default::default() };
        params.__bindgen_anon_1.conditional = CUDA_CONDITIONAL_NODE_PARAMS {
            handle: self.0,
            type_: kind,
            size,
            phGraph_out: std::ptr::null_mut(),
            ctx: context.raw(),
        };
        let mut node = CUgraphNode::default();
        let after = place.after();
        // SAFETY: the place is valid, and the driver points `phGraph_out` at `size` graphs.
        unsafe {
            call!(
                context.api(),
                cuGraphAddNode?(
                    &raw mut node,
                    place.graph(),
                    after.as_ptr(),
                    std::ptr::null(),
                    after.len(),
                    &raw mut params
                )
            )?;
            let bodies = params.__bindgen_anon_1.conditional.phGraph_out;
            Ok(Conditional {
                node,
                bodies: std::slice::from_raw_parts(bodies, size as usize).into(),
            })
        }
    }
}
