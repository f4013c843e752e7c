//! A finished recording.

use std::fmt;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::Recorder;
use super::steps::{self, Step};
use super::table::{Source, Table};
use crate::ir::{self, CommandList, Op, Order, Region};
use crate::memory::{Standing, overlap};
use crate::slow::Slow;
use crate::trace::Zones;
use crate::{Buffer, Channel, Device, MemoryKind, Result, ensure};

/// Dropping more commands and buffers than this is left to a worker.
const QUICK_TO_DROP: usize = 4096;

/// Commands ready to be [submitted](crate::Queue::submit), from [`Recorder::finish`].
///
/// It keeps its buffers, kernels and channels alive. It may be in flight several times at once, on
/// several queues, with different binding tables.
#[derive(Clone)]
pub struct CommandBuffer(pub(crate) Arc<Slow<Recorded>>);

/// The fields drop in order: what the backend built goes before what it refers to.
pub(crate) struct Recorded {
    pub(crate) steps: SmallVec<[Step; 1]>,
    pub(crate) list: Arc<CommandList>,
    pub(crate) table: Table,
    /// The claims on the allocations that a reusable command buffer names directly.
    pub(crate) standing: Option<Standing>,
    /// Its first submission's addresses, of which later ones change only a few.
    pub(crate) first_table: OnceLock<Box<[u64]>>,
    pub(crate) updates: Option<Buffer>,
    /// The bytes of pinned memory that each submission needs for its reports.
    pub(crate) reports_len: usize,
    pub(crate) zones: Option<Zones>,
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
        let standing = list.is_reusable().then(|| {
            let direct =
                table.entries.iter().filter(|it| matches!(it.source, Source::Allocation(_)));
            let touches = direct.filter_map(|entry| entry.touch(&[]));
            Standing::new(touches.map(|(allocation, touch)| (allocation.clone(), touch)).collect())
        });
        let recorded = Recorded {
            steps,
            list,
            table,
            standing,
            first_table: OnceLock::new(),
            updates,
            reports_len,
            zones,
            order,
            channels,
            device,
        };
        Ok(Self(Arc::new(Slow::when(recorded, Recorded::is_slow_to_drop))))
    }
}

fn pin(device: &Device, bytes: &[u8]) -> Result<Buffer> {
    let buffer = device.allocate_in(MemoryKind::Pinned, bytes.len())?;
    buffer.map()?.copy_from_slice(bytes);
    Ok(buffer)
}

impl Recorded {
    /// A reusable one may hold graphs, and a native operation holds the user's code.
    fn is_slow_to_drop(&self) -> bool {
        let is_large = self.list.len() + self.table.entries.len() > QUICK_TO_DROP;
        is_large || self.list.is_reusable() || self.list.has_natives()
    }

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
