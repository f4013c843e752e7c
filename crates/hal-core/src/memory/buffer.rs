//! The handle for a range of memory.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use super::{Allocation, Mapping, MemoryKind, Target};
use crate::ir::Access;
use crate::{Device, Operand, Pod, Result, ensure, error};

/// A range of bytes that a device can use. Clones and [slices](Self::slice) share them.
///
/// The host's accesses ([`upload`](Self::upload), [`download`](Self::download) and
/// [`map`](Self::map)) take their place in program order: each first waits for the work, on any
/// queue, that was submitted earlier and conflicts with it. So signal whatever that work is waiting
/// for first. An access fails with:
///
/// - the error of the work that was to write those bytes, if it failed and the access reads them;
/// - `FailedPrecondition` if the bytes are mapped, asleep or deallocated, or if a host call would
///   wait for work that is ordered after it;
/// - `OutOfRange` past the [backed](Self::backed_len) part;
/// - `DeviceLost` after a fault.
///
/// Dropping a buffer never waits. Its memory is pooled once the last work on it has finished.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let buffer = device.upload(&[1u32, 2, 3, 4])?;
/// let tail = buffer.slice(8..)?; // in bytes
/// tail.upload(&[30u32, 40])?;
/// assert_eq!(buffer.download::<u32>()?, [1, 2, 30, 40]);
/// # Ok(()) }
/// ```
#[doc(alias = "CUdeviceptr")]
#[derive(Clone)]
pub struct Buffer {
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) range: Range<usize>,
}

impl Buffer {
    pub(crate) fn new(allocation: Arc<Allocation>) -> Self {
        Self { range: 0..allocation.len, allocation }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Where its bytes live.
    pub fn kind(&self) -> MemoryKind {
        self.allocation.kind
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    /// A buffer over some of these bytes.
    ///
    /// # Errors
    ///
    /// `OutOfRange` unless the range is within the buffer.
    pub fn slice(&self, bytes: impl RangeBounds<usize>) -> Result<Buffer> {
        Ok(Self {
            allocation: self.allocation.clone(),
            range: sub_range(&self.range, bytes, "bytes")
                .map_err(|error| self.allocation.blame(error))?,
        })
    }

    /// The device address of its first byte, for other libraries. It is valid while this handle
    /// lives and has not been given to [`dealloca`](crate::Queue::dealloca).
    ///
    /// # Errors
    ///
    /// `FailedPrecondition` before its alloca has finished, or after its dealloca.
    pub fn address(&self) -> Result<u64> {
        Ok(self.allocation.export()? + self.range.start as u64)
    }

    /// Names the whole allocation in errors, traces and [reports of memory](crate::MemoryHolders), which
    /// add up the buffers that have the same label. A label is cut at 256 bytes.
    #[must_use]
    pub fn with_label(self, label: &str) -> Self {
        if self.allocation.label.set(label).get().is_none() {
            self.device().pool(self.kind()).track(&self.allocation);
        }
        self
    }

    /// Attaches `value` to the whole allocation, for as long as it lives. Only the first is kept.
    pub fn set_tag(&self, value: impl std::any::Any + Send + Sync) {
        _ = self.allocation.tag.set(Box::new(value));
    }

    /// The allocation's [tag](Self::set_tag), if it is a `T` and this buffer is the whole allocation.
    pub fn tag<T: std::any::Any>(&self) -> Option<&T> {
        self.allocation.tag.get().filter(|_| self.len() == self.allocation.len)?.downcast_ref()
    }

    /// Declares that a command only reads this buffer, so it may overlap with other readers.
    pub fn read(&self) -> Operand<'_> {
        Operand::from(self).with_access(Access::Read)
    }

    /// Declares that a command writes this buffer, and may read it. That is also the default.
    pub fn write(&self) -> Operand<'_> {
        Operand::new(Target::Buffer(self))
    }

    /// Declares that a command replaces this buffer's contents, and does not depend on them.
    ///
    /// Use it for outputs. It is ordered like [`write`](Self::write), and the command also runs
    /// when the bytes hold the error of earlier work, and clears that error.
    pub fn overwrite(&self) -> Operand<'_> {
        Operand::from(self).with_access(Access::Overwrite)
    }

    /// Declares that a command reads this buffer, for a caller who cannot tell whether it writes
    /// too. It is ordered like [`write`](Self::write), but a failure leaves no error in the bytes.
    pub fn may_write(&self) -> Operand<'_> {
        Operand::from(self).with_access(Access::MayWrite)
    }

    /// Lets kernels and native operations use this buffer from several queues at once, as they do
    /// the pages of a paged cache. This cannot be undone.
    ///
    /// - They no longer wait for other queues' use of it, and other queues do not wait for them.
    /// - The host can upload, download and [shrink](Self::resize) part of it while they run. An access
    ///   to all of it, a mapping, `sleep` and `dealloca` still wait for them.
    /// - Fills, copies and the host's accesses stay ordered among themselves.
    /// - Work that fails leaves no error in its bytes.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let cache = device.allocate(64 << 10)?;
    /// // SAFETY: each request has pages of its own, and moves between queues only by `after`.
    /// unsafe { cache.allow_concurrent_use() }?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if this is only a slice of its allocation.
    ///
    /// # Safety
    ///
    /// While a kernel or a native operation really touches some of its bytes, nothing else writes or
    /// releases those. While one writes some, nothing else reads those.
    pub unsafe fn allow_concurrent_use(&self) -> Result<()> {
        let is_whole = self.len() == self.allocation.len;
        ensure!(is_whole, InvalidArgument, "only a whole buffer can be used concurrently");
        self.allocation.with_usage(|usage| usage.change_rules().is_concurrent = true);
        self.allocation.note_outcome(&self.range, Access::Overwrite, &Ok(()));
        Ok(())
    }

    /// Lends a pinned or managed buffer to the host as a slice, with no copy.
    ///
    /// Until the mapping is dropped, work that touches these bytes is refused.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let buffer = device.allocate_in(hal_core::MemoryKind::Pinned, 8)?;
    /// device.queue(0).fill(&buffer, 7u32).send()?;
    /// assert_eq!(*buffer.map::<u32>()?, [7, 7]); // waits for the fill
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `FailedPrecondition` for device memory, and `InvalidArgument` unless it is a whole number of
    /// aligned `T`s. Otherwise it fails as [any access](Self) does.
    pub fn map<T: Pod>(&self) -> Result<Mapping<'_, T>> {
        Mapping::new(self)
    }

    /// As many zeros as fill the buffer.
    pub(crate) fn room_on_host<T: Pod>(&self) -> Result<Vec<T>> {
        let refuse =
            |()| error!(ResourceExhausted, "the host has no room for {} bytes", self.len());
        bytemuck::try_zeroed_vec(self.count::<T>()?).map_err(refuse)
    }

    /// How many `T`s fill the buffer.
    pub(crate) fn count<T>(&self) -> Result<usize> {
        let (len, size, name) = (self.len(), size_of::<T>(), std::any::type_name::<T>());
        ensure!(
            size > 0 && len.is_multiple_of(size),
            InvalidArgument,
            "a buffer{} of {len} bytes is not a whole number of `{name}`s of {size} bytes",
            self.allocation.label.get()
        );
        Ok(len / size)
    }

    pub(crate) fn check_len(&self, what: &str, host_len: usize) -> Result<()> {
        let len = self.len();
        ensure!(
            host_len == len,
            InvalidArgument,
            "cannot {what} {host_len} bytes with a buffer{} of {len}: slice one to match the other",
            self.allocation.label.get()
        );
        Ok(())
    }
}

/// The part of `whole` that `part`, counted from its start, picks.
pub(crate) fn sub_range(
    whole: &Range<usize>,
    part: impl RangeBounds<usize>,
    units: &str,
) -> Result<Range<usize>> {
    let len = whole.len();
    let start = match part.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match part.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    ensure!(
        start <= end && end <= len,
        OutOfRange,
        "{units} {start}..{end} are not within {len} {units}"
    );
    Ok(whole.start + start..whole.start + end)
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(&format!("Buffer{}", self.allocation.label.get()))
            .field("kind", &self.kind())
            .field("len", &self.len())
            .finish()
    }
}
