//! Bounds on what a damaged file can cost, in memory and in the length of its error.

use hal_core::{Result, ensure, error};

/// The most JSON in one file. It is the safetensors format's own limit.
pub(crate) const MAX_JSON_SIZE: u64 = 100_000_000;
/// The longest name in GGUF or `.irpa`, and the longest description of a tensor in any format.
pub(crate) const MAX_FIELD_SIZE: u64 = 4096;
/// As in NumPy. llama.cpp allows 4, and converters of video models write 5.
const MAX_RANK: usize = 64;
/// Enough for 500,000 tensors. The largest published models have about 140,000.
const MAX_MEMORY: u64 = 256 << 20;
/// Roughly the memory that a tensor or a metadata entry takes, without its name and shape.
const ENTRY_SIZE: u64 = 192;

/// The memory that is left for a checkpoint's tensor list and metadata, over all of its files.
pub(crate) struct Budget(u64);

impl Budget {
    pub(crate) fn new() -> Self {
        Self(MAX_MEMORY)
    }

    /// Call it before allocating `count` items of `size` bytes.
    pub(crate) fn spend(&mut self, count: u64, size: u64) -> Result<()> {
        self.0 = self.0.checked_sub(count.saturating_mul(size)).ok_or_else(|| {
            let limit = MAX_MEMORY >> 20;
            error!(OutOfRange, "its tensor list and metadata would take over {limit} MiB of memory")
        })?;
        Ok(())
    }

    pub(crate) fn spend_bytes(&mut self, size: u64) -> Result<()> {
        self.spend(1, size)
    }

    /// Pays for `count` tensors or metadata entries.
    pub(crate) fn spend_entries(&mut self, count: u64) -> Result<()> {
        self.spend(count, ENTRY_SIZE)
    }

    pub(crate) fn spend_shape(&mut self, rank: usize) -> Result<()> {
        ensure!(rank <= MAX_RANK, OutOfRange, "it has {rank} dimensions, over {MAX_RANK}");
        self.spend(rank as u64, size_of::<usize>() as u64)
    }
}

/// Cuts `text` from a file to a length that fits in an error.
pub(crate) fn shorten(text: &str) -> String {
    match text.char_indices().nth(256) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
