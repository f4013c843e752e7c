//! The host's exclusive view of a buffer.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::{Buffer, MemoryKind};
use crate::{Pod, Result, ensure};

/// A buffer's bytes as a host slice, from [`Buffer::map`].
pub struct Mapping<'a, T> {
    buffer: &'a Buffer,
    /// Lent out only for as long as the mapping is borrowed. Raw, since a reference in a field
    /// would have to stay exclusive even while the mapping is being dropped.
    items: *mut [T],
}

// SAFETY: a mapping is the only way to its items, like a `&mut [T]`.
unsafe impl<T: Send> Send for Mapping<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Mapping<'_, T> {}

impl<'a, T: Pod> Mapping<'a, T> {
    pub(super) fn new(buffer: &'a Buffer) -> Result<Self> {
        ensure!(
            buffer.kind() != MemoryKind::Device,
            FailedPrecondition,
            "device memory cannot be mapped: download it, or allocate pinned or managed memory"
        );
        let count = buffer.count::<T>()?;
        if count == 0 {
            return Ok(Self { buffer, items: &mut [] });
        }
        let first = buffer.allocation.map(buffer.range.clone())?.cast::<T>();
        let mapping =
            Self { buffer, items: std::ptr::slice_from_raw_parts_mut(first.as_ptr(), count) };
        let (name, alignment) = (std::any::type_name::<T>(), align_of::<T>());
        ensure!(
            first.is_aligned(),
            InvalidArgument,
            "the buffer is not aligned to {alignment} bytes for `{name}`"
        );
        Ok(mapping)
    }
}

impl<T> Deref for Mapping<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `new` found the items aligned, and any initialized bytes are valid for a `Pod`.
        // All work on them has ended, and the allocation refuses more until `drop` unmaps them.
        unsafe { &*self.items }
    }
}

impl<T> DerefMut for Mapping<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`; the allocation also refuses a second mapping of these bytes.
        unsafe { &mut *self.items }
    }
}

impl<T> Drop for Mapping<'_, T> {
    fn drop(&mut self) {
        if !self.buffer.is_empty() {
            self.buffer.allocation.unmap(&self.buffer.range);
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Mapping<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
