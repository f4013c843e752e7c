//! Moving tensors onto a device.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hal_core::{
    Array, AsBuffer, Buffer, ElementInfo, ErrorKind, Pod, Queue, Result, Submission, Timepoint,
    ensure, error,
};

use crate::Tensor;
use crate::limits::shorten;
use crate::ranges::Ranges;
use crate::tensor::{Contents, Layout};

/// A smaller tensor is copied, which is as fast and always aligned.
const MIN_MAPPED_SIZE: u64 = 64 << 10;
/// A mapping starts at a multiple of this on every system.
const PAGE_SIZE: usize = 4096;
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

/// Tensors that go to a device together, so that reading some overlaps copying others.
///
/// Each is checked as it is added, and nothing is written until the load is run or sent. The tensors
/// may come from several [`Weights`](crate::Weights).
///
/// ```
/// use hal_weights::{Load, Weights};
///
/// # fn main() -> hal_core::Result<()> {
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sharded");
/// let device = cpu_hal::open("cpu")?;
/// let weights = Weights::open(path)?;
/// let bias = weights.tensor("bias")?;
/// let arena = device.upload(&[0f32; 4])?;
///
/// let mut load = Load::new(&device.queue(0));
/// let last = load.add(&bias.part(8..12)?)?; // into a new buffer
/// load.add_into(bias, &arena.slice(4..)?)?; // into one of yours
/// load.run(|done, total| println!("{done} of {total} bytes"))?;
///
/// assert_eq!(last.download::<f32>()?, [3.0]);
/// assert_eq!(arena.download::<f32>()?, [0.0, 0.5, -1.5, 3.0]);
/// # Ok(()) }
/// ```
#[must_use = "nothing is loaded until it is run or sent"]
pub struct Load {
    queue: Queue,
    alignment: usize,
    /// What is to be copied, and where to.
    transfers: Vec<Transfer>,
    /// The addresses of the targets that the caller gave, each with its index in `transfers`.
    targets: Ranges<usize>,
    progress: Progress,
}

struct Transfer {
    tensor: Tensor,
    target: Buffer,
}

/// Refuses a tensor that has a type for an array of another.
fn check_element(tensor: &Tensor, element: Option<ElementInfo>) -> Result<()> {
    let Some((stored, element)) = tensor.data_type().zip(element) else { return Ok(()) };
    ensure!(
        stored.is_stored_as(element),
        InvalidArgument,
        "it is {stored}, but its array is of `{element}`"
    );
    Ok(())
}

impl Load {
    /// Starts a load that will run on `queue`.
    pub fn new(queue: &Queue) -> Self {
        let progress = Progress(Arc::default());
        let (transfers, targets) = Default::default();
        Self { queue: queue.clone(), alignment: 1, transfers, targets, progress }
    }

    /// Copies, rather than [maps](crate::Weights::map), a tensor whose place in its file is not a
    /// multiple of `bytes`.
    ///
    /// A copy is aligned like any allocation, and by default a mapping is aligned only for its
    /// elements. IREE's CPU kernels need 64.
    pub fn with_alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    /// Adds `tensor`, and returns the new buffer of device memory that it will be in, labelled "weights".
    ///
    /// # Errors
    ///
    /// The device has no room for it, or its file has changed since it was opened.
    pub fn add(&mut self, tensor: &Tensor) -> Result<Buffer> {
        let buffer = self.map_or_allocate(tensor)?.with_label("weights");
        if let Some(layout) = &tensor.layout {
            buffer.set_tag(layout.clone());
        }
        Ok(buffer)
    }

    /// Like [`add`](Self::add), for a tensor of `T`s.
    ///
    /// # Errors
    ///
    /// Those of `add`, and `InvalidArgument` unless it is [stored as](crate::DataType::is_stored_as) `T`s.
    pub fn add_array<T: Pod>(&mut self, tensor: &Tensor) -> Result<Array<T>> {
        check_element(tensor, Some(ElementInfo::of::<T>()))
            .map_err(|cause| tensor.locate(cause))?;
        self.add(tensor)?.typed().map_err(|cause| tensor.locate(cause))
    }

    fn map_or_allocate(&mut self, tensor: &Tensor) -> Result<Buffer> {
        tensor.source.check_unchanged().map_err(|cause| tensor.locate(cause))?;
        if let Some(buffer) = self.map(tensor).map_err(|cause| tensor.locate(cause))? {
            self.progress.0.total.fetch_add(tensor.size(), Relaxed);
            self.progress.0.done.fetch_add(tensor.size(), Relaxed);
            return Ok(buffer);
        }
        let buffer = self.queue.device().allocate_uninit(tensor.size() as usize);
        let buffer = buffer.map_err(|cause| tensor.locate(cause))?;
        buffer.invalidate(tensor.locate(error!(Cancelled, "its `Load` has not been sent")))?;
        self.push(tensor, &buffer);
        Ok(buffer)
    }

    /// Adds `tensor`, to overwrite all of `target`.
    ///
    /// A buffer from [`add`](Self::add) takes only tensors of its type and shape, or an untyped
    /// [part](Tensor::part).
    ///
    /// # Errors
    ///
    /// `target` is of another type, size or device, or overlaps the target of a different tensor; or the
    /// file has changed since it was opened.
    pub fn add_into(&mut self, tensor: &Tensor, target: &impl AsBuffer) -> Result<()> {
        let (element, target) = (target.element(), target.as_buffer());
        let check = || {
            check_element(tensor, element)?;
            let ours = self.queue.device();
            let theirs = target.device();
            ensure!(ours == theirs, InvalidArgument, "its target is on {theirs:?}, not {ours:?}");
            if let Some((new, old)) = tensor.layout.as_ref().zip(target.tag::<Layout>()) {
                let [is, holds] = [new, old].map(|it| format!("{} {:?}", it.data_type, it.shape));
                ensure!(new == old, InvalidArgument, "it is {is}, but its target holds {holds}");
            }
            tensor.check_size(target.len())?;
            tensor.source.check_unchanged()
        };
        check().map_err(|cause| tensor.locate(cause))?;
        // A buffer has no address while its alloca is pending.
        if let Ok(start) = target.address()
            && let Err(index) =
                self.targets.insert(start..start + tensor.size(), self.transfers.len())
        {
            let other = &self.transfers[index];
            // Tied weights go into their one buffer once.
            if other.tensor.has_same_bytes(tensor) && other.target.address() == Ok(start) {
                return Ok(());
            }
            let other = shorten(other.tensor.name());
            return Err(
                tensor.locate(error!(InvalidArgument, "its target overlaps that of {other:?}"))
            );
        }
        self.push(tensor, target);
        Ok(())
    }

    fn push(&mut self, tensor: &Tensor, target: &Buffer) {
        self.progress.0.total.fetch_add(tensor.size(), Relaxed);
        self.transfers.push(Transfer { tensor: tensor.clone(), target: target.clone() });
    }

    /// Loads the tensors after the queue's earlier work, and waits for them.
    ///
    /// `report` is called as by [`Progress::watch`].
    ///
    /// # Errors
    ///
    /// A target is mapped or deallocated, and nothing was written; or a file has changed or cannot
    /// be read.
    pub fn run(self, report: impl FnMut(u64, u64)) -> Result<()> {
        let progress = self.progress();
        progress.watch(&self.submit().send()?, report)
    }

    /// Turns it into an operation on its queue, to be ordered, sent and awaited like any other.
    pub fn submit(self) -> Submission {
        let Self { queue, mut transfers, progress, .. } = self;
        // A disk is fastest when it is read in order.
        transfers.sort_by_key(|Transfer { tensor, .. }| match tensor.contents {
            Contents::At(offset) => Some((Arc::as_ptr(&tensor.source), offset)),
            Contents::Splat(_) => None,
        });
        let targets: Vec<_> = transfers.iter().map(|it| it.target.clone()).collect();
        queue.upload_with(&targets, move |index, start, bytes| {
            transfers[index].tensor.read_at(start as u64, bytes)?;
            progress.0.done.fetch_add(bytes.len() as u64, Relaxed);
            Ok(())
        })
    }

    /// A view of how far it has got, for use after it is [submitted](Self::submit).
    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// A buffer over the mapped bytes of `tensor`, if the device can use them in place.
    fn map(&self, tensor: &Tensor) -> Result<Option<Buffer>> {
        let device = self.queue.device();
        let Contents::At(offset) = tensor.contents else { return Ok(None) };
        let element = tensor.data_type().map_or(1, |it| 1 << it.block_bytes().trailing_zeros());
        let is_aligned = |bytes| PAGE_SIZE.is_multiple_of(bytes) && offset % bytes as u64 == 0;
        let is_worthwhile = device.info().is_host && tensor.size() >= MIN_MAPPED_SIZE;
        if !(is_worthwhile && is_aligned(element) && is_aligned(self.alignment)) {
            return Ok(None);
        }
        let Some(mapping) = tensor.source.map(offset..offset + tensor.size())? else {
            return Ok(None);
        };
        let address = mapping.as_mut_ptr().expose_provenance() as u64 + offset;
        // SAFETY: the device's addresses are the host's. The mapping is private and writable, it
        // covers the whole file, and no other buffer is given these bytes of it.
        unsafe { device.import_device(address, tensor.size() as usize, mapping) }.map(Some)
    }
}

impl fmt::Debug for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Load").field(&self.queue).field(&self.progress.total()).finish()
    }
}

/// How far a [`Load`] has got. Any thread may look.
#[derive(Clone, Debug)]
pub struct Progress(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// The bytes that have been read or mapped. The last of them may still be on the bus.
    pub fn done(&self) -> u64 {
        self.0.done.load(Relaxed)
    }

    /// The bytes of all the load's tensors.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    /// Waits for `end`, the load's timepoint. It calls `report` on this thread with
    /// [`done`](Self::done) and [`total`](Self::total): twenty times a second, and on success.
    ///
    /// # Errors
    ///
    /// Whatever `end` fails with.
    pub fn watch(&self, end: &Timepoint, mut report: impl FnMut(u64, u64)) -> Result<()> {
        let is_late = |error: hal_core::Error| error.kind() == ErrorKind::DeadlineExceeded;
        // The second test tells a wait that timed out from work that failed by timing out.
        while end.wait_timeout(REPORT_INTERVAL).is_err_and(is_late) && end.query().is_pending() {
            report(self.done(), self.total());
        }
        end.wait().map(|()| report(self.done(), self.total()))
    }
}
