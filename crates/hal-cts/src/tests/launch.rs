//! Safe launches of declared kernels, and hidden scratch parameters.

use hal_core::ErrorKind::{InvalidArgument, OutOfRange};
use hal_core::{Array, GridOnly, In, InOut, Order, TypedKernel, args};

use crate::context::{Cx, Outcome, assert_holds, assert_refused, mixed};

tests! {
    once: [
        a_launch_runs_on_a_queue_and_in_program_order,
        short_overlapping_and_misaligned_arrays_are_refused,
        variables_are_checked_and_decide_the_grid_at_each_send,
        overlaps_are_refused_in_bindings_and_in_children,
        a_value_may_decide_only_the_grid,
        a_declaration_must_match_what_the_executable_shows,
        a_launch_needs_its_arrays_backed,
        hidden_scratch_memory_is_sized_for_the_largest_grid,
        values_that_recur_stop_costing_updates,
    ],
    each_style: [],
}

type Mix = TypedKernel<(In<u32>, InOut<u32>, u32, u32)>;

fn mix(cx: &Cx) -> Outcome<Mix> {
    // SAFETY: the kernel touches the first `n` words of each, 64 in a workgroup.
    Ok(unsafe {
        cx.kernel("mix")?.declare::<(In<u32>, InOut<u32>, u32, u32)>(|(a, b, n, _)| {
            a.require([n])?;
            b.require([n])?;
            Ok([n.div_ceil(64), 1, 1])
        })
    }?)
}

fn random(cx: &Cx, count: usize) -> Outcome<(Array<u32>, Vec<u32>)> {
    let (buffer, words) = cx.random(count)?;
    Ok((buffer.typed()?, words))
}

fn a_launch_runs_on_a_queue_and_in_program_order(cx: &Cx) -> Outcome {
    let mix = mix(cx)?;
    let ((x, a), (y, b)) = (random(cx, 200)?, random(cx, 200)?);
    cx.queue(0).launch(&mix, (&x, &y, 200, 3)).send()?;
    cx.queue(1).launch(&mix, (&x, &y, 0, 9)).send()?;
    let mut rec = cx.device.record_reusable().with_order(Order::Explicit);
    rec.launch(&mix, (&y, &x, 200, 5))?;
    rec.launch(&mix, (&x, &y, 200, 7))?;
    let commands = rec.finish()?;
    assert!(commands.graphviz().contains("c0 -> c1"));
    cx.queue(1).submit(&commands).send()?;
    let b = mixed(&a, &b, 3);
    assert_holds(y.buffer(), &mixed(&mixed(&b, &a, 5), &b, 7));
    Ok(())
}

fn short_overlapping_and_misaligned_arrays_are_refused(cx: &Cx) -> Outcome {
    let (mix, (all, words)) = (mix(cx)?, random(cx, 20)?);
    let (low, middle, high) = (all.slice(..10)?, all.slice(9..19)?, all.slice(11..)?);
    let mut rec = cx.device.record();
    let short = ["kernel \"mix\"", "parameter 1", "10 elements are needed", "has 9"];
    assert_refused(rec.launch(&mix, (&low, &high, 10, 1)), OutOfRange, &short);
    let overlap = ["kernel \"mix\"", "parameters 0 and 1 overlap"];
    assert_refused(rec.launch(&mix, (&low, &middle, 10, 1)), InvalidArgument, &overlap);

    // SAFETY: it never runs.
    let wide = unsafe {
        cx.kernel("mix")?.declare::<(In<u32, 16>, InOut<u32>, u32, i32)>(|(a, _, n, k)| {
            a.require([i64::from(n), k.into(), 1 << 40]).map(|()| [0; 3])
        })
    }?;
    assert_refused(
        rec.launch(&wide, (&high, &low, 0, 0)),
        InvalidArgument,
        &["parameter 0", "aligned to 16"],
    );
    for (n, k) in [(1, -1), (u32::MAX, i32::MAX)] {
        assert_refused(
            rec.launch(&wide, (&low, &high, n, k)),
            OutOfRange,
            &["parameter 0", "shape"],
        );
    }
    cx.queue(0).submit(&rec.finish()?).send()?;
    assert_holds(all.buffer(), &words);
    Ok(())
}

fn variables_are_checked_and_decide_the_grid_at_each_send(cx: &Cx) -> Outcome {
    let mix = mix(cx)?;
    let ((x, a), (y, mut b)) = (random(cx, 200)?, random(cx, 300)?);
    let mut rec = cx.device.record_reusable();
    let (out, n) = (rec.array_slot(300), rec.variable());
    rec.launch(&mix, (&x, out, n, 3))?;
    rec.launch(&mix, (&x.slice(..150)?, out, n, 5))?;
    let child = rec.finish()?;
    let mut rec = cx.device.record_reusable();
    let count = rec.variable::<u32>();
    rec.run_with(&child, args![y, count])?;
    let parent = rec.finish()?;

    for value in [150, 1, 0, 65, 64, 150, 151, u32::MAX] {
        let sends = [
            cx.queue(0).submit(&child).bind([&y]).set(n, value),
            cx.queue(0).submit(&parent).set(count, value),
        ];
        for send in sends {
            if value > 150 {
                assert_refused(send.send(), OutOfRange, &["kernel \"mix\"", "parameter 0"]);
                continue;
            }
            send.send()?;
            let (a, head) = (&a[..value as usize], &mut b[..value as usize]);
            head.copy_from_slice(&mixed(a, &mixed(a, head, 3), 5));
        }
        assert_holds(y.buffer(), &b);
    }
    let mut rec = cx.device.record();
    rec.run_with(&child, args![y, 151u32])?;
    assert_refused(rec.finish(), OutOfRange, &["parameter 0"]);
    Ok(())
}

fn overlaps_are_refused_in_bindings_and_in_children(cx: &Cx) -> Outcome {
    let (mix, (all, words)) = (mix(cx)?, random(cx, 20)?);
    let mut rec = cx.device.record_reusable();
    let (a, b) = (rec.array_slot(10), rec.array_slot(10));
    let overlap = ["kernel \"mix\"", "parameters 0 and 1 overlap"];
    assert_refused(rec.launch(&mix, (a, a, 10, 1)), InvalidArgument, &overlap);
    rec.launch(&mix, (a, b, 10, 3))?;
    rec.launch(&mix, (&all.slice(..2)?, b.slice(8..)?, 0, 0))?;
    let commands = rec.finish()?;
    let (low, middle, high) = (all.slice(..10)?, all.slice(9..)?, all.slice(10..)?);
    assert_refused(
        cx.queue(0).submit(&commands).bind([&low, &middle]).send(),
        InvalidArgument,
        &overlap,
    );

    let mut rec = cx.device.record();
    let slot = rec.array_slot::<u32>(10);
    assert_refused(rec.run_with(&commands, args![slot, slot]), InvalidArgument, &overlap);
    rec.run_with(&commands, args![low, slot])?;
    let parent = rec.finish()?;
    assert_refused(cx.queue(0).submit(&parent).bind([&middle]).send(), InvalidArgument, &overlap);
    cx.queue(0).submit(&parent).bind([&high]).send()?;
    assert_holds(high.buffer(), &mixed(&words[..10], &words[10..], 3));
    Ok(())
}

fn a_value_may_decide_only_the_grid(cx: &Cx) -> Outcome {
    // SAFETY: each workgroup touches a word of its own.
    let ids = unsafe {
        cx.kernel("ids")?.declare::<(InOut<u32>, GridOnly<u32>, GridOnly<u8>)>(|(out, x, y)| {
            out.require([x, y.into()]).map(|()| [x, y.into(), 1])
        })
    }?;
    let out = cx.device.zeros::<u32>(4)?;
    let mut rec = cx.device.record_reusable();
    let x = rec.variable();
    rec.launch(&ids, (&out, x, 2))?;
    rec.launch(&ids, (&out, 3, 1))?;
    let commands = rec.finish()?;
    cx.queue(0).submit(&commands).set(x, 2).send()?;
    assert_refused(cx.queue(0).submit(&commands).set(x, 3).send(), OutOfRange, &["6 elements"]);
    assert_eq!(out.download()?, [2, 4, 1004, 1002]);
    Ok(())
}

fn a_declaration_must_match_what_the_executable_shows(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let info = mix.info();
    // SAFETY: none of them runs.
    unsafe {
        let early = mix.declare::<(GridOnly<u32>, In<u32>, InOut<u32>, u32, u32)>(|_| Ok([0; 3]));
        assert_refused(early, InvalidArgument, &["parameter 0", "GridOnly"]);
        if info.params.is_some() {
            let few = mix.declare::<(In<u32>, InOut<u32>, u32)>(|_| Ok([0; 3]));
            assert_refused(few, InvalidArgument, &["kernel \"mix\"", "4 parameters", "3 are"]);
            let wide = mix.declare::<(In<u32>, InOut<u32>, u64, u32)>(|_| Ok([0; 3]));
            assert_refused(wide, InvalidArgument, &["parameter 2", "4 bytes"]);
        }
        if !info.param_uses.is_empty() {
            let float = mix.declare::<(In<u32>, InOut<u32>, u32, f32)>(|_| Ok([0; 3]));
            assert_refused(float, InvalidArgument, &["parameter 3", "an integer is wanted"]);
            let read = mix.declare::<(In<u32>, In<u32>, u32, u32)>(|_| Ok([0; 3]));
            assert_refused(read, InvalidArgument, &["parameter 1", "stores through it"]);
        }
    }
    Ok(())
}

fn a_launch_needs_its_arrays_backed(cx: &Cx) -> Outcome {
    let reserve = || cx.device.reserve(1 << 30);
    cx.require(cx.device.info().features.growable_memory, "growable_memory", reserve)?;
    let empty = reserve()?.typed()?;
    let launch = cx.queue(0).launch(&mix(cx)?, (&random(cx, 1)?.0, &empty, 1, 1));
    assert_refused(launch.send(), OutOfRange, &["backed"]);
    Ok(())
}

fn hidden_scratch_memory_is_sized_for_the_largest_grid(cx: &Cx) -> Outcome {
    // It adds to a word for each workgroup, which nothing reads.
    let ids = cx.kernel("ids")?.with_scratch_parameter(4)?;
    let mut rec = cx.device.record_reusable();
    let (bounded, unbounded) = (rec.variable_in(0..=4096), rec.variable::<u32>());
    // SAFETY: the scratch memory has a word for each workgroup.
    let backwards = unsafe {
        rec.dispatch(&ids, (bounded, 2), &[])?;
        assert_refused(rec.dispatch(&ids, unbounded, &[]), InvalidArgument, &["variable_in"]);
        ids.declare::<(GridOnly<u32>,)>(|(n,)| Ok([if n == 7 { 100 } else { 1 }, 1, 1]))?
    };
    rec.launch(&backwards, (bounded,))?;
    let commands = rec.finish()?;
    let send = |value| cx.queue(0).submit(&commands).set(bounded, value).set(unbounded, 0).send();
    send(4096)?.wait()?;
    assert!(cx.device.memory_stats(hal_core::MemoryKind::Device).used >= 8 * 4096);
    assert_refused(send(7), OutOfRange, &["kernel \"ids\"", "scratch memory"]);
    Ok(())
}

fn values_that_recur_stop_costing_updates(cx: &Cx) -> Outcome {
    let mix = mix(cx)?;
    let ((x, a), (y, mut b)) = (random(cx, 64 * 8)?, random(cx, 64 * 8)?);
    let mut rec = cx.device.record_reusable();
    let (n, position) = (rec.variable(), rec.variable());
    (0..19).try_for_each(|_| rec.launch(&mix, (&x, &y, n, 3)))?;
    rec.launch(&mix, (&x, &y, 1, position))?;
    let commands = rec.finish()?;
    let mut step = |queue: usize, at: u32| {
        let count = 64 * (1 + at as usize % 8);
        for (count, k) in [(count, 3); 19].into_iter().chain([(1, at)]) {
            let head = mixed(&a[..count], &b[..count], k);
            b[..count].copy_from_slice(&head);
        }
        cx.queue(queue).submit(&commands).set(n, count as u32).set(position, at).send().map(drop)
    };
    let mut cost = |queue, mut positions: std::ops::Range<u32>| {
        let before = commands.stats();
        positions.try_for_each(|at| step(queue, at))?;
        cx.queue(queue).barrier().send()?.wait()?;
        let after = commands.stats();
        Ok::<_, hal_core::Error>([after.builds - before.builds, after.repoints - before.repoints])
    };
    let [builds, _] = cost(0, 0..80)?;
    assert!(builds <= 9, "{builds}");
    let only_the_position = [0, if builds > 0 { 80 } else { 0 }];
    assert_eq!(cost(0, 80..160)?, only_the_position);

    for count in 1..=8 {
        cx.queue(1).prepare(&commands).set(n, 64 * count).send()?.wait()?;
    }
    assert_eq!(cost(1, 160..240)?, only_the_position);
    assert_holds(y.buffer(), &b);
    Ok(())
}
