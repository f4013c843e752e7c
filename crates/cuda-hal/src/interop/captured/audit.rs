//! Finding the nodes of a captured graph that would be wrong when it is replayed.

use std::collections::BTreeMap;

use cuda_driver_sys::{
    Api, CUDA_MEM_ALLOC_NODE_PARAMS, CUDA_MEMCPY3D, CUgraph, CUgraphNodeType as Type, CUmemorytype,
    CUpointer_attribute, CUresult,
};
use hal_core::{Result, ensure, error};

use crate::driver::{Owned, call};

/// How a graph that passed can run.
#[derive(Clone, Copy)]
pub(super) enum Reuse {
    /// It can be cloned into other graphs.
    AsChild,
    /// It can only be launched.
    OneInstance,
}

/// Checks that `graph` can be replayed any number of times. The context must be current.
pub(super) fn audit(graph: &Owned<CUgraph>) -> Result<Reuse> {
    let api = graph.context().api();
    let findings = Findings::of(graph)?;

    let unfreed = || findings.allocations.values().filter(|it| it.balance > 0);
    ensure!(
        unfreed().next().is_none(),
        InvalidArgument,
        "an allocation outlives the capture ({} of them, {} bytes), so a second run would fail: \
         copy what must stay into memory that was allocated beforehand, and free the rest",
        unfreed().count(),
        unfreed().map(|it| it.len).sum::<usize>()
    );
    ensure!(
        findings.allocations.values().all(|it| it.balance == 0),
        InvalidArgument,
        "the capture frees memory that it did not allocate, so a second run would fail: free that \
         before or after it"
    );
    for end in &findings.copy_ends {
        ensure!(
            !is_pageable(api, end.address) || findings.is_allocated_here(end.address),
            InvalidArgument,
            "a copy of {} bytes is {} pageable host memory, which every run would touch again \
             after it is gone: copy before or after the capture, or use pinned memory",
            end.len,
            end.preposition
        );
    }
    Ok(findings.reuse)
}

struct Findings {
    /// By address, which one graph may use again after a free.
    allocations: BTreeMap<u64, Allocations>,
    copy_ends: Vec<CopyEnd>,
    reuse: Reuse,
}

#[derive(Default)]
struct Allocations {
    /// Allocations less frees.
    balance: isize,
    /// That of the longest.
    len: usize,
}

/// A source or target that may be in host memory.
struct CopyEnd {
    address: u64,
    len: usize,
    preposition: &'static str,
}

impl Findings {
    fn of(graph: &Owned<CUgraph>) -> Result<Self> {
        let api = graph.context().api();
        let mut it =
            Self { allocations: BTreeMap::new(), copy_ends: Vec::new(), reuse: Reuse::AsChild };
        // SAFETY: each node is asked only what fits its type.
        unsafe {
            for (node, kind) in graph.nodes()? {
                match kind {
                    Type::CU_GRAPH_NODE_TYPE_KERNEL
                    | Type::CU_GRAPH_NODE_TYPE_MEMSET
                    | Type::CU_GRAPH_NODE_TYPE_EMPTY => {}
                    Type::CU_GRAPH_NODE_TYPE_MEMCPY => {
                        let mut copy = CUDA_MEMCPY3D::default();
                        call!(api, cuGraphMemcpyNodeGetParams(node, &mut copy))?;
                        it.add_copy(&copy);
                    }
                    Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                        let mut allocation = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                        call!(api, cuGraphMemAllocNodeGetParams(node, &mut allocation))?;
                        let entry = it.allocations.entry(allocation.dptr).or_default();
                        entry.balance += 1;
                        entry.len = entry.len.max(allocation.bytesize);
                        it.reuse = Reuse::OneInstance;
                    }
                    Type::CU_GRAPH_NODE_TYPE_MEM_FREE => {
                        let mut address = 0;
                        call!(api, cuGraphMemFreeNodeGetParams(node, &mut address))?;
                        it.allocations.entry(address).or_default().balance -= 1;
                    }
                    // Batched copies are among the kinds that cannot be looked into.
                    unknown if unknown.0 > Type::CU_GRAPH_NODE_TYPE_CONDITIONAL.0 => {
                        return Err(error!(
                            Unsupported,
                            "the capture has a node of type {}, such as a batched copy, whose memory cannot be checked: enqueue plain copies",
                            unknown.0
                        ));
                    }
                    _ => it.reuse = Reuse::OneInstance,
                }
            }
        }
        Ok(it)
    }

    fn add_copy(&mut self, copy: &CUDA_MEMCPY3D) {
        let len = copy.WidthInBytes * copy.Height.max(1) * copy.Depth.max(1);
        for (kind, host, unified, preposition) in [
            (copy.srcMemoryType, copy.srcHost.addr(), copy.srcDevice, "from"),
            (copy.dstMemoryType, copy.dstHost.addr(), copy.dstDevice, "to"),
        ] {
            let address = match kind {
                CUmemorytype::CU_MEMORYTYPE_HOST => host as u64,
                CUmemorytype::CU_MEMORYTYPE_UNIFIED => unified,
                _ => continue,
            };
            self.copy_ends.push(CopyEnd { address, len, preposition });
        }
    }

    /// Such memory exists only while the graph runs, so the driver may not know its addresses now.
    fn is_allocated_here(&self, address: u64) -> bool {
        let mut below = self.allocations.range(..=address).rev();
        below.any(|(start, it)| address - start < it.len as u64)
    }
}

/// Whether the driver neither allocated nor pinned the memory at `address`.
fn is_pageable(api: &Api, address: u64) -> bool {
    let which = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut kind = 0u32;
    // SAFETY: the attribute has four bytes, and any address may be asked about.
    let code = unsafe { (api.cuPointerGetAttribute)((&raw mut kind).cast(), which, address) };
    code == CUresult::CUDA_ERROR_INVALID_VALUE
}
