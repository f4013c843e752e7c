//! Order that follows from the bytes that submissions claim.

use std::sync::mpsc;

use hal_core::ErrorKind::{FailedPrecondition, InvalidArgument};
use hal_core::{MemoryKind, Queue, Result, Semaphore, args};

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, in_parallel, injected, mixed,
};

tests! {
    once: [
        only_conflicting_work_is_followed_and_each_added_wait_is_counted,
        a_wait_that_the_sender_named_is_not_counted,
        work_that_waits_for_a_signal_lets_its_signaller_go_first,
        work_whose_signaller_has_been_sent_keeps_its_place,
        work_that_one_signal_lets_go_runs_in_the_order_it_was_sent,
        after_conflicts_also_follows_work_that_waits_for_a_signal,
        a_submission_that_is_refused_leaves_earlier_claims_in_force,
        bytes_between_those_that_a_command_buffer_names_are_free,
        a_read_of_many_small_writes_follows_them_all,
        kernels_share_a_concurrent_buffer_and_transfers_stay_ordered,
        a_copy_between_devices_follows_the_work_of_both,
    ],
    each_style: [
        one_command_buffer_on_many_queues_does_not_race,
weights_that_are_reloaded_are_seen_all_old_or_all_new,
        the_host_waits_for_every_replay_and_a_mapping_refuses_the_next,
    ],
}

/// Holds up `queue` until the result is dropped. Unlike a semaphore, this delays no work's place.
fn stall(queue: &Queue) -> Result<mpsc::Sender<()>> {
    let (sender, receiver) = mpsc::channel();
    queue.call(move || Ok(_ = receiver.recv())).send().map(|_| sender)
}

fn only_conflicting_work_is_followed_and_each_added_wait_is_counted(cx: &Cx) -> Outcome {
    let (buffer, words) = cx.random(4)?;
    let word = |index: usize| buffer.slice(4 * index..4 * index + 4);
    let (other, stalled) = (cx.device.allocate(4)?, stall(&cx.queue(0))?);
    cx.queue(0).copy(&word(0)?, &word(1)?).send()?;

    cx.queue(3).copy(&word(0)?, &word(3)?).send()?.wait()?;
    let overwrites = cx.queue(1).fill(&word(0)?, 7u32).send()?;
    let reads = cx.queue(2).copy(&word(1)?, &other).send()?;
    assert_pending(&overwrites);
    assert_pending(&reads);
    drop(stalled);
    assert_holds(&buffer, &[7, words[0], words[2], words[0]]);
    assert_holds(&other, &words[..1]);
    assert_eq!([0, 1, 2, 3].map(|index| cx.queue(index).added_waits()), [0, 1, 1, 0]);
    Ok(())
}

fn a_wait_that_the_sender_named_is_not_counted(cx: &Cx) -> Outcome {
    let (delay, (a, words), b) = (cx.kernel("delay")?, cx.random(1)?, cx.device.allocate(4)?);
    // SAFETY: it copies one word.
    let slow = unsafe { cx.queue(0).dispatch(&delay, 1, args![a.read(), b, 20_000u32]) }.send()?;
    cx.queue(1).copy(&b, &a).after(&slow).send()?;
    assert_holds(&a, &words);
    assert_eq!(cx.queue(1).added_waits(), 0);
    Ok(())
}

fn work_that_waits_for_a_signal_lets_its_signaller_go_first(cx: &Cx) -> Outcome {
    let (x, y, filled) = (cx.device.allocate(4)?, cx.device.allocate(4)?, Semaphore::new());
    cx.queue(0).barrier().after(&filled.at(1)).send()?;
    cx.queue(0).copy(&x, &y).send()?;
    cx.queue(1).fill(&x, 1u32).send()?.wait()?;
    cx.queue(2).fill(&x, 2u32).send()?;
    cx.queue(2).barrier().signal(&filled, 1).send()?;
    cx.queue(3).fill(&x, 3u32).send()?;
    assert_holds(&y, &[2u32]);
    assert_holds(&x, &[3u32]);
    Ok(())
}

fn work_whose_signaller_has_been_sent_keeps_its_place(cx: &Cx) -> Outcome {
    // With many inputs too, which are waited for as one.
    for count in [1, 100] {
        let (x, y) = (cx.device.allocate(4)?, cx.device.allocate(4)?);
        let (stalled, inputs) =
            (stall(&cx.queue(0))?, Vec::from_iter((0..count).map(|_| Semaphore::new())));
        inputs.iter().fold(cx.queue(0).barrier(), |it, input| it.signal(input, 1)).send()?;
        inputs
            .iter()
            .fold(cx.queue(1).fill(&x, 7u32), |it, input| it.after(&input.at(1)))
            .send()?;
        assert_pending(&cx.queue(2).copy(&x, &y).send()?);
        drop(stalled);
        assert_holds(&y, &[7u32]);
    }
    Ok(())
}

fn work_that_one_signal_lets_go_runs_in_the_order_it_was_sent(cx: &Cx) -> Outcome {
    // More than one call resumes, so that the last is sent while a worker has the rest.
    const HOPS: usize = 1500;
    let (words, gate) = (cx.device.allocate(4 * (HOPS + 2))?, Semaphore::new());
    let word = |index: usize| words.slice(4 * index..4 * index + 4);
    word(0)?.upload(&[7u32])?;
    for hop in 0..HOPS {
        cx.queue(hop % 3).copy(&word(hop)?, &word(hop + 1)?).after(&gate.at(1)).send()?;
    }
    gate.signal(1)?;
    cx.queue(3).copy(&word(HOPS)?, &word(HOPS + 1)?).send()?;
    assert_holds(&words, &[7u32; HOPS + 2]);
    Ok(())
}

fn after_conflicts_also_follows_work_that_waits_for_a_signal(cx: &Cx) -> Outcome {
    for (cx, is_default) in [(cx, false), (&cx.reopen("after_conflicts=on")?, true)] {
        let (x, y, gate) = (cx.device.allocate(4)?, cx.device.allocate(4)?, Semaphore::new());
        cx.queue(0).fill(&x, 7u32).after(&gate.at(1)).send()?;
        let copy = cx.queue(1).copy(&x, &y);
        assert_pending(&if is_default { copy } else { copy.after_conflicts() }.send()?);
        gate.signal(1)?;
        assert_holds(&y, &[7u32]);
    }
    Ok(())
}

fn bytes_between_those_that_a_command_buffer_names_are_free(cx: &Cx) -> Outcome {
    let (arena, stalled) = (cx.device.allocate(12)?, stall(&cx.queue(0))?);
    let mut rec = cx.device.record_reusable();
    rec.fill(&arena.slice(..4)?, 1u32)?;
    rec.fill(&arena.slice(8..)?, 3u32)?;
    cx.queue(0).submit(&rec.finish()?).send()?;
    cx.queue(1).fill(&arena.slice(4..8)?, 2u32).send()?.wait()?;
    drop(stalled);
    assert_holds(&arena, &[1u32, 2, 3]);
    Ok(())
}

fn a_read_of_many_small_writes_follows_them_all(cx: &Cx) -> Outcome {
    let (arena, stalled) = (cx.device.allocate(400)?, stall(&cx.queue(0))?);
    for index in 0..100 {
        cx.queue(0).fill(&arena.slice(4 * index..4 * index + 4)?, index as u32).send()?;
    }
    let copies = [cx.device.allocate(400)?, cx.device.allocate(400)?];
    cx.queue(1).copy(&arena, &copies[0]).send()?;
    cx.queue(2).copy(&arena, &copies[1]).send()?;
    cx.queue(3).fill(&arena.slice(..4)?, 9u32).send()?;
    drop(stalled);
    copies.iter().for_each(|copy| assert_holds(copy, &Vec::from_iter(0..100u32)));
    Ok(())
}

fn kernels_share_a_concurrent_buffer_and_transfers_stay_ordered(cx: &Cx) -> Outcome {
    let (ids, cache) = (cx.kernel("ids")?, cx.device.allocate(16)?);
    let page = |index: usize| cache.slice(4 * index..4 * index + 4);
    // SAFETY: each kernel has a page of its own.
    unsafe {
        assert_refused(page(0)?.allow_concurrent_use(), InvalidArgument, &["whole"]);
        cache.allow_concurrent_use()?;
    }
    let step = |queue, index| -> Result<_> {
        // SAFETY: the kernel adds one to the word that it is given.
        Ok(unsafe {
            cx.queue(queue).dispatch(&ids, 1, args![page(index)?, hal_core::uses(&cache)])
        })
    };
    let (stalled, cancelled) = (stall(&cx.queue(0))?, Semaphore::new());
    step(0, 0)?.send()?;
    cx.queue(0).fill(&page(2)?, 5u32).send()?;
    step(1, 1)?.send()?.wait()?;
    cancelled.fail(injected());
    assert_eq!(step(1, 1)?.after(&cancelled.at(1)).send()?.wait(), Err(injected()));
    assert_holds(&page(1)?, &[1u32]);
    assert_pending(&cx.queue(2).copy(&page(2)?, &page(3)?).send()?);
    drop(stalled);
    assert_holds(&cache, &[1u32, 1, 5, 5]);
    Ok(())
}

fn a_copy_between_devices_follows_the_work_of_both(cx: &Cx) -> Outcome {
    let (peer, source, stalled) = (cx.peer()?, cx.device.allocate(4)?, stall(&cx.queue(0))?);
    let (target, last) = (peer.allocate(4)?, peer.allocate(4)?);
    cx.queue(0).fill(&source, 7u32).send()?;
    peer.queue(0).copy_between_devices(&source, &target).send()?;
    cx.queue(1).fill(&source, 8u32).send()?;
    assert_pending(&peer.queue(1).copy(&target, &last).send()?);
    drop(stalled);
    assert_holds(&last, &[7u32]);
    Ok(())
}

fn weights_that_are_reloaded_are_seen_all_old_or_all_new(cx: &Cx) -> Outcome {
    let weights = [cx.device.allocate(1 << 20)?, cx.device.allocate(1 << 20)?];
    let seen = cx.device.allocate(8)?;
    let mut rec = cx.record();
    let out = rec.place(&seen);
    for (index, tensor) in weights.iter().enumerate() {
        let tensor = rec.place(tensor);
        rec.copy(&tensor.word(index << 17)?, &out.word(index)?)?;
    }
    let step = rec.build()?;
    let serve =
        || step.on(&cx.queue(0)).send().and_then(|_| cx.queue(0).download::<u8>(&seen).send());
    let load = |version: u8, broken| {
        let read = move |index, _, bytes: &mut [u8]| {
            bytes.fill(version);
            if broken == Some(index) { Err(injected()) } else { Ok(()) }
        };
        cx.queue(1).upload_with(&weights, read).send()
    };
    let mut steps = Vec::new();
    for version in 1..=5 {
        steps.extend([(serve()?, version - 1), (serve()?, version - 1)]);
        load(version, None)?;
    }
    for (step, version) in steps {
        assert_eq!(step.wait()?, [version; 8]);
    }
    load(6, Some(1))?;
    assert_eq!([serve()?.wait(), serve()?.wait()], [Err(injected()), Err(injected())]);
    load(7, None)?;
    assert_eq!(serve()?.wait()?, [7; 8]);
    Ok(())
}

fn a_submission_that_is_refused_leaves_earlier_claims_in_force(cx: &Cx) -> Outcome {
    let (buffer, mapped) = (cx.device.allocate(4)?, cx.device.allocate_in(MemoryKind::Pinned, 4)?);
    let stalled = stall(&cx.queue(0))?;
    cx.queue(0).fill(&buffer, 1u32).send()?;
    let mut rec = cx.device.record();
    rec.fill(&buffer, 2u32)?;
    rec.fill(&mapped, 2u32)?;
    let mapping = mapped.map::<u8>()?;
    let refused = cx.queue(1).submit(&rec.finish()?).send();
    assert_refused(refused, FailedPrecondition, &["mapped"]);
    drop(mapping);

    let later = cx.queue(1).fill(&buffer, 3u32).send()?;
    assert_pending(&later);
    drop(stalled);
    assert_holds(&buffer, &[3u32]);
    Ok(())
}

fn one_command_buffer_on_many_queues_does_not_race(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix")?;
    let ((a, a_words), (b, b_words)) = (cx.random(5000)?, cx.random(5000)?);
    let mut rec = cx.record();
    let places = (rec.place(&a), rec.place(&b));
    rec.mix(&mix, &places.0, &places.1, 3)?;
    let step = rec.build()?;
    in_parallel(4, |queue| (0..25).try_for_each(|_| step.on(&cx.queue(queue)).send().map(drop)))?;
    assert_holds(&b, &(0..100).fold(b_words, |b, _| mixed(&a_words, &b, 3)));
    Ok(())
}

fn the_host_waits_for_every_replay_and_a_mapping_refuses_the_next(cx: &Cx) -> Outcome {
    let delay = cx.kernel("delay")?;
    let (source, target) = (cx.device.allocate(4)?, cx.device.allocate_in(MemoryKind::Pinned, 4)?);
    let mut rec = cx.record();
    let places = (rec.place(&source), rec.place(&target));
    rec.slow_copy(&delay, &places.0, &places.1)?;
    let step = rec.build()?;
    for turn in 1..5u32 {
        source.upload(&[turn])?;
        let sent = (0..3).map(|_| step.on(&cx.queue(0)).send()).collect::<Result<Vec<_>, _>>()?;
        let mapping = target.map::<u32>()?;
        assert!(sent.iter().all(|done| done.query().is_ready()));
        assert_eq!(*mapping, [turn]);
        for _ in 0..2 {
            assert_refused(step.on(&cx.queue(0)).send(), FailedPrecondition, &["mapped"]);
        }
    }
    Ok(())
}
