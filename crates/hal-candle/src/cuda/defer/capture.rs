//! Stream captures, and copies of the kernels that they caught.

use std::ptr::{NonNull, null, null_mut};
use std::slice;

use cuda_hal::Context;
use cuda_hal::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUgraph, CUgraphNode, CUmemorytype, CUstream,
    CUstreamCaptureMode, CUstreamCaptureStatus,
};
use hal_core::Result;

use super::driver::{self, ARGS_POINTER, ARGS_SIZE, Graph, Owned, STREAM, Stream, call, succeeds};
use super::threads::Permit;
use crate::plan::{Code, Kernels};

/// An open capture of a stream of our own. Any thread may [end](Self::end) it.
pub(super) struct Capture {
    stream: usize,
    _permit: Permit,
}

impl Capture {
    /// `None` if there can be no capture now. `stream` outlives it.
    pub(super) fn begin(context: &Context, stream: &Stream) -> Option<Self> {
        let capture = Self { stream: stream.raw as usize, _permit: Permit::new()? };
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe { call!(context, cuStreamBeginCapture(stream.raw, relaxed)) }.ok().map(|()| capture)
    }

    /// Whether it is still whole, and no stream that takes part in it has been given work.
    pub(super) fn is_empty(&self, context: &Context) -> bool {
        let mut count = 0;
        // SAFETY: the stream is live, and so is its graph while the capture is.
        unsafe {
            status(context, self.stream as CUstream).is_some_and(|(graph, _)| {
                call!(context, cuGraphGetNodes(graph, null_mut(), &mut count)).is_ok() && count == 0
            })
        }
    }

    pub(super) fn end(self, context: &Context) -> Result<Captured> {
        let mut count = 0;
        // SAFETY: the graph is new, and `nodes` has room for `count`.
        unsafe {
            let graph = Owned::new(context, context.api().cuGraphDestroy, |raw| {
                call!(context, cuStreamEndCapture(self.stream as CUstream, raw))
            })?;
            call!(context, cuGraphGetNodes(graph.raw, null_mut(), &mut count))?;
            let mut nodes = vec![null_mut(); count];
            if count > 0 {
                call!(context, cuGraphGetNodes(graph.raw, nodes.as_mut_ptr(), &mut count))?;
            }
            Ok(Captured { graph, nodes })
        }
    }
}

/// If `stream` is in a capture that is whole: its graph, and how many nodes new work would follow.
///
/// # Safety
///
/// `stream` is live.
pub(super) unsafe fn status(context: &Context, stream: CUstream) -> Option<(CUgraph, usize)> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut graph, mut nodes, mut edges, mut count) = (null_mut(), null(), null(), 0);
    let info = context.api().cuStreamGetCaptureInfo;
    // SAFETY: it only writes those of its results that are not null.
    let is_known = unsafe {
        succeeds!(
            info,
            stream,
            &mut status,
            null_mut(),
            &mut graph,
            &mut nodes,
            &mut edges,
            &mut count
        )
    };
    let is_whole = is_known && status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    is_whole.then_some((graph, count))
}

/// What was put on the stream during a capture.
pub(super) struct Captured {
    graph: Graph,
    nodes: Vec<CUgraphNode>,
}

impl Captured {
    pub(super) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Copies of its kernels, if it is nothing but a chain of kernels.
    pub(super) fn kernels(&self, context: &Context) -> Option<Kernels> {
        let mut kernels = Kernels::default();
        // SAFETY: the nodes are of our graph.
        unsafe {
            self.nodes.windows(2).all(|pair| driver::follows(pair[1], pair[0])).then_some(())?;
            self.nodes.iter().try_for_each(|&node| copy(context, node, &mut kernels))?;
        }
        Some(kernels)
    }

    /// Whether it has a copy that a stream would have made at once, from or to memory that may be
    /// gone by now.
    pub(super) fn copies_pageable_memory(&self, context: &Context) -> bool {
        let is_pageable = |kind, host: u64, unified| match kind {
            CUmemorytype::CU_MEMORYTYPE_HOST => driver::is_pageable(host),
            CUmemorytype::CU_MEMORYTYPE_UNIFIED => driver::is_pageable(unified),
            _ => false,
        };
        self.nodes.iter().any(|&node| {
            let mut copy = CUDA_MEMCPY3D::default();
            // SAFETY: the node is of our graph, and the driver checks its type.
            unsafe { call!(context, cuGraphMemcpyNodeGetParams(node, &mut copy)) }.is_ok()
                && (is_pageable(copy.srcMemoryType, copy.srcHost as u64, copy.srcDevice)
                    || is_pageable(copy.dstMemoryType, copy.dstHost as u64, copy.dstDevice))
        })
    }

    /// Puts it on this thread's stream.
    ///
    /// # Safety
    ///
    /// This is its place in the order of the stream.
    pub(super) unsafe fn launch(self, context: &Context) -> Result<()> {
        // SAFETY: the graph is ours, and whoever enqueued its work vouched for that.
        unsafe {
            match self.kernels(context) {
                Some(all) => all.iter().try_for_each(|it| driver::launch(context, it, STREAM)),
                None => {
                    let executable = driver::instantiate(context, self.graph.raw)?;
                    call!(context, cuGraphLaunch(executable.raw, STREAM))
                }
            }
        }
    }
}

/// Adds a copy of `node` to `kernels`, if that is a kernel's.
///
/// # Safety
///
/// `node` is of a live graph.
unsafe fn copy(context: &Context, node: CUgraphNode, kernels: &mut Kernels) -> Option<()> {
    let mut it = CUDA_KERNEL_NODE_PARAMS::default();
    // SAFETY: the driver checks the node's type, and what it describes lives as long as the node.
    unsafe {
        call!(context, cuGraphKernelNodeGetParams(node, &mut it)).ok()?;
        let grid = [it.gridDimX, it.gridDimY, it.gridDimZ];
        let code = Code {
            function: NonNull::new(it.func)?.as_ptr() as usize,
            block: [it.blockDimX, it.blockDimY, it.blockDimZ],
            shared_bytes: it.sharedMemBytes,
            attributes: driver::attributes_of(node),
        };
        if it.extra.is_null() {
            let params = driver::params(context, it.func);
            let args = kernels.push(code, grid, driver::packed_len(&params));
            driver::pack(&params, it.kernelParams, args);
            return Some(());
        }
        let (mut start, mut len, mut pair) = (null_mut(), 0, it.extra);
        while !pair.read().is_null() {
            match pair.cast::<[*mut _; 2]>().read() {
                [key, value] if key == ARGS_POINTER => start = value,
                [key, value] if key == ARGS_SIZE => len = value.cast::<usize>().read(),
                _ => return None,
            }
            pair = pair.add(2);
        }
        let args = slice::from_raw_parts(NonNull::new(start)?.as_ptr().cast(), len);
        kernels.push(code, grid, len).copy_from_slice(args);
        Some(())
    }
}
