//! Native operations: other libraries' calls as commands.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_driver_sys::CUstream;
use hal_core::backend::{self, Extent, Native};
use hal_core::{Result, error};

use crate::Context;

/// A function that enqueues work on a stream, for [`native`](crate::RecordNative::native). It is also
/// the payload that a [`backend::Channel`] gives this backend.
///
/// ```no_run
/// # fn main() -> hal_core::Result<()> {
/// # let device = cuda_hal::open("cuda")?;
/// use cuda_hal::{NativeOp, RecordNative};
///
/// let mut rec = device.record_reusable();
/// let bytes = rec.slot(1024);
/// let clear = NativeOp::new(|call| {
///     let (context, target) = (call.context(), call.operands()[0]);
///     let memset = context.api().cuMemsetD8Async;
///     // SAFETY: the operand and the stream are valid for work enqueued here.
///     context.check("memset", unsafe { memset(target.address, 0, target.len, call.stream()) })
/// });
/// // SAFETY: it writes its one operand, on the stream it is given.
/// unsafe { rec.native("clear", &[bytes.overwrite()], clear)? };
/// # Ok(()) }
/// ```
///
/// The function runs with the device's context current, while its queue is locked: it must not
/// submit work or wait for any. An error or a panic fails the submission. It may run on any thread.
pub struct NativeOp {
    enqueue: Box<Enqueue>,
    captured: bool,
}

type Enqueue = dyn Fn(&NativeCall<'_>) -> Result<()> + Send + Sync;

impl backend::NativeOperation for NativeOp {}

impl NativeOp {
    /// An operation that a graph may capture (from CUDA 12.3 on).
    ///
    /// In a graph, `enqueue` runs only when its operands have addresses that are not among the last
    /// eight sets, and what it enqueued is replayed. One over slots is captured alone, and swapped
    /// into the graph. That needs it to enqueue the same kinds of work each time, and to allocate
    /// nothing (give cuBLAS a workspace); otherwise the graph is built again. Finding that out may
    /// discard one capture.
    pub fn new(enqueue: impl Fn(&NativeCall<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { enqueue: Box::new(enqueue), captured: true }
    }

    /// An operation that runs on every submission, so that its command buffer is never a graph.
    pub fn uncaptured(
        enqueue: impl Fn(&NativeCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { captured: false, ..Self::new(enqueue) }
    }

    pub(crate) fn of<'a>(native: &Native<'a>) -> Result<&'a Self> {
        let foreign = || error!(InvalidArgument, "operation {:?} is not for CUDA", native.name);
        native.payload.downcast_ref().ok_or_else(foreign)
    }

    pub(crate) fn is_captured(&self) -> bool {
        self.captured
    }
}

/// Runs `native` against `stream`.
pub(crate) fn enqueue(
    native: &Native<'_>,
    table: &[u64],
    context: &Context,
    stream: CUstream,
) -> Result<()> {
    let op = NativeOp::of(native)?;
    let operands: Vec<_> = native.operands.iter().map(|region| region.resolve(table)).collect();
    let call = NativeCall { context, stream, operands: &operands };
    catch_unwind(AssertUnwindSafe(|| (op.enqueue)(&call)))
        .unwrap_or_else(|_| Err(error!(Aborted, "it panicked")))
        .map_err(|error| error.context(format_args!("operation {:?}", native.name)))
}

/// What a [`NativeOp`] is given.
#[derive(Debug)]
pub struct NativeCall<'a> {
    context: &'a Context,
    stream: CUstream,
    operands: &'a [Extent],
}

impl NativeCall<'_> {
    /// The stream to enqueue on. It may be capturing.
    pub fn stream(&self) -> CUstream {
        self.stream
    }

    /// Where the operands are in this submission, in the order they were declared.
    pub fn operands(&self) -> &[Extent] {
        self.operands
    }

    /// The device's context, which is current.
    pub fn context(&self) -> &Context {
        self.context
    }
}

impl fmt::Debug for NativeOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NativeOp").field("captured", &self.captured).finish_non_exhaustive()
    }
}
