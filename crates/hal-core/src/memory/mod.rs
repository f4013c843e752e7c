//! Buffers, the pools behind them, and host access to their bytes.

mod allocation;
mod buffer;
pub(crate) mod claims;
mod failed;
mod growable;
mod host_buffer;
#[cfg(feature = "dlpack")]
mod loan;
mod mapping;
mod pool;
mod scratch;
#[cfg(unix)]
mod sharing;
pub(crate) mod staging;

mod usage;

pub(crate) use allocation::{Allocation, overlap};
pub use buffer::Buffer;
pub(crate) use buffer::sub_range;
pub(crate) use claims::StandingClaims;
pub(crate) use failed::Overwritten;
pub use growable::Contents;
pub use host_buffer::HostBuffer;
#[cfg(feature = "dlpack")]
pub(crate) use loan::Loan;
pub use mapping::Mapping;
pub use pool::retry_after_trim;
pub(crate) use pool::{Pool, Shortage, Ticket};
pub(crate) use scratch::{KeptScratch, QueueScratch, Scratch};
#[cfg(unix)]
pub use sharing::Permission;
pub(crate) use usage::{Touch, Toucher};

/// Where a buffer's bytes live. Commands can use every kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own memory: the fastest for kernels. It cannot be [mapped](Buffer::map).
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
