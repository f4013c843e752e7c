//! Queues, and the operations that can be sent to them.

mod actions;
mod execute;
mod host;
mod host_access;
mod host_buffer;
mod peer;
mod readback;
mod set;
pub(crate) mod staging;
mod submission;
mod timed;

use std::fmt;

use self::actions::{Alloca, Dealloca};
use self::execute::Execute;
pub use self::host_buffer::HostBuffer;
pub use self::readback::Readback;
pub(crate) use self::set::QueueSet;
pub use self::submission::Submission;
use crate::memory::Allocation;
use crate::schedule::{Action, Barrier, Timepoint};
use crate::signature::Arguments;
use crate::{
    Arg, AsBuffer, Buffer, CommandBuffer, Device, Dimensions, Holds, Kernel, Pod, Recorder, Result,
    TypedKernel, Wait,
};

/// One of a device's independent lines of work, from [`Device::queue`].
///
/// Each method starts a [`Submission`], which takes effect when it is [sent](Submission::send).
/// By default a submission runs after the previous one on its queue, whether that failed or not.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let (x, y) = (device.allocate(8)?, device.allocate(8)?);
/// let queue = device.queue(0);
/// queue.fill(&x, 7u32).send()?;
/// queue.copy(&x, &y).send()?.wait()?; // after the fill
/// assert_eq!(y.download::<u32>()?, [7, 7]);
/// # Ok(()) }
/// ```
#[doc(alias("stream", "CUstream"))]
#[derive(Clone)]
pub struct Queue {
    device: Device,
    index: usize,
}

impl Queue {
    pub(crate) fn new(device: Device, index: usize) -> Self {
        Self { device, index }
    }

    /// Names the queue in errors, traces and snapshots, for all its handles.
    #[must_use]
    pub fn with_label(self, label: &str) -> Self {
        self.device.scheduler(self.index).label.set(label);
        self
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its position among the device's queues. Those from [`Device::new_queue`] come after all the
    /// others, the hidden one of transfers included.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many of the device's compute units its kernels run on.
    pub fn compute_units(&self) -> u32 {
        self.device.queues().partition(self.index).unwrap_or(self.device.info().compute_units)
    }

    /// Runs a command buffer. If it has slots, [`bind`](Submission::bind) them.
    #[doc(alias = "cuGraphLaunch")]
    pub fn submit(&self, commands: &CommandBuffer) -> Submission {
        let owned = self.device.check_owns("the command buffer", &commands.0.device);
        self.start(owned.map(|()| Execute::new(commands.clone(), self.index)))
    }

    /// Does now what would slow the first [`submit`](Self::submit) of `commands` to this queue, and
    /// runs none of them. It allocates their [scratch](Recorder::scratch) memory, and on CUDA
    /// builds and uploads their graph.
    ///
    /// Slots must be [bound](Submission::bind). A variable that is not [set](Submission::set) takes the
    /// value nearest to 1 that it admits. Prepare it once for each set of values or buffers that will
    /// recur, such as each batch size. Prepare the command buffer with the most scratch memory first,
    /// since a larger block moves the others'.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let word = device.upload(&[1u32])?;
    /// let mut rec = device.record_reusable();
    /// rec.fill(&word, 2u32)?;
    /// device.queue(0).prepare(&rec.finish()?).send()?.wait()?;
    /// assert_eq!(word.download::<u32>()?, [1]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuGraphInstantiate", alias = "cuGraphUpload")]
    pub fn prepare(&self, commands: &CommandBuffer) -> Submission {
        let owned = self.device.check_owns("the command buffer", &commands.0.device);
        self.start(owned.map(|()| Execute::warming_up(commands.clone(), self.index)))
    }

    /// Does nothing but wait and signal. Its timepoint is reached when the queue has got this far.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// device.queue(0).barrier().send()?.wait()?; // all that was sent to it before has ended
    /// # Ok(()) }
    /// ```
    #[doc(alias("cuStreamSynchronize", "cuEventRecord"))]
    pub fn barrier(&self) -> Submission {
        self.start(Ok(Barrier))
    }

    /// Runs one [`Recorder::fill`].
    #[doc(alias = "cuMemsetD32Async")]
    pub fn fill<T: Pod>(&self, target: &(impl AsBuffer + Holds<T>), value: T) -> Submission {
        self.one_command("fill", |rec| rec.fill(target, value))
    }

    /// Runs one [`Recorder::update`]. `data` is copied now.
    pub fn update<T: Pod>(&self, target: &(impl AsBuffer + Holds<T>), data: &[T]) -> Submission {
        self.one_command("update", |rec| rec.update(target, data))
    }

    /// Runs one [`Recorder::copy`].
    #[doc(alias = "cuMemcpyAsync")]
    pub fn copy(&self, source: &impl AsBuffer, target: &impl AsBuffer) -> Submission {
        self.one_command("copy", |rec| rec.copy(source, target))
    }

    /// Runs one [`Recorder::launch`].
    #[doc(alias = "cuLaunchKernel")]
    pub fn launch<S>(&self, kernel: &TypedKernel<S>, arguments: impl Arguments<S>) -> Submission {
        self.one_command("launch", |rec| rec.launch(kernel, arguments))
    }

    /// Runs one [`Recorder::dispatch`].
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let double = cpu_hal::kernel(&device, "double", |group| {
    ///     Ok(group.buffer::<u32>(0)?[group.index()].update(|item| 2 * item))
    /// })?;
    /// let items = device.upload(&[1u32, 2, 3])?;
    /// // SAFETY: each workgroup touches only its own item.
    /// unsafe { device.queue(0).dispatch(&double, 3, hal_core::args![items]) }.send()?.wait()?;
    /// assert_eq!(items.download::<u32>()?, [2, 4, 6]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// As for [`Recorder::dispatch`].
    pub unsafe fn dispatch(
        &self,
        kernel: &Kernel,
        grid: impl Dimensions,
        args: &[Arg<'_>],
    ) -> Submission {
        // SAFETY: the caller's contract is the same.
        self.one_command("dispatch", |rec| unsafe { rec.dispatch(kernel, grid, args) })
    }

    /// Allocates `len` bytes of device memory in queue order, reusing what an earlier
    /// [`dealloca`](Self::dealloca) on this queue frees even before that has run.
    ///
    /// The buffer can be recorded and bound at once; work that uses it waits for the alloca, and
    /// fails if it does. Dropping it instead of a dealloca frees it once its work has finished.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let queue = device.queue(0);
    /// let (scratch, _) = queue.alloca(1024).send()?;
    /// queue.fill(&scratch, 0u32).send()?;
    /// queue.dealloca(&scratch).send()?.wait()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuMemAllocAsync")]
    pub fn alloca(&self, len: usize) -> Submission<(Buffer, Timepoint)> {
        let done = Timepoint::new();
        let allocation = Allocation::transient(&self.device, len, done.clone());
        let output = (Buffer::new(allocation.clone()), done.clone());
        Submission::new(self, Ok(Alloca { allocation, queue: self.index }), done, output)
    }

    /// Frees the whole of an [`alloca`](Self::alloca)'s memory in queue order, after all work
    /// already sent that uses it. Later uses are refused, unless the dealloca fails. Memory that is
    /// lent through DLPack stays until its last handle is dropped.
    #[doc(alias = "cuMemFreeAsync")]
    pub fn dealloca(&self, buffer: &impl AsBuffer) -> Submission {
        let buffer = buffer.as_buffer();
        let owned = self.device.check_owns("the buffer", buffer.device());
        self.start(owned.map(|()| Dealloca::new(buffer.allocation.clone(), self.index)))
    }

    /// A wait that ends once fewer than `limit` of the submissions sent so far are unfinished, not
    /// counting [unordered](Submission::unordered) ones. A `limit` of 0 is like 1.
    ///
    /// Sending never waits, so this is what keeps a loop from running ahead without end.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// # let (queue, buffer) = (device.queue(0), device.allocate(4)?);
    /// for step in 0..1000u32 {
    ///     queue.room(8).wait()?; // or `.await?`
    ///     queue.fill(&buffer, step).send()?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn room(&self, limit: usize) -> Wait<()> {
        self.device.scheduler(self.index).room(limit)
    }

    /// How many of its submissions have waited for another queue's use of their memory, though they
    /// were not sent [`after`](Submission::after) that work.
    ///
    /// If this rises on a queue that should run independently, look for a buffer that is declared
    /// written but is only read, or see [`Buffer::allow_concurrent_use`].
    /// [`CommandBuffer::stats`] has the count for each command buffer.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let weights = device.upload(&[1u32; 64])?;
    /// for index in 0..2 {
    ///     device.queue(index).copy(&weights, &device.allocate(256)?).send()?;
    /// }
    /// assert_eq!(device.queue(1).added_waits(), 0); // readers do not wait for each other
    /// # Ok(()) }
    /// ```
    pub fn added_waits(&self) -> u64 {
        self.device.scheduler(self.index).added_waits()
    }

    fn start(&self, action: Result<impl Action>) -> Submission {
        let done = Timepoint::new();
        Submission::new(self, action, done.clone(), done)
    }

    fn one_command(
        &self,
        kind: &'static str,
        command: impl FnOnce(&mut Recorder) -> Result<()>,
    ) -> Submission {
        let mut rec = self.device.record();
        let commands = command(&mut rec).and_then(|()| rec.finish());
        self.start(commands.map(|commands| Execute::new(commands, self.index))).called(kind)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Queue {}{} of {:?}",
            self.index,
            self.device.scheduler(self.index).label.get(),
            self.device
        )
    }
}
