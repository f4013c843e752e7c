//! Loops and branches.

use std::sync::atomic::Ordering::{Acquire, Release};

use hal_core::ErrorKind::{Aborted, FailedPrecondition, InvalidArgument, OutOfRange};
use hal_core::{MemoryKind, Recorder, Result, Slot, args};

use crate::context::{
    Cx, KINDS, Outcome, assert_holds, assert_refused, eventually, injected, mixed,
};
use crate::recording::Place;

tests! {
    once: [
        slots_and_variables_work_inside_bodies,
        the_host_watches_a_loop_and_cancels_it,
        misuse_is_refused_and_leaves_the_recorder_usable,
        a_body_that_failed_asks_nothing_of_submissions,
    ],
    each_style: [
        a_loop_ends_at_its_condition_or_its_limit,
        a_branch_runs_one_body,
        bodies_nest,
        a_loop_is_ordered_by_what_its_body_touches,
        an_indirect_dispatch_works_in_a_body,
    ],
}

fn a_loop_ends_at_its_condition_or_its_limit(cx: &Cx) -> Outcome {
    let (ids, mix) = (cx.kernel("ids")?, cx.kernel("mix")?);
    // The turns left, what is added to those, and the turns taken.
    let state = cx.device.allocate(12)?;
    let mut rec = cx.record();
    let all = rec.place(&state);
    let limit = rec.variable::<u32>();
    // SAFETY: each dispatch touches one word of each operand.
    rec.repeat_while(&all, limit, |body| unsafe {
        body.dispatch(&mix, 1, args![all.word(1)?.read(), all.word(0)?, 1u32, 1u32])?;
        body.dispatch(&ids, 1, args![all.word(2)?])
    })?;
    let built = rec.build()?;
    for (left, most) in [(5, 9), (9, 5), (0, 5), (5, 0), (1, 1), (7, u32::MAX)] {
        state.upload(&[left, u32::MAX, 0])?;
        built.on(&cx.queue(0)).set(limit, most).send()?;
        let turns = left.min(most);
        assert_holds(&state, &[left - turns, u32::MAX, turns]);
    }
    Ok(())
}

fn a_branch_runs_one_body(cx: &Cx) -> Outcome {
    for kind in KINDS.into_iter().filter(|&kind| cx.device.allocate_in(kind, 4).is_ok()) {
        let condition = cx.device.allocate_in(kind, 4)?;
        let output = cx.device.allocate_in(kind, 12)?;
        let mut rec = cx.record();
        let (flag, out) = (rec.place(&condition), rec.place(&output));
        let set = |word, value: u32| {
            let target = out.word(word);
            move |rec: &mut Recorder| rec.update(&target?, &[value])
        };
        rec.fill(&out, 9u32)?;
        rec.branch(&flag, set(0, 1), set(0, 2))?;
        rec.when(&flag, set(1, 3))?;
        rec.branch(&flag, |_| Ok(()), set(2, 4))?;
        let built = rec.build()?;
        for (value, expected) in [(1 << 31, [1u32, 3, 9]), (0, [2, 9, 4]), (1, [1, 3, 9])] {
            condition.upload::<u32>(&[value])?;
            built.on(&cx.queue(0)).send()?.wait()?;
            assert_holds(&output, &expected);
        }
    }
    Ok(())
}

fn bodies_nest(cx: &Cx) -> Outcome {
    let ids = cx.kernel("ids")?;
    // One, a flag that each outer turn flips, and a count for each innermost body.
    let state = cx.device.upload(&[1u32, 0, 0, 0])?;
    let mut rec = cx.record();
    let all = rec.place(&state);
    let (one, flag) = (all.word(0)?, all.word(1)?);
    // SAFETY: one workgroup adds 1 to one word.
    let count = |rec: &mut Recorder, word| unsafe { rec.dispatch(&ids, 1, args![all.word(word)?]) };
    rec.repeat_while(&one, 5, |turn| {
        turn.branch(
            &flag,
            |then| then.repeat_while(&one, 3, |it| count(it, 2)).and(then.fill(&flag, 0u32)),
            |otherwise| count(otherwise, 3).and(otherwise.fill(&flag, 1u32)),
        )
    })?;
    rec.run()?;
    assert_holds(&state, &[1u32, 1, 6, 3]);
    Ok(())
}

fn a_loop_is_ordered_by_what_its_body_touches(cx: &Cx) -> Outcome {
    let delay = cx.kernel("delay")?;
    let (buffer, words) = cx.random(5)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    rec.slow_copy(&delay, &all.word(1)?, &all.word(2)?)?;
    // SAFETY: each side has one word.
    rec.repeat_while(&all.word(0)?, 2, |body| unsafe {
        body.dispatch(&delay, 1, args![all.word(2)?.read(), all.word(3)?, 200u32])
    })?;
    rec.copy(&all.word(3)?, &all.word(4)?)?;
    rec.fill(&all.word(2)?, 0u32)?;
    rec.run()?;
    assert_holds(&buffer, &[words[0], words[1], 0, words[1], words[1]]);
    Ok(())
}

fn an_indirect_dispatch_works_in_a_body(cx: &Cx) -> Outcome {
    let ids = cx.kernel("ids")?;
    let counts = cx.device.upload(&[1u32; 3])?;
    let output = cx.device.upload(&[0u32; 4])?;
    let mut rec = cx.record();
    let (grid, out) = (rec.place(&counts), rec.place(&output));
    // SAFETY: the grid grows from one workgroup to four.
    rec.repeat_while(&grid, 4, |body| unsafe {
        body.dispatch_indirect(&ids, &grid, args![out])?;
        body.dispatch(&ids, 1, args![grid])
    })?;
    rec.run()?;
    assert_holds(&output, &[4u32, 3 * 2, 2 * 3, 4]);
    Ok(())
}

fn slots_and_variables_work_inside_bodies(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let mut rec = cx.device.record_reusable();
    let (input, output) = (rec.slot(512), rec.slot(512));
    let spare = rec.scratch(512);
    let (groups, k) = (rec.variable_in(0..=2), rec.variable::<u32>());
    rec.repeat_while(input, 2, |turn| {
        turn.copy(input, spare)?;
        // SAFETY: each side has 128 words.
        turn.when(spare, |it| unsafe { it.dispatch(&mix, groups, args![spare, output, 128u32, k]) })
    })?;
    let commands = rec.finish()?;

    let mut sent = Vec::new();
    for (count, multiplier) in [(0, 3), (2, 5), (1, 7), (0, 9), (2, 11)] {
        let (input, a) = cx.random(128)?;
        let (output, mut b) = cx.random(128)?;
        let submission = cx.queue(0).submit(&commands).bind([&input, &output]);
        submission.set(groups, count).set(k, multiplier).send()?;
        let len = 64 * count as usize;
        let head = mixed(&a, &mixed(&a, &b[..len], multiplier), multiplier);
        b[..len].copy_from_slice(&head);
        sent.push((output, b));
    }
    sent.iter().for_each(|(output, expected)| assert_holds(output, expected));
    Ok(())
}

fn the_host_watches_a_loop_and_cancels_it(cx: &Cx) -> Outcome {
    let (ids, delay) = (cx.kernel("ids")?, cx.kernel("delay")?);
    let shared = cx.device.allocate_in(MemoryKind::Pinned, 8)?;
    shared.upload(&[1u32, 0])?;
    let turns = cx.device.upload(&[0u32; 2])?;
    let all = Place::Direct(turns.clone());
    let mut rec = cx.device.record_reusable();
    // SAFETY: each dispatch touches one word of each operand.
    rec.repeat_while(&shared, 100_000, |body| unsafe {
        body.dispatch(&ids, 1, args![all.word(0)?])?;
        body.dispatch(&delay, 1, args![all.word(0)?.read(), all.word(1)?, 100u32])?;
        body.copy(&all.word(1)?, &shared.slice(4..)?)
    })?;
    let done = cx.queue(0).submit(&rec.finish()?).send()?;
    // SAFETY: the loop reads the first word as its condition, and copies to the second.
    let [running, seen] = unsafe { shared.atomics() }? else { panic!("there are two words") };
    eventually("the loop has taken some turns", || seen.load(Acquire) >= 3);
    running.store(0, Release);
    let seen_by_then = seen.load(Acquire);
    done.wait()?;
    let taken = turns.download::<u32>()?[0];
    assert!(taken <= seen_by_then + 2, "it went on from turn {seen_by_then} to {taken}");
    assert_eq!(seen.load(Acquire), taken);
    // SAFETY: it is refused.
    assert_refused(unsafe { turns.atomics() }, FailedPrecondition, &["pinned"]);
    Ok(())
}

fn misuse_is_refused_and_leaves_the_recorder_usable(cx: &Cx) -> Outcome {
    fn nest(rec: &mut Recorder, slot: Slot, depth: usize) -> Result<()> {
        match depth {
            0 => rec.fill(slot.slice(4..)?, 7u32),
            _ => rec.when(slot, |then| nest(then, slot, depth - 1)),
        }
    }
    let mut rec = cx.device.record();
    let slot = rec.slot(8);
    assert_refused(rec.when(slot.slice(..2)?, |_| Ok(())), OutOfRange, &["condition", "4 bytes"]);
    assert_refused(rec.when(slot.slice(1..)?, |_| Ok(())), InvalidArgument, &["aligned"]);
    assert_refused(nest(&mut rec, slot, 17), OutOfRange, &["16 deep"]);
    let unclosed = rec.repeat_while(slot, 1, |body| body.push_group("layer"));
    assert_refused(unclosed, FailedPrecondition, &["layer"]);
    let failed = rec.repeat_while(slot, 1, |body| body.fill(slot, 0u32).and(Err(injected())));
    assert_refused(failed, Aborted, &["injected"]);

    nest(&mut rec, slot, 16)?;
    let (buffer, words) = cx.random(2)?;
    cx.queue(0).submit(&rec.finish()?).bind([&buffer]).send()?.wait()?;
    assert_holds(&buffer, &[words[0], 7]);
    Ok(())
}

fn a_body_that_failed_asks_nothing_of_submissions(cx: &Cx) -> Outcome {
    let mut rec = cx.device.record();
    rec.variable_in(0..=1);
    let child = rec.finish()?;
    let mapped = cx.device.allocate_in(MemoryKind::Pinned, 4)?;
    let mut rec = cx.device.record();
    let (flag, other) = (rec.slot(4), rec.slot(4));
    let count = rec.variable::<u32>();
    let failed = rec.branch(
        flag,
        |then| then.fill(other, 1u32).and(then.fill(&mapped, 1u32)),
        |otherwise| otherwise.run_with(&child, args![count]).and(Err(injected())),
    );
    assert_refused(failed, Aborted, &["injected"]);
    rec.fill(flag, 7u32)?;

    let _mapping = mapped.map::<u32>()?;
    let (buffer, words) = cx.random(3)?;
    let table = [buffer.clone(), buffer.slice(5..)?];
    cx.queue(0).submit(&rec.finish()?).bind(&table).set(count, 9).send()?.wait()?;
    assert_holds(&buffer, &[7, words[1], words[2]]);
    Ok(())
}
