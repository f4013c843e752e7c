//! Your own backend: the smallest that runs hal-cts, as this program does.
//!
//! It has host memory and no kernels, and it works on the caller's thread. Timelines, held
//! submissions, pools, staging, validation and tracing all come from hal-core. The suite
//! skips its tests of kernels and channels until `with_kernels` and `with_channels` supply them.

use std::alloc::{self, Layout};
use std::any::Any;
use std::process::ExitCode;
use std::ptr::{self, NonNull};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::Poll;
use std::time::Instant;

use hal_core::backend::{self, Command, CommandList, Region, Uri, Work};
use hal_core::{DeviceInfo, MemoryKind, Result, ensure, error};

const MEMORY: usize = 4 << 30;

fn main() -> ExitCode {
    hal_cts::Suite::new(backend::new_driver(Driver), "tiny").main()
}

struct Driver;

impl backend::Driver for Driver {
    fn name(&self) -> &str {
        "tiny"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut info = DeviceInfo::default();
        (info.driver, info.uri, info.name) = ("tiny".into(), "tiny://0".into(), "Tiny".into());
        (info.memory, info.compute_units) = (MEMORY as u64, 1);
        (info.limits.grid, info.limits.workgroup_size) = ([65535; 3], [64; 3]);
        (info.limits.workgroup_threads, info.limits.cluster_workgroups) = (64, 1);
        Ok(vec![info])
    }

    fn open(&self, uri: &Uri<'_>) -> Result<Box<dyn backend::Device>> {
        let path = uri.path();
        ensure!(matches!(path, "" | "0"), NotFound, "there is no tiny device {path:?}");
        Ok(Box::new(Device(self.devices()?.remove(0))))
    }
}

struct Device(DeviceInfo);

// SAFETY: memory is zeroed and lives until it is dropped. Work is over before its event exists, and
// streams take turns, so they never race.
unsafe impl backend::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, _: MemoryKind, len: usize) -> Result<Box<dyn backend::Memory>> {
        let layout = Layout::from_size_align(len, 64).ok().filter(|_| len <= MEMORY);
        // SAFETY: hal-core never asks for zero bytes.
        let start = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc_zeroed(layout) }));
        let start = start.ok_or_else(|| error!(ResourceExhausted, "no room for {len} bytes"))?;
        Ok(Box::new(Memory { address: start.as_ptr().expose_provenance() as u64, owned: layout }))
    }

    unsafe fn import(
        &self,
        _: MemoryKind,
        address: u64,
        _: usize,
    ) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(Memory { address, owned: None }))
    }

    unsafe fn load(&self, _: &[u8], _: backend::LoadMode) -> Result<Box<dyn backend::Executable>> {
        Err(error!(Incompatible, "this device loads no format"))
    }

    fn prepare(&self, commands: &CommandList) -> Result<Box<dyn Any + Send + Sync>> {
        let is_foreign = commands.iter().any(|command| matches!(command, Command::Native(_)));
        ensure!(!is_foreign, InvalidArgument, "this device has no native operations");
        Ok(Box::new(()))
    }

    fn stream(&self, _: &hal_core::QueueOptions) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Stream))
    }
}

struct Memory {
    address: u64,
    owned: Option<Layout>,
}

impl backend::Memory for Memory {
    fn address(&self) -> u64 {
        self.address
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(pointer(self.address))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(layout) = self.owned {
            // SAFETY: `allocate` made it with this layout.
            unsafe { alloc::dealloc(pointer(self.address), layout) };
        }
    }
}

struct Stream;

impl backend::Stream for Stream {
    unsafe fn submit(
        &mut self,
        _: &[Arc<dyn backend::Event>],
        work: Option<&Work<'_>>,
    ) -> Result<Arc<dyn backend::Event>> {
        static TURN: Mutex<()> = Mutex::new(());
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let Some(work) = work else { return Ok(Arc::new(Done)) };
        let _turn = TURN.lock().unwrap();
        let bytes = |region: Region| {
            let extent = region.resolve(work.table);
            // SAFETY: hal-core has checked the region, a command's regions are disjoint, and it
            // is our turn.
            unsafe { std::slice::from_raw_parts_mut(pointer(extent.address), extent.len) }
        };
        // Program order always satisfies the dependencies.
        for command in work.commands.iter() {
            match command {
                Command::Fill { target, pattern, .. } => {
                    let pattern = pattern.to_ne_bytes().into_iter().cycle();
                    bytes(target).iter_mut().zip(pattern).for_each(|(byte, value)| *byte = value);
                }
                Command::Copy { source, target } => bytes(target).copy_from_slice(bytes(source)),
                Command::Timestamp { target } => {
                    let now = EPOCH.elapsed().as_nanos() as u64;
                    bytes(target).copy_from_slice(&now.to_ne_bytes());
                }
                Command::Barrier => {}
                other => return Err(error!(Unsupported, "this device cannot run {other:?}")),
            }
        }
        Ok(Arc::new(Done))
    }
}

struct Done;

impl backend::Event for Done {
    fn query(&self) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
