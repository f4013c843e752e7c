//! Buffers that grow, shrink and sleep at the same addresses.

use std::thread;

use hal_core::ErrorKind::{FailedPrecondition, InvalidArgument, OutOfRange, ResourceExhausted};
use hal_core::{Buffer, Contents, MemoryKind, Semaphore, args};

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, eventually, mixed, random_words,
};

tests! {
    once: [
        a_buffer_keeps_its_address_and_its_bytes_as_it_grows_and_shrinks,
        nothing_but_a_kernel_may_name_bytes_that_are_not_backed,
        shrinking_and_sleeping_wait_for_work_and_growing_does_not,
        a_call_does_not_wait_for_a_change_that_waits_for_later_work,
        running_out_leaves_the_buffer_as_it_was,
        every_byte_of_a_large_buffer_survives_sleep,
        only_the_whole_of_a_reserved_buffer_changes,
        new_memory_never_shows_old_bytes,
    ],
    each_style: [commands_go_on_working_through_every_change],
}

const MIB: usize = 1 << 20;

fn reserve(cx: &Cx, len: usize) -> Outcome<Buffer> {
    cx.require(cx.device.info().features.growable_memory, "growable_memory", || {
        cx.device.reserve(len)
    })?;
    Ok(cx.device.reserve(len)?)
}

fn used(cx: &Cx) -> usize {
    cx.device.memory_stats(MemoryKind::Device).used
}

fn a_buffer_keeps_its_address_and_its_bytes_as_it_grows_and_shrinks(cx: &Cx) -> Outcome {
    let buffer = reserve(cx, 64 << 30)?;
    let address = buffer.address()?;
    assert_eq!((buffer.len(), buffer.backed_len(), used(cx)), (64 << 30, 0, 0));
    let mut expected = Vec::new();
    for len in [4, 3 * MIB, 3 * MIB + 4, 9 * MIB, MIB, 0, 5 * MIB] {
        buffer.resize(len)?;
        expected.truncate(len / 4);
        let new = random_words(len / 4 - expected.len());
        buffer.slice(4 * expected.len()..len)?.upload(&new)?;
        expected.extend(new);
        assert_holds(&buffer.slice(..len)?, &expected);
        assert_eq!((buffer.address()?, buffer.backed_len()), (address, len));
        assert!((len..=len + 3 * MIB).contains(&used(cx)), "{} for {len}", used(cx));
    }
    assert_eq!(buffer.slice(4 * MIB..)?.backed_len(), MIB);
    Ok(())
}

fn nothing_but_a_kernel_may_name_bytes_that_are_not_backed(cx: &Cx) -> Outcome {
    let buffer = reserve(cx, 64 * MIB)?;
    buffer.resize(400)?;
    let queue = cx.queue(0);
    let (other, words) = cx.random(100)?;
    for past in [buffer.slice(4..404)?, buffer.slice(32 * MIB..32 * MIB + 400)?] {
        let mut rec = cx.device.record_reusable();
        let slot = rec.slot(400);
        rec.copy(&other, slot)?;
        rec.copy(slot, &other)?;
        let through_slot = rec.finish()?;
        for refused in [
            queue.fill(&past, 0u8).send().map(drop),
            queue.copy(&past, &other).send().map(drop),
            queue.submit(&through_slot).bind([&past]).send().map(drop),
            queue.upload(vec![0; 400], &past).send().map(drop),
            queue.download::<u8>(&past).send().map(drop),
            past.upload(&words),
            past.download::<u8>().map(drop),
        ] {
            assert_refused(refused, OutOfRange, &["only 400 are backed"]);
        }
    }
    let mix = cx.kernel("mix")?;
    buffer.slice(..400)?.upload(&words)?;
    // SAFETY: the kernel touches 100 words of each, which are backed.
    unsafe { queue.dispatch(&mix, 2, args![other.read(), buffer, 100u32, 3u32]) }.send()?.wait()?;
    assert_holds(&buffer.slice(..400)?, &mixed(&words, &words, 3));
    Ok(())
}

fn shrinking_and_sleeping_wait_for_work_and_growing_does_not(cx: &Cx) -> Outcome {
    let buffer = reserve(cx, 64 * MIB)?;
    let (last, saved) = (buffer.slice(8 * MIB - 4..8 * MIB)?, cx.device.allocate(4)?);
    for sleeps in [false, true] {
        buffer.resize(4 * MIB)?;
        buffer.resize(8 * MIB)?;
        let words = random_words(1);
        last.upload(&words)?;
        let gate = Semaphore::new();
        let reader = cx.queue(0).copy(&last, &saved).after(&gate.at(1)).send()?;
        buffer.resize(16 * MIB)?;
        thread::scope(|scope| -> Outcome {
            let change = scope.spawn(|| match sleeps {
                true => buffer.sleep(Contents::Discard),
                false => buffer.resize(0),
            });
            let is_refused =
                || cx.queue(1).copy(&last, &cx.device.allocate(4).unwrap()).send().is_err();
            eventually("new work is refused", is_refused);
            assert_pending(&reader);
            let was_waiting = !change.is_finished();
            gate.signal(1)?;
            change.join().expect("it does not panic")?;
            assert!(was_waiting && reader.query().is_ready());
            Ok(())
        })?;
        assert_holds(&saved, &words);
        eventually("its memory is given back", || used(cx) < MIB);
    }
    Ok(())
}

fn a_call_does_not_wait_for_a_change_that_waits_for_later_work(cx: &Cx) -> Outcome {
    let buffer = reserve(cx, MIB)?;
    buffer.resize(8)?;
    let own = buffer.clone();
    let grow = cx.queue(0).call(move || {
        eventually("the shrinking has begun", || own.backed_len() == 0);
        own.resize(16)
    });
    let grown = grow.send()?;
    cx.queue(0).fill(&buffer.slice(..8)?, 0u8).send()?;
    buffer.resize(0)?;
    assert_refused(grown.wait(), FailedPrecondition, &["ordered after it"]);
    Ok(())
}

fn running_out_leaves_the_buffer_as_it_was(cx: &Cx) -> Outcome {
    let cx = &cx.reopen(&format!("memory_limit={}", 100 * MIB))?;
    let buffer = reserve(cx, 1 << 40)?;
    let (first, words) = (buffer.slice(..400)?, random_words(100));
    drop(cx.device.allocate(90 * MIB)?); // Idle memory is no obstacle.
    buffer.resize(20 * MIB)?;
    first.upload(&words)?;
    for len in [101 * MIB, 1 << 40] {
        assert_refused(buffer.resize(len), ResourceExhausted, &["resize"]);
        assert_eq!((buffer.backed_len(), used(cx)), (20 * MIB, 20 * MIB));
    }
    assert_refused(buffer.resize((1 << 40) + 1), OutOfRange, &["reserved"]);
    assert_refused(cx.device.reserve(1 << 62), ResourceExhausted, &["reserve"]);

    buffer.sleep(Contents::Keep)?;
    let rival = cx.device.allocate(90 * MIB)?;
    assert_refused(buffer.wake(), ResourceExhausted, &["wake"]);
    assert_refused(first.download::<u8>(), FailedPrecondition, &["asleep"]);
    drop(rival);
    buffer.wake()?;
    assert_holds(&first, &words);
    Ok(())
}

/// It has several pieces, none a multiple of the parts that they are kept in.
fn every_byte_of_a_large_buffer_survives_sleep(cx: &Cx) -> Outcome {
    let (buffer, words) = (reserve(cx, 59 * MIB + 4)?, random_words(59 * MIB / 4 + 1));
    [10 * MIB, buffer.len()].into_iter().try_for_each(|len| buffer.resize(len))?;
    buffer.upload(&words)?;
    buffer.sleep(Contents::Keep)?;
    buffer.wake()?;
    assert_holds(&buffer, &words);
    Ok(())
}

fn only_the_whole_of_a_reserved_buffer_changes(cx: &Cx) -> Outcome {
    let buffer = reserve(cx, MIB)?;
    for other in [buffer.slice(1..)?, cx.device.allocate(MIB)?] {
        for refused in [other.resize(4), other.sleep(Contents::Keep), other.wake()] {
            assert_refused(refused, InvalidArgument, &["`reserve`"]);
        }
    }
    buffer.wake()?;
    buffer.sleep(Contents::Keep)?;
    assert_refused(buffer.sleep(Contents::Discard), FailedPrecondition, &["asleep"]);
    assert_refused(buffer.resize(4), FailedPrecondition, &["asleep"]);
    Ok(reserve(cx, 0)?.resize(0)?)
}

/// The copy and the fill span pieces, whose boundaries move from one turn to the next.
fn commands_go_on_working_through_every_change(cx: &Cx) -> Outcome {
    const COUNT: usize = MIB;
    let mix = cx.kernel("mix")?;
    let buffer = reserve(cx, 64 * MIB)?;
    let (front, back) = (buffer.slice(..4 * COUNT)?, buffer.slice(4 * COUNT..8 * COUNT)?);
    let (input, words) = cx.random(COUNT)?;
    let mut rec = cx.record();
    let [input, a, b] = [&input, &front, &back].map(|buffer| rec.place(buffer));
    rec.copy(&input, &a)?;
    rec.fill(&b, 5u32)?;
    rec.mix(&mix, &a, &b, 3)?;
    let commands = rec.build()?;
    let expected = mixed(&words, &vec![5; COUNT], 3);
    let replay = || -> Outcome {
        buffer.slice(..8 * COUNT)?.upload(&vec![0u64; COUNT])?;
        commands.on(&cx.queue(0)).send()?;
        commands.on(&cx.queue(0)).send()?.wait()?;
        assert_holds(&back, &expected);
        Ok(())
    };
    for steps in [&[8][..], &[2, 6, 8], &[4, 20]] {
        buffer.resize(0)?;
        assert_refused(commands.on(&cx.queue(0)).send(), OutOfRange, &["backed"]);
        steps.iter().try_for_each(|step| buffer.resize(step * MIB))?;
        replay()?;
    }
    for contents in [Contents::Keep, Contents::Discard] {
        let awake = used(cx);
        commands.on(&cx.queue(0)).send()?;
        buffer.sleep(contents)?;
        assert_eq!(used(cx), awake - 20 * MIB);
        assert_refused(commands.on(&cx.queue(0)).send(), FailedPrecondition, &["asleep"]);
        buffer.wake()?;
        if contents == Contents::Keep {
            assert_holds(&back, &expected);
        }
        replay()?;
    }

    // A slot moves away from memory that is gone.
    let mut rec = cx.device.record_reusable();
    let slot = rec.slot(4 * COUNT);
    let (other, target) = (cx.device.allocate(4 * COUNT)?, cx.device.allocate(4 * COUNT)?);
    rec.fill(slot, 9u32)?;
    rec.copy(slot, &target)?;
    let commands = rec.finish()?;
    cx.queue(0).submit(&commands).bind([&front]).send()?;
    buffer.sleep(Contents::Discard)?;
    target.upload(&words)?;
    cx.queue(0).submit(&commands).bind([&other]).send()?.wait()?;
    assert_holds(&target, &vec![9u32; COUNT]);
    Ok(())
}

fn new_memory_never_shows_old_bytes(cx: &Cx) -> Outcome {
    const LEN: usize = 3 * MIB + 5;
    let assert_zeros_and_soil = |buffer: &Buffer| {
        assert_holds(buffer, &vec![0u8; buffer.len()]);
        cx.queue(0).fill(buffer, 0xa5u8).send()?.wait()
    };
    for _ in 0..3 {
        for kind in cx.kinds()? {
            assert_zeros_and_soil(&cx.device.allocate_in(kind, LEN)?)?;
        }
        #[cfg(unix)]
        if cx.device.info().features.shareable_memory {
            assert_zeros_and_soil(&cx.device.allocate_shareable(LEN)?)?;
        }
    }
    let buffer = reserve(cx, 64 * MIB)?;
    for kept in [0, 7, MIB, 0] {
        buffer.resize(kept)?;
        buffer.resize(LEN)?;
        assert_zeros_and_soil(&buffer.slice(kept..LEN)?)?;
    }
    buffer.sleep(Contents::Discard)?;
    buffer.wake()?;
    Ok(assert_zeros_and_soil(&buffer.slice(..LEN)?)?)
}
