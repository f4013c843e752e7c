//! A backend that runs nothing, notes what hal-core gives it, and finishes work when told to.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::task::Poll;

use hal_core::backend::{self, CollectiveGroup, Command, CommandList, Uri, Work};
use hal_core::{Channel, Device, DeviceInfo, Driver, MemoryKind, Result, error};

#[derive(Default)]
pub(crate) struct Spy {
    info: DeviceInfo,
    /// The path and the `level` option of the last URI opened.
    pub(crate) opened: Mutex<(String, Option<u8>)>,
    /// Each command of the last list prepared.
    pub(crate) prepared: Mutex<Vec<Prepared>>,
    /// Whether the last work had to run serially.
    pub(crate) serial: AtomicBool,
    /// Blocks of memory ever made.
    pub(crate) allocated: AtomicU64,
    /// Runs before each allocation, and may fail it.
    pub(crate) on_allocate: Mutex<Option<Hook>>,
    /// Runs at each submission to a stream.
    pub(crate) on_submit: RwLock<Option<Box<dyn Fn() + Send + Sync>>>,
    /// The bytes that it reports as free, if it is [named](Self::named).
    pub(crate) available: AtomicU64,
    /// How often a stream was asked whether it can wait for an event.
    pub(crate) asked: AtomicU64,
    /// Events are numbered as they are recorded, and are pending from `paused_at` on.
    recorded: AtomicU64,
    paused_at: Mutex<Option<u64>>,
    blocks: Arc<()>,
}

type Hook = Box<dyn FnMut() -> Result<()> + Send>;

pub(crate) struct Prepared {
    pub(crate) is_timestamp: bool,
    pub(crate) is_barrier: bool,
    pub(crate) dependencies: Vec<u32>,
}

impl Spy {
    pub(crate) fn open(options: &str) -> (Device, Arc<Self>) {
        let spy = Arc::<Self>::default();
        (spy.driver().open(&format!("spy?{options}")).unwrap(), spy)
    }

    /// A device of 64 GiB, whose opens give each other their idle memory.
    pub(crate) fn named(uri: &str) -> Arc<Self> {
        let mut spy = Self::default();
        spy.info.uri = uri.into();
        spy.info.memory = 64 << 30;
        Arc::new(spy)
    }

    pub(crate) fn driver(self: &Arc<Self>) -> Driver {
        backend::new_driver(Handle(self.clone()))
    }

    /// A new channel of one rank.
    pub(crate) fn channel(self: &Arc<Self>, device: &Device) -> Channel {
        backend::new_channel(device, Arc::new(Handle(self.clone())))
    }

    /// Work issued from now on does not finish.
    pub(crate) fn pause(&self) {
        *self.paused_at.lock().unwrap() = Some(self.recorded.load(SeqCst));
    }

    /// Lets the oldest paused work finish.
    pub(crate) fn step(&self) {
        *self.paused_at.lock().unwrap().as_mut().unwrap() += 1;
    }

    pub(crate) fn resume(&self) {
        *self.paused_at.lock().unwrap() = None;
    }

    pub(crate) fn live_blocks(&self) -> usize {
        Arc::strong_count(&self.blocks) - 1
    }
}

struct Handle(Arc<Spy>);

impl backend::Driver for Handle {
    fn name(&self) -> &str {
        "spy"
    }

    fn options(&self) -> &[&str] {
        &["level"]
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![self.0.info.clone()])
    }

    fn open(&self, uri: &Uri<'_>) -> Result<Box<dyn backend::Device>> {
        *self.0.opened.lock().unwrap() = (uri.path().into(), uri.option("level")?);
        Ok(Box::new(Self(self.0.clone())))
    }
}

// SAFETY: its memory is initialized, and no command touches it.
unsafe impl backend::Device for Handle {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn available_memory(&self) -> Result<Option<u64>> {
        Ok((self.0.info.memory > 0).then(|| self.0.available.load(SeqCst)))
    }

    fn allocate(&self, kind: MemoryKind, len: usize) -> Result<Box<dyn backend::Memory>> {
        let len = if kind == MemoryKind::Device { 0 } else { len }; // The host never sees those.
        self.0.on_allocate.lock().unwrap().as_mut().map_or(Ok(()), |hook| hook())?;
        Ok(Box::new(Memory {
            address: (self.0.allocated.fetch_add(1, SeqCst) + 1) << 32,
            words: (0..len.div_ceil(8)).map(|_| AtomicU64::new(0)).collect(),
            _counted: self.0.blocks.clone(),
        }))
    }

    unsafe fn import(&self, _: MemoryKind, _: u64, _: usize) -> Result<Box<dyn backend::Memory>> {
        Err(error!(Unsupported, "a spy imports nothing"))
    }

    unsafe fn load(&self, _: &[u8], _: backend::LoadMode) -> Result<Box<dyn backend::Executable>> {
        Err(error!(Unsupported, "a spy loads nothing"))
    }

    fn prepare(&self, commands: &CommandList) -> Result<Box<dyn Any + Send + Sync>> {
        let note = |(index, command)| Prepared {
            is_timestamp: matches!(command, Command::Timestamp { .. }),
            is_barrier: matches!(command, Command::Barrier),
            dependencies: commands.dependencies(index).to_vec(),
        };
        *self.0.prepared.lock().unwrap() = commands.iter().enumerate().map(note).collect();
        Ok(Box::new(()))
    }

    fn stream(&self, _: &hal_core::QueueOptions) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Self(self.0.clone())))
    }
}

impl backend::Stream for Handle {
    fn can_wait(&self, _: &dyn backend::Event) -> bool {
        self.0.asked.fetch_add(1, SeqCst);
        false
    }

    unsafe fn submit(
        &mut self,
        _: &[Arc<dyn backend::Event>],
        work: Option<&Work<'_>>,
    ) -> Result<Arc<dyn backend::Event>> {
        self.0.on_submit.read().unwrap().iter().for_each(|hook| hook());
        work.inspect(|work| self.0.serial.store(work.serial, SeqCst));
        Ok(Arc::new(Event(self.0.clone(), self.0.recorded.fetch_add(1, SeqCst))))
    }
}

// SAFETY: its operations do nothing.
unsafe impl backend::Channel for Handle {
    fn rank(&self) -> u32 {
        0
    }

    fn count(&self) -> u32 {
        1
    }

    fn split(&self, _: Option<u32>, _: i32) -> Result<Option<Arc<dyn backend::Channel>>> {
        Err(error!(Unsupported, "a spy splits nothing"))
    }

    fn lower(self: Arc<Self>, _: CollectiveGroup) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(()))
    }
}

struct Event(Arc<Spy>, u64);

impl backend::Event for Event {
    fn query(&self) -> Poll<Result<()>> {
        let is_paused = self.0.paused_at.lock().unwrap().is_some_and(|first| self.1 >= first);
        if is_paused { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

struct Memory {
    address: u64,
    words: Box<[AtomicU64]>,
    _counted: Arc<()>,
}

impl backend::Memory for Memory {
    fn address(&self) -> u64 {
        self.address
    }

    fn host(&self) -> Option<NonNull<u8>> {
        Some(NonNull::from(&*self.words).cast())
    }
}
