//! Queues, and the operations that can be sent to them.

mod actions;
mod execute;
mod submission;

use std::fmt;
use std::fs::File;
use std::sync::Arc;

use self::actions::{Alloca, Dealloca, HostAccess};
use self::execute::Execute;
pub use self::submission::Submission;
use crate::ir::Access;
use crate::memory::{Allocation, staging};
use crate::schedule::{Action, Barrier, Completion, Timepoint};
use crate::{Arg, Buffer, CommandBuffer, Device, Dimensions, Kernel, Pod, Recorder, Result};

/// One of a device's independent lines of work, from [`Device::queue`].
///
/// Each method starts a [`Submission`], which takes effect when it is [sent](Submission::send).
/// By default a submission runs after the previous one on its queue, whether that failed or not.
#[derive(Clone)]
pub struct Queue {
    device: Device,
    index: usize,
}

impl Queue {
    pub(crate) fn new(device: Device, index: usize) -> Self {
        Self { device, index }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its position among the device's queues.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Runs a command buffer. If it has slots, [`bind`](Submission::bind) them.
    pub fn submit(&self, commands: &CommandBuffer) -> Submission {
        let owned = self.device.check_owns("the command buffer", &commands.0.device);
        self.start(owned.map(|()| Execute::new(commands.clone(), self.index)))
    }

    /// Does nothing but wait and signal. Its timepoint is reached when the queue has got this far.
    pub fn barrier(&self) -> Submission {
        self.start(Ok(Barrier))
    }

    /// Runs one [`Recorder::fill`].
    pub fn fill<T: Pod>(&self, target: &Buffer, value: T) -> Submission {
        self.one_command(|rec| rec.fill(target, value))
    }

    /// Runs one [`Recorder::update`]. `data` is copied now.
    pub fn update<T: Pod>(&self, target: &Buffer, data: &[T]) -> Submission {
        self.one_command(|rec| rec.update(target, data))
    }

    /// Runs one [`Recorder::copy`].
    pub fn copy(&self, source: &Buffer, target: &Buffer) -> Submission {
        self.one_command(|rec| rec.copy(source, target))
    }

    /// Runs one [`Recorder::dispatch`].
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
        self.one_command(|rec| unsafe { rec.dispatch(kernel, grid, args) })
    }

    /// Allocates `len` bytes of device memory in queue order, reusing what an earlier
    /// [`dealloca`](Self::dealloca) on this queue frees even before that has run.
    ///
    /// The buffer can be recorded and bound at once; work that uses it waits for the alloca, and
    /// fails if it does. Dropping it instead of a dealloca frees it once its work has finished.
    pub fn alloca(&self, len: usize) -> Submission<(Buffer, Timepoint)> {
        let done = Timepoint::new();
        let allocation = Allocation::transient(&self.device, len, done.clone());
        let output = (Buffer::new(allocation.clone()), done.clone());
        Submission::new(self, Ok(Alloca { allocation, queue: self.index }), done, output)
    }

    /// Frees the whole of an [`alloca`](Self::alloca)'s memory in queue order, after all work
    /// already sent that uses it. Later uses are refused, unless the dealloca fails.
    pub fn dealloca(&self, buffer: &Buffer) -> Submission {
        let owned = self.device.check_owns("the buffer", buffer.device());
        self.start(owned.map(|()| Dealloca::new(buffer.allocation.clone(), self.index)))
    }

    /// Calls `function` on the host, on a thread of this queue's own. An error or a panic fails
    /// the submission.
    ///
    /// A queue's calls, uploads and file transfers run one at a time, so the function must not wait
    /// for another of them, nor for work that is ordered after it.
    pub fn call(&self, function: impl FnOnce() -> Result<()> + Send + 'static) -> Submission {
        self.call_deferred(|completion| completion.finish(function()))
    }

    /// Like [`call`](Self::call), but the submission ends when the function, or anyone it passes
    /// the [`Completion`] to, says so: before its work to let the queue go on, or long after.
    pub fn call_deferred(&self, function: impl FnOnce(Completion) + Send + 'static) -> Submission {
        self.barrier().on_host(Box::new(function))
    }

    /// Overwrites all of `target` with `bytes`, which are kept until then rather than copied now.
    pub fn upload(&self, bytes: impl AsRef<[u8]> + Send + 'static, target: &Buffer) -> Submission {
        let checked = target.check_len("upload", bytes.as_ref().len());
        self.host_access(checked, target, Access::Write, move |target| {
            let bytes = bytes.as_ref();
            target.check_len("upload", bytes.len())?;
            staging::upload_bytes(target, bytes)
        })
    }

    /// Fills all of `target` from `file`, starting at byte `offset` of the file.
    pub fn read_file(&self, file: Arc<File>, offset: u64, target: &Buffer) -> Submission {
        self.host_access(Ok(()), target, Access::Write, move |target| {
            let what = format!("cannot read {} bytes at offset {offset} of the file", target.len());
            staging::read_file(&file, offset, target).map_err(|error| error.context(what))
        })
    }

    /// Writes all of `source` to `file`, starting at byte `offset` of the file.
    pub fn write_file(&self, source: &Buffer, file: Arc<File>, offset: u64) -> Submission {
        self.host_access(Ok(()), source, Access::Read, move |source| {
            let what =
                format!("cannot write {} bytes at offset {offset} of the file", source.len());
            staging::write_file(source, &file, offset).map_err(|error| error.context(what))
        })
    }

    fn start(&self, action: Result<impl Action + 'static>) -> Submission {
        let done = Timepoint::new();
        Submission::new(self, action, done.clone(), done)
    }

    fn one_command(&self, command: impl FnOnce(&mut Recorder) -> Result<()>) -> Submission {
        let mut rec = self.device.record();
        let commands = command(&mut rec).and_then(|()| rec.finish());
        self.start(commands.map(|commands| Execute::new(commands, self.index)))
    }

    fn host_access(
        &self,
        checked: Result<()>,
        buffer: &Buffer,
        access: Access,
        transfer: impl FnOnce(&Buffer) -> Result<()> + Send + 'static,
    ) -> Submission {
        let checked = checked.and_then(|()| self.device.check_owns("the buffer", buffer.device()));
        let action = checked.map(|()| HostAccess { buffer: buffer.clone(), access });
        let buffer = buffer.clone();
        self.start(action).on_host(Box::new(move |completion| {
            let outcome = transfer(&buffer);
            drop(buffer);
            completion.finish(outcome);
        }))
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue {} of {:?}", self.index, self.device)
    }
}
