//! Buffers that several processes use.

use std::os::fd::{AsFd, OwnedFd};

use super::pool::Charge;
use super::{Allocation, Buffer, MemoryKind};
use crate::{Device, Result, ensure, error};

/// What a process may do with a buffer that it [imports](Device::import_shared).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Permission {
    /// Work that would write it is refused, and the device itself does not let it be written.
    ReadOnly,
    /// As with any buffer.
    ReadWrite,
}

impl Device {
    /// Allocates `len > 0` bytes of device memory that can be [shared](Buffer::share) with other
    /// processes, with unspecified contents.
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
        self.check_shareable(len)?;
        let (memory, charge) = Charge::new(self, len, || self.backend().allocate_shareable(len))?;
        Ok(Buffer::new(Allocation::borrowed(self, MemoryKind::Device, memory, len, charge)))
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
        self.check_shareable(len)?;
        // SAFETY: the caller's contract is the same.
        let memory = unsafe { self.backend().import_shared(descriptor.as_fd(), len, permission) }?;
        let allocation = Allocation::borrowed(self, MemoryKind::Device, memory, len, ());
        allocation.usage.lock().change_rules().is_read_only = permission == Permission::ReadOnly;
        Ok(Buffer::new(allocation))
    }

    fn check_shareable(&self, len: usize) -> Result<()> {
        let has_feature = self.info().features.shareable_memory;
        ensure!(has_feature, Unsupported, "{self:?} lacks the feature `shareable_memory`");
        ensure!(len > 0, InvalidArgument, "an empty buffer cannot be shared");
        ensure!(
            isize::try_from(len).is_ok(),
            ResourceExhausted,
            "no address space has {len} bytes"
        );
        Ok(())
    }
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
        let backing = self.allocation.backing.lock();
        let whole = backing.as_ref().filter(|_| self.len() == self.allocation.len);
        whole.and_then(|backing| backing.memory().share()).unwrap_or_else(|| {
            Err(error!(
                InvalidArgument,
                "only the whole of a buffer from `allocate_shareable` can be shared"
            ))
        })
    }
}
