//! The graphs that segments are launched as.
//!
//! A graph is chosen by the identity and the order of all its kernels, and only arguments and grids
//! are patched. `cuGraphExecUpdate` would also change kernels, but then it may give wrong results.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash, Hasher};

use cuda_hal::Context;
use cuda_hal::sys::{CUgraphNode, CUstream};
use hal_core::Result;
use hal_core::trace::{self, Activity};

use super::driver::{self, Executable, Graph, Owned, call};
use crate::Counters;
use crate::plan::{Kernels, Map, Segment, Set, members};

/// The most graphs, and the most kernels in them, that it keeps.
const GRAPH_LIMIT: usize = 1024;
const KERNEL_LIMIT: usize = 32 * 1024;
/// The most graphs with the same kernels. A model's layers have a graph each, so that their weights
/// need no patching; a long loop takes them in turn.
const COPY_LIMIT: u32 = 64;

#[derive(Default)]
pub(super) struct Cache {
    /// By the hash of their kernels, and by which such segment of a step they are for.
    graphs: Map<(u64, u32), Cached>,
    /// How many segments with each hash this step has had.
    seen: Map<u64, u32>,
    kernels: usize,
    clock: u64,
}

struct Cached {
    executable: Executable,
    /// It names the executable's nodes.
    _graph: Graph,
    handles: Vec<usize>,
    /// What the executable does now.
    kernels: Kernels,
    waits: Vec<Set>,
    last_use: u64,
}

impl Cache {
    /// Puts `segment` on `stream`.
    ///
    /// # Safety
    ///
    /// This is its place in the order of the stream, and the context is current.
    pub(super) unsafe fn launch(
        &mut self,
        context: &Context,
        segment: Segment,
        stream: CUstream,
        counters: &mut Counters,
    ) -> Result<()> {
        let (kernels, waits) = segment.into_ordered();
        let key = self.key(&kernels, &waits);
        self.clock += 1;
        match self.graphs.get_mut(&key).and_then(|it| it.patch(context, &kernels, &waits)) {
            Some(patched) => counters.patched += patched,
            None => {
                self.remove(key);
                self.make_room(kernels.len());
            }
        }
        let cached = match self.graphs.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let Ok(cached) = Cached::build(context, &kernels, waits) else {
                    counters.count_eager("a graph could not be built");
                    // SAFETY: the caller's contract is the same.
                    let launch = |kernel| unsafe { driver::launch(context, kernel, stream) };
                    return kernels.iter().try_for_each(launch);
                };
                counters.built += 1;
                self.kernels += kernels.len();
                entry.insert(cached)
            }
        };
        counters.launches += 1;
        counters.kernels += kernels.len() as u64;
        // SAFETY: the graph now does what the segment does.
        let launched = unsafe { call!(context, cuGraphLaunch(cached.executable.raw, stream)) };
        (cached.kernels, cached.last_use) = (kernels, self.clock);
        launched
    }

    fn key(&mut self, kernels: &Kernels, waits: &[Set]) -> (u64, u32) {
        let mut hasher = self.seen.hasher().build_hasher();
        kernels.iter().for_each(|kernel| kernel.code.hash(&mut hasher));
        waits.hash(&mut hasher);
        let hash = hasher.finish();
        if self.seen.len() > GRAPH_LIMIT {
            self.seen.clear();
        }
        let copy = self.seen.entry(hash).and_modify(|n| *n = (*n + 1) % COPY_LIMIT).or_default();
        (hash, *copy)
    }

    /// Drops the least recently used graphs until one of `kernels` fits.
    fn make_room(&mut self, kernels: usize) {
        while (self.graphs.len() >= GRAPH_LIMIT || self.kernels + kernels > KERNEL_LIMIT)
            && let Some((&oldest, _)) = self.graphs.iter().min_by_key(|(_, it)| it.last_use)
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, key: (u64, u32)) {
        self.kernels -= self.graphs.remove(&key).map_or(0, |cached| cached.handles.len());
    }

    pub(super) fn end_step(&mut self) {
        self.seen.clear();
    }

    /// How many graphs it holds, and how many kernels.
    pub(super) fn size(&self) -> (usize, usize) {
        (self.graphs.len(), self.kernels)
    }
}

impl Cached {
    /// It has yet to be given `kernels`.
    fn build(context: &Context, kernels: &Kernels, waits: Vec<Set>) -> Result<Self> {
        let _span = trace::span(Activity::Instantiate);
        let mut handles = Vec::new();
        // SAFETY: the graph and its nodes are ours, and the driver copies a node's parameters.
        unsafe {
            let destroy = context.api().cuGraphDestroy;
            let graph = Owned::new(context, destroy, |raw| call!(context, cuGraphCreate(raw, 0)))?;
            for (kernel, &waits) in kernels.iter().zip(&waits) {
                let after: Vec<_> = members(waits).map(|n| handles[n] as CUgraphNode).collect();
                let mut node = std::ptr::null_mut();
                driver::with_params(kernel, |params| {
                    let (after, count) = (after.as_ptr(), after.len());
                    call!(context, cuGraphAddKernelNode(&mut node, graph.raw, after, count, params))
                })?;
                for it in driver::attributes(kernel.code) {
                    call!(context, cuGraphKernelNodeSetAttribute(node, it.id, &it.value))?;
                }
                handles.push(node as usize);
            }
            let executable = driver::instantiate(context, graph.raw)?;
            let kernels = Kernels::default();
            Ok(Self { executable, _graph: graph, handles, kernels, waits, last_use: 0 })
        }
    }

    /// Makes later launches do what `kernels` do, and returns how many it had to patch. After `None`
    /// the graph is of no use.
    fn patch(&mut self, context: &Context, kernels: &Kernels, waits: &[Set]) -> Option<u64> {
        (waits == self.waits).then_some(())?;
        let mut patched = 0;
        for ((new, old), &node) in kernels.iter().zip(self.kernels.iter()).zip(&self.handles) {
            (new.code == old.code).then_some(())?;
            if (new.grid, new.args) != (old.grid, old.args) {
                let (graph, node) = (self.executable.raw, node as CUgraphNode);
                // SAFETY: the node is of this graph, and the driver copies its parameters.
                let set = |params: &_| unsafe {
                    call!(context, cuGraphExecKernelNodeSetParams(graph, node, params))
                };
                driver::with_params(new, set).ok()?;
                patched += 1;
            }
        }
        Some(patched)
    }
}
