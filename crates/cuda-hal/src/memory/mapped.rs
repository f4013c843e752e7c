//! Virtual memory: addresses that are reserved first, and pages that are mapped to them.
//!
//! Graphs survive the unmapping and mapping of pages, so only freeing the addresses is a
//! [release](crate::driver::Context::releases). hal-core keeps work away from them in between.

use std::ops::Range;
#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use cuda_driver_sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType as Sharing, CUmemAllocationProp, CUmemAllocationType,
    CUmemGenericAllocationHandle,
};
use hal_core::backend::{self, Extent};
use hal_core::{ErrorKind, Result};

use super::{Allocator, location};
use crate::driver::{Context, Owned, call, get};

const READ_WRITE: CUmemAccess_flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
#[cfg(unix)]
const DESCRIPTOR: Sharing = Sharing::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

type Pages = Owned<CUmemGenericAllocationHandle>;

struct Reservation(Arc<Addresses>);

struct Addresses {
    extent: Extent,
    page_len: usize,
    ordinal: i32,
    context: Context,
}

/// Pages at some of a reservation's addresses.
#[cfg_attr(not(unix), expect(dead_code, reason = "only Unix shares pages"))]
struct Mapped {
    extent: Extent,
    pages: Pages,
    addresses: Arc<Addresses>,
}

impl backend::VirtualMemory for Allocator {
    fn reserve(&self, len: usize) -> Result<Box<dyn backend::Reservation>> {
        Ok(Box::new(self.context.with(|| Reservation::new(self, len))?))
    }
}

#[cfg(unix)]
impl backend::SharedMemory for Allocator {
    fn page_len(&self) -> Result<usize> {
        self.context.with(|| page_len(self))
    }

    fn allocate_shareable(&self, len: usize) -> Result<Box<dyn backend::Shareable>> {
        let capacity = self.gpu.info.memory;
        hal_core::ensure!(
            len as u64 <= capacity,
            ResourceExhausted,
            "the GPU has only {capacity} bytes"
        );
        self.context.with(|| {
            let addresses = Reservation::new(self, len)?;
            Ok(Box::new(addresses.map(addresses.create(len, DESCRIPTOR)?, 0..len, READ_WRITE)?)
                as _)
        })
    }

    unsafe fn import_shared(
        &self,
        descriptor: BorrowedFd<'_>,
        len: usize,
        permission: hal_core::Permission,
    ) -> Result<Box<dyn backend::Memory>> {
        // SAFETY: the caller's contract is the same.
        let import = || unsafe { Reservation::new(self, len)?.back_shared(descriptor, permission) };
        Ok(Box::new(self.context.with(import)?))
    }
}

fn page_len(allocator: &Allocator) -> Result<usize> {
    let properties = properties(allocator.ordinal(), Sharing::CU_MEM_HANDLE_TYPE_NONE);
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: this only writes its result.
    unsafe { get!(allocator.context.api(), cuMemGetAllocationGranularity(&properties, least)) }
}

/// Its methods need the context to be current.
impl Reservation {
    fn new(allocator: &Allocator, len: usize) -> Result<Self> {
        let (context, ordinal) = (&allocator.context, allocator.ordinal());
        let (api, page_len) = (context.api(), page_len(allocator)?);
        let len = len.next_multiple_of(page_len);
        // SAFETY: this only writes its result.
        let address = unsafe { get!(api, cuMemAddressReserve(len, 0, 0, 0)) };
        // The length is whole pages, so it can be invalid only by being too large.
        let address = address.map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument => error.with_kind(ErrorKind::ResourceExhausted),
            _ => error,
        })?;
        let extent = Extent { address, len };
        Ok(Self(Arc::new(Addresses { extent, page_len, ordinal, context: context.clone() })))
    }

    /// Backs all of it with pages that were shared.
    ///
    /// # Safety
    ///
    /// The descriptor is one that the driver exported.
    #[cfg(unix)]
    unsafe fn back_shared(
        self,
        descriptor: BorrowedFd<'_>,
        permission: hal_core::Permission,
    ) -> Result<Mapped> {
        let Addresses { context, extent, .. } = &*self.0;
        let api = context.api();
        let number = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: the caller vouches for the descriptor, and the handle is new.
        let pages = unsafe {
            let raw = get!(api, cuMemImportFromShareableHandle(number, DESCRIPTOR))?;
            Owned::new(context, raw, api.cuMemRelease)
        };
        let access = match permission {
            hal_core::Permission::ReadWrite => READ_WRITE,
            _ => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
        };
        self.map(pages, 0..extent.len, access).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Unsupported => error
                .with_kind(ErrorKind::InvalidArgument)
                .context("the shared buffer has another length, or is another GPU's"),
            _ => error,
        })
    }

    fn create(&self, len: usize, sharing: Sharing) -> Result<Pages> {
        let Addresses { context, ordinal, .. } = &*self.0;
        let api = context.api();
        // SAFETY: the handle is new.
        unsafe {
            let raw = get!(api, cuMemCreate(len, &properties(*ordinal, sharing), 0))?;
            Ok(Owned::new(context, raw, api.cuMemRelease))
        }
    }

    fn map(&self, pages: Pages, range: Range<usize>, flags: CUmemAccess_flags) -> Result<Mapped> {
        let api = self.0.context.api();
        let extent =
            Extent { address: self.0.extent.address + range.start as u64, len: range.len() };
        // SAFETY: the driver checks that the addresses are reserved, and not mapped.
        unsafe { call!(api, cuMemMap(extent.address, extent.len, 0, pages.raw(), 0)) }?;
        let mapped = Mapped { extent, pages, addresses: self.0.clone() };
        let access = CUmemAccessDesc { location: location(self.0.ordinal), flags };
        // SAFETY: they are mapped now, and there is one description.
        unsafe { call!(api, cuMemSetAccess(extent.address, extent.len, &access, 1)) }?;
        Ok(mapped)
    }
}

fn properties(ordinal: i32, sharing: Sharing) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sharing,
        location: location(ordinal),
        ..Default::default()
    }
}

impl backend::Memory for Reservation {
    fn address(&self) -> u64 {
        self.0.extent.address
    }

    fn host(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl backend::Reservation for Reservation {
    fn page_len(&self) -> usize {
        self.0.page_len
    }

    unsafe fn back(&self, range: Range<usize>) -> Result<Box<dyn backend::Memory>> {
        self.0.context.with(|| {
            let pages = self.create(range.len(), Sharing::CU_MEM_HANDLE_TYPE_NONE)?;
            Ok(Box::new(self.map(pages, range, READ_WRITE)?) as _)
        })
    }
}

impl backend::Memory for Mapped {
    fn address(&self) -> u64 {
        self.extent.address
    }

    fn host(&self) -> Option<NonNull<u8>> {
        None
    }
}

#[cfg(unix)]
impl backend::Shareable for Mapped {
    fn share(&self) -> Result<OwnedFd> {
        let context = self.pages.context();
        let mut number: std::ffi::c_int = -1;
        // SAFETY: for this type of handle the driver writes a descriptor, which is the caller's.
        let export = || unsafe {
            let out = (&raw mut number).cast();
            call!(
                context.api(),
                cuMemExportToShareableHandle(out, self.pages.raw(), DESCRIPTOR, 0)
            )?;
            Ok(OwnedFd::from_raw_fd(number))
        };
        context.with(export)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let context = &self.addresses.context;
        let Extent { address, len } = self.extent;
        // SAFETY: this is the whole of one mapping, and hal-core drops it once no work uses it.
        context.clean_up(|| unsafe { (context.api().cuMemUnmap)(address, len) });
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        let Extent { address, len } = self.extent;
        self.context.releases().announce(address..address + len as u64);
        // SAFETY: every mapping holds the addresses, so none is left.
        self.context.clean_up(|| unsafe { (self.context.api().cuMemAddressFree)(address, len) });
    }
}
