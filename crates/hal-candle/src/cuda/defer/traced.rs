//! Launching a segment through a queue of hal-core, so that a trace has its kernels by name.

use std::sync::Arc;

use cuda_hal::sys::CUstream;
use cuda_hal::{Context, NativeOp, RecordNative, interop};
use hal_core::trace::{self, Level};
use hal_core::{Device, Result};

use super::driver;
use crate::plan::Kernels;

/// Whether a trace wants to know what the GPU runs.
pub(super) fn is_wanted() -> bool {
    trace::level().is_some_and(|level| level != Level::Host)
}

/// Runs `kernels` one after another, in the order of `stream`.
///
/// # Safety
///
/// This is their place in the order of the stream.
pub(super) unsafe fn launch(device: &Device, kernels: Kernels, stream: CUstream) -> Result<()> {
    let (context, queue) = (Context::of(device)?, device.queue(0));
    let kernels = Arc::new(kernels);
    let mut rec = device.record_reusable();
    // SAFETY: whoever launched the kernels vouched for them, and the stream waits until they end.
    unsafe {
        for (index, kernel) in kernels.iter().enumerate() {
            let name = driver::name(context, kernel.code.function as _).unwrap_or_default();
            let kernels = kernels.clone();
            let op = NativeOp::new(move |call| {
                driver::launch(call.context(), kernels.get(index), call.stream())
            });
            rec.native(&name, &[], op)?;
            rec.barrier();
        }
        let commands = rec.finish()?;
        let ready = interop::import_stream(&queue, stream)?;
        let done = queue.submit(&commands).after(&ready).send()?;
        interop::export_to_stream(&queue, &done, stream)
    }
}
