//! Long runs: memory stays flat, cost stays proportional, and idling is free.

use std::collections::VecDeque;
use std::time::Duration;
use std::{fs, thread};

use hal_core::{MemoryKind, Semaphore, args};

use crate::context::{Cx, KINDS, Outcome, Stop, assert_holds, in_parallel, setting};
use crate::heap::Heap;

tests! {
    once: [
        memory_stays_flat_under_sixteen_threads,
        memory_stays_flat_over_load_run_and_drop,
        recording_takes_memory_in_proportion,
        reads_of_a_growing_cache_take_memory_in_proportion,
        an_idle_device_uses_no_cpu,
    ],
    each_style: [],
}

fn submissions() -> u64 {
    setting("HAL_CTS_SUBMISSIONS", 40_000)
}

/// Runs `work` over a fifth of `count` and then over all of it, and checks that the second run
/// leaves no more memory in use than the first, but for the heap that is `cached` by then.
fn check_flat(
    cx: &Cx,
    count: u64,
    cached: impl Fn() -> usize,
    work: impl Fn(u64) -> Outcome,
) -> Outcome {
    let measure = |count| {
        work(count)?;
        cx.check_nothing_leaked()?;
        let pooled: usize = KINDS.map(|kind| cx.device.memory_stats(kind).pooled).iter().sum();
        Outcome::Ok([Heap::now()?.live, pooled, resident()?])
    };
    let (before, after) = (measure(count / 5)?, measure(count)?);
    // The slack is for queues and pools whose peak happens to fall in the second run. Resident
    // memory also counts what the driver allocates.
    let heap = (256 << 10) + cached();
    let slack = [("heap", heap), ("pooled memory", 256 << 10), ("resident memory", 24 << 20)];
    for ((what, slack), (before, after)) in slack.iter().zip(before.into_iter().zip(after)) {
        assert!(after <= before + slack, "{what} grew from {before} to {after} bytes");
    }
    Ok(())
}

fn memory_stays_flat_under_sixteen_threads(cx: &Cx) -> Outcome {
    let ids = cx.kernel("ids")?;
    let mut rec = cx.device.record_reusable();
    let (from, to) = (rec.slot(4), rec.slot(4));
    // SAFETY: the slot has a word for the one workgroup.
    unsafe { rec.dispatch(&ids, [1; 3], args![from]) }?;
    rec.copy(from, to)?;
    let add_one = rec.finish()?;

    // Each of four queues may keep 256 graphs, for the tables that recur.
    let graphs = || 1024 * add_one.stats().builds.min(4 * 256) as usize;
    check_flat(cx, submissions(), graphs, |count| {
        // Each turn is five submissions, and adds 1 by way of memory of its own.
        let turns = count.div_ceil(16 * 5);
        in_parallel(16, |thread| {
            let (total, timeline) = (cx.device.upload(&[0u32])?, Semaphore::new());
            let mut in_flight = VecDeque::new();
            for turn in 0..turns {
                let (queue, next) = (cx.queue(thread), cx.queue(thread + turn as usize));
                let (scratch, _) = queue.alloca(256).send()?;
                let word = scratch.slice(..4)?;
                let copied = queue.copy(&total, &word).after(&timeline.at(turn)).send()?;
                let added = next.submit(&add_one).bind([&word, &total]).after(&copied).send()?;
                next.barrier().after(&added).signal(&timeline, turn + 1).send()?;
                in_flight.push_back(queue.dealloca(&scratch).send()?);
                if in_flight.len() > 8 {
                    in_flight.pop_front().map_or(Ok(()), |oldest| oldest.wait())?;
                }
            }
            assert_holds(&total, &[turns as u32]);
            Ok(())
        })
    })
}

fn memory_stays_flat_over_load_run_and_drop(cx: &Cx) -> Outcome {
    let nothing = || 0;
    check_flat(cx, submissions() / 100, nothing, |count| {
        let (total, queue) = (cx.device.upload(&[0u32])?, cx.queue(0));
        for turn in 0..count {
            let ids = cx.kernel("ids")?;
            let (scratch, _) = queue.alloca(4096).send()?;
            let mut rec = cx.device.record_reusable();
            rec.copy(&total, &scratch.slice(..4)?)?;
            // SAFETY: the buffer has a word for the one workgroup.
            unsafe { rec.dispatch(&ids, [1; 3], args![scratch]) }?;
            rec.copy(&scratch.slice(..4)?, &total)?;
            let mut done = queue.submit(&rec.finish()?).send()?;
            if turn % 2 == 0 {
                done = queue.dealloca(&scratch).send()?;
            }
            if turn % 16 == 0 {
                done.wait()?;
            }
            if turn % 256 == 0 {
                drop(ids);
                cx.device.trim()?;
            }
        }
        assert_holds(&total, &[count as u32]);
        let peak = cx.device.memory_stats(MemoryKind::Device).peak;
        assert!(peak <= 32 * 4096, "{peak} bytes were in use at once");
        Ok(())
    })
}

/// `allocated_for` records so many commands, and returns the bytes that this allocated.
fn check_in_proportion(allocated_for: impl Fn(usize) -> Outcome<usize>) -> Outcome {
    let small = allocated_for(10_000)?;
    let large = allocated_for(100_000)?;
    // Arrays grow by doubling, so either count may have up to twice what it needs.
    assert!(large <= 20 * small, "10,000 commands took {small} bytes, and 100,000 took {large}");
    Ok(())
}

fn recording_takes_memory_in_proportion(cx: &Cx) -> Outcome {
    let ids = cx.kernel("ids")?;
    check_in_proportion(|commands| {
        let buffer = cx.device.upload(&[0u32; 1000])?;
        let before = Heap::now()?.allocated;
        let mut rec = cx.device.record();
        for index in 0..commands {
            // Ranges overlap their neighbours in part, which is the hard case for hazards.
            let rest = buffer.slice(4 * (index % 1000)..)?;
            let near = rest.slice(..rest.len().min(4 * (1 + index % 7)))?;
            // SAFETY: the buffer has a word for the one workgroup.
            unsafe { rec.dispatch(&ids, [1; 3], args![near]) }?;
        }
        let recorded = rec.finish()?;
        let allocated = Heap::now()?.allocated - before;
        cx.queue(0).submit(&recorded).send()?.wait()?;
        assert_holds(&buffer, &[commands as u32 / 1000; 1000]);
        Ok(allocated)
    })
}

fn reads_of_a_growing_cache_take_memory_in_proportion(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    check_in_proportion(|commands| {
        let cache = cx.device.allocate(4 * commands)?;
        let results = cx.device.allocate(4 * commands)?;
        let before = Heap::now()?.allocated;
        let mut rec = cx.device.record();
        for end in (4..=cache.len()).step_by(4) {
            let so_far = cache.slice(..end)?;
            let result = results.slice(end - 4..end)?;
            // SAFETY: it is told of one word, which both have.
            unsafe { rec.dispatch(&mix, 1, args![so_far.read(), result, 1u32, 3u32]) }?;
        }
        rec.finish()?;
        Ok(Heap::now()?.allocated - before)
    })
}

fn an_idle_device_uses_no_cpu(cx: &Cx) -> Outcome {
    let (buffer, gate) = (cx.device.allocate(16)?, Semaphore::new());
    for index in 0..4 {
        cx.queue(index).fill(&buffer, 1u8).send()?;
        cx.queue(index).call(|| Ok(())).send()?.wait()?;
    }
    // Work that is held, and a thread that waits for it, count as idle too.
    let held = cx.queue(0).fill(&buffer, 2u8).after(&gate.at(1)).send()?;
    in_parallel(2, |thread| {
        if thread == 0 {
            return Ok(held.wait()?);
        }
        thread::sleep(Duration::from_millis(100));
        let before = cpu_ticks();
        thread::sleep(Duration::from_millis(500));
        let after = cpu_ticks();
        gate.signal(1)?;
        let ticks = after? - before?;
        assert!(ticks <= 2, "the process ran for {ticks} of 50 clock ticks");
        Ok(())
    })
}

/// The fields of `/proc/self/stat` after the program's name, which start with the third.
fn process_status(field: usize) -> Outcome<usize> {
    let text = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let fields = text.rsplit_once(')').map_or("", |(_, fields)| fields);
    let value = fields.split_whitespace().nth(field - 3).and_then(|text| text.parse().ok());
    value.ok_or_else(|| Stop::Skipped("measuring the process needs Linux's /proc".into()))
}

/// Hundredths of a second, in user mode and in the kernel.
fn cpu_ticks() -> Outcome<usize> {
    Ok(process_status(14)? + process_status(15)?)
}

/// Bytes, where pages have 4 KiB.
fn resident() -> Outcome<usize> {
    Ok(process_status(24)? * 4096)
}
