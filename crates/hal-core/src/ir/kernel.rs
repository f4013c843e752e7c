//! A backend's kernel, and the limits on the shape of its launch.

use std::any::Any;
use std::sync::Arc;

use super::{Access, Launch};
use crate::{DeviceInfo, Error, KernelInfo, Limits, Occupancy, Result, ensure, error};

/// An entry point, which the backend downcasts when it meets it in a [`Dispatch`](super::Dispatch).
pub trait Kernel: Any + Send + Sync {
    /// The most threads per workgroup, if fewer than the device allows.
    fn max_workgroup_threads(&self) -> u32 {
        u32::MAX
    }

    /// The most bytes of dynamic shared memory, if fewer than the device allows.
    fn max_shared_memory(&self) -> u32 {
        u32::MAX
    }

    /// Refuses a shape that is within every limit, but that the kernel cannot run with. hal-core
    /// asks once for each shape, and reports the error when a dispatch is recorded.
    fn check(&self, _launch: &Launch) -> Result<()> {
        Ok(())
    }

    /// The global variables that it may reach without an argument. Each dispatch is ordered by them.
    fn globals(&self) -> &[GlobalUse] {
        &[]
    }

    /// Whether it stores its dispatch's [mark](super::Dispatch::mark) as it starts.
    fn stores_mark(&self) -> bool {
        false
    }

    /// What tells its occupancy. A device with [`cooperative_launch`](crate::Features::cooperative_launch)
    /// must have that.
    fn occupancy(&self) -> Option<&dyn OccupancyQueries> {
        None
    }
}

/// A kernel's use of a global variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GlobalUse {
    /// The name that [`Executable::global`](crate::backend::Executable::global) finds it by, if that does at all.
    pub name: String,
    /// What the kernel does with it.
    pub access: Access,
}

/// How well a kernel fills its device.
pub trait OccupancyQueries {
    /// How many workgroups of this shape run at once on `device`, which is the kernel's.
    fn occupancy(&self, device: &DeviceInfo, launch: &Launch) -> Result<Occupancy>;

    /// See [`Kernel::best_workgroup_threads`](crate::Kernel::best_workgroup_threads).
    fn best_workgroup_threads(&self, shared_memory: u32) -> Result<u32>;
}

/// A kernel with the shape of its launch.
#[derive(Clone)]
pub(crate) struct Configured {
    pub(crate) backend: Arc<dyn Kernel>,
    pub(crate) launch: Launch,
    /// Workgroups for each one that a user's grid counts: 1, or the cluster's size.
    pub(crate) grid_scale: [u32; 3],
    /// For each hidden last parameter, the bytes of scratch memory that a workgroup needs.
    pub(crate) scratch: Vec<usize>,
    /// With one, the kernel is [declared](crate::Kernel::declare).
    pub(crate) contract: Option<Arc<Contract>>,
    // Copies, so that recording a dispatch calls into no backend.
    pub(crate) info: KernelInfo,
    max_grid: [u32; 3],
    /// The most workgroups in a cooperative grid, or why no dispatch can be recorded. That is told
    /// only then, since a kernel is configured one method at a time.
    pub(crate) max_workgroups: Result<Option<u32>>,
    /// After `backend`, so that what a kernel holds of a user's is dropped with this.
    _executable: Arc<dyn Any + Send + Sync>,
}

/// Checks the arguments of a declared kernel, and gives its grid.
pub(crate) type Contract = dyn Fn(Given<'_>) -> Result<[u32; 3]> + Send + Sync;

/// What a contract knows of a launch's arguments, in their order.
#[derive(Debug)]
pub struct Given<'a> {
    /// The bytes of all its values, with no padding.
    pub(crate) values: &'a [u8],
    /// How many bytes each array has.
    pub(crate) arrays: &'a [usize],
}

/// Refuses a declared kernel's `arrays`, each with its parameter, if a written one overlaps another.
pub(crate) fn check_apart<A: Copy>(
    mut arrays: impl Iterator<Item = (usize, A, Access)> + Clone,
    overlap: impl Fn(A, A) -> bool,
) -> Result<()> {
    while let Some((first, array, access)) = arrays.next() {
        for (second, other, other_access) in arrays.clone() {
            ensure!(
                !((access.writes() || other_access.writes()) && overlap(array, other)),
                InvalidArgument,
                "parameters {first} and {second} overlap, and one is written"
            );
        }
    }
    Ok(())
}

/// The workgroup size of a kernel that has not been given one.
pub(crate) const UNSET: [u32; 3] = [0; 3];
const AXES: [char; 3] = ['x', 'y', 'z'];

fn max_workgroups(
    device: &DeviceInfo,
    backend: &dyn Kernel,
    launch: &Launch,
) -> Result<Option<u32>> {
    check_has_workgroup_size(launch)?;
    backend.check(launch)?;
    launch
        .cooperative
        .then(|| Ok(queries(backend)?.occupancy(device, launch)?.workgroups))
        .transpose()
}

pub(crate) fn queries(kernel: &dyn Kernel) -> Result<&dyn OccupancyQueries> {
    kernel.occupancy().ok_or_else(|| error!(Unsupported, "this device has no occupancy queries"))
}

pub(crate) fn check_has_workgroup_size(launch: &Launch) -> Result<()> {
    ensure!(
        launch.workgroup_size != UNSET,
        InvalidArgument,
        "it declares no workgroup size; give one with `Kernel::with_workgroup_size`"
    );
    Ok(())
}

impl Configured {
    /// A kernel of `executable`, with the shape that it declares.
    pub(crate) fn new(
        backend: Box<dyn Kernel>,
        info: &KernelInfo,
        executable: Arc<dyn Any + Send + Sync>,
        device: &DeviceInfo,
    ) -> Result<Arc<Self>> {
        let configured = Self {
            backend: backend.into(),
            launch: declared(info),
            grid_scale: [1; 3],
            scratch: Vec::new(),
            contract: None,
            info: info.clone(),
            max_grid: device.limits.grid,
            max_workgroups: Ok(None),
            _executable: executable,
        };
        configured.checked(device)
    }

    pub(crate) fn checked(mut self, device: &DeviceInfo) -> Result<Arc<Self>> {
        let Self { backend, launch, info, .. } = &self;
        let mut limits = device.limits;
        limits.workgroup_threads = limits.workgroup_threads.min(backend.max_workgroup_threads());
        limits.shared_memory = limits.shared_memory.min(backend.max_shared_memory());
        check_launch(&info.name, launch, &limits)?;
        self.max_workgroups = max_workgroups(device, &**backend, launch);
        Ok(Arc::new(self))
    }

    /// Says that `error` is about this kernel.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("kernel {:?}", self.info.name))
    }

    /// The workgroups of a grid that a user gave. An axis that overflows is past every limit.
    #[inline]
    pub(crate) fn in_workgroups(&self, grid: [u32; 3]) -> [u32; 3] {
        std::array::from_fn(|axis| grid[axis].saturating_mul(self.grid_scale[axis]))
    }

    /// The bytes of each hidden argument for a `grid` of workgroups.
    pub(crate) fn scratch_lens(&self, grid: [u32; 3]) -> impl Iterator<Item = usize> {
        let times = |len: usize, count: u32| len.saturating_mul(count as usize);
        self.scratch.iter().map(move |&each| grid.into_iter().fold(each, times))
    }

    /// `grid` counts workgroups.
    pub(crate) fn check_grid(&self, grid: [u32; 3]) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        check_axes("grid", grid, self.max_grid)?;
        if let Ok(Some(resident)) = self.max_workgroups {
            check_volume("grid", grid, resident).map_err(|error| {
                error.context("a cooperative grid must all run at once (see `Kernel::occupancy`)")
            })?;
        }
        if let Some(cluster) = self.launch.cluster_size {
            let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
            ensure!(
                divides,
                InvalidArgument,
                "clusters of {cluster:?} do not divide grid {grid:?}"
            );
        }
        Ok(())
    }
}

fn declared(kernel: &KernelInfo) -> Launch {
    Launch {
        workgroup_size: kernel.workgroup_size.unwrap_or(UNSET),
        shared_memory: kernel.shared_memory,
        cluster_size: kernel.cluster_size,
        early: false,
        cooperative: false,
    }
}

fn check_launch(name: &str, launch: &Launch, limits: &Limits) -> Result<()> {
    let check = || {
        let bytes = launch.shared_memory;
        let limit = limits.shared_memory;
        ensure!(
            bytes <= limit,
            OutOfRange,
            "{bytes} bytes of shared memory is past the limit of {limit}"
        );
        if launch.workgroup_size != UNSET {
            check_axes("workgroup size", launch.workgroup_size, limits.workgroup_size)?;
            check_volume("workgroup size", launch.workgroup_size, limits.workgroup_threads)?;
        }
        let check_cluster = |size| check_volume("cluster size", size, limits.cluster_workgroups);
        launch.cluster_size.map_or(Ok(()), check_cluster)
    };
    check().map_err(|error| error.context(format_args!("kernel {name:?}")))
}

fn check_axes(what: &str, size: [u32; 3], limits: [u32; 3]) -> Result<()> {
    for ((axis, size), limit) in AXES.into_iter().zip(size).zip(limits) {
        ensure!(size <= limit, OutOfRange, "{what} {axis} = {size} is past the limit of {limit}");
    }
    Ok(())
}

fn check_volume(what: &str, size: [u32; 3], limit: u32) -> Result<()> {
    let volume: u128 = size.into_iter().map(u128::from).product();
    ensure!(volume > 0, InvalidArgument, "{what} {size:?} is empty");
    ensure!(
        volume <= limit.into(),
        OutOfRange,
        "{what} {size:?} makes {volume}, past the limit of {limit}"
    );
    Ok(())
}
