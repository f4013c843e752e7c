//! Device, pinned, managed and imported memory.
//!
//! hal-core keeps freed blocks for reuse, so this is reached only when it has none that fits.

mod mapped;
mod peer;
mod pinned;
mod pools;

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use cuda_driver_sys::{
    CUmemAttach_flags, CUmemLocation, CUmemLocationType, CUmemorytype, CUpointer_attribute,
};
use hal_core::backend::Extent;
use hal_core::{MemoryKind, Result, backend, ensure, error};

use self::pools::Pools;
use crate::driver::Gpu;
use crate::driver::{Context, Owned, call, get};

/// Its methods need the context to be current.
pub(crate) struct Allocator {
    context: Context,
    pools: Option<Pools>,
    gpu: Arc<Gpu>,
    /// Whether copies straight from each other GPU arrive whole, once that has been tried.
    peers: Mutex<Vec<(i32, bool)>>,
}

/// Memory that stays valid for as long as `_owner` lives.
pub(crate) struct Memory<Owner> {
    extent: Extent,
    host: Option<NonNull<u8>>,
    context: Context,
    _owner: Owner,
}

impl Allocator {
    pub(crate) fn new(context: &Context, gpu: &Arc<Gpu>, pools: bool) -> Result<Self> {
        let make_pools = || context.with(|| Pools::new(context, gpu.info.ordinal as i32));
        let pools = (pools && gpu.has_memory_pools).then(make_pools).transpose()?;
        Ok(Self { context: context.clone(), pools, gpu: gpu.clone(), peers: Mutex::default() })
    }

    fn ordinal(&self) -> i32 {
        self.gpu.info.ordinal as i32
    }

    pub(crate) fn allocate(
        &self,
        kind: MemoryKind,
        len: usize,
    ) -> Result<Box<dyn backend::Memory>> {
        let context = &self.context;
        let api = context.api();
        let capacity = self.gpu.info.memory;
        let fits = kind == MemoryKind::Pinned || len as u64 <= capacity;
        ensure!(fits, ResourceExhausted, "the GPU has only {capacity} bytes");
        // SAFETY: each allocation is new, and is paired with its own kind of free.
        unsafe {
            match (kind, &self.pools) {
                (MemoryKind::Device, Some(pools)) => {
                    let block = pools.allocate(len)?;
                    Ok(Memory::boxed(context, Extent { address: block.address, len }, None, block))
                }
                (MemoryKind::Device, None) => {
                    let address = get!(api, cuMemAlloc(len))?;
                    let owner = Owned::new(context, address, api.cuMemFree);
                    Ok(Memory::boxed(context, Extent { address, len }, None, owner))
                }
                (MemoryKind::Pinned, _) => pinned::allocate(context, len),
                (MemoryKind::Managed, _) if self.gpu.has_concurrent_managed_access => {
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
        let context = &self.context;
        let ends = [address, address + len as u64 - 1];
        if kind != MemoryKind::Pinned {
            ends.into_iter().try_for_each(|byte| self.check_reaches(byte))?;
            return Ok(Memory::boxed(context, Extent { address, len }, None, ()));
        }
        let host: *mut c_void = ptr::with_exposed_provenance_mut(address as usize);
        let [first, last] = ends.map(|byte| self.shared_block_at(byte));
        if first.is_some() && first == last {
            if self.is_managed(address) {
                return Ok(Memory::boxed(
                    context,
                    Extent { address, len },
                    NonNull::new(host.cast()),
                    (),
                ));
            }
            return pinned::wrap(context, host, len, ()); // Its owner has pinned it already.
        }
        // SAFETY: the caller keeps the bytes valid.
        unsafe { pinned::register(context, host, len, ()) }
    }

    /// The start of the block of pinned or managed memory that has `byte`, if there is one.
    fn shared_block_at(&self, byte: u64) -> Option<u64> {
        let start =
            self.attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, byte);
        start.ok().filter(|_| self.is_on_host(byte) || self.is_managed(byte))
    }

    fn is_managed(&self, byte: u64) -> bool {
        self.attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED, byte) == Ok(1)
    }

    fn is_on_host(&self, byte: u64) -> bool {
        let kind = self.attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, byte);
        kind == Ok(CUmemorytype::CU_MEMORYTYPE_HOST.0.into())
    }

    /// Every GPU reaches pinned and managed memory, whichever of them it was made under.
    fn check_reaches(&self, byte: u64) -> Result<()> {
        let owner = self
            .attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, byte)
            .map_err(|error| error.context(format_args!("{byte:#x} is not CUDA memory")))?;
        let ours = self.ordinal() as u64;
        ensure!(
            owner == ours || self.is_on_host(byte) || self.is_managed(byte),
            InvalidArgument,
            "{byte:#x} is on GPU {owner}, not GPU {ours}"
        );
        Ok(())
    }

    /// An attribute of `address` that has up to eight bytes. CUDA's hosts are all little-endian.
    fn attribute(&self, which: CUpointer_attribute, address: u64) -> Result<u64> {
        let mut value = 0u64;
        let out = (&raw mut value).cast();
        // SAFETY: every caller's attribute fits, and any address may be asked about.
        unsafe { call!(self.context.api(), cuPointerGetAttribute(out, which, address)) }?;
        Ok(value)
    }

    pub(crate) fn available(&self) -> Result<u64> {
        // SAFETY: this only writes its results.
        unsafe { get!(self.context.api(), cuMemGetInfo(&mut 0)) }.map(|free: usize| free as u64)
    }

    pub(crate) fn trim(&self) -> Result<()> {
        self.pools.iter().try_for_each(Pools::trim)
    }
}

fn location(ordinal: i32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal }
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
