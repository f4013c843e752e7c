//! What a busy server sees: the host's time, and latency beside other work.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hal_core::{CommandBuffer, Contents, MemoryKind, Priority, Queue, QueueOptions, args};

use crate::measure::{compare, time, total};
use crate::report::{Report, Target};
use crate::workload::{Bench, add};

/// The kernels of one step of a small decoder.
const STEP: usize = 150;

/// Each workgroup waits for `nanoseconds`.
const SPIN: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .b64 now, end;
    .reg .pred early;
    ld.param.u64 end, [nanoseconds];
    mov.u64 now, %globaltimer;
    add.u64 end, end, now;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}";

fn spin(bench: &Bench, grid: u32, threads: u32, duration: Duration) -> Result<CommandBuffer> {
    let kernel = bench.device.load(SPIN.as_bytes())?.kernel("spin")?;
    let kernel = kernel.with_workgroup_size(threads)?;
    let mut rec = bench.device.record_reusable();
    // SAFETY: it touches no memory.
    unsafe { rec.dispatch(&kernel, grid, args![duration.as_nanos() as u64]) }?;
    Ok(rec.finish()?)
}

pub(crate) fn send(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 300;
    let weights = (0..400).map(|_| bench.device.upload(&bench.step.download::<u32>()?));
    let weights = weights.collect::<Result<Vec<_>, _>>()?;
    for (allocations, queues, what) in [
        (40, 1, "40 allocations"),
        (400, 1, "400 allocations"),
        (400, 4, "400 weights that four queues share"),
    ] {
        let sums = (1..allocations).map(|_| bench.zeros()).collect::<Result<Vec<_>>>()?;
        let step = |index: usize| if queues > 1 { &weights[index] } else { &bench.step };
        let mut others = Vec::new();
        for queue in 1..queues {
            let (sum, mut rec) = (bench.zeros()?, bench.device.record_reusable());
            weights.iter().try_for_each(|it| add(&mut rec, &bench.add, sum.write(), it.read()))?;
            others.push((bench.device.queue(queue), rec.finish()?));
        }
        // Between two samples, of either side, the other queues read the same weights.
        let disturb = || others.iter().try_for_each(|(queue, it)| queue.submit(it).send()?.wait());
        let (queue, mut rec) = (bench.device.queue(0), bench.device.record_reusable());
        let mut nodes = Vec::new();
        for (index, sum) in sums.iter().enumerate() {
            add(&mut rec, &bench.add, sum.write(), step(index).read())?;
            rec.barrier();
            nodes.push(([sum.address()?, step(index).address()?], index.saturating_sub(1)..index));
        }
        let commands = rec.finish()?;
        let graph = bench.raw.graph(nodes.into_iter())?;
        let [ours, raw] = compare(
            TURNS,
            [
                &mut || {
                    disturb()?;
                    let start = Instant::now();
                    let done = queue.submit(&commands).send()?;
                    let sent = start.elapsed();
                    Ok(done.wait().map(|()| sent)?)
                },
                &mut || {
                    disturb()?;
                    let sent = time(|| bench.raw.launch_graph(&graph))?;
                    bench.raw.synchronize().map(|()| sent)
                },
            ],
        )?;
        let work = format!("host time to send a replay, {what}");
        report.row(&work, ours, "raw graph launch", raw, Target::Within(2.0));
        bench.check(&sums, 2 * total(TURNS))?;
    }
    Ok(())
}

pub(crate) fn awaiting(bench: &Bench, report: &mut Report) -> Result<()> {
    let queue = bench.device.queue(0);
    let kernel = spin(bench, 1, 1, Duration::from_millis(1))?;
    let mut wall = Vec::new();
    let [cpu] = crate::measure::take_turns(
        3,
        &mut [&mut || {
            let mut last = queue.submit(&kernel).send()?;
            for _ in 1..500 {
                last = queue.submit(&kernel).send()?;
            }
            let before = cpu_time::ProcessTime::now();
            wall.push(time(|| Ok(pollster::block_on(last)?))?);
            Ok(before.elapsed())
        }],
    )?;
    let mut wall = wall.into_iter();
    let [wall] = crate::measure::take_turns(3, &mut [&mut || wall.next().context("one a turn")])?;
    let work = "CPU time to await 500 kernels of 1 ms";
    report.row(work, cpu, "the time that passes", wall, Target::Within(0.15));
    Ok(())
}

/// Runs `measure` while another thread repeats `disturb`.
fn beside<T>(
    mut disturb: impl FnMut() -> Result<()> + Send,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                disturb()?;
            }
            anyhow::Ok(())
        });
        thread::sleep(Duration::from_millis(5));
        let measured = measure();
        is_over.store(true, Relaxed);
        other.join().expect("it does not panic").and(measured)
    })
}

/// Runs `measure` while `queue` is kept full of workgroups of 20 µs.
fn beside_load<T>(bench: &Bench, queue: &Queue, measure: impl FnOnce() -> Result<T>) -> Result<T> {
    let load = spin(bench, 6600, 1024, Duration::from_micros(20))?;
    let keep_full =
        || Ok(queue.room(8).wait().and_then(|()| queue.submit(&load).send().map(drop))?);
    let measured = beside(keep_full, measure);
    queue.room(1).wait()?;
    measured
}

/// The median time of some calls of `work`.
fn typical(mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times = (0..TYPICAL).map(|_| time(&mut work)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[TYPICAL / 2])
}

const TYPICAL: usize = 51;

pub(crate) fn priority(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 100;
    let queue = bench.device.new_queue(QueueOptions::new().with_priority(Priority::High))?;
    let sum = bench.zeros()?;
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, STEP)?;
    let raw = bench.raw.with_high_priority()?;
    let operands = [sum.address()?, bench.step.address()?];
    let graph = raw.graph((0..STEP).map(|index| (operands, index.saturating_sub(1)..index)))?;
    let [ours, raw] = beside_load(bench, &bench.device.queue(1), || {
        compare(
            TURNS,
            [&mut || time(|| Ok(queue.submit(&commands).send()?.wait()?)), &mut || {
                time(|| raw.replay(&graph))
            }],
        )
    })?;
    let work = "150 kernels beside a load, high priority";
    report.row(work, ours, "raw high-priority stream", raw, Target::Within(1.05));
    bench.check([&sum], 2 * total(TURNS) * STEP)
}

pub(crate) fn partition(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 9;
    let partition = |count| bench.device.new_queue(QueueOptions::new().with_compute_units(count));
    let small = partition(16)?;
    let rest = partition(bench.device.info().compute_units - small.compute_units())?;
    let sum = bench.zeros()?;
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, STEP)?;
    let steps = || typical(|| Ok(small.submit(&commands).send()?.wait()?));
    let [loaded, idle] =
        compare(TURNS, [&mut || beside_load(bench, &rest, steps), &mut || steps()])?;
    let work = "150 kernels beside a load, on 16 SMs";
    report.row(work, loaded, "the partition with no load", idle, Target::Within(1.15));
    bench.check([&sum], 2 * total(TURNS) * TYPICAL * STEP)
}

pub(crate) fn grow(bench: &Bench, report: &mut Report) -> Result<()> {
    const TURNS: usize = 15;
    const PAGE: usize = 2 << 20;
    let cache = bench.device.reserve(32 << 30)?;
    cache.resize(PAGE)?;
    let sum = cache.slice(..crate::workload::BYTES)?;
    bench.device.queue(0).fill(&sum, 0u32).send()?;
    let commands = bench.chain(bench.device.record_reusable(), &bench.add, &sum, STEP)?;
    let replays = || typical(|| bench.run(&commands));
    let grow = || Ok(cache.resize((cache.backed_len() + PAGE).min(cache.len()))?);
    let [disturbed, alone] = compare(
        TURNS,
        [
            &mut || {
                let median = beside(grow, replays);
                anyhow::ensure!(cache.backed_len() > 4 * PAGE, "the buffer has hardly grown");
                cache.resize(PAGE)?;
                median
            },
            &mut || replays(),
        ],
    )?;
    let work = "a replay while its buffer grows by 2 MiB steps";
    report.row(work, disturbed, "the undisturbed replay", alone, Target::Within(1.05));
    bench.check([&sum], 2 * total(TURNS) * TYPICAL * STEP)
}

pub(crate) fn wake(bench: &Bench, report: &mut Report) -> Result<()> {
    const LEN: usize = 4 << 30;
    let buffer = bench.device.reserve(LEN)?;
    buffer.resize(LEN)?;
    let last = buffer.slice(LEN - crate::workload::BYTES..)?;
    last.upload(&bench.step_words)?;
    let pinned = bench.device.allocate_in(MemoryKind::Pinned, LEN)?;
    let source = pinned.map::<u8>()?;
    let target = bench.device.allocate(LEN)?;
    let [ours, raw] = compare(
        5,
        [
            &mut || {
                buffer.sleep(Contents::Keep)?;
                time(|| Ok(buffer.wake()?))
            },
            &mut || time(|| bench.raw.upload(&source, &target)),
        ],
    )?;
    report.row("waking 4 GiB", ours, "raw pinned copy", raw, Target::Within(1.2));
    bench.check([&last], 1)?;
    drop(source);
    drop((buffer, last, pinned, target));
    Ok(bench.device.trim()?)
}

/// A token's download, again and again, while another thread moves a whole model to the host.
pub(crate) fn small_download(bench: &Bench, report: &mut Report) -> Result<()> {
    const LEN: usize = 8 << 30;
    let (model, token) = (bench.device.reserve(LEN)?, bench.device.upload(&[7u32])?);
    model.resize(LEN)?;
    let mut host = vec![1u8; LEN];
    let mut sleep = || Ok(model.sleep(Contents::Keep).and_then(|()| model.wake())?);
    let mut download = || Ok(model.download_into(&mut host)?);
    let large: [(&str, &mut (dyn FnMut() -> Result<()> + Send)); 2] =
        [("sleep", &mut sleep), ("download", &mut download)];
    for (what, large) in large {
        let mut times = Vec::new();
        thread::scope(|scope| {
            let other = scope.spawn(|| (0..2).try_for_each(|_| large()));
            while !other.is_finished() {
                times.push(time(|| {
                    (token.download::<u32>()? == [7]).then_some(()).context("wrong token")
                })?);
                thread::sleep(Duration::from_millis(1));
            }
            other.join().expect("it does not panic")
        })?;
        times.sort();
        for (rank, percent) in [("median", 50), ("99th percentile", 99), ("worst", 100)] {
            let time = times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e3;
            report.figure(&format!("4-byte download beside an 8 GiB {what}, {rank}"), time, "ms");
        }
    }
    drop(model);
    Ok(bench.device.trim()?)
}
