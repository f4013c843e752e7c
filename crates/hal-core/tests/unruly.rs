//! Safe code that misbehaves: sinks, wakers, and objects that pose as a backend's. A program of its
//! own, since tracing and the errors of drops are process-wide.
#![forbid(unsafe_code)]
#![cfg(not(loom))]

use std::panic::resume_unwind;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use hal_core::trace::{self, Event, Level, Sink};
use hal_core::{MemoryKind, Result, Semaphore, backend, error};

struct Panics;

impl Sink for Panics {
    fn event(&self, _: &Event<'_>) {
        resume_unwind(Box::new(()));
    }
}

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        resume_unwind(Box::new(()));
    }
}

#[test]
fn a_sink_that_panics_loses_only_its_events() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let queue = device.queue(0);
    let _tracing = trace::install(Arc::new(Panics), Level::Commands)?;
    let result = device.upload(&[1u32; 4])?;
    let (scratch, _) = queue.alloca(16).send()?;
    queue.fill(&scratch, 7u32).send()?;
    queue.copy(&scratch, &result).send()?;
    queue.dealloca(&scratch).send()?.wait()?;
    assert_eq!(result.download::<u32>()?, [7; 4]);
    assert_eq!(device.memory_stats(MemoryKind::Device).allocations, 1);
    Ok(())
}

#[test]
fn a_waker_that_panics_costs_no_one_else_a_wake_up() -> Result<()> {
    let gate = Semaphore::new();
    let waker = Waker::from(Arc::new(Panics));
    let mut future = pin!(gate.at(1).into_future());
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    let held = cpu_hal::open("cpu")?.queue(0).barrier().after(&gate.at(1)).send()?;
    gate.signal(1)?;
    held.wait()
}

#[test]
fn the_first_errors_of_drops_are_kept_until_they_are_taken() {
    (0..100).for_each(|index| backend::report_drop_error(error!(Internal, "{index}")));
    let taken = hal_core::take_drop_errors();
    assert!(taken.iter().map(ToString::to_string).eq((0..64).map(|index| index.to_string())));
    assert_eq!(hal_core::take_drop_errors(), []);
}
