//! Order that follows from the bytes that submissions claim.

use hal_core::ErrorKind::FailedPrecondition;
use hal_core::{MemoryKind, Semaphore};

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, in_parallel, injected, mixed,
};

tests! {
    once: [
        only_conflicting_work_is_followed_and_its_failure_does_not_spread,
        a_submission_that_is_refused_leaves_earlier_claims_in_force,
    ],
    each_style: [
        one_command_buffer_on_many_queues_does_not_race,
        the_host_waits_for_every_replay_and_a_mapping_refuses_the_next,
    ],
}

fn only_conflicting_work_is_followed_and_its_failure_does_not_spread(cx: &Cx) -> Outcome {
    let (buffer, words) = cx.random(4)?;
    let word = |index: usize| buffer.slice(4 * index..4 * index + 4);
    let gate = Semaphore::new();
    cx.queue(0).copy(&word(0)?, &word(1)?).after(&gate.at(1)).send()?;
    let other = cx.device.allocate(4)?;
    cx.queue(1).copy(&word(3)?, &other).after_conflicts().send()?.wait()?;

    let overwrites = cx.queue(1).fill(&word(0)?, 7u32).after_conflicts().send()?;
    let reads = cx.queue(2).copy(&word(1)?, &other).after_conflicts().send()?;
    assert_pending(&overwrites);
    assert_pending(&reads);
    gate.fail(injected());
    overwrites.wait()?;
    reads.wait()?;
    assert_holds(&buffer, &[7, words[1], words[2], words[3]]);
    assert_holds(&other, &words[1..2]);
    Ok(())
}

fn a_submission_that_is_refused_leaves_earlier_claims_in_force(cx: &Cx) -> Outcome {
    let (buffer, mapped) = (cx.device.allocate(4)?, cx.device.allocate_in(MemoryKind::Pinned, 4)?);
    let gate = Semaphore::new();
    cx.queue(0).fill(&buffer, 1u32).after(&gate.at(1)).send()?;
    let mut rec = cx.device.record();
    rec.fill(&buffer, 2u32)?;
    rec.fill(&mapped, 2u32)?;
    let mapping = mapped.map::<u8>()?;
    let refused = cx.queue(1).submit(&rec.finish()?).after_conflicts().send();
    assert_refused(refused, FailedPrecondition, &["mapped"]);
    drop(mapping);

    let later = cx.queue(1).fill(&buffer, 3u32).after_conflicts().send()?;
    assert_pending(&later);
    gate.signal(1)?;
    assert_holds(&buffer, &[3u32]);
    Ok(())
}

fn one_command_buffer_on_many_queues_does_not_race(cx: &Cx) -> Outcome {
    let cx = &cx.reopen("after_conflicts=on")?;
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
