//! Refusing candle's fast quantized products.
//!
//! They all use one block of scratch memory for each device, which candle frees when a larger
//! product needs more. A graph would go on writing to the old block, and two would share it.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use cuda_hal::Context;
use cuda_hal::sys::{
    Api, CUDA_KERNEL_NODE_PARAMS_v2, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus,
};
use hal_core::{Result, ensure};

/// Parts of the names of the kernels that fill that block.
const SCRATCH_WRITERS: [&str; 2] = ["mmvq_gguf_quantize_q8_1", "quantize_mmq_q8_1"];

/// Looks at what `stream` has captured so far. Drivers before CUDA 12.3 cannot tell.
pub(super) fn refuse_shared_scratch(device: &hal_core::Device, stream: CUstream) -> Result<()> {
    let context = Context::of(device)?;
    let mut names = nodes(context, stream)?.into_iter().filter_map(|it| name(context.api(), it));
    ensure!(
        !names.any(|name| SCRATCH_WRITERS.iter().any(|writer| name.contains(writer))),
        Unsupported,
        "candle's fast quantized products share scratch memory that it may free at any time, so \
         they cannot be replayed: call `candle_core::quantized::cuda::set_force_dmmv(true)` first"
    );
    Ok(())
}

fn nodes(context: &Context, stream: CUstream) -> Result<Vec<CUgraphNode>> {
    let api = context.api();
    let Some(capture_info) = api.cuStreamGetCaptureInfo else { return Ok(Vec::new()) };
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut graph = null_mut();
    let mut count = 0;
    // SAFETY: the pointers are to locals with enough room, or null where the driver allows that.
    unsafe {
        let code = capture_info(
            stream,
            &mut status,
            null_mut(),
            &mut graph,
            null_mut(),
            null_mut(),
            null_mut(),
        );
        context.check("cuStreamGetCaptureInfo", code)?;
        if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            let code = (api.cuGraphGetNodes)(graph, null_mut(), &mut count);
            context.check("cuGraphGetNodes", code)?;
        }
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            let code = (api.cuGraphGetNodes)(graph, nodes.as_mut_ptr(), &mut count);
            context.check("cuGraphGetNodes", code)?;
        }
        Ok(nodes)
    }
}

/// The name of the kernel that `node` launches, if it is such a node.
fn name(api: &Api, node: CUgraphNode) -> Option<String> {
    let succeeded = |code| (code == CUresult::CUDA_SUCCESS).then_some(());
    let mut params = CUDA_KERNEL_NODE_PARAMS_v2::default();
    let mut name = null();
    // SAFETY: the node is live, the driver checks its type, and a name is a C string.
    unsafe {
        succeeded((api.cuGraphKernelNodeGetParams)(node, &mut params))?;
        succeeded(match params.func.is_null() {
            true => api.cuKernelGetName?(&mut name, params.kern),
            false => api.cuFuncGetName?(&mut name, params.func),
        })?;
        Some(CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}
