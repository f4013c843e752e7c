//! Adding nodes to a graph, and updating them in an instance.

use std::ptr;

use cuda_driver_sys::{
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUgraph,
    CUgraphDependencyType, CUgraphEdgeData, CUgraphExec, CUgraphNode, CUmemorytype,
};
use hal_core::Result;
use hal_core::backend::Command;

use crate::driver::{Context, Owned, call, get};
use crate::exec::lower::{self, Launch};

/// A place for new nodes: in a graph, after some of its nodes.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    context: &'a Context,
    graph: CUgraph,
    after: &'a [CUgraphNode],
}

/// The driver copies all parameters as a node is added, and nothing runs yet.
impl<'a> Place<'a> {
    /// # Safety
    ///
    /// - `graph` is live for `'a`, and no other thread uses it.
    /// - `after` are nodes of it, with no repeats.
    pub(super) unsafe fn new(
        context: &'a Context,
        graph: CUgraph,
        after: &'a [CUgraphNode],
    ) -> Self {
        Self { context, graph, after }
    }

    pub(super) fn context(self) -> &'a Context {
        self.context
    }

    pub(super) fn graph(self) -> CUgraph {
        self.graph
    }

    pub(super) fn after(self) -> &'a [CUgraphNode] {
        self.after
    }

    /// The place in the same graph that follows nothing.
    fn first(self) -> Self {
        Self { after: &[], ..self }
    }

    pub(super) fn add_empty(self) -> Result<CUgraphNode> {
        let Self { context, graph, after } = self;
        // SAFETY: see `new`.
        unsafe { get!(context.api(), cuGraphAddEmptyNode(graph, after.as_ptr(), after.len())) }
    }

    pub(super) fn add_kernel(self, launch: &Launch<'_>) -> Result<CUgraphNode> {
        let Self { context, graph, after } = self;
        let api = context.api();
        // SAFETY: see `new`.
        unsafe {
            let node = get!(
                api,
                cuGraphAddKernelNode(graph, after.as_ptr(), after.len(), &launch.params)
            )?;
            for attribute in launch.attributes() {
                call!(api, cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value))?;
            }
            Ok(node)
        }
    }

    /// Adds a kernel that may start before those that it follows, which are all kernels, have ended.
    pub(super) fn add_early_kernel(self, launch: &Launch<'_>) -> Result<CUgraphNode> {
        let api = self.context.api();
        if api.cuGraphAddDependencies.is_none() {
            return self.add_kernel(launch);
        }
        let node = self.first().add_kernel(launch)?;
        let edge = CUgraphEdgeData {
            from_port: CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
            type_: CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0 as u8,
            ..Default::default()
        };
        for earlier in self.after {
            // SAFETY: see `new`.
            unsafe { call!(api, cuGraphAddDependencies?(self.graph, earlier, &node, &edge, 1)) }?;
        }
        Ok(node)
    }

    pub(super) fn add_transfer(self, transfer: &Transfer) -> Result<CUgraphNode> {
        let Self { context, graph, after } = self;
        let (api, nodes, count) = (context.api(), after.as_ptr(), after.len());
        // SAFETY: see `new`.
        unsafe {
            match transfer {
                Transfer::Fill(params) => {
                    get!(api, cuGraphAddMemsetNode(graph, nodes, count, params, context.raw()))
                }
                Transfer::Copy(params) => {
                    get!(api, cuGraphAddMemcpyNode(graph, nodes, count, params, context.raw()))
                }
            }
        }
    }

    /// Adds a copy of `child`.
    pub(super) fn add_child(self, child: &Owned<CUgraph>) -> Result<CUgraphNode> {
        let Self { context, graph, after } = self;
        let nodes = if after.is_empty() { ptr::null() } else { after.as_ptr() };
        // SAFETY: see `new`.
        unsafe {
            get!(context.api(), cuGraphAddChildGraphNode(graph, nodes, after.len(), child.raw()))
        }
    }
}

/// A fill or a copy as the driver's own kind of node.
pub(super) enum Transfer {
    Fill(CUDA_MEMSET_NODE_PARAMS),
    Copy(CUDA_MEMCPY3D),
}

impl Transfer {
    pub(super) fn of(command: &Command<'_>, table: &[u64]) -> Result<Self> {
        Ok(match command {
            &Command::Fill { target, pattern, width } => Self::Fill(CUDA_MEMSET_NODE_PARAMS {
                dst: target.resolve(table).address,
                value: pattern >> (32 - 8 * width),
                elementSize: width.into(),
                width: target.len() / usize::from(width),
                height: 1,
                pitch: 0,
            }),
            Command::Copy { source, target } => Self::Copy(CUDA_MEMCPY3D {
                srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                srcDevice: source.resolve(table).address,
                dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                dstDevice: target.resolve(table).address,
                WidthInBytes: target.len(),
                Height: 1,
                Depth: 1,
                ..Default::default()
            }),
            _ => return Err(lower::unsupported(command)),
        })
    }
}

/// One node of an instance. The driver copies what it is given, and only later launches see that.
#[derive(Clone, Copy)]
pub(super) struct Updater<'a> {
    exec: &'a Owned<CUgraphExec>,
    node: CUgraphNode,
}

impl<'a> Updater<'a> {
    /// # Safety
    ///
    /// - `node` is of the live graph behind `exec`, or of a body in that.
    /// - No other thread uses `exec`.
    pub(super) unsafe fn new(exec: &'a Owned<CUgraphExec>, node: CUgraphNode) -> Self {
        Self { exec, node }
    }

    pub(super) fn set_kernel(self, launch: &Launch<'_>) -> Result<()> {
        let Self { exec, node } = self;
        let api = exec.context().api();
        // SAFETY: see `new`. The driver checks the node's kind.
        unsafe { call!(api, cuGraphExecKernelNodeSetParams(exec.raw(), node, &launch.params)) }
    }

    pub(super) fn enable(self) -> Result<()> {
        self.set_enabled(1)
    }

    pub(super) fn disable(self) -> Result<()> {
        self.set_enabled(0)
    }

    fn set_enabled(self, flag: u32) -> Result<()> {
        let Self { exec, node } = self;
        // SAFETY: as for `set_kernel`.
        unsafe { call!(exec.context().api(), cuGraphNodeSetEnabled(exec.raw(), node, flag)) }
    }

    /// # Safety
    ///
    /// No memory that the node has now, or had at first, has been released.
    pub(super) unsafe fn set_transfer(self, transfer: &Transfer) -> Result<()> {
        let Self { exec, node } = self;
        let (api, context) = (exec.context().api(), exec.context().raw());
        // SAFETY: as for `set_kernel`, and the caller's promise.
        unsafe {
            match transfer {
                Transfer::Fill(params) => {
                    call!(api, cuGraphExecMemsetNodeSetParams(exec.raw(), node, params, context))
                }
                Transfer::Copy(params) => {
                    call!(api, cuGraphExecMemcpyNodeSetParams(exec.raw(), node, params, context))
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`set_transfer`](Self::set_transfer), for the child's fills and copies.
    pub(super) unsafe fn set_child(self, child: &Owned<CUgraph>) -> Result<()> {
        let Self { exec, node } = self;
        let api = exec.context().api();
        // SAFETY: as for `set_transfer`. The driver checks that the graphs are alike.
        unsafe { call!(api, cuGraphExecChildGraphNodeSetParams(exec.raw(), node, child.raw())) }
    }
}
