//! Buffers that several processes use.
//!
//! Memory is shared in whole pages. Their last eight bytes hold the buffer's length, so that an
//! import can be checked against it.

use std::os::fd::{AsFd, OwnedFd};

use std::sync::Arc;

use crate::backend::{Memory, Shareable, SharedMemory};
use crate::memory::{Allocation, Backing, CountedBytes, Unpooled};
use crate::queue::staging;
use crate::util::deferred::DeferredDrop;
use crate::{Buffer, Device, MemoryKind, Permission, Result, ensure, error};

type Shared = DeferredDrop<(Box<dyn Shareable>, CountedBytes)>;

impl Unpooled for Shared {
    fn memory(&self) -> &dyn Memory {
        &*self.0
    }
}

impl Device {
    /// Allocates `len > 0` bytes of device memory that can be [shared](Buffer::share) with other
    /// processes. They hold zeros.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let (device, elsewhere) = (cpu_hal::open("cpu")?, cpu_hal::open("cpu")?);
    /// let weights = device.allocate_shareable(8)?;
    /// weights.upload(&[1f32, 2.0])?;
    /// let descriptor = weights.share()?; // goes over a Unix socket, with the length
    ///
    /// // SAFETY: it is from `share` on this device, and no one writes the weights any more.
    /// let view = unsafe { elsewhere.import_shared(descriptor, 8, hal_core::Permission::ReadOnly) }?;
    /// drop(weights);
    /// assert_eq!(view.download::<f32>()?, [1.0, 2.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) without the feature
    ///   [`shareable_memory`](crate::Features::shareable_memory).
    /// - [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) if the device lacks the memory.
    pub fn allocate_shareable(&self, len: usize) -> Result<Buffer> {
        let (shared, padded) = self.shared_memory(len)?;
        let (memory, charge) =
            CountedBytes::new(self, padded, || shared.allocate_shareable(padded))?;
        let is_clear = memory.starts_zeroed();
        let backing = Some(Backing::Unpooled(Arc::new(DeferredDrop::new((memory, charge)))));
        let allocation = Allocation::new(self, MemoryKind::Device, len, backing);
        if !is_clear {
            staging::clear(&Buffer { allocation: allocation.alias(), range: 0..padded })?;
        }
        stored_len(&allocation, padded).upload(&[len as u64])?;
        Ok(Buffer::new(Arc::new(allocation)))
    }

    /// Maps a buffer of `len` bytes that was [shared](Buffer::share). It stays valid when the
    /// exporter drops it or ends, and the `descriptor` may be closed.
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) without the feature
    ///   [`shareable_memory`](crate::Features::shareable_memory).
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `len` is not the buffer's.
    ///
    /// # Safety
    ///
    /// - The descriptor came from [`Buffer::share`], on a device with the same
    ///   [`uri`](crate::DeviceInfo::uri).
    /// - While work uses some of its bytes, nothing writes them through another import or in the
    ///   exporter. Nothing orders those against this one.
    /// - While work writes some of its bytes, nothing reads them there either.
    #[doc(alias = "cuMemImportFromShareableHandle")]
    pub unsafe fn import_shared(
        &self,
        descriptor: impl AsFd,
        len: usize,
        permission: Permission,
    ) -> Result<Buffer> {
        let (shared, padded) = self.shared_memory(len)?;
        // SAFETY: the caller's contract is the same.
        let memory = unsafe { shared.import_shared(descriptor.as_fd(), padded, permission) }?;
        let allocation = Allocation::borrowed(self, MemoryKind::Device, memory, len, ());
        let stored = stored_len(&allocation, padded).download::<u64>()?;
        ensure!(
            stored == [len as u64],
            InvalidArgument,
            "the shared buffer has another length than {len}"
        );
        if permission == Permission::ReadOnly {
            allocation.make_read_only();
        }
        Ok(Buffer::new(allocation))
    }

    /// Also returns how many bytes are shared for a buffer of `len`.
    fn shared_memory(&self, len: usize) -> Result<(&dyn SharedMemory, usize)> {
        let unsupported = || error!(Unsupported, "{self:?} lacks the feature `shareable_memory`");
        let shared = self.backend().shared_memory().ok_or_else(unsupported)?;
        ensure!(len > 0, InvalidArgument, "an empty buffer cannot be shared");
        ensure!(
            isize::try_from(len).is_ok(),
            ResourceExhausted,
            "no address space has {len} bytes"
        );
        Ok((shared, (len + size_of::<u64>()).next_multiple_of(shared.page_len()?)))
    }
}

fn stored_len(allocation: &Allocation, padded: usize) -> Buffer {
    Buffer { allocation: allocation.alias(), range: padded - size_of::<u64>()..padded }
}

impl Buffer {
    /// A new file descriptor by which another process can [import](Device::import_shared) this
    /// buffer. Its memory lives for as long as any descriptor or import does.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless it is the whole of a buffer
    /// from [`Device::allocate_shareable`].
    #[doc(alias = "cuMemExportToShareableHandle")]
    pub fn share(&self) -> Result<OwnedFd> {
        match self.allocation.unpooled::<Shared>() {
            Some(it) if self.len() == self.allocation.len => it.0.share(),
            _ => Err(error!(
                InvalidArgument,
                "only the whole of a buffer from `allocate_shareable` can be shared"
            )),
        }
    }
}
