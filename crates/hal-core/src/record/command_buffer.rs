//! A finished recording.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::footprint::Footprint;
use super::steps::{self, REPORT, Steps};
use super::table::{Source, Table};
use super::{Assignment, Recorder, Values};
use crate::backend::Counters;
use crate::ir::graphviz::Graphviz;
use crate::ir::{self, CommandList, Order, VariableGrids};
use crate::memory::KeptScratch;
use crate::trace::{Names, Zones};
use crate::util::deferred::DeferredDrop;
use crate::{Buffer, CommandStats, Device, MemoryKind, Result};

/// Dropping more commands and buffers than this is left to a worker.
const QUICK_TO_DROP: usize = 4096;

/// Commands ready to be [submitted](crate::Queue::submit), from [`Recorder::finish`].
///
/// It keeps its buffers, kernels and channels alive. It may be in flight several times at once, on
/// several queues, with different binding tables.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let mut rec = device.record_reusable();
/// let target = rec.slot(4);
/// rec.fill(target, 7u32)?;
/// let commands = rec.finish()?;
///
/// for queue in 0..2 {
///     let buffer = device.allocate(4)?;
///     device.queue(queue).submit(&commands).bind([&buffer]).send()?;
///     assert_eq!(buffer.download::<u32>()?, [7]);
/// }
/// # Ok(()) }
/// ```
#[doc(alias = "CUgraph", alias = "CUgraphExec")]
#[derive(Clone)]
pub struct CommandBuffer(pub(crate) Arc<DeferredDrop<Recorded>>);

/// The fields drop in order: what the backend built goes before what it refers to.
pub(crate) struct Recorded {
    pub(crate) steps: Steps,
    /// The commands with their edges, but with no timestamps and in one piece.
    pub(super) list: Arc<CommandList>,
    /// The commands as they were recorded, if they have collectives. A parent gathers those anew.
    unlowered: Option<Box<CommandList>>,
    pub(crate) table: Table,
    variable_grids: Option<Box<VariableGrids>>,
    pub(crate) footprint: Footprint,
    /// Its first submission's table, of which later ones change only a few entries.
    pub(crate) first_table: OnceLock<Box<[u64]>>,
    pub(crate) updates: Option<Buffer>,
    pub(crate) scratch: KeptScratch,
    /// The bytes of pinned memory that each submission needs for its reports.
    pub(crate) reports_len: usize,
    pub(crate) zones: Option<Zones>,
    pub(crate) counters: Counters,
    /// These two include the bodies.
    pub(crate) command_count: usize,
    pub(crate) has_natives: bool,
    order: Order,
    pub(crate) channels: Vec<Arc<dyn ir::Channel>>,
    pub(crate) device: Device,
}

impl CommandBuffer {
    pub(super) fn new(recorder: Recorder) -> Result<Self> {
        recorder.check_complete()?;
        let order = recorder.order();
        let Recorder { device, list, table, updates, label, .. } = recorder;
        let mut list = list.finish();
        let unlowered = list.has_collectives().then(|| Box::new(list.clone()));
        let mut channels = Vec::new();
        ir::collectives::lower(&mut list, &mut channels)?;
        ir::dependencies::link(&mut list, order);
        let list = Arc::new(list);

        let of_entry = &|entry: usize| match &table.entries[entry].source {
            Source::Allocation(allocation) => allocation.label.get().to_owned(),
            _ => None,
        };
        let (zones, timed) =
            Zones::instrument(&list, REPORT.len, Names { whole: &label, of_entry }).unzip();
        let steps = steps::cut(&device, &timed.map_or_else(|| list.clone(), Arc::new))?;
        let reports_len = match &zones {
            Some(zones) => zones.reports_len(),
            None if steps.len() > 1 => REPORT.len,
            None => 0,
        };
        let recorded = Recorded {
            steps,
            variable_grids: VariableGrids::of(&list),
            footprint: Footprint::of(&list, &table),
            first_table: OnceLock::new(),
            updates: (!updates.is_empty()).then(|| pin(&device, &updates)).transpose()?,
            scratch: KeptScratch::new(table.scratch_len()),
            reports_len,
            zones,
            counters: Counters::new(label),
            command_count: list.command_count(),
            has_natives: list.has_natives(),
            list,
            unlowered,
            table,
            order,
            channels,
            device,
        };
        if recorded.variable_grids.is_some() && !recorded.table.has_variables() {
            // Its children's variables were all given values.
            recorded.check_assignments(&[])?;
        }
        Ok(Self(Arc::new(DeferredDrop::when(recorded, Recorded::is_slow_to_drop))))
    }

    /// How often its submissions have taken each slow path so far.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// # let step = device.record_reusable().finish()?;
    /// device.queue(0).prepare(&step).send()?.wait()?;
    /// let prepared = step.stats();
    /// device.queue(0).submit(&step).send()?.wait()?;
    /// assert_eq!(step.stats(), prepared); // a plain replay
    /// # Ok(()) }
    /// ```
    pub fn stats(&self) -> CommandStats {
        self.0.counters.read()
    }

    /// Its commands, and the order that was inferred between them, as text for Graphviz's `dot`.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let mut rec = device.record();
    /// let (a, b) = (rec.slot(4), rec.slot(4));
    /// rec.fill(a, 7u32)?;
    /// rec.copy(a, b)?;
    /// assert!(rec.finish()?.graphviz().contains("c0 -> c1"));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuGraphDebugDotPrint")]
    pub fn graphviz(&self) -> String {
        Graphviz(&self.0.list).to_string()
    }
}

fn pin(device: &Device, bytes: &[u8]) -> Result<Buffer> {
    let buffer = device.allocate_uninit_in(MemoryKind::Pinned, bytes.len())?;
    buffer.map()?.copy_from_slice(bytes);
    Ok(buffer)
}

impl Recorded {
    /// A reusable one may hold graphs, as may one with steps, and a native operation holds the
    /// user's code.
    fn is_slow_to_drop(&self) -> bool {
        let is_large = self.command_count + self.table.entries.len() > QUICK_TO_DROP;
        is_large || self.list.is_reusable() || self.steps.len() > 1 || self.has_natives
    }

    /// The commands for a parent to copy.
    pub(super) fn as_child(&self) -> &CommandList {
        self.unlowered.as_deref().unwrap_or(&self.list)
    }

    /// Validates a binding table, and says whether its aliasing makes the inferred edges too few.
    pub(crate) fn check_bindings(&self, bindings: &[Buffer]) -> Result<bool> {
        self.table.check_bindings(&self.device, bindings)?;
        if !self.footprint.aliases(bindings) {
            return Ok(false);
        }
        let locate =
            |region| self.locate(region, bindings).map(|(it, bytes)| (Arc::as_ptr(it), bytes));
        self.list.check_apart(&locate).map_err(|error| error.context("with these bindings"))?;
        Ok(self.order == Order::Inferred)
    }

    /// Validates one submission's variables, and the grids that they make. It returns their values,
    /// and a hash of those grids.
    pub(crate) fn check_assignments(&self, assignments: &[Assignment]) -> Result<(Values, u64)> {
        let values = self.table.values(assignments)?;
        let grids = self
            .variable_grids
            .as_ref()
            .map(|it| it.check(|entry| self.table.value(entry, &values)));
        Ok((values, grids.unwrap_or(Ok(0))?))
    }
}

impl fmt::Debug for CommandBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(&format!("CommandBuffer{}", self.0.counters.label))
            .field("commands", &self.0.list.len())
            .finish()
    }
}
