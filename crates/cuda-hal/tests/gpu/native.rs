//! Native operations: calls straight to the driver, recorded among dispatches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use cuda_hal::{NativeCall, NativeOp, RecordNative};
use hal_core::{Device, ErrorKind, Result, args, ensure};

use super::support::{assert_error, assert_works, basic, poisoned, run, stepped, tests, words};

tests! {
    AnyGpu: a_native_operation_follows_its_slots_when_replayed,
    AnyGpu: a_plain_operation_runs_on_every_submission,
    AnyGpu: a_native_operation_that_enqueues_nothing_keeps_the_order,
    AnyGpu: a_failed_native_operation_can_be_submitted_again,
    AnyGpu: an_operation_that_breaks_its_capture_leaves_the_device_usable,
}

/// Copies operand 0 to operand 1 with its halves swapped, in two calls.
fn swap_halves(call: &NativeCall<'_>) -> Result<()> {
    let (context, [source, target]) = (call.context(), call.operands()) else { unreachable!() };
    let (copy, half) = (context.api().cuMemcpyAsync, source.len / 2);
    [(0, half as u64), (half as u64, 0)].into_iter().try_for_each(|(from, to)| {
        // SAFETY: both ranges lie within the operands.
        let code = unsafe { copy(target.address + to, source.address + from, half, call.stream()) };
        context.check("cuMemcpyAsync", code)
    })
}

/// Sends `op` between two dispatches, with `tables` binding tables in flight, twice over.
fn assert_swaps(device: &Device, op: NativeOp, tables: u64) -> Result<()> {
    let step = basic(device, "step")?;
    let mut rec = device.record_reusable();
    let (input, out) = (rec.slot(256), rec.slot(256));
    // SAFETY: there is one thread for each word, and the operation touches only its operands.
    unsafe {
        rec.dispatch(&step, [2, 1, 1], args![input, 1u32])?;
        rec.native("swap", &[input.read(), out.write()], op)?;
        rec.dispatch(&step, [2, 1, 1], args![out, 2u32])?;
    }
    let commands = rec.finish()?;

    let table = |seed| Ok([device.upload(&words(seed, 64))?, poisoned::<u32>(device, 64)?]);
    let tables: Vec<_> = (0..tables).map(table).collect::<Result<_>>()?;
    let queue = device.queue(0);
    let sent = tables.iter().chain(&tables).map(|table| queue.submit(&commands).bind(table).send());
    sent.collect::<Result<Vec<_>>>()?.iter().try_for_each(|done| done.wait())?;
    for (seed, [_, out]) in (0..).zip(&tables) {
        let mut expected = stepped(&words(seed, 64), [1, 1, 2]);
        expected.rotate_left(32);
        assert_eq!(out.download::<u32>()?, expected);
    }
    Ok(())
}

fn a_native_operation_follows_its_slots_when_replayed(device: &Device) -> Result<()> {
    assert_swaps(device, NativeOp::replayed((), |(), call| swap_halves(call)), 3)?;
    assert_swaps(device, NativeOp::replayed((), |(), call| swap_halves(call)), 20)
}

fn a_plain_operation_runs_on_every_submission(device: &Device) -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let counted = NativeOp::new(|call| {
        CALLS.fetch_add(1, Ordering::Relaxed);
        swap_halves(call)
    });
    assert_swaps(device, counted, 3)?;
    assert_eq!(CALLS.load(Ordering::Relaxed), 6);
    Ok(())
}

fn a_native_operation_that_enqueues_nothing_keeps_the_order(device: &Device) -> Result<()> {
    let (step, input) = (basic(device, "step")?, words(1, 1 << 20));
    let data = device.upload(&input)?;
    run(device, |rec| {
        // SAFETY: there is one thread for each word, and the operation does nothing.
        (0..4u32).try_for_each(|addend| unsafe {
            rec.native("idle", &[data.write()], NativeOp::replayed((), |(), _| Ok(())))?;
            rec.dispatch(&step, [1 << 15, 1, 1], args![data, addend])
        })
    })?;
    assert!(data.download::<u32>()? == stepped(&input, 0..4));
    Ok(())
}

fn a_failed_native_operation_can_be_submitted_again(device: &Device) -> Result<()> {
    let mut data = words(2, 64);
    let (input, out) = (device.upload(&data)?, poisoned::<u32>(device, 64)?);
    let is_first = AtomicBool::new(true);
    let flaky = NativeOp::replayed(is_first, |is_first, call| {
        swap_halves(call)?;
        ensure!(!is_first.swap(false, Ordering::Relaxed), Aborted, "not this time");
        Ok(())
    });
    let mut rec = device.record_reusable();
    rec.fill(&out, 0xffu8)?;
    // SAFETY: the operation touches only its operands.
    unsafe { rec.native("flaky", &[input.read(), out.write()], flaky)? };
    let commands = rec.finish()?;

    let submit = || device.queue(0).submit(&commands).send()?.wait();
    assert_error(submit().err(), ErrorKind::Aborted, &["flaky", "not this time"]);
    submit()?;
    data.rotate_left(32);
    assert_eq!(out.download::<u32>()?, data);
    Ok(())
}

/// Synchronizing is what libraries most often do that a capture forbids. On a stream it is fine.
fn an_operation_that_breaks_its_capture_leaves_the_device_usable(device: &Device) -> Result<()> {
    let was_refused = Arc::new(AtomicBool::new(false));
    let careless = NativeOp::replayed(was_refused.clone(), |refused, call| {
        let context = call.context();
        // SAFETY: the stream is live.
        let code = unsafe { (context.api().cuStreamSynchronize)(call.stream()) };
        refused.store(context.check("cuStreamSynchronize", code).is_err(), Ordering::Relaxed);
        Ok(())
    });
    let buffer = device.allocate(64)?;
    let outcome = run(device, |rec| {
        rec.fill(&buffer, 1u8)?;
        // SAFETY: the operation touches no memory.
        unsafe { rec.native("careless", &[buffer.write()], careless) }
    });
    assert_eq!(outcome.is_err(), was_refused.load(Ordering::Relaxed), "{outcome:?}");
    assert!(outcome.err().is_none_or(|error| error.to_string().contains("careless")));
    assert_works(device)
}
