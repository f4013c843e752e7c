//! A driver that runs nothing. It keeps the books on handles, and fails the call it is told to.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cuda_driver_sys::{CUgraphNodeType, CUresult};

use super::profile::{HOPPER, Profile};

/// A function table has no room for state, so there is one fake per process.
pub(crate) fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State::new(None));
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// How many contexts this thread has pushed.
    pub(crate) static PUSHED: Cell<usize> = const { Cell::new(0) };
}

/// Which call fails, counting from 0, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub(crate) call: usize,
    pub(crate) severity: Severity,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Severity {
    /// Later calls work.
    Once,
    /// Later calls fail too, as after a kernel's fault.
    Fatal,
}

pub(crate) struct State {
    pub(crate) fault: Option<Fault>,
    /// Makes the next call of this function the fault.
    pub(crate) fails_next: Option<(&'static str, Severity)>,
    pub(crate) profile: Profile,
    /// The function that the fault has hit.
    pub(crate) failed: Option<&'static str>,
    pub(crate) is_dead: bool,
    /// Copies between its two GPUs succeed but move nothing.
    pub(crate) loses_peer_copies: bool,
    pub(crate) calls: Vec<&'static str>,
    /// Calls that a real driver would have refused or crashed on.
    pub(crate) misuses: Vec<String>,
    /// By handle or address.
    pub(crate) live: BTreeMap<u64, Object>,
    /// Enqueued work whose end the host has not seen.
    pub(crate) running: BTreeSet<usize>,
    /// The dependencies of each graph node. A node's handle is its index plus one.
    pub(crate) nodes: Vec<Vec<usize>>,
    /// The nodes that were updated after instantiation.
    pub(crate) repointed: Vec<usize>,
    /// The streams that are capturing a graph of their own.
    pub(crate) capturing_alone: BTreeSet<u64>,
    /// The kind of node that such a graph turns out to have.
    pub(crate) captured: CUgraphNodeType,
    /// What was last copied to each address of device memory.
    copied: BTreeMap<u64, Vec<u8>>,
    next_handle: u64,
}

pub(crate) struct Object {
    pub(crate) kind: Kind,
    len: u64,
    /// For a stream or an event, the work that precedes its end.
    work: BTreeSet<usize>,
    /// For a stream that is capturing, the nodes that the next one follows.
    pub(crate) capture: Option<Vec<u64>>,
    host: Vec<CacheLine>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Context,
    Stream,
    Event,
    Module,
    Graph,
    GraphExec,
    Pool,
    Memory,
    PoolMemory,
    HostMemory,
    Registration,
    Partition,
    Addresses,
    Pages,
    Mapping,
}

#[derive(Clone)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it is reached by address")] [u8; 64]);

/// What a function needs, and does when it fails.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    /// Needs no current context.
    Anywhere,
    InContext,
    /// Releases something, which it does even as it reports an error.
    Release,
}

impl State {
    pub(crate) const fn new(fault: Option<Fault>) -> Self {
        Self {
            copied: BTreeMap::new(),
            loses_peer_copies: false,
            fault,
            fails_next: None,
            profile: HOPPER,
            failed: None,
            is_dead: false,
            calls: Vec::new(),
            misuses: Vec::new(),
            live: BTreeMap::new(),
            running: BTreeSet::new(),
            nodes: Vec::new(),
            repointed: Vec::new(),
            capturing_alone: BTreeSet::new(),
            captured: CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL,
            next_handle: 0,
        }
    }

    /// Counts a call to `name`, and either fails it or lets `effect` happen.
    pub(crate) fn call(
        &mut self,
        name: &'static str,
        class: Class,
        effect: impl FnOnce(&mut Self),
    ) -> CUresult {
        if let Some((_, severity)) = self.fails_next.take_if(|(function, _)| *function == name) {
            self.fault = Some(Fault { call: self.calls.len(), severity });
        }
        let fault = self.fault.filter(|fault| fault.call == self.calls.len());
        self.calls.push(name);
        if let Some(fault) = fault {
            self.failed = Some(name);
            // This reports only what has killed the context.
            let waits = name == "cuStreamSynchronize";
            self.is_dead = waits || fault.severity == Severity::Fatal;
        }
        let code = match (self.is_dead, fault) {
            (true, _) => CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
            (false, Some(_)) => CUresult::CUDA_ERROR_UNKNOWN,
            (false, None) => CUresult::CUDA_SUCCESS,
        };
        let could_push = !self.is_dead && self.failed != Some("cuCtxPushCurrent");
        if class == Class::InContext && PUSHED.get() == 0 && could_push {
            self.misuse("no context is current");
        }
        if code == CUresult::CUDA_SUCCESS || class == Class::Release {
            effect(self);
        }
        code
    }

    pub(crate) fn misuse(&mut self, what: &str) {
        self.misuses.push(format!("{}: {what}", self.calls.last().unwrap_or(&"")));
    }

    /// Makes an object that covers `len` addresses.
    pub(crate) fn create(&mut self, kind: Kind, len: usize) -> u64 {
        self.next_handle += 1 << 24;
        self.insert(self.next_handle, kind, len)
    }

    /// Makes memory that the host can really use.
    pub(crate) fn create_on_host(&mut self, kind: Kind, len: usize) -> u64 {
        let mut host = vec![CacheLine([0; 64]); len.div_ceil(64)];
        let address = self.insert(host.as_mut_ptr().expose_provenance() as u64, kind, len);
        self.live.entry(address).and_modify(|object| object.host = host);
        address
    }

    pub(crate) fn insert(&mut self, handle: u64, kind: Kind, len: usize) -> u64 {
        let (len, work) = (len as u64, BTreeSet::new());
        self.live.insert(handle, Object { kind, len, work, capture: None, host: Vec::new() });
        handle
    }

    pub(crate) fn get(&mut self, kind: Kind, handle: u64) -> Option<&mut Object> {
        if self.live.get(&handle).is_none_or(|object| object.kind != kind) {
            self.misuse(&format!("{handle:#x} is not a live {kind:?}"));
            return None;
        }
        self.live.get_mut(&handle)
    }

    pub(crate) fn destroy(&mut self, kind: Kind, handle: u64) {
        if self.get(kind, handle).is_some_and(|object| object.capture.is_some()) {
            self.misuse("the stream is still capturing");
        }
        self.live.remove(&handle);
    }

    /// Releases one reference to the primary context of `device`, which stands as its length.
    pub(crate) fn release_context(&mut self, device: i32) {
        let is_it = |object: &Object| object.kind == Kind::Context && object.len == device as u64;
        let context = self.live.iter().find(|(_, object)| is_it(object));
        self.destroy(Kind::Context, context.map_or(0, |(handle, _)| *handle));
        if !self.live.is_empty() && self.live.values().all(|object| object.kind != Kind::Context) {
            self.misuse("objects outlive their context");
        }
    }

    pub(crate) fn check_range(&mut self, address: u64, len: usize) {
        let block = self.live.range(..=address).next_back();
        if block.is_none_or(|(start, object)| address + len as u64 > start + object.len) {
            self.misuse(&format!("{len} bytes at {address:#x} are not allocated"));
        }
    }

    /// Moves the bytes of a copy. Device memory keeps only those of whole copies.
    pub(crate) fn copy(&mut self, target: u64, source: u64, len: usize) {
        self.check_range(source, len);
        self.check_range(target, len);
        let host = |address: u64| {
            let (_, block) = self.live.range(..=address).next_back()?;
            let bytes = std::ptr::slice_from_raw_parts_mut(address as *mut u8, len);
            // SAFETY: the fake's pinned memory is real, and the range has just been checked.
            (matches!(block.kind, Kind::HostMemory | Kind::Registration) && self.misuses.is_empty())
                .then(|| unsafe { &mut *bytes })
        };
        let known = || self.copied.get(&source).filter(|bytes| bytes.len() == len).cloned();
        let Some(bytes) = host(source).map(|bytes| bytes.to_vec()).or_else(known) else { return };
        match host(target) {
            Some(target) => target.copy_from_slice(&bytes),
            None => _ = self.copied.insert(target, bytes),
        }
    }

    /// Puts work on `stream`, or adds it to the graph that the stream is capturing.
    pub(crate) fn enqueue(&mut self, stream: u64) {
        let (work, node) = (self.calls.len(), self.nodes.len() as u64 + 1);
        let Some(stream) = self.get(Kind::Stream, stream) else { return };
        if let Some(last) = &mut stream.capture {
            let after = std::mem::replace(last, vec![node]);
            self.add_node(&after);
        } else {
            stream.work.insert(work);
            self.running.insert(work);
        }
    }

    pub(crate) fn add_node(&mut self, after: &[u64]) -> u64 {
        let after = after.iter().map(|&node| self.node(node)).collect();
        self.nodes.push(after);
        self.nodes.len() as u64
    }

    pub(crate) fn node(&mut self, handle: u64) -> usize {
        if !(1..=self.nodes.len() as u64).contains(&handle) {
            self.misuse(&format!("{handle:#x} is not a node"));
            return 0;
        }
        handle as usize - 1
    }

    pub(crate) fn repoint(&mut self, exec: u64, node: u64) {
        self.get(Kind::GraphExec, exec);
        let node = self.node(node);
        self.repointed.push(node);
    }

    fn work(&mut self, kind: Kind, handle: u64) -> BTreeSet<usize> {
        self.get(kind, handle).map(|object| object.work.clone()).unwrap_or_default()
    }

    pub(crate) fn record(&mut self, event: u64, stream: u64) {
        let work = self.work(Kind::Stream, stream);
        self.get(Kind::Event, event).into_iter().for_each(|event| event.work.clone_from(&work));
    }

    pub(crate) fn wait(&mut self, stream: u64, event: u64) {
        let work = self.work(Kind::Event, event);
        self.get(Kind::Stream, stream).into_iter().for_each(|stream| stream.work.extend(&work));
    }

    /// Work ends as soon as the host asks about a stream or an event behind it.
    pub(crate) fn finish(&mut self, kind: Kind, handle: u64) {
        let work = self.work(kind, handle);
        self.running = &self.running - &work;
    }
}
