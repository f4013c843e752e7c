//! Command buffers as CUDA graphs.
//!
//! # How it works
//!
//! Each queue has *instances* of its own: launches of one instance never overlap, and updating it
//! affects only later launches, so one is enough for any number of submissions in flight. A
//! submission compares its table with the instance's, and *re-points* the nodes of what differs.
//!
//! | command | its node | re-pointed by |
//! |---|---|---|
//! | dispatch | a kernel, disabled while its grid is empty | new parameters |
//! | fill or copy | the driver's own kind; over a slot, a kernel of ours | new parameters |
//! | loop or branch | a conditional node, and kernels that decide it (`control`) | new parameters |
//! | native operation | a child graph (`child`) if it is over a slot or in a body | another capture |
//! | | otherwise whatever it enqueues, captured *inline* (`capture`) | nothing: another instance |
//!
//! An instance that cannot be re-pointed is built again, in a [`Style`] that avoids the cause.

mod build;
mod capture;
mod child;
mod control;
mod instance;
mod node;
mod sites;

use std::sync::{Mutex, MutexGuard, PoisonError};

use cuda_driver_sys::CUstream;
use hal_core::backend::{Command, CommandList, Native, Work};
use hal_core::{Error, ErrorKind, Result, trace};

use self::instance::{Instance, Outdated};
use self::sites::Sites;
use crate::driver::{Context, Owned};
use crate::exec::lower::Lowering;
use crate::exec::stream::LONG_TRANSFER;
use crate::module::builtins::Builtins;

/// How many instances a queue keeps, and how many captures a child does.
const KEPT: usize = 8;

/// The graphs of one command buffer.
pub(crate) struct Graphs {
    sites: Sites,
    /// Whether the GPU decides anything in it, which hal-core can do instead.
    has_control_flow: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the address of its stream, least recently used first.
    instances: Vec<(usize, Box<Instance>)>,
    style: Style,
    /// The streams on which the driver will not have the GPU decide, and why.
    refusals: Vec<(usize, Error)>,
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
    /// Those over slots that only launch, fill and copy. Any others may need the [one
    /// capture](capture::Inline) that they share inline.
    #[default]
    OverSlots,
    /// After a new instance's child could not be swapped, as when cuBLAS keeps changing kernels.
    None,
    /// After the inline ones had more sets of addresses than a queue keeps instances.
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
        Ok(Self { sites, has_control_flow, state: Mutex::default() })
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
        self.with_instance(work, stream, lowering, |instance| {
            let _groups = trace::replaying(work.commands);
            // SAFETY: the instance now points at the memory that the caller keeps valid.
            unsafe { instance.launch(stream) }
        })
    }

    /// Makes the instance for `work`, and puts it on the GPU. The context must be current.
    pub(crate) fn upload(
        &self,
        work: &Work<'_>,
        stream: &Owned<CUstream>,
        lowering: &mut Lowering,
    ) -> Result<()> {
        self.with_instance(work, stream, lowering, |instance| instance.upload(stream))
    }

    fn with_instance(
        &self,
        work: &Work<'_>,
        stream: &Owned<CUstream>,
        lowering: &mut Lowering,
        enqueue: impl FnOnce(&mut Instance) -> Result<()>,
    ) -> Result<()> {
        let queue = stream.raw().addr();
        let mut instance = match self.reuse(queue, work, lowering)? {
            Some(instance) => instance,
            None => Box::new(self.build(queue, work, stream.context(), lowering)?),
        };
        enqueue(&mut instance)?;
        instance.tidy();
        self.state().instances.push((queue, instance));
        Ok(())
    }

    fn build(
        &self,
        queue: usize,
        work: &Work<'_>,
        context: &Context,
        lowering: &mut Lowering,
    ) -> Result<Instance> {
        let state = self.state();
        if let Some((_, refusal)) = state.refusals.iter().find(|(owner, _)| *owner == queue) {
            return Err(refusal.clone());
        }
        let style = state.style;
        drop(state);
        build::instantiate(work, &self.sites, style, context, lowering).map_err(|error| {
            if !(self.has_control_flow && is_refusal(&error)) {
                return error;
            }
            let refusal = error.with_kind(ErrorKind::Unsupported);
            self.state().refusals.push((queue, refusal.clone()));
            refusal
        })
    }

    /// One of the queue's instances, re-pointed for `work`. Without one, there is room for another.
    fn reuse(
        &self,
        queue: usize,
        work: &Work<'_>,
        lowering: &mut Lowering,
    ) -> Result<Option<Box<Instance>>> {
        let mut state = self.state();
        let Some(mut instance) = state.take(queue, |instance| instance.fits(work)) else {
            let evicted = state.evict(queue);
            drop(state);
            drop(evicted); // If it is still running, the driver frees it afterwards.
            return Ok(None);
        };
        drop(state);
        match instance.repoint(work, &self.sites, lowering)? {
            Ok(()) => return Ok(Some(instance)),
            Err(Outdated::Child) if instance.launches() <= 1 => {
                self.state().style.children = Children::None;
            }
            Err(Outdated::Memory) if instance.launches() <= 1 => {
                self.state().style.kernel_transfers = KernelTransfers::All;
            }
            Err(_) => {}
        }
        Ok(None)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn take(&mut self, queue: usize, fits: impl Fn(&Instance) -> bool) -> Option<Box<Instance>> {
        let place = self.instances.iter().position(|(owner, it)| *owner == queue && fits(it))?;
        Some(self.instances.remove(place).1)
    }

    /// The queue's least recently used instance, if it has as many as it keeps.
    fn evict(&mut self, queue: usize) -> Option<Box<Instance>> {
        if self.instances.iter().filter(|(owner, _)| *owner == queue).count() < KEPT {
            return None;
        }
        self.style.children = Children::All;
        self.take(queue, |_| true)
    }
}

impl Style {
    fn is_kernel(self, transfer: &Command<'_>) -> bool {
        let takes_all = self.kernel_transfers == KernelTransfers::All;
        bound_transfer_len(transfer).is_some_and(|len| takes_all || len < LONG_TRANSFER)
    }

    fn tries_child(self, op: &Native<'_>) -> bool {
        match self.children {
            Children::OverSlots => !op.is_collective && op.operands.iter().any(|it| it.is_bound()),
            Children::None => false,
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
