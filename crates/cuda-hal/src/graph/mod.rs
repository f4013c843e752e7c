//! Command buffers as CUDA graphs.
//!
//! Each queue has instances of its own: launches of one instance never overlap, and updating it
//! affects only later launches, so one is enough for any number of submissions in flight.

mod build;
mod capture;
mod instance;
mod node;

use std::sync::{Mutex, PoisonError};

use cuda_driver_sys::CUstream;
use hal_core::backend::{Command, CommandList, Work};
use hal_core::{Result, trace};

use self::instance::Instance;
use crate::driver::{Context, Owned};
use crate::lower::Lowering;

/// How many instances a queue keeps, for tables that cannot be reached by re-pointing.
const KEPT: usize = 8;

/// The graphs of one command buffer.
pub(crate) struct Graphs {
    /// For each entry of the table, the commands that move with it.
    users: Vec<Vec<u32>>,
    /// The entries that native operations use. Their nodes are opaque, so cannot be re-pointed.
    captured: Vec<usize>,
    /// Those, and the entries of fills and copies: all whose memory the driver keeps track of.
    tracked: Vec<usize>,
    /// Each with the address of its stream, least recently used first.
    instances: Mutex<Vec<(usize, Instance)>>,
}

impl Graphs {
    pub(crate) fn new(commands: &CommandList) -> Self {
        let mut users = Vec::<Vec<u32>>::new();
        for index in 0..commands.len() {
            for entry in commands.regions(index).iter().map(|region| region.entry()) {
                users.resize_with(users.len().max(entry + 1), Vec::new);
                users[entry].push(index as u32);
            }
        }
        let used_by = |is_wanted: fn(Command<'_>) -> bool| {
            let is_wanted = |&user: &u32| is_wanted(commands.command(user as usize));
            (0..users.len()).filter(|&entry| users[entry].iter().any(is_wanted)).collect()
        };
        let captured = used_by(|it| matches!(it, Command::Native(_)));
        let tracked = used_by(|it| !matches!(it, Command::Dispatch(_) | Command::Timestamp { .. }));
        Self { users, captured, tracked, instances: Mutex::default() }
    }

    /// Launches `work`. The context must be current.
    ///
    /// # Safety
    ///
    /// `work` is of the commands given to `new`, and its memory stays valid until it has run.
    pub(crate) unsafe fn launch(
        &self,
        work: &Work<'_>,
        stream: &Owned<CUstream>,
        lowering: &mut Lowering,
    ) -> Result<()> {
        let key = stream.raw().addr();
        let instances = || self.instances.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |it: &Instance| {
            it.serial == work.serial
                && self.captured.iter().all(|&entry| it.table[entry] == work.table[entry])
        };
        let (found, evicted) = {
            let mut instances = instances();
            let found = instances.extract_if(.., |(owner, it)| *owner == key && fits(it)).next();
            let full = instances.iter().filter(|(owner, _)| *owner == key).count() >= KEPT;
            (found, instances.extract_if(.., |(owner, _)| full && *owner == key).next())
        };
        drop(evicted); // If it is still running, the driver frees it afterwards.

        let repointed = found.and_then(|(_, it)| self.reuse(it, work, stream.context(), lowering));
        let mut instance =
            repointed.map_or_else(|| build::instantiate(work, stream.context(), lowering), Ok)?;
        let _groups = trace::replaying(work.commands);
        // SAFETY: the instance now points at the memory that the caller keeps valid.
        unsafe { instance.launch(stream) }?;
        instances().push((key, instance));
        Ok(())
    }

    /// Points `it` at the memory of `work`, unless it has to be built again.
    fn reuse(
        &self,
        mut it: Instance,
        work: &Work<'_>,
        context: &Context,
        lowering: &mut Lowering,
    ) -> Option<Instance> {
        let releases = context.releases().hold();
        let tracked = self.tracked.iter().flat_map(|&at| [it.first_table[at], it.table[at]]);
        if releases.has_any(it.releases_seen, tracked) {
            return None;
        }
        it.releases_seen = releases.count;
        // The driver refuses some updates, such as a copy's from device to host memory.
        it.repoint(work, &self.users, lowering).ok().map(|()| it)
    }
}
