//! Fails each driver call of a full scenario in turn.

use std::ptr::NonNull;

use cuda_hal::{NativeOp, RecordNative};
use hal_core::{
    Buffer, Device, ErrorKind, MemoryKind, Recorder, Result, Semaphore, Timepoint, args,
};

use super::fake::{Fault, Severity, state};
use crate::{open, step, with_fake};

#[test]
fn graph_mode_survives_any_one_failure() {
    fail_each_call("cuda?queues=2&mode=graph", Severity::Once);
}

#[test]
fn graph_mode_survives_losing_the_device_at_any_call() {
    fail_each_call("cuda?queues=2&mode=graph&pools=off", Severity::Fatal);
}

#[test]
fn stream_mode_survives_any_one_failure() {
    fail_each_call("cuda?queues=2&mode=stream&pools=off", Severity::Once);
}

#[test]
fn stream_mode_survives_losing_the_device_at_any_call() {
    fail_each_call("cuda?queues=2&mode=stream", Severity::Fatal);
}

/// A failure frees the submission's buffers, so what it had already launched must have ended.
#[test]
fn a_submission_that_fails_halfway_leaves_nothing_running() {
    let (mut call, mut failed_after_launching) = (0, 0);
    loop {
        let (_, fake) = with_fake(Some(Fault { call, severity: Severity::Once }), || {
            let device = open("cuda?queues=1&mode=stream", &[])?;
            let (buffer, mut rec) = (device.allocate_uninit(1024)?, device.record());
            fan_out_and_in(&device, &mut rec, &buffer)?;
            let outcome = device.queue(0).submit(&rec.finish()?).send()?.wait();
            let fake = state();
            assert!(fake.is_dead || fake.running.is_empty(), "{outcome:?}");
            outcome
        });
        let Some(failed) = fake.failed else { break };
        let launched = fake.calls[..call].contains(&"cuLaunchKernelEx");
        failed_after_launching += usize::from(launched && failed == "cuLaunchKernelEx");
        call += 1;
    }
    assert_eq!(failed_after_launching, 10);
}

/// Failures that need not be reported: of cleaning up, and of calls that have a fallback.
fn may_go_unreported(function: &str) -> bool {
    let parts = [
        "Destroy",
        "Free",
        "Unload",
        "Unregister",
        "Release",
        "cuCtx",
        "Exchange",
        "SetParams",
        "PointerGet",
        "cuEventQuery",
    ];
    parts.iter().any(|part| function.contains(part))
}

fn fail_each_call(uri: &'static str, severity: Severity) {
    for call in 0.. {
        let (outcome, fake) = with_fake(Some(Fault { call, severity }), move || {
            let device = open(uri, &[])?;
            let outcome = settled_scenario(&device);
            let is_usable = state().failed.is_some() && !state().is_dead;
            if is_usable {
                settled_scenario(&device).expect("the device should still work");
            }
            outcome
        });
        let Some(function) = fake.failed else {
            outcome.unwrap();
            assert!(fake.running.is_empty() && call > 300, "only {call} calls");
            return;
        };
        let case = format!("{uri}: call {call}, {function}: {outcome:?}");
        match outcome {
            Ok(()) => assert!(may_go_unreported(function), "{case}"),
            Err(error) => {
                let kind = if fake.is_dead { ErrorKind::DeviceLost } else { ErrorKind::Internal };
                assert!(error.kind() == kind && error.native().is_some(), "{case}");
            }
        }
    }
}

/// Runs the scenario as far as it gets, and waits for all that it sent to be reached or to fail.
fn settled_scenario(device: &Device) -> Result<()> {
    let (gate, mut sent) = (Semaphore::new(), Vec::new());
    let outcome = scenario(device, &gate, &mut sent);
    gate.signal(1)?;
    let outcome = sent.iter().map(Timepoint::wait).fold(outcome, Result::and);
    outcome.and_then(|()| device.trim())
}

/// Uses every kind of memory, command and queue operation.
fn scenario(device: &Device, gate: &Semaphore, sent: &mut Vec<Timepoint>) -> Result<()> {
    let kernel = step(device)?;
    let table = device.load(include_bytes!("../fixtures/basics.ptx"))?.global("table")?;
    let data = device.upload(&[1u8; 1024])?;
    let managed = device.allocate_in(MemoryKind::Managed, 64)?;
    let mut bytes = vec![0u8; 64];
    // SAFETY: the buffer owns the vector, whose bytes do not move with it.
    let imported = unsafe { device.import_host(NonNull::from(&mut bytes[..]), bytes)? };

    let mut rec = device.record_reusable();
    let slot = rec.slot(64);
    fan_out_and_in(device, &mut rec, &data)?;
    rec.fill(slot, 7u32)?;
    rec.update(&table, &[1u32, 2, 3, 4])?;
    rec.copy(slot, &managed)?;
    let clear = NativeOp::replayed((), |(), call| {
        let (context, target) = (call.context(), call.operands()[0]);
        let memset = context.api().cuMemsetD8Async;
        // SAFETY: the operand and the stream are valid for work enqueued here.
        context.check("memset", unsafe { memset(target.address, 0, target.len, call.stream()) })
    });
    // SAFETY: the fake runs nothing.
    unsafe {
        rec.native("clear", &[managed.write()], clear)?;
        rec.dispatch(&kernel.with_cluster_size([2, 1, 1])?, [2, 1, 1], args![slot, 0u32])?;
        rec.dispatch(&kernel.with_early_launch()?, [1, 1, 1], args![slot, 0u32])?;
    }
    let idle = NativeOp::replayed((), |(), _| Ok(()));
    let spare = rec.scratch(64);
    // SAFETY: as above.
    unsafe { rec.native("idle", &[slot.write()], idle)? };
    rec.repeat_while(slot, 2, |body| body.when(spare, |then| then.copy(slot, spare)))?;
    let commands = rec.finish()?;
    let mut rec = device.record();
    // SAFETY: as above.
    unsafe { rec.dispatch_indirect(&kernel, &table, args![data, 0u32])? };
    let indirect = rec.finish()?;

    let (first, second, signal) = (device.queue(0), device.queue(1), Semaphore::new());
    let (transient, allocated) = first.alloca(64).send()?;
    sent.push(allocated);
    sent.push(first.prepare(&commands).bind([&transient]).send()?);
    sent.push(first.submit(&commands).bind([&transient]).send()?);
    sent.push(first.submit(&commands).bind([&imported]).signal(&signal, 1).send()?);
    sent.push(signal.at(1));
    sent.push(second.submit(&indirect).after(&signal.at(1)).send()?);
    sent.push(second.dealloca(&transient).send()?);
    data.download::<u8>()?;
    // These are held until the scenario has returned, and dropped its handles.
    sent.push(second.copy(&managed, &imported).after(&gate.at(1)).signal(&signal, 2).send()?);
    sent.push(signal.at(2));
    sent.push(first.call(|| Ok(())).after(&signal.at(2)).send()?);
    Ok(())
}

/// Ten independent dispatches, which take side streams or an empty node, and one after them all.
fn fan_out_and_in(device: &Device, rec: &mut Recorder, buffer: &Buffer) -> Result<()> {
    let kernel = step(device)?;
    for index in 0..11 {
        if index == 10 {
            rec.barrier();
        }
        // SAFETY: the fake runs nothing.
        unsafe {
            rec.dispatch(&kernel, [1, 1, 1], args![buffer.slice(4 * index..)?.slice(..4)?, 0u32])?
        };
    }
    Ok(())
}
