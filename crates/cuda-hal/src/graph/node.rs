//! The graph nodes that can be re-pointed.

use cuda_driver_sys::{
    CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode, CUmemorytype,
};
use hal_core::Result;
use hal_core::backend::Command;

use crate::driver::{Owned, call, get};
use crate::lower::{self, Launch, Lowering};

pub(super) enum Params<'a> {
    Kernel(Launch<'a>),
    Memset(CUDA_MEMSET_NODE_PARAMS),
    Memcpy(CUDA_MEMCPY3D),
}

impl<'a> Params<'a> {
    /// For any command but a barrier or a native operation.
    pub(super) fn of(
        command: &Command<'a>,
        table: &[u64],
        lowering: &'a mut Lowering,
    ) -> Result<Self> {
        Ok(match command {
            Command::Dispatch(dispatch) => Self::Kernel(lowering.dispatch(dispatch, table)?),
            Command::Timestamp { target } => Self::Kernel(lowering.timestamp(*target, table)?),
            &Command::Fill { target, pattern, width } => Self::Memset(CUDA_MEMSET_NODE_PARAMS {
                dst: target.resolve(table).address,
                value: pattern >> (32 - 8 * width),
                elementSize: width.into(),
                width: target.len() / usize::from(width),
                height: 1,
                pitch: 0,
            }),
            Command::Copy { source, target } => Self::Memcpy(CUDA_MEMCPY3D {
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

    /// # Safety
    ///
    /// `after` are nodes of `graph`, which no other thread is using.
    pub(super) unsafe fn add(
        &self,
        graph: &Owned<CUgraph>,
        after: &[CUgraphNode],
    ) -> Result<CUgraphNode> {
        let (api, context, graph) = (graph.context().api(), graph.context().raw(), graph.raw());
        let (nodes, count) = (after.as_ptr(), after.len());
        // SAFETY: the driver copies the parameters, and nothing runs yet.
        unsafe {
            match self {
                Self::Memset(params) => {
                    get!(api, cuGraphAddMemsetNode(graph, nodes, count, params, context))
                }
                Self::Memcpy(params) => {
                    get!(api, cuGraphAddMemcpyNode(graph, nodes, count, params, context))
                }
                Self::Kernel(launch) => {
                    let node =
                        get!(api, cuGraphAddKernelNode(graph, nodes, count, &launch.params))?;
                    for attribute in launch.attributes() {
                        call!(
                            api,
                            cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value)
                        )?;
                    }
                    Ok(node)
                }
            }
        }
    }

    /// # Safety
    ///
    /// `node` is of this kind, in the live graph behind `exec`, which no other thread is using.
    pub(super) unsafe fn set(&self, exec: &Owned<CUgraphExec>, node: CUgraphNode) -> Result<()> {
        let (api, context, exec) = (exec.context().api(), exec.context().raw(), exec.raw());
        // SAFETY: the driver copies the parameters, and only later launches see them.
        unsafe {
            match self {
                Self::Memset(params) => {
                    call!(api, cuGraphExecMemsetNodeSetParams(exec, node, params, context))
                }
                Self::Memcpy(params) => {
                    call!(api, cuGraphExecMemcpyNodeSetParams(exec, node, params, context))
                }
                Self::Kernel(launch) => {
                    call!(api, cuGraphExecKernelNodeSetParams(exec, node, &launch.params))
                }
            }
        }
    }
}
