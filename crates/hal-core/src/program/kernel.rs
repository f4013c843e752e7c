//! The handle for a kernel.

use std::fmt;
use std::sync::Arc;

use super::Executable;
use crate::ir::kernel::{Configured, UNSET, check_has_workgroup_size, queries};
use crate::ir::{Access, GlobalUse};
use crate::{Buffer, Device, KernelInfo, Occupancy, Param, Result, ensure, error};

/// An entry point of an [`Executable`](crate::Executable), with the shape of its workgroups.
///
/// The shape starts as the executable declares it. Plain CUDA kernels usually declare none, and
/// need [`with_workgroup_size`](Self::with_workgroup_size).
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// let device = cpu_hal::open("cpu")?;
/// let size = cpu_hal::kernel(&device, "size", |group| Ok(group.buffer(0)?[0].set(group.size())))?;
/// let tiled = size.with_workgroup_size([16, 8])?.with_shared_memory(4096)?; // `size` is unchanged
///
/// let out = device.allocate(12)?;
/// // SAFETY: the one workgroup writes three words.
/// unsafe { device.queue(0).dispatch(&tiled, 1, hal_core::args![out]) }.send()?.wait()?;
/// assert_eq!(out.download::<u32>()?, [16, 8, 1]);
/// # Ok(()) }
/// ```
#[doc(alias = "CUfunction")]
#[derive(Clone)]
pub struct Kernel {
    pub(crate) configured: Arc<Configured>,
    /// The globals that it reaches without an argument.
    pub(crate) globals: Arc<[(Buffer, Access)]>,
    pub(crate) executable: Executable,
}

/// A size along up to three axes: `n`, `[x, y]` or `[x, y, z]`. The other axes are 1.
#[diagnostic::on_unimplemented(note = "give a `u32`, a `[u32; 2]` or a `[u32; 3]`")]
pub trait Dimensions {
    /// The size along all three.
    fn xyz(self) -> [u32; 3];
}

impl Dimensions for u32 {
    fn xyz(self) -> [u32; 3] {
        [self, 1, 1]
    }
}

impl Dimensions for [u32; 2] {
    fn xyz(self) -> [u32; 3] {
        [self[0], self[1], 1]
    }
}

impl Dimensions for [u32; 3] {
    fn xyz(self) -> [u32; 3] {
        self
    }
}

impl Kernel {
    pub(crate) fn new(executable: &Executable, index: usize) -> Result<Self> {
        let Executable { device, loaded, .. } = executable;
        let info = &loaded.backend.kernels()[index];
        let backend = device.retry_after_trim(|_| loaded.backend.kernel(index))?;
        let global = |GlobalUse { name, access }: &GlobalUse| {
            Ok((Buffer::new(executable.allocation_of(name)?), *access))
        };
        let globals = backend.globals().iter().map(global).collect::<Result<_>>()?;
        let configured = Configured::new(backend, info, loaded.clone(), device.info())?;
        Ok(Self { configured, globals, executable: executable.clone() })
    }

    pub(crate) fn device(&self) -> &Device {
        &self.executable.device
    }

    /// The kernel as its executable declares it.
    pub fn info(&self) -> &KernelInfo {
        &self.configured.info
    }

    /// The threads along each axis of a workgroup, unless it has been given none.
    pub fn workgroup_size(&self) -> Option<[u32; 3]> {
        Some(self.configured.launch.workgroup_size).filter(|&size| size != UNSET)
    }

    /// This kernel with `size` threads along each axis of a workgroup.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if an axis is zero, and `OutOfRange` past the limits of the device or the
    /// kernel.
    #[doc(alias = "blockDim")]
    pub fn with_workgroup_size(&self, size: impl Dimensions) -> Result<Self> {
        let size = size.xyz();
        let name = &self.info().name;
        ensure!(
            size != UNSET,
            InvalidArgument,
            "kernel {name:?}: workgroup size {size:?} is empty"
        );
        self.with(|kernel| kernel.launch.workgroup_size = size)
    }

    /// This kernel with `bytes` of dynamic shared memory per workgroup.
    ///
    /// A CUDA kernel that declares some and is given none is refused as it is recorded, if its PTX
    /// shows that every launch uses it. Any other runs, and is named in the error should it fault.
    ///
    /// # Errors
    ///
    /// `OutOfRange` past what the device has left beside the kernel's static shared memory.
    pub fn with_shared_memory(&self, bytes: u32) -> Result<Self> {
        self.with(|kernel| kernel.launch.shared_memory = bytes)
    }

    /// This kernel with its workgroups gathered in clusters of `size`.
    ///
    /// On CUDA, a cluster of more than eight must also fit beside the kernel's registers and shared
    /// memory. One that does not is refused as it is recorded.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if an axis is zero, and `OutOfRange` past the device's limit.
    pub fn with_cluster_size(&self, size: impl Dimensions) -> Result<Self> {
        self.with(|kernel| kernel.launch.cluster_size = Some(size.xyz()))
    }

    /// This kernel, allowed to start before the kernel it depends on has finished.
    ///
    /// That is CUDA's programmatic dependent launch, which hides the gap between short kernels on
    /// sm_90 and later, and is ignored elsewhere. Dispatching such a kernel is sound only if it
    /// executes `griddepcontrol.wait` before it touches its buffers.
    ///
    /// # Errors
    ///
    /// Only if the backend refuses the kernel's shape with it.
    #[doc(alias = "programmatic dependent launch")]
    pub fn with_early_launch(&self) -> Result<Self> {
        self.with(|kernel| kernel.launch.early = true)
    }

    /// This kernel with all workgroups of a dispatch running at once, so that they may wait for
    /// each other, as CUDA's `this_grid().sync()` does.
    ///
    /// A grid larger than its [occupancy](Self::occupancy) is refused as it is recorded.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// use std::sync::atomic::Ordering::SeqCst;
    ///
    /// let device = cpu_hal::open("cpu?threads=3")?;
    /// let meet = cpu_hal::kernel(&device, "meet", |group| {
    ///     let arrived = &group.atomics(0)?[0];
    ///     arrived.fetch_add(1, SeqCst);
    ///     while arrived.load(SeqCst) < group.grid()[0] {
    ///         std::thread::yield_now();
    ///     }
    ///     Ok(())
    /// })?;
    /// let meet = meet.with_cooperative_launch()?;
    /// let grid = meet.occupancy()?.workgroups;
    ///
    /// let arrived = device.upload(&[0u32])?;
    /// // SAFETY: the workgroups touch one word, atomically.
    /// unsafe { device.queue(0).dispatch(&meet, grid, hal_core::args![arrived]) }.send()?.wait()?;
    /// assert_eq!(arrived.download::<u32>()?, [3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Unsupported` if the device has no cooperative launch.
    #[doc(alias = "cuLaunchCooperativeKernel")]
    pub fn with_cooperative_launch(&self) -> Result<Self> {
        ensure!(
            self.device().info().features.cooperative_launch,
            Unsupported,
            "kernel {:?}: this device has no cooperative launch",
            self.info().name
        );
        self.with(|kernel| kernel.launch.cooperative = true)
    }

    /// This kernel with grids that count whole clusters, as Triton's do.
    ///
    /// # Errors
    ///
    /// `FailedPrecondition` if it has no cluster size.
    pub fn with_grid_in_clusters(&self) -> Result<Self> {
        let missing =
            || self.configured.blame(error!(FailedPrecondition, "it has no cluster size"));
        let size = self.configured.launch.cluster_size.ok_or_else(missing)?;
        self.with(|kernel| kernel.grid_scale = size)
    }

    /// This kernel with its last parameter hidden. Each dispatch passes
    /// [scratch](crate::Recorder::scratch) memory there: `bytes` for each of its workgroups.
    ///
    /// With variables in the grid, that is sized for their [upper bounds](crate::Recorder::variable_in).
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless the last parameter can be a pointer.
    pub fn with_scratch_parameter(&self, bytes: usize) -> Result<Self> {
        let last = self.info().params.as_ref().map(|params| params.last());
        ensure!(
            matches!(last, None | Some(Some(Param::Buffer { .. } | Param::Word))),
            InvalidArgument,
            "kernel {:?}: it has no last parameter that could point to scratch memory",
            self.info().name
        );
        self.with(|Configured { info, scratch, .. }| {
            scratch.insert(0, bytes);
            if let Some(params) = &mut info.params {
                params.pop();
                info.param_uses.truncate(params.len());
            }
        })
    }

    /// How many workgroups of this size, shared memory and cluster size run at once.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the kernel has no workgroup size yet, and `Unsupported` if the backend
    /// cannot tell.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor")]
    #[doc(alias = "cuOccupancyMaxActiveClusters")]
    pub fn occupancy(&self) -> Result<Occupancy> {
        let Configured { backend, launch, .. } = &*self.configured;
        let occupancy = check_has_workgroup_size(launch)
            .and_then(|()| queries(&**backend)?.occupancy(self.device().info(), launch));
        occupancy.map_err(|error| self.configured.blame(error))
    }

    /// The threads per workgroup with which the most threads run at once, given the kernel's
    /// registers and its present shared memory. For one that has a required size, that size.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the backend cannot tell.
    #[doc(alias = "cuOccupancyMaxPotentialBlockSize")]
    pub fn best_workgroup_threads(&self) -> Result<u32> {
        let Configured { backend, launch, info, .. } = &*self.configured;
        match info.workgroup_size {
            Some(required) => Ok(required.into_iter().product()),
            None => queries(&**backend)?.best_workgroup_threads(launch.shared_memory),
        }
    }

    pub(crate) fn with(&self, change: impl FnOnce(&mut Configured)) -> Result<Self> {
        let mut configured = Configured::clone(&self.configured);
        change(&mut configured);
        Ok(Self { configured: configured.checked(self.device().info())?, ..self.clone() })
    }

    /// Refuses a kernel that no grid can be dispatched with.
    pub(crate) fn check_workgroup_size(&self) -> Result<()> {
        self.configured.max_workgroups.clone().map(drop)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.info().name).field(&self.configured.launch).finish()
    }
}
