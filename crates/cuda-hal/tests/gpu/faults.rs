//! Kernels that fault, which kills the context for the rest of the process.

use std::future::IntoFuture;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use hal_core::{Device, ErrorKind, MemoryKind, Recorder, Result, Semaphore, Timepoint, args};

use super::support::{assert_error, basic, tests};

tests! {
    OwnProcess: fault_by_trap_fails_every_wait,
    OwnProcess: fault_by_stray_write_fails_every_wait,
}

fn fault_by_trap_fails_every_wait(device: &Device) -> Result<()> {
    let mut rec = device.record_reusable();
    // SAFETY: the kernel touches no memory.
    unsafe { rec.dispatch(&basic(device, "trap_now")?, [1, 1, 1], &[])? };
    assert_every_wait_fails(device, rec)
}

fn fault_by_stray_write_fails_every_wait(device: &Device) -> Result<()> {
    let (mut rec, data) = (device.record_reusable(), device.allocate(4)?);
    // SAFETY: the address is past the end of the address space, so the write only faults.
    unsafe { rec.dispatch(&basic(device, "write_at")?, [1, 1, 1], args![data, 1u64 << 58])? };
    assert_every_wait_fails(device, rec)
}

fn assert_every_wait_fails(device: &Device, faulting: Recorder) -> Result<()> {
    let faulting = faulting.finish()?;
    let buffer = device.allocate(256)?;
    let unused = [MemoryKind::Pinned, MemoryKind::Managed].map(|kind| device.allocate_in(kind, 64));
    let (gate, never, signalled) = (Semaphore::new(), Semaphore::new(), Semaphore::new());
    let queues = [0, 1, 2, 3].map(|index| device.queue(index));

    let fault = queues[0].submit(&faulting).after(&gate.at(1)).signal(&signalled, 1).send()?;
    let pending = [
        queues[0].fill(&buffer, 1u32).send()?,
        queues[1].barrier().after(&fault).send()?,
        queues[2].call(|| Ok(())).after(&signalled.at(1)).send()?,
        // Held on the host, and tied to the fault by nothing but the device.
        queues[3].barrier().after(&never.at(1)).send()?,
        signalled.at(2),
        fault,
    ];
    let (outcomes, received) = mpsc::channel();
    let waits = [Timepoint::wait, block_on];
    for (point, wait) in pending.iter().flat_map(|point| waits.map(|wait| (point.clone(), wait))) {
        let outcomes = outcomes.clone();
        thread::spawn(move || outcomes.send(wait(&point)));
    }

    let deadline = Instant::now() + Duration::from_secs(20);
    gate.signal(1)?;
    for _ in 0..pending.len() * waits.len() {
        let outcome = received.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        assert_error(outcome.expect("a wait is still pending").err(), ErrorKind::DeviceLost, &[]);
    }
    let later = queues[1].fill(&buffer, 2u32).send().and_then(|done| done.wait());
    assert_error(later.err(), ErrorKind::DeviceLost, &[]);
    assert_error(buffer.download::<u8>().err(), ErrorKind::DeviceLost, &[]);
    unused.into_iter().try_for_each(|buffer| buffer.map(drop))
}

/// Awaits `point`, polling only when woken.
fn block_on(point: &Timepoint) -> Result<()> {
    struct Notify(mpsc::Sender<()>);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }
    let (notify, woken) = mpsc::channel();
    let (waker, mut future) =
        (Waker::from(Arc::new(Notify(notify))), Box::pin(point.into_future()));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}
