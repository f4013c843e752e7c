//! Moving bytes between the host and the device.

use std::time::Duration;

use anyhow::{Result, ensure};
use hal_core::{Buffer, MemoryKind, Timepoint};

use crate::measure::{compare, time, total};
use crate::report::{Report, Target};
use crate::workload::{Bench, KERNELS};

pub(crate) fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    bytes
}

pub(crate) const PINNED: &str = "a copy from pinned memory";
/// Four fifths of the pinned copy's rate.
pub(crate) const AT_THE_BUS_SPEED: Target = Target::Within(1.25);

/// Uploads as fast as the bus allows.
pub(crate) struct PinnedCopy {
    source: Buffer,
    target: Buffer,
}

impl PinnedCopy {
    const LEN: usize = 512 << 20;

    pub(crate) fn new(Bench { device, .. }: &Bench) -> Result<Self> {
        let source = device.allocate_in(MemoryKind::Pinned, Self::LEN)?;
        Ok(Self { source, target: device.allocate(Self::LEN)? })
    }

    fn towards_the_host(&self) -> Self {
        Self { source: self.target.clone(), target: self.source.clone() }
    }

    pub(crate) fn time(&self, bytes: usize) -> Result<Duration> {
        let queue = self.target.device().queue(0);
        time(|| {
            let copies =
                (0..bytes / Self::LEN).map(|_| queue.copy(&self.source, &self.target).send());
            Ok(Timepoint::all(&copies.collect::<Result<Vec<_>, _>>()?).wait()?)
        })
    }
}

pub(crate) fn slices(bench: &Bench, report: &mut Report) -> Result<()> {
    const LEN: usize = 512 << 20;
    let source = random_bytes(LEN);
    let buffers = [bench.device.allocate(LEN)?, bench.device.allocate(LEN)?];
    let mut our_copy = vec![1u8; LEN];
    let mut raw_copy = vec![1u8; LEN];
    let pinned = PinnedCopy::new(bench)?;
    let [upload, raw_upload, pinned_upload, download, raw_download, pinned_download] = compare(
        7,
        [
            &mut || time(|| Ok(buffers[0].upload(&source)?)),
            &mut || time(|| bench.raw.upload(&source, &buffers[1])),
            &mut || pinned.time(LEN),
            // Each side reads back what the other wrote.
            &mut || time(|| Ok(buffers[1].download_into(&mut our_copy)?)),
            &mut || time(|| bench.raw.download(&buffers[0], &mut raw_copy)),
            &mut || pinned.towards_the_host().time(LEN),
        ],
    )?;
    ensure!(our_copy == source && raw_copy == source, "the bytes did not survive the trip");
    for (work, ours, pageable, pinned) in [
        ("upload 512 MiB from a slice", upload, raw_upload, pinned_upload),
        ("download 512 MiB to a slice", download, raw_download, pinned_download),
    ] {
        report.row(work, ours, PINNED, pinned, AT_THE_BUS_SPEED);
        report.row(work, ours, "the driver's pageable copy", pageable, Target::None);
    }
    Ok(())
}

pub(crate) fn overlap(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 20;
    const LEN: usize = 256 << 20;
    const COUNT: usize = 5 * KERNELS;
    let (source, sum) = (random_bytes(LEN), bench.zeros()?);
    let (pinned, target) =
        (bench.device.allocate_in(MemoryKind::Pinned, LEN)?, bench.device.allocate(LEN)?);
    pinned.map()?.copy_from_slice(&source);
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, COUNT)?;
    let copy = || bench.device.queue(1).copy(&pinned, &target).send();
    let compute = || bench.device.queue(0).submit(&commands).send();

    let [both, copy, compute] = compare(
        TURNS,
        [
            &mut || time(|| Ok(Timepoint::all([&copy()?, &compute()?]).wait()?)),
            &mut || time(|| Ok(copy()?.wait()?)),
            &mut || time(|| Ok(compute()?.wait()?)),
        ],
    )?;
    ensure!(target.download::<u8>()? == source, "the copy is wrong");
    let longer = if copy.median > compute.median { copy } else { compute };
    report.row(
        "copy beside compute, on two queues",
        both,
        "the longer of the two alone",
        longer,
        Target::Within(1.1),
    );
    bench.check([&sum], 2 * total(TURNS) * COUNT)
}
