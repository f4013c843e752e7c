//! An open GPU.

pub(crate) mod discovery;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hal_core::backend::{self, CommandList, DlpackPlace, Extent, LoadMode, Uri};
use hal_core::{DeviceInfo, ErrorKind, MemoryKind, QueueOptions, Result, ensure};

use crate::driver::{Context, Gpu, Unassigned, call};
use crate::exec::prepared::{Mode, Prepared};
use crate::exec::stream::{MAX_LANES, Stream};
use crate::image::Image;
use crate::memory::Allocator;
use crate::module::builtins::Builtins;
use crate::module::executable::Executable;

pub(crate) struct Device {
    pub(crate) context: Context,
    gpu: Arc<Gpu>,
    options: Options,
    allocator: Allocator,
    unassigned: Unassigned,
    builtins: Arc<Builtins>,
}

impl Device {
    pub(crate) fn new(context: Context, gpu: Gpu, options: Options) -> Result<Self> {
        let gpu = Arc::new(gpu);
        let allocator = Allocator::new(&context, &gpu, options.pools)?;
        let builtins = Arc::new(Builtins::new(&context, &gpu.info, options.marks_all));
        Ok(Self { context, gpu, options, allocator, unassigned: Unassigned::default(), builtins })
    }

    fn load_image(&self, image: Image) -> Result<Box<dyn backend::Executable>> {
        let executable = Executable::load(&self.context, &self.gpu, image)?;
        self.builtins.load_all()?;
        Ok(Box::new(executable))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.context.graveyard().empty();
    }
}

// SAFETY: each method keeps its contract as its module explains. The GPU's own races on memory
// are not the host's undefined behaviour.
unsafe impl backend::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Box<dyn backend::Memory>> {
        self.context.with(|| self.allocator.allocate(kind, len))
    }

    unsafe fn import(
        &self,
        kind: MemoryKind,
        address: u64,
        len: usize,
    ) -> Result<Box<dyn backend::Memory>> {
        // SAFETY: the caller's contract is the same.
        self.context.with(|| unsafe { self.allocator.import(kind, address, len) })
    }

    fn dlpack_place(&self, kind: MemoryKind) -> Option<DlpackPlace> {
        const CUDA: i32 = 2;
        const CUDA_HOST: i32 = 3;
        const CUDA_MANAGED: i32 = 13;
        Some(match kind {
            MemoryKind::Device => {
                DlpackPlace { device_type: CUDA, ordinal: self.gpu.info.ordinal as i32 }
            }
            MemoryKind::Pinned => DlpackPlace { device_type: CUDA_HOST, ordinal: 0 },
            MemoryKind::Managed => DlpackPlace { device_type: CUDA_MANAGED, ordinal: 0 },
            _ => return None,
        })
    }

    fn virtual_memory(&self) -> Option<&dyn backend::VirtualMemory> {
        self.gpu.info.features.growable_memory.then_some(&self.allocator)
    }

    #[cfg(unix)]
    fn shared_memory(&self) -> Option<&dyn backend::SharedMemory> {
        self.gpu.info.features.shareable_memory.then_some(&self.allocator)
    }

    unsafe fn copy_from_peer(
        &self,
        target: Extent,
        peer: &dyn backend::Device,
        source: Extent,
    ) -> Result<bool> {
        let Some(peer) = (peer as &dyn Any).downcast_ref::<Self>() else { return Ok(false) };
        // SAFETY: the caller's contract is the same.
        unsafe { self.allocator.copy_from_peer(target, &peer.allocator, source) }
    }

    fn available_memory(&self) -> Result<Option<u64>> {
        self.context.with(|| self.allocator.available()).map(Some)
    }

    fn graph_memory(&self) -> u64 {
        /// As measured on an H100. The host spends 8 KB more.
        const BYTES_PER_NODE: u64 = 2850;
        BYTES_PER_NODE * self.context.graph_nodes().load(Relaxed) as u64
    }

    fn trim(&self) -> Result<()> {
        self.context.with(|| {
            self.allocator.trim()?;
            // Graphs allocate only on a GPU that has pools.
            if !self.gpu.has_memory_pools {
                return Ok(());
            }
            // SAFETY: the driver keeps what running graphs use, and maps the rest again at a launch.
            unsafe { call!(self.context.api(), cuDeviceGraphMemTrim(self.context.device())) }
        })
    }

    unsafe fn load(&self, image: &[u8], mode: LoadMode) -> Result<Box<dyn backend::Executable>> {
        let parse = || Image::parse(image).map(Image::with_twins);
        // Old PTX may have what the newer version and target of an early launch no longer allow, and a
        // kernel may have no room for a mark's parameters. The error of code that is wrong is its own.
        let early =
            (mode == LoadMode::EarlyLaunch).then(|| Ok(parse()?.for_early_launch().with_marks()));
        for image in
            early.into_iter().chain(std::iter::once_with(|| parse().map(Image::with_marks)))
        {
            match self.load_image(image?) {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::InvalidArgument | ErrorKind::Incompatible
                    ) => {}
                loaded => return loaded,
            }
        }
        self.load_image(parse()?)
    }

    fn prepare(&self, commands: &CommandList) -> Result<Box<dyn Any + Send + Sync>> {
        let prepared = Prepared::new(
            commands,
            self.options.mode,
            self.options.lanes,
            &self.context,
            &self.builtins,
        )?;
        Ok(Box::new(prepared))
    }

    fn stream(&self, options: &QueueOptions) -> Result<Box<dyn backend::Stream>> {
        let placed = self.context.with(|| self.unassigned.place(&self.context, options))?;
        Ok(Box::new(placed.with(|| Stream::new(&placed, self.builtins.clone()))?))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) mode: Mode,
    pub(crate) lanes: usize,
    pools: bool,
    /// The option `faults=name`.
    marks_all: bool,
}

impl Options {
    pub(crate) const KEYS: &[&str] = &["mode", "lanes", "stack_size", "heap_size", "faults"];

    pub(crate) fn parse(uri: &Uri<'_>) -> Result<Self> {
        let modes = [("auto", Mode::Auto), ("graph", Mode::Graph), ("stream", Mode::Stream)];
        let lanes = uri.option("lanes")?.unwrap_or(4);
        ensure!(
            (1..=MAX_LANES).contains(&lanes),
            OutOfRange,
            "lanes={lanes} is not from 1 to {MAX_LANES}"
        );
        let marks_all = uri.choice("faults", &[("fast", false), ("name", true)])?;
        Ok(Self { mode: uri.choice("mode", &modes)?, lanes, pools: uri.pools()?, marks_all })
    }
}

impl Context {
    /// The context of `device`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if that is not a CUDA device.
    pub fn of(device: &hal_core::Device) -> Result<&Self> {
        let ours = backend::downcast_device::<Device>(device);
        ours.map(|it| &it.context)
            .ok_or_else(|| hal_core::error!(InvalidArgument, "{device:?} is not a CUDA device"))
    }
}
