//! Copies between devices.

use super::{Queue, Submission};
use crate::backend::Extent;
use crate::ir::Access;
use crate::queue::staging;
use crate::schedule::Barrier;
use crate::{AsBuffer, Buffer, ElementInfo, MemoryKind, Result, ensure};

impl Queue {
    /// Copies `source` to `target`, which must be as long. Each may belong to any device.
    ///
    /// The bytes go straight from one GPU to the other where the two allow it, and otherwise through
    /// pinned memory in overlapping chunks. It is ordered against the work of both devices.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let (first, second) = (cpu_hal::open("cpu")?, cpu_hal::open("cpu")?);
    /// let (source, target) = (first.allocate(8)?, second.allocate(8)?);
    /// first.queue(0).fill(&source, 7u32).send()?;
    /// second.queue(0).copy_between_devices(&source, &target).send()?;
    /// assert_eq!(target.download::<u32>()?, [7, 7]);
    /// # Ok(()) }
    /// ```
    #[doc(alias("peer", "cuMemcpyPeerAsync"))]
    pub fn copy_between_devices(
        &self,
        source: &impl AsBuffer,
        target: &impl AsBuffer,
    ) -> Submission {
        if let Err(error) = ElementInfo::check(target.element(), source.element()) {
            return self.start(Err::<Barrier, _>(error));
        }
        let (source, target) = (source.as_buffer(), target.as_buffer());
        let is_local = |buffer: &Buffer| buffer.device() == &self.device;
        if is_local(source) && is_local(target) {
            return self.copy(source, target);
        }
        let declared = check(source, target).map(|()| {
            smallvec::smallvec![(source.clone(), Access::Read), (target.clone(), Access::Overwrite)]
        });
        self.on_host_with(declared, |buffers| copy(&buffers[0].0, &buffers[1].0))
    }
}

fn check(source: &Buffer, target: &Buffer) -> Result<()> {
    let (from, to) = (source.len(), target.len());
    ensure!(
        from == to,
        InvalidArgument,
        "the source has {from} bytes and the target {to}: slice one to match the other"
    );
    ensure!(!source.write().overlaps(&target.write()), InvalidArgument, "the two overlap");
    Ok(())
}

/// The caller holds claims on both.
fn copy(source: &Buffer, target: &Buffer) -> Result<()> {
    let extent = |buffer: &Buffer| Extent {
        address: buffer.allocation.address() + buffer.range.start as u64,
        len: buffer.len(),
    };
    if [source, target].iter().all(|it| it.kind() == MemoryKind::Device && !it.is_empty()) {
        let (from, to) = (source.device().backend(), target.device().backend());
        // SAFETY: the buffers are equally long, do not overlap, and are kept by their claims.
        if unsafe { to.copy_from_peer(extent(target), from, extent(source)) }? {
            return Ok(());
        }
    }
    staging::copy_between_devices(source, target)
}
