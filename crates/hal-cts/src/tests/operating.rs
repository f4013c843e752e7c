//! Labels, the words of timeouts, snapshots, cancelling and shutting down.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use hal_core::ErrorKind::{
    Cancelled, DeadlineExceeded, FailedPrecondition, OutOfRange, ResourceExhausted,
};
use hal_core::{Semaphore, Shutdown, Timepoint, args};

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, eventually, injected,
};

tests! {
    once: [
        labels_are_quoted_in_errors_and_in_debug,
        a_timeout_names_the_semaphore_at_the_end_of_a_chain,
        a_timeout_names_the_host_call_that_is_running,
        a_snapshot_shows_held_work_and_failures,
        running_out_of_memory_names_the_holders,
        cancelled_work_does_not_run_and_its_failure_spreads,
        only_cancellable_work_can_be_cancelled_behind_running_work,
        shutting_down_drains_or_cancels,
        a_host_call_can_wait_for_an_unordered_upload_of_its_own_queue,
        rising_needs_for_scratch_memory_share_a_few_blocks,
    ],
    each_style: [],
}

const MIB: usize = 1 << 20;
const SHORT: Duration = Duration::from_millis(5);
const LONG: Duration = Duration::from_secs(60);

/// A host call on `queue` that has started, and ends when the sender is dropped.
fn block(cx: &Cx, queue: usize) -> Outcome<(Timepoint, mpsc::Sender<()>)> {
    let ((release, released), (start, started)) = (mpsc::channel(), mpsc::channel());
    let call = cx.queue(queue).call(move || {
        _ = start.send(());
        _ = released.recv();
        Ok(())
    });
    let done = call.with_label("blocker").send()?;
    started.recv().expect("the call runs");
    Ok((done, release))
}

fn labels_are_quoted_in_errors_and_in_debug(cx: &Cx) -> Outcome {
    let buffer = cx.device.allocate(8)?.with_label("a \"b\"\n\x1b");
    let quoted = r#"buffer "a \"b\"\n\u{1b}""#;
    assert_refused(buffer.slice(..9), OutOfRange, &[quoted]);
    let queue = cx.queue(1).with_label("decode");
    let mut rec = cx.device.record().with_label("step");
    let slot = rec.slot(16);
    assert_refused(
        rec.fill(slot, [1u8; 3]),
        hal_core::ErrorKind::InvalidArgument,
        &["command buffer \"step\""],
    );
    let commands = rec.finish()?;
    let submission = queue.submit(&commands).bind([&buffer]).with_label("request 7");
    let shown = format!("{buffer:?} {queue:?} {commands:?} {submission:?}");
    for label in [&quoted[7..], "\"decode\"", "\"step\"", "\"request 7\""] {
        assert!(shown.contains(label), "{label} is not in {shown}");
    }
    let all = [quoted, "queue \"decode\"", "command buffer \"step\"", "submission \"request 7\""];
    assert_refused(submission.send(), OutOfRange, &all);

    let failed =
        queue.call_with([buffer.overwrite()], |_| Err(injected())).with_label("fill").send()?;
    assert_refused(failed.wait(), injected().kind(), &["submission \"fill\""]);
    assert_refused(buffer.download::<u8>(), injected().kind(), &["submission \"fill\"", quoted]);
    let long = format!("{:?}", buffer.with_label(&"é".repeat(10_000)));
    assert!(long.len() < 400, "{long}");
    Ok(())
}

fn a_timeout_names_the_semaphore_at_the_end_of_a_chain(cx: &Cx) -> Outcome {
    let never = Semaphore::new().with_label("prefilled");
    cx.queue(0).barrier().after(&never.at(3)).with_label("head").send()?;
    let last = (0..1000).try_fold(None, |_, _| cx.queue(0).barrier().send().map(Some))?;
    let other = cx.queue(1).barrier().after(&last.expect("some were sent")).send()?;
    let chain = "still waiting after 5ms; submission 1 (barrier) on queue 1 waits for submission 1001 (barrier) \
                 on queue 0, which is behind submission 1 \"head\" (barrier) on queue 0, which waits for \
                 value 3 of semaphore \"prefilled\", which is at 0, and nothing that could run has been sent";
    assert_refused(other.wait_timeout(SHORT), DeadlineExceeded, &[chain]);
    never.signal(3)?;
    Ok(other.wait()?)
}

fn a_timeout_names_the_host_call_that_is_running(cx: &Cx) -> Outcome {
    let (_, release) = block(cx, 0)?;
    let filled = cx.queue(0).fill(&cx.device.allocate(4)?, 1u32).send()?;
    let words = [
        "(fill) on queue 0 is behind",
        "\"blocker\" (host call) on queue 0, which is running on the host",
    ];
    assert_refused(filled.wait_timeout(SHORT), DeadlineExceeded, &words);
    drop(release);
    Ok(filled.wait()?)
}

fn a_snapshot_shows_held_work_and_failures(cx: &Cx) -> Outcome {
    let (queue, gate) = (cx.queue(1).with_label("decode"), Semaphore::new());
    let failed = queue.call(|| Err(injected())).send()?;
    assert!(cx.queue(0).barrier().after(&failed).send()?.wait().is_err());
    let held = (0..20).map(|_| queue.barrier().after(&gate.at(1)).with_label("held").send());
    let held = held.collect::<Result<Vec<_>, _>>()?;

    let snapshot = cx.device.snapshot();
    let seen = &snapshot.queues[1];
    assert_eq!([seen.sent, seen.failed, seen.in_flight, seen.held], [21, 1, 0, 20]);
    assert_eq!(Vec::from_iter(seen.oldest.iter().map(|it| it.number)), Vec::from_iter(2..10));
    assert_eq!(
        (seen.label.as_deref(), seen.oldest[0].label.as_deref()),
        (Some("decode"), Some("held"))
    );
    assert_eq!(
        (snapshot.fault.as_ref(), snapshot.failures.len(), snapshot.failures[0].count),
        (None, 1, 2)
    );
    let text = snapshot.to_string();
    for part in ["queue 1 \"decode\": 0 in flight, 20 held", "value 1 of semaphore", "(host call)"]
    {
        assert!(text.contains(part), "{part} is not in {text}");
    }
    gate.signal(1)?;
    Timepoint::all(&held).wait()?;
    assert!(
        cx.device
            .snapshot()
            .queues
            .iter()
            .all(|it| it.held + it.in_flight == 0 && it.oldest.is_empty())
    );
    Ok(())
}

fn running_out_of_memory_names_the_holders(cx: &Cx) -> Outcome {
    let device = cx.reopen(&format!("memory_limit={}", 32 * MIB))?.device;
    let labelled = |len, label| device.allocate(len).map(|it| it.with_label(label));
    let _held = [
        labelled(MIB, "small")?,
        labelled(8 * MIB, "cache")?,
        labelled(8 * MIB, "cache")?,
        device.allocate(MIB)?,
    ];
    drop(labelled(4 * MIB, "gone")?);
    let mut rec = device.record();
    let scratch = rec.scratch(2 * MIB);
    rec.fill(scratch, 0u8)?;
    let commands = rec.finish()?;
    device.queue(0).submit(&commands).send()?.wait()?;

    let holders = [
        "buffers 18.0 MiB (\"cache\" 16.0 MiB in 2, \"small\" 1.0 MiB), scratch 2.0 MiB, pooled 0 B",
    ];
    assert_refused(device.allocate(16 * MIB), ResourceExhausted, &holders);
    assert_refused(device.queue(0).alloca(16 * MIB).send()?.1.wait(), ResourceExhausted, &holders);
    assert_eq!(device.snapshot().memory.labels[0].bytes, 16 << 20);
    Ok(())
}

fn cancelled_work_does_not_run_and_its_failure_spreads(cx: &Cx) -> Outcome {
    let ((skipped, _), (kept, _)) = (cx.random(1)?, cx.random(1)?);
    let (never, signalled) = (Semaphore::new(), Semaphore::new());
    let queue = cx.queue(0);
    let first = queue
        .fill(&skipped, 1u32)
        .after(&never.at(1))
        .signal(&signalled, 1)
        .with_label("gone")
        .send()?;
    let second = queue.call(|| unreachable!("it is cancelled")).send()?;
    let third = queue.fill(&kept, 3u32).send()?;
    assert!(second.cancel() && !never.at(1).cancel());
    assert_pending(&second);
    assert!(first.cancel() && first.cancel());
    for outcome in [first.wait(), signalled.at(1).wait(), skipped.download::<u32>().map(drop)] {
        assert_refused(outcome, Cancelled, &["\"gone\" (fill) on queue 0 was cancelled"]);
    }
    assert_refused(second.wait(), Cancelled, &["(host call)"]);
    third.wait()?;
    assert!(!third.cancel());
    assert_holds(&kept, &[3u32]);

    let (running, release) = block(cx, 0)?;
    let queued = queue.call(|| unreachable!("it is cancelled")).unordered().send()?;
    assert!(!running.cancel() && queued.cancel());
    drop(release);
    assert_refused(queued.wait(), Cancelled, &[]);
    Ok(())
}

fn only_cancellable_work_can_be_cancelled_behind_running_work(cx: &Cx) -> Outcome {
    let (delay, queue) = (cx.kernel("delay")?, cx.queue(0));
    let ((word, _), (target, before)) = (cx.random(2)?, cx.random(1)?);
    // On a busy machine, the kernel may end before this thread gets to cancel.
    for micros in [20_000u32, 200_000, 2_000_000] {
        // SAFETY: it reads one word and writes another.
        unsafe { queue.dispatch(&delay, 1, args![word.slice(..4)?, word.slice(4..)?, micros]) }
            .send()?;
        let issued = queue.fill(&word, 0u32).send()?;
        let held = queue.update(&target, &before).cancellable().send()?;
        assert!(!issued.cancel());
        if held.cancel() {
            assert_refused(held.wait(), Cancelled, &[]);
            return Ok(issued.wait()?);
        }
        held.wait()?;
    }
    Err(hal_core::error!(Aborted, "it could never be cancelled").into())
}

fn shutting_down_drains_or_cancels(cx: &Cx) -> Outcome {
    for (how, expected) in [(Shutdown::Drain, 10), (Shutdown::Cancel, 0)] {
        let cx = &cx.reopen("")?;
        let (calls, (buffer, words)) = (Arc::new(AtomicUsize::new(0)), cx.random(4)?);
        // The last is cancelled first, so this ends only after all the calls are.
        let gate = Semaphore::new();
        let probe = cx.queue(0).barrier().after(&gate.at(1)).unordered().send()?;
        let (_, release) = block(cx, 0)?;
        let mut last = None;
        for calls in vec![calls.clone(); 10] {
            last = Some(cx.queue(0).call(move || Ok(_ = calls.fetch_add(1, SeqCst))).send()?);
        }

        std::thread::scope(|scope| {
            let closing = scope.spawn(|| cx.device.shut_down(how, LONG));
            eventually("it is shut down", || cx.device.snapshot().is_shut_down);
            assert_refused(cx.queue(1).barrier().send(), FailedPrecondition, &["shut down"]);
            match how {
                Shutdown::Drain => gate.signal(1)?,
                Shutdown::Cancel => assert_refused(probe.wait(), Cancelled, &[]),
            }
            drop(release);
            closing.join().expect("it does not panic")
        })?;
        assert!(last.is_some_and(|last| last.query().is_ready()));
        assert_eq!(calls.load(SeqCst), expected);
        assert_holds(&buffer, &words);
    }
    let (cx, never) = (&cx.reopen("")?, Semaphore::new().with_label("never"));
    let stuck = cx.queue(0).barrier().after(&never.at(1)).send()?;
    assert_refused(
        cx.device.shut_down(Shutdown::Drain, SHORT),
        DeadlineExceeded,
        &["semaphore \"never\""],
    );
    assert_refused(stuck.wait(), Cancelled, &[]);
    Ok(())
}

fn a_host_call_can_wait_for_an_unordered_upload_of_its_own_queue(cx: &Cx) -> Outcome {
    let (queue, buffer) = (cx.queue(0), cx.device.allocate(4)?);
    let target = buffer.clone();
    let upload = move || queue.upload([7u8; 4], &target).unordered().send()?.wait_timeout(LONG);
    cx.queue(0).call(upload).send()?.wait()?;
    assert_holds(&buffer, &[7u8; 4]);
    Ok(())
}

fn rising_needs_for_scratch_memory_share_a_few_blocks(cx: &Cx) -> Outcome {
    let (delay, queue, (word, _)) = (cx.kernel("delay")?, cx.queue(0), cx.random(2)?);
    // SAFETY: it reads one word and writes another.
    unsafe { queue.dispatch(&delay, 1, args![word.slice(..4)?, word.slice(4..)?, 50_000u32]) }
        .send()?;
    for step in 0..100 {
        let mut rec = cx.device.record();
        let scratch = rec.scratch(MIB + 1024 * step);
        rec.fill(scratch.slice(..4)?, 0u32)?;
        queue.submit(&rec.finish()?).send()?;
    }
    queue.barrier().send()?.wait()?;
    let peak = cx.device.memory_stats(hal_core::MemoryKind::Device).peak;
    assert!(peak < 3 * MIB, "{peak}");
    Ok(())
}
