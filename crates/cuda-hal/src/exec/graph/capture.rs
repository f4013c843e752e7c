//! Capturing native operations: each alone, or all into a graph whose other nodes are added by hand.

use std::{ptr, slice};

use cuda_driver_sys::{
    CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUstreamUpdateCaptureDependencies_flags as UpdateFlags,
};
use hal_core::backend::{Native, Work};
use hal_core::{Error, Result, error};

use super::node::Place;
use crate::driver::{Owned, call};
use crate::exec::native;

/// It leaves other threads' calls alone, and lets this one add nodes to other graphs.
const MODE: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// A graph of what `op` enqueues on `stream`, which is used for nothing else.
pub(super) fn alone(
    op: &Native<'_>,
    work: &Work<'_>,
    stream: &Owned<CUstream>,
) -> Result<Owned<CUgraph>> {
    let context = stream.context();
    let api = context.api();
    // SAFETY: the stream is live.
    unsafe { call!(api, cuStreamBeginCapture(stream.raw(), MODE)) }?;
    work.counters.count_capture();
    let enqueued = native::enqueue(op, work.table, context, stream.raw());
    let mut raw = ptr::null_mut();
    // SAFETY: the stream is capturing.
    let code = unsafe { (api.cuStreamEndCapture)(stream.raw(), &raw mut raw) };
    // SAFETY: the graph is new.
    let own = |()| unsafe { Owned::new(context, raw, api.cuGraphDestroy) };
    let graph = context.check("cuStreamEndCapture", code).map(own);
    enqueued.and(if is_spoilt(code) { Err(cannot_be_captured(op)) } else { graph })
}

/// One capture sequence for all of a graph's inline operations. It must be [ended](Self::end).
///
/// Libraries recognise a graph by its capture's id. NCCL, given a new id for each collective, would
/// leave the host nodes that feed its network thread unordered.
pub(super) struct Inline(Owned<CUstream>);

impl Inline {
    pub(super) fn begin(graph: &Owned<CUgraph>) -> Result<Self> {
        let stream = Owned::stream(graph.context())?;
        let none = ptr::null();
        // SAFETY: both handles are live, and the stream is new.
        unsafe {
            call!(
                graph.context().api(),
                cuStreamBeginCaptureToGraph?(stream.raw(), graph.raw(), none, ptr::null(), 0, MODE)
            )
        }?;
        Ok(Self(stream))
    }

    /// Captures `op` at `place`, and returns its last nodes.
    ///
    /// # Safety
    ///
    /// `place` is in the graph that this began with.
    pub(super) unsafe fn add(
        &mut self,
        op: &Native<'_>,
        work: &Work<'_>,
        place: Place<'_>,
    ) -> Result<Vec<CUgraphNode>> {
        let context = self.0.context();
        let stream = self.0.raw();
        let after = place.after();
        let first = after.as_ptr().cast_mut();
        let set = UpdateFlags::CU_STREAM_SET_CAPTURE_DEPENDENCIES.0;
        // SAFETY: the caller's promise. The driver only reads the array.
        unsafe {
            call!(
                context.api(),
                cuStreamUpdateCaptureDependencies?(stream, first, ptr::null(), after.len(), set)
            )
        }?;
        work.counters.count_capture();
        native::enqueue(op, work.table, context, stream)?;
        self.last_nodes()?.ok_or_else(|| cannot_be_captured(op))
    }

    /// `None` if a call has spoilt the capture.
    fn last_nodes(&self) -> Result<Option<Vec<CUgraphNode>>> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut nodes = ptr::null();
        let mut edges = ptr::null();
        let mut count = 0;
        // SAFETY: the pointers are to locals, or null for the capture's id and graph.
        unsafe {
            call!(
                self.0.context().api(),
                cuStreamGetCaptureInfo?(
                    self.0.raw(),
                    &mut status,
                    ptr::null_mut(),
                    ptr::null_mut(),
                    &mut nodes,
                    &mut edges,
                    &mut count
                )
            )
        }?;
        let is_active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok(is_active.then(|| match count {
            0 => Vec::new(),
            // SAFETY: the driver's array holds `count` nodes until the stream is next used.
            _ => unsafe { slice::from_raw_parts(nodes, count) }.to_vec(),
        }))
    }

    pub(super) fn end(self, graph: &mut Owned<CUgraph>) -> Result<()> {
        let context = self.0.context();
        // SAFETY: the stream is ours, and the graph that this returns is `graph`.
        let code =
            unsafe { (context.api().cuStreamEndCapture)(self.0.raw(), &mut ptr::null_mut()) };
        if is_spoilt(code) {
            graph.disown();
        }
        context
            .check("cuStreamEndCapture", code)
            .map_err(|error| error.context("capturing native operations"))
    }
}

/// Whether a capture that ended with `code` went wrong. The driver then discards its graph.
fn is_spoilt(code: CUresult) -> bool {
    matches!(
        code,
        CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
            | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED
    )
}

fn cannot_be_captured(op: &Native<'_>) -> Error {
    error!(FailedPrecondition, "operation {:?} made a call that cannot be captured", op.name)
}
