//! Who holds a pool's memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::Pool;
use crate::info::Bytes;
use crate::memory::Allocation;
use crate::{Error, ErrorKind, LabelledMemory, MemoryHolders, MemoryKind};

const MAX_LABELS: usize = 16;

impl Pool {
    /// Has reports count `allocation` apart, as one with a label or as scratch memory.
    pub(in crate::memory) fn track(&self, allocation: &Arc<Allocation>) {
        let mut tracked = self.tracked.lock();
        if tracked.len() == tracked.capacity() {
            tracked.retain(|it| it.strong_count() > 0);
            let live = tracked.len();
            tracked.reserve(live);
        }
        tracked.push(Arc::downgrade(allocation));
    }

    /// It asks nothing of the driver.
    pub(crate) fn holders(&self) -> MemoryHolders {
        let tracked = self.tracked.lock().clone();
        let (mut scratch, mut labels) = (0, HashMap::new());
        for allocation in tracked.iter().filter_map(Weak::upgrade) {
            let bytes = allocation.held_bytes() as u64;
            if allocation.is_scratch.load(Relaxed) {
                scratch += bytes;
            } else if let Some(label) = allocation.label.get().to_owned().filter(|_| bytes > 0) {
                let entry = labels.entry(label.clone()).or_insert(LabelledMemory {
                    label,
                    buffers: 0,
                    bytes: 0,
                });
                (entry.buffers, entry.bytes) = (entry.buffers + 1, entry.bytes + bytes);
            }
        }
        let mut labels: Vec<_> = labels.into_values().collect();
        labels.sort_by(|a, b| (Reverse(a.bytes), &a.label).cmp(&(Reverse(b.bytes), &b.label)));
        labels.truncate(MAX_LABELS);
        let stats = self.stats();
        let graphs = if self.kind == MemoryKind::Device { self.backend.graph_memory() } else { 0 };
        let buffers = (stats.used as u64).saturating_sub(scratch);
        MemoryHolders { buffers, labels, scratch, pooled: stats.pooled as u64, graphs }
    }

    /// Adds the holders to an error of running out.
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::ResourceExhausted {
            return error;
        }
        error.with_note(|| {
            let (holders, total) = (self.holders(), self.backend.info().memory);
            let free = self.backend.available_memory().ok().flatten().filter(|_| self.kind == MemoryKind::Device);
            let rest = free.map(|free| {
                let [others, free, total] = [total.saturating_sub(free + holders.total()), free, total].map(Bytes);
                format!("; loaded code, other libraries and other processes hold {others}; {free} of {total} is free")
            });
            format!("this device holds: {holders}{}", rest.unwrap_or_default())
        })
    }
}
