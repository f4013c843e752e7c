//! Device memory that is not pooled, but counts like any other.

use crate::backend::{Extent, Memory};
use crate::{Device, MemoryKind, Result, trace};

/// Keeps some bytes in a device's statistics, and against its limit.
pub(crate) struct CountedBytes {
    device: Device,
    extent: Extent,
}

impl CountedBytes {
    /// Gets `len` bytes from `allocate`, with idle memory released if it runs out.
    pub(crate) fn new<M: Memory + ?Sized>(
        device: &Device,
        len: usize,
        allocate: impl Fn() -> Result<Box<M>>,
    ) -> Result<(Box<M>, Self)> {
        let pool = device.pool(MemoryKind::Device);
        let memory = pool
            .obtain(len, || pool.order(len, len, &allocate))
            .map_err(|error| pool.explain(error))?;
        let extent = Extent { address: memory.address(), len };
        trace::memory(device, MemoryKind::Device, || extent, trace::Change::Allocated);
        Ok((memory, Self { device: device.clone(), extent }))
    }
}

impl Drop for CountedBytes {
    fn drop(&mut self) {
        let Self { device, extent } = self;
        trace::memory(device, MemoryKind::Device, || *extent, trace::Change::Freed);
        device.pool(MemoryKind::Device).state.lock().count_out(extent.len, extent.len);
    }
}
