//! Buffers, the pools behind them, and who may touch their bytes when.

mod allocation;
mod array;
mod buffer;
pub(crate) mod claims;
mod failed;
mod mapping;
mod operand;
mod pool;
mod scratch;
mod usage;

pub(crate) use allocation::{Allocation, Backing, Unpooled, overlap};
pub use array::{Array, ArraySlot, AsBuffer, Holds};
pub use buffer::Buffer;
pub(crate) use buffer::sub_range;
pub(crate) use claims::StandingClaims;
pub(crate) use failed::Overwritten;
pub use mapping::Mapping;
pub(crate) use operand::Target;
pub use operand::{Operand, Slot};
pub use pool::retry_after_trim;
pub(crate) use pool::{CountedBytes, PendingBlock, Pool, PoolOptions, Shortage};
pub(crate) use scratch::{KeptScratch, QueueScratch, Scratch};
pub(crate) use usage::{Touch, Toucher};

use crate::{MemoryKind, MemoryStats};
