//! Freed blocks, kept for reuse in stream order.
//!
//! Reusing a block costs no driver call, and gives a loop the same addresses on every turn, so its
//! graphs need no re-pointing. It also lets a drop return at once: freeing pinned or managed memory
//! would wait for the whole device.
//!
//! # How it works
//!
//! A block is *used* by a buffer, *pending* behind a dealloca that has not run, or *idle*. Together
//! they stay within the pool's *bound*: twice the most that was ever asked for at once. A request
//! takes the first of these that there is:
//!
//! 1. a block that fits within an eighth;
//! 2. a new block, within the bound;
//! 3. a block of up to twice its size;
//! 4. a new block, in place of the oldest idle ones;
//! 5. for an alloca, another try once a dealloca of its queue has run;
//! 6. a new block.
//!
//! Idle blocks also go when memory [runs out](out_of_memory), and [with age](sweeper). Pinned and managed ones
//! skip step 4, and are left to the sweeper.

mod charge;
mod free_list;
mod holders;
mod out_of_memory;
mod sweeper;

use std::sync::{Arc, Weak};

pub(crate) use self::charge::CountedBytes;
use self::free_list::{FreeList, Key};
pub use self::out_of_memory::retry_after_trim;
use super::{Allocation, MemoryKind, MemoryStats};
use crate::backend::{self, Extent, Memory};
use crate::util::deferred;
use crate::util::log::log;
use crate::util::sync::{Mutex, MutexGuard};
use crate::util::workers::Workers;
use crate::{Device, Error, ErrorKind, Result, Timepoint, ensure, error, trace};

/// The bound is never lower, and this much may stay idle for ever.
const ALWAYS_KEPT: usize = 16 << 20;
/// This much may stay idle, even past the bound, where releasing it would stall every thread.
const KEPT_IF_SLOW: usize = 256 << 20;
/// From this size on, a block that replaces a slightly smaller one gets room to grow.
const LARGE: usize = 1 << 20;

/// The device options `pools` and `memory_limit`.
#[derive(Clone, Copy)]
pub(crate) struct PoolOptions {
    pub(crate) pools: bool,
    pub(crate) memory_limit: usize,
}

pub(crate) struct Pool {
    kind: MemoryKind,
    pub(crate) keeps_blocks: bool,
    /// Whether releasing a block may wait for the device, which only the sweeper and `trim` may do.
    is_slow: bool,
    limit: usize,
    /// Held while blocks are released, so that whoever runs out can wait for their memory.
    releasing: Mutex<()>,
    state: Mutex<State>,
    /// The allocations that have a label or are scratch memory.
    tracked: Mutex<Vec<Weak<Allocation>>>,
    backend: Arc<dyn backend::Device>,
    workers: Arc<Workers>,
}

#[derive(Default)]
struct State {
    free_list: FreeList,
    /// All but `pooled`, which the free_list knows.
    stats: MemoryStats,
    /// The bytes that were asked for, of those that are used, and the most that has been.
    wanted: usize,
    most_wanted: usize,
    /// Bytes that the backend is being asked for.
    ordered: usize,
    blocks_made: u64,
    has_sweeper: bool,
    /// Whether the backend may still hold blocks that were released to it.
    needs_trim: bool,
}

pub(crate) struct Block {
    pub(super) memory: Box<dyn Memory>,
    pub(super) len: usize,
    /// How much of it was asked for.
    wanted: usize,
    id: u64,
    /// Whether no buffer has had it before.
    pub(super) is_new: bool,
}

/// Why an alloca has no block.
pub(crate) enum Shortage {
    /// There may be one after this dealloca.
    Until(Timepoint),
    Final(Error),
}

/// Names a pending block.
pub(crate) struct PendingBlock {
    key: Key,
    dealloca: Timepoint,
}

/// Releases a pending block as it is dropped. Until then an alloca can wait for its memory.
struct Release {
    pool: Arc<Pool>,
    pending: PendingBlock,
}

impl Pool {
    pub(crate) fn new(
        kind: MemoryKind,
        options: PoolOptions,
        backend: &Arc<dyn backend::Device>,
        workers: &Arc<Workers>,
    ) -> Arc<Self> {
        let is_device = kind == MemoryKind::Device;
        let pool = Arc::new(Self {
            kind,
            keeps_blocks: options.pools,
            is_slow: !is_device && !backend.info().is_host,
            limit: if is_device { options.memory_limit } else { usize::MAX },
            releasing: Mutex::default(),
            state: Mutex::default(),
            tracked: Mutex::default(),
            backend: backend.clone(),
            workers: workers.clone(),
        });
        out_of_memory::register(&pool);
        pool
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        let state = self.state.lock();
        MemoryStats { pooled: state.free_list.bytes, ..state.stats }
    }

    /// A block of at least `len > 0` bytes that is usable at once.
    pub(super) fn take_now(self: &Arc<Self>, device: &Device, len: usize) -> Result<Block> {
        self.take(device, len, None).map_err(|shortage| match shortage {
            Shortage::Final(error) => error,
            Shortage::Until(_) => unreachable!("only a queue is told to wait"),
        })
    }

    /// A block of at least `len > 0` bytes, usable at once or else by work issued to `queue` next.
    pub(super) fn take(
        self: &Arc<Self>,
        device: &Device,
        len: usize,
        queue: Option<usize>,
    ) -> Result<Block, Shortage> {
        let wanted = self.round(len);
        let reused = self.state.lock().reuse(wanted, queue);
        let block = reused.map_or_else(|| self.make(wanted, queue), Ok)?;
        trace::memory(device, self.kind, || block.extent(), trace::Change::Allocated);
        Ok(block)
    }

    /// Takes back a block that nothing uses.
    pub(super) fn put(self: &Arc<Self>, device: &Device, block: Block) {
        trace::memory(device, self.kind, || block.extent(), trace::Change::Freed);
        let mut state = self.state.lock();
        state.count_out(block.len, block.wanted);
        if self.keeps_blocks {
            self.make_idle(state, block);
        } else {
            drop(state);
            deferred::drop_or_defer(block);
        }
    }

    /// Takes back a block that nothing will use once `dealloca` has run on `queue`.
    pub(super) fn put_in_order(
        &self,
        device: &Device,
        block: Block,
        queue: usize,
        dealloca: &Timepoint,
    ) -> PendingBlock {
        trace::memory(device, self.kind, || block.extent(), trace::Change::Freed);
        let mut state = self.state.lock();
        state.count_out(block.len, block.wanted);
        let key = state.free_list.put_pending(block, queue, dealloca.clone());
        PendingBlock { key, dealloca: dealloca.clone() }
    }

    /// Makes a block idle, now that its dealloca has run.
    pub(crate) fn dealloca_finished(self: &Arc<Self>, pending: PendingBlock) {
        if !self.keeps_blocks {
            return deferred::drop_or_defer(Release { pool: self.clone(), pending });
        }
        let mut state = self.state.lock();
        if let Some(block) = state.free_list.take_pending(pending.key, &pending.dealloca) {
            self.make_idle(state, block);
        }
    }

    fn make_idle(self: &Arc<Self>, mut state: MutexGuard<'_, State>, block: Block) {
        state.free_list.put_idle(block);
        if state.free_list.bytes > ALWAYS_KEPT && (!self.is_slow || self.is_overfull(&state)) {
            self.start_sweeper(state);
        }
    }

    fn is_overfull(&self, state: &State) -> bool {
        state.is_past_bound() && (!self.is_slow || state.free_list.bytes > KEPT_IF_SLOW)
    }

    /// Releases every idle block.
    pub(crate) fn trim(&self) {
        self.release_while(|_, _| true);
    }

    /// Releases the oldest idle blocks for as long as `should`, given each one's age in ticks.
    fn release_while(&self, should: impl Fn(&State, u32) -> bool) {
        let _releasing = self.releasing.lock();
        let mut state = self.state.lock();
        let mut released = Vec::new();
        while let Some((key, _)) = state.free_list.oldest().filter(|(_, age)| should(&state, *age))
        {
            released.push(state.free_list.take(key));
            state.needs_trim = true;
        }
        drop(state);
        drop(released);
    }

    /// Pinning is slow, so small host blocks come in few sizes.
    fn round(&self, len: usize) -> usize {
        match self.kind {
            MemoryKind::Pinned if len <= 4 << 20 => len.next_power_of_two().max(4096),
            _ => len.checked_next_multiple_of(256).unwrap_or(usize::MAX),
        }
    }

    fn make(self: &Arc<Self>, wanted: usize, queue: Option<usize>) -> Result<Block, Shortage> {
        let mut len = self.state.lock().len_for(wanted, queue);
        let is_past_bound = |state: &State| state.is_past_bound_with(len, wanted);
        if !self.is_slow && is_past_bound(&self.state.lock()) {
            if self.keeps_blocks {
                self.release_while(|state, _| is_past_bound(state));
            }
            let state = self.state.lock();
            let own = queue.and_then(|queue| state.free_list.pending(Some(queue)));
            if let Some(dealloca) = own.filter(|_| is_past_bound(&state)) {
                return Err(Shortage::Until(dealloca));
            }
            self.start_sweeper(state);
        }
        // Noted first: by the time that a try has failed, it may no longer be pending.
        let mut pending = None;
        let mut tries = 0;
        let made = self.obtain(wanted, || {
            pending = pending.take().or_else(|| self.state.lock().free_list.pending(None));
            len = if tries == 0 { len } else { wanted };
            tries += 1;
            self.order(len, wanted, || self.backend.allocate(self.kind, len))
        });
        match (made, pending.filter(|_| queue.is_some())) {
            (Ok(memory), _) => {
                let mut state = self.state.lock();
                state.blocks_made += 1;
                Ok(Block { memory, len, wanted, id: state.blocks_made, is_new: true })
            }
            (Err(error), Some(dealloca)) if error.kind() == ErrorKind::ResourceExhausted => {
                Err(Shortage::Until(dealloca))
            }
            (Err(error), _) => Err(Shortage::Final(self.explain(error))),
        }
    }

    /// Makes `attempt` at getting `len` bytes, and again with idle memory released if it runs out.
    fn obtain<T>(&self, len: usize, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let result = match attempt() {
            Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
                log!(info, "releasing pooled memory after running out", bytes = len);
                self.trim();
                let info = self.backend.info();
                // Other pools keep their blocks if those could not help.
                if len as u64 <= info.memory && self.state.lock().fits(len, self.limit) {
                    self.trim_backend();
                    retry_after_trim(&info.uri, attempt)
                } else {
                    attempt()
                }
            }
            result => result,
        };
        result.map_err(|error| {
            let (kind, used) = (self.kind, self.stats().used);
            error.context(format!(
                "cannot allocate {len} bytes of {kind:?} memory, with {used} in use"
            ))
        })
    }

    /// Counts `len` bytes as used, if they are within the limit and `allocate` gets them.
    fn order<T>(
        &self,
        len: usize,
        wanted: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        ensure!(isize::try_from(len).is_ok(), ResourceExhausted, "no address space is that large");
        let mut state = self.state.lock();
        if !state.fits(len, self.limit) {
            return Err(error!(ResourceExhausted, "that is past memory_limit={}", self.limit));
        }
        // Counted before the backend is asked, so that racing threads cannot pass the limit.
        state.ordered += len;
        drop(state);
        let allocated = allocate();
        let mut state = self.state.lock();
        state.ordered -= len;
        allocated.inspect(|_| state.count_in(len, wanted))
    }
}

impl State {
    /// Steps 1 and 3.
    fn reuse(&mut self, wanted: usize, queue: Option<usize>) -> Option<Block> {
        let within = |slack| self.free_list.find(wanted..=wanted.saturating_add(slack), queue);
        let is_full = || self.is_past_bound_with(self.len_for(wanted, queue), wanted);
        let key = within(wanted / 8).or_else(|| is_full().then(|| within(wanted))?)?;
        let block = Block { wanted, is_new: false, ..self.free_list.take(key) };
        self.count_in(block.len, wanted);
        Some(block)
    }

    /// The size of a new block. Sizes that rise step by step would otherwise miss every time.
    fn len_for(&self, wanted: usize, queue: Option<usize>) -> usize {
        let is_rising = || self.free_list.find(wanted - wanted / 8..=wanted, queue).is_some();
        match wanted >= LARGE && is_rising() {
            true => wanted.saturating_add(wanted / 8) & !255,
            false => wanted,
        }
    }

    fn held(&self) -> usize {
        self.stats.used + self.free_list.bytes + self.ordered
    }

    fn fits(&self, len: usize, limit: usize) -> bool {
        self.held().checked_add(len).is_some_and(|held| held <= limit)
    }

    fn is_past_bound(&self) -> bool {
        self.is_past_bound_with(0, 0)
    }

    /// Whether a new block of `len` bytes, of which `wanted` are asked for, would pass the bound.
    fn is_past_bound_with(&self, len: usize, wanted: usize) -> bool {
        let most_wanted = self.most_wanted.max(self.wanted.saturating_add(wanted));
        self.held().saturating_add(len) > most_wanted.saturating_mul(2).max(ALWAYS_KEPT)
    }

    fn count_in(&mut self, len: usize, wanted: usize) {
        self.wanted += wanted;
        self.most_wanted = self.most_wanted.max(self.wanted);
        self.stats.used += len;
        self.stats.peak = self.stats.peak.max(self.stats.used);
        self.stats.allocations += 1;
    }

    fn count_out(&mut self, len: usize, wanted: usize) {
        self.wanted -= wanted;
        self.stats.used -= len;
        self.stats.allocations -= 1;
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let _releasing = self.pool.releasing.lock();
        let PendingBlock { key, dealloca } = &self.pending;
        let block = self.pool.state.lock().free_list.take_pending(*key, dealloca);
        drop(block);
    }
}

impl Block {
    fn extent(&self) -> Extent {
        Extent { address: self.memory.address(), len: self.len }
    }
}
