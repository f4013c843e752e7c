//! The handle for an open device, and the ways to get one.

mod driver;
mod growable;
pub(crate) mod handles;
mod operate;
mod options;
#[cfg(unix)]
mod sharing;

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;

use std::sync::{Arc, Weak};

pub use self::driver::{Driver, Registry};
pub use self::growable::Contents;
pub use self::operate::Shutdown;
use self::options::Options;
use crate::backend::{self, LoadMode};
use crate::memory::{Allocation, Pool, retry_after_trim};
use crate::program::Cache;
use crate::queue::{QueueSet, staging};
use crate::schedule::{DeviceState, Role, Scheduler};
use crate::trace::{self, Activity};
use crate::util::deferred::DeferredDrop;
use crate::util::sync::Mutex;
use crate::util::workers::Workers;
use crate::{
    Array, Buffer, DeviceInfo, Executable, MemoryKind, MemoryStats, Pod, Priority, Queue,
    QueueOptions, Recorder, Result, ensure, error,
};

/// An open device: the source of buffers, executables, command buffers and queues.
///
/// It closes when the last handle to it, or to anything made from it, is dropped and its work has
/// finished. Clones compare equal; two separate opens of one GPU do not, and share nothing.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// let device = cpu_hal::open("cpu")?; // or cuda_hal::open("cuda://0")
/// let buffer = device.allocate(8)?;
/// device.queue(0).fill(&buffer, 7u32).send()?.wait()?;
/// assert_eq!(buffer.download::<u32>()?, [7, 7]);
/// # Ok(()) }
/// ```
#[doc(alias("context", "CUcontext"))]
#[derive(Clone)]
pub struct Device(Arc<DeferredDrop<Inner>>);

struct Inner {
    queues: QueueSet,
    queue_count: usize,
    follows_parked: bool,
    workers: Arc<Workers>,
    pools: [Arc<Pool>; MemoryKind::ALL.len()],
    executables: Cache,
    /// Weak, since an allocation keeps its device open.
    collective_order: Mutex<Weak<Allocation>>,
    clock: trace::Clock,
    backend: Arc<dyn backend::Device>,
}

impl Device {
    fn new(backend: Box<dyn backend::Device>, options: &Options) -> Result<Self> {
        let backend = Arc::<dyn backend::Device>::from(backend);
        let workers = Arc::<Workers>::default();
        let queues = QueueSet::new(&backend.info().uri, options.queues + 1, &workers);
        let stream = |options| retry_after_trim(&backend.info().uri, || backend.stream(&options));
        for _ in 0..options.queues {
            queues.add(Role::Ordinary, || stream(QueueOptions::new()))?;
        }
        // Clearing new memory takes a kernel, which should not wait behind a long one of the user's.
        let has_priorities = backend.info().features.queue_priorities && !backend.info().is_host;
        let priority = if has_priorities { Priority::High } else { Priority::Normal };
        queues.add(Role::Transfers, || stream(QueueOptions::new().with_priority(priority)))?;
        Ok(Self(Arc::new(DeferredDrop::new(Inner {
            queues,
            queue_count: options.queues,
            follows_parked: options.follows_parked,
            pools: MemoryKind::ALL.map(|kind| Pool::new(kind, options.pools, &backend, &workers)),
            workers,
            executables: Cache::default(),
            collective_order: Mutex::default(),
            clock: trace::Clock::default(),
            backend,
        }))))
    }

    /// The device's identity and limits.
    pub fn info(&self) -> &DeviceInfo {
        self.backend().info()
    }

    /// A number that no other open of a device in this process has.
    pub fn id(&self) -> u64 {
        self.state().id
    }

    /// How many queues run independently of each other.
    pub fn queue_count(&self) -> usize {
        self.0.queue_count
    }

    /// Queue `index` modulo [`queue_count`](Self::queue_count), so a program that asks for more
    /// queues than there are still runs, with less overlap.
    pub fn queue(&self, index: usize) -> Queue {
        Queue::new(self.clone(), index % self.queue_count())
    }

    /// Adds a queue with a priority, or on a partition of the compute units. It lasts as long as the
    /// device, so make it once and clone it.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu?threads=4")?;
    /// use hal_core::{Priority, QueueOptions};
    ///
    /// let urgent = device.new_queue(QueueOptions::new().with_priority(Priority::High))?;
    /// let small = device.new_queue(QueueOptions::new().with_compute_units(1))?;
    /// let left = device.info().compute_units - small.compute_units();
    /// let rest = device.new_queue(QueueOptions::new().with_compute_units(left))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) without the feature
    ///   [`queue_priorities`](crate::Features::queue_priorities) or
    ///   [`queue_partitions`](crate::Features::queue_partitions).
    /// - [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) if too few compute units are
    ///   left outside partitions, or after 64 queues.
    #[doc(alias("cuStreamCreateWithPriority", "cuGreenCtxStreamCreate"))]
    pub fn new_queue(&self, options: QueueOptions) -> Result<Queue> {
        let features = self.info().features;
        ensure!(
            options.priority == Priority::Normal || features.queue_priorities,
            Unsupported,
            "{self:?} lacks the feature `queue_priorities`"
        );
        ensure!(
            options.compute_units.is_none() || features.queue_partitions,
            Unsupported,
            "{self:?} lacks the feature `queue_partitions`"
        );
        ensure!(options.compute_units != Some(0), InvalidArgument, "a partition cannot be empty");
        let role = if options.priority == Priority::High { Role::Urgent } else { Role::Ordinary };
        let index = self
            .0
            .queues
            .add(role, || self.retry_after_trim(|backend| backend.stream(&options)))?;
        Ok(Queue::new(self.clone(), index))
    }

    /// Allocates `len` bytes of device memory that hold zeros.
    ///
    /// # Errors
    ///
    /// `ResourceExhausted` if there is not that much, even with all idle memory given back.
    #[doc(alias("cuMemAlloc", "cudaMalloc"))]
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        self.allocate_in(MemoryKind::Device, len)
    }

    /// Allocates `len` bytes of `kind` that hold zeros.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let staging = device.allocate_in(hal_core::MemoryKind::Pinned, 8)?;
    /// staging.map::<u32>()?.copy_from_slice(&[1, 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - `ResourceExhausted` if there is not that much, even with all idle memory given back.
    /// - `Unsupported` for managed memory where the system has none, as on WSL and Jetson.
    #[doc(alias("cuMemHostAlloc", "cuMemAllocManaged"))]
    pub fn allocate_in(&self, kind: MemoryKind, len: usize) -> Result<Buffer> {
        let buffer = self.allocate_uninit_in(kind, len)?;
        if !buffer.allocation.starts_zeroed() {
            staging::clear(&buffer)?;
        }
        Ok(buffer)
    }

    /// Like [`allocate`](Self::allocate), but the bytes are whatever an earlier buffer left there.
    /// It saves a fill and the wait for it, where the buffer is about to be overwritten anyway.
    ///
    /// # Errors
    ///
    /// As for `allocate`.
    #[doc(alias = "empty")]
    pub fn allocate_uninit(&self, len: usize) -> Result<Buffer> {
        self.allocate_uninit_in(MemoryKind::Device, len)
    }

    /// The same for memory of any `kind`.
    ///
    /// # Errors
    ///
    /// As for [`allocate_in`](Self::allocate_in).
    pub fn allocate_uninit_in(&self, kind: MemoryKind, len: usize) -> Result<Buffer> {
        Allocation::pooled(self, kind, len).map(Buffer::new)
    }

    /// Allocates device memory that holds a copy of `data`, ready for any queue.
    ///
    /// # Errors
    ///
    /// Those of [`allocate`](Self::allocate) and [`Buffer::upload`].
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer> {
        let buffer = self.allocate_uninit(size_of_val(data))?;
        buffer.upload(data)?;
        Ok(buffer)
    }

    /// Allocates an array in device memory that holds a copy of `data`.
    ///
    /// # Errors
    ///
    /// Those of [`upload`](Self::upload).
    pub fn array<T: Pod>(&self, data: &[T]) -> Result<Array<T>> {
        self.upload(data)?.typed()
    }

    /// Allocates an array of `len` zeros in device memory. For other memory, see [`Buffer::typed`].
    ///
    /// # Errors
    ///
    /// Those of [`allocate`](Self::allocate).
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Array<T>> {
        self.allocate(len.saturating_mul(size_of::<T>()))?.typed()
    }

    /// Pins host memory and wraps it as a [`MemoryKind::Pinned`] buffer, with no copy.
    ///
    /// `owner` is dropped once the buffer and all work on it are gone. Pass the `Vec` or mapping
    /// that owns the bytes, or `()`.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let mut owner = vec![1u8, 2, 3];
    /// let bytes = std::ptr::NonNull::from(&mut owner[..]);
    /// // SAFETY: the vector's bytes stay where they are, and only the buffer has it now.
    /// let buffer = unsafe { device.import_host(bytes, owner) }?;
    /// assert_eq!(buffer.download::<u8>()?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The driver's, if it cannot pin them, as when only some of them are pinned already.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped:
    ///
    /// - The bytes are initialized and writable.
    /// - They are part of no other buffer.
    /// - Nothing else accesses them while they are mapped, or work uses them.
    #[doc(alias = "cuMemHostRegister")]
    pub unsafe fn import_host(
        &self,
        bytes: NonNull<[u8]>,
        owner: impl Send + 'static,
    ) -> Result<Buffer> {
        let address = bytes.cast::<u8>().expose_provenance().get() as u64;
        // SAFETY: the caller's contract is that of `imported`.
        unsafe { Allocation::imported(self, MemoryKind::Pinned, address, bytes.len(), owner) }
            .map(Buffer::new)
    }

    /// Wraps device memory that another library allocated, with no copy.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the address is null, or the backend can tell that it is not this
    /// device's.
    ///
    /// # Safety
    ///
    /// - The address belongs to this device.
    /// - The obligations of [`import_host`](Self::import_host) hold.
    pub unsafe fn import_device(
        &self,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Buffer> {
        // SAFETY: the caller's contract is that of `imported`.
        unsafe { Allocation::imported(self, MemoryKind::Device, address, len, owner) }
            .map(Buffer::new)
    }

    /// How much memory of `kind` this device holds. Imports are not counted.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let kind = hal_core::MemoryKind::Device;
    /// drop(device.allocate(4096)?);
    /// assert_eq!(device.memory_stats(kind).pooled, 4096);
    /// device.trim()?;
    /// assert_eq!(device.memory_stats(kind).pooled, 0);
    /// # Ok(()) }
    /// ```
    pub fn memory_stats(&self, kind: MemoryKind) -> MemoryStats {
        self.pool(kind).stats()
    }

    /// How many bytes of the device's memory no one holds, in this process or another. Our
    /// [pooled](MemoryStats::pooled) memory comes on top of that.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the backend cannot tell.
    #[doc(alias = "cuMemGetInfo")]
    pub fn available_memory(&self) -> Result<u64> {
        let unknown = || error!(Unsupported, "{self:?} does not tell how much memory is free");
        self.backend().available_memory()?.ok_or_else(unknown)
    }

    /// Gives back pooled memory and cached executables that nothing uses.
    ///
    /// Unlike dropping a buffer, this may wait for the device.
    ///
    /// # Errors
    ///
    /// `DeviceLost` after a fault.
    #[doc(alias("empty_cache", "cuMemPoolTrimTo"))]
    pub fn trim(&self) -> Result<()> {
        self.0.executables.trim();
        self.0.pools.iter().for_each(|pool| pool.trim());
        self.backend().trim()
    }

    /// Loads compiled kernels in any of the device's [formats](DeviceInfo::formats).
    ///
    /// Loading the same bytes again gives the same executable, globals included. Machine code for
    /// the host needs [`load_trusted`](Self::load_trusted).
    ///
    /// # Errors
    ///
    /// - `InvalidArgument` if the image is damaged, or does not compile.
    /// - `Incompatible` if it is for another architecture, or a newer driver.
    #[doc(alias = "cuModuleLoadData")]
    pub fn load(&self, image: &[u8]) -> Result<Executable> {
        // SAFETY: it runs nothing on the host.
        unsafe { self.load_as(image, LoadMode::Plain) }
    }

    /// Like [`load`](Self::load), but adapts the kernels so that each may start before those that it
    /// depends on have finished, and waits for them before it touches memory.
    ///
    /// That hides some of the gap between short kernels, and changes no result. The kernels need no
    /// [`with_early_launch`](crate::Kernel::with_early_launch). Only PTX can be adapted, only on a
    /// device with [`early_launch`](crate::Features::early_launch), and only a kernel whose every
    /// instruction is known to stay behind the wait. All else launches as usual.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load).
    #[doc(alias("griddepcontrol", "programmatic dependent launch"))]
    pub fn load_for_early_launch(&self, image: &[u8]) -> Result<Executable> {
        let has_feature = self.info().features.early_launch;
        // SAFETY: neither runs anything on the host.
        unsafe {
            self.load_as(image, if has_feature { LoadMode::EarlyLaunch } else { LoadMode::Plain })
        }
    }

    /// Like [`load`](Self::load), but also takes images that run code on the host as they load.
    ///
    /// # Errors
    ///
    /// Those of [`load`](Self::load).
    ///
    /// # Safety
    ///
    /// Any such code is sound.
    pub unsafe fn load_trusted(&self, image: &[u8]) -> Result<Executable> {
        // SAFETY: the caller vouches for the image.
        unsafe { self.load_as(image, LoadMode::Trusted) }
    }

    /// # Safety
    ///
    /// As for [`backend::Device::load`].
    unsafe fn load_as(&self, image: &[u8], mode: LoadMode) -> Result<Executable> {
        let _span = trace::span(Activity::Load);
        // SAFETY: the caller's contract is the same.
        let load = || self.retry_after_trim(|backend| unsafe { backend.load(image, mode) });
        self.0.executables.get(self, mode, image, load)
    }

    /// Starts a command buffer that is cheap to build, for submitting once or a few times.
    pub fn record(&self) -> Recorder {
        Recorder::new(self)
    }

    /// Starts a command buffer that is cheap to submit, many times. On CUDA it becomes a graph.
    #[doc(alias("graph", "capture"))]
    pub fn record_reusable(&self) -> Recorder {
        Recorder::new(self).reusable()
    }

    pub(crate) fn backend(&self) -> &dyn backend::Device {
        &*self.0.backend
    }

    /// Calls the backend, with idle memory released if it runs out.
    pub(crate) fn retry_after_trim<T>(
        &self,
        call: impl Fn(&dyn backend::Device) -> Result<T>,
    ) -> Result<T> {
        let outcome = retry_after_trim(&self.info().uri, || call(self.backend()));
        // Only the driver's own errors are about memory.
        outcome.map_err(|error| {
            if error.native().is_some() {
                self.pool(MemoryKind::Device).explain(error)
            } else {
                error
            }
        })
    }

    pub(crate) fn pool(&self, kind: MemoryKind) -> &Arc<Pool> {
        &self.0.pools[kind as usize]
    }

    pub(crate) fn scheduler(&self, queue: usize) -> &Arc<Scheduler> {
        self.0.queues.scheduler(queue)
    }

    pub(crate) fn queues(&self) -> &QueueSet {
        &self.0.queues
    }

    pub(crate) fn state(&self) -> &Arc<DeviceState> {
        self.0.queues.state()
    }

    /// What all of its channels claim, so that their collectives run in one order.
    pub(crate) fn collective_order(&self) -> Arc<Allocation> {
        let mut known = self.0.collective_order.lock();
        let order = known.upgrade().unwrap_or_else(|| Allocation::token(self));
        *known = Arc::downgrade(&order);
        order
    }

    pub(crate) fn follows_parked(&self) -> bool {
        self.0.follows_parked
    }

    /// The hidden queue on which staged copies never wait behind the user's kernels.
    pub(crate) fn transfer_queue(&self) -> Queue {
        Queue::new(self.clone(), self.queue_count())
    }

    pub(crate) fn keep_open(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    pub(crate) fn clock(&self) -> &trace::Clock {
        &self.0.clock
    }

    /// Refuses `what` unless its `owner` is this device.
    pub(crate) fn check_owns(&self, what: impl fmt::Display, owner: &Device) -> Result<()> {
        ensure!(
            self == owner,
            InvalidArgument,
            "{what} belongs to another device: {owner:?}, not {self:?}"
        );
        Ok(())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.queues.close();
        self.workers.close();
        self.pools.iter().for_each(|pool| pool.trim());
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device #{} ({})", self.id(), self.info().uri)
    }
}
