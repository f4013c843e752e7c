//! What only the CPU can show quickly: a running kernel by name, the limit on a queue, and events.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hal_core::{ErrorKind, Priority, QueueOptions, Result, Semaphore, args, error};
use tracing::{Event, Metadata, span};

#[test]
fn a_timeout_names_the_running_kernel_with_its_groups() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let is_released = Arc::new(AtomicBool::new(false));
    let flag = is_released.clone();
    let spin = cpu_hal::kernel(&device, "spin", move |_| {
        while !flag.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    })?;
    let quick = cpu_hal::kernel(&device, "quick", |_| Ok(()))?;
    let word = device.upload(&[1u32])?;
    let mut rec = device.record_reusable().with_label("decode");
    rec.push_group("model")?;
    // SAFETY: they touch nothing.
    rec.repeat_while(&word, 1, |turn| unsafe {
        turn.dispatch(&quick, 1, args![word])?;
        turn.push_group("layer 3")?;
        turn.dispatch(&spin, 1, args![word])?;
        turn.pop_group()?;
        turn.dispatch(&quick, 1, args![word])
    })?;
    rec.pop_group()?;
    device.queue(0).submit(&rec.finish()?).send()?;
    let behind = device.queue(0).fill(&word, 0u32).send()?;
    let expected = "(fill) on queue 0 is behind submission 1 (command buffer \"decode\") on queue 0, which has \
                    been running kernel \"spin\" in group \"model\" > \"layer 3\" for ";
    let says = |_| behind.wait_timeout(Duration::from_millis(10)).unwrap_err().to_string();
    let is_named = (0..1000).map(says).any(|text| text.contains(expected));
    let json = serde_json::to_value(device.snapshot()).unwrap();
    is_released.store(true, SeqCst);
    assert!(is_named && json["queues"][0]["in_flight"] == 2, "{json}");
    behind.wait()
}

#[test]
fn a_queue_refuses_work_past_its_limit_until_some_has_ended() -> Result<()> {
    let (queue, gate) = (cpu_hal::open("cpu")?.queue(0), Semaphore::new());
    queue.barrier().after(&gate.at(1)).send()?;
    (1..1 << 18).try_for_each(|_| queue.barrier().send().map(drop))?;
    let error = queue.barrier().send().unwrap_err();
    assert!(
        error.kind() == ErrorKind::ResourceExhausted && error.to_string().contains("room"),
        "{error}"
    );
    gate.signal(1)?;
    queue.room(1).wait()?;
    queue.barrier().send()?.wait()
}

/// Keeps each event as a line.
struct Lines(Arc<Mutex<String>>);

impl tracing::Subscriber for Lines {
    fn event(&self, event: &Event<'_>) {
        let mut lines = self.0.lock().unwrap();
        write!(lines, "\n{}", event.metadata().level()).unwrap();
        event
            .record(&mut |_: &_, value: &dyn std::fmt::Debug| write!(lines, " {value:?}").unwrap());
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "hal"
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn failures_slow_paths_and_added_waits_are_events() -> Result<()> {
    let lines = Arc::<Mutex<String>>::default();
    tracing::subscriber::set_global_default(Lines(lines.clone())).unwrap();
    let device = cpu_hal::open("cpu")?;
    assert!(device.queue(0).call(|| Err(error!(Aborted, "no good"))).send()?.wait().is_err());
    hal_core::backend::report_drop_error(error!(Internal, "it leaked"));

    let (counts, gate) = (device.upload(&[1u32; 3])?, Semaphore::new());
    let waiting = gate.at(1);
    let mut rec = device.record().with_label("indirect");
    // SAFETY: it touches nothing.
    unsafe { rec.dispatch_indirect(&cpu_hal::kernel(&device, "idle", |_| Ok(()))?, &counts, &[]) }?;
    device.queue(1).submit(&rec.finish()?).send()?.wait()?;
    device.queue(1).call_with([counts.read()], move |_| waiting.wait()).send()?;
    let urgent = device.new_queue(QueueOptions::new().with_priority(Priority::High))?;
    let filled = urgent.with_label("decode").fill(&counts, 0u32).send()?;
    gate.signal(1)?;
    filled.wait()?;

    let lines = lines.lock().unwrap().clone();
    for line in [
        "WARN a submission failed submission 1 (host call) on queue 0 no good",
        "WARN a destructor failed it leaked",
        "DEBUG a slow path deciding on the host indirect",
        "WARN a high-priority queue waits for another queue's use of its memory submission 1 (fill)",
    ] {
        assert!(lines.contains(line), "{line} is not in {lines}");
    }
    Ok(())
}
