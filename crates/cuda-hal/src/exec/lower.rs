//! Kernel launches in the form that both streams and graphs take.

use std::any::Any;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use cuda_driver_sys::{
    CUDA_KERNEL_NODE_PARAMS, CUfunction, CUlaunchAttribute, CUlaunchAttributeID,
};
use hal_core::backend::{
    Argument, Command, CommandList, Dispatch, Extent, OccupancyQueries, Region,
};
use hal_core::{DeviceInfo, Error, Result, ensure, error};

use crate::module::builtins::Builtins;
use crate::module::kernel::{Kernel, cluster_attribute};

/// One launch, whose argument pointers are valid for `'a`. The driver copies what they point to.
pub(crate) struct Launch<'a> {
    pub(crate) params: CUDA_KERNEL_NODE_PARAMS,
    cluster_size: Option<[u32; 3]>,
    cooperative: bool,
    /// Whether it may start before the kernel before it ends.
    pub(crate) early: bool,
    /// Whether its grid has turned out empty. `params` then has the smallest that it could run.
    pub(crate) is_empty: bool,
    arguments: PhantomData<&'a ()>,
}

impl Launch<'_> {
    /// Its grid, unless that is empty.
    pub(crate) fn grid(&self) -> Option<[u32; 3]> {
        (!self.is_empty).then_some([
            self.params.gridDimX,
            self.params.gridDimY,
            self.params.gridDimZ,
        ])
    }

    /// Those that a stream's launch and a graph's node both take.
    pub(crate) fn attributes(&self) -> impl Iterator<Item = CUlaunchAttribute> {
        let cooperative = self.cooperative.then(|| {
            let mut attribute = attribute(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
            attribute.value.cooperative = 1;
            attribute
        });
        self.cluster_size.map(cluster_attribute).into_iter().chain(cooperative)
    }
}

pub(crate) fn attribute(id: CUlaunchAttributeID) -> CUlaunchAttribute {
    CUlaunchAttribute { id, ..Default::default() }
}

/// Turns commands into launches, reusing its memory from one to the next.
pub(crate) struct Lowering {
    builtins: Arc<Builtins>,
    /// How many multiprocessors the queue has, if not all.
    partition: Option<u32>,
    /// The address at which the queue's kernels store their marks.
    progress: u64,
    /// The values of a dispatch that the table has a say in.
    values: Vec<u8>,
    arguments: Arguments,
}

#[derive(Default)]
struct Arguments {
    /// One for each argument; those of values are unused.
    words: Vec<u64>,
    pointers: Vec<*mut c_void>,
}

// SAFETY: the pointers are rewritten before each use.
unsafe impl Send for Arguments {}

enum Value<'a> {
    Word(u64),
    Bytes(&'a [u8]),
}

impl Lowering {
    pub(crate) fn new(builtins: Arc<Builtins>, partition: Option<u32>, progress: u64) -> Self {
        Self { builtins, partition, progress, values: Vec::new(), arguments: Arguments::default() }
    }

    /// A dispatch, a timestamp, a fill or a copy, as a kernel.
    pub(crate) fn kernel<'a>(
        &'a mut self,
        command: &Command<'a>,
        table: &[u64],
    ) -> Result<Launch<'a>> {
        let address = |region: &Region| region.resolve(table).address;
        match command {
            Command::Dispatch(dispatch) => self.dispatch(dispatch, table),
            Command::Timestamp { target } => {
                let [timestamp, _] = self.builtins.timestamp_and_mark()?;
                Ok(self.arguments.of_words(timestamp, [address(target)]))
            }
            Command::Copy { source, target } => {
                let [copy, _] = self.builtins.copy_and_fill()?;
                Ok(self.transfer(copy, target.resolve(table), address(source)))
            }
            Command::Fill { target, pattern, .. } => {
                let [_, fill] = self.builtins.copy_and_fill()?;
                Ok(self.transfer(fill, target.resolve(table), (*pattern).into()))
            }
            _ => Err(unsupported(command)),
        }
    }

    fn dispatch<'a>(&'a mut self, dispatch: &Dispatch<'a>, table: &[u64]) -> Result<Launch<'a>> {
        let kernel: &Kernel = (dispatch.kernel as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(InvalidArgument, "it is not a CUDA kernel"))?;
        let mut dispatch = dispatch.resolve(table, &mut self.values)?;
        if let Some(units) = self.partition.filter(|_| dispatch.launch.cooperative) {
            check_resident(kernel, &dispatch, &self.builtins.info, units)?;
        }
        let arguments = dispatch.arguments().map(|argument| match argument {
            Argument::Buffer(region) => Value::Word(region.resolve(table).address),
            Argument::Value(bytes) => Value::Bytes(bytes),
        });
        let mark = [self.progress, dispatch.mark];
        let mark = if dispatch.kernel.stores_mark() { &mark[..] } else { &[] };
        let mut launch =
            self.arguments.single_thread(kernel.function_for(&dispatch), arguments, mark);
        if dispatch.grid.contains(&0) {
            launch.is_empty = true;
            dispatch.grid = dispatch.launch.cluster_size.unwrap_or([1; 3]);
        }
        let params = &mut launch.params;
        [params.gridDimX, params.gridDimY, params.gridDimZ] = kernel.grid(&dispatch);
        [params.blockDimX, params.blockDimY, params.blockDimZ] = dispatch.launch.workgroup_size;
        params.sharedMemBytes = dispatch.launch.shared_memory;
        launch.cluster_size = dispatch.launch.cluster_size;
        launch.cooperative = dispatch.launch.cooperative;
        launch.early = kernel.is_early(dispatch.launch);
        kernel.note_launch(&dispatch);
        Ok(launch)
    }

    /// `with` is a copy's source or a fill's pattern.
    fn transfer(&mut self, function: CUfunction, target: Extent, with: u64) -> Launch<'_> {
        const THREADS: usize = 256;
        const BYTES_PER_THREAD: usize = 16;
        /// Enough to fill any GPU. Past that, each thread takes several turns.
        const MAX_WORKGROUPS: usize = 1 << 13;
        let workgroups = target.len.div_ceil(THREADS * BYTES_PER_THREAD).min(MAX_WORKGROUPS);
        let mut launch =
            self.arguments.of_words(function, [target.address, with, target.len as u64]);
        launch.params.gridDimX = workgroups as u32;
        launch.params.blockDimX = THREADS as u32;
        launch
    }

    /// The first kernel of `decide.ptx`.
    pub(crate) fn decide(&mut self, arguments: [u64; 5]) -> Result<Launch<'_>> {
        let [decide, _] = self.builtins.decide_and_idle()?;
        Ok(self.arguments.of_words(decide, arguments))
    }

    /// A kernel that does nothing.
    pub(crate) fn idle(&mut self) -> Result<Launch<'_>> {
        let [_, idle] = self.builtins.decide_and_idle()?;
        Ok(self.arguments.of_words(idle, []))
    }

    /// The kernel to launch before command `index` of `list`, if that is to store its mark and cannot.
    pub(crate) fn mark(&mut self, list: &CommandList, index: usize) -> Result<Option<Launch<'_>>> {
        let needs_one = || match list.command(index) {
            Command::Dispatch(dispatch) => !dispatch.kernel.stores_mark(),
            command => matches!(command, Command::Native(_)),
        };
        if !(self.builtins.marks_all && needs_one()) {
            return Ok(None);
        }
        let [_, mark] = self.builtins.timestamp_and_mark()?;
        Ok(Some(self.arguments.of_words(mark, [self.progress, list.mark(index)])))
    }
}

impl Arguments {
    fn of_words<const N: usize>(&mut self, function: CUfunction, words: [u64; N]) -> Launch<'_> {
        self.single_thread(function, std::iter::empty(), &words)
    }

    /// `more` come after the `arguments`.
    fn single_thread<'a>(
        &'a mut self,
        function: CUfunction,
        arguments: impl ExactSizeIterator<Item = Value<'a>>,
        more: &[u64],
    ) -> Launch<'a> {
        self.words.resize(arguments.len() + more.len(), 0);
        let arguments = arguments.chain(more.iter().copied().map(Value::Word));
        self.pointers.clear();
        self.pointers.extend(arguments.zip(&mut self.words).map(|(value, word)| match value {
            Value::Bytes(bytes) => bytes.as_ptr().cast_mut().cast::<c_void>(),
            Value::Word(value) => {
                *word = value;
                std::ptr::from_mut(word).cast()
            }
        }));
        let params = CUDA_KERNEL_NODE_PARAMS {
            func: function,
            gridDimX: 1,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: 1,
            blockDimY: 1,
            blockDimZ: 1,
            kernelParams: self.pointers.as_mut_ptr(),
            ..Default::default()
        };
        Launch {
            params,
            cluster_size: None,
            cooperative: false,
            early: false,
            is_empty: false,
            arguments: PhantomData,
        }
    }
}

/// Refuses a cooperative grid that a partition of so many `units` cannot run at once. The driver
/// would launch it, and it would hang.
fn check_resident(
    kernel: &Kernel,
    dispatch: &Dispatch<'_>,
    device: &DeviceInfo,
    units: u32,
) -> Result<()> {
    let everywhere = kernel.occupancy(device, dispatch.launch)?.workgroups;
    let resident = u64::from(everywhere) * u64::from(units) / u64::from(device.compute_units);
    let workgroups: u64 = dispatch.grid.map(u64::from).into_iter().product();
    ensure!(
        workgroups <= resident,
        OutOfRange,
        "{workgroups} cooperative workgroups do not fit the queue's {units} compute units"
    );
    Ok(())
}

/// Says which kernel a driver's error is about.
pub(crate) fn blame(command: &Command<'_>, error: Error) -> Error {
    match command {
        Command::Dispatch(dispatch) => error.context(format_args!("kernel {:?}", dispatch.name)),
        _ => error,
    }
}

/// For commands that a later hal-core adds.
pub(crate) fn unsupported(command: &Command<'_>) -> Error {
    error!(Unsupported, "this version of cuda-hal cannot run {command:?}")
}
