//! A buffer as a host call sees it.

use super::staging;
use crate::ir::Access;
use crate::{Buffer, Pod, Result, ensure};

/// A buffer that was declared to [`Queue::call_with`](crate::Queue::call_with), as it is at that
/// point of the queue. Reading and writing it wait for no other work.
#[derive(Clone, Copy, Debug)]
pub struct HostBuffer<'a> {
    buffer: &'a Buffer,
    access: Access,
}

impl<'a> HostBuffer<'a> {
    /// The caller's job claims `buffer` for all of `'a`.
    pub(crate) fn new(buffer: &'a Buffer, access: Access) -> Self {
        Self { buffer, access }
    }

    /// Copies the whole buffer to the host.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless it is a whole number of `T`s.
    pub fn download<T: Pod>(self) -> Result<Vec<T>> {
        let mut data = self.buffer.room_on_host()?;
        staging::download_bytes(self.buffer, bytemuck::cast_slice_mut(&mut data))?;
        Ok(data)
    }

    /// Overwrites the whole buffer with `data`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the lengths differ, or if the
    /// buffer was declared [`read`](Buffer::read).
    pub fn upload<T: Pod>(self, data: &[T]) -> Result<()> {
        let is_writable = self.access.writes();
        ensure!(
            is_writable,
            InvalidArgument,
            "cannot upload to a buffer that is declared `read()`"
        );
        let bytes: &[u8] = bytemuck::cast_slice(data);
        self.buffer.check_len("upload", bytes.len())?;
        staging::upload_bytes(self.buffer, bytes)
    }
}
