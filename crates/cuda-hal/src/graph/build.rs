//! Building a graph from a command list.
//!
//! Nodes are added one by one, and only native operations are captured: while a stream captures,
//! any other library's `cuCtxSynchronize` fails.

use std::ops::Range;

use cuda_driver_sys::{
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CUgraph, CUgraphDependencyType, CUgraphEdgeData,
    CUgraphNode,
};
use hal_core::Result;
use hal_core::backend::{Command, Native, Work};
use hal_core::trace::{self, Activity};

use super::capture::Capture;
use super::instance::Instance;
use super::node::Params;
use crate::driver::{Context, Owned, call, get};
use crate::lower::{self, Lowering};

/// Up to this many nodes before a barrier are joined directly to each node after it.
const MAX_FAN_IN: usize = 8;

/// Builds and instantiates the graph of `work`. The context must be current.
pub(super) fn instantiate(
    work: &Work<'_>,
    context: &Context,
    lowering: &mut Lowering,
) -> Result<Instance> {
    let _span = trace::span(Activity::Instantiate);
    let api = context.api();
    // SAFETY: the handle is new.
    let graph = unsafe { Owned::new(context, get!(api, cuGraphCreate(0))?, api.cuGraphDestroy) };
    let mut builder = Builder { work, lowering, graph, capture: None, exits: Vec::new() };
    let nodes = builder.add_all();
    let Builder { mut graph, capture, .. } = builder;
    let ended = capture.map_or(Ok(()), |capture| capture.end(&mut graph));
    let nodes = nodes?;
    ended?;

    // SAFETY: the graph is complete, and the handle is new.
    let exec = unsafe {
        Owned::new(
            context,
            get!(api, cuGraphInstantiateWithFlags(graph.raw(), 0))?,
            api.cuGraphExecDestroy,
        )
    };
    Ok(Instance {
        exec,
        _graph: graph,
        nodes,
        table: work.table.to_vec(),
        first_table: work.table.to_vec(),
        serial: work.serial,
        releases_seen: context.releases().hold().count,
        stale: Vec::new(),
    })
}

/// Owns the graph while it is built. Every node that it passes to the driver is of that graph.
struct Builder<'a> {
    work: &'a Work<'a>,
    lowering: &'a mut Lowering,
    graph: Owned<CUgraph>,
    /// Open from the first native operation on.
    capture: Option<Capture>,
    /// For each command in turn, the nodes whose completion is the command's.
    exits: Vec<CUgraphNode>,
}

impl Builder<'_> {
    fn add_all(&mut self) -> Result<Vec<Option<CUgraphNode>>> {
        let work = self.work;
        let mut nodes = Vec::with_capacity(work.commands.len());
        let mut exits = Vec::<Range<usize>>::with_capacity(work.commands.len());
        let mut after = Vec::new();
        for (index, command) in trace::issuing(work.commands).enumerate() {
            let previous = (index as u32).checked_sub(1);
            let dependencies =
                if work.serial { previous.as_slice() } else { work.commands.dependencies(index) };
            after.clear();
            after.extend(
                dependencies.iter().flat_map(|&it| &self.exits[exits[it as usize].clone()]),
            );
            after.sort_unstable();
            after.dedup();

            let is_kernel = |it| matches!(work.commands.command(it as usize), Command::Dispatch(_));
            let follows_kernel = matches!(dependencies, &[only] if is_kernel(only));
            let first = self.exits.len();
            nodes.push(
                self.add_marked(&command, &after, follows_kernel)
                    .map_err(|error| lower::blame(&command, error))?,
            );
            exits.push(first..self.exits.len());
        }
        Ok(nodes)
    }

    /// Like [`add`](Self::add), with markers around the command if faults are to name it.
    fn add_marked(
        &mut self,
        command: &Command<'_>,
        after: &[CUgraphNode],
        follows_kernel: bool,
    ) -> Result<Option<CUgraphNode>> {
        let Some(markers) = self.lowering.markers(command) else {
            return self.add(command, after, follows_kernel);
        };
        // SAFETY: see `Builder`.
        let enter =
            unsafe { Params::Kernel(self.lowering.marker(markers.enter)).add(&self.graph, after) }?;
        let first = self.exits.len();
        let node = self.add(command, &[enter], false)?;
        let ends = self.exits.split_off(first);
        // SAFETY: see `Builder`.
        let leave =
            unsafe { Params::Kernel(self.lowering.marker(markers.leave)).add(&self.graph, &ends) }?;
        self.exits.push(leave);
        Ok(node)
    }

    /// Returns the node to re-point, if the command has one.
    fn add(
        &mut self,
        command: &Command<'_>,
        after: &[CUgraphNode],
        follows_kernel: bool,
    ) -> Result<Option<CUgraphNode>> {
        let api = self.graph.context().api();
        match command {
            Command::Barrier => return self.join(after).map(|()| None),
            Command::Native(op) => {
                return self.capture(op, after).and_then(|ends| self.join(&ends)).map(|()| None);
            }
            _ => {}
        }
        let params = Params::of(command, self.work.table, self.lowering)?;
        let early = matches!(&params, Params::Kernel(launch) if launch.early);
        // SAFETY: see `Builder`.
        let node = unsafe {
            if early && follows_kernel && api.cuGraphAddDependencies.is_some() {
                let node = params.add(&self.graph, &[])?;
                let edge = CUgraphEdgeData {
                    from_port: CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                    type_: CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0 as u8,
                    ..Default::default()
                };
                call!(api, cuGraphAddDependencies?(self.graph.raw(), &after[0], &node, &edge, 1))?;
                node
            } else {
                params.add(&self.graph, after)?
            }
        };
        self.exits.push(node);
        Ok(Some(node))
    }

    /// Ends a command with `nodes`, through an empty node if they are so many that the edges from
    /// them would multiply.
    fn join(&mut self, nodes: &[CUgraphNode]) -> Result<()> {
        if nodes.len() <= MAX_FAN_IN {
            self.exits.extend(nodes);
        } else {
            let (api, graph) = (self.graph.context().api(), self.graph.raw());
            // SAFETY: see `Builder`.
            self.exits.push(unsafe {
                get!(api, cuGraphAddEmptyNode(graph, nodes.as_ptr(), nodes.len()))
            }?);
        }
        Ok(())
    }

    /// Captures `op` into the graph, and returns its last nodes.
    fn capture(&mut self, op: &Native<'_>, after: &[CUgraphNode]) -> Result<Vec<CUgraphNode>> {
        let capture = match &mut self.capture {
            Some(capture) => capture,
            none => none.insert(Capture::begin(&self.graph)?),
        };
        // SAFETY: see `Builder`.
        unsafe { capture.add(op, self.work.table, after) }
    }
}
