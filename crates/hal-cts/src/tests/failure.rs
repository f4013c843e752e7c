//! How a failure spreads, and where it stops.

use std::sync::Arc;

use hal_core::{Buffer, MemoryKind, Result, Semaphore, Submission, args};

use super::host::TempFile;
use crate::context::{Cx, Outcome, assert_holds, assert_pending, eventually, injected};

tests! {
    once: [
        every_operation_passes_a_failure_down_a_chain,
        one_failed_wait_is_enough,
        a_failure_crosses_devices,
bytes_hold_the_error_of_their_writer_until_they_are_overwritten,
work_that_reads_failed_bytes_does_not_run_and_passes_the_error_on,
    ],
    each_style: [the_queue_and_the_command_buffer_go_on_after_a_failure, only_a_sure_overwrite_clears_an_error],
}

fn every_operation_passes_a_failure_down_a_chain(cx: &Cx) -> Outcome {
    let (ids, (buffer, _), (other, words)) = (cx.kernel("ids")?, cx.random(4)?, cx.random(4)?);
    let (queue, (_path, file)) = (cx.queue(0), TempFile::new(&[0; 16])?);
    let mut rec = cx.device.record_reusable();
    rec.fill(&buffer, 0u8)?;
    let commands = rec.finish()?;
    let (transient, _) = queue.alloca(4).send()?;

    for fails_first in [true, false] {
        let called = Arc::new(());
        let witness = called.clone();
        for operation in [
            queue.barrier(),
            queue.submit(&commands),
            queue.fill(&buffer, 0u8),
            queue.update(&buffer, &[0u32; 4]),
            queue.copy(&other, &buffer),
            // SAFETY: the buffer has a word for each workgroup.
            unsafe { queue.dispatch(&ids, [4, 1, 1], args![buffer]) },
            queue.dealloca(&transient),
            queue.call(move || panic!("the call ran with {witness:?}")),
            queue.upload([0; 16], &buffer),
            queue.read_file(file.clone(), 0, &buffer),
            queue.write_file(&buffer, file.clone(), 0),
        ] {
            check_chain(cx, operation, fails_first)?;
        }
        check_chain(cx, queue.alloca(4), fails_first)?;
        eventually("the call is dropped", || Arc::strong_count(&called) == 1);
    }
    assert_eq!(buffer.download::<u8>(), Err(injected()));
    assert_holds(&other, &words);
    assert_eq!(file.metadata()?.len(), 16);
    Ok(())
}

/// Fails what `head` waits for, before or after it is sent with two more behind it.
fn check_chain<T>(cx: &Cx, head: Submission<T>, fails_first: bool) -> Outcome {
    let [gate, first, second, third] = [(); 4].map(|()| Semaphore::new());
    if fails_first {
        gate.fail(injected());
    }
    head.after(&gate.at(1)).signal(&first, 1).send()?;
    cx.queue(1).barrier().after(&first.at(1)).signal(&second, 1).send()?;
    let last = cx.queue(0).call(|| Ok(())).after(&second.at(1)).signal(&third, 1).send()?;
    gate.fail(injected());
    for point in [last, third.at(1), second.at(1), first.at(1)] {
        assert_eq!(point.wait(), Err(injected()));
    }
    assert_eq!(third.value(), Err(injected()));
    Ok(())
}

fn one_failed_wait_is_enough(cx: &Cx) -> Outcome {
    let (never, failing) = (Semaphore::new(), Semaphore::new());
    let done = cx.queue(0).barrier().after(&never.at(1)).after(&failing.at(1)).send()?;
    assert_pending(&done);
    failing.fail(injected());
    assert_eq!(done.wait(), Err(injected()));
    Ok(())
}

fn a_failure_crosses_devices(cx: &Cx) -> Outcome {
    let (peer, (buffer, _)) = (cx.peer()?, cx.random(4)?);
    let failed = peer.queue(0).call(|| Err(injected())).send()?;
    let here = cx.queue(0).fill(&buffer, 0u8).after(&failed).send()?;
    let back = peer.queue(0).barrier().after(&here).send()?;
    assert_eq!(back.wait(), Err(injected()));
    assert_eq!(buffer.download::<u8>(), Err(injected()));
    Ok(())
}

fn the_queue_and_the_command_buffer_go_on_after_a_failure(cx: &Cx) -> Outcome {
    let (ids, buffer, queue) = (cx.kernel("ids")?, cx.device.upload(&[0u32])?, cx.queue(0));
    let mut rec = cx.record();
    let out = rec.place(&buffer);
    // SAFETY: the buffer has a word for the one workgroup.
    unsafe { rec.dispatch(&ids, [1; 3], args![out]) }?;
    let (add_one, gate) = (rec.build()?, Semaphore::new());
    let before = add_one.on(&queue).send()?;
    let failed = add_one.on(&queue).after(&gate.at(1)).send()?;
    let reads = add_one.on(&queue).send()?;
    queue.fill(&buffer, 5u32).send()?;
    let after = add_one.on(&queue).send()?;
    gate.fail(injected());
    let outcomes = [after, reads, failed, before].map(|done| done.wait());
    assert_eq!(outcomes, [Ok(()), Err(injected()), Err(injected()), Ok(())]);
    assert_holds(&buffer, &[6u32]);
    Ok(())
}

/// Sends a fill of `target` that is cancelled.
fn spoil(cx: &Cx, target: &Buffer) -> Result<()> {
    let gate = Semaphore::new();
    cx.queue(0).fill(target, 0u8).after(&gate.at(1)).send()?;
    gate.fail(injected());
    Ok(())
}

fn bytes_hold_the_error_of_their_writer_until_they_are_overwritten(cx: &Cx) -> Outcome {
    let buffer = cx.device.allocate_in(MemoryKind::Pinned, 16)?;
    spoil(cx, &buffer.slice(4..12)?)?;
    assert_eq!(buffer.download::<u8>(), Err(injected()));
    assert_eq!(buffer.map::<u8>().err(), Some(injected()));
    assert_eq!(cx.queue(1).download::<u8>(&buffer).send()?.wait(), Err(injected()));
    assert_holds(&buffer.slice(12..)?, &[0u32]);

    buffer.slice(..8)?.upload(&[1u32, 2])?;
    assert_holds(&buffer.slice(..8)?, &[1u32, 2]);
    assert_eq!(buffer.slice(11..12)?.download::<u8>(), Err(injected()));
    cx.queue(2).upload([3, 0, 0, 0], &buffer.slice(8..12)?).send()?;
    assert_holds(&buffer, &[1u32, 2, 3, 0]);
    Ok(())
}

fn work_that_reads_failed_bytes_does_not_run_and_passes_the_error_on(cx: &Cx) -> Outcome {
    let [a, b, c] = [cx.device.allocate(4)?, cx.device.allocate(4)?, cx.device.allocate(4)?];
    spoil(cx, &a)?;
    cx.queue(1).copy(&a, &b).send()?;
    let call =
        cx.queue(2).call_with([b.read(), c.overwrite()], |_| panic!("the call ran")).send()?;
    // What comes later changes nothing for those before it.
    cx.queue(3).fill(&a, 1u32).send()?;
    assert_eq!([call.wait(), c.download::<u8>().map(drop)], [Err(injected()), Err(injected())]);
    assert_holds(&a, &[1u32]);
    Ok(())
}

fn only_a_sure_overwrite_clears_an_error(cx: &Cx) -> Outcome {
    let (delay, (input, words)) = (cx.kernel("delay")?, cx.random(1)?);
    let [never, temporary, out] =
        [cx.device.allocate(4)?, cx.device.allocate(4)?, cx.device.allocate(4)?];
    let mut rec = cx.record();
    let [from, between, to] = [&input, &temporary, &out].map(|buffer| rec.place(buffer));
    rec.copy(&from, &between)?;
    // SAFETY: it copies one word.
    unsafe { rec.dispatch(&delay, 1, args![between.read(), to.overwrite(), 0u32]) }?;
    let step = rec.build()?;
    for _ in 0..2 {
        let gate = Semaphore::new();
        step.on(&cx.queue(0)).after(&gate.at(1)).send()?;
        gate.fail(injected());
        assert_eq!(out.download::<u8>(), Err(injected()));
        step.on(&cx.queue(0)).send()?;
        assert_holds(&out, &words);
    }

    spoil(cx, &out)?;
    let mut rec = cx.record();
    let to = rec.place(&out);
    rec.when(&never, |body| body.fill(&to, 1u32))?;
    rec.run()?;
    assert_eq!(out.download::<u8>(), Err(injected()));
    Ok(())
}
