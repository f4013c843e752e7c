//! A kernel's limits and occupancy.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cuda_driver_sys::{
    CUfunction, CUfunction_attribute as Attribute, CUlaunchAttribute, CUlaunchAttributeID,
    CUlaunchConfig,
};
use hal_core::backend::{self, Dispatch, GlobalUse, Launch, OccupancyQueries};
use hal_core::{DeviceInfo, KernelInfo, Occupancy, Result, ensure, error};

use crate::driver::Gpu;
use crate::driver::{call, get};
use crate::image::{Needs, SharedMemoryUse};
use crate::module::executable::Function;

/// Every GPU that has clusters has them this large, for every kernel.
pub(crate) const PORTABLE_CLUSTER: u32 = 8;

/// The driver's handle for `kernel`, for a [native operation](crate::NativeOp) to launch or for a
/// driver call that this crate does not make.
///
/// It is valid while `kernel` or a clone of it lives, so move one into the operation. It stands for
/// the code alone, without the workgroup size or anything else that `kernel` was given. For PTX, the
/// first call loads the code again, so make that before any long kernel runs.
///
/// # Errors
///
/// `InvalidArgument` if the kernel is not of a CUDA device.
#[doc(alias = "CUfunction")]
pub fn raw_function(kernel: &hal_core::Kernel) -> Result<CUfunction> {
    let ours = backend::downcast_kernel::<Kernel>(kernel);
    let foreign = || error!(InvalidArgument, "{:?} is not a CUDA kernel", kernel.info().name);
    ours.ok_or_else(foreign)?.unmarked()
}

pub(crate) struct Kernel {
    pub(crate) function: Function,
    gpu: Arc<Gpu>,
    needs: Needs,
    pub(crate) globals: Vec<GlobalUse>,
    max_threads: u32,
    static_shared_memory: u32,
    /// Whether a launch has left a hint for faults, which it does once so that launching stays cheap.
    is_suspected: AtomicBool,
    twin: Option<Twin>,
    /// For [`raw_function`], by its address.
    unmarked: OnceLock<usize>,
}

/// The same kernel with as many registers as it can use. `image/rewrite/twins.rs` says why.
struct Twin {
    function: Function,
    /// How many of its workgroups the GPU runs at once, if they are as the executable declares.
    resident: u64,
}

impl Kernel {
    pub(crate) fn new(function: Function, needs: Needs, gpu: Arc<Gpu>) -> Result<Self> {
        let context = function.context().clone();
        // SAFETY: the function is live, and this only writes its result.
        let attribute = |which| unsafe {
            get!(context.api(), cuFuncGetAttribute(which, function.raw)).map(i32::cast_unsigned)
        };
        let (max_threads, static_shared_memory) = context.with(|| {
            let threads = attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
            Ok((threads, attribute(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?))
        })?;
        let is_suspected = AtomicBool::new(false);
        let kernel = Self {
            function,
            gpu,
            needs,
            globals: Vec::new(),
            max_threads,
            static_shared_memory,
            is_suspected,
            twin: None,
            unmarked: OnceLock::new(),
        };
        kernel.opt_in(kernel.function.raw).map(|()| kernel)
    }

    /// Opting in to all the shared memory is free: occupancy follows what each launch asks for.
    fn opt_in(&self, function: CUfunction) -> Result<()> {
        let dynamic = backend::Kernel::max_shared_memory(self);
        self.set(function, Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
    }

    /// The function with the parameters that its source gives it.
    fn unmarked(&self) -> Result<CUfunction> {
        if !self.needs.mark {
            return Ok(self.function.raw);
        } else if self.unmarked.get().is_none() {
            let function = self.function.unmarked()?;
            self.opt_in(function)?;
            _ = self.unmarked.set(function.expose_provenance());
        }
        Ok(std::ptr::with_exposed_provenance_mut(self.unmarked.get().copied().unwrap_or(0)))
    }

    /// Has small grids run as `twin`, unless its workgroups are of unknown size or do not fit.
    pub(crate) fn with_twin(self, twin: Self, info: &KernelInfo) -> Self {
        let per_unit = |size| twin.workgroups_per_unit(size, info.shared_memory).ok();
        let per_unit = info.workgroup_size.and_then(per_unit).unwrap_or(0);
        let resident = u64::from(per_unit) * u64::from(self.gpu.info.compute_units);
        Self { twin: Some(Twin { function: twin.function, resident }), ..self }
    }

    /// The code that suits `dispatch`. Registers cost nothing if all its workgroups run at once.
    pub(crate) fn function_for(&self, dispatch: &Dispatch<'_>) -> CUfunction {
        let Launch { cooperative, cluster_size, .. } = dispatch.launch;
        let workgroups = dispatch.grid.map(u64::from).into_iter().fold(1, u64::saturating_mul);
        match &self.twin {
            // What those two need was checked against the kernel itself.
            Some(twin) if workgroups <= twin.resident && !cooperative && cluster_size.is_none() => {
                twin.function.raw
            }
            _ => self.function.raw,
        }
    }

    /// Whether `launch` starts before the kernel before it has ended.
    pub(crate) fn is_early(&self, launch: &Launch) -> bool {
        // The grid of a cooperative launch is resident only if its predecessor is not.
        (launch.early || self.needs.early_launch)
            && self.gpu.info.features.early_launch
            && !launch.cooperative
    }

    /// The grid of `dispatch` as the driver counts it.
    pub(crate) fn grid(&self, dispatch: &Dispatch<'_>) -> [u32; 3] {
        match dispatch.launch.cluster_size {
            Some(cluster) if self.needs.grid_in_clusters => {
                std::array::from_fn(|axis| dispatch.grid[axis] / cluster[axis])
            }
            _ => dispatch.grid,
        }
    }

    /// Keeps, for the error of a later fault, why `dispatch` may be its cause. It is not refused,
    /// since the kernel may never reach the code in question.
    pub(crate) fn note_launch(&self, dispatch: &Dispatch<'_>) {
        let Launch { shared_memory, cooperative, .. } = *dispatch.launch;
        let reason = if self.needs.shared_memory != SharedMemoryUse::None && shared_memory == 0 {
            "was given no dynamic shared memory, though its code declares some: give its size with \
             `Kernel::with_shared_memory` or --shared-memory"
        } else if self.needs.grid_barrier && !cooperative {
            "has a grid-wide barrier, which needs `Kernel::with_cooperative_launch` or --cooperative"
        } else {
            return;
        };
        if !self.is_suspected.swap(true, Relaxed) {
            self.function.context().fault_clues().hint(dispatch.name, reason);
        }
    }

    fn set(&self, function: CUfunction, attribute: Attribute, value: u32) -> Result<()> {
        let context = self.function.context();
        // SAFETY: the function is live, and the driver checks the value.
        context.with(|| unsafe {
            call!(context.api(), cuFuncSetAttribute(function, attribute, value.cast_signed()))
        })
    }

    fn workgroups_per_unit(&self, size: [u32; 3], shared_memory: u32) -> Result<u32> {
        let context = self.function.context();
        let threads = volume(size).cast_signed();
        let shared = shared_memory as usize;
        // SAFETY: the function is live, and the call only writes its result.
        let count = context.with(|| unsafe {
            get!(
                context.api(),
                cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function.raw, threads, shared)
            )
        });
        count.map(i32::cast_unsigned)
    }

    /// How many clusters of `size` fit on the GPU at once.
    fn resident_clusters(&self, launch: &Launch, size: [u32; 3]) -> Result<u32> {
        if volume(size) > PORTABLE_CLUSTER {
            self.set(
                self.function.raw,
                Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                1,
            )?;
        }
        let mut cluster = cluster_attribute(size);
        let mut config = CUlaunchConfig {
            sharedMemBytes: launch.shared_memory,
            attrs: &raw mut cluster,
            numAttrs: 1,
            ..Default::default()
        };
        [config.gridDimX, config.gridDimY, config.gridDimZ] = size;
        [config.blockDimX, config.blockDimY, config.blockDimZ] = launch.workgroup_size;
        let context = self.function.context();
        // SAFETY: the function is live, and the call only writes its result.
        let count = context.with(|| unsafe {
            get!(context.api(), cuOccupancyMaxActiveClusters(self.function.raw, &config))
        });
        count.map(i32::cast_unsigned)
    }
}

impl backend::Kernel for Kernel {
    fn max_workgroup_threads(&self) -> u32 {
        self.max_threads
    }

    fn max_shared_memory(&self) -> u32 {
        self.gpu.info.limits.shared_memory.saturating_sub(self.static_shared_memory)
    }

    fn check(&self, launch: &Launch) -> Result<()> {
        let has_shared_memory = launch.shared_memory > 0 || self.static_shared_memory > 0;
        ensure!(
            has_shared_memory || self.needs.shared_memory != SharedMemoryUse::Always,
            InvalidArgument,
            "it writes to dynamic shared memory, and was given none: give its size with \
             `Kernel::with_shared_memory` or --shared-memory (for Triton, load its JSON)"
        );
        if let Some(size) = launch.cluster_size.filter(|&size| volume(size) > PORTABLE_CLUSTER) {
            let too_large = format_args!("this GPU has no room for a cluster of {size:?}");
            let fit = self.resident_clusters(launch, size).map_err(|it| it.context(too_large))?;
            ensure!(fit > 0, OutOfRange, "{too_large}; {PORTABLE_CLUSTER} workgroups always fit");
        }
        Ok(())
    }

    fn stores_mark(&self) -> bool {
        self.needs.mark
    }

    fn globals(&self) -> &[GlobalUse] {
        &self.globals
    }

    fn occupancy(&self) -> Option<&dyn OccupancyQueries> {
        Some(self)
    }
}

impl OccupancyQueries for Kernel {
    fn occupancy(&self, device: &DeviceInfo, launch: &Launch) -> Result<Occupancy> {
        let mut occupancy = Occupancy::default();
        occupancy.workgroups_per_unit =
            self.workgroups_per_unit(launch.workgroup_size, launch.shared_memory)?;
        occupancy.workgroups = match launch.cluster_size.filter(|&size| volume(size) > 1) {
            Some(size) => self.resident_clusters(launch, size)? * volume(size),
            None => occupancy.workgroups_per_unit * device.compute_units,
        };
        Ok(occupancy)
    }

    fn best_workgroup_threads(&self, shared_memory: u32) -> Result<u32> {
        let context = self.function.context();
        let mut threads = 0i32;
        // SAFETY: the function is live, and the call only writes its results.
        let _least_grid: i32 = context.with(|| unsafe {
            let function = self.function.raw;
            let shared = shared_memory as usize;
            get!(
                context.api(),
                cuOccupancyMaxPotentialBlockSize(&raw mut threads, function, None, shared, 0)
            )
        })?;
        Ok(threads.cast_unsigned())
    }
}

pub(crate) fn cluster_attribute([x, y, z]: [u32; 3]) -> CUlaunchAttribute {
    let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    let mut attribute = CUlaunchAttribute { id, ..Default::default() };
    attribute.value.clusterDim.x = x;
    attribute.value.clusterDim.y = y;
    attribute.value.clusterDim.z = z;
    attribute
}

/// hal-core has checked that it fits.
fn volume(size: [u32; 3]) -> u32 {
    size.into_iter().product()
}
