//! What the driver says about one GPU, as typed values.

use cuda_driver_sys::CUdevice;
use hal_core::DeviceInfo;

#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) handle: CUdevice,
    /// What users see.
    pub(crate) info: DeviceInfo,
    /// As in `sm_90`.
    pub(crate) architecture: u32,
    /// 13000 for CUDA 13.0.
    pub(crate) driver_version: i32,
    pub(crate) has_memory_pools: bool,
    /// Without this, the host crashes if it touches managed memory while any kernel runs.
    pub(crate) has_concurrent_managed_access: bool,
}
