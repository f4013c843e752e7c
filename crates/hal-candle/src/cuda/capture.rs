//! Warming a closure up and capturing it, with candle set so that the graph can be replayed.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::sys as cublas;
use candle_core::{CudaDevice, DType, Device, Error, Result, Tensor, bail};
use cuda_hal::NativeOp;
use hal_core::{Queue, error};

use super::keeper::{Keeper, check_not_recording};
use super::{
    Replay, check_same_gpu, forget_failed_frees, hal_device, memory, quantized, raw_stream,
};
use crate::Options;
use crate::forward::Forward;
use crate::tensors::{copies, overwrite};

/// The settings that a capture changes belong to a device, not to a thread.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Captures the shapes of one recording. They take turns on its queue, so they share a workspace.
#[derive(Clone)]
pub(crate) struct Capturer {
    pub(super) name: String,
    pub(super) device: Device,
    pub(super) queue: Queue,
    /// For cuBLAS.
    workspace: Tensor,
}

/// A closure as a graph.
pub(super) struct Captured {
    pub(super) graph: NativeOp,
    /// Where the graph leaves its results. At first they hold those of the eager run.
    pub(super) outputs: Vec<Tensor>,
}

impl Capturer {
    pub(crate) fn new(device: &Device, options: &Options) -> Result<Self> {
        static NEXT_QUEUE: AtomicUsize = AtomicUsize::new(0);

        check_not_recording()?;
        let cuda = device.as_cuda_device()?;
        let stream = cuda.cuda_stream();
        let is_per_thread = stream.cu_stream() == stream.context().per_thread_stream().cu_stream();
        if !is_per_thread && !options.has_stream_alone {
            bail!(
                "all threads share this device's stream, so their work could be recorded too: \
                 open it with `Device::new_cuda`, or see `Options::with_stream_alone`"
            );
        }
        let queue = match &options.queue {
            Some(queue) => queue.clone(),
            None => hal_device(device)?.queue(NEXT_QUEUE.fetch_add(1, Ordering::Relaxed)),
        };
        check_same_gpu(&queue, cuda)?;

        // As large as cuBLAS's own, so that it picks the same algorithms and gives the same bits.
        let generation = queue.device().info().properties["compute_capability_major"];
        let mebibytes = if generation >= 9 { 32 } else { 4 };
        // SAFETY: cuBLAS writes it before reading it.
        let workspace = unsafe { Tensor::empty(mebibytes << 20, DType::U8, device) }?;
        Ok(Self { name: options.name.clone(), device: device.clone(), queue, workspace })
    }

    /// Runs `forward` once on copies of `inputs`, and captures it. `self` and `forward` must outlive
    /// the replay, which uses their tensors.
    pub(crate) fn record(&self, forward: &Forward, inputs: &[&Tensor]) -> Result<Replay> {
        check_not_recording()?;
        let inputs = copies(inputs.iter().copied())?;
        self.device.synchronize()?;
        let (keeper, captured) = Keeper::run({
            let capturer = self.clone();
            let forward = forward.clone();
            let inputs = inputs.clone();
            // SAFETY: the stream is the new thread's own, or the user has it alone.
            move || unsafe { capturer.capture(&forward, &inputs) }
        })?;
        let captured =
            captured.map_err(|error| error.context(format!("cannot record {:?}", self.name)))?;
        Replay::new(self, inputs, captured, keeper)
    }

    /// The graph uses `inputs`, and the upload cache of this thread.
    ///
    /// # Safety
    ///
    /// - No other thread uses the stream meanwhile.
    unsafe fn capture(&self, forward: &Forward, inputs: &[Tensor]) -> Result<Captured> {
        let cuda = self.device.as_cuda_device()?;
        let stream = cuda.cuda_stream();
        let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let _upload_cache = cuda.enable_cuda_graph_htod_cache();
        stream.context().bind_to_thread().w()?;
        // This loads the kernels and fills the cache, with the layouts of the copies too.
        let outputs = forward.run(inputs).and_then(|results| copies(&results));
        self.device.synchronize()?;
        let outputs = outputs?;

        let unaudited = Unaudited { forward, device: &self.device };
        let settings = Settings::apply(cuda, &self.workspace)?;
        let enqueue = |(): &mut ()| {
            let ran = forward.run(inputs).and_then(|results| store(&outputs, &results));
            // cudarc reports a failed free at its next call, if there is one.
            ran.and(stream.context().check_err().w()).map_err(explain)?;
            quantized::refuse_shared_scratch(self.queue.device(), raw_stream(cuda))
        };
        // SAFETY: the stream is ours alone, and a `Recording` keeps what the graph uses until its
        // last run has ended. That is no owner here, since the thread that drops a tensor matters.
        let graph =
            unsafe { NativeOp::capture(self.queue.device(), raw_stream(cuda), (), enqueue) };
        drop(settings);
        // Another thread's product may have been given the workspace. The legacy stream waits for it.
        let drained = stream.context().default_stream().synchronize().w();
        let graph = graph.map_err(|error| {
            let has_kept = error.to_string().contains("outlives the capture");
            Error::wrap(if has_kept { error.context(KEPT_OR_DROPPED) } else { error })
        })?;
        std::mem::forget(unaudited);
        drained.map(|()| Captured { graph, outputs })
    }
}

/// A capture that ends in an error or a panic may leave the closure a tensor that has no memory.
struct Unaudited<'a> {
    forward: &'a Forward,
    device: &'a Device,
}

impl Drop for Unaudited<'_> {
    fn drop(&mut self) {
        self.forward.forbid();
        forget_failed_frees(self.device);
    }
}

/// Copies `results`, whose memory ends with the graph, into `outputs`.
fn store(outputs: &[Tensor], results: &[Tensor]) -> Result<()> {
    let kinds = |tensors: &[Tensor]| -> Vec<_> {
        tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape().clone())).collect()
    };
    let [first, second] = [outputs, results].map(kinds);
    if first != second {
        bail!("the closure returned {first:?} and then {second:?}: its shapes must be fixed");
    }
    overwrite(outputs, results)
}

const KEPT_OR_DROPPED: &str = "the closure must not keep a tensor that it makes, or drop an older \
    one: update a cache in place, with `slice_set` or `scatter_set`";

/// Says what to change, for the errors that candle and the driver give only in a capture.
fn explain(error: Error) -> hal_core::Error {
    let text = error.to_string();
    let advice = [
        ("copies are not permitted", "the closure must not read a tensor back: return it instead"),
        ("uncached host data", "the closure must not upload over 4 KiB: make that tensor before"),
        ("missing cached host data", "the closure must upload the same data on every run"),
        ("param cache miss", "the closure must use the same shapes on every run"),
        ("CUDA_ERROR_INVALID_VALUE", KEPT_OR_DROPPED),
    ];
    let error = error!(InvalidArgument, "{text}");
    match advice.iter().find(|(symptom, _)| text.contains(symptom)) {
        Some((_, advice)) => error.context(advice),
        None => error,
    }
}

/// What a capture needs of the device. Dropping this puts it back.
struct Settings<'a> {
    device: &'a CudaDevice,
    was_tracking: bool,
}

impl<'a> Settings<'a> {
    fn apply(device: &'a CudaDevice, workspace: &Tensor) -> Result<Self> {
        let extent = memory::extent(workspace)?;
        let was_tracking = device.cuda_stream().context().is_managing_stream_synchronization();
        let settings = Self { device, was_tracking };
        // SAFETY: the warm-up has waited for the events of all that the closure uses, which a
        // capture could not. The workspace outlives `settings`.
        unsafe {
            if was_tracking {
                device.disable_event_tracking();
            }
            let handle = *device.cublas_handle().handle();
            cublas::cublasSetWorkspace_v2(handle, extent.address as _, extent.len).result().w()?;
        }
        Ok(settings)
    }
}

impl Drop for Settings<'_> {
    fn drop(&mut self) {
        let stream = self.device.cuda_stream();
        // SAFETY: the handle keeps its stream. Setting that is how it returns to its own workspace.
        unsafe {
            let handle = *self.device.cublas_handle().handle();
            cublas::cublasSetStream_v2(handle, stream.cu_stream().cast());
            if self.was_tracking {
                stream.context().enable_event_tracking();
            }
        }
    }
}
