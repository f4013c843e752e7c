//! Host memory that the GPU can reach. The context must be current.

use std::ffi::c_void;
use std::ptr::NonNull;

use cuda_driver_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE,
};
use hal_core::backend::{self, Extent};
use hal_core::{Result, error};
use memmap2::MmapMut;

use super::Memory;
use crate::driver::{Context, Owned, call, get};

/// `cuMemHostAlloc` blocks other threads' calls while it gets and clears pages. From this size on we
/// do that ourselves, and the driver only pins them.
const LARGE: usize = 2 << 20;
/// No system's pages are smaller.
const PAGE: usize = 4096;

pub(super) fn allocate(context: &Context, len: usize) -> Result<Box<dyn backend::Memory>> {
    if len < LARGE {
        let (api, flags) = (context.api(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the allocation is new, and is paired with its own kind of free.
        return unsafe {
            let host = get!(api, cuMemHostAlloc(len, flags))?;
            wrap(context, host, len, Owned::new(context, host, api.cuMemFreeHost))
        };
    }
    let mut pages = MmapMut::map_anon(len)
        .map_err(|error| error!(ResourceExhausted, "the host lacks the memory: {error}"))?;
    // Huge pages are quicker to pin, and a fork would copy pinned ones. Both are only hints.
    #[cfg(target_os = "linux")]
    for advice in [memmap2::Advice::HugePage, memmap2::Advice::DontFork] {
        _ = pages.advise(advice);
    }
    pages.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0);
    // SAFETY: the mapping is the owner.
    unsafe { register(context, pages.as_mut_ptr().cast(), len, pages) }
}

/// # Safety
///
/// The bytes stay valid while the result, which holds `owner`, lives.
pub(super) unsafe fn register(
    context: &Context,
    host: *mut c_void,
    len: usize,
    owner: impl Send + Sync + 'static,
) -> Result<Box<dyn backend::Memory>> {
    let (api, flags) = (context.api(), CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    // SAFETY: a tuple drops in order, so the bytes are unregistered before their owner goes.
    unsafe {
        call!(api, cuMemHostRegister(host, len, flags))?;
        wrap(context, host, len, (Owned::new(context, host, api.cuMemHostUnregister), owner))
    }
}

/// Memory that is pinned already.
pub(super) fn wrap(
    context: &Context,
    host: *mut c_void,
    len: usize,
    owner: impl Send + Sync + 'static,
) -> Result<Box<dyn backend::Memory>> {
    // SAFETY: the driver checks that the memory is pinned and mapped.
    let address = unsafe { get!(context.api(), cuMemHostGetDevicePointer(host, 0)) }?;
    Ok(Memory::boxed(context, Extent { address, len }, NonNull::new(host.cast()), owner))
}
