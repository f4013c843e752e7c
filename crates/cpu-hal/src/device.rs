//! The driver and its one device.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use hal_core::backend::{self, Command, CommandList, LoadMode, Uri};
use hal_core::{Device, DeviceInfo, MemoryKind, QueueOptions, Result, ensure, error};

use crate::elf;
use crate::execute::{Engine, NativeOp};
#[cfg(target_os = "linux")]
use crate::mapped::Pages;
use crate::memory::{self, Heap, Imported};
use crate::stream::Stream;

const MAX_THREADS: usize = 1024;

pub(crate) struct CpuDriver;

impl backend::Driver for CpuDriver {
    fn name(&self) -> &str {
        "cpu"
    }

    fn options(&self) -> &[&str] {
        &["threads"]
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![describe(processors())])
    }

    fn open(&self, uri: &Uri<'_>) -> Result<Box<dyn backend::Device>> {
        let path = uri.path();
        ensure!(matches!(path, "" | "0"), NotFound, "there is no CPU {path:?}, only cpu://0");
        let threads = uri.option("threads")?.unwrap_or_else(processors);
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            OutOfRange,
            "threads={threads} is not from 1 to {MAX_THREADS}"
        );
        let info = describe(threads);
        let engine = Engine::new(threads);
        let unassigned = AtomicU32::new(info.compute_units);
        let heap = Heap::new(info.memory);
        Ok(Box::new(CpuDevice {
            #[cfg(target_os = "linux")]
            pages: Pages(heap.clone()),
            heap,
            engine,
            unassigned,
            info,
        }))
    }
}

fn processors() -> usize {
    thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS))
}

fn describe(threads: usize) -> DeviceInfo {
    let mut info = DeviceInfo::default();
    info.driver = "cpu".into();
    info.uri = "cpu://0".into();
    info.name = format!("{} CPU", std::env::consts::ARCH);
    info.memory = memory::installed();
    info.is_host = true;
    info.compute_units = threads as u32;
    info.formats = elf::formats();
    info.limits.grid = [i32::MAX as u32, 65535, 65535];
    info.limits.workgroup_size = [1024, 1024, 64];
    info.limits.workgroup_threads = 1024;
    info.limits.shared_memory = 256 << 20; // All that an IREE kernel can declare.
    info.limits.cluster_workgroups = 1;
    info.features.cooperative_launch = true;

    info.features.control_flow = true;
    info.features.queue_priorities = true;
    info.features.queue_partitions = true;
    info.features.growable_memory = cfg!(target_os = "linux");
    info.features.shareable_memory = cfg!(target_os = "linux");
    info
}

pub(crate) struct CpuDevice {
    info: DeviceInfo,
    heap: Arc<Heap>,
    #[cfg(target_os = "linux")]
    pages: Pages,
    engine: Arc<Engine>,
    /// How many compute units are in no partition.
    unassigned: AtomicU32,
}

impl CpuDevice {
    /// Refuses a device of another backend.
    pub(crate) fn check(device: &Device) -> Result<()> {
        let is_ours = backend::downcast_device::<Self>(device).is_some();
        ensure!(is_ours, InvalidArgument, "{device:?} is not a CPU device");
        Ok(())
    }
}

// SAFETY: memory is initialized and outlives its work, and an event is ready only once its stream's
// thread has left the work.
unsafe impl backend::Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, _: MemoryKind, len: usize) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(self.heap.allocate(len)?))
    }

    unsafe fn import(
        &self,
        _: MemoryKind,
        address: u64,
        _: usize,
    ) -> Result<Box<dyn backend::Memory>> {
        ensure!(address != 0, InvalidArgument, "cannot import a null address");
        Ok(Box::new(Imported(address)))
    }

    #[cfg(target_os = "linux")]
    fn virtual_memory(&self) -> Option<&dyn backend::VirtualMemory> {
        Some(&self.pages)
    }

    #[cfg(target_os = "linux")]
    fn shared_memory(&self) -> Option<&dyn backend::SharedMemory> {
        Some(&self.pages)
    }

    fn available_memory(&self) -> Result<Option<u64>> {
        Ok(Some(self.heap.available()))
    }

    unsafe fn load(&self, image: &[u8], mode: LoadMode) -> Result<Box<dyn backend::Executable>> {
        if mode == LoadMode::Trusted {
            // SAFETY: the caller vouches for the image's code.
            return unsafe { elf::load(image) };
        }
        elf::check(image)?;
        Err(error!(
            FailedPrecondition,
            "loading an ELF library runs its code in this process: use `load_trusted`"
        ))
    }

    fn prepare(&self, commands: &CommandList) -> Result<Box<dyn Any + Send + Sync>> {
        for (index, command) in commands.iter().enumerate() {
            if let Command::Native(native) = command {
                NativeOp::of(&native)?;
            }
            commands.bodies(index).iter().try_for_each(|body| self.prepare(body).map(drop))?;
        }
        Ok(Box::new(()))
    }

    /// A queue with options has threads of its own, so other queues' dispatches never take its
    /// helpers. That is all that a priority means here.
    fn stream(&self, options: &QueueOptions) -> Result<Box<dyn backend::Stream>> {
        if *options == QueueOptions::new() {
            return Ok(Box::new(Stream::new(self.engine.clone(), None)));
        }
        let count = options.compute_units.unwrap_or(0);
        let take = |left: u32| left.checked_sub(count);
        self.unassigned.fetch_update(Relaxed, Relaxed, take).map_err(|left| {
            error!(
                ResourceExhausted,
                "{count} compute units are wanted, but {left} are outside partitions"
            )
        })?;
        let threads = options.compute_units.unwrap_or(self.info.compute_units);
        let engine = Engine::new(threads as usize);
        Ok(Box::new(Stream::new(engine, options.compute_units)))
    }
}
