//! The queue operations that run on the host: calls, and transfers to and from its memory and files.

use std::fs::File;
use std::sync::{Arc, mpsc};

use smallvec::SmallVec;

use super::actions::HostAccess;
use super::{Queue, Readback, Submission};
use crate::ir::Access;
use crate::queue::staging;
use crate::schedule::{Completion, HostCall};
use crate::{AsBuffer, Buffer, Holds, HostBuffer, MemoryKind, Operand, Pod, Result, ensure, error};

/// A download of up to this many bytes stays on the stream, and is copied out by whoever awaits it.
const SMALL_DOWNLOAD: usize = 4 << 20;

const HOST_CALL: &str = "host call";

impl Queue {
    /// Calls `function` on the host, on a thread of this queue's own. An error or a panic fails
    /// the submission.
    ///
    /// A queue's calls, uploads and file transfers run one at a time, so the function must not wait
    /// for another of them. Waiting for work that is ordered after it is an error: to read what the
    /// queue has computed so far, use [`call_with`](Self::call_with).
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let hello = device.queue(0).call(|| Ok(println!("the queue has got this far")));
    /// hello.send()?.wait()?;
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuLaunchHostFunc")]
    pub fn call(&self, function: impl FnOnce() -> Result<()> + Send + 'static) -> Submission {
        self.barrier().called(HOST_CALL).on_host(HostCall::Whole(Box::new(function)))
    }

    /// Like [`call`](Self::call), for a function that reads or writes `buffers`. It sees them as
    /// they are at this point of the queue, however far ahead the sender is.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let (queue, token) = (device.queue(0), device.allocate(4)?);
    /// let (sender, tokens) = std::sync::mpsc::channel();
    /// for step in 0..3u32 {
    ///     queue.fill(&token, step).send()?;
    ///     let sender = sender.clone();
    ///     queue.call_with([token.read()], move |[token]| Ok(_ = sender.send(token.download::<u32>()?))).send()?;
    /// }
    /// assert_eq!(tokens.iter().take(3).collect::<Vec<_>>(), [[0], [1], [2]]);
    /// # Ok(()) }
    /// ```
    pub fn call_with<const N: usize>(
        &self,
        buffers: [Operand<'_>; N],
        function: impl FnOnce([HostBuffer<'_>; N]) -> Result<()> + Send + 'static,
    ) -> Submission {
        let declared = buffers.iter().map(|operand| {
            let (buffer, access) = operand.buffer()?;
            self.device.check_owns("the buffer", buffer.device())?;
            Ok((buffer.clone(), access))
        });
        self.on_host_with(declared.collect(), |buffers| {
            function(std::array::from_fn(|at| HostBuffer::new(&buffers[at].0, buffers[at].1)))
        })
        .called(HOST_CALL)
    }

    /// Like [`call`](Self::call), but the submission ends when the function, or anyone it passes
    /// the [`Completion`] to, says so: before its work to let the queue go on, or long after.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let elsewhere = |completion: hal_core::Completion| {
    ///     std::thread::spawn(move || completion.finish(Ok(())));
    /// };
    /// device.queue(0).call_deferred(elsewhere).send()?.wait()?;
    /// # Ok(()) }
    /// ```
    pub fn call_deferred(&self, function: impl FnOnce(Completion) + Send + 'static) -> Submission {
        self.barrier().called(HOST_CALL).on_host(HostCall::Deferred(Box::new(function)))
    }

    /// Overwrites all of `target` with `bytes`, which are kept until then rather than copied now.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let target = device.allocate(3)?;
    /// device.queue(0).upload(vec![1, 2, 3], &target).send()?;
    /// assert_eq!(target.download::<u8>()?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuMemcpyHtoDAsync")]
    pub fn upload(
        &self,
        bytes: impl AsRef<[u8]> + Send + 'static,
        target: &impl AsBuffer,
    ) -> Submission {
        let target = target.as_buffer();
        let checked = target.check_len("upload", bytes.as_ref().len());
        self.transfer(checked, target, Access::Overwrite, move |target| {
            let bytes = bytes.as_ref();
            target.check_len("upload", bytes.len())?;
            staging::upload_bytes(target, bytes)
        })
    }

    /// Overwrites all of `targets` with bytes that `read` writes straight into pinned memory, while
    /// the ones before them are on the bus. This is how to load many buffers from files.
    ///
    /// `read` gets a target's index, an offset within it, and the bytes from there to fill. It is
    /// called on several threads at once, roughly in order, and once for each byte. If it fails or
    /// panics the submission fails, and all the targets hold its error. They must not overlap.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let targets = [device.allocate(2)?, device.allocate(3)?];
    /// let read = |index, _offset, bytes: &mut [u8]| Ok(bytes.fill(index as u8));
    /// device.queue(0).upload_with(&targets, read).send()?.wait()?;
    /// assert_eq!(targets[1].download::<u8>()?, [1, 1, 1]);
    /// # Ok(()) }
    /// ```
    pub fn upload_with<'a>(
        &self,
        targets: impl IntoIterator<Item = &'a Buffer>,
        read: impl Fn(usize, usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Submission {
        let declared = targets.into_iter().map(|target| {
            self.device.check_owns("the buffer", target.device())?;
            Ok((target.clone(), Access::Overwrite))
        });
        let declared = declared.collect::<Result<SmallVec<_>>>();
        let declared = declared.and_then(|declared| check_apart(&declared).map(|()| declared));
        self.on_host_with(declared, |declared| {
            let targets: Vec<_> = declared.iter().map(|(target, _)| target.clone()).collect();
            staging::upload(&targets, read)
        })
    }

    /// Copies all of `source` to the host as it is at this point of the queue. Unlike
    /// [`Buffer::download`], that blocks nothing and ignores the work that is sent later.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let (queue, token) = (device.queue(0), device.upload(&[7u32])?);
    /// let first = queue.download::<u32>(&token).send()?;
    /// queue.fill(&token, 8u32).send()?;
    /// assert_eq!(first.wait()?, [7]); // or `first.await?`
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuMemcpyDtoHAsync")]
    pub fn download<T: Pod + Send>(
        &self,
        source: &(impl AsBuffer + Holds<T>),
    ) -> Submission<Readback<Vec<T>>> {
        let source = source.as_buffer();
        let checked = source.count::<T>().map(drop);
        if source.len() > SMALL_DOWNLOAD {
            let (sender, receiver) = mpsc::channel();
            let download = move |source: &Buffer| {
                HostBuffer::new(source, Access::Read).download().map(|data| _ = sender.send(data))
            };
            let read = move || receiver.recv().map_err(|_| error!(Internal, "no data came"));
            return self.transfer(checked, source, Access::Read, download).reading(read);
        }
        let pinned =
            checked.and_then(|()| self.device.allocate_uninit_in(MemoryKind::Pinned, source.len()));
        let copy = self.one_command("download", |rec| {
            rec.copy(source, pinned.as_ref().map_err(Clone::clone)?)
        });
        copy.reading(move || Ok(bytemuck::pod_collect_to_vec(&pinned?.map::<u8>()?)))
    }

    /// Fills all of `target` from `file`, starting at byte `offset` of the file.
    pub fn read_file(&self, file: Arc<File>, offset: u64, target: &impl AsBuffer) -> Submission {
        self.transfer(Ok(()), target.as_buffer(), Access::Overwrite, move |target| {
            let what = format!("cannot read {} bytes at offset {offset} of the file", target.len());
            staging::read_file(&file, offset, target).map_err(|error| error.context(what))
        })
    }

    /// Writes all of `source` to `file`, starting at byte `offset` of the file.
    pub fn write_file(&self, source: &impl AsBuffer, file: Arc<File>, offset: u64) -> Submission {
        self.transfer(Ok(()), source.as_buffer(), Access::Read, move |source| {
            let what =
                format!("cannot write {} bytes at offset {offset} of the file", source.len());
            staging::write_file(source, &file, offset).map_err(|error| error.context(what))
        })
    }

    /// Moves the bytes of one of this device's buffers, unless `checked` refuses that.
    fn transfer(
        &self,
        checked: Result<()>,
        buffer: &Buffer,
        access: Access,
        transfer: impl FnOnce(&Buffer) -> Result<()> + Send + 'static,
    ) -> Submission {
        let checked = checked.and_then(|()| self.device.check_owns("the buffer", buffer.device()));
        let declared = checked.map(|()| [(buffer.clone(), access)].into());
        self.on_host_with(declared, |buffers| transfer(&buffers[0].0))
    }

    /// Runs `function` on the host, with claims on `buffers`.
    pub(super) fn on_host_with(
        &self,
        buffers: Result<SmallVec<[(Buffer, Access); 1]>>,
        function: impl FnOnce(&[(Buffer, Access)]) -> Result<()> + Send + 'static,
    ) -> Submission {
        let submission = self.start(buffers.clone().map(HostAccess));
        submission.on_host(HostCall::Whole(Box::new(move || function(&buffers?))))
    }
}

/// Refuses targets that overlap, since several threads write them at once.
fn check_apart(targets: &[(Buffer, Access)]) -> Result<()> {
    let target = |index: usize| &targets[index].0;
    let mut order: Vec<_> = (0..targets.len()).filter(|&index| !target(index).is_empty()).collect();
    order.sort_by_key(|&index| (Arc::as_ptr(&target(index).allocation), target(index).range.start));
    for &[first, second] in order.array_windows() {
        let overlap = target(first).write().overlaps(&target(second).write());
        ensure!(!overlap, InvalidArgument, "targets {first} and {second} overlap");
    }
    Ok(())
}
