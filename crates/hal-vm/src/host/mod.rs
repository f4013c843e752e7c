//! What a program imports: IREE's `hal`, `io_parameters` and `check` modules, on hal-core.
//!
//! Each import is a function of the [`Runtime`] and its arguments, listed in [`imports`]. A model
//! has one queue on each device, so arguments that choose among queues are ignored, as are hints.

mod buffer;
mod channel;
mod check;
mod closure;
mod command_buffer;
mod commands;
mod device;
mod fence;
mod fork;
mod imports;
mod kernel_types;
mod link;
mod mirror;
mod parameters;
mod queue;
mod schedule;
mod view;
mod watch;
mod weight_check;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hal_core::{Channel, Queue, Result, Timepoint};
use hal_weights::Progress;

pub(crate) use self::buffer::{Allocation, Memory};
pub(crate) use self::closure::Closure;
pub(crate) use self::fence::Fence;
use self::link::HostFunction;
pub(crate) use self::schedule::{Points, Schedule};
pub(crate) use self::view::View;
pub use self::watch::Stopper;
use self::watch::Watch;
use self::weight_check::WeightCheck;
use crate::vm::{Args, Host, Instance, Ref, Returned};
use crate::{Module, Parameters};

/// What modules are loaded with.
#[derive(Default)]
pub(crate) struct Options {
    /// One for each device.
    pub(crate) queues: Vec<Queue>,
    pub(crate) parameters: Parameters,
    pub(crate) allow_mismatched_parameters: bool,
    pub(crate) channel: Option<Channel>,
    /// By the names that they are imported under.
    pub(crate) closures: HashMap<String, Closure>,
    pub(crate) loads_plainly: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_in_flight: Option<usize>,
}

/// The state that imports work on: one for each fork. Creating one is `unsafe`, so code that has one
/// may trust its modules' kernels.
pub(crate) struct Runtime {
    pub(crate) schedule: Schedule,
    pub(crate) checks: u64,
    shared: Arc<Shared>,
    /// Present until the modules' initializers have finished.
    loading: Option<Loading>,
    splits: HashMap<channel::Split, Ref>,
    weight_check: WeightCheck,
}

/// What the forks of a model have in common.
struct Shared {
    functions: Vec<HostFunction>,
    /// For each device.
    handles: Vec<device::Handles>,
    parameters: Parameters,
    channel: Ref,
    early_launch: bool,
}

#[derive(Default)]
struct Loading {
    uploads: Vec<Upload>,
    /// Each executable format that the module asked for, and whether the device has it.
    formats: Vec<(String, bool)>,
}

/// Weights on their way to a device.
struct Upload {
    end: Timepoint,
    /// The size of each weight.
    sizes: Vec<u64>,
    progress: Option<Progress>,
}

impl Runtime {
    /// Links `modules`, each of which may import from those before it.
    ///
    /// # Safety
    ///
    /// - Their kernels are sound as they dispatch them.
    pub(crate) unsafe fn link(
        modules: &[Module],
        options: Options,
    ) -> Result<(Self, Vec<Instance>)> {
        let link::Linked { instances, functions } = link::link(modules, &options.closures)?;
        let shared = Arc::new(Shared {
            functions,
            handles: (0..options.queues.len()).map(device::Handles::new).collect(),
            parameters: options.parameters,
            channel: options.channel.map(|channel| Arc::new(channel) as _),
            early_launch: !options.loads_plainly,
        });
        let watch = Watch::new(options.timeout);
        let runtime = Self {
            schedule: Schedule::new(options.queues, watch, options.max_in_flight),
            checks: 0,
            shared,
            loading: Some(Loading::default()),
            splits: HashMap::new(),
            weight_check: WeightCheck::new(options.allow_mismatched_parameters),
        };
        Ok((runtime, instances))
    }

    /// Waits for the initializers' work, and reports the bytes of weights as they arrive.
    pub(crate) fn finish_loading(&mut self, report: &mut dyn FnMut(u64, u64)) -> Result<()> {
        self.weight_check.check_sizes()?;
        let Loading { uploads, .. } = self.loading.take().unwrap_or_default();
        let total = uploads.iter().flat_map(|upload| &upload.sizes).sum();
        let mut done = 0;
        for Upload { end, sizes, progress } in uploads {
            let before = done;
            let end = [end];
            for size in sizes {
                done += size;
                let has_arrived = || progress.as_ref().is_some_and(|it| before + it.done() > done);
                while !has_arrived() && self.schedule.watch.poll(&end, Duration::MAX)?.is_pending()
                {
                }
                report(done, total);
            }
        }
        self.schedule.synchronize()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.weight_check.warnings()
    }
}

impl Host for Runtime {
    fn call(&mut self, function: usize, args: Args<'_>) -> Result<Returned> {
        match &self.shared.functions[function] {
            HostFunction::Native(native) => native(self, args),
            HostFunction::Closure(closure) => closure.call(&mut self.schedule, args),
        }
    }

    fn check_interrupt(&self) -> Result<()> {
        self.schedule.watch.check()
    }
}
