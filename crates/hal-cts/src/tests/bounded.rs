//! Calls that return whatever users' code does, and waits that leave nothing behind.

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use hal_core::ErrorKind::{Aborted, Cancelled, FailedPrecondition};
use hal_core::{Buffer, Result, Semaphore, Timepoint};

use crate::context::{Cx, Outcome, assert_holds, assert_pending, assert_refused, eventually};
use crate::heap::Heap;

tests! {
    once: [
        a_destructor_holds_up_no_query_and_no_timeout,
        a_destructor_that_waits_for_its_own_queue_gets_an_error,
        a_destructor_that_panics_fails_only_its_own_submission,
        a_semaphore_that_only_its_own_waiters_could_signal_is_cancelled,
        a_wait_that_is_given_up_keeps_no_memory,
    ],
    each_style: [],
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Sends work that holds the last reference to an import, whose owner runs `destructor`.
fn send_last_use(cx: &Cx, destructor: impl FnMut() + Send + 'static) -> Result<Timepoint> {
    let mut bytes = vec![0u8; 4096];
    // SAFETY: the buffer owns the vector, whose bytes do not move with it.
    let import =
        unsafe { cx.device.import_host((&mut bytes[..]).into(), (bytes, OnDrop(destructor))) }?;
    let fill = cx.queue(0).fill(&import, 1u8);
    drop::<Buffer>(import);
    fill.send()
}

fn a_destructor_holds_up_no_query_and_no_timeout(cx: &Cx) -> Outcome {
    let (has_begun, begun) = mpsc::channel();
    let (may_end, end) = mpsc::channel::<()>();
    let done = send_last_use(cx, move || {
        _ = has_begun.send(thread::current().id());
        _ = end.recv_timeout(Duration::from_secs(10));
    })?;
    let mut dropper = None;
    eventually("the destructor runs", || {
        assert!(done.query().is_pending());
        assert_pending(&done);
        dropper = begun.try_recv().ok();
        dropper.is_some()
    });
    assert_ne!(dropper, Some(thread::current().id()));
    assert_pending(&done);
    cx.queue(0).barrier().send()?;
    drop(may_end);
    Ok(done.wait()?)
}

fn a_destructor_that_waits_for_its_own_queue_gets_an_error(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let (sender, outcome) = mpsc::channel();
    send_last_use(cx, move || _ = sender.send(queue.barrier().send().and_then(|it| it.wait())))?
        .wait()?;
    assert_refused(outcome.recv().expect("it ran"), FailedPrecondition, &["destructor"]);
    Ok(())
}

fn a_destructor_that_panics_fails_only_its_own_submission(cx: &Cx) -> Outcome {
    let done = send_last_use(cx, || std::panic::resume_unwind(Box::new(())))?;
    assert_refused(done.wait(), Aborted, &["panicked"]);
    let (buffer, words) = cx.random(4)?;
    cx.queue(0).barrier().send()?.wait()?;
    assert_holds(&buffer, &words);
    Ok(())
}

fn a_semaphore_that_only_its_own_waiters_could_signal_is_cancelled(cx: &Cx) -> Outcome {
    let queue = cx.queue(0);
    let abandoned = Semaphore::new();
    let step = queue.barrier().after(&abandoned.at(1)).signal(&abandoned, 2).send()?;
    let behind = queue.barrier().signal(&abandoned, 3).send()?;
    drop(abandoned);
    assert_refused(step.wait(), Cancelled, &["dropped"]);
    behind.wait()?;

    // One that something else will still signal goes on.
    let (chain, gate) = (Semaphore::new(), Semaphore::new());
    let step = queue.barrier().after(&chain.at(1)).signal(&chain, 2).send()?;
    cx.queue(1).barrier().after(&gate.at(1)).signal(&chain, 1).send()?;
    let end = chain.at(2);
    drop(chain);
    assert_pending(&step);
    gate.signal(1)?;
    Ok(end.wait()?)
}

fn a_wait_that_is_given_up_keeps_no_memory(_: &Cx) -> Outcome {
    let never = Semaphore::new();
    let points: Vec<_> = (1..=100).map(|value| never.at(value)).collect();
    let give_up = || {
        let mut context = Context::from_waker(Waker::noop());
        assert!(pin!(Timepoint::all(&points)).poll(&mut context).is_pending());
        assert!(Timepoint::all(&points).wait_timeout(Duration::ZERO).is_err());
        assert!(Timepoint::any(&points).wait_timeout(Duration::ZERO).is_err());
    };
    give_up();
    let before = Heap::now()?.live;
    (0..100).for_each(|_| give_up());
    let kept = Heap::now()?.live.saturating_sub(before);
    assert!(kept < 64 << 10, "{kept} bytes were kept");
    Ok(())
}
