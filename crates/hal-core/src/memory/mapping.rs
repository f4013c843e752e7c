//! The host's exclusive view of a buffer.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;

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

impl Buffer {
    /// A pinned buffer's words, for the host to use *while* work runs: to read what a
    /// [loop](crate::Recorder::repeat_while) has produced so far, or to clear its condition. Unlike
    /// [`map`](Self::map), this waits for nothing and holds up nothing.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// use std::sync::atomic::Ordering::Release;
    ///
    /// let running = device.allocate_in(hal_core::MemoryKind::Pinned, 4)?;
    /// running.upload(&[1u32])?;
    /// let mut rec = device.record();
    /// rec.repeat_while(&running, u32::MAX, |_| Ok(()))?;
    /// let done = device.queue(0).submit(&rec.finish()?).send()?;
    /// // SAFETY: only the loop reads the word meanwhile.
    /// let words = unsafe { running.atomics() }?;
    /// words[0].store(0, Release);
    /// done.wait()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `FailedPrecondition` unless the memory is pinned, and `InvalidArgument` unless it is a whole
    /// number of aligned words.
    ///
    /// # Safety
    ///
    /// While the host accesses a word through the result:
    ///
    /// - It is not mapped, uploaded or downloaded.
    /// - Work touches it only as a condition, by a copy of that one word, or by a kernel's own
    ///   32-bit loads and stores.
    /// - On the CPU, those loads and stores are atomic.
    pub unsafe fn atomics(&self) -> Result<&[AtomicU32]> {
        ensure!(
            self.kind() == MemoryKind::Pinned,
            FailedPrecondition,
            "only pinned memory can be shared with work that is running"
        );
        let count = self.count::<u32>()?;
        let host = self.allocation.backing.lock().as_ref().and_then(|it| it.memory().host());
        let Some(host) = host else { return Ok(&[]) };
        let first = host.as_ptr().wrapping_add(self.range.start).cast::<AtomicU32>();
        ensure!(first.is_aligned(), InvalidArgument, "the buffer is not aligned to 4 bytes");
        // SAFETY: pinned memory is initialized, and stays for as long as any of its buffers.
        Ok(unsafe { std::slice::from_raw_parts(first, count) })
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
