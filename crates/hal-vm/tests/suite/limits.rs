//! Timeouts, stopping, and the bound on calls in flight.

use std::panic::{self, AssertUnwindSafe};
use std::thread;
use std::time::Duration;

use hal_core::ErrorKind::{Cancelled, DeadlineExceeded, FailedPrecondition, InvalidArgument};
use hal_core::{Device, Result, Semaphore, error};
use hal_vm::{Model, Module, Outputs, Tensor, Value};

use super::calls::MODEL;
use super::{assert_fails, call, load, tensor};

super::tests![
    a_timeout_ends_loops_and_recursion,
    a_call_that_is_cut_off_while_it_writes_spoils_the_state,
    a_timeout_ends_a_wait_and_the_model_still_runs,
    another_thread_stops_a_loop_or_a_wait,
    calls_in_flight_are_bounded,
    a_call_that_timed_out_is_still_in_flight,
    a_call_that_failed_is_in_flight_if_it_sent_work,
];

const ENDLESS: &[u8] = include_bytes!("../fixtures/endless.vmfb");
const SHORT: Duration = Duration::from_millis(5);

/// An input that is ready when `gate` is signalled.
fn gated<const N: usize>(device: &Device, gate: &Semaphore) -> Result<Value> {
    Ok(Tensor::from_slice(device, &[N], &[2f32; N])?.after(&gate.at(1)).into())
}

fn a_timeout_ends_loops_and_recursion(device: &Device) -> Result<()> {
    let module = Module::new(ENDLESS)?;
    // SAFETY: the fixture has no kernels.
    let model = unsafe { module.loader(device).timeout(SHORT).load() }?;
    for mut model in [model.fork(&device.queue(1))?, model] {
        assert_fails(model.call("spin", &[]), DeadlineExceeded, "spin: it took over 5ms");
        assert_fails(model.call("branch_out", &[64.into()]), DeadlineExceeded, "over 5ms");
        model.set_timeout(Some(Duration::MAX));
        model.call("branch_out", &[3.into()])?.wait()?;
    }
    Ok(())
}

fn a_call_that_is_cut_off_while_it_writes_spoils_the_state(device: &Device) -> Result<()> {
    let mut model = load(device, ENDLESS)?;
    model.set_timeout(Some(Duration::from_millis(200)));
    assert_fails(model.call("count", &[]), DeadlineExceeded, "count: it took over");
    assert_fails(model.call("branch_out", &[0.into()]), FailedPrecondition, "state half written");
    assert_fails(model.fork(&device.queue(1)), FailedPrecondition, "state half written");
    Ok(())
}

fn a_timeout_ends_a_wait_and_the_model_still_runs(device: &Device) -> Result<()> {
    let mut model = load(device, MODEL)?;
    let gate = Semaphore::new();
    let outputs = model.call("double", &[gated::<1024>(device, &gate)?])?;
    assert_fails(outputs.wait_timeout(SHORT), DeadlineExceeded, "");
    model.set_timeout(Some(SHORT));
    let inputs = [gated::<4>(device, &gate)?, 0.into()];
    assert_fails(model.call("pick", &inputs), DeadlineExceeded, "pick: it took over 5ms");

    gate.signal(1)?;
    model.set_timeout(None);
    assert!(matches!(model.call("pick", &inputs)?[..], [Value::F32(2.0)]));
    assert_eq!(outputs.tensor(0)?.to_vec::<f32>()?, [4.0; 1024]);
    Ok(())
}

fn stopped(model: &mut Model, function: &str, inputs: &[Value]) -> Result<Outputs> {
    let stopper = model.stopper();
    thread::scope(|scope| {
        let call = scope.spawn(|| model.call(function, inputs));
        while !call.is_finished() {
            stopper.stop();
            thread::sleep(Duration::from_millis(1));
        }
        call.join().unwrap()
    })
}

fn another_thread_stops_a_loop_or_a_wait(device: &Device) -> Result<()> {
    assert_fails(stopped(&mut load(device, ENDLESS)?, "spin", &[]), Cancelled, "it was stopped");

    let mut model = load(device, MODEL)?;
    let gate = Semaphore::new();
    let inputs = [gated::<4>(device, &gate)?, 0.into()];
    assert_fails(stopped(&mut model, "pick", &inputs), Cancelled, "it was stopped");

    gate.signal(1)?;
    model.stopper().stop();
    let inputs = [2, 100].map(|value: i32| tensor(device, &[], &[value]));
    assert_eq!(call::<i32>(&mut model, "triple_until", &inputs)?, [162], "a stop does not linger");
    Ok(())
}

fn calls_in_flight_are_bounded(device: &Device) -> Result<()> {
    let module = Module::new(MODEL)?;
    // SAFETY: the fixture is our own.
    let load = |calls| unsafe { module.loader(device).max_in_flight(calls).load() };
    assert_fails(load(0), InvalidArgument, "no call may be in flight");

    let mut model = load(2)?;
    let gates = [Semaphore::new(), Semaphore::new()];
    for gate in &gates {
        model.call("double", &[gated::<1024>(device, gate)?])?;
    }
    let x = [tensor(device, &[1024], &[3f32; 1024])];
    model.set_timeout(Some(SHORT));
    assert_fails(model.call("double", &x), DeadlineExceeded, "it took over");

    // A call that has failed is over too, and its failure is not the next one's.
    gates[0].fail(error!(DeadlineExceeded, "the input is late"));
    model.set_timeout(None);
    let third = model.call("double", &x)?;
    model.set_timeout(Some(SHORT));
    assert_fails(model.call("double", &x), DeadlineExceeded, "it took over");
    gates[1].signal(1)?;
    assert_eq!(third.tensor(0)?.to_vec::<f32>()?, [6.0; 1024]);
    Ok(())
}

fn a_call_that_timed_out_is_still_in_flight(device: &Device) -> Result<()> {
    // SAFETY: the fixture is our own.
    let mut model = unsafe { Module::new(MODEL)?.loader(device).max_in_flight(1).load() }?;
    model.set_timeout(Some(SHORT));
    let gate = Semaphore::new();
    let inputs = [gated::<4>(device, &gate)?, 0.into()];
    assert_fails(model.call("pick", &inputs), DeadlineExceeded, "it took over");
    let x = [tensor(device, &[1024], &[3f32; 1024])];
    assert_fails(model.call("double", &x), DeadlineExceeded, "it took over");
    gate.signal(1)?;
    model.set_timeout(None);
    assert_eq!(call::<f32>(&mut model, "double", &x)?, [6.0; 1024]);
    Ok(())
}

fn a_call_that_failed_is_in_flight_if_it_sent_work(device: &Device) -> Result<()> {
    type Closure = fn(&[Value]) -> Result<Vec<Value>>;
    let fails: Closure = |_| Err(error!(Aborted, "no"));
    let panics: Closure = |_| panic::resume_unwind(Box::new(()));
    let module = Module::new(include_bytes!("../fixtures/callbacks.vmfb"))?;
    for pass in [fails, panics] {
        let loader = module.loader(device).max_in_flight(1).function("host.pass", pass);
        let loader = loader.function("host.divide", |_| Ok(vec![0.into(), 0.into(), 0f32.into()]));
        // SAFETY: the fixture is our own.
        let mut model = unsafe { loader.load() }?;
        let gate = Semaphore::new();
        let divide = |model: &mut Model| model.call("divide", &[7.into(), 2.into()]);

        let refused = model.call("between_kernels", &[gated::<3>(device, &gate)?]);
        assert_fails(refused, InvalidArgument, "input 0 must be 4xf32");
        divide(&mut model)?;

        let x = [gated::<4>(device, &gate)?];
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| model.call("between_kernels", &x)));
        assert!(!matches!(outcome, Ok(Ok(_))));
        model.set_timeout(Some(SHORT));
        assert_fails(divide(&mut model), DeadlineExceeded, "it took over");
        gate.signal(1)?;
        model.set_timeout(None);
        divide(&mut model)?;
    }
    Ok(())
}
