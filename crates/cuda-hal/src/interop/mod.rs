//! Ordering our queues against other libraries' streams and events, with no wait on the host.
//!
//! For memory see [`Device::import_device`](hal_core::Device::import_device) and
//! [`Buffer::address`](hal_core::Buffer::address); for the context, [`Context`]; for lending one of
//! our streams, [`RecordNative`].
//!
//! A stream that is being captured, and an event last recorded in one, stand for no real work. They
//! are refused as [`FailedPrecondition`](hal_core::ErrorKind::FailedPrecondition), and the capture
//! goes on.
//!
//! ```no_run
//! # let theirs = std::ptr::null_mut();
//! use cuda_hal::interop;
//!
//! let device = cuda_hal::open("cuda")?;
//! let queue = device.queue(0);
//! let buffer = device.allocate(1024)?;
//! // SAFETY: `theirs` is a live stream of the GPU's primary context.
//! let ready = unsafe { interop::import_stream(&queue, theirs) }?;
//! let filled = queue.fill(&buffer, 0u8).after(&ready).send()?;
//! // SAFETY: as above.
//! unsafe { interop::export_to_stream(&queue, &filled, theirs) }?;
//! # Ok::<(), hal_core::Error>(())
//! ```

mod captured;
pub(crate) mod tensor_map;

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::mpsc;

use cuda_driver_sys::{CUevent, CUstream, CUstreamCaptureStatus};
use hal_core::{Queue, Result, Timepoint, ensure};

use crate::driver::{Owned, call};
use crate::{Context, NativeCall, NativeOp, RecordNative};

/// The moment at which the work that `event` last recorded has finished.
///
/// Later work on `queue` follows it anyway; give the timepoint to other queues, or wait for it.
///
/// # Errors
///
/// `InvalidArgument` if the queue is not a CUDA one, and `FailedPrecondition` if the event was last
/// recorded in a capture.
///
/// # Safety
///
/// `event` is valid during the call.
#[doc(alias = "cuStreamWaitEvent")]
pub unsafe fn import_event(queue: &Queue, event: CUevent) -> Result<Timepoint> {
    let context = Context::of(queue.device())?;
    // Asking the event would ruin its capture, but a stream that waits for it only joins that.
    context.with(|| {
        let probe = Owned::stream(context)?;
        // SAFETY: the caller vouches for the event, and the stream is ours.
        unsafe {
            call!(context.api(), cuStreamWaitEvent(probe.raw(), event, 0))?;
            check_not_capturing(context, probe.raw(), "the event's stream")
        }
    })?;
    // SAFETY: the caller's contract is the same.
    unsafe { wait_for_event(queue, event) }
}

/// # Safety
///
/// `event` is valid during the call.
unsafe fn wait_for_event(queue: &Queue, event: CUevent) -> Result<Timepoint> {
    let ready = on_stream(queue, None, event.cast(), |call, event| {
        // SAFETY: `on_stream` runs this before the caller gets its handle back.
        unsafe { call!(call.context().api(), cuStreamWaitEvent(call.stream(), event.cast(), 0)) }
    })?;
    // The stream's wait does not hold what the queue does on the host.
    queue.barrier().after(&ready).send().map(|_| ready)
}

/// The moment at which the work now on `stream` has finished.
///
/// Later work on `queue` follows it anyway; give the timepoint to other queues, or wait for it.
///
/// # Errors
///
/// `InvalidArgument` if the queue is not a CUDA one, and `FailedPrecondition` if the stream is being
/// captured.
///
/// # Safety
///
/// - `stream` is valid during the call.
/// - It belongs to the queue's context.
pub unsafe fn import_stream(queue: &Queue, stream: CUstream) -> Result<Timepoint> {
    let context = Context::of(queue.device())?;
    let event = context.with(|| Owned::event(context))?;
    // SAFETY: the caller vouches for the stream, and the event is ours.
    unsafe {
        context.with(|| {
            check_not_capturing(context, stream, "the stream")?;
            call!(context.api(), cuEventRecord(event.raw(), stream))
        })?;
        wait_for_event(queue, event.raw())
    }
}

/// Records `event` on `queue`, after `point`.
///
/// CUDA cannot wait for work that is not enqueued, so this blocks until the work behind `point` is.
///
/// # Errors
///
/// `InvalidArgument` if the queue is not a CUDA one, and the error of `point` if it has failed by
/// then. A later failure is told by `point` alone.
///
/// # Safety
///
/// - `event` is valid during the call.
/// - It belongs to the queue's context.
#[doc(alias = "cuEventRecord")]
pub unsafe fn export_to_event(queue: &Queue, point: &Timepoint, event: CUevent) -> Result<()> {
    let recorded = on_stream(queue, Some(point), event.cast(), |call, event| {
        // SAFETY: `on_stream` runs this before the caller gets its handle back.
        unsafe { call!(call.context().api(), cuEventRecord(event.cast(), call.stream())) }
    });
    recorded.map(drop)
}

/// Makes later work on `stream` wait for `point`. It blocks as [`export_to_event`] does.
///
/// # Errors
///
/// Those of [`export_to_event`], and `FailedPrecondition` if the stream is being captured.
///
/// # Safety
///
/// `stream` is valid during the call.
pub unsafe fn export_to_stream(queue: &Queue, point: &Timepoint, stream: CUstream) -> Result<()> {
    let context = Context::of(queue.device())?;
    let event = context.with(|| Owned::event(context))?;
    // SAFETY: the caller vouches for the stream, and the event is ours.
    unsafe {
        context.with(|| check_not_capturing(context, stream, "the stream"))?;
        export_to_event(queue, point, event.raw())?;
        context.with(|| call!(context.api(), cuStreamWaitEvent(stream, event.raw(), 0)))
    }
}

/// # Safety
///
/// `stream` is valid during the call, and `context` is current.
unsafe fn check_not_capturing(context: &Context, stream: CUstream, what: &str) -> Result<()> {
    let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    // SAFETY: the caller vouches for the stream, and this only writes its result.
    unsafe { call!(context.api(), cuStreamIsCapturing(stream, &raw mut status)) }?;
    ensure!(
        status == none,
        FailedPrecondition,
        "{what} is being captured: do this before or after that"
    );
    Ok(())
}

/// Calls `enqueue` with `queue`'s stream and `handle`, and returns once it has run or never will.
fn on_stream(
    queue: &Queue,
    after: Option<&Timepoint>,
    handle: *mut c_void,
    enqueue: fn(&NativeCall<'_>, *mut c_void) -> Result<()>,
) -> Result<Timepoint> {
    let handle = AtomicPtr::new(handle);
    let (ran, has_run) = mpsc::channel();
    let op = NativeOp::new(move |call| {
        enqueue(call, handle.load(Ordering::Relaxed)).inspect(|()| _ = ran.send(()))
    });
    let mut rec = queue.device().record();
    // SAFETY: it touches no memory.
    unsafe { rec.native("foreign event", &[], op) }?;
    let submission = queue.submit(&rec.finish()?).unordered();
    let done = after.into_iter().fold(submission, |it, point| it.after(point)).send()?;
    // A submission that fails drops the operation, and with it the sender.
    has_run.recv().or_else(|_| done.wait())?;
    Ok(done)
}
