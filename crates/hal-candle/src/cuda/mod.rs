//! All that needs candle's CUDA backend.
//!
//! candle's usual device puts each thread's work on a stream of that thread's own. So here "the
//! stream" is that of whichever thread is asking.

mod capture;
mod keeper;
mod memory;
mod quantized;
mod replay;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Mutex, PoisonError};

use candle_core::{CudaDevice, Device, Error, Result, Tensor, bail};
use cuda_hal::sys::CUstream;
use hal_core::Queue;
use hal_weights::Load;

pub(crate) use self::capture::Capturer;
pub(crate) use self::memory::copy_bytes;
pub use self::memory::{BorrowedTensor, to_buffer};
pub(crate) use self::replay::{Replay, Sent};
use crate::weights::Stored;

/// The device that this crate uses on `device`'s GPU, unless it is [given a
/// queue](crate::Options::queue). It stays open for the life of the process.
///
/// Its [`trim`](hal_core::Device::trim) gives back the memory of recordings' intermediate tensors.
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
            entry.insert(cuda_hal::open(&format!("cuda://{ordinal}")).map_err(Error::wrap)?).clone()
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
    // Unordered, so that recordings on that queue go on meanwhile.
    load.submit().unordered().send().and_then(|end| end.wait()).map_err(Error::wrap)?;
    Ok(tensors)
}

/// A tensor that was made in a failed capture has no memory to free. cudarc keeps that error for
/// its next call, which would be the user's.
pub(crate) fn forget_failed_frees(device: &Device) {
    if let Device::Cuda(device) = device {
        _ = device.cuda_stream().context().check_err();
    }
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
