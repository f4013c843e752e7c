//! The cost of getting work to the device and hearing back.

use anyhow::Result;
use hal_core::{Semaphore, args};

use crate::measure::{compare, time, total};
use crate::report::{Report, Target};
use crate::workload::{BLOCKS, Bench, KERNELS};

pub(crate) fn one_shot(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 150;
    let sum = bench.zeros()?;
    let operands = [sum.address()?, bench.step.address()?];
    let [ours, raw] = compare(
        TURNS,
        [
            &mut || {
                time(|| {
                    bench.run(&bench.chain(bench.device.record(), &bench.add, &sum, KERNELS)?)
                })
            },
            &mut || {
                time(|| {
                    (0..KERNELS).try_for_each(|_| bench.raw.launch(0, operands))?;
                    bench.raw.synchronize()
                })
            },
        ],
    )?;
    report.row(
        "record, submit, wait: 1,000 one-shot",
        ours,
        "raw launches",
        raw,
        Target::Within(1.1),
    );
    bench.check([&sum], 2 * total(TURNS) * KERNELS)
}

pub(crate) fn round_trip(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 3000;
    let (sum, queue) = (bench.zeros()?, bench.device.queue(0));
    let operands = [sum.address()?, bench.step.address()?];
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, 1)?;
    let [blocking, awaited, recorded, raw] = compare(
        TURNS,
        [
            &mut || time(|| Ok(queue.submit(&commands).send()?.wait()?)),
            &mut || time(|| Ok(pollster::block_on(queue.submit(&commands).send()?)?)),
            &mut || time(|| bench.run(&bench.chain(bench.device.record(), &bench.add, &sum, 1)?)),
            &mut || time(|| bench.raw.launch(0, operands).and_then(|()| bench.raw.synchronize())),
        ],
    )?;
    let baseline = "raw launch and synchronize";
    report.row("submit and wait for one kernel", blocking, baseline, raw, Target::Within(1.15));
    report.row("the same, awaited", awaited, baseline, raw, Target::Within(2.5));
    report.row("the same, recorded each time", recorded, baseline, raw, Target::None);
    bench.check([&sum], 4 * total(TURNS))
}

pub(crate) fn hop(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 30;
    const HOPS: usize = 1000;
    let (sum, queues) = (bench.zeros()?, [0, 1].map(|index| bench.device.queue(index)));
    let operands = [sum.address()?, bench.step.address()?];
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, 1)?;
    let [inferred, ours, raw] = compare(
        TURNS,
        [
            &mut || {
                time(|| {
                    let mut hops =
                        queues.iter().cycle().take(HOPS).map(|it| it.submit(&commands).send());
                    Ok(hops
                        .try_fold(None, |_, done| done.map(Some))?
                        .expect("there are hops")
                        .wait()?)
                })
            },
            &mut || {
                time(|| {
                    let baton = Semaphore::new();
                    for (hop, queue) in (0..HOPS as u64).zip(queues.iter().cycle()) {
                        queue
                            .submit(&commands)
                            .after(&baton.at(hop))
                            .signal(&baton, hop + 1)
                            .send()?;
                    }
                    Ok(baton.at(HOPS as u64).wait()?)
                })
            },
            &mut || {
                time(|| {
                    for stream in (0..HOPS).map(|hop| hop % 2) {
                        bench.raw.launch(stream, operands)?;
                        bench.raw.hand_over(stream)?;
                    }
                    bench.raw.synchronize()
                })
            },
        ],
    )?;
    let (baseline, raw) = ("raw events", raw.per(HOPS));
    report.row(
        "hop between queues, with a kernel",
        inferred.per(HOPS),
        baseline,
        raw,
        Target::Within(1.3),
    );
    report.row("the same, through a semaphore", ours.per(HOPS), baseline, raw, Target::None);
    bench.check([&sum], 3 * total(TURNS) * HOPS)
}

/// All of them are sent before the first can run, so that each meets every earlier one unfinished.
pub(crate) fn conflicting(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 5;
    let (sum, copy) = (bench.zeros()?, bench.zeros()?);
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, 1)?;
    let run = |count: usize| {
        time(|| {
            let (release, released) = std::sync::mpsc::channel::<()>();
            bench.device.queue(0).call(move || Ok(_ = released.recv())).send()?;
            for pair in 0..count / 2 {
                bench.device.queue(2 * pair).submit(&commands).send()?;
                bench.device.queue(2 * pair + 1).copy(&sum, &copy).send()?;
            }
            drop(release);
            Ok(copy.download::<u8>().map(drop)?)
        })
    };
    let [many, few] = compare(TURNS, [&mut || run(100_000), &mut || run(10_000)])?;
    let work = "100,000 conflicting submissions on four queues";
    report.row(work, many, "10,000 of them", few, Target::Within(12.0));
    bench.check([&sum, &copy], 55_000 * total(TURNS))
}

pub(crate) fn indirect(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 30;
    const COUNT: usize = 100;
    let (sum, counts) = (bench.zeros()?, bench.device.upload(&[BLOCKS, 1, 1])?);
    let operands = [sum.address()?, bench.step.address()?];
    let mut rec = bench.device.record_reusable();
    for _ in 0..COUNT {
        // SAFETY: these are the grid and arguments of `Bench::chain`.
        unsafe { rec.dispatch_indirect(&bench.add, &counts, args![sum, bench.step.read()]) }?;
    }
    let commands = rec.finish()?;
    let launch = |_| bench.raw.launch(0, operands).and_then(|()| bench.raw.synchronize());
    let [ours, raw] = compare(
        TURNS,
        [&mut || time(|| bench.run(&commands)), &mut || time(|| (0..COUNT).try_for_each(launch))],
    )?;
    let baseline = "raw launch and synchronize";
    report.row("an indirect dispatch", ours.per(COUNT), baseline, raw.per(COUNT), Target::None);
    bench.check([&sum], 2 * total(TURNS) * COUNT)
}

pub(crate) fn alloca(bench: &Bench, report: &mut Report) -> Result<()> {
    const PAIRS: usize = 1000;
    const LEN: usize = 1 << 20;
    let queue = bench.device.queue(0);
    let [ours, raw] = compare(
        30,
        [
            &mut || {
                time(|| {
                    for _ in 0..PAIRS {
                        queue.dealloca(&queue.alloca(LEN).send()?.0).send()?;
                    }
                    Ok(queue.barrier().send()?.wait()?)
                })
            },
            &mut || {
                time(|| {
                    (0..PAIRS).try_for_each(|_| bench.raw.allocate_and_free(LEN))?;
                    bench.raw.synchronize()
                })
            },
        ],
    )?;
    report.row(
        "alloca and dealloca",
        ours.per(PAIRS),
        "raw stream-ordered pair",
        raw.per(PAIRS),
        Target::Within(2.0),
    );

    let (buffer, _) = queue.alloca(LEN).send()?;
    queue.fill(&buffer, 7u8).send()?;
    anyhow::ensure!(buffer.download::<u8>()? == [7; LEN], "reused memory is not usable");
    Ok(())
}
