//! Device, pinned, managed and imported memory.
//!
//! hal-core keeps freed blocks for reuse, so this is reached only when it has none that fits.
//! Device memory then comes from a driver pool, because `cuMemFree` would wait for the whole GPU.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cuda_driver_sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CUdeviceptr, CUmemAllocationType, CUmemAttach_flags,
    CUmemLocation, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUmemoryPool,
    CUmemorytype, CUpointer_attribute, CUstream,
};
use hal_core::backend::Extent;
use hal_core::{DeviceInfo, MemoryKind, Result, backend, ensure, error};

use crate::driver::{Context, Owned, call, get};

/// Its methods need the context to be current.
pub(crate) struct Allocator {
    context: Context,
    pool: Option<Arc<Pool>>,
    ordinal: i32,
    capacity: u64,
    /// Without this, the host crashes if it touches managed memory while any kernel runs.
    concurrent_managed_access: bool,
}

struct Pool {
    handle: Owned<CUmemoryPool>,
    /// Runs nothing but allocations and frees, so synchronizing it waits for no work.
    stream: Owned<CUstream>,
}

struct PoolBlock {
    address: CUdeviceptr,
    pool: Arc<Pool>,
}

/// Memory that stays valid for as long as `_owner` lives.
pub(crate) struct Memory<Owner> {
    extent: Extent,
    host: Option<NonNull<u8>>,
    context: Context,
    _owner: Owner,
}

impl Allocator {
    pub(crate) fn new(context: &Context, info: &DeviceInfo, pools: bool) -> Result<Self> {
        let ordinal = info.ordinal as i32;
        let pool = (pools && info.properties["memory_pools"] != 0)
            .then(|| context.with(|| Pool::new(context, ordinal)));
        Ok(Self {
            context: context.clone(),
            pool: pool.transpose()?.map(Arc::new),
            ordinal,
            capacity: info.memory,
            concurrent_managed_access: info.properties["concurrent_managed_access"] != 0,
        })
    }

    pub(crate) fn allocate(
        &self,
        kind: MemoryKind,
        len: usize,
    ) -> Result<Box<dyn backend::Memory>> {
        let (context, api, capacity) = (&self.context, self.context.api(), self.capacity);
        let fits = kind == MemoryKind::Pinned || len as u64 <= capacity;
        ensure!(fits, ResourceExhausted, "the GPU has only {capacity} bytes");
        // SAFETY: each allocation is new, and is paired with its own kind of free.
        unsafe {
            match (kind, &self.pool) {
                (MemoryKind::Device, Some(pool)) => {
                    let address = get!(
                        api,
                        cuMemAllocFromPoolAsync(len, pool.handle.raw(), pool.stream.raw())
                    )?;
                    let block = PoolBlock { address, pool: pool.clone() };
                    pool.stream.synchronize()?; // Now every stream may use it.
                    Ok(Memory::boxed(context, Extent { address, len }, None, block))
                }
                (MemoryKind::Device, None) => {
                    let address = get!(api, cuMemAlloc(len))?;
                    let owner = Owned::new(context, address, api.cuMemFree);
                    Ok(Memory::boxed(context, Extent { address, len }, None, owner))
                }
                (MemoryKind::Pinned, _) => {
                    let host = get!(
                        api,
                        cuMemHostAlloc(len, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)
                    )?;
                    pinned(context, host, len, Owned::new(context, host, api.cuMemFreeHost))
                }
                (MemoryKind::Managed, _) if self.concurrent_managed_access => {
                    let address = get!(
                        api,
                        cuMemAllocManaged(len, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0)
                    )?;
                    let host = NonNull::new(ptr::with_exposed_provenance_mut(address as usize));
                    let owner = Owned::new(context, address, api.cuMemFree);
                    Ok(Memory::boxed(context, Extent { address, len }, host, owner))
                }
                _ => Err(error!(Unsupported, "this GPU and system cannot share {kind:?} memory")),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`backend::Device::import`].
    pub(crate) unsafe fn import(
        &self,
        kind: MemoryKind,
        address: u64,
        len: usize,
    ) -> Result<Box<dyn backend::Memory>> {
        let (context, api, ends) =
            (&self.context, self.context.api(), [address, address + len as u64 - 1]);
        if kind == MemoryKind::Pinned {
            let host = ptr::with_exposed_provenance_mut(address as usize);
            let kind_at =
                |byte| self.attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, byte);
            if ends.into_iter().all(|byte| kind_at(byte) == Ok(CUmemorytype::CU_MEMORYTYPE_HOST.0))
            {
                return pinned(context, host, len, ()); // Its owner has pinned it already.
            }
            // SAFETY: the caller keeps the bytes valid until they are unregistered.
            return unsafe {
                call!(
                    api,
                    cuMemHostRegister(
                        host,
                        len,
                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
                    )
                )?;
                pinned(context, host, len, Owned::new(context, host, api.cuMemHostUnregister))
            };
        }
        for byte in ends {
            let owner = self
                .attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, byte)
                .map_err(|error| error.context(format_args!("{byte:#x} is not CUDA memory")))?;
            let ours = self.ordinal as u32;
            // Managed memory moves to any GPU, whichever one it was made under.
            let is_managed = || {
                self.attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, byte) == Ok(1)
            };
            ensure!(
                owner == ours || is_managed(),
                InvalidArgument,
                "{byte:#x} is on GPU {owner}, not GPU {ours}"
            );
        }
        Ok(Memory::boxed(context, Extent { address, len }, None, ()))
    }

    /// One of the four-byte attributes of `address`.
    fn attribute(&self, which: CUpointer_attribute, address: u64) -> Result<u32> {
        let mut value = 0u32;
        // SAFETY: all callers' attributes fit, and any address may be asked about.
        unsafe {
            call!(
                self.context.api(),
                cuPointerGetAttribute((&raw mut value).cast(), which, address)
            )
        }?;
        Ok(value)
    }

    pub(crate) fn trim(&self) -> Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        pool.stream.synchronize()?; // The pool keeps whatever it has not seen freed.
        // SAFETY: the handle is live.
        unsafe { call!(self.context.api(), cuMemPoolTrimTo(pool.handle.raw(), 0)) }
    }
}

fn pinned(
    context: &Context,
    host: *mut c_void,
    len: usize,
    owner: impl Send + Sync + 'static,
) -> Result<Box<dyn backend::Memory>> {
    // SAFETY: the driver checks that the memory is pinned and mapped.
    let address = unsafe { get!(context.api(), cuMemHostGetDevicePointer(host, 0)) }?;
    Ok(Memory::boxed(context, Extent { address, len }, NonNull::new(host.cast()), owner))
}

impl Pool {
    fn new(context: &Context, ordinal: i32) -> Result<Self> {
        let api = context.api();
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: CUmemLocation {
                type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: ordinal,
            },
            ..Default::default()
        };
        let (which, mut keep_all) =
            (CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the handle is new, and the threshold is a `u64`.
        unsafe {
            let handle =
                Owned::new(context, get!(api, cuMemPoolCreate(&properties))?, api.cuMemPoolDestroy);
            call!(api, cuMemPoolSetAttribute(handle.raw(), which, (&raw mut keep_all).cast()))?;
            Ok(Self { handle, stream: Owned::stream(context)? })
        }
    }
}

impl Drop for PoolBlock {
    fn drop(&mut self) {
        let (context, stream) = (self.pool.stream.context(), self.pool.stream.raw());
        // SAFETY: hal-core drops memory only once no work uses it, so any stream may free it.
        context.clean_up(|| unsafe { (context.api().cuMemFreeAsync)(self.address, stream) });
    }
}

impl<Owner: Send + Sync + 'static> Memory<Owner> {
    pub(crate) fn boxed(
        context: &Context,
        extent: Extent,
        host: Option<NonNull<u8>>,
        owner: Owner,
    ) -> Box<dyn backend::Memory> {
        Box::new(Self { extent, host, context: context.clone(), _owner: owner })
    }
}

impl<Owner> Drop for Memory<Owner> {
    fn drop(&mut self) {
        let Extent { address, len } = self.extent;
        self.context.releases().announce(address..address + len as u64);
    }
}

// SAFETY: `host` is only handed out, never accessed here.
unsafe impl<Owner: Send> Send for Memory<Owner> {}
// SAFETY: as above.
unsafe impl<Owner: Sync> Sync for Memory<Owner> {}

impl<Owner: Send + Sync> backend::Memory for Memory<Owner> {
    fn address(&self) -> u64 {
        self.extent.address
    }

    fn host(&self) -> Option<NonNull<u8>> {
        self.host
    }
}
