//! The room that kernels have for their stacks and for `malloc`.

use cuda_driver_sys::CUlimit;
use hal_core::Result;
use hal_core::backend::Uri;

use crate::driver::{Context, call, get};

const OPTIONS: [Limit; 2] = [
    Limit {
        key: "stack_size",
        which: CUlimit::CU_LIMIT_STACK_SIZE,
        advice: "a thread has under 512 KiB, and every thread that the GPU can hold gets that much",
    },
    Limit {
        key: "heap_size",
        which: CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
        advice: "it must fit on the GPU, and is fixed once this process has used `malloc` there",
    },
];

struct Limit {
    key: &'static str,
    which: CUlimit,
    /// Why the driver may refuse it.
    advice: &'static str,
}

/// Raises the limits that `uri` gives. They belong to the primary context, where others may rely on
/// them, so none is lowered.
pub(crate) fn raise(context: &Context, uri: &Uri<'_>) -> Result<()> {
    for Limit { key, which, advice } in OPTIONS {
        let Some(bytes) = uri.option::<usize>(key)? else { continue };
        // SAFETY: the driver checks the value.
        let raised = context.with(|| unsafe {
            let present: usize = get!(context.api(), cuCtxGetLimit(which))?;
            if present < bytes { call!(context.api(), cuCtxSetLimit(which, bytes)) } else { Ok(()) }
        });
        raised
            .map_err(|error| error.context(format_args!("cannot set {key}={bytes} ({advice})")))?;
    }
    Ok(())
}
