//! An instantiated graph, and re-pointing it at another table.

use cuda_driver_sys::{CUgraph, CUgraphExec, CUgraphNode, CUstream};
use hal_core::Result;
use hal_core::backend::{Command, Work};
use smallvec::SmallVec;

use super::child::Child;
use super::control::{Handle, Moment};
use super::node::{Transfer, Updater};
use super::sites::Sites;
use crate::driver::{Owned, Watch, call, get};
use crate::exec::lower::{self, Lowering};

pub(super) struct Instance {
    exec: Owned<CUgraphExec>,
    /// Updates name their nodes by this graph's handles.
    _graph: Owned<CUgraph>,
    parts: Parts,
    /// What the nodes hold.
    table: Vec<u64>,
    serial: bool,
    /// On each tracked entry's address now, and then on its first, which the driver checks updates
    /// against.
    watch: Watch,
    launches: u64,
    /// The sites that were last re-pointed.
    stale: Vec<u32>,
}

// SAFETY: a graph may move between threads, and `&mut self` keeps it on one at a time.
unsafe impl Send for Instance {}

/// What building a graph has made besides the graph.
#[derive(Default)]
pub(super) struct Parts {
    /// One for each site.
    pub(super) nodes: Vec<Node>,
    /// The entries that inline operations use, which cannot be re-pointed.
    pub(super) inline: Vec<usize>,
    /// The entries whose memory the driver may keep track of.
    pub(super) tracked: Vec<usize>,
    /// The stream on which children are captured, if there are any.
    pub(super) capturing: Option<Owned<CUstream>>,
}

/// What re-pointing one command updates.
pub(super) enum Node {
    Nothing,
    Kernel { node: CUgraphNode, is_empty: bool },
    Transfer(CUgraphNode),
    Child(Box<Child>),
    Deciders(Handle, Vec<(Moment, CUgraphNode)>),
}

/// Why an instance cannot be re-pointed.
pub(super) enum Outdated {
    /// Some was released, or the driver refused other memory, as it does the host's for the GPU's.
    Memory,
    Child,
    Kernel,
}

impl Instance {
    /// Instantiates the `graph` that was built for `work`.
    pub(super) fn new(graph: Owned<CUgraph>, mut parts: Parts, work: &Work<'_>) -> Result<Self> {
        let context = graph.context();
        let api = context.api();
        // SAFETY: the graph is complete, and the handle is new.
        let exec = unsafe {
            let raw = get!(api, cuGraphInstantiateWithFlags(graph.raw(), 0))?;
            Owned::new(context, raw, api.cuGraphExecDestroy)
        };
        for node in &parts.nodes {
            if let &Node::Kernel { node, is_empty: true } = node {
                // SAFETY: it is the graph's node.
                unsafe { Updater::new(&exec, node) }.disable()?;
            }
        }
        for entries in [&mut parts.inline, &mut parts.tracked] {
            entries.sort_unstable();
            entries.dedup();
        }
        let tracked = parts.tracked.iter().map(|&entry| work.table[entry]);
        Ok(Self {
            exec,
            watch: context.releases().watch(tracked.clone().chain(tracked)),
            _graph: graph,
            parts,
            table: work.table.to_vec(),
            serial: work.serial,
            launches: 0,
            stale: Vec::new(),
        })
    }

    pub(super) fn launches(&self) -> u64 {
        self.launches
    }

    /// Whether all that differs in `work` is of the kind that can be re-pointed.
    pub(super) fn fits(&self, work: &Work<'_>) -> bool {
        self.serial == work.serial
            && self.parts.inline.iter().all(|&entry| self.table[entry] == work.table[entry])
    }

    /// Updates the nodes whose entries differ in `work`. After either error it must not be launched.
    pub(super) fn repoint(
        &mut self,
        work: &Work<'_>,
        sites: &Sites,
        lowering: &mut Lowering,
    ) -> Result<Result<(), Outdated>> {
        self.stale.clear();
        if self.watch.is_released() {
            return Ok(Err(Outdated::Memory));
        } else if self.table == work.table {
            return Ok(Ok(()));
        }
        let changed: SmallVec<[usize; 8]> =
            (0..self.table.len()).filter(|&entry| self.table[entry] != work.table[entry]).collect();
        self.stale.extend(changed.iter().flat_map(|&entry| sites.users(entry)));
        self.stale.sort_unstable();
        self.stale.dedup();
        for place in 0..self.stale.len() {
            let site = self.stale[place] as usize;
            let command = sites.command(work.commands, site);
            let updated = self.update(site, &command, work, lowering);
            if let Err(outdated) = updated.map_err(|error| lower::blame(&command, error))? {
                return Ok(Err(outdated));
            }
            work.counters.count_repoint();
        }
        for entry in changed {
            self.table[entry] = work.table[entry];
            if let Ok(index) = self.parts.tracked.binary_search(&entry) {
                self.watch.replace(index, work.table[entry]);
            }
        }
        Ok(Ok(()))
    }

    fn update(
        &mut self,
        site: usize,
        command: &Command<'_>,
        work: &Work<'_>,
        lowering: &mut Lowering,
    ) -> Result<Result<(), Outdated>> {
        // SAFETY: all of the parts' nodes are the graph's.
        let updater = |node| unsafe { Updater::new(&self.exec, node) };
        Ok(match (&mut self.parts.nodes[site], command) {
            (Node::Kernel { node, is_empty }, _) => {
                let launch = lowering.kernel(command, work.table)?;
                let node = updater(*node);
                match (std::mem::replace(is_empty, launch.is_empty), launch.is_empty) {
                    (false, false) => node.set_kernel(&launch),
                    (true, false) => node.set_kernel(&launch).and_then(|()| node.enable()),
                    (false, true) => node.disable(),
                    (true, true) => Ok(()),
                }
                .map_err(|_| Outdated::Kernel)
            }
            (Node::Transfer(node), _) => {
                let transfer = Transfer::of(command, work.table)?;
                // SAFETY: its entries are watched.
                let set = || unsafe { updater(*node).set_transfer(&transfer) };
                self.watch.unless_released(set).and_then(Result::ok).ok_or(Outdated::Memory)
            }
            (Node::Child(child), Command::Native(op)) => {
                let node = updater(child.node);
                let stream = self.parts.capturing.as_ref().expect("the first capture made it");
                let graph = child.graph_for(op, work, stream)?;
                // SAFETY: if it has fills or copies, its entries are watched.
                match self.watch.unless_released(|| unsafe { node.set_child(graph) }) {
                    Some(set) => set.map_err(|_| Outdated::Child),
                    None => Err(Outdated::Memory),
                }
            }
            (Node::Deciders(handle, deciders), _) => {
                for &(moment, node) in &*deciders {
                    let launch = handle.decider(command, moment, work.table, lowering)?;
                    if updater(node).set_kernel(&launch).is_err() {
                        return Ok(Err(Outdated::Kernel));
                    }
                }
                Ok(())
            }
            (Node::Nothing | Node::Child(_), _) => Ok(()),
        })
    }

    /// # Safety
    ///
    /// The memory in its table stays valid until the launch has run.
    pub(super) unsafe fn launch(&mut self, stream: &Owned<CUstream>) -> Result<()> {
        self.launches += 1;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        unsafe { call!(stream.context().api(), cuGraphLaunch(self.exec.raw(), stream.raw())) }
    }

    pub(super) fn upload(&self, stream: &Owned<CUstream>) -> Result<()> {
        // SAFETY: the handles are live, and nothing runs.
        unsafe { call!(stream.context().api(), cuGraphUpload(self.exec.raw(), stream.raw())) }
    }

    /// Frees what re-pointing has left over, which can wait until the GPU has its work.
    pub(super) fn tidy(&mut self) {
        for &site in &self.stale {
            if let Node::Child(child) = &mut self.parts.nodes[site as usize] {
                child.forget_oldest();
            }
        }
    }
}
