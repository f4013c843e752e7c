//! The limit: one step's kernels, replayed as a single raw graph.

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};

/// A graph captured by hand on candle's own stream, with no upload in it.
pub(crate) struct RawGraph<'a> {
    graph: CudaGraph,
    output: Tensor,
    /// It has the tensors that the graph reads.
    _step: Box<dyn FnMut() -> candle_core::Result<Tensor> + 'a>,
}

impl<'a> RawGraph<'a> {
    /// `step` must do the same each time, and keep no tensor.
    pub(crate) fn capture(
        mut step: impl FnMut() -> candle_core::Result<Tensor> + 'a,
    ) -> Result<Self> {
        let expected = step()?;
        let output = expected.zeros_like()?;
        let device = output.device().as_cuda_device()?;
        let stream = device.cuda_stream();
        let upload_cache = device.enable_cuda_graph_htod_cache();
        let mut store = || output.slice_set(&step()?, 0, 0);
        store()?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let stored = store();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        drop(upload_cache);
        stored?;

        let raw =
            Self { graph: graph?.context("nothing was captured")?, output, _step: Box::new(step) };
        raw.output.zero_set()?;
        crate::ensure_same_bits(raw.launch()?, &expected).context("the raw graph")?;
        Ok(raw)
    }

    /// Its result stays in place, until the next launch.
    pub(crate) fn launch(&self) -> Result<&Tensor> {
        self.graph.launch()?;
        Ok(&self.output)
    }
}
