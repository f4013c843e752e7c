//! Kernels and native operations written as Rust closures.

use std::any::type_name;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::{fmt, slice};

use hal_core::backend::{self, Native};
use hal_core::{
    Device, ErrorKind, Executable, Kernel, KernelInfo, Pod, Result, ScalarKind, Variable, ensure,
    error,
};

use crate::device::CpuDevice;
use crate::execute::{NativeOp, Run};
use crate::launch::{self, Argument, Code, Entry, Launch};
use crate::memory::pointer;

/// Makes a kernel that calls `body` once for each workgroup, on several threads at a time.
///
/// `info` is a name, or a [`KernelInfo`] with parameters for dispatches to be checked against. The
/// workgroup size defaults to one. An error or a panic fails the submission as
/// [`Aborted`](ErrorKind::Aborted). See the [crate's example](crate).
///
/// # Errors
///
/// Those of [`executable`].
pub fn kernel(
    device: &Device,
    info: impl Into<KernelInfo>,
    body: impl Fn(&Workgroup<'_>) -> Result<()> + Send + Sync + 'static,
) -> Result<Kernel> {
    executable(device, [Function::new(info, body)])?.kernel_at(0)
}

/// Makes an executable of several closures, for code that looks its kernels up by name.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// use cpu_hal::Function;
///
/// let device = cpu_hal::open("cpu")?;
/// let store = |name, value: u32| {
///     Function::new(name, move |group| Ok(group.buffer(0)?[group.index()].set(value)))
/// };
/// let executable = cpu_hal::executable(&device, [store("zeros", 0), store("ones", 1)])?;
/// assert_eq!(executable.kernel("ones")?.info().name, "ones");
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// `InvalidArgument` if `device` is not of this crate.
pub fn executable(
    device: &Device,
    functions: impl IntoIterator<Item = Function>,
) -> Result<Executable> {
    CpuDevice::check(device)?;
    let kernels = functions.into_iter().map(|function| (function.info, function.entry));
    backend::new_executable(device, kernels.collect::<launch::Executable>())
}

impl NativeOp {
    /// An operation that calls `body` on the queue's thread. It runs as a single workgroup whose
    /// arguments are the operands, and fails as a [`kernel`] does.
    pub fn new(body: impl Fn(&Workgroup<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self(Box::new(Closure(body)))
    }
}

/// One kernel of an [`executable`].
#[derive(Clone)]
pub struct Function {
    info: KernelInfo,
    entry: Entry,
}

impl Function {
    /// See [`kernel`].
    pub fn new(
        info: impl Into<KernelInfo>,
        body: impl Fn(&Workgroup<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let mut info = info.into();
        info.workgroup_size.get_or_insert([1; 3]);
        Self { info, entry: Entry(Arc::new(Closure(body))) }
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Function").field(&self.info.name).finish()
    }
}

/// What one call of a closure kernel is to do: its place in the grid, and the arguments.
///
/// Workgroups run at the same time and all see whole buffers. Whoever
/// [dispatches](hal_core::Recorder::dispatch) the kernel promises that they do not race.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// use std::sync::atomic::Ordering::Relaxed;
///
/// let device = cpu_hal::open("cpu")?;
/// let sum = cpu_hal::kernel(&device, "sum", |group| {
///     let item = group.buffer::<u32>(0)?[group.index()].get();
///     group.atomics(1)?[0].fetch_add(item, Relaxed);
///     Ok(())
/// })?;
/// let items = device.upload(&[1u32, 2, 3])?;
/// let total = device.upload(&[0u32])?;
/// // SAFETY: the items are only read, and the total is updated atomically.
/// unsafe { device.queue(0).dispatch(&sum, 3, hal_core::args![items.read(), total]) }.send()?;
/// assert_eq!(total.download::<u32>()?, [6]);
/// # Ok(()) }
/// ```
#[doc(alias = "block")]
#[derive(Debug)]
pub struct Workgroup<'a> {
    id: [u32; 3],
    grid: [u32; 3],
    size: [u32; 3],
    arguments: &'a [Argument<'a>],
    /// A raw pointer, which also keeps the workgroup on its thread, as its cells need.
    shared: *mut [u8],
    /// For a native operation, that and the submission's table.
    native: Option<(&'a Native<'a>, &'a [u64])>,
}

impl Workgroup<'_> {
    /// Its position along each axis of the grid.
    #[doc(alias = "blockIdx")]
    pub fn id(&self) -> [u32; 3] {
        self.id
    }

    /// Its position among all workgroups, with x varying fastest.
    pub fn index(&self) -> usize {
        let [x, y, z] = self.id.map(u64::from);
        let [width, height, _] = self.grid.map(u64::from);
        (x + width * (y + height * z)) as usize
    }

    /// How many workgroups there are along each axis.
    #[doc(alias = "gridDim")]
    pub fn grid(&self) -> [u32; 3] {
        self.grid
    }

    /// The kernel's workgroup size: how many GPU threads this one call stands for.
    #[doc(alias = "blockDim")]
    pub fn size(&self) -> [u32; 3] {
        self.size
    }

    /// The value that is argument `index`.
    ///
    /// # Errors
    ///
    /// `OutOfRange` if there is no such argument, and `InvalidArgument` unless it is a value of `T`'s
    /// size.
    pub fn value<T: Pod>(&self, index: usize) -> Result<T> {
        let Argument::Value(bytes, kind) = self.argument(index)? else {
            return Err(error!(InvalidArgument, "argument {index} is a buffer, not a value"));
        };
        ScalarKind::check(ScalarKind::of::<T>(), kind)
            .map_err(|error| error.context(format_args!("argument {index}")))?;
        bytemuck::try_pod_read_unaligned(bytes).map_err(|_| {
            let len = bytes.len();
            let name = type_name::<T>();
            error!(InvalidArgument, "argument {index} has {len} bytes, which is not one `{name}`")
        })
    }

    /// The buffer that is argument `index`, as all the whole `T`s that it holds.
    ///
    /// # Errors
    ///
    /// `OutOfRange` if there is no such argument, and `InvalidArgument` unless it is a buffer aligned
    /// for `T`.
    pub fn buffer<T: Pod>(&self, index: usize) -> Result<&[Cell<T>]> {
        let Argument::Buffer(extent) = self.argument(index)? else {
            return Err(error!(InvalidArgument, "argument {index} is a value, not a buffer"));
        };
        // SAFETY: the submission keeps the buffer alive, and its recorder ruled out races.
        unsafe { cells(pointer(extent), extent.len) }
            .map_err(|error| error.context(format_args!("argument {index}")))
    }

    /// Argument `index` as words that all workgroups may update at once.
    ///
    /// # Errors
    ///
    /// Those of [`buffer`](Self::buffer).
    pub fn atomics(&self, index: usize) -> Result<&[AtomicU32]> {
        let cells = self.buffer::<u32>(index)?;
        // SAFETY: the two have one size, and the alignment of 4 that `buffer` has checked.
        Ok(unsafe { slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) })
    }

    /// The kernel's [shared memory](Kernel::with_shared_memory), which starts unspecified.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it is not aligned for `T`.
    pub fn shared<T: Pod>(&self) -> Result<&[Cell<T>]> {
        // SAFETY: no other workgroup has these bytes while this one runs.
        unsafe { cells(self.shared.cast(), self.shared.len()) }
    }

    /// The value of a native operation's `variable` in this submission.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` in a kernel, or unless its [`read`](Variable::read) was listed among the operands.
    pub fn get<T: Pod>(&self, variable: Variable<T>) -> Result<T> {
        let in_kernel = || error!(InvalidArgument, "a kernel gets a variable as an argument");
        let (native, table) = self.native.ok_or_else(in_kernel)?;
        backend::variable_value(native, table, variable)
    }

    fn argument(&self, index: usize) -> Result<Argument<'_>> {
        let count = self.arguments.len();
        let missing = || error!(OutOfRange, "there is no argument {index} among {count}");
        self.arguments.get(index).copied().ok_or_else(missing)
    }
}

/// # Safety
///
/// For `'a`, the bytes are initialized and writable, and no access through the cells races.
unsafe fn cells<'a, T: Pod>(start: *mut u8, len: usize) -> Result<&'a [Cell<T>]> {
    let start = start.cast::<Cell<T>>();
    let count = len.checked_div(size_of::<T>()).unwrap_or(0);
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(start.is_aligned(), InvalidArgument, "it is not aligned for `{}`", type_name::<T>());
    // SAFETY: any initialized bytes are a valid `Pod`, and cells may alias.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

struct Closure<F>(F);

impl<F: Fn(&Workgroup<'_>) -> Result<()>> Closure<F> {
    /// Only the device can say that it is lost, so whatever the closure says becomes `Aborted`.
    fn call(&self, workgroup: &Workgroup<'_>) -> Result<()> {
        self.0(workgroup).map_err(|error| error.with_kind(ErrorKind::Aborted))
    }
}

impl<F: Fn(&Workgroup<'_>) -> Result<()> + Send + Sync> Code for Closure<F> {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let Launch { grid, workgroup_size: size, shared_memory, ref arguments, .. } = *launch;
        launch.for_each(|place| {
            let shared = std::ptr::slice_from_raw_parts_mut(place.shared, shared_memory as usize);
            self.call(&Workgroup { id: place.id, grid, size, arguments, shared, native: None })
        })
    }
}

impl<F: Fn(&Workgroup<'_>) -> Result<()> + Send + Sync> Run for Closure<F> {
    unsafe fn run(&self, native: &Native<'_>, table: &[u64]) -> Result<()> {
        let arguments = &native
            .operands
            .iter()
            .map(|it| Argument::Buffer(it.resolve(table)))
            .collect::<Vec<_>>();
        let native = Some((native, table));
        self.call(&Workgroup {
            id: [0; 3],
            grid: [1; 3],
            size: [1; 3],
            arguments,
            shared: &mut [],
            native,
        })
    }
}
