//! Growable and shared memory, as mappings of the operating system's.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use hal_core::backend::{self, Memory};
use hal_core::{Permission, Result, ensure, error};

use crate::memory::{Heap, Share};

const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Makes both kinds of mapping, and counts their pages.
pub(crate) struct Pages(pub(crate) Arc<Heap>);

/// Every byte of it is valid memory all along, so a kernel's slice of it is too. The system finds a
/// page when it is first touched, and "backing" only counts it.
struct Reservation {
    mapping: Arc<Mapping>,
    heap: Arc<Heap>,
}

/// Pages of a reservation, which go back to the system when this is dropped.
struct Backed {
    range: Range<usize>,
    mapping: Arc<Mapping>,
    _share: Share,
}

/// A mapping of an anonymous file.
struct Shared {
    mapping: Mapping,
    file: File,
    _share: Share,
}

struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its pages, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl backend::VirtualMemory for Pages {
    fn reserve(&self, len: usize) -> Result<Box<dyn backend::Reservation>> {
        let mapping = Mapping::new(len.next_multiple_of(page_len()), READ_WRITE, None)?;
        Ok(Box::new(Reservation { mapping: Arc::new(mapping), heap: self.0.clone() }))
    }
}

impl backend::Reservation for Reservation {
    fn page_len(&self) -> usize {
        page_len()
    }

    unsafe fn back(&self, range: Range<usize>) -> Result<Box<dyn Memory>> {
        let _share = self.heap.count(range.len())?;
        Ok(Box::new(Backed { range, mapping: self.mapping.clone(), _share }))
    }
}

impl Drop for Backed {
    fn drop(&mut self) {
        let start = self.mapping.start.as_ptr().wrapping_add(self.range.start);
        // SAFETY: these are whole pages of the mapping, which no work uses.
        if unsafe { libc::madvise(start.cast(), self.range.len(), libc::MADV_DONTNEED) } != 0 {
            backend::report_drop_error(io::Error::last_os_error().into());
        }
    }
}

impl backend::SharedMemory for Pages {
    fn page_len(&self) -> Result<usize> {
        Ok(page_len())
    }

    fn allocate_shareable(&self, len: usize) -> Result<Box<dyn backend::Shareable>> {
        let _share = self.0.count(len)?;
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name is a C string, and the descriptor is new.
        let file =
            unsafe { File::from_raw_fd(check(libc::memfd_create(c"cpu-hal".as_ptr(), flags))?) };
        file.set_len(len as u64)?;
        // Whoever has the descriptor could otherwise cut the file short, and so crash us.
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the descriptor is open, and this command takes an integer.
        check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) })?;
        Ok(Box::new(Shared { mapping: Mapping::new(len, READ_WRITE, Some(&file))?, file, _share }))
    }

    unsafe fn import_shared(
        &self,
        descriptor: BorrowedFd<'_>,
        len: usize,
        permission: Permission,
    ) -> Result<Box<dyn Memory>> {
        let file = File::from(descriptor.try_clone_to_owned()?);

        ensure!(
            file.metadata()?.len() == len as u64,
            InvalidArgument,
            "the shared buffer has another length"
        );
        let protection =
            if permission == Permission::ReadWrite { READ_WRITE } else { libc::PROT_READ };
        Ok(Box::new(Mapping::new(len, protection, Some(&file))?))
    }
}

impl Mapping {
    fn new(len: usize, protection: libc::c_int, file: Option<&File>) -> Result<Self> {
        let (flags, descriptor) = match file {
            Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1),
        };
        // SAFETY: the system chooses the address, so nothing that exists is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, descriptor, 0) };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(start) => Ok(Self { start, len }),
            None => Err(error!(ResourceExhausted, "cannot map it: {}", io::Error::last_os_error())),
        }
    }
}

impl Memory for Mapping {
    fn address(&self) -> u64 {
        self.start.expose_provenance().get() as u64
    }

    fn host(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this, and no work uses it.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

impl Memory for Reservation {
    fn address(&self) -> u64 {
        self.mapping.address()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Memory for Backed {
    fn address(&self) -> u64 {
        self.mapping.address() + self.range.start as u64
    }

    fn starts_zeroed(&self) -> bool {
        true
    }

    fn host(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Memory for Shared {
    fn address(&self) -> u64 {
        self.mapping.address()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        None
    }

    fn starts_zeroed(&self) -> bool {
        true
    }
}

impl backend::Shareable for Shared {
    fn share(&self) -> Result<OwnedFd> {
        Ok(self.file.try_clone()?.into())
    }
}

fn page_len() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
