//! Replaying reusable command buffers.

use anyhow::Result;
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use hal_core::Buffer;
use hal_trace::{Level, Options};

use crate::measure::{compare, time, total};
use crate::raw::Graph;
use crate::report::{Report, Target};
use crate::workload::{BLOCKS, BYTES, Bench, KERNELS, PTX, THREADS, WORDS, add};

const TURNS: usize = 100;

fn raw_chain(bench: &Bench, sum: &Buffer) -> Result<Graph> {
    let operands = [sum.address()?, bench.step.address()?];
    bench.raw.graph((0..KERNELS).map(|node| (operands, node.saturating_sub(1)..node)))
}

pub(crate) fn replay(bench: &Bench, report: &mut Report) -> Result<()> {
    let sums = [bench.zeros()?, bench.zeros()?, bench.zeros()?];
    let plain = bench.chain(bench.device.record_reusable(), &bench.add, &sums[0], KERNELS)?;
    let early =
        bench.chain(bench.device.record_reusable(), &bench.early_add()?, &sums[1], KERNELS)?;
    let graph = raw_chain(bench, &sums[2])?;

    let context = CudaContext::new(bench.device.info().ordinal)?;
    let (stream, kernel) =
        (context.default_stream(), context.load_module(PTX.into())?.load_function("add")?);
    let (mut sum, step) =
        (stream.alloc_zeros::<u32>(WORDS)?, stream.clone_htod(&bench.step_words)?);
    let config =
        LaunchConfig { grid_dim: (BLOCKS, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
    let mut launch_loop = || {
        for _ in 0..KERNELS {
            // SAFETY: both slices have a word for each thread.
            unsafe { stream.launch_builder(&kernel).arg(&mut sum).arg(&step).launch(config) }?;
        }
        Ok(stream.synchronize()?)
    };

    let [ours, raw, ours_early, cudarc] = compare(
        TURNS,
        [
            &mut || time(|| bench.run(&plain)),
            &mut || time(|| bench.raw.replay(&graph)),
            &mut || time(|| bench.run(&early)),
            &mut || time(&mut launch_loop),
        ],
    )?;
    bench.check(&sums, total(TURNS) * KERNELS)?;
    bench.check_words(&stream.clone_dtoh(&sum)?, total(TURNS) * KERNELS)?;
    let work = "replay 1,000 dependent kernels";
    report.row(work, ours, "raw graph", raw, Target::Within(1.02));
    report.row(work, ours, "cudarc launch loop", cudarc, Target::None);
    report.row(
        "the same, with early launch",
        ours_early,
        "plain raw graph",
        raw,
        Target::Within(0.75),
    );
    Ok(())
}

/// The first kernels add whichever of two tables is bound: the step, or zeros.
pub(crate) fn rebind(bench: &Bench, report: &mut Report) -> Result<()> {
    for (touched, target) in [(2, 1.03), (KERNELS, 1.1)] {
        let (sums, tables) =
            ([bench.zeros()?, bench.zeros()?], [bench.step.clone(), bench.zeros()?]);
        let mut rec = bench.device.record_reusable();
        let slot = rec.slot(BYTES);
        for node in 0..KERNELS {
            let step = if node < touched { slot.read() } else { bench.step.read() };
            add(&mut rec, &bench.add, sums[0].write(), step)?;
        }
        let (commands, graph, queue) =
            (rec.finish()?, raw_chain(bench, &sums[1])?, bench.device.queue(0));
        let (raw_sum, addresses) =
            (sums[1].address()?, [tables[0].address()?, tables[1].address()?]);
        let (mut our_tables, mut raw_tables) =
            (tables.iter().cycle(), addresses.into_iter().cycle());

        let [ours, raw] = compare(
            TURNS,
            [
                &mut || {
                    time(|| Ok(queue.submit(&commands).bind(our_tables.next()).send()?.wait()?))
                },
                &mut || {
                    let operands = [raw_sum, raw_tables.next().unwrap_or_default()];
                    time(|| {
                        (0..touched)
                            .try_for_each(|node| bench.raw.repoint(&graph, node, operands))?;
                        bench.raw.replay(&graph)
                    })
                },
            ],
        )?;
        bench.check(&sums, total(TURNS) * KERNELS - total(TURNS) / 2 * touched)?;
        let work = format!("replay, new table touching {touched} nodes");
        report.row(&work, ours, "raw re-point and replay", raw, Target::Within(target));
    }
    Ok(())
}

pub(crate) fn chains(bench: &Bench, report: &mut Report) -> Result<()> {
    const CHAINS: usize = 8;
    let sums = (0..CHAINS).map(|_| bench.zeros()).collect::<Result<Vec<_>>>()?;
    let mut rec = bench.device.record_reusable();
    for sum in sums.iter().cycle().take(KERNELS) {
        add(&mut rec, &bench.add, sum.write(), bench.step.read())?;
    }
    let commands = rec.finish()?;

    let step = bench.step.address()?;
    let operands = sums.iter().map(|sum| Ok([sum.address()?, step])).collect::<Result<Vec<_>>>()?;
    let graph = |after: fn(usize) -> std::ops::Range<usize>| {
        let after = |node: usize| node.checked_sub(CHAINS).map_or(0..0, after);
        bench.raw.graph((0..KERNELS).map(|node| (operands[node % CHAINS], after(node))))
    };
    let exact = graph(|previous| previous..previous + 1)?;
    let joined = graph(|previous| previous / CHAINS * CHAINS..(previous / CHAINS + 1) * CHAINS)?;

    let [ours, exact, joined] = compare(
        TURNS,
        [
            &mut || time(|| bench.run(&commands)),
            &mut || time(|| bench.raw.replay(&exact)),
            &mut || time(|| bench.raw.replay(&joined)),
        ],
    )?;
    bench.check(&sums, 3 * total(TURNS) * KERNELS / CHAINS)?;
    let work = "8 chains in program order";
    report.row(work, ours, "hand-built dependency graph", exact, Target::Within(1.1));
    report.row(work, ours, "barrier graph", joined, Target::Faster(2.3));
    Ok(())
}

pub(crate) fn tracing(bench: &Bench, report: &mut Report) -> Result<()> {
    let sum = bench.zeros()?;
    let record = || bench.chain(bench.device.record_reusable(), &bench.add, &sum, KERNELS);
    for (level, work, target) in [
        (Level::CommandBuffers, "replay, tracing command buffers", Target::Within(1.03)),
        (Level::Commands, "replay, tracing every command", Target::None),
    ] {
        // The baseline is finished before the trace starts, so it has no timestamps.
        let plain = record()?;
        let trace = Options::new().level(level).profile().start()?;
        let traced = record()?;
        let [on, off] = compare(
            TURNS,
            [&mut || time(|| bench.run(&traced)), &mut || time(|| bench.run(&plain))],
        )?;
        let calls: u64 = trace.finish()?.rows.iter().map(|row| row.calls).sum();
        anyhow::ensure!(calls >= total(TURNS) as u64, "only {calls} zones were traced");
        report.row(work, on, "untraced replay", off, target);
    }
    bench.check([&sum], 4 * total(TURNS) * KERNELS)
}
