//! The memory behind buffers, and the record of who is using it.
//!
//! Every submission *claims* the bytes it touches until it is done. Claims are what make the safe
//! API safe: a mapping or a download waits for them, and a dealloca is ordered after them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;

use smallvec::SmallVec;

use super::pool::Block;
use super::{MemoryKind, Shortage};
use crate::backend::Memory;
use crate::ir::Access;
use crate::schedule::{Dependencies, Need};
use crate::sync::Mutex;
use crate::{Device, Result, Timepoint, ensure, error};

pub(crate) struct Allocation {
    pub(crate) kind: MemoryKind,
    pub(crate) len: usize,
    /// Whether dropping it only returns a block to a pool.
    pub(crate) drops_quickly: bool,
    /// 0 when empty, or until the alloca is issued. Its timepoint publishes the value.
    address: AtomicU64,
    /// The end of the alloca that this came from. Every use waits for it.
    alloca: Option<Timepoint>,
    state: Mutex<State>,
    pub(crate) device: Device,
}

#[derive(Default)]
struct State {
    backing: Option<Backing>,
    /// Finished claims are dropped when the list is full.
    claims: SmallVec<[Claim; 4]>,
    mapped: Vec<Range<usize>>,
    deallocated: bool,
}

enum Backing {
    Pooled(Block),
    /// The fields drop in order: the device lets go of the bytes, then their owner does.
    Borrowed {
        memory: Box<dyn Memory>,
        _owner: Box<dyn Send>,
    },
}

struct Claim {
    range: Range<usize>,
    access: Access,
    until: Timepoint,
}

impl Allocation {
    fn new(device: &Device, kind: MemoryKind, len: usize, backing: Option<Backing>) -> Self {
        let address = backing.as_ref().map_or(0, |backing| backing.memory().address()).into();
        let drops_quickly =
            device.pool(kind).keeps_blocks && !matches!(backing, Some(Backing::Borrowed { .. }));
        let state = Mutex::new(State { backing, ..State::default() });
        Self { kind, len, drops_quickly, address, alloca: None, state, device: device.clone() }
    }

    pub(crate) fn pooled(device: &Device, kind: MemoryKind, len: usize) -> Result<Arc<Self>> {
        let block = (len > 0).then(|| device.pool(kind).take(device, len, None)).transpose();
        let block = block.map_err(|shortage| shortage.error)?;
        Ok(Arc::new(Self::new(device, kind, len, block.map(Backing::Pooled))))
    }

    /// Device memory that [`commit`](Self::commit) will supply before `alloca` is reached.
    pub(crate) fn transient(device: &Device, len: usize, alloca: Timepoint) -> Arc<Self> {
        let mut allocation = Self::new(device, MemoryKind::Device, len, None);
        allocation.alloca = Some(alloca);
        Arc::new(allocation)
    }

    /// # Safety
    ///
    /// The bytes are valid, and touched only through this allocation, until `owner` is dropped.
    pub(crate) unsafe fn imported(
        device: &Device,
        kind: MemoryKind,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Arc<Self>> {
        if len == 0 {
            return Self::pooled(device, kind, 0);
        }
        let fits = address != 0 && address.checked_add(len as u64).is_some();
        ensure!(fits, InvalidArgument, "cannot import {len} bytes at address {address:#x}");
        // SAFETY: `owner` is dropped only after the memory.
        let memory = unsafe { device.backend().import(kind, address, len) }?;
        let backing = Backing::Borrowed { memory, _owner: Box::new(owner) };
        Ok(Arc::new(Self::new(device, kind, len, Some(backing))))
    }

    /// Device memory that lives as long as `owner`.
    pub(crate) fn borrowed(
        device: &Device,
        memory: Box<dyn Memory>,
        len: usize,
        owner: impl Send + 'static,
    ) -> Arc<Self> {
        let backing = Backing::Borrowed { memory, _owner: Box::new(owner) };
        Arc::new(Self::new(device, MemoryKind::Device, len, Some(backing)))
    }

    /// The same bytes with no claims on them, for work done under a claim that the caller holds.
    pub(super) fn alias(&self) -> Arc<Self> {
        let alias = Self::new(&self.device, self.kind, self.len, None);
        alias.address.store(self.address(), Ordering::Relaxed);
        Arc::new(alias)
    }

    pub(crate) fn address(&self) -> u64 {
        self.address.load(Ordering::Relaxed)
    }

    /// The address, for code outside the scheduler's ordering.
    pub(super) fn export(&self) -> Result<u64> {
        self.state.lock().check_live()?;
        match self.alloca.as_ref().map_or(Poll::Ready(Ok(())), Timepoint::query) {
            Poll::Ready(outcome) => outcome.map(|()| self.address()),
            Poll::Pending => {
                Err(error!(FailedPrecondition, "the buffer's alloca has not finished"))
            }
        }
    }

    /// Whether `offset` gives an aligned address. An alloca's address is aligned to all we ask.
    pub(crate) fn is_aligned(&self, offset: usize, alignment: u32) -> bool {
        (self.address() + offset as u64).is_multiple_of(alignment.into())
    }

    /// Claims `range` for a job until `done`.
    pub(crate) fn claim(
        &self,
        range: Range<usize>,
        access: Access,
        done: &Timepoint,
        waits: &mut Dependencies,
    ) -> Result<()> {
        let mut state = self.state.lock();
        state.check_usable(&range)?;
        state.push(Claim { range, access, until: done.clone() });
        self.wait_for_alloca(waits);
        Ok(())
    }

    /// Runs `access_bytes` once earlier work that conflicts with it is done.
    pub(super) fn with_host_claim<T>(
        &self,
        range: Range<usize>,
        access: Access,
        access_bytes: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let done = Timepoint::new();
        let earlier = {
            let mut state = self.state.lock();
            state.check_usable(&range)?;
            let earlier = state.conflicts(&range, access);
            state.push(Claim { range, access, until: done.clone() });
            earlier
        };
        let result = self.wait_for(&earlier).and_then(|()| access_bytes());
        done.settle(&Ok(()));
        result
    }

    /// Gives the host sole use of `range` until [`unmap`](Self::unmap), once earlier work is done.
    pub(super) fn map(&self, range: Range<usize>) -> Result<NonNull<u8>> {
        let (host, earlier) = {
            let mut state = self.state.lock();
            let host = state.backing.as_ref().and_then(|backing| backing.memory().host());
            let host = host.ok_or_else(|| error!(Internal, "the backend gave no host address"))?;
            state.check_usable(&range)?;
            state.mapped.push(range.clone());
            (host, state.conflicts(&range, Access::Write))
        };
        self.wait_for(&earlier).inspect_err(|_| self.unmap(&range))?;
        // SAFETY: a buffer's range lies within its allocation.
        Ok(unsafe { host.add(range.start) })
    }

    pub(super) fn unmap(&self, range: &Range<usize>) {
        self.state.lock().mapped.retain(|mapped| mapped != range);
    }

    /// Supplies an alloca's memory, in the order of `queue`'s stream.
    pub(crate) fn commit(&self, queue: usize) -> Result<(), Shortage> {
        if self.len > 0 {
            let block = self.device.pool(self.kind).take(&self.device, self.len, Some(queue))?;
            self.address.store(block.memory.address(), Ordering::Relaxed);
            self.state.lock().backing = Some(Backing::Pooled(block));
        }
        Ok(())
    }

    /// Refuses new claims, and orders a dealloca after the existing ones.
    pub(crate) fn begin_dealloca(&self, waits: &mut Dependencies) -> Result<()> {
        ensure!(
            self.alloca.is_some(),
            InvalidArgument,
            "the buffer is not from an alloca: drop it instead"
        );
        let mut state = self.state.lock();
        state.check_live()?;
        state.deallocated = true;
        // Newest first: a held job watches the first open one, and the rest usually end sooner.
        let open = state.claims.iter().rev().filter(|claim| claim.is_open());
        waits.extend(open.map(|claim| (claim.until.clone(), Need::Order)));
        self.wait_for_alloca(waits);
        Ok(())
    }

    /// Makes the buffer usable again after a dealloca that never ran.
    pub(crate) fn cancel_dealloca(&self) {
        self.state.lock().deallocated = false;
    }

    /// Returns the memory to its pool, for use after `after` has run on its queue.
    pub(crate) fn release(&self, after: Option<(usize, Timepoint)>) {
        let backing = self.state.lock().backing.take();
        if let Some(Backing::Pooled(block)) = backing {
            self.device.pool(self.kind).put(&self.device, block, after);
        }
    }

    fn wait_for_alloca(&self, waits: &mut Dependencies) {
        let unfinished = self.alloca.iter().filter(|alloca| alloca.outcome() != Some(Ok(())));
        waits.extend(unfinished.map(|alloca| (alloca.clone(), Need::Success)));
    }

    /// Waits for `claims` to end. Their failure leaves the bytes usable, unless the device is lost.
    fn wait_for(&self, claims: &[Timepoint]) -> Result<()> {
        self.alloca.iter().try_for_each(Timepoint::wait)?;
        claims.iter().for_each(|claim| _ = claim.wait());
        self.device.scheduler(0).check_not_lost()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.release(None);
    }
}

impl State {
    fn check_live(&self) -> Result<()> {
        ensure!(!self.deallocated, FailedPrecondition, "the buffer was given to dealloca");
        Ok(())
    }

    fn check_usable(&self, range: &Range<usize>) -> Result<()> {
        if let Some(mapped) = self.mapped.iter().find(|mapped| overlap(mapped, range)) {
            return Err(error!(
                FailedPrecondition,
                "bytes {mapped:?} of the buffer are mapped: drop the mapping first"
            ));
        }
        self.check_live()
    }

    fn push(&mut self, claim: Claim) {
        if self.claims.len() == self.claims.capacity() {
            self.claims.retain(|claim| claim.is_open());
            self.claims.reserve(self.claims.len()); // Keeps these sweeps amortized.
        }
        self.claims.push(claim);
    }

    fn conflicts(&self, range: &Range<usize>, access: Access) -> Vec<Timepoint> {
        let conflicting = self.claims.iter().filter(|claim| {
            claim.access.max(access) == Access::Write
                && overlap(&claim.range, range)
                && claim.is_open()
        });
        conflicting.map(|claim| claim.until.clone()).collect()
    }
}

impl Claim {
    fn is_open(&self) -> bool {
        self.until.outcome().is_none()
    }
}

impl Backing {
    fn memory(&self) -> &dyn Memory {
        match self {
            Self::Pooled(Block { memory, .. }) | Self::Borrowed { memory, .. } => &**memory,
        }
    }
}

/// Whether two ranges share a byte.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
