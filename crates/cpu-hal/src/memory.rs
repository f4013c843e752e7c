//! Blocks of host memory.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hal_core::backend::{Extent, Memory};
use hal_core::{Result, error};

/// As on a GPU, and as DLPack asks.
const ALIGNMENT: usize = 256;

/// Counts a device's memory. The system would promise more than it has, and kill the process when
/// that is used.
pub(crate) struct Heap {
    capacity: u64,
    used: AtomicU64,
}

impl Heap {
    pub(crate) fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self { capacity, used: AtomicU64::new(0) })
    }

    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Block> {
        let _share = self.count(len)?;
        Ok(Block { bytes: Zeroed::new(len)?, _share })
    }

    /// What is left of the machine's memory, by this device's count alone.
    pub(crate) fn available(&self) -> u64 {
        self.capacity - self.used.load(Relaxed)
    }

    pub(crate) fn count(self: &Arc<Self>, len: usize) -> Result<Share> {
        let capacity = self.capacity;
        let grow = |used: u64| used.checked_add(len as u64).filter(|total| *total <= capacity);
        self.used.fetch_update(Relaxed, Relaxed, grow).map_err(|used| {
            error!(
                ResourceExhausted,
                "cannot allocate {len} bytes: {used} of the machine's {capacity} are in use"
            )
        })?;
        Ok(Share { heap: self.clone(), len })
    }
}

pub(crate) struct Block {
    bytes: Zeroed,
    _share: Share,
}

pub(crate) struct Share {
    heap: Arc<Heap>,
    len: usize,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.heap.used.fetch_sub(self.len as u64, Relaxed);
    }
}

impl Memory for Block {
    fn address(&self) -> u64 {
        self.bytes.start().expose_provenance() as u64
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.bytes.start())
    }

    fn starts_zeroed(&self) -> bool {
        true
    }
}

/// Someone else's memory, by its address.
pub(crate) struct Imported(pub(crate) u64);

impl Memory for Imported {
    fn address(&self) -> u64 {
        self.0
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.0 as usize))
    }
}

/// Aligned zeros, whose pages cost nothing until they are touched.
pub(crate) struct Zeroed {
    base: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its allocation, and hands out only raw pointers.
unsafe impl Send for Zeroed {}
// SAFETY: as above.
unsafe impl Sync for Zeroed {}

impl Zeroed {
    pub(crate) fn new(len: usize) -> Result<Self> {
        // Aligned by padding, since the allocator clears an over-aligned block byte by byte.
        let allocated =
            Layout::array::<u8>(len.saturating_add(ALIGNMENT)).ok().and_then(|layout| {
                // SAFETY: the padding keeps the size above zero.
                NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
                    .map(|base| Self { base, layout })
            });
        allocated.ok_or_else(|| error!(ResourceExhausted, "the system cannot spare {len} bytes"))
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.base.as_ptr().map_addr(|base| base.next_multiple_of(ALIGNMENT))
    }
}

impl Drop for Zeroed {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.base.as_ptr(), self.layout) }
    }
}

/// An empty extent may have any address, so it gets one that is non-null and aligned.
pub(crate) fn pointer(extent: Extent) -> *mut u8 {
    match extent.len {
        0 => ptr::without_provenance_mut(ALIGNMENT),
        _ => ptr::with_exposed_provenance_mut(extent.address as usize),
    }
}

/// The machine's bytes of memory, or the size of its address space where that is not known.
pub(crate) fn installed() -> u64 {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` has no preconditions.
        let query = |name| u64::try_from(unsafe { libc::sysconf(name) });
        if let (Ok(pages), Ok(size)) = (query(libc::_SC_PHYS_PAGES), query(libc::_SC_PAGESIZE)) {
            return pages * size;
        }
    }
    isize::MAX as u64
}
