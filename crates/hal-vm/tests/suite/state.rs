//! Parameters, state between calls, and forks.

use std::thread;

use hal_core::ErrorKind::{Aborted, NotFound, OutOfRange};
use hal_core::{Device, MemoryKind, Result, Semaphore, error};
use hal_vm::{Model, Module, Parameters, Tensor};

use super::{assert_fails, call, safetensors, tensor};

super::tests![
    state_lasts_between_calls,
    state_that_a_failed_call_wrote_is_never_used,
    loading_reports_every_byte_of_weights,
    a_missing_or_short_parameter_is_named,
    a_fork_copies_state_and_then_keeps_its_own,
    forks_share_weights_and_run_at_once,
];

const SCALE: [f32; 4] = [1.0, 2.0, 3.0, 4.0];
const BIAS: [f32; 4] = [0.5, -0.5, 10.0, 0.0];

fn load_with(
    device: &Device,
    parameters: &Parameters,
    report: impl FnMut(u64, u64),
) -> Result<Model> {
    let module = Module::new(include_bytes!("../fixtures/state.vmfb"))?;
    // SAFETY: the fixture is our own, and the tests index only rows that exist.
    unsafe { module.loader(device).parameters(parameters).progress(report).load() }
}

fn load(device: &Device) -> Result<Model> {
    load_with(device, &safetensors("model", &[("scale", &SCALE), ("bias", &BIAS)])?, |_, _| {})
}

fn accumulate(model: &mut Model, x: f32) -> Result<Vec<f32>> {
    let x = tensor(model.queue().device(), &[4], &[x; 4]);
    call(model, "accumulate", &[x])
}

/// The total after `calls` whose inputs add up to `sum`.
fn total(calls: u8, sum: f32) -> Vec<f32> {
    SCALE.iter().zip(BIAS).map(|(scale, bias)| sum * scale + f32::from(calls) * bias).collect()
}

fn set_row(model: &mut Model, row: i32, value: f32) -> Result<()> {
    let values = tensor(model.queue().device(), &[1, 4], &[value; 4]);
    model.call("set_row", &[values, row.into()]).map(drop)
}

fn doubled_rows(model: &mut Model) -> Result<Vec<f32>> {
    Ok(call(model, "doubled_rows", &[])?.into_iter().step_by(4).collect())
}

fn state_lasts_between_calls(device: &Device) -> Result<()> {
    let mut model = load(device)?;
    assert_eq!(accumulate(&mut model, 1.0)?, total(1, 1.0));
    assert_eq!(accumulate(&mut model, 7.0)?, total(2, 8.0));
    set_row(&mut model, 2, 5.0)?;
    set_row(&mut model, 0, 3.0)?;
    assert_eq!(doubled_rows(&mut model)?, [6.0, 0.0, 10.0]);
    Ok(())
}

fn state_that_a_failed_call_wrote_is_never_used(device: &Device) -> Result<()> {
    let (mut model, gate) = (load(device)?, Semaphore::new());
    assert!(model.call("accumulate", &[tensor(device, &[3], &[1f32; 3])]).is_err());
    assert_eq!(accumulate(&mut model, 1.0)?, total(1, 1.0), "a refused call changes nothing");

    let x = Tensor::from_slice(device, &[4], &[1f32; 4])?.after(&gate.at(1));
    model.call("accumulate", &[x.into()])?;
    gate.fail(error!(Aborted, "no input"));
    assert_fails(doubled_rows(&mut model), Aborted, "no input");
    assert_fails(accumulate(&mut model, 1.0), Aborted, "no input");
    assert_fails(model.fork(&device.queue(1)), Aborted, "no input");
    Ok(())
}

fn loading_reports_every_byte_of_weights(device: &Device) -> Result<()> {
    let (parameters, mut reports) =
        (safetensors("model", &[("scale", &SCALE), ("bias", &BIAS)])?, vec![]);
    load_with(device, &parameters, |done, total| reports.push((done, total)))?;
    assert_eq!(reports, [(16, 32), (32, 32)]);
    Ok(())
}

fn a_missing_or_short_parameter_is_named(device: &Device) -> Result<()> {
    let load = |parameters| load_with(device, &parameters, |_, _| {});
    assert_fails(load(Parameters::new()), NotFound, "no parameter file was given");
    assert_fails(load(safetensors("model", &[("scale", &SCALE)])?), NotFound, r#""bias""#);
    let short = safetensors("model", &[("scale", &SCALE[..3]), ("bias", &BIAS)])?;
    assert_fails(
        load(short),
        OutOfRange,
        r#""scale" has 12 bytes of F32 [3], but the module reads 16"#,
    );
    Ok(())
}

fn a_fork_copies_state_and_then_keeps_its_own(device: &Device) -> Result<()> {
    let mut parent = load(device)?;
    accumulate(&mut parent, 1.0)?;
    set_row(&mut parent, 0, 3.0)?;
    let mut child = parent.fork(&device.queue(1))?;
    set_row(&mut parent, 1, 4.0)?;
    set_row(&mut child, 2, 5.0)?;
    assert_eq!(accumulate(&mut parent, 10.0)?, total(2, 11.0));
    assert_eq!(doubled_rows(&mut parent)?, [6.0, 8.0, 0.0]);
    drop(parent);
    assert_eq!(accumulate(&mut child, 100.0)?, total(2, 101.0));
    assert_eq!(doubled_rows(&mut child)?, [6.0, 0.0, 10.0]);
    Ok(())
}

fn forks_share_weights_and_run_at_once(device: &Device) -> Result<()> {
    let allocations = || device.memory_stats(MemoryKind::Device).allocations;
    let model = load(device)?;
    let before = allocations();
    let forks = (0..6).map(|queue| model.fork(&device.queue(queue))).collect::<Result<Vec<_>>>()?;
    assert_eq!(allocations() - before, 6, "each fork has one allocation, for its variables");
    thread::scope(|scope| {
        for (x, mut fork) in (1u8..).map(f32::from).zip(forks) {
            scope.spawn(move || {
                for calls in 1..=50 {
                    assert_eq!(accumulate(&mut fork, x), Ok(total(calls, f32::from(calls) * x)));
                }
            });
        }
    });
    Ok(())
}
