//! Moving bytes between a buffer and ordinary memory or files, through pinned chunks.
//!
//! One core cannot fill pinned memory as fast as the bus drains it, so several threads each take
//! chunks in turn. An uploading thread has two, and fills one while the other is on the bus.
//!
//! The caller holds a claim on the buffers, and whatever it had to wait for has finished.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, iter, thread};

use crate::util::sync::Mutex;
use crate::{Buffer, Device, MemoryKind, Queue, Result, Submission, Timepoint};

/// Smaller chunks cost more in submissions, and larger ones fall out of the processor's cache.
const CHUNK: usize = 3 << 20;
/// As many as fill a PCIe 5 bus from the system's file cache.
const MAX_THREADS: usize = 12;
/// A GPU's copy engine serves one stream for as long as that has work. So after this many bytes,
/// about a millisecond's worth, the transfer queue is let run dry, and other queues' copies get a turn.
const BURST: usize = 48 << 20;
/// A copy this short goes ahead of those that wait for the next burst.
const SHORT: usize = 64 << 10;
/// Enough [`Copies`] to keep the bus busy. More would only hold up other threads' transfers.
const MAX_UNFINISHED: usize = 8;

/// Sends `copy`, of `len` bytes, to the transfer queue of `device`.
fn send(device: &Device, len: usize, copy: impl FnOnce(&Queue) -> Submission) -> Result<Timepoint> {
    let copy = copy(&device.transfer_queue());
    if len <= SHORT {
        return copy.unordered().send();
    }
    let starts_burst = device.queues().transferred.fetch_add(len, Relaxed) % BURST + len >= BURST;
    // That keeps it on the host until the queue has run dry, while this thread goes on.
    if starts_burst { copy.cancellable() } else { copy }.send()
}

/// Copies on the transfer queue, which must all end before their memory is released.
#[derive(Default)]
pub(crate) struct Copies(Vec<Timepoint>);

impl Copies {
    /// The two are equally long, and well under a [`BURST`].
    pub(crate) fn start(&mut self, source: &Buffer, target: &Buffer) -> Result<()> {
        self.0.iter().nth_back(MAX_UNFINISHED - 1).into_iter().try_for_each(Timepoint::wait)?;
        self.0.push(send(source.device(), source.len(), |queue| queue.copy(source, target))?);
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.0.iter().map(Timepoint::wait).fold(Ok(()), Result::and)
    }
}

/// Overwrites `targets`, which are of one device, with what `read` gives for a target's index and
/// an offset within it. They are cut into chunks as if they lay end to end.
pub(crate) fn upload(
    targets: &[Buffer],
    read: impl Fn(usize, usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    let run = Run::new(targets);
    share(chunks(run.len()), |next| {
        let mut stages = [Stage::default(), Stage::default()];
        for (turn, chunk) in next.enumerate() {
            stages[turn % 2].upload(&run, chunk, &read)?;
        }
        stages.iter_mut().try_for_each(Stage::finish)
    })
}

pub(crate) fn upload_bytes(target: &Buffer, bytes: &[u8]) -> Result<()> {
    upload(std::slice::from_ref(target), |_, start, chunk| {
        chunk.copy_from_slice(&bytes[start..][..chunk.len()]);
        Ok(())
    })
}

/// Fills `target` with zeros, and returns when every queue can see them.
pub(crate) fn clear(target: &Buffer) -> Result<()> {
    if target.kind() == MemoryKind::Pinned {
        return target.map::<u8>().map(|mut bytes| bytes.fill(0));
    }
    target.device().transfer_queue().fill(&unclaimed(target), 0u8).unordered().send()?.wait()
}

pub(crate) fn read_file(file: &File, offset: u64, target: &Buffer) -> Result<()> {
    upload(std::slice::from_ref(target), |_, start, chunk| {
        Ok(positioned::read_exact_at(file, chunk, offset.saturating_add(start as u64))?)
    })
}

/// Each thread downloads a chunk while its last one is being uploaded.
pub(crate) fn copy_between_devices(source: &Buffer, target: &Buffer) -> Result<()> {
    upload(std::slice::from_ref(target), |_, start, chunk| {
        download_bytes(&source.slice(start..start + chunk.len())?, chunk)
    })
}

/// Buffers that are laid end to end.
struct Run {
    buffers: Vec<Buffer>,
    /// Where each of them ends.
    ends: Vec<usize>,
}

/// What a chunk has of one buffer of a [`Run`].
struct Portion {
    index: usize,
    in_buffer: Range<usize>,
    in_chunk: Range<usize>,
}

impl Run {
    fn new(buffers: &[Buffer]) -> Self {
        let mut end = 0;
        let ends = buffers.iter().map(|buffer| {
            end += buffer.len();
            end
        });
        Self { ends: ends.collect(), buffers: buffers.iter().map(unclaimed).collect() }
    }

    fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    fn portions(&self, chunk: Range<usize>) -> impl Iterator<Item = Portion> {
        let first = self.ends.partition_point(|&end| end <= chunk.start);
        let pieces = (first..self.ends.len()).map_while(move |index| {
            let base = self.ends[index] - self.buffers[index].len();
            let start = base.max(chunk.start);
            let end = self.ends[index].min(chunk.end);
            (base < chunk.end).then(|| Portion {
                index,
                in_buffer: start - base..end - base,
                in_chunk: start - chunk.start..end - chunk.start,
            })
        });
        pieces.filter(|piece| !piece.in_chunk.is_empty())
    }
}

/// Pinned memory for one chunk after another, and the copy that is reading it.
#[derive(Default)]
struct Stage {
    pinned: Option<Buffer>,
    copy: Option<Timepoint>,
}

impl Stage {
    fn upload(
        &mut self,
        run: &Run,
        chunk: Range<usize>,
        read: &impl Fn(usize, usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.finish()?;
        let device = run.buffers[0].device();
        let pinned = match &self.pinned {
            Some(pinned) => pinned,
            None => self
                .pinned
                .insert(device.allocate_uninit_in(MemoryKind::Pinned, run.len().min(CHUNK))?),
        };
        let mut bytes = pinned.map::<u8>()?;
        let (mut rec, len) = (device.record(), chunk.len());
        for Portion { index, in_buffer, in_chunk } in run.portions(chunk) {
            read(index, in_buffer.start, &mut bytes[in_chunk.clone()])?;
            rec.copy(&pinned.slice(in_chunk)?, &run.buffers[index].slice(in_buffer)?)?;
        }
        drop(bytes);
        let copies = rec.finish()?;
        self.copy = Some(send(device, len, |queue| queue.submit(&copies))?);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.copy.take().map_or(Ok(()), |copy| copy.wait())
    }
}

/// The copy must not outlast the caller's claim, after an error or a panic either.
impl Drop for Stage {
    fn drop(&mut self) {
        _ = self.finish();
    }
}

pub(crate) fn download_bytes(source: &Buffer, bytes: &mut [u8]) -> Result<()> {
    download(source, bytes.chunks_mut(CHUNK), |bytes, chunk| {
        bytes.copy_from_slice(chunk);
        Ok(())
    })
}

pub(crate) fn write_file(source: &Buffer, file: &File, offset: u64) -> Result<()> {
    let offsets = chunks(source.len()).map(|chunk| offset.saturating_add(chunk.start as u64));
    download(source, offsets, |offset, chunk| Ok(positioned::write_all_at(file, chunk, offset)?))
}

/// Calls `write` with each chunk of `source`, and the one of `parts` that it belongs in.
fn download<Part>(
    source: &Buffer,
    parts: impl ExactSizeIterator<Item = Part> + Send,
    write: impl Fn(Part, &[u8]) -> Result<()> + Sync,
) -> Result<()> {
    let source = unclaimed(source);
    let device = source.device();
    share(chunks(source.len()).zip(parts), |next| {
        let pinned = device.allocate_uninit_in(MemoryKind::Pinned, source.len().min(CHUNK))?;
        for (chunk, part) in next {
            let pinned = pinned.slice(..chunk.len())?;
            let source = source.slice(chunk)?;
            send(device, source.len(), |queue| queue.copy(&source, &pinned))?.wait()?;
            write(part, &pinned.map()?)?;
        }
        Ok(())
    })
}

/// The same bytes, for copies that must not wait for the caller's own claim.
fn unclaimed(buffer: &Buffer) -> Buffer {
    Buffer { allocation: buffer.allocation.alias(), range: buffer.range.clone() }
}

fn chunks(len: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len).step_by(CHUNK).map(move |start| start..len.min(start + CHUNK))
}

/// Calls `work` on several threads, which take `items` in turn until they run out or one fails.
fn share<T>(
    items: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(&mut dyn Iterator<Item = T>) -> Result<()> + Sync,
) -> Result<()> {
    let count = items.len();
    let items = Mutex::new(Some(items));
    let work = || {
        let mut next = iter::from_fn(|| items.lock().as_mut()?.next());
        work(&mut next).inspect_err(|_| *items.lock() = None)
    };
    if count <= 1 {
        return work();
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        // A helper that cannot be started only leaves more chunks for the others.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..count.min(cores).min(MAX_THREADS)).filter_map(spawn).collect();
        let join = |helper: thread::ScopedJoinHandle<'_, _>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        helpers.into_iter().map(join).fold(work(), Result::and)
    })
}

#[cfg(unix)]
mod positioned {
    use std::os::unix::fs::FileExt;

    use super::{File, io};

    pub(super) fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        file.read_exact_at(bytes, offset)
    }

    pub(super) fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        file.write_all_at(bytes, offset)
    }
}

#[cfg(not(unix))]
mod positioned {
    use super::{File, io};

    pub(super) fn read_exact_at(_: &File, _: &mut [u8], _: u64) -> io::Result<()> {
        Err(io::Error::other("queued file transfers need a Unix system"))
    }

    pub(super) fn write_all_at(file: &File, _: &[u8], offset: u64) -> io::Result<()> {
        read_exact_at(file, &mut [], offset)
    }
}
