//! The memory behind buffers, and the ways in which jobs and the host get to use it.

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Poll;

use super::claims::StandingClaim;
use super::failed::FailedBytes;

use super::pool::{Block, PendingBlock};
use super::usage::Usage;
use super::{MemoryKind, Shortage, Touch};
use crate::backend::Memory;
use crate::ir::Access;
use crate::schedule::{Admission, HostTask, Need, Stage};
use crate::util::deferred::DeferredDrop;
use crate::util::name::SharedName;
use crate::util::sync::Mutex;
use crate::{Device, Error, Result, Timepoint, ensure, error};

pub(crate) struct Allocation {
    pub(crate) kind: MemoryKind,
    pub(crate) len: usize,
    pub(crate) is_token: bool,
    /// 0 when empty, or until the alloca is issued. Its timepoint publishes the value.
    address: AtomicU64,
    /// The end of the alloca that this came from. Every use waits for it.
    alloca: Option<Timepoint>,
    pub(crate) usage: Mutex<Usage>,
    /// If not, it refuses no touch. It is read and written under its device's lock.
    is_restricted: AtomicBool,
    pub(super) failed: FailedBytes,
    pub(crate) backing: Mutex<Option<Backing>>,
    pub(crate) device: Device,
    pub(crate) label: SharedName,
    /// Whether it is a queue's scratch memory.
    pub(super) is_scratch: AtomicBool,
    pub(crate) tag: std::sync::OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

pub(crate) enum Backing {
    Pooled(Block),
    Borrowed(DeferredDrop<Borrowed>),
    Unpooled(Arc<dyn Unpooled>),
}

/// Growable or shareable memory, which the code that made it downcasts.
pub(crate) trait Unpooled: Any + Send + Sync {
    fn memory(&self) -> &dyn Memory;
}

/// The fields drop in order: the device lets go of the bytes, then their owner does.
pub(crate) struct Borrowed {
    memory: Box<dyn Memory>,
    _owner: Box<dyn Send>,
}

impl Allocation {
    pub(crate) fn new(
        device: &Device,
        kind: MemoryKind,
        len: usize,
        backing: Option<Backing>,
    ) -> Self {
        Self {
            kind,
            len,
            address: backing.as_ref().map_or(0, |backing| backing.memory().address()).into(),
            is_token: false,
            alloca: None,
            usage: Mutex::default(),
            is_restricted: AtomicBool::new(false),
            failed: FailedBytes::default(),
            backing: Mutex::new(backing),
            device: device.clone(),
            label: SharedName::default(),
            is_scratch: AtomicBool::new(false),
            tag: std::sync::OnceLock::new(),
        }
    }

    pub(crate) fn pooled(device: &Device, kind: MemoryKind, len: usize) -> Result<Arc<Self>> {
        let block = (len > 0).then(|| device.pool(kind).take_now(device, len)).transpose()?;
        Ok(Arc::new(Self::new(device, kind, len, block.map(Backing::Pooled))))
    }

    /// One byte with no memory behind it. It stands for something that is no buffer, and the
    /// submissions of all command buffers that name it run one at a time.
    pub(crate) fn token(device: &Device) -> Arc<Self> {
        let mut token = Self::new(device, MemoryKind::Device, 1, None);
        token.is_token = true;
        Arc::new(token)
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
        let borrowed = DeferredDrop::new(Borrowed { memory, _owner: Box::new(owner) });
        Arc::new(Self::new(device, kind, len, Some(Backing::Borrowed(borrowed))))
    }

    /// The same bytes with no claims on them, for work done under a claim that the caller holds.
    pub(crate) fn alias(&self) -> Arc<Self> {
        let alias = Self::new(&self.device, self.kind, self.len, None);
        alias.address.store(self.address(), Ordering::Relaxed);
        Arc::new(alias)
    }

    /// Says that `error` is about this memory, if it has a label.
    pub(crate) fn blame(&self, error: Error) -> Error {
        self.label.get().blame("buffer", error)
    }

    /// The bytes of its pool's count that it stands for.
    pub(super) fn held_bytes(&self) -> usize {
        let rules = self.usage.lock().rules();
        match &*self.backing.lock() {
            Some(Backing::Pooled(block)) => block.len,
            Some(Backing::Unpooled(_)) if !rules.is_asleep => rules.backed.unwrap_or(self.len),
            _ => 0,
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.address.load(Ordering::Relaxed)
    }

    #[cfg(any(unix, feature = "dlpack"))]
    pub(crate) fn make_read_only(&self) {
        self.with_usage(|usage| usage.change_rules().is_read_only = true);
    }

    /// Its backing, if that is a `T`.
    pub(crate) fn unpooled<T: Unpooled>(&self) -> Option<Arc<T>> {
        let Some(Backing::Unpooled(unpooled)) = &*self.backing.lock() else { return None };
        (unpooled.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Whether memory that has just been allocated holds zeros already.
    pub(crate) fn starts_zeroed(&self) -> bool {
        match &*self.backing.lock() {
            Some(Backing::Pooled(block)) => block.is_new && block.memory.starts_zeroed(),
            other => other.is_none(),
        }
    }

    /// The address, for code outside the scheduler's ordering.
    pub(crate) fn export(&self) -> Result<u64> {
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

    /// Refuses a job that may not make `touch`, and has it follow the alloca.
    pub(crate) fn admit(&self, touch: &Touch, job: &mut Admission<'_>) -> Result<()> {
        if self.is_restricted.load(Ordering::Relaxed) {
            self.usage.lock().check(touch).map_err(|error| self.blame(error))?;
        }
        self.follow_alloca(job);
        Ok(())
    }

    /// Claims `touch` for a job that was admitted. Returns whether it has kept the `standing` claim.
    pub(crate) fn claim(
        &self,
        touch: &Touch,
        stage: Stage,
        job: &mut Admission<'_>,
        standing: Option<StandingClaim>,
    ) -> bool {
        let standing = standing.filter(|_| self.unfinished_alloca().is_none());
        self.usage.lock().claim(touch, stage, job, standing)
    }

    fn follow_alloca(&self, job: &mut Admission<'_>) {
        self.unfinished_alloca().inspect(|&alloca| job.needs.push(alloca.clone(), Need::Success));
    }

    fn unfinished_alloca(&self) -> Option<&Timepoint> {
        self.alloca.as_ref().filter(|alloca| alloca.outcome() != Some(Ok(())))
    }

    /// Looks at or changes its usage, at a moment when no job is being admitted.
    pub(crate) fn with_usage<T>(&self, function: impl FnOnce(&mut Usage) -> T) -> T {
        let _admissions = self.device.state().lock();
        let mut usage = self.usage.lock();
        let result = function(&mut usage);
        self.is_restricted.store(usage.is_restricted(), Ordering::Relaxed);
        result
    }

    /// Runs `access_bytes` on the host, once earlier work that conflicts with it is done.
    pub(crate) fn with_host_claim(
        &self,
        range: Range<usize>,
        access: Access,
        access_bytes: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let touch = Touch::all_of(range, access);
        // Jobs will follow the host's claim, so it must not be made while it depends on a parked one.
        let parked = self.with_usage(|usage| {
            usage.check(&touch).map_err(|error| self.blame(error))?;
            let is_whole = usage.rules().is_concurrent && touch.range.len() == self.len;
            Ok::<_, Error>(if is_whole { usage.users() } else { usage.parked_conflicts(&touch) })
        })?;
        let task = HostTask::new();
        self.wait_for(&parked, &task)?;
        let earlier = self.with_usage(|usage| {
            usage.check(&touch).map(|()| usage.claim_for_host(&touch, task.end()))
        })?;
        self.wait_for(&earlier, &task)?;
        if access != Access::Overwrite {
            self.check_contents(&touch.range)?;
        }
        let outcome = access_bytes();
        self.note_outcome(&touch.range, access, &outcome);
        outcome
    }

    /// Gives the host sole use of some bytes until [`unmap`](Self::unmap), once earlier work is done.
    pub(crate) fn map(&self, range: Range<usize>) -> Result<NonNull<u8>> {
        let host = self.backing.lock().as_ref().and_then(|backing| backing.memory().host());
        let host = host.ok_or_else(|| error!(Internal, "the backend gave no host address"))?;
        let touch = Touch::all_of(range.clone(), Access::Write);
        let earlier = self
            .with_usage(|usage| usage.check(&touch).map(|()| usage.map(&range)))
            .map_err(|error| self.blame(error))?;
        let ready = self.wait_for(&earlier, &HostTask::new());
        ready.and_then(|()| self.check_contents(&range)).inspect_err(|_| self.unmap(&range))?;
        // SAFETY: a buffer's range lies within its allocation.
        Ok(unsafe { host.add(range.start) })
    }

    pub(crate) fn unmap(&self, range: &Range<usize>) {
        self.with_usage(|usage| usage.unmap(range));
    }

    /// Waits for the alloca to succeed, and for `claims` to end in any way but the loss of the device.
    pub(crate) fn wait_for(&self, claims: &[Timepoint], task: &HostTask) -> Result<()> {
        task.wait_for(self.alloca.as_slice())?;
        self.alloca.iter().try_for_each(Timepoint::wait)?;
        task.wait_for(claims)?;
        self.device.state().check()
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
        self.is_restricted.store(true, Ordering::Relaxed);
        usage.deallocate().into_iter().for_each(|end| admission.needs.push(end, Need::Order));
        self.follow_alloca(admission);
        Ok(())
    }

    /// Makes the buffer usable again after a dealloca that never ran.
    pub(crate) fn cancel_dealloca(&self) {
        self.with_usage(|usage| usage.change_rules().is_deallocated = false);
    }

    /// Returns an alloca's memory to its pool, for later work on `queue` alone until `dealloca` ends.
    pub(crate) fn release_in_order(
        &self,
        queue: usize,
        dealloca: &Timepoint,
    ) -> Option<PendingBlock> {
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
    pub(crate) fn memory(&self) -> &dyn Memory {
        match self {
            Self::Pooled(block) => &*block.memory,
            Self::Borrowed(borrowed) => &*borrowed.memory,
            Self::Unpooled(unpooled) => unpooled.memory(),
        }
    }
}

/// Whether two ranges share a byte.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
