//! Eager candle at its fastest.

use std::time::Duration;

use anyhow::Result;
use candle_core::Device;
use candle_core::cuda::cudarc::driver::sys;

use crate::measure::time;

/// A device that tracks no events. While it lives, the GPU's pool keeps all its memory.
pub(crate) struct Tuned {
    pub(crate) device: Device,
}

impl Tuned {
    pub(crate) fn new() -> Result<Self> {
        let device = Device::new_cuda(0)?;
        // SAFETY: one thread uses it, and so one stream.
        unsafe { device.as_cuda_device()?.disable_event_tracking() };
        keep_in_pool(u64::MAX)?;
        Ok(Self { device })
    }

    /// Times `work` to its end on the GPU, with the upload cache on.
    pub(crate) fn time<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Duration> {
        let _upload_cache = self.device.as_cuda_device()?.enable_cuda_graph_htod_cache();
        time_on(&self.device, work)
    }
}

impl Drop for Tuned {
    fn drop(&mut self) {
        _ = keep_in_pool(0);
    }
}

/// Times `work` to its end on the GPU. Dropping its result is not timed.
pub(crate) fn time_on<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let mut result = None;
    let elapsed = time(|| {
        result = Some(work()?);
        Ok(device.synchronize()?)
    })?;
    drop(result);
    device.synchronize()?;
    Ok(elapsed)
}

fn keep_in_pool(mut bytes: u64) -> Result<()> {
    let mut pool = std::ptr::null_mut();
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are to locals, and the attribute has eight bytes.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result()?;
        Ok(sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast()).result()?)
    }
}
