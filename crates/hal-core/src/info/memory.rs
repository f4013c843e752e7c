//! The kinds of memory, and how much of each is in use.

/// Where a buffer's bytes live. Commands can use every kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own memory: the fastest for kernels. It cannot be [mapped](crate::Buffer::map).
    Device,
    /// Host memory that the device copies to and from at full speed, for upload and readback.
    Pinned,
    /// Memory whose pages move to whichever side touches them.
    Managed,
}

impl MemoryKind {
    pub(crate) const ALL: [Self; 3] = [Self::Device, Self::Pinned, Self::Managed];
}

/// How much memory of one kind a device holds. Sizes include rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct MemoryStats {
    /// Bytes in buffers.
    pub used: usize,
    /// The most that `used` has been.
    pub peak: usize,
    /// Bytes kept for reuse.
    pub pooled: usize,
    /// How many blocks make up `used`.
    pub allocations: usize,
}

/// What a process may do with a buffer that it [imports](crate::Device::import_shared).
#[cfg(unix)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Permission {
    /// Work that would write it is refused, and the device itself does not let it be written.
    ReadOnly,
    /// As with any buffer.
    ReadWrite,
}
