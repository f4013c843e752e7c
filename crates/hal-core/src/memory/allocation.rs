//! The memory behind buffers.
//!
//! Every submission *claims* the bytes it touches until it is done. Claims are what make the safe
//! API safe: a mapping or a download waits for them, and a dealloca is ordered after them.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;

use super::growable::Growable;
use super::pool::{Block, Ticket};
use super::standing::StandingClaim;
use super::usage::Usage;
use super::{MemoryKind, Shortage, Touch};
use crate::backend::Memory;
use crate::ir::Access;
use crate::schedule::{Admission, HostTask, Need, claim_in_turn};
use crate::slow::Slow;
use crate::sync::Mutex;
use crate::{Device, Result, Timepoint, ensure, error};

pub(crate) struct Allocation {
    pub(crate) kind: MemoryKind,
    pub(crate) len: usize,
    /// 0 when empty, or until the alloca is issued. Its timepoint publishes the value.
    address: AtomicU64,
    /// The end of the alloca that this came from. Every use waits for it.
    alloca: Option<Timepoint>,
    pub(super) usage: Mutex<Usage>,
    pub(super) backing: Mutex<Option<Backing>>,
    pub(crate) device: Device,
}

pub(super) enum Backing {
    Pooled(Block),
    Borrowed(Slow<Borrowed>),
    Growable(Arc<Slow<Growable>>),
}

/// The fields drop in order: the device lets go of the bytes, then their owner does.
pub(super) struct Borrowed {
    memory: Box<dyn Memory>,
    _owner: Box<dyn Send>,
}

impl Allocation {
    pub(super) fn new(
        device: &Device,
        kind: MemoryKind,
        len: usize,
        backing: Option<Backing>,
    ) -> Self {
        Self {
            kind,
            len,
            address: backing.as_ref().map_or(0, |backing| backing.memory().address()).into(),
            alloca: None,
            usage: Mutex::default(),
            backing: Mutex::new(backing),
            device: device.clone(),
        }
    }

    pub(crate) fn pooled(device: &Device, kind: MemoryKind, len: usize) -> Result<Arc<Self>> {
        let block = (len > 0).then(|| device.pool(kind).take_now(device, len)).transpose()?;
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
        Ok(Self::borrowed(device, kind, memory, len, owner))
    }

    /// Memory that lives as long as `owner`.
    pub(crate) fn borrowed(
        device: &Device,
        kind: MemoryKind,
        memory: Box<dyn Memory>,
        len: usize,
        owner: impl Send + 'static,
    ) -> Arc<Self> {
        let borrowed = Slow::new(Borrowed { memory, _owner: Box::new(owner) });
        Arc::new(Self::new(device, kind, len, Some(Backing::Borrowed(borrowed))))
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
        self.usage.lock().rules().check_live()?;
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

    /// Claims bytes for a job, and then keeps the standing claim that `stand` may give.
    pub(super) fn claim_and_stand(
        &self,
        touch: &Touch,
        admission: &mut Admission<'_>,
        stand: impl FnOnce() -> Option<StandingClaim>,
    ) -> Result<()> {
        let mut usage = self.usage.lock();
        usage.check(touch)?;
        usage.claim(touch, admission.done);
        if !self.follow_alloca(admission)
            && let Some(claim) = stand()
        {
            usage.stand(claim);
        }
        Ok(())
    }

    /// Makes a job depend on the alloca, and says so, unless that has succeeded already.
    fn follow_alloca(&self, admission: &mut Admission<'_>) -> bool {
        let unfinished = self.alloca.as_ref().filter(|alloca| alloca.outcome() != Some(Ok(())));
        unfinished.inspect(|&alloca| admission.needs.push(alloca.clone(), Need::Success)).is_some()
    }

    /// Runs `access_bytes` once earlier work that conflicts with it is done.
    pub(super) fn with_host_claim<T>(
        &self,
        range: Range<usize>,
        access: Access,
        access_bytes: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let touch = Touch::all_of(range, access);
        let task = HostTask::new();
        let one_at_a_time = claim_in_turn();
        let mut usage = self.usage.lock();
        usage.check(&touch)?;
        let earlier = usage.claims().conflicts(&touch.range, access);
        usage.claim(&touch, task.end());
        drop(usage);
        drop(one_at_a_time);
        self.wait_for(&earlier, &task)?;
        access_bytes()
    }

    /// Gives the host sole use of some bytes until [`unmap`](Self::unmap), once earlier work is done.
    pub(super) fn map(&self, range: Range<usize>) -> Result<NonNull<u8>> {
        let host = self.backing.lock().as_ref().and_then(|backing| backing.memory().host());
        let host = host.ok_or_else(|| error!(Internal, "the backend gave no host address"))?;
        let mut usage = self.usage.lock();
        usage.check(&Touch::all_of(range.clone(), Access::Write))?;
        let earlier = usage.map(&range);
        drop(usage);
        self.wait_for(&earlier, &HostTask::new()).inspect_err(|_| self.unmap(&range))?;
        // SAFETY: a buffer's range lies within its allocation.
        Ok(unsafe { host.add(range.start) })
    }

    pub(super) fn unmap(&self, range: &Range<usize>) {
        self.usage.lock().unmap(range);
    }

    /// Waits for `claims` to end. Their failure leaves the bytes usable, unless the device is lost.
    pub(super) fn wait_for(&self, claims: &[Timepoint], task: &HostTask) -> Result<()> {
        task.wait_for(self.alloca.as_slice())?;
        self.alloca.iter().try_for_each(Timepoint::wait)?;
        task.wait_for(claims)?;
        self.device.queues().check_not_lost()
    }

    /// Supplies an alloca's memory, in the order of `queue`'s stream.
    pub(crate) fn commit(&self, queue: usize) -> Result<(), Shortage> {
        if self.len > 0 {
            let block = self.device.pool(self.kind).take(&self.device, self.len, Some(queue))?;
            self.address.store(block.memory.address(), Ordering::Relaxed);
            *self.backing.lock() = Some(Backing::Pooled(block));
        }
        Ok(())
    }

    /// Refuses new claims, and orders a dealloca after the existing ones.
    pub(crate) fn begin_dealloca(&self, admission: &mut Admission<'_>) -> Result<()> {
        ensure!(
            self.alloca.is_some(),
            InvalidArgument,
            "the buffer is not from an alloca: drop it instead"
        );
        let mut usage = self.usage.lock();
        usage.rules().check_live()?;
        usage.change_rules().is_deallocated = true;
        usage.claims().each_open(|end| admission.needs.push(end.clone(), Need::Order));
        self.follow_alloca(admission);
        Ok(())
    }

    /// Makes the buffer usable again after a dealloca that never ran.
    pub(crate) fn cancel_dealloca(&self) {
        self.usage.lock().change_rules().is_deallocated = false;
    }

    /// Returns an alloca's memory to its pool, for later work on `queue` alone until `dealloca` ends.
    pub(crate) fn release_in_order(&self, queue: usize, dealloca: &Timepoint) -> Option<Ticket> {
        if self.usage.lock().loans > 0 {
            return None; // The memory goes when the borrower's handle does.
        }
        let Backing::Pooled(block) = self.backing.lock().take()? else { return None };
        Some(self.device.pool(self.kind).put_in_order(&self.device, block, queue, dealloca))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let backing = self.backing.lock().take();
        if let Some(Backing::Pooled(block)) = backing {
            self.device.pool(self.kind).put(&self.device, block);
        }
    }
}

impl Backing {
    pub(super) fn memory(&self) -> &dyn Memory {
        match self {
            Self::Pooled(block) => &*block.memory,
            Self::Borrowed(borrowed) => &*borrowed.memory,
            Self::Growable(growable) => &*growable.addresses,
        }
    }
}

/// Claims all that a job touches, and orders it after earlier conflicts if it asks for that.
pub(crate) fn claim_all<'a>(
    touches: impl Iterator<Item = (&'a Arc<Allocation>, Touch)>,
    admission: &mut Admission<'_>,
) -> Result<()> {
    let mut writes = Vec::new();
    for (allocation, touch) in touches {
        let mut usage = allocation.usage.lock();
        usage.check(&touch)?;
        if admission.follows_conflicts {
            let claims = usage.claims();
            let earlier = claims.conflicts(&touch.range, touch.access);
            for end in earlier.into_iter().filter(|end| !end.is(admission.done)) {
                admission.needs.push(end, Need::StrictOrder);
            }
            if touch.access == Access::Write {
                writes.push((allocation, touch.range.clone(), claims.seen()));
            }
        }
        usage.claim(&touch, admission.done);
        allocation.follow_alloca(admission);
    }
    // Now that it cannot be refused, the job ends only after all that it follows. So each write
    // stands for those that it covers, and the next one has a single claim to follow.
    for (allocation, range, seen) in writes {
        allocation.usage.lock().claims().supersede(&range, seen, admission.done);
    }
    Ok(())
}

/// Whether two ranges share a byte.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
