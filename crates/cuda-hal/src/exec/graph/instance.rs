//! An instantiated graph, and re-pointing it at another table.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use cuda_driver_sys::{CUgraph, CUgraphExec, CUgraphNode, CUstream};
use hal_core::Result;
use hal_core::backend::{Command, Work};
use smallvec::SmallVec;

use super::cache::{self, Cost};
use super::capture;
use super::child::Outline;
use super::control::{Handle, Moment};
use super::node::{Transfer, Updater};
use super::sites::Sites;
use crate::driver::{Owned, Watch, call, get};
use crate::exec::lower::{self, Lowering};

pub(super) struct Instance {
    exec: Exec,
    parts: Parts,
    /// What the nodes hold.
    table: Vec<u64>,
    serial: bool,
    /// On each tracked entry's address now, and then on its first, which the driver checks updates
    /// against.
    watch: Watch,
    launches: u64,
    /// Whether a grid has been changed, which slows every later replay.
    is_reshaped: bool,
}

struct Exec {
    /// With the graph by whose handles updates name their nodes. Taken only by `drop`.
    handles: Option<(Owned<CUgraphExec>, Owned<CUgraph>)>,
    nodes: usize,
    has_conditionals: bool,
}

impl Deref for Exec {
    type Target = Owned<CUgraphExec>;

    fn deref(&self) -> &Self::Target {
        &self.handles.as_ref().expect("only `drop` takes them").0
    }
}

impl Drop for Exec {
    fn drop(&mut self) {
        let context = self.context().clone();
        context.graph_nodes().fetch_sub(self.nodes, Relaxed);
        if self.has_conditionals {
            context.graveyard().bury(self.handles.take());
        }
    }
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
    /// It is disabled while it has no grid.
    Kernel {
        node: CUgraphNode,
        grid: Option<[u32; 3]>,
    },
    Transfer(CUgraphNode),
    Child(CUgraphNode, Outline),
    Deciders(Handle, Vec<(Moment, CUgraphNode)>),
}

/// Why an instance cannot be re-pointed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outdated {
    /// Some was released, or the driver refused other memory, as it does the host's for the GPU's.
    Memory,
    /// An inline operation has other operands.
    Inline,
    /// The driver, or a child's outline, does not allow the update. Or slots have begun or ceased to alias.
    Refused,
}

impl Instance {
    /// Instantiates the `graph` that was built for `work`.
    pub(super) fn new(graph: Owned<CUgraph>, mut parts: Parts, work: &Work<'_>) -> Result<Self> {
        let context = &graph.context().clone();
        let api = context.api();
        // SAFETY: the graph is complete, and the handle is new.
        let exec = unsafe {
            let raw = get!(api, cuGraphInstantiateWithFlags(graph.raw(), 0))?;
            Owned::new(context, raw, api.cuGraphExecDestroy)
        };
        let has_conditionals = parts.nodes.iter().any(|node| matches!(node, Node::Deciders(..)));
        let exec =
            Exec { handles: Some((exec, graph)), nodes: parts.nodes.len(), has_conditionals };
        context.graph_nodes().fetch_add(exec.nodes, Relaxed);
        for node in &parts.nodes {
            if let &Node::Kernel { node, grid: None } = node {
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
            parts,
            table: work.table.to_vec(),
            serial: work.serial,
            launches: 0,
            is_reshaped: false,
        })
    }

    pub(super) fn launches(&self) -> u64 {
        self.launches
    }

    pub(super) fn table(&self) -> &[u64] {
        &self.table
    }

    /// Updates the nodes whose entries differ in `work`, and returns what this submission loses beside
    /// one with a new instance at hand. After either error it must not be launched.
    pub(super) fn repoint(
        &mut self,
        work: &Work<'_>,
        sites: &Sites,
        lowering: &mut Lowering,
    ) -> Result<Result<Cost, Outdated>> {
        let mut cost = if self.is_reshaped { sites.len() * cache::SLOWER_REPLAY } else { 0 };
        if self.watch.is_released() {
            return Ok(Err(Outdated::Memory));
        } else if self.serial != work.serial {
            return Ok(Err(Outdated::Refused));
        } else if self.table == work.table {
            return Ok(Ok(cost));
        }
        let has_changed = |entry: &usize| self.table[*entry] != work.table[*entry];
        if self.parts.inline.iter().any(has_changed) {
            return Ok(Err(Outdated::Inline));
        }
        let changed: SmallVec<[usize; 8]> = (0..self.table.len()).filter(has_changed).collect();
        let mut stale: SmallVec<[u32; 32]> =
            changed.iter().flat_map(|&entry| sites.users(entry)).copied().collect();
        stale.sort_unstable();
        stale.dedup();
        for site in stale.into_iter().map(|site| site as usize) {
            let command = sites.command(work.commands, site);
            let updated = self.update(site, &command, work, lowering);
            match updated.map_err(|error| lower::blame(&command, error))? {
                Ok(more) => cost += more,
                outdated => return Ok(outdated),
            }
            work.counters.count_repoint();
        }
        for entry in changed {
            self.table[entry] = work.table[entry];
            if let Ok(index) = self.parts.tracked.binary_search(&entry) {
                self.watch.replace(index, work.table[entry]);
            }
        }
        Ok(Ok(cost))
    }

    fn update(
        &mut self,
        site: usize,
        command: &Command<'_>,
        work: &Work<'_>,
        lowering: &mut Lowering,
    ) -> Result<Result<Cost, Outdated>> {
        // SAFETY: all of the parts' nodes are the graph's.
        let updater = |node| unsafe { Updater::new(&self.exec, node) };
        let mut cost = cache::NEW_ARGUMENTS;
        let updated = match (&mut self.parts.nodes[site], command) {
            (Node::Kernel { node, grid }, _) => {
                let launch = lowering.kernel(command, work.table)?;
                let (node, old) = (updater(*node), std::mem::replace(grid, launch.grid()));
                if old != *grid {
                    (cost, self.is_reshaped) = (cache::NEW_GRID, true);
                }
                match (old, grid) {
                    (Some(_), Some(_)) => node.set_kernel(&launch),
                    (None, Some(_)) => node.set_kernel(&launch).and_then(|()| node.enable()),
                    (Some(_), None) => node.disable(),
                    (None, None) => Ok(()),
                }
                .map_err(|_| Outdated::Refused)
            }
            (Node::Transfer(node), _) => {
                let transfer = Transfer::of(command, work.table)?;
                // SAFETY: its entries are watched.
                let set = || unsafe { updater(*node).set_transfer(&transfer) };
                self.watch.unless_released(set).and_then(Result::ok).ok_or(Outdated::Memory)
            }
            (Node::Child(node, outline), Command::Native(op)) => {
                let stream = self.parts.capturing.as_ref().expect("the first capture made it");
                let graph = capture::alone(op, work, stream)?;
                if Outline::of(&graph)? != *outline {
                    return Ok(Err(Outdated::Refused));
                }
                cost = cache::CAPTURE;
                // SAFETY: if it has fills or copies, its entries are watched.
                match self.watch.unless_released(|| unsafe { updater(*node).set_child(&graph) }) {
                    Some(set) => set.map_err(|_| Outdated::Refused),
                    None => Err(Outdated::Memory),
                }
            }
            (Node::Deciders(handle, deciders), _) => {
                for &(moment, node) in &*deciders {
                    let launch = handle.decider(command, moment, work.table, lowering)?;
                    if updater(node).set_kernel(&launch).is_err() {
                        return Ok(Err(Outdated::Refused));
                    }
                }
                Ok(())
            }
            (Node::Nothing | Node::Child(..), _) => Ok(()),
        };
        Ok(updated.map(|()| cost))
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
}
