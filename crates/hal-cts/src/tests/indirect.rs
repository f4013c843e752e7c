//! Dispatches whose workgroup counts are read from a buffer.

use hal_core::ErrorKind::OutOfRange;
use hal_core::{Buffer, MemoryKind, Result, Semaphore, args};

use super::dispatch::with_ids;
use crate::context::{Cx, Outcome, Stop, assert_holds, assert_pending, assert_refused};
use crate::recording::{Built, Place, Recording};

tests! {
    once: [a_table_may_change_its_kind_of_memory_in_flight],
    each_style: [
        counts_come_from_earlier_commands,
        counts_are_read_anew_by_each_submission,
        submissions_in_flight_have_their_own_counts,
        counts_past_the_limit_fail_the_submission,
        counts_may_change_between_the_dispatches_of_one_submission,
    ],
}

/// Room for the largest grid that these tests run.
const WORDS: usize = 64;

/// Records `first`, then an indirect dispatch of `ids`.
fn build(
    cx: &Cx,
    counts: &Buffer,
    output: &Buffer,
    first: impl FnOnce(&mut Recording, &Place) -> Result<()>,
) -> Outcome<Built> {
    let (ids, mut rec) = (cx.kernel("ids")?, cx.record());
    let (counts, out) = (rec.place(counts), rec.place(output));
    first(&mut rec, &counts)?;
    // SAFETY: no test gives counts that the device accepts and that exceed the output's words.
    unsafe { rec.dispatch_indirect(&ids, &counts, args![out]) }?;
    Ok(rec.build()?)
}

fn counts_come_from_earlier_commands(cx: &Cx) -> Outcome {
    let (delay, five) = (cx.kernel("delay")?, cx.device.upload(&[5u32])?);
    for (writer, grid) in [[4, 3, 2], [2; 3], [5, 1, 1]].into_iter().enumerate() {
        let counts = cx.device.upload(&[1u32; 8])?.slice(4 * writer..)?;
        let (output, before) = cx.random(WORDS)?;
        let built = build(cx, &counts, &output, |rec, counts| match writer {
            0 => rec.update(&counts.slice(..12)?, &grid),
            1 => rec.fill(counts, 2u32),
            _ => rec.slow_copy(&delay, &Place::Direct(five.clone()), counts),
        })?;
        built.on(&cx.queue(0)).send()?.wait()?;
        assert_holds(&output, &with_ids(grid, &before));
    }
    Ok(())
}

fn counts_are_read_anew_by_each_submission(cx: &Cx) -> Outcome {
    for kind in cx.kinds()? {
        let (counts, (output, mut expected)) =
            (cx.device.allocate_in(kind, 12)?, cx.random(WORDS)?);
        let built = build(cx, &counts, &output, |_, _| Ok(()))?;
        let (queue, gate) = (cx.queue(0), Semaphore::new());
        let mut done = queue.barrier().after(&gate.at(1)).send()?;
        for grid in [[3, 2, 1], [0, 1, 1], [64, 1, 1], [1, 0, 1], [1, 1, 0], [0; 3], [1, 4, 4]] {
            queue.update(&counts, &grid).send()?;
            done = built.on(&queue).send()?;
            expected = with_ids(grid, &expected);
        }
        assert_pending(&done);
        gate.signal(1)?;
        done.wait()?;
        assert_holds(&output, &expected);
    }
    Ok(())
}

fn submissions_in_flight_have_their_own_counts(cx: &Cx) -> Outcome {
    let (ids, delay) = (cx.kernel("ids")?, cx.kernel("delay")?);
    let grids: Vec<_> = (0..12u32).map(|index| [index, 1 + index % 3, 1]).collect();
    let (all_counts, (outputs, before)) = (cx.device.upload(&grids)?, cx.random(12 * WORDS)?);
    let mut rec = cx.record();
    let (counts, out) = (Place::Slot(rec.slot(12)), Place::Slot(rec.slot(4 * WORDS)));
    rec.slow_copy(&delay, &counts, &out.word(WORDS - 1)?)?;
    // SAFETY: no grid has more than 33 workgroups.
    unsafe { rec.dispatch_indirect(&ids, &counts, args![out]) }?;
    let commands = rec.build()?.commands;
    let mut expected = Vec::new();
    for (index, (grid, before)) in grids.iter().zip(before.chunks(WORDS)).enumerate() {
        let table = [all_counts.slice(12 * index..)?, outputs.slice(4 * WORDS * index..)?];
        cx.queue(index).submit(&commands).bind(&table).send()?;
        expected.extend(&with_ids(*grid, before)[..WORDS - 1]);
        expected.push(grid[0]);
    }
    assert_holds(&outputs, &expected);
    Ok(())
}

fn counts_may_change_between_the_dispatches_of_one_submission(cx: &Cx) -> Outcome {
    let (ids, counts) = (cx.kernel("ids")?, cx.device.upload(&[0u32, 1, 1])?);
    let ((output, mut expected), mut rec) = (cx.random(WORDS)?, cx.record());
    let (counts, out) = (rec.place(&counts), rec.place(&output));
    for x in 0..20 {
        // SAFETY: no grid has more than 20 workgroups.
        unsafe {
            for _ in 0..=x % 2 {
                rec.dispatch_indirect(&ids, &counts, args![out])?;
                expected = with_ids([x, 1, 1], &expected);
            }
            if x % 3 == 0 {
                rec.barrier();
            }
            rec.dispatch(&ids, 1, args![counts])?; // Adds one to x.
        }
    }
    rec.run()?;
    assert_holds(&output, &expected);
    Ok(())
}

/// A backend may have to rebuild the command buffer for such a table, while the old build runs.
fn a_table_may_change_its_kind_of_memory_in_flight(cx: &Cx) -> Outcome {
    const TURNS: usize = 60;
    let (ids, delay) = (cx.kernel("ids")?, cx.kernel("delay")?);
    let grids: Vec<_> = (0..TURNS as u32).map(|turn| [turn % 8, 1 + turn % 3, 1]).collect();
    let sources =
        [cx.device.upload(&grids)?, cx.device.allocate_in(MemoryKind::Pinned, 12 * TURNS)?];
    sources[1].upload(&grids)?;
    let (counts, (outputs, before)) = (cx.device.allocate(12)?, cx.random(TURNS * WORDS)?);
    let mut rec = cx.device.record_reusable();
    let (source, out) = (rec.slot(12), rec.slot(4 * WORDS));
    // SAFETY: `delay` has a word on each side, and no grid has more than 21 workgroups.
    unsafe {
        rec.dispatch(&delay, [1; 3], args![source.read(), counts, 1000u32])?;
        rec.copy(source, &counts)?;
        rec.dispatch_indirect(&ids, &counts, args![out])?;
    }
    let (commands, mut expected) = (rec.finish()?, Vec::new());
    for (turn, (grid, before)) in grids.iter().zip(before.chunks(WORDS)).enumerate() {
        let table = [sources[turn / 2 % 2].slice(12 * turn..)?, outputs.slice(4 * WORDS * turn..)?];
        cx.queue(0).submit(&commands).bind(&table).send()?;
        expected.extend(with_ids(*grid, before));
    }
    assert_holds(&outputs, &expected);
    Ok(())
}

fn counts_past_the_limit_fail_the_submission(cx: &Cx) -> Outcome {
    let Some(too_many) = cx.device.info().limits.grid[1].checked_add(1) else {
        return Err(Stop::Skipped("the device has no limit on a grid".into()));
    };
    let (counts, (output, before)) = (cx.device.upload(&[1, too_many, 1])?, cx.random(WORDS)?);
    let (built, queue) = (build(cx, &counts, &output, |_, _| Ok(()))?, cx.queue(0));
    let failed = built.on(&queue).send()?;
    let dependant = cx.queue(1).barrier().after(&failed).send()?;
    for point in [dependant, failed] {
        assert_refused(point.wait(), OutOfRange, &["ids", &format!("y = {too_many}")]);
    }
    counts.upload(&[2u32, 1, 1])?;
    output.upload(&before)?;
    built.on(&queue).send()?.wait()?;
    assert_holds(&output, &with_ids([2, 1, 1], &before));
    Ok(())
}
