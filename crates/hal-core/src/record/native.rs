//! Recording operations that only one backend understands.

use std::any::Any;
use std::sync::Arc;

use super::Recorder;
use crate::memory::{Allocation, Target};
use crate::{Operand, Result};

/// A backend's own kind of operation, such as `cuda_hal::NativeOp`. The backend gets it back as
/// [`Native::payload`](crate::backend::Native::payload).
pub trait NativeOperation: Any + Send + Sync {}

/// Adds native operations to [`Recorder`]. Each backend re-exports it beside its `NativeOp`.
pub trait RecordNative: private::Sealed {
    /// Records a command that does its work by its own means, such as a call to cuBLAS.
    ///
    /// It is ordered by its `operands`, like a dispatch. Since it may own memory, such as a
    /// workspace, it never runs twice at once, even if its command buffer is sent to two queues.
    ///
    /// To read a [`Variable`](crate::Variable), list its [`read`](crate::Variable::read) too. It takes no
    /// place in the numbering of the other operands.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// use cpu_hal::{NativeOp, RecordNative};
    ///
    /// let device = cpu_hal::open("cpu")?;
    /// let words = device.upload(&[1u32, 2])?;
    /// let swap = NativeOp::new(|call| {
    ///     let words = call.buffer::<u32>(0)?;
    ///     Ok(words[0].swap(&words[1]))
    /// });
    /// let mut rec = device.record();
    /// // SAFETY: it touches only its operand.
    /// unsafe { rec.native("swap", &[words.write()], swap)? };
    /// device.queue(0).submit(&rec.finish()?).send()?;
    /// assert_eq!(words.download::<u32>()?, [2, 1]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if an operand is another device's or another recorder's.
    ///
    /// # Safety
    ///
    /// - The work touches only its operands, and memory that this operation alone owns.
    /// - It writes no operand that is declared [`read`](crate::Buffer::read).
    /// - On CUDA it is all on the stream that it is given, or joined back into that.
    unsafe fn native(
        &mut self,
        name: &str,
        operands: &[Operand<'_>],
        op: impl NativeOperation,
    ) -> Result<()>;
}

impl RecordNative for Recorder {
    unsafe fn native(
        &mut self,
        name: &str,
        operands: &[Operand<'_>],
        op: impl NativeOperation,
    ) -> Result<()> {
        self.record("native", |rec| {
            let variable = |operand: &Operand<'_>| match operand.target {
                Target::Variable(variable) => Some(variable),
                _ => None,
            };
            let check = |operand| match variable(operand) {
                Some(variable) => rec.table.check_variable(variable),
                None => rec.table.check(&rec.device, operand, 1),
            };
            operands
                .iter()
                .try_for_each(check)
                .map_err(|error| error.context(format_args!("{name:?}")))?;
            let (memory, variables): (Vec<Operand<'_>>, Vec<_>) =
                operands.iter().partition(|it| variable(it).is_none());
            for operand in memory.iter().chain(&variables) {
                rec.list.operand(rec.table.region(operand, 1));
            }
            rec.table.name_token(&Allocation::token(&rec.device));
            rec.list.native(name, Arc::new(op), variables.iter().filter_map(variable).collect());
            Ok(())
        })
    }
}

mod private {
    pub trait Sealed {}
    impl Sealed for super::Recorder {}
}
