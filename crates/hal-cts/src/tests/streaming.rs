//! Getting results out of a queue that the host keeps ahead of.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use hal_core::ErrorKind::{Aborted, DeadlineExceeded, FailedPrecondition, InvalidArgument};
use hal_core::{MemoryKind, Semaphore};

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, difference, injected, random_words,
};

tests! {
    once: [
        a_download_sees_its_own_step_at_every_size,
        a_download_does_not_wait_for_later_work,
        a_download_fails_with_its_input,
        a_call_reads_and_writes_the_buffers_it_declares,
        a_call_that_would_wait_for_later_work_is_told_what_to_use,
        a_call_may_wait_for_a_semaphore_that_it_also_signals,
        a_call_does_not_wait_for_an_upload_that_waits_for_later_work,
        there_is_room_once_few_enough_submissions_are_unfinished,
    ],
    each_style: [a_timed_submission_measures_itself_alone],
}

fn a_download_sees_its_own_step_at_every_size(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    for count in [0, 1, 1000, (5 << 20) / 4] {
        let gate = Semaphore::new();
        let buffer = cx.device.allocate(4 * count)?;
        queue.barrier().after(&gate.at(1)).send()?;
        let mut steps = Vec::new();
        for _ in 0..3 {
            let words = random_words(count);
            queue.update(&buffer, &words).send()?;
            steps.push((queue.download::<u32>(&buffer).send()?, words));
        }
        gate.signal(1)?;
        for (download, words) in steps.into_iter().rev() {
            assert_eq!(difference(&download.wait()?, &words), None);
        }
    }
    let odd = cx.device.allocate(6)?;
    assert_refused(queue.download::<u32>(&odd).send(), InvalidArgument, &["6 bytes", "u32"]);
    Ok(())
}

fn a_download_does_not_wait_for_later_work(cx: &Cx) -> Outcome {
    let (buffer, words) = cx.random(4)?;
    let gate = Semaphore::new();
    let download = cx.queue(0).download::<u32>(&buffer).send()?;
    cx.queue(0).fill(&buffer, 0u32).after(&gate.at(1)).send()?;
    assert_eq!(pollster::block_on(download)?, words);
    Ok(gate.signal(1)?)
}

fn a_download_fails_with_its_input(cx: &Cx) -> Outcome {
    for len in [4, 5 << 20] {
        let gate = Semaphore::new();
        let buffer = cx.device.allocate(len)?;
        let download = cx.queue(0).download::<u8>(&buffer).after(&gate.at(1)).send()?;
        assert_pending(download.timepoint());
        gate.fail(injected());
        assert_refused(download.wait(), Aborted, &["injected"]);
    }
    Ok(())
}

fn a_call_reads_and_writes_the_buffers_it_declares(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let gate = Semaphore::new();
    let (from, to) = (cx.device.upload(&[1u32])?, cx.device.allocate(4)?);
    queue.barrier().after(&gate.at(1)).send()?;
    for _ in 0..5 {
        let triple = queue.call_with([from.read(), to.write()], |[from, to]| {
            assert_refused(from.upload(&[0u32]), InvalidArgument, &["read()"]);
            to.upload(&[3 * from.download::<u32>()?[0]])
        });
        triple.send()?;
        queue.copy(&to, &from).send()?;
    }
    gate.signal(1)?;
    assert_holds(&from, &[243u32]);

    let slot = cx.device.record().slot(4);
    assert_refused(queue.call_with([slot.read()], |_| Ok(())).send(), InvalidArgument, &["slot"]);
    Ok(())
}

fn a_call_that_would_wait_for_later_work_is_told_what_to_use(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let buffer = cx.device.allocate_in(MemoryKind::Pinned, 4)?;
    for maps in [false, true] {
        let (is_sent, later_is_sent) = mpsc::channel();
        let own = buffer.clone();
        let read = move || {
            _ = later_is_sent.recv();
            if maps { own.map::<u32>().map(drop) } else { own.download::<u32>().map(drop) }
        };
        let call = queue.call(read).send()?;
        let later = queue.fill(&buffer, 7u32).send()?;
        _ = is_sent.send(());
        assert_refused(call.wait(), FailedPrecondition, &["call_with", "Queue::download"]);
        later.wait()?;
        assert_holds(&buffer, &[7u32]);
    }
    Ok(())
}

fn a_call_may_wait_for_a_semaphore_that_it_also_signals(cx: &Cx) -> Outcome {
    let baton = Semaphore::new();
    let first = baton.at(1);
    let call = cx.queue(0).call(move || first.wait()).signal(&baton, 2).send()?;
    assert_pending(&call);
    baton.signal(1)?;
    Ok(baton.at(2).wait()?)
}

fn a_call_does_not_wait_for_an_upload_that_waits_for_later_work(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let (buffer, copy) = (cx.device.upload(&[1u32])?, cx.device.allocate(4)?);
    let own = buffer.clone();
    // Its downloads succeed until the upload has taken its place.
    let call = queue.call(move || (0..1_000_000).try_for_each(|_| own.download::<u32>().map(drop)));
    let call = call.send()?;
    queue.copy(&buffer, &copy).send()?;
    buffer.upload(&[2u32])?;
    assert_refused(call.wait(), FailedPrecondition, &["call_with"]);
    assert_holds(&copy, &[1u32]);
    Ok(())
}

fn there_is_room_once_few_enough_submissions_are_unfinished(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let gates = [(); 3].map(|()| Semaphore::new());
    let has_room = |limit| match queue.room(limit).wait_timeout(Duration::from_millis(5)) {
        Err(error) if error.kind() == DeadlineExceeded => Ok(false),
        outcome => outcome.map(|()| true),
    };
    assert!(has_room(1)?);
    for gate in &gates {
        queue.barrier().after(&gate.at(1)).send()?;
    }
    assert_eq!([has_room(3)?, has_room(4)?], [false, true]);
    gates[0].fail(injected()); // A failure makes room too.
    queue.room(3).wait()?;
    assert!(!has_room(2)?);
    let empty = queue.room(1);
    gates[1..].iter().try_for_each(|gate| gate.signal(1))?;
    Ok(pollster::block_on(empty)?)
}

fn a_timed_submission_measures_itself_alone(cx: &Cx) -> Outcome {
    let delay = cx.kernel("delay")?;
    let buffer = cx.device.upload(&[1u32, 2])?;
    let mut rec = cx.record();
    let words = rec.place(&buffer);
    rec.slow_copy(&delay, &words.word(0)?, &words.word(1)?)?;
    let commands = rec.build()?;

    let gate = Semaphore::new();
    let timed = commands.on(&cx.queue(0)).timed().after(&gate.at(1)).send()?;
    assert_pending(timed.timepoint());
    let start = Instant::now();
    gate.signal(1)?;
    let elapsed = timed.wait()?;
    // The kernel waits 300 µs, by a clock that may tick only every 32.
    assert!(Duration::from_micros(250) <= elapsed && elapsed <= start.elapsed(), "{elapsed:?}");
    assert_holds(&buffer, &[1u32, 1]);

    let nothing = cx.device.record().finish()?;
    cx.queue(0).submit(&nothing).timed().send()?.wait()?;
    assert_refused(cx.queue(0).barrier().timed().send(), InvalidArgument, &["timed"]);
    Ok(())
}
