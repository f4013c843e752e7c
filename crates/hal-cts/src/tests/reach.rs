//! Buffers that a kernel reaches other than as arguments: in a struct, or by an address it is given.

use hal_core::ErrorKind::{InvalidArgument, OutOfRange};
use hal_core::{MemoryKind, Semaphore, Struct, args, uses};

use crate::context::{Cx, Outcome, assert_holds, assert_refused, mixed};
use crate::recording::{Packed, Place};

tests! {
    once: [a_used_buffer_is_kept_alive, fields_follow_their_slots, misplaced_fields_are_refused],
    each_style: [used_buffers_give_order, fields_give_order],
}

fn used_buffers_give_order(cx: &Cx) -> Outcome {
    let (delay, mix) = (cx.kernel("delay")?, cx.kernel("mix_packed")?);
    let (buffer, words) = cx.random(4)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    let start = buffer.address()?;
    let packed = Packed { a: start + 4, b: start + 8, n: 1, k: 3 };
    rec.slow_copy(&delay, &all.word(0)?, &all.word(1)?)?;
    // SAFETY: the addresses are those of the two words that it declares.
    unsafe {
        rec.dispatch(&mix, 1, args![uses(all.word(1)?.read()), packed, uses(&all.word(2)?)])
    }?;
    rec.copy(&all.word(2)?, &all.word(3)?)?;
    rec.run()?;
    let result = mixed(&words[..1], &words[2..3], 3)[0];
    assert_holds(&buffer, &[words[0], words[0], result, result]);
    Ok(())
}

fn fields_give_order(cx: &Cx) -> Outcome {
    let (delay, mix) = (cx.kernel("delay")?, cx.kernel("mix_packed")?);
    let (buffer, words) = cx.random(4)?;
    let mut rec = cx.record();
    let all = rec.place(&buffer);
    let (a, b) = (all.word(1)?, all.word(2)?);
    rec.slow_copy(&delay, &all.word(0)?, &a)?;
    // SAFETY: each side has one word.
    unsafe { rec.dispatch(&mix, 1, args![Packed::over(&a, &b).with(Packed::K, args![3u32][0])]) }?;
    rec.copy(&b, &all.word(3)?)?;
    rec.run()?;
    let result = mixed(&words[..1], &words[2..3], 3)[0];
    assert_holds(&buffer, &[words[0], words[0], result, result]);
    Ok(())
}

fn a_used_buffer_is_kept_alive(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix_packed")?;
    let (page, a) = cx.random(64)?;
    let (output, b) = cx.random(64)?;
    let packed = Packed { a: page.address()?, b: output.address()?, n: 64, k: 3 };
    let gate = Semaphore::new();
    // SAFETY: the addresses are those of the buffers that it declares.
    unsafe { cx.queue(0).dispatch(&mix, 1, args![packed, uses(page.read()), uses(&output)]) }
        .after(&gate.at(1))
        .send()?;
    drop(page);
    assert_eq!(cx.device.memory_stats(MemoryKind::Device).allocations, 2);
    let _would_reuse_it = cx.random(64)?;
    gate.signal(1)?;
    assert_holds(&output, &mixed(&a, &b, 3));
    Ok(())
}

fn fields_follow_their_slots(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix_packed")?;
    let mut rec = cx.device.record_reusable();
    let [a, b] = [256; 2].map(|len| Place::Slot(rec.slot(len)));
    let k = rec.variable::<u32>();
    for _ in 0..2 {
        // SAFETY: each side has 64 words.
        unsafe { rec.dispatch(&mix, 1, args![Packed::over(&a, &b).with(Packed::K, k)]) }?;
    }
    let commands = rec.finish()?;
    let mut sent = Vec::new();
    for multiplier in [3, 5, 5, 7] {
        let (input, a) = cx.random(64)?;
        let (output, b) = cx.random(64)?;
        cx.queue(0).submit(&commands).bind([&input, &output]).set(k, multiplier).send()?;
        sent.push((output, mixed(&a, &mixed(&a, &b, multiplier), multiplier)));
    }
    sent.iter().for_each(|(output, expected)| assert_holds(output, expected));
    Ok(())
}

fn misplaced_fields_are_refused(cx: &Cx) -> Outcome {
    let mix = cx.kernel("mix_packed")?;
    let mut rec = cx.device.record();
    let slot = rec.slot(4).write();
    let foreign = cx.device.record().slot(4).write();
    let empty = || Struct::new(&Packed::default());
    // SAFETY: none is recorded.
    let mut record = |packed: Struct<'_>| unsafe { rec.dispatch(&mix, 1, args![packed]) };
    assert_refused(record(empty().with(20, slot)), OutOfRange, &["byte 20", "past the 24"]);
    assert_refused(record(empty().with(usize::MAX, slot)), OutOfRange, &["past the 24"]);
    assert_refused(record(empty().with(4, slot).with(0, slot)), InvalidArgument, &["overlaps"]);
    assert_refused(record(empty().with(0, uses(slot))), InvalidArgument, &["`uses`"]);
    assert_refused(record(empty().with(0, foreign)), InvalidArgument, &["another recorder's"]);
    Ok(())
}
