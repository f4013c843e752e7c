//! A finished recording.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Recorder;
use super::steps::{self, Step};
use super::table::{Source, Table};
use crate::ir::{self, CommandList, Op, Order, Region};
use crate::memory::overlap;
use crate::trace::Zones;
use crate::{Buffer, Channel, Device, MemoryKind, Result, ensure};

/// Commands ready to be [submitted](crate::Queue::submit), from [`Recorder::finish`].
///
/// It keeps its buffers, kernels and channels alive. It may be in flight several times at once, on
/// several queues, with different binding tables.
#[derive(Clone)]
pub struct CommandBuffer(pub(crate) Arc<Recorded>);

/// The fields drop in order: what the backend built goes before what it refers to.
pub(crate) struct Recorded {
    pub(crate) steps: SmallVec<[Step; 1]>,
    pub(crate) list: Arc<CommandList>,
    pub(crate) table: Table,
    pub(crate) updates: Option<Buffer>,
    /// The bytes of pinned memory that each submission needs for its reports.
    pub(crate) reports_len: usize,
    pub(crate) zones: Option<Zones>,
    /// Whether it holds nothing that is slow to drop, and has no zones to report.
    pub(crate) drops_quickly: bool,
    order: Order,
    pub(crate) channels: Vec<Channel>,
    pub(crate) device: Device,
}

impl CommandBuffer {
    pub(super) fn new(recorder: Recorder) -> Result<Self> {
        let Recorder { device, list, table, order, updates, mut reports_len, .. } = recorder;
        list.check_groups_closed()?;
        let mut channels = Vec::new();
        let mut list = ir::collectives::lower(list, &mut channels)?;
        ir::dependencies::link(&mut list, order);
        let mut list = list.finish();
        let zones = Zones::instrument(&mut list, &mut reports_len);
        let updates = (!updates.is_empty()).then(|| pin(&device, &updates)).transpose()?;
        let list = Arc::new(list);
        let steps = steps::split(&device, &list)?;
        let drops_quickly = device.pool(MemoryKind::Device).keeps_blocks
            && zones.is_none()
            && !list.has_natives()
            && table.entries.iter().all(|entry| match &entry.source {
                Source::Allocation(allocation) => allocation.drops_quickly,
                _ => true,
            });
        Ok(Self(Arc::new(Recorded {
            steps,
            list,
            table,
            updates,
            reports_len,
            zones,
            drops_quickly,
            order,
            channels,
            device,
        })))
    }
}

fn pin(device: &Device, bytes: &[u8]) -> Result<Buffer> {
    let buffer = device.allocate_in(MemoryKind::Pinned, bytes.len())?;
    buffer.map()?.copy_from_slice(bytes);
    Ok(buffer)
}

impl Recorded {
    /// Validates a binding table, and says whether its aliasing makes the inferred edges too few.
    pub(crate) fn check_bindings(&self, bindings: &[Buffer]) -> Result<bool> {
        self.table.check_bindings(&self.device, bindings)?;
        if !self.table.aliases(bindings) {
            return Ok(false);
        }
        let locate =
            |region: Region| self.table.entries[region.entry()].locate(bindings, &region.range());
        for index in 0..self.list.len() {
            if let (Op::Copy, &[source, target]) = (self.list.op(index), self.list.regions(index))
                && let Some(((first, from), (second, to))) = locate(source).zip(locate(target))
            {
                ensure!(
                    !(Arc::ptr_eq(first, second) && overlap(&from, &to)),
                    InvalidArgument,
                    "with these bindings, a copy's source {from:?} overlaps its target {to:?}"
                );
            }
        }
        Ok(self.order == Order::Inferred)
    }
}

impl fmt::Debug for CommandBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommandBuffer").field("commands", &self.0.list.len()).finish()
    }
}
