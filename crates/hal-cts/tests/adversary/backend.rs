//! A backend that takes every liberty the contract gives it.
//!
//! cpu-hal runs commands in program order and cannot wait for events, so it would never show a
//! missing dependency. This one runs the *latest* command whose dependencies have run, and its
//! streams lag behind their callers and wait for each other, as a GPU's do.

use std::any::Any;
use std::collections::BinaryHeap;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock, mpsc};
use std::task::Poll;
use std::time::Duration;
use std::{ptr, thread};

use hal_core::backend::{self, Argument, Command, CommandList, Dispatch, Region, Uri, Work};
use hal_core::{DeviceInfo, Features, KernelInfo, MemoryKind, Result, error};

/// The most workgroups along an axis.
const MAX_COUNT: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Defect {
    None,
    /// The middle command of each list loses one dependency.
    LosesAnEdge,
    /// The edges are trusted even when slots alias.
    IgnoresAliasing,
    /// Streams do not wait for each other's events.
    SkipsWaits,
}

pub(crate) fn open(defect: Defect, features: Features) -> hal_core::Device {
    backend::new_driver(Driver { defect, features }).open("adversary").unwrap()
}

struct Driver {
    defect: Defect,
    features: Features,
}

impl backend::Driver for Driver {
    fn name(&self) -> &str {
        "adversary"
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut info = DeviceInfo::default();
        info.limits.grid = [MAX_COUNT; 3];
        info.limits.workgroup_size = [64; 3];
        info.limits.workgroup_threads = 64;
        info.features = self.features;
        Ok(vec![info])
    }

    fn open(&self, _: &Uri<'_>) -> Result<Box<dyn backend::Device>> {
        Ok(Box::new(Device { info: self.devices()?.remove(0), defect: self.defect }))
    }
}

struct Device {
    info: DeviceInfo,
    defect: Defect,
}

// SAFETY: with no defect, it keeps the contracts. A defect only reorders work whose memory is
// pooled until the device closes, and `RUNNING` keeps that work from racing.
unsafe impl backend::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, _: MemoryKind, len: usize) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(Memory((0..len.div_ceil(64)).map(|_| Line::default()).collect())))
    }

    unsafe fn import(&self, _: MemoryKind, _: u64, _: usize) -> Result<Box<dyn backend::Memory>> {
        Err(error!(Unsupported, "this backend imports nothing"))
    }

    unsafe fn load(&self, _: &[u8], _: backend::LoadMode) -> Result<Box<dyn backend::Executable>> {
        Ok(Box::new(Executable(["mix", "mix_packed", "delay"].map(KernelInfo::new))))
    }

    fn prepare(&self, _: &CommandList) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(()))
    }

    fn stream(&self, _: &hal_core::QueueOptions) -> Result<Box<dyn backend::Stream>> {
        let (sender, tasks) = mpsc::channel::<Task>();
        thread::spawn(move || tasks.into_iter().for_each(|task| task()));
        Ok(Box::new(Stream { sender, defect: self.defect }))
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "it is reached by address")] [AtomicU32; 16]);

struct Memory(Box<[Line]>);

impl backend::Memory for Memory {
    fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    fn host(&self) -> Option<NonNull<u8>> {
        Some(NonNull::from(&*self.0).cast())
    }
}

struct Executable([KernelInfo; 3]);
struct Kernel;

impl backend::Kernel for Kernel {}

// SAFETY: it has no globals.
unsafe impl backend::Executable for Executable {
    fn kernels(&self) -> &[KernelInfo] {
        &self.0
    }

    fn kernel(&self, _: usize) -> Result<Box<dyn backend::Kernel>> {
        Ok(Box::new(Kernel))
    }
}

type Task = Box<dyn FnOnce() + Send>;

struct Stream {
    sender: mpsc::Sender<Task>,
    defect: Defect,
}

#[derive(Clone, Default)]
struct Event(Arc<OnceLock<()>>);

impl backend::Event for Event {
    fn query(&self) -> Poll<Result<()>> {
        self.0.get().map_or(Poll::Pending, |()| Poll::Ready(Ok(())))
    }
}

impl Stream {
    fn enqueue(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        self.sender.send(Box::new(task)).map_err(|_| error!(DeviceLost, "the stream panicked"))
    }

    fn wait(&mut self, event: &dyn backend::Event) -> Result<()> {
        let event = (event as &dyn Any).downcast_ref::<Event>().unwrap().clone();
        match self.defect {
            Defect::SkipsWaits => Ok(()),
            _ => self.enqueue(move || *event.0.wait()),
        }
    }

    unsafe fn execute(&mut self, work: &Work<'_>) -> Result<()> {
        static RUNNING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let commands = work.commands.clone();
        let run = Run { table: work.table.to_vec(), serial: work.serial, defect: self.defect };
        self.enqueue(move || {
            if fastrand::u8(0..4) == 0 {
                thread::sleep(Duration::from_micros(fastrand::u64(..2000)));
            }
            let _running = RUNNING.lock();
            // SAFETY: the caller keeps the memory valid until the next event, which comes later.
            unsafe { run.list(&commands) };
        })
    }
}

impl backend::Stream for Stream {
    fn can_wait(&self, _: &dyn backend::Event) -> bool {
        true
    }

    unsafe fn submit(
        &mut self,
        after: &[Arc<dyn backend::Event>],
        work: Option<&Work<'_>>,
    ) -> Result<Arc<dyn backend::Event>> {
        after.iter().try_for_each(|event| self.wait(&**event))?;
        // SAFETY: the caller's contract is the same.
        work.map_or(Ok(()), |work| unsafe { self.execute(work) })?;
        let event = Event::default();
        let ready = event.0.clone();
        self.enqueue(move || _ = ready.set(()))?;
        Ok(Arc::new(event))
    }
}

/// The order furthest from program order that the dependencies allow.
fn latest_first(commands: &CommandList, defect: Defect) -> Vec<usize> {
    let (mut followers, mut missing) = (vec![Vec::new(); commands.len()], Vec::new());
    for index in 0..commands.len() {
        let lost = usize::from(defect == Defect::LosesAnEdge && index == commands.len() / 2);
        let dependencies = commands.dependencies(index).iter().skip(lost);
        missing.push(dependencies.len());
        dependencies.for_each(|earlier| followers[*earlier as usize].push(index));
    }
    let mut ready: BinaryHeap<_> = (0..commands.len()).filter(|it| missing[*it] == 0).collect();
    let mut order = Vec::new();
    while let Some(index) = ready.pop() {
        order.push(index);
        for &follower in &followers[index] {
            missing[follower] -= 1;
            ready.extend((missing[follower] == 0).then_some(follower));
        }
    }
    order
}

/// One submission. Its methods need its memory to be valid, and nothing else to be using that.
struct Run {
    table: Vec<u64>,
    serial: bool,
    defect: Defect,
}

impl Run {
    unsafe fn list(&self, commands: &CommandList) {
        let order = match self.serial && self.defect != Defect::IgnoresAliasing {
            true => (0..commands.len()).collect(),
            false => latest_first(commands, self.defect),
        };
        // SAFETY: the contract is the same.
        order.into_iter().for_each(|index| unsafe { self.command(commands.command(index)) });
    }

    unsafe fn command(&self, command: Command<'_>) {
        let start = |region: Region| pointer::<u8>(region.resolve(&self.table).address);
        // SAFETY: hal-core has checked the ranges, and the suite passes what the kernels take.
        unsafe {
            let is_set = |condition| start(condition).cast::<u32>().read() != 0;
            match command {
                Command::Fill { target, pattern, .. } => {
                    let pattern = pattern.to_ne_bytes();
                    (0..target.len()).for_each(|i| start(target).add(i).write(pattern[i % 4]));
                }
                Command::Copy { source, target } => {
                    start(source).copy_to(start(target), target.len())
                }
                Command::Dispatch(dispatch) => {
                    self.dispatch(&dispatch.resolve(&self.table, &mut Vec::new()).unwrap());
                }
                Command::Loop(it) => (0..it.max_turns(&self.table))
                    .take_while(|_| is_set(it.condition))
                    .for_each(|_| self.list(it.body)),
                Command::Branch(it) if is_set(it.condition) => self.list(it.then),
                Command::Branch(it) => self.list(it.otherwise),
                _ => {}
            }
        }
    }

    /// All three kernels start with two addresses.
    unsafe fn dispatch(&self, dispatch: &Dispatch<'_>) {
        let mut bytes = Vec::new();
        dispatch.arguments().for_each(|argument| match argument {
            Argument::Buffer(it) => bytes.extend(it.resolve(&self.table).address.to_ne_bytes()),
            Argument::Value(it) => bytes.extend(it),
        });
        let [a, b] = bytemuck::pod_read_unaligned::<[u64; 2]>(&bytes[..16]).map(pointer::<u32>);
        let [n, k]: [u32; 2] = match dispatch.name {
            "delay" => [1, 0],
            _ => bytemuck::pod_read_unaligned(&bytes[16..]),
        };
        for i in 0..n.min(dispatch.grid[0].saturating_mul(64)) as usize {
            // SAFETY: the suite passes `n` words of each.
            unsafe { *b.add(i) = (*b.add(i)).wrapping_mul(k).wrapping_add(*a.add(i)) };
        }
    }
}

fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}
