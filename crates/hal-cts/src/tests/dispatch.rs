//! Running kernels, and binding their buffers.

use hal_core::{Semaphore, Timepoint, args};

use crate::context::{Cx, Outcome, Stop, assert_holds, assert_pending, mixed, random_words};
use crate::recording::Place;

tests! {
    once: [a_queue_dispatch_waits_and_keeps_its_operands],
    each_style: [
        a_kernel_gets_its_bindings_and_constants,
        arguments_have_any_size_and_order,
        every_workgroup_runs_once,
        an_empty_grid_touches_nothing_and_signals,
        kernels_chain_with_transfers,
        all_the_shared_memory_can_be_used,
        each_submission_in_flight_has_its_own_table,
    ],
}

/// What the kernel `ids` leaves in a buffer that held `before`.
pub(super) fn with_ids([nx, ny, nz]: [u32; 3], before: &[u32]) -> Vec<u32> {
    let mut words = before.to_vec();
    for (index, word) in (0..nx * ny * nz).zip(&mut words) {
        let (x, y, z) = (index % nx, index / nx % ny, index / nx / ny);
        *word = word.wrapping_add(1 + x + 1000 * y).wrapping_add(z.wrapping_mul(1_000_000));
    }
    words
}

fn a_kernel_gets_its_bindings_and_constants(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    for kind in cx.kinds()? {
        let (a, mut b) = (random_words(300), random_words(300));
        let (input, output) =
            (cx.device.allocate_in(kind, 1200)?, cx.device.allocate_in(kind, 1200)?);
        input.upload(&a)?;
        output.upload(&b)?;
        let mut rec = cx.record();
        // One offset is the buffer's, the other the operand's.
        let (x, y) = (rec.place(&input.slice(4..804)?), rec.place(&output).slice(12..812)?);
        rec.mix(&mix, &x, &y, 7)?;
        rec.run()?;
        let changed = mixed(&a[1..201], &b[3..203], 7);
        b[3..203].copy_from_slice(&changed);
        assert_holds(&output, &b);
        assert_holds(&input, &a);
    }
    Ok(())
}

fn arguments_have_any_size_and_order(cx: &Cx) -> Outcome {
    let (widen, (output, _)) = (cx.kernel("widen")?, cx.random(14)?);
    let (a, b, c, g) = (0xa1u8, 0xb2b3u16, 0xc4c5_c6c7_c8c9_cacbu64, -2.5f64);
    let mut rec = cx.record();
    let out = rec.place(&output);
    // SAFETY: the kernel writes seven `u64`s.
    unsafe { rec.dispatch(&widen, [1; 3], args![a, out, b, c, [4u32, 5, 6], g]) }?;
    rec.run()?;
    assert_holds(&output, &[a.into(), b.into(), c, 4, 5, 6, g.to_bits()]);
    Ok(())
}

fn every_workgroup_runs_once(cx: &Cx) -> Outcome {
    let (ids, limits) = (cx.kernel("ids")?, cx.device.info().limits.grid);
    for grid in [[1; 3], [5, 3, 2], [100_000, 1, 1], [1, 65535, 1], [1, 1, 65535], [33, 32, 31]] {
        let grid: [u32; 3] = std::array::from_fn(|axis| limits[axis].min(grid[axis]));
        let (buffer, before) = cx.random(grid.iter().product::<u32>() as usize + 1)?;
        let mut rec = cx.record();
        let out = rec.place(&buffer);
        // SAFETY: the buffer has a word for each workgroup.
        unsafe { rec.dispatch(&ids, grid, args![out]) }?;
        rec.run()?;
        assert_holds(&buffer, &with_ids(grid, &before));
    }
    Ok(())
}

fn an_empty_grid_touches_nothing_and_signals(cx: &Cx) -> Outcome {
    let (ids, (buffer, words)) = (cx.kernel("ids")?, cx.random(1)?);
    let (queue, signalled) = (cx.queue(0), Semaphore::new());
    for (value, grid) in (1..).zip([[0; 3], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) {
        let mut rec = cx.record();
        let out = rec.place(&buffer);
        // SAFETY: no workgroup runs.
        unsafe { rec.dispatch(&ids, grid, args![out]) }?;
        rec.run()?;
        // SAFETY: as above.
        unsafe { queue.dispatch(&ids, grid, args![buffer]) }.signal(&signalled, value).send()?;
        signalled.at(value).wait()?;
    }
    assert_holds(&buffer, &words);

    // An empty buffer is also a valid argument of a kernel that does run.
    let (mix, empty) = (cx.kernel("mix")?, cx.device.allocate(0)?);
    let mut rec = cx.record();
    let nothing = rec.place(&empty);
    // SAFETY: the kernel touches no words.
    unsafe { rec.dispatch(&mix, [1; 3], args![nothing.read(), nothing, 0u32, 1u32]) }?;
    Ok(rec.run()?)
}

fn kernels_chain_with_transfers(cx: &Cx) -> Outcome {
    let (mix, ids, data) = (cx.kernel("mix")?, cx.kernel("ids")?, random_words(100));
    let buffers = [cx.random(100)?.0, cx.random(100)?.0, cx.random(100)?.0];
    let mut rec = cx.record();
    // Whatever the style, this mixes both kinds of binding.
    let (a, b, c) = (rec.place(&buffers[0]), rec.place(&buffers[1]), rec.slot_for(&buffers[2]));
    rec.push_group("outer \"group\"")?;
    rec.update(&a, &data)?;
    rec.fill(&b, 11u32)?;
    rec.push_group("")?;
    rec.mix(&mix, &a, &b, 3)?;
    // SAFETY: the buffer has a word for each workgroup.
    unsafe { rec.dispatch(&ids, [10, 5, 2], args![b]) }?;
    rec.pop_group()?;
    rec.copy(&b, c)?;
    // SAFETY: both buffers have 100 words.
    unsafe { rec.dispatch(&mix, [2, 1, 1], args![buffers[0].read(), c, 100u32, 5u32]) }?;
    rec.pop_group()?;
    let built = rec.build()?;
    let expected = mixed(&data, &with_ids([10, 5, 2], &mixed(&data, &[11; 100], 3)), 5);
    for queue in 0..3 {
        built.on(&cx.queue(queue)).send()?.wait()?;
        assert_holds(&buffers[2], &expected);
    }
    Ok(())
}

fn all_the_shared_memory_can_be_used(cx: &Cx) -> Outcome {
    let (reverse, limit) = (cx.kernel("reverse")?, cx.device.info().limits.shared_memory);
    if limit < 4 {
        return Err(Stop::Skipped("the device has no shared memory".into()));
    }
    for bytes in [4, 48 << 10, (48 << 10) + 4, limit.min(1 << 20)] {
        let n = bytes.min(limit) / 4;
        let (buffer, mut words) = cx.random(n as usize)?;
        let mut rec = cx.record();
        let data = rec.place(&buffer);
        // SAFETY: the buffer and the shared memory have `n` words each.
        unsafe { rec.dispatch(&reverse.with_shared_memory(4 * n)?, [1; 3], args![data, n]) }?;
        rec.run()?;
        words.reverse();
        assert_holds(&buffer, &words);
    }
    Ok(())
}

fn each_submission_in_flight_has_its_own_table(cx: &Cx) -> Outcome {
    const COUNT: usize = 24;
    let (mix, delay) = (cx.kernel("mix")?, cx.kernel("delay")?);
    let ((inputs, x), (outputs, _)) = (cx.random(COUNT * 16)?, cx.random(COUNT * 16)?);
    let (shared, weights) = cx.random(4)?;
    let mut rec = cx.record();
    let (input, output) = (rec.slot(64), rec.slot(64));
    let (a, b) = (Place::Slot(input), Place::Slot(output));
    let weight = rec.place(&shared);
    // Every kind of command names a slot, after a kernel that keeps the submission in flight.
    rec.slow_copy(&delay, &a, &b)?;
    rec.copy(&a.slice(4..32)?, &b.slice(4..32)?)?;
    rec.fill(&b.slice(32..48)?, 8u32)?;
    rec.update(&b.slice(48..)?, &[1u32, 2, 3, 4])?;
    rec.mix(&mix, &weight, &b.slice(48..)?, 9)?;
    let commands = rec.build()?.commands;

    let mut done = Vec::new();
    for index in 0..COUNT {
        let part = 64 * index..64 * (index + 1);
        let table = [inputs.slice(part.clone())?, outputs.slice(part)?, shared.clone()];
        let slots = if matches!(weight, Place::Slot(_)) { 3 } else { 2 };
        done.push(cx.queue(index / 2).submit(&commands).bind(&table[..slots]).send()?);
    }
    drop(commands);
    Timepoint::all(&done).wait()?;
    let tail = [vec![8; 4], mixed(&weights, &[1, 2, 3, 4], 9)].concat();
    let expected: Vec<_> = x.chunks(16).flat_map(|x| [&x[..8], &tail].concat()).collect();
    assert_holds(&outputs, &expected);
    Ok(())
}

fn a_queue_dispatch_waits_and_keeps_its_operands(cx: &Cx) -> Outcome {
    let (mix, (input, a), (output, b)) = (cx.kernel("mix")?, cx.random(70)?, cx.random(70)?);
    let (queue, gate) = (cx.queue(0), Semaphore::new());
    // SAFETY: both buffers have 70 words.
    let sent = unsafe { queue.dispatch(&mix, [2, 1, 1], args![input.read(), output, 70u32, 3u32]) };
    let done = sent.after(&gate.at(1)).send()?;
    drop((mix, input));
    cx.device.trim()?;
    let _reuse = cx.random(70)?;
    assert_pending(&done);
    gate.signal(1)?;
    done.wait()?;
    assert_holds(&output, &mixed(&a, &b, 3));
    Ok(())
}
