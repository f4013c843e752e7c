//! One dispatch as a kernel sees it, and the sharing of its workgroups between threads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use hal_core::backend::{self, Dispatch, Extent};
use hal_core::{DeviceInfo, KernelInfo, Occupancy, Result, ScalarKind};
use smallvec::SmallVec;

use crate::execute::catch;
use crate::memory::Zeroed;
use crate::workers::Workers;

/// Threads claim workgroups in runs of one part in this many of their share of what is left: long
/// runs first for locality and little contention, short ones last so that they finish together.
const RUNS_PER_SHARE: u64 = 4;

/// A dispatch with its addresses known.
pub(crate) struct Launch<'a> {
    pub(crate) grid: [u32; 3],
    pub(crate) workgroup_size: [u32; 3],
    pub(crate) shared_memory: u32,
    pub(crate) arguments: SmallVec<[Argument<'a>; 16]>,
    pub(crate) workers: &'a Workers,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument<'a> {
    Buffer(Extent),
    Value(&'a [u8], Option<ScalarKind>),
}

/// Where one workgroup runs.
pub(crate) struct Place {
    pub(crate) id: [u32; 3],
    /// Distinct among the threads of one launch, and less than their number.
    #[allow(dead_code, reason = "only ELF kernels use it, and some systems have none")]
    pub(crate) thread: usize,
    /// [`Launch::shared_memory`] initialized bytes that no other running workgroup has.
    pub(crate) shared: *mut u8,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(dispatch: &Dispatch<'a>, table: &[u64], workers: &'a Workers) -> Self {
        let resolve = |(index, argument)| match argument {
            backend::Argument::Buffer(region) => Argument::Buffer(region.resolve(table)),
            backend::Argument::Value(bytes) => Argument::Value(bytes, dispatch.scalar_kind(index)),
        };
        let backend::Launch { workgroup_size, shared_memory, .. } = *dispatch.launch;
        let arguments = dispatch.arguments().enumerate().map(resolve).collect();
        Self { grid: dispatch.grid, workgroup_size, shared_memory, arguments, workers }
    }

    /// Calls `workgroup` for each point of the grid. After a failure, threads claim no more.
    pub(crate) fn for_each(&self, workgroup: impl Fn(&Place) -> Result<()> + Sync) -> Result<()> {
        let total: u64 = self.grid.iter().map(|count| u64::from(*count)).product();
        let threads = total.min(self.workers.threads() as u64);
        let (next, failure) = (AtomicU64::new(0), OnceLock::new());
        let run_end = |start: u64| start + (total - start).div_ceil(threads * RUNS_PER_SHARE);
        let claim = || next.fetch_update(Relaxed, Relaxed, |at| (at < total).then(|| run_end(at)));

        let take_part = |thread| {
            let bytes = self.shared_memory as usize;
            let memory = (bytes > 0).then(|| Zeroed::new(bytes)).transpose()?;
            let shared = memory.as_ref().map_or(std::ptr::null_mut(), Zeroed::start);
            while let Ok(start) = claim() {
                let mut place = Place { id: self.id(start), thread, shared };
                for _ in start..run_end(start) {
                    workgroup(&place)?;
                    self.advance(&mut place.id);
                }
            }
            Ok(())
        };
        self.workers.share(threads as usize, &|thread| {
            if let Err(error) = catch(|| take_part(thread)) {
                next.store(total, Relaxed);
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn id(&self, index: u64) -> [u32; 3] {
        let [x, y, _] = self.grid.map(u64::from);
        [index % x, index / x % y, index / x / y].map(|id| id as u32)
    }

    fn advance(&self, id: &mut [u32; 3]) {
        for (id, count) in id.iter_mut().zip(self.grid) {
            *id += 1;
            if *id < count {
                return;
            }
            *id = 0;
        }
    }
}

/// A kernel's code.
pub(crate) trait Code: Send + Sync {
    /// Runs every workgroup.
    ///
    /// # Safety
    ///
    /// The buffers are valid, the arguments match the declared parameters, and with them the
    /// kernel is sound.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;
}

/// This backend's one type of kernel.
#[derive(Clone)]
pub(crate) struct Entry(pub(crate) Arc<dyn Code>);

impl backend::Kernel for Entry {
    fn occupancy(&self) -> Option<&dyn backend::OccupancyQueries> {
        Some(self)
    }
}

impl backend::OccupancyQueries for Entry {
    /// A cooperative launch needs nothing more. With no more workgroups than threads, each claim is
    /// of one workgroup, and helpers fill the seats of one dispatch before those of the next.
    fn occupancy(&self, device: &DeviceInfo, _: &backend::Launch) -> Result<Occupancy> {
        let mut occupancy = Occupancy::default();
        occupancy.workgroups_per_unit = 1;
        occupancy.workgroups = device.compute_units;
        Ok(occupancy)
    }

    /// One call stands for a whole workgroup, whatever its size.
    fn best_workgroup_threads(&self, _: u32) -> Result<u32> {
        Ok(1)
    }
}

/// This backend's one type of executable.
pub(crate) struct Executable {
    infos: Vec<KernelInfo>,
    entries: Vec<Entry>,
}

impl FromIterator<(KernelInfo, Entry)> for Executable {
    fn from_iter<I: IntoIterator<Item = (KernelInfo, Entry)>>(kernels: I) -> Self {
        let (infos, entries) = kernels.into_iter().unzip();
        Self { infos, entries }
    }
}

// SAFETY: it has no globals.
unsafe impl backend::Executable for Executable {
    fn kernels(&self) -> &[KernelInfo] {
        &self.infos
    }

    fn kernel(&self, index: usize) -> Result<Box<dyn backend::Kernel>> {
        Ok(Box::new(self.entries[index].clone()))
    }
}
