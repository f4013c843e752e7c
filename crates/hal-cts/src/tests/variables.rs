//! Scalars and grids that each submission sets.

use hal_core::ErrorKind::{InvalidArgument, OutOfRange};
use hal_core::{Semaphore, args};

use super::dispatch::with_ids;
use crate::context::{Cx, Outcome, Stop, assert_holds, assert_refused, mixed};

tests! {
    once: [misused_variables_are_refused_as_they_are_recorded],
    each_style: [
        submissions_in_flight_keep_their_own_values,
        variables_of_every_size_reach_the_kernel,
        a_grid_follows_its_variables_down_to_nothing,
        an_empty_grid_keeps_the_order_around_it,
        wrong_values_are_refused_as_they_are_sent,
        only_the_users_of_a_changed_variable_are_updated,
    ],
}

fn submissions_in_flight_keep_their_own_values(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let (input, a) = cx.random(200)?;
    let (output, mut b) = cx.random(200)?;
    let mut rec = cx.record();
    let places = [rec.place(&input), rec.place(&output)];
    let n = rec.variable_in(0..=200);
    let k = rec.variable::<u32>();
    // SAFETY: both buffers have the most words that `n` admits.
    unsafe { rec.dispatch(&mix, n.div_ceil(64), args![places[0].read(), places[1], n, k]) }?;
    rec.mix(&mix, &places[0], &places[1], 5)?;
    let built = rec.build()?;

    let gate = Semaphore::new();
    cx.queue(0).barrier().after(&gate.at(1)).send()?;
    for (count, multiplier) in [(200, 3), (1, 7), (0, 9), (65, 9), (65, 9), (64, 11)] {
        built.on(&cx.queue(0)).set(k, 1).set(n, count).set(k, multiplier).send()?;
        let count = count as usize;
        let head = mixed(&a[..count], &b[..count], multiplier);
        b = mixed(&a, &[&head, &b[count..]].concat(), 5);
    }
    gate.signal(1)?;
    assert_holds(&output, &b);
    Ok(())
}

fn variables_of_every_size_reach_the_kernel(cx: &Cx) -> Outcome {
    let widen = cx.kernel("widen")?;
    let (output, _) = cx.random(14)?;
    let mut rec = cx.record();
    let out = rec.place(&output);
    rec.fill(&out, 0xffu8)?;
    let (a, b) = (rec.variable::<u8>(), rec.variable::<u16>());
    let (c, g) = (rec.variable::<u64>(), rec.variable::<f64>());
    // SAFETY: the kernel writes seven `u64`s.
    unsafe { rec.dispatch(&widen, 1, args![a, out, b, c, [4u32, 5, 6], g]) }?;
    let built = rec.build()?;
    for (small, large) in [(0xfe, u64::MAX - 1), (1, 1 << 40)] {
        let half = u16::from(small) << 8;
        let sent = built.on(&cx.queue(0)).set(a, small).set(b, half).set(c, large);
        sent.set(g, -f64::from(small)).send()?;
        let last = (-f64::from(small)).to_bits();
        assert_holds(&output, &[small.into(), half.into(), large, 4, 5, 6, last]);
    }
    Ok(())
}

fn a_grid_follows_its_variables_down_to_nothing(cx: &Cx) -> Outcome {
    let ids = cx.kernel("ids")?;
    let (output, mut expected) = cx.random(64)?;
    let mut rec = cx.record();
    let out = rec.place(&output);
    let (x, z) = (rec.variable_in(0..=4), rec.variable_in(0..=16));
    for _ in 0..2 {
        // SAFETY: there are at most 64 workgroups.
        unsafe { rec.dispatch(&ids, (x, 2, z.div_ceil(2)), args![out]) }?;
    }
    let built = rec.build()?;
    for (width, depth) in [(0, 3), (4, 16), (1, 1), (3, 0), (0, 0), (3, 5)] {
        built.on(&cx.queue(0)).set(x, width).set(z, depth).send()?;
        let grid = [width, 2, depth.div_ceil(2)];
        expected = with_ids(grid, &with_ids(grid, &expected));
        assert_holds(&output, &expected);
    }
    Ok(())
}

fn an_empty_grid_keeps_the_order_around_it(cx: &Cx) -> Outcome {
    let (delay, mix) = (cx.kernel("delay")?, cx.kernel("mix")?);
    let (buffer, words) = cx.random(3)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    let count = rec.variable_in(0..=1);
    rec.slow_copy(&delay, &all.word(0)?, &all.word(1)?)?;
    // SAFETY: each side has one word.
    unsafe { rec.dispatch(&mix, count, args![all.word(0)?.read(), all.word(1)?, 1u32, 3u32]) }?;
    rec.copy(&all.word(1)?, &all.word(2)?)?;
    let built = rec.build()?;
    for (value, factor) in [(0, 1), (1, 4), (0, 1)] {
        built.on(&cx.queue(0)).set(count, value).send()?;
        let result = words[0].wrapping_mul(factor);
        assert_holds(&buffer, &[words[0], result, result]);
    }
    Ok(())
}

fn wrong_values_are_refused_as_they_are_sent(cx: &Cx) -> Outcome {
    let Some(too_many) = cx.device.info().limits.grid[1].checked_add(1) else {
        return Err(Stop::Skipped("the device has no limit on a grid".into()));
    };
    let mix = cx.kernel("mix")?;
    let (buffer, words) = cx.random(2)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    let (y, k) = (rec.variable::<u32>(), rec.variable_in(2..=5));
    // SAFETY: with no words to mix, it touches nothing.
    unsafe { rec.dispatch(&mix, (1, y), args![all.word(0)?.read(), all.word(1)?, 0u32, k]) }?;
    rec.fill(&all, 7u32)?;
    let built = rec.build()?;

    let start = || built.on(&cx.queue(0));
    assert_refused(start().set(y, 1).send(), InvalidArgument, &["variable 1", "not `set`"]);
    assert_refused(start().set(y, 1).set(k, 6).send(), OutOfRange, &["variable 1", "2..=5"]);
    let past = format!("y = {too_many}");
    assert_refused(start().set(y, too_many).set(k, 2).send(), OutOfRange, &["mix", &past]);
    let foreign = cx.device.record().variable::<u32>();
    assert_refused(start().set(foreign, 1).send(), InvalidArgument, &["another recorder's"]);
    assert_refused(cx.queue(0).barrier().set(y, 1).send(), InvalidArgument, &["variables"]);
    assert_holds(&buffer, &words);
    start().set(y, 1).set(k, 5).send()?;
    assert_holds(&buffer, &[7u32; 2]);
    Ok(())
}

fn misused_variables_are_refused_as_they_are_recorded(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let mut rec = cx.device.record();
    let (a, b) = (rec.slot(4), rec.slot(4));
    let (ours, foreign) = (rec.variable::<u32>(), cx.device.record().variable::<u32>());
    // SAFETY: none is recorded.
    unsafe {
        let as_value = rec.dispatch(&mix, 1, args![a, b, 1u32, foreign]);
        assert_refused(as_value, InvalidArgument, &["argument 3", "another recorder's"]);
        let as_grid = rec.dispatch(&mix, foreign, args![a, b, 1u32, ours]);
        assert_refused(as_grid, InvalidArgument, &["another recorder's"]);
        let by_zero = rec.dispatch(&mix, ours.div_ceil(0), args![a, b, 1u32, ours]);
        assert_refused(by_zero, InvalidArgument, &["zero"]);
    }
    assert!(!rec.finish()?.graphviz().contains("mix"));
    Ok(())
}

fn only_the_users_of_a_changed_variable_are_updated(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let (buffer, _) = cx.random(2)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    let variables = [rec.variable::<u32>(), rec.variable()];
    for index in 0..20 {
        let k = variables[usize::from(index >= 3)];
        // SAFETY: each side has one word.
        unsafe { rec.dispatch(&mix, 1, args![all.word(0)?.read(), all.word(1)?, 1u32, k]) }?;
    }
    let built = rec.build()?;
    for value in [1, 3, 3, 5] {
        built.on(&cx.queue(0)).set(variables[0], value).set(variables[1], 1).send()?.wait()?;
    }
    let stats = built.commands.stats();
    assert!(stats.builds <= 1 && stats.repoints == 6 * stats.builds, "{stats:?}");
    assert_eq!(stats.host_steps, 0);
    Ok(())
}
