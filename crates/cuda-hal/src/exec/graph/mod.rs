//! Command buffers as CUDA graphs.
//!
//! # How it works
//!
//! Each queue has *instances* of its own: launches of one instance never overlap, and updating it
//! affects only later launches, so one is enough for any number of submissions in flight. A
//! submission compares its table with the instance's, and *re-points* the nodes of what differs.
//! Values and buffers that recur get instances of their own (`cache`), which need no such update.
//!
//! | command | its node | re-pointed by |
//! |---|---|---|
//! | dispatch | a kernel, disabled while its grid is empty | new parameters |
//! | fill or copy | the driver's own kind; over a slot, a kernel of ours | new parameters |
//! | loop or branch | a conditional node, and kernels that decide it (`control`) | new parameters |
//! | native operation | a child graph (`child`) if it has slots or variables, or is in a body | another capture |
//! | | otherwise whatever it enqueues, captured *inline* (`capture`) | nothing: another instance |
//!
//! An instance that cannot be re-pointed is built again, in a [`Style`] that avoids the cause.

mod build;
mod cache;
mod capture;
mod child;
mod control;
mod instance;
mod node;
mod sites;

use std::sync::Mutex;

use cuda_driver_sys::CUstream;
use hal_core::backend::{Command, CommandList, Native, Work};
use hal_core::{Error, ErrorKind, Result, ensure, trace};

use self::cache::{Cache, Keys, Level};
use self::instance::{Instance, Outdated};
use self::sites::Sites;
use crate::driver::{Context, Owned, lock};
use crate::exec::lower::Lowering;
use crate::exec::stream::LONG_TRANSFER;
use crate::module::builtins::Builtins;

/// After so many builds for inline operations' operands, those become children if they can.
const MAX_INLINE_REBUILDS: u32 = 16;

/// The graphs of one command buffer.
pub(crate) struct Graphs {
    sites: Sites,
    /// Whether the GPU decides anything in it, which hal-core can do instead.
    has_control_flow: bool,
    /// A queue takes its own out while it uses it.
    #[expect(clippy::vec_box, reason = "each is moved twice for every submission")]
    queues: Mutex<Vec<Box<OnQueue>>>,
}

/// What one queue has built.
struct OnQueue {
    /// The address of its stream.
    queue: usize,
    cache: Cache<Box<Instance>>,
    style: Style,
    inline_rebuilds: u32,
    /// Why the driver will not have the GPU decide on this stream.
    refusal: Option<Error>,
}

/// The choices with which the next instance is built.
#[derive(Clone, Copy, Default)]
struct Style {
    kernel_transfers: KernelTransfers,
    children: Children,
}

/// Which fills and copies over slots are kernels. A kernel holds only addresses, so it outlives
/// the [release](crate::driver::Context::releases) of its memory, and takes memory of any kind.
#[derive(Clone, Copy, Default, PartialEq)]
enum KernelTransfers {
    /// Long ones are left to the copy engines.
    #[default]
    Short,
    /// After an instance did not last for a second submission.
    All,
}

/// Which native operations outside bodies are child graphs.
#[derive(Clone, Copy, Default, PartialEq)]
enum Children {
    /// Those with slots or variables that only launch, fill and copy. Any others may need the [one
    /// capture](capture::Inline) that they share inline.
    #[default]
    Changing,
    /// After the inline ones' operands have kept changing.
    All,
}

impl Graphs {
    /// Also loads the kernels that they will need, since that may wait for the GPU.
    pub(crate) fn new(commands: &CommandList, builtins: &Builtins) -> Result<Self> {
        let sites = Sites::of(commands);
        let mut has_control_flow = false;
        for site in 0..sites.len() {
            let command = sites.command(commands, site);
            if matches!(command, Command::Loop(_) | Command::Branch(_)) {
                builtins.decide_and_idle()?;
                has_control_flow = true;
            } else if bound_transfer_len(&command).is_some() {
                builtins.copy_and_fill()?;
            }
        }
        Ok(Self { sites, has_control_flow, queues: Mutex::default() })
    }

    /// Launches `work`. The context must be current. After an error, none of it has started.
    ///
    /// # Safety
    ///
    /// - `work` is of the commands given to `new`.
    /// - Its memory stays valid until it has run.
    pub(crate) unsafe fn launch(
        &self,
        work: &Work<'_>,
        stream: &Owned<CUstream>,
        lowering: &mut Lowering,
    ) -> Result<()> {
        self.on_queue(stream, |own| {
            let keys = self.sites.keys(work);
            let found = own.cache.take(keys);
            self.enqueue(own, keys, found, work, stream.context(), lowering, |instance| {
                let _groups = trace::replaying(work.commands);
                // SAFETY: the instance now points at the memory that the caller keeps valid.
                unsafe { instance.launch(stream) }
            })
        })
    }

    /// Makes an instance for `work`, and puts it on the GPU. The context must be current.
    pub(crate) fn upload(
        &self,
        work: &Work<'_>,
        stream: &Owned<CUstream>,
        lowering: &mut Lowering,
    ) -> Result<()> {
        self.on_queue(stream, |own| {
            let keys = self.sites.keys(work);
            let found = own
                .cache
                .take_own(keys, |instance| self.sites.is_same(instance.table(), work.table));
            self.enqueue(own, keys, found, work, stream.context(), lowering, |instance| {
                instance.upload(stream)
            })
        })
    }

    fn on_queue(
        &self,
        stream: &Owned<CUstream>,
        function: impl FnOnce(&mut OnQueue) -> Result<()>,
    ) -> Result<()> {
        let queue = stream.raw().addr();
        let known = lock(&self.queues).extract_if(.., |own| own.queue == queue).next();
        let mut own = known.unwrap_or_else(|| {
            let cache = Cache::new(self.sites.len(), self.sites.build_cost());
            Box::new(OnQueue {
                queue,
                cache,
                style: Style::default(),
                inline_rebuilds: 0,
                refusal: None,
            })
        });
        let outcome = own.refusal.clone().map_or_else(|| function(&mut own), Err);
        lock(&self.queues).push(own);
        outcome
    }

    /// Re-points the instance that the cache has `found`, or else builds one, and has it enqueued.
    #[expect(clippy::too_many_arguments, reason = "both callers have all of them at hand")]
    fn enqueue(
        &self,
        own: &mut OnQueue,
        keys: Keys,
        (level, found): (Level, Option<Box<Instance>>),
        work: &Work<'_>,
        context: &Context,
        lowering: &mut Lowering,
        enqueue: impl FnOnce(&mut Instance) -> Result<()>,
    ) -> Result<()> {
        let (mut instance, cost) = match found {
            None => (self.build(own, work, context, lowering)?, 0),
            Some(mut instance) => match instance.repoint(work, &self.sites, lowering)? {
                Ok(cost) => (instance, cost),
                Err(outdated) => {
                    own.avoid(outdated, &instance);
                    drop(instance);
                    // Another instance would not outlast its memory either.
                    let cost =
                        if outdated == Outdated::Memory { 0 } else { own.cache.build_cost() };
                    (self.build(own, work, context, lowering)?, cost)
                }
            },
        };
        enqueue(&mut instance)?;
        own.cache.put(keys, level, instance, cost);
        Ok(())
    }

    fn build(
        &self,
        own: &mut OnQueue,
        work: &Work<'_>,
        context: &Context,
        lowering: &mut Lowering,
    ) -> Result<Box<Instance>> {
        let is_buildable = !(self.has_control_flow && context.graveyard().is_full());
        ensure!(is_buildable, Unsupported, "too many graphs are waiting to be destroyed");
        let built = build::instantiate(work, &self.sites, own.style, context, lowering);
        built.map(Box::new).map_err(|error| match self.has_control_flow && is_refusal(&error) {
            true => own.refusal.insert(error.with_kind(ErrorKind::Unsupported)).clone(),
            false => error,
        })
    }
}

impl OnQueue {
    /// Chooses a style in which later instances are less likely to become `outdated` as this one has.
    fn avoid(&mut self, outdated: Outdated, instance: &Instance) {
        match outdated {
            Outdated::Memory if instance.launches() <= 1 => {
                self.style.kernel_transfers = KernelTransfers::All
            }
            Outdated::Inline if self.inline_rebuilds == MAX_INLINE_REBUILDS => {
                self.style.children = Children::All
            }
            Outdated::Inline => self.inline_rebuilds += 1,
            _ => {}
        }
    }
}

impl Style {
    fn is_kernel(self, transfer: &Command<'_>) -> bool {
        let takes_all = self.kernel_transfers == KernelTransfers::All;
        bound_transfer_len(transfer).is_some_and(|len| takes_all || len < LONG_TRANSFER)
    }

    fn tries_child(self, op: &Native<'_>) -> bool {
        match self.children {
            Children::Changing => {
                !op.is_collective
                    && (!op.variables.is_empty() || op.operands.iter().any(|it| it.is_bound()))
            }
            Children::All => true,
        }
    }
}

/// What a body may hold depends on the driver, which only calls the graph invalid. A native
/// operation that finds its own arguments so is no refusal.
fn is_refusal(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::InvalidArgument => error.operation().is_some_and(|it| it.starts_with("cuGraph")),
        kind => kind == ErrorKind::Unsupported,
    }
}

/// The length of `command`, if it is a fill or a copy over a slot.
fn bound_transfer_len(command: &Command<'_>) -> Option<usize> {
    match command {
        Command::Fill { target, .. } if target.is_bound() => Some(target.len()),
        Command::Copy { source, target } if source.is_bound() || target.is_bound() => {
            Some(target.len())
        }
        _ => None,
    }
}
