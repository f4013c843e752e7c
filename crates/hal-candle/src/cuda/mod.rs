//! All that needs candle's CUDA backend.
//!
//! candle's usual device puts each thread's work on a stream of that thread's own. So here "the
//! stream" is that of whichever thread is asking.

mod defer;
mod memory;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, PoisonError};

use candle_core::{CudaDevice, Device, Error, Result, Tensor, bail};
use cuda_hal::interop;
use cuda_hal::sys::CUstream;
use hal_core::{Queue, Timepoint};
use hal_weights::Load;

pub(crate) use self::defer::{Deferral, eagerly};
pub use self::memory::{BorrowedTensor, to_buffer};
use crate::weights::Stored;

/// The device that this crate uses on `device`'s GPU. It stays open for the life of the process.
///
/// # Errors
///
/// `device` is not a CUDA device.
pub fn hal_device(device: &Device) -> Result<hal_core::Device> {
    static OPEN: Mutex<BTreeMap<usize, hal_core::Device>> = Mutex::new(BTreeMap::new());
    let ordinal = ordinal(device.as_cuda_device()?);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match open.entry(ordinal) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => {
            let open = || defer::without_captures(|| cuda_hal::open(&format!("cuda://{ordinal}")));
            entry.insert(eagerly(open).map_err(Error::wrap)?).clone()
        }
    })
}

/// New tensors with the contents of `stored`, ready for any thread.
pub(crate) fn load(stored: &[Stored<'_>], device: &Device) -> Result<Vec<Tensor>> {
    // SAFETY: they are returned only when the load has written all of them.
    let empty = |it: &Stored<'_>| unsafe { Tensor::empty(it.shape, it.dtype, device) };
    let tensors = stored.iter().map(empty).collect::<Result<Vec<_>>>()?;
    device.synchronize()?;

    let queue = hal_device(device)?.queue(0);
    let mut load = Load::new(&queue);
    for (stored, tensor) in stored.iter().zip(&tensors) {
        // SAFETY: the tensor outlives the load, and nothing else knows of it.
        let target = unsafe { memory::import(&queue, tensor, ()) }?;
        load.add_into(stored.source, &target).map_err(Error::wrap)?;
    }
    // Unordered, so that other work on that queue goes on meanwhile.
    load.submit().unordered().send().and_then(|end| end.wait()).map_err(Error::wrap)?;
    Ok(tensors)
}

/// The moment at which this thread's work so far has ended, if `device` is a CUDA device.
pub(crate) fn end_of_stream(device: &Device) -> Result<Option<Timepoint>> {
    let Device::Cuda(cuda) = device else { return Ok(None) };
    let queue = hal_device(device)?.queue(0);
    // SAFETY: we hold the stream, which is of the queue's GPU.
    let end = eagerly(|| unsafe { interop::import_stream(&queue, raw_stream(cuda)) });
    end.map(Some).map_err(Error::wrap)
}

/// Makes this thread's later work wait for `point`.
pub(crate) fn follow(device: &Device, point: &Timepoint) -> Result<()> {
    let (queue, stream) = (hal_device(device)?.queue(0), raw_stream(device.as_cuda_device()?));
    // SAFETY: we hold the stream.
    eagerly(|| unsafe { interop::export_to_stream(&queue, point, stream) }).map_err(Error::wrap)
}

fn ordinal(device: &CudaDevice) -> usize {
    device.cuda_stream().context().ordinal()
}

fn raw_stream(device: &CudaDevice) -> CUstream {
    device.cuda_stream().cu_stream().cast()
}

fn check_same_gpu(queue: &Queue, device: &CudaDevice) -> Result<()> {
    cuda_hal::Context::of(queue.device()).map_err(Error::wrap)?;
    let ordinal = ordinal(device);
    if queue.device().info().ordinal != ordinal {
        bail!("{queue:?} is not on GPU {ordinal}, where the tensors are");
    }
    Ok(())
}
