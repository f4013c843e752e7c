//! Native operations as child graphs, which are captured alone and can be swapped for others.

use cuda_driver_sys::{CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphNodeType as Type};
use hal_core::Result;

use crate::driver::{Owned, call};

/// What a captured graph runs, apart from its arguments and grids.
///
/// A child is swapped only for one with the same outline. The driver accepts more, but has then
/// computed wrong results, as when cuBLAS chose other kernels for another size.
#[derive(PartialEq)]
pub(super) struct Outline(Vec<(Type, Option<KernelShape>)>);

#[derive(PartialEq)]
struct KernelShape {
    /// The driver names a kernel by one handle or the other.
    handles: [usize; 2],
    block: [u32; 3],
    shared_memory: u32,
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

impl Outline {
    pub(super) fn of(graph: &Owned<CUgraph>) -> Result<Self> {
        let outline = |(node, kind)| {
            if kind != Type::CU_GRAPH_NODE_TYPE_KERNEL {
                return Ok((kind, None));
            }
            let mut it = CUDA_KERNEL_NODE_PARAMS::default();
            // SAFETY: it is a kernel node of a live graph.
            unsafe { call!(graph.context().api(), cuGraphKernelNodeGetParams(node, &raw mut it)) }?;
            let shape = KernelShape {
                handles: [it.func.addr(), it.kern.addr()],
                block: [it.blockDimX, it.blockDimY, it.blockDimZ],
                shared_memory: it.sharedMemBytes,
            };
            Ok((kind, Some(shape)))
        };
        graph.nodes()?.into_iter().map(outline).collect::<Result<_>>().map(Self)
    }

    pub(super) fn contents(&self) -> Contents {
        let contents = self.0.iter().map(|(kind, _)| match *kind {
            Type::CU_GRAPH_NODE_TYPE_KERNEL | Type::CU_GRAPH_NODE_TYPE_EMPTY => Contents::Kernels,
            Type::CU_GRAPH_NODE_TYPE_MEMSET | Type::CU_GRAPH_NODE_TYPE_MEMCPY => {
                Contents::Transfers
            }
            Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC
            | Type::CU_GRAPH_NODE_TYPE_MEM_FREE
            | Type::CU_GRAPH_NODE_TYPE_CONDITIONAL => Contents::Unclonable,
            _ => Contents::HostWork,
        });
        contents.max().unwrap_or(Contents::Kernels)
    }
}
