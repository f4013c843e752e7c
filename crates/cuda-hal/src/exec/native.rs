//! Native operations: other libraries' calls as commands.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use cuda_driver_sys::CUstream;
use hal_core::backend::{self, Extent, Native};
use hal_core::{Pod, Result, Variable, error};

use crate::Context;
use crate::driver::lock;

/// A function that enqueues work on a stream, for [`native`](crate::RecordNative::native). It is also
/// the payload that a [`backend::Channel`] gives this backend.
///
/// ```no_run
/// # fn main() -> hal_core::Result<()> {
/// # let device = cuda_hal::open("cuda")?;
/// use cuda_hal::{NativeOp, RecordNative};
///
/// let mut rec = device.record_reusable();
/// let (bytes, len) = (rec.slot(1024), rec.variable_in(0..=1024));
/// let clear = NativeOp::replayed((), move |(), call| {
///     let (context, target, len) = (call.context(), call.operands()[0], call.get(len)?);
///     let memset = context.api().cuMemsetD8Async;
///     // SAFETY: the operand and the stream are valid for work enqueued here.
///     context.check("memset", unsafe { memset(target.address, 0, len as usize, call.stream()) })
/// });
/// // SAFETY: it writes within its one operand, on the stream it is given.
/// unsafe { rec.native("clear", &[bytes.write(), len.read()], clear)? };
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
    /// An operation that a graph captures and replays (from CUDA 12.3 on). `handle` is the library's
    /// handle, or whatever else `enqueue` needs to be kept alive.
    ///
    /// `enqueue` runs only for operands and [variables](NativeCall::get) that no graph has been built
    /// for, so the work must depend on nothing else. That is why it has to be `Copy`: it can hold
    /// constants and variables, but no `Arc` or channel by which the host could pass a size that a
    /// replay would miss. Keep such things out of `handle` and statics too.
    ///
    /// ```compile_fail,E0277
    /// # use std::sync::{Arc, atomic::{AtomicU32, Ordering}};
    /// let rows = Arc::new(AtomicU32::new(2));
    /// cuda_hal::NativeOp::replayed((), move |(), _| Ok(_ = rows.load(Ordering::Relaxed)));
    /// ```
    ///
    /// For new operands or values it is captured alone, and swapped into the graph if it launches the
    /// same kernels as before and allocates nothing (give cuBLAS a workspace). Otherwise another
    /// graph is built.
    pub fn replayed<Handle: Send + 'static>(
        handle: Handle,
        enqueue: impl Fn(&mut Handle, &NativeCall<'_>) -> Result<()> + Copy + Send + Sync + 'static,
    ) -> Self {
        let handle = Mutex::new(handle);
        Self { captured: true, ..Self::new(move |call| enqueue(&mut lock(&handle), call)) }
    }

    /// An operation that runs for every submission, and so may depend on anything. Its command buffer is
    /// launched on streams, which is slower than a graph with a [`replayed`](Self::replayed) one.
    pub fn new(enqueue: impl Fn(&NativeCall<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { enqueue: Box::new(enqueue), captured: false }
    }

    /// [`new`](Self::new), for an operation that must never be captured, as when it waits for a foreign event.
    pub fn uncaptured(
        enqueue: impl Fn(&NativeCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::new(enqueue)
    }

    pub(crate) fn on_every_submission(self) -> Self {
        Self { captured: false, ..self }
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
    let call = NativeCall { context, stream, operands: &operands, native, table };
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
    native: &'a Native<'a>,
    table: &'a [u64],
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

    /// The value of `variable` in this submission.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless its [`read`](Variable::read) was listed among the operands.
    pub fn get<T: Pod>(&self, variable: Variable<T>) -> Result<T> {
        backend::variable_value(self.native, self.table, variable)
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
