//! An open GPU.

use std::any::Any;
use std::sync::Arc;

use hal_core::backend::{self, CommandList, DlpackPlace, Extent, Uri};
use hal_core::{DeviceInfo, MemoryKind, QueueOptions, Result, ensure};

use crate::builtins::Builtins;
use crate::driver::{Context, Unassigned, call};
use crate::executable::Executable;
use crate::fault::{Counters, Faults};
use crate::image::Image;
use crate::memory::Allocator;
use crate::prepared::{Mode, Prepared};
use crate::stream::{MAX_LANES, Stream};

pub(crate) struct Device {
    pub(crate) context: Context,
    info: DeviceInfo,
    options: Options,
    allocator: Allocator,
    unassigned: Unassigned,
    builtins: Arc<Builtins>,
}

impl Device {
    pub(crate) fn new(context: Context, info: DeviceInfo, options: Options) -> Result<Self> {
        let allocator = Allocator::new(&context, &info, options.pools)?;
        let counters = (options.faults == Faults::Name).then(|| Counters::new(&context));
        let builtins = Arc::new(Builtins::new(&context, &info, counters.transpose()?));
        Ok(Self { context, info, options, allocator, unassigned: Unassigned::default(), builtins })
    }

    fn load_image(&self, image: Image) -> Result<Box<dyn backend::Executable>> {
        let executable = Executable::load(&self.context, &self.info, image)?;
        self.builtins.load_all()?;
        Ok(Box::new(executable))
    }
}

// SAFETY: each method keeps its contract as its module explains. The GPU's own races on memory
// are not the host's undefined behaviour.
unsafe impl backend::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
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
                DlpackPlace { device_type: CUDA, ordinal: self.info.ordinal as i32 }
            }
            MemoryKind::Pinned => DlpackPlace { device_type: CUDA_HOST, ordinal: 0 },
            MemoryKind::Managed => DlpackPlace { device_type: CUDA_MANAGED, ordinal: 0 },
            _ => return None,
        })
    }

    fn reserve(&self, len: usize) -> Result<Box<dyn backend::Reservation>> {
        Ok(Box::new(self.context.with(|| self.allocator.reserve(len))?))
    }

    #[cfg(unix)]
    fn allocate_shareable(&self, len: usize) -> Result<Box<dyn backend::Memory>> {
        let capacity = self.info.memory;
        ensure!(len as u64 <= capacity, ResourceExhausted, "the GPU has only {capacity} bytes");
        Ok(Box::new(self.context.with(|| self.allocator.reserve(len)?.back_shareable())?))
    }

    #[cfg(unix)]
    unsafe fn import_shared(
        &self,
        descriptor: std::os::fd::BorrowedFd<'_>,
        len: usize,
        permission: hal_core::Permission,
    ) -> Result<Box<dyn backend::Memory>> {
        // SAFETY: the caller's contract is the same.
        let import = || unsafe { self.allocator.reserve(len)?.back_shared(descriptor, permission) };
        Ok(Box::new(self.context.with(import)?))
    }

    unsafe fn copy_from_peer(
        &self,
        target: Extent,
        peer: &dyn backend::Device,
        source: Extent,
    ) -> Option<Result<()>> {
        let peer = (peer as &dyn Any).downcast_ref::<Self>()?;
        // SAFETY: the caller's contract is the same.
        unsafe { self.allocator.copy_from_peer(target, &peer.allocator, source) }
    }

    fn available_memory(&self) -> Result<u64> {
        self.context.with(|| self.allocator.available())
    }

    fn trim(&self) -> Result<()> {
        self.context.with(|| {
            self.allocator.trim()?;
            // Graphs allocate only on a GPU that has pools.
            if self.info.properties.get("memory_pools").is_none_or(|&it| it == 0) {
                return Ok(());
            }
            // SAFETY: the driver keeps what running graphs use, and maps the rest again at a launch.
            unsafe { call!(self.context.api(), cuDeviceGraphMemTrim(self.context.device())) }
        })
    }

    fn load(&self, image: &[u8]) -> Result<Box<dyn backend::Executable>> {
        self.load_image(Image::parse(image)?.with_twins())
    }

    fn load_for_early_launch(&self, image: &[u8]) -> Result<Box<dyn backend::Executable>> {
        // Old PTX may have what the newer version and target no longer allow.
        let early = Image::parse(image)?.with_twins().for_early_launch();
        self.load_image(early).or_else(|_| self.load(image))
    }

    fn prepare(&self, commands: &CommandList) -> Result<Box<dyn Any + Send + Sync>> {
        let prepared = Prepared::new(commands, &self.options, &self.context, &self.builtins)?;
        Ok(Box::new(prepared))
    }

    fn stream(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(self.context.with(|| Stream::new(&self.context, self.builtins.clone()))?))
    }

    fn stream_with(&self, options: &QueueOptions) -> Result<Box<dyn backend::Stream>> {
        let placed = self.context.with(|| self.unassigned.place(&self.context, options))?;
        Ok(Box::new(placed.with(|| Stream::new(&placed, self.builtins.clone()))?))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) mode: Mode,
    pub(crate) lanes: usize,
    pools: bool,
    faults: Faults,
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
        let faults = uri.choice("faults", &[("fast", Faults::Fast), ("name", Faults::Name)])?;
        Ok(Self { mode: uri.choice("mode", &modes)?, lanes, pools: uri.pools()?, faults })
    }
}
