//! Captured work: what another library enqueued on its own stream, once, as a native operation.

mod audit;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use cuda_driver_sys::{
    CUgraph, CUgraphExec, CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUstreamUpdateCaptureDependencies_flags as UpdateFlags,
};
use hal_core::trace::{self, Activity};
use hal_core::{Device, Error, ErrorKind, Result, ensure};

use self::audit::Reuse;
use crate::driver::{Owned, call, get};
use crate::{Context, NativeCall, NativeOp};

impl NativeOp {
    /// An operation that replays what `enqueue` puts on `stream`, which is another library's.
    ///
    /// `enqueue` is called once, now, on this thread and with the device's context current. What it
    /// enqueues is captured and does not run. The operation keeps `owner`, which `enqueue` borrows.
    ///
    /// ```no_run
    /// # fn main() -> hal_core::Result<()> {
    /// # let (device, stream) = (cuda_hal::open("cuda")?, std::ptr::null_mut());
    /// # struct Model;
    /// # impl Model { fn forward(&mut self, _: u64, _: u64) -> hal_core::Result<()> { Ok(()) } }
    /// # let model = Model;
    /// use cuda_hal::{NativeOp, RecordNative};
    ///
    /// let (x, y) = (device.allocate(1024)?, device.allocate(1024)?);
    /// let mut rec = device.record_reusable();
    /// // SAFETY: the model works on `stream`. Besides its own memory, it reads `x` and writes `y`.
    /// unsafe {
    ///     let forward = NativeOp::capture(&device, stream, model, |model| {
    ///         model.forward(x.address()?, y.address()?)
    ///     })?;
    ///     rec.native("forward", &[x.read(), y.write()], forward)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// The addresses in the work are fixed, so its operands are buffers and not slots. Its kernels
    /// belong to the whole GPU, even on a queue that has a partition.
    ///
    /// The work may allocate with `cuMemAllocAsync`, if it frees that memory too. It then has one
    /// instance: its submissions take turns, on any queue, and its command buffer is not a graph.
    /// [`Device::trim`] gives that memory back.
    ///
    /// # Errors
    ///
    /// After an error, or a panic in `enqueue`, the stream and the device are still usable. Memory
    /// that `enqueue` allocated on the stream does not exist.
    ///
    /// - Whatever `enqueue` returns.
    /// - `FailedPrecondition`, if the stream cannot be captured, or a call invalidated the capture.
    /// - `InvalidArgument`, if an allocation outlives the capture, or a copy is from or to pageable
    ///   host memory.
    ///
    /// # Safety
    ///
    /// - `stream` is valid during the call, and belongs to the device's context.
    /// - No other thread enqueues on it meanwhile, for that work would be captured too.
    /// - Each buffer that the work touches is itself an operand when the operation is recorded.
    /// - Other memory that it touches, and its kernels, live as long as `owner`.
    #[doc(alias = "cuStreamBeginCapture")]
    pub unsafe fn capture<Owner: Send + 'static>(
        device: &Device,
        stream: CUstream,
        mut owner: Owner,
        enqueue: impl FnOnce(&mut Owner) -> Result<()>,
    ) -> Result<Self> {
        let context = Context::of(device)?;
        // SAFETY: the caller vouches for the stream.
        let graph = unsafe { capture(context, stream, || enqueue(&mut owner)) }?;
        let reuse = context.with(|| audit::audit(&graph))?;
        let exec = context.with(|| instantiate(&graph))?;
        let work = Captured { exec, graph, addresses: None, _owner: owner };
        let replay = Self::replayed(work, Captured::replay);
        Ok(match reuse {
            Reuse::AsChild => replay,
            Reuse::OneInstance => replay.on_every_submission(),
        })
    }
}

/// The graphs are declared first, so that they are destroyed before the memory that they name.
struct Captured<Owner> {
    /// The driver runs its launches one after another, whatever their streams.
    exec: Owned<CUgraphExec>,
    graph: Owned<CUgraph>,
    /// Where the operands were when it first ran.
    addresses: Option<Vec<u64>>,
    _owner: Owner,
}

impl<Owner> Captured<Owner> {
    /// Launches the graph, or adds it as a child node if the stream is building one of ours.
    fn replay(&mut self, call: &NativeCall<'_>) -> Result<()> {
        let addresses = || call.operands().iter().map(|operand| operand.address);
        let first = self.addresses.get_or_insert_with(|| addresses().collect());
        ensure!(
            addresses().eq(first.iter().copied()),
            InvalidArgument,
            "an operand has moved, but captured work keeps its addresses: declare the buffers that \
             it was captured with, and copy slots to and from those"
        );

        let api = call.context().api();
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the handles are live, and the caller of `capture` vouches for the work.
        unsafe {
            call!(api, cuStreamIsCapturing(call.stream(), &mut status))?;
            if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                call!(api, cuGraphLaunch(self.exec.raw(), call.stream()))
            } else {
                append_child(&self.graph, call.stream())
            }
        }
    }
}

/// Adds a clone of `graph` to what `stream` has captured so far.
///
/// # Safety
///
/// `stream` is live and capturing.
unsafe fn append_child(graph: &Owned<CUgraph>, stream: CUstream) -> Result<()> {
    let api = graph.context().api();
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut parent = ptr::null_mut();
    let mut last = ptr::null();
    let mut edges = ptr::null();
    let mut count = 0;
    let set = UpdateFlags::CU_STREAM_SET_CAPTURE_DEPENDENCIES.0;
    // SAFETY: the driver's array of the capture's last nodes is valid until they are replaced.
    unsafe {
        call!(
            api,
            cuStreamGetCaptureInfo?(
                stream,
                &mut status,
                ptr::null_mut(),
                &mut parent,
                &mut last,
                &mut edges,
                &mut count
            )
        )?;
        let mut child = get!(api, cuGraphAddChildGraphNode(parent, last, count, graph.raw()))?;
        call!(api, cuStreamUpdateCaptureDependencies?(stream, &mut child, ptr::null(), 1, set))
    }
}

/// The graph of what `enqueue` puts on `stream`. The capture is ended whatever happens.
///
/// # Safety
///
/// `stream` is valid during the call.
unsafe fn capture(
    context: &Context,
    stream: CUstream,
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<Owned<CUgraph>> {
    // Not `Context::with`, which would exempt this thread from the mode. The mode refuses its calls
    // that would take effect now and be missing from the graph, and leaves other threads alone.
    let _current = context.enter()?;
    let api = context.api();
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the caller vouches for the stream.
    unsafe { call!(api, cuStreamBeginCapture(stream, mode)) }.map_err(|error| {
        let advice = "use a stream that is neither the legacy default one nor already capturing";
        advise(error, advice)
    })?;

    let enqueued = catch_unwind(AssertUnwindSafe(enqueue));

    let mut graph = ptr::null_mut();
    // SAFETY: this thread began the capture.
    let code = unsafe { (api.cuStreamEndCapture)(stream, &mut graph) };
    let ended = context.check("cuStreamEndCapture", code);
    // SAFETY: the graph is new.
    let graph = ended.map(|()| unsafe { Owned::new(context, graph, api.cuGraphDestroy) });
    let enqueued = enqueued.unwrap_or_else(|panic| resume_unwind(panic));
    let advice = match code {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED => {
            "the captured work went on to another stream: make its own stream wait for that one"
        }
        _ => {
            "a call invalidated the capture: do not synchronize, read results back, or allocate or \
             free other than on the stream, and let no other thread synchronize the device"
        }
    };
    match (enqueued, graph) {
        (enqueued, Ok(graph)) => enqueued.map(|()| graph),
        // The closure's own error tells which call it was.
        (Err(error), Err(_)) | (Ok(()), Err(error)) => Err(advise(error, advice)),
    }
}

fn advise(error: Error, advice: &str) -> Error {
    match error.kind() {
        ErrorKind::DeviceLost => error,
        _ => error.with_kind(ErrorKind::FailedPrecondition).context(advice),
    }
}

/// The context must be current.
fn instantiate(graph: &Owned<CUgraph>) -> Result<Owned<CUgraphExec>> {
    let _span = trace::span(Activity::Instantiate);
    let context = graph.context();
    let api = context.api();
    // SAFETY: the graph is complete, and the handle is new.
    unsafe {
        let exec = get!(api, cuGraphInstantiateWithFlags(graph.raw(), 0))?;
        Ok(Owned::new(context, exec, api.cuGraphExecDestroy))
    }
}
