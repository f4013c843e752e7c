//! One captured shape, and a call's way from candle's stream to a queue and back.
//!
//! The graph has fixed tensors at both ends. A call copies its inputs into them on the caller's
//! stream, the queue waits for that and runs the graph, and the stream waits for the queue and
//! copies the outputs out.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{Error, Result, Tensor};
use cuda_hal::{NativeOp, RecordNative, interop};
use hal_core::{CommandBuffer, Queue, Timepoint};

use super::capture::{Captured, Capturer};
use super::keeper::{Keeper, check_not_recording};
use crate::tensors::{copies, overwrite};

pub(crate) struct Replay {
    commands: CommandBuffer,
    queue: Queue,
    stream: Arc<CudaStream>,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// Follows the latest use of the fixed tensors on a stream, which may be another thread's.
    last_use: CudaEvent,
    /// The end of a submission that no stream waits for yet.
    running: Option<Timepoint>,
    _upload_cache: Keeper,
}

impl Replay {
    pub(super) fn new(
        capturer: &Capturer,
        inputs: Vec<Tensor>,
        captured: Captured,
        upload_cache: Keeper,
    ) -> Result<Self> {
        let stream = capturer.device.as_cuda_device()?.cuda_stream();
        let last_use = stream.record_event(None).w()?;
        let commands = commands(&capturer.queue, &last_use, &capturer.name, captured.graph);
        Ok(Self {
            commands: commands.map_err(Error::wrap)?,
            queue: capturer.queue.clone(),
            stream,
            inputs,
            outputs: captured.outputs,
            last_use,
            running: None,
            _upload_cache: upload_cache,
        })
    }

    /// Copies of the outputs of the latest run, which at first is the eager one.
    pub(crate) fn outputs(&mut self) -> Result<Vec<Tensor>> {
        self.join()?;
        let outputs = copies(&self.outputs);
        self.last_use.record(&self.stream).w().and(outputs)
    }

    pub(crate) fn send(&mut self, inputs: &[&Tensor]) -> Result<Sent<'_>> {
        check_not_recording()?;
        self.follow()?;
        let copied = overwrite(&self.inputs, inputs.iter().copied());
        self.last_use.record(&self.stream).w().and(copied)?;
        let end = self.queue.submit(&self.commands).send().map_err(Error::wrap)?;
        self.running = Some(end.clone());
        Ok(Sent { replay: self, end })
    }

    /// Makes the stream wait for the last call, even if that was leaked or another thread's.
    pub(crate) fn follow(&mut self) -> Result<()> {
        self.join()?;
        self.stream.wait(&self.last_use).w()
    }

    /// Makes the stream wait for the submission that is running, if there is one.
    fn join(&mut self) -> Result<()> {
        let Some(end) = self.running.take() else { return Ok(()) };
        // SAFETY: we hold the stream.
        unsafe { interop::export_to_stream(&self.queue, &end, self.stream.cu_stream().cast()) }
            .map_err(Error::wrap)?;
        self.last_use.record(&self.stream).w()
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        _ = self.running.take().map(|end| end.wait());
        _ = self.last_use.synchronize();
    }
}

/// A call that was sent. The stream follows it from when this is dropped.
pub(crate) struct Sent<'a> {
    replay: &'a mut Replay,
    end: Timepoint,
}

impl Sent<'_> {
    pub(crate) fn outputs(self) -> Result<Vec<Tensor>> {
        self.replay.outputs()
    }

    /// Outputs that are written, since a task may read them on another thread's stream.
    pub(crate) async fn written_outputs(self) -> Result<Vec<Tensor>> {
        self.end.clone().await.map_err(Error::wrap)?;
        let outputs = self.replay.outputs()?;
        let Replay { queue, stream, .. } = &*self.replay;
        // SAFETY: we hold the stream, which is of the queue's GPU.
        let copied = unsafe { interop::import_stream(queue, stream.cu_stream().cast()) };
        copied.map_err(Error::wrap)?.await.map_err(Error::wrap)?;
        Ok(outputs)
    }
}

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        _ = self.replay.join();
    }
}

/// Commands that wait for `inputs_copied`, as last recorded, and then run `graph`.
fn commands(
    queue: &Queue,
    inputs_copied: &CudaEvent,
    name: &str,
    graph: NativeOp,
) -> hal_core::Result<CommandBuffer> {
    let event = inputs_copied.cu_event() as usize;
    let wait = NativeOp::uncaptured(move |call| {
        let context = call.context();
        // SAFETY: the event is neither recorded again nor dropped until `join` has seen this run.
        let code = unsafe { (context.api().cuStreamWaitEvent)(call.stream(), event as _, 0) };
        context.check("cuStreamWaitEvent", code)
    });
    let mut rec = queue.device().record_reusable();
    // SAFETY: they touch none of our buffers, and only what `Replay` keeps alive.
    unsafe {
        rec.native("wait for candle", &[], wait)?;
        rec.barrier();
        rec.native(name, &[], graph)?;
    }
    rec.finish()
}
