//! Command buffers inside others, scratch memory, and preparing.

use hal_core::ErrorKind::{InvalidArgument, OutOfRange};
use hal_core::{CommandBuffer, Device, MemoryKind, Order, Result, Semaphore, args};

use crate::context::{Cx, Outcome, assert_holds, assert_refused, mixed};
use crate::recording::Place;

tests! {
    once: [
        a_child_keeps_its_own_buffers_and_updates,
        wrong_arguments_for_a_child_are_refused,
        a_childs_range_narrows_its_parents_variable,
        command_buffers_on_one_queue_share_their_scratch_memory,
        submissions_never_see_each_others_scratch_memory,
        scratch_memory_that_cannot_be_had_fails_the_submission,
        graphviz_shows_edges_bodies_and_names_as_text,
    ],
    each_style: [
        children_take_buffers_slots_values_and_variables,
        children_are_ordered_even_in_an_explicit_parent,
        preparing_runs_nothing_and_leaves_nothing_to_build,
    ],
}

/// Swaps its two slots of `len` bytes through `scratch` bytes of scratch memory.
fn swap(device: &Device, len: usize, scratch: usize) -> Result<CommandBuffer> {
    let mut rec = device.record_reusable();
    let (a, b) = (rec.slot(len), rec.slot(len));
    let spare = rec.scratch(scratch).slice(scratch - len..)?;
    rec.copy(a, spare)?;
    rec.copy(b, a)?;
    rec.copy(spare, b)?;
    rec.finish()
}

fn children_take_buffers_slots_values_and_variables(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let mut rec = cx.device.record();
    let a = rec.slot(512);
    let n = rec.variable_in(0..=128);
    let b = rec.slot(512);
    let k = rec.variable::<u32>();
    // SAFETY: both slots have the most words that `n` admits.
    unsafe { rec.dispatch(&mix, n.div_ceil(64), args![a.read(), b, n, k]) }?;
    let inner = rec.finish()?;

    let mut rec = cx.device.record();
    let (a, b) = (rec.slot(512), rec.slot(512));
    let k = rec.variable::<u32>();
    let spare = rec.scratch(512);
    rec.copy(a, spare)?;
    rec.run_with(&swap(&cx.device, 512, 512)?, args![spare, b])?;
    rec.run_with(&inner, args![spare.read(), 128u32, b, k])?;
    let middle = rec.finish()?;

    let (input, a) = cx.random(129)?;
    let (output, mut b) = cx.random(128)?;
    let mut rec = cx.record();
    let (source, target) = (rec.place(&input).slice(4..)?, rec.place(&output));
    let k = rec.variable::<u32>();
    rec.run_with(&middle, args![source.read(), target, k])?;
    rec.run_with(&inner, args![source.read(), 70u32, target, 5u32])?;
    drop((inner, middle));
    let built = rec.build()?;
    for multiplier in [3, 7] {
        built.on(&cx.queue(0)).set(k, multiplier).send()?;
        b = mixed(&b, &a[1..], multiplier);
        let head = mixed(&a[1..71], &b[..70], 5);
        b[..70].copy_from_slice(&head);
    }
    assert_holds(&output, &b);
    Ok(())
}

fn a_child_keeps_its_own_buffers_and_updates(cx: &Cx) -> Outcome {
    let (output, words) = cx.random(3)?;
    let child = {
        let hidden = cx.device.allocate(4)?;
        let mut rec = cx.device.record();
        rec.update(&hidden, &[11u32])?;
        rec.copy(&hidden, &output.slice(4..8)?)?;
        rec.finish()?
    };
    let mut rec = cx.device.record_reusable();
    rec.update(&output.slice(..4)?, &[10u32])?;
    rec.run(&child)?;
    drop(child);
    let _would_reuse_them = [cx.random(1)?.0, cx.device.allocate_in(MemoryKind::Pinned, 4)?];
    let gate = Semaphore::new();
    cx.queue(0).submit(&rec.finish()?).after(&gate.at(1)).send()?;
    gate.signal(1)?;
    assert_holds(&output, &[10, 11, words[2]]);
    Ok(())
}

fn children_are_ordered_even_in_an_explicit_parent(cx: &Cx) -> Outcome {
    let (buffer, mut words) = cx.random(8)?;
    let child = swap(&cx.device, 4, 4)?;
    let mut rec = cx.record().with_order(Order::Explicit);
    let all = rec.place(&buffer);
    for at in [0, 2, 4, 6, 1, 3] {
        rec.run_with(&child, args![all.word(at)?, all.word(at + 1)?])?;
        words.swap(at, at + 1);
    }
    rec.run()?;
    assert_holds(&buffer, &words);
    Ok(())
}

fn wrong_arguments_for_a_child_are_refused(cx: &Cx) -> Outcome {
    let child = swap(&cx.device, 8, 8)?;
    let buffer = cx.device.allocate(16)?;
    let (low, high) = (buffer.slice(..8)?, buffer.slice(8..)?);
    let mut rec = cx.device.record();
    assert_refused(rec.run(&child), InvalidArgument, &["2 slots and variables", "0 arguments"]);
    let short = rec.run_with(&child, args![low, buffer.slice(12..)?]);
    assert_refused(short, OutOfRange, &["argument 1", "8 bytes"]);
    assert_refused(
        rec.run_with(&child, args![low, 1u64]),
        InvalidArgument,
        &["a buffer or a slot"],
    );
    assert_refused(rec.run_with(&child, args![low.read(), high]), InvalidArgument, &["`read()`"]);
    let overlapping = rec.run_with(&child, args![low, buffer.slice(4..)?]);
    assert_refused(overlapping, InvalidArgument, &["overlaps"]);
    let foreign = cx.peer()?.record().finish()?;
    assert_refused(rec.run(&foreign), InvalidArgument, &["another device"]);
    assert!(!rec.finish()?.graphviz().contains("copy"));
    Ok(())
}

fn a_childs_range_narrows_its_parents_variable(cx: &Cx) -> Outcome {
    let mut rec = cx.device.record();
    rec.variable_in(2..=8);
    let child = rec.finish()?;
    let mut rec = cx.device.record();
    let ours = rec.variable_in(0..=4);
    assert_refused(rec.run_with(&child, args![9u32]), OutOfRange, &["9", "2..=8"]);
    assert_refused(rec.run_with(&child, args![3u64]), InvalidArgument, &["4 bytes"]);
    rec.run_with(&child, args![ours])?;
    let parent = rec.finish()?;
    assert_refused(cx.queue(0).submit(&parent).set(ours, 1).send(), OutOfRange, &["2..=4"]);
    Ok(cx.queue(0).submit(&parent).set(ours, 2).send()?.wait()?)
}

fn command_buffers_on_one_queue_share_their_scratch_memory(cx: &Cx) -> Outcome {
    const UNIT: usize = 1 << 15;
    let (buffer, words) = cx.random(2)?;
    let table = [buffer.slice(..4)?, buffer.slice(4..)?];
    let used = || cx.device.memory_stats(MemoryKind::Device).used;
    let before = used();
    let buckets = (1..=32).map(|size| swap(&cx.device, 4, size * UNIT));
    let mut buckets = buckets.collect::<Result<Vec<_>>>()?;
    assert_eq!(used(), before);
    for bucket in buckets.iter().chain(buckets.iter().rev()) {
        cx.queue(0).submit(bucket).bind(&table).send()?;
    }
    cx.queue(0).barrier().send()?.wait()?;
    assert_holds(&buffer, &words);
    assert!((32 * UNIT..=40 * UNIT).contains(&(used() - before)), "{} bytes", used() - before);

    buckets.truncate(1);
    cx.queue(0).submit(&buckets[0]).bind(&table).send()?.wait()?;
    assert!(used() - before <= 2 * UNIT, "{} bytes are kept for the smallest", used() - before);
    Ok(())
}

/// The indirect dispatch makes each stop half way, where another on its queue can come between.
fn submissions_never_see_each_others_scratch_memory(cx: &Cx) -> Outcome {
    let delay = cx.kernel("delay")?;
    let counts = cx.device.upload(&[1u32; 3])?;
    let mut rec = cx.record();
    let [input, output, spare] = [rec.slot(4), rec.slot(4), rec.scratch(4)].map(Place::Slot);
    rec.slow_copy(&delay, &input, &spare)?;
    // SAFETY: one workgroup copies one word.
    unsafe { rec.dispatch_indirect(&delay, &counts, args![spare.read(), output, 0u32]) }?;
    let commands = rec.build()?.commands;

    let (inputs, words) = cx.random(12)?;
    let (outputs, _) = cx.random(12)?;
    for at in 0..12 {
        let table = [inputs.slice(4 * at..)?, outputs.slice(4 * at..)?];
        cx.queue(at % 2).submit(&commands).bind(&table).unordered().send()?;
    }
    assert_holds(&outputs, &words);
    Ok(())
}

fn scratch_memory_that_cannot_be_had_fails_the_submission(cx: &Cx) -> Outcome {
    let cx = cx.reopen("memory_limit=1048576")?;
    let (buffer, words) = cx.random(2)?;
    let table = [buffer.slice(..4)?, buffer.slice(4..)?];
    let run =
        |scratch| cx.queue(0).submit(&swap(&cx.device, 4, scratch)?).bind(&table).send()?.wait();
    assert_refused(run(2 << 20), hal_core::ErrorKind::ResourceExhausted, &["scratch"]);
    buffer.upload(&words)?;
    run(4)?;
    assert_holds(&buffer, &[words[1], words[0]]);

    let mut rec = cx.device.record();
    rec.scratch(usize::MAX);
    rec.scratch(usize::MAX);
    assert_refused(rec.finish(), OutOfRange, &["scratch"]);
    Ok(())
}

fn preparing_runs_nothing_and_leaves_nothing_to_build(cx: &Cx) -> Outcome {
    let (buffer, words) = cx.random(2)?;
    let child = swap(&cx.device, 4, 4)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    let turns = rec.variable_in(0..=5);
    rec.repeat_while(&all, turns, |body| body.run_with(&child, args![all.word(0)?, all.word(1)?]))?;
    let built = rec.build()?;
    let queue = cx.queue(0);
    built.prepare_on(&queue).send()?.wait()?;
    assert_holds(&buffer, &words);

    let builds = built.commands.stats().builds;
    built.on(&queue).set(turns, 3).send()?.wait()?;
    assert_holds(&buffer, &[words[1], words[0]]);
    assert_eq!(built.commands.stats().builds, builds);
    Ok(())
}

fn graphviz_shows_edges_bodies_and_names_as_text(cx: &Cx) -> Outcome {
    let mut rec = cx.device.record();
    let (a, b) = (rec.slot(4), rec.slot(4));
    rec.push_group("a \"b\" \\N\n&")?;
    rec.fill(a, 1u32)?;
    rec.pop_group()?;
    rec.fill(b, 1u32)?;
    rec.when(a, |then| then.fill(a, 0u32))?;
    let text = rec.finish()?.graphviz();
    let edges: Vec<_> = text.lines().filter(|line| line.contains("->")).collect();
    assert_eq!(edges, ["c0 -> c2;", "c2 -> c2_then0 [style=dashed];"]);
    assert!(text.contains(r#"c0 [label="a \"b\" \\N\\n&amp;: fill 4 bytes"];"#), "{text}");
    Ok(())
}
