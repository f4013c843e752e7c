//! The host's blocking reads and writes of a buffer.

use super::staging;
use crate::ir::Access;
use crate::{Array, Buffer, Error, Pod, Result};

impl Buffer {
    /// Overwrites the whole buffer with `data`, and returns when every queue can see it.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the lengths differ. Otherwise it fails as [any access](Self) does.
    #[doc(alias = "cuMemcpyHtoD")]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(data);
        self.check_len("upload", bytes.len())?;
        let upload = || staging::upload_bytes(self, bytes);
        self.allocation.with_host_claim(self.range.clone(), Access::Overwrite, upload)
    }

    /// Makes the bytes hold `error` until they are overwritten, as if work that was to write them had
    /// failed. Use it on [uninitialized](crate::Device::allocate_uninit) memory that you hand out unwritten.
    ///
    /// # Errors
    ///
    /// It fails as [any access](Self) does.
    pub fn invalidate(&self, error: Error) -> Result<()> {
        let mut is_claimed = false;
        let outcome =
            self.allocation.with_host_claim(self.range.clone(), Access::Overwrite, || {
                is_claimed = true;
                Err(error)
            });
        if is_claimed { Ok(()) } else { outcome }
    }

    /// Copies the whole buffer to the host.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless it is a whole number of `T`s, and `ResourceExhausted` if the host
    /// has no room. Otherwise it fails as [any access](Self) does.
    #[doc(alias = "cuMemcpyDtoH")]
    pub fn download<T: Pod>(&self) -> Result<Vec<T>> {
        let mut data = self.room_on_host()?;
        self.download_into(&mut data)?;
        Ok(data)
    }

    /// Copies the whole buffer into `data`, which must be as long.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the lengths differ. Otherwise it fails as [any access](Self) does.
    pub fn download_into<T: Pod>(&self, data: &mut [T]) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(data);
        self.check_len("download", bytes.len())?;
        let download = || staging::download_bytes(self, bytes);
        self.allocation.with_host_claim(self.range.clone(), Access::Read, download)
    }
}

impl<T: Pod> Array<T> {
    /// See [`Buffer::upload`].
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn upload(&self, data: &[T]) -> Result<()> {
        self.buffer().upload(data)
    }

    /// See [`Buffer::download`].
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn download(&self) -> Result<Vec<T>> {
        self.buffer().download()
    }

    /// See [`Buffer::download_into`].
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn download_into(&self, data: &mut [T]) -> Result<()> {
        self.buffer().download_into(data)
    }
}
