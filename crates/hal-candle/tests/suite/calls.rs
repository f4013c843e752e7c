//! Inputs, outputs, shapes and errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var, bail};
use hal_candle::{Options, record};

use super::{assert_error, assert_same_bits, assert_works, list, random, values};

list! {
    several_inputs_give_several_outputs,
    a_later_call_leaves_earlier_results_alone,
    calls_are_ordered_with_eager_work,
    inputs_and_outputs_may_be_views,
    inputs_may_be_of_any_type_or_empty,
    results_have_no_gradients,
    the_closure_cannot_change_the_callers_input,
    a_wrong_input_is_named_and_nothing_is_lost,
    new_shapes_are_recorded_and_the_least_used_is_dropped,
    the_closure_runs_as_often_as_the_docs_say,
    calls_can_be_awaited_or_dropped,
    a_recording_moves_between_threads,
    the_closures_error_or_panic_reaches_the_caller,
    dropping_a_recording_drops_its_closure,
}

fn several_inputs_give_several_outputs(device: &Device) -> Result<()> {
    let model = |[x, y]: [&Tensor; 2]| Ok((x.matmul(y)?.tanh()?, x.sum(1)?, y.argmax(0)?));
    let inputs =
        |seed| anyhow::Ok([random(seed, (8, 16), device)?, random(!seed, (16, 4), device)?]);
    let mut forward = record(device, inputs(0)?.each_ref(), model)?;
    for seed in 1..4 {
        let inputs = inputs(seed)?;
        let actual: [Tensor; 3] = forward.call(inputs.each_ref())?.into();
        let expected: [Tensor; 3] = model(inputs.each_ref())?.into();
        actual.iter().zip(&expected).for_each(|(a, b)| assert_same_bits(a, b));
        forward.check(inputs.each_ref())?;
    }
    Ok(())
}

fn a_later_call_leaves_earlier_results_alone(device: &Device) -> Result<()> {
    let number = |n: u8| Tensor::new(f32::from(n), device);
    let mut forward = record(device, [&number(0)?], |[x]| Ok([x.clone(), x.sqr()?]))?;
    let results: Vec<_> = (1..9).map(|n| forward.call([&number(n)?])).collect::<Result<_, _>>()?;
    drop(forward);
    for (n, [same, square]) in (1u8..).zip(results) {
        assert_eq!([values(&same)?, values(&square)?], [[f32::from(n)], [f32::from(n * n)]]);
    }
    Ok(())
}

/// On a GPU each product is slow enough for work that did not wait to overtake it.
fn calls_are_ordered_with_eager_work(device: &Device) -> Result<()> {
    let side = if device.is_cuda() { 2048 } else { 16 };
    let weights = random(1, (side, side), device)?;
    let layer = move |[x]: [&Tensor; 1]| x.matmul(&weights)?.tanh();
    let start = random(2, (side, side), device)?;
    let mut forward = record(device, [&start], layer.clone())?;
    let mut actual = start.clone();
    for _ in 0..5 {
        actual = forward.call([&layer([&actual])?])?;
    }
    assert_same_bits(&actual, &(0..10).try_fold(start, |x, _| layer([&x]))?);
    Ok(())
}

fn inputs_and_outputs_may_be_views(device: &Device) -> Result<()> {
    let model =
        |[x]: [&Tensor; 1]| Ok(vec![x.exp()?.t()?, x.narrow(0, 1, 2)?, x.get(3)?.expand((2, 4))?]);
    let large = random(1, (9, 4), device)?;
    let square = large.narrow(0, 5, 4)?;
    let mut forward = record(device, [&square.t()?], model)?;
    for view in [square.clone(), square.t()?, large.get(1)?.expand((4, 4))?] {
        let outputs = forward.call([&view])?;
        assert!(outputs.len() == 3 && outputs.iter().all(Tensor::is_contiguous));
        outputs.iter().zip(&model([&view])?).for_each(|(a, b)| assert_same_bits(a, b));
    }
    Ok(())
}

fn inputs_may_be_of_any_type_or_empty(device: &Device) -> Result<()> {
    use DType::*;
    for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64] {
        let x = Tensor::new(&[1u8, 2, 3], &Device::Cpu)?.to_dtype(dtype)?.to_device(device)?;
        let empty = Tensor::zeros((0, 2), dtype, device)?;
        let echo = |inputs: [&Tensor; 2]| Ok(inputs.map(Tensor::clone));
        let [same, nothing] =
            record(device, [&x.zeros_like()?, &empty], echo)?.call([&x, &empty])?;
        assert_same_bits(&same, &x);
        assert_eq!(nothing.dims(), [0, 2]);
    }
    Ok(())
}

fn results_have_no_gradients(device: &Device) -> Result<()> {
    let weights = Var::new(&[2f32, 3.], device)?;
    let input = weights.sqr()?;
    let output = record(device, [&input], move |[x]| x * weights.as_tensor())?.call([&input])?;
    assert_eq!(values(&output)?, [8., 27.]);
    assert!(input.track_op() && !output.track_op());
    Ok(())
}

fn the_closure_cannot_change_the_callers_input(device: &Device) -> Result<()> {
    let x = Tensor::new(&[1f32, 2.], device)?;
    let mut forward = record(device, [&x], |[x]| x.slice_set(&x.neg()?, 0, 0).map(|()| x.clone()))?;
    assert_eq!(values(&forward.call([&x])?)?, [-1., -2.]);
    assert_eq!(values(&x)?, [1., 2.]);
    Ok(())
}

fn a_wrong_input_is_named_and_nothing_is_lost(device: &Device) -> Result<()> {
    let x = Tensor::new(&[1f32, 2.], device)?;
    let options = Options::new().name("sum").input_names(["ids", "mask"]);
    let mut sum = options.record(device, [&x, &x], |[a, b]| a + b)?;
    let shape = ["input 1 (\"mask\") of \"sum\"", "shape [2, 1]", "with [2]"];
    assert_error(sum.call([&x, &x.unsqueeze(1)?]), &shape);
    assert_error(sum.call([&x.to_dtype(DType::F64)?, &x]), &["input 0 (\"ids\")", "F64", "F32"]);
    if device.is_cuda() {
        assert_error(sum.call([&x, &x.to_device(&Device::Cpu)?]), &["\"mask\"", "is on Cpu"]);
    }
    assert_eq!(values(&sum.call([&x, &x])?)?, [2., 4.]);
    Ok(())
}

fn new_shapes_are_recorded_and_the_least_used_is_dropped(device: &Device) -> Result<()> {
    let model = |[x]: [&Tensor; 1]| x.matmul(&x.t()?)?.broadcast_add(&x.sum_all()?);
    let first = random(0, (1, 8), device)?;
    let mut forward = Options::new().shapes(2).record(device, [&first], model)?;
    let turns = [(2, [1, 2]), (1, [2, 1]), (3, [1, 3]), (3, [1, 3]), (2, [3, 2]), (3, [2, 3])];
    for (seed, (rows, kept)) in turns.into_iter().enumerate() {
        let x = random(seed, (rows, 8), device)?;
        assert_same_bits(&forward.call([&x])?, &model([&x])?);
        assert_eq!(forward.shapes().map(|[shape]| shape.dims()[0]).collect::<Vec<_>>(), kept);
    }
    // A shape that the closure refuses costs no recording its place.
    assert_error(forward.call([&first.flatten_all()?]), &["rank"]);
    assert_eq!(forward.shapes().count(), 2);
    forward.check([&first])?;
    assert_error(Options::new().shapes(0).record(device, [&first], model), &["at least one"]);
    Ok(())
}

fn the_closure_runs_as_often_as_the_docs_say(device: &Device) -> Result<()> {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let x = random(1, 4, device)?;
    let mut forward = record(device, [&x], move |[x]| {
        counter.fetch_add(1, Relaxed);
        x.neg()
    })?;
    let recording = runs.swap(0, Relaxed);
    forward.call([&x])?;
    let calling = runs.swap(0, Relaxed);
    forward.check([&x])?;
    let expected = if device.is_cuda() { [2, 0, 1] } else { [1, 1, 2] };
    assert_eq!([recording, calling, runs.load(Relaxed)], expected);
    Ok(())
}

fn calls_can_be_awaited_or_dropped(device: &Device) -> Result<()> {
    let x = Tensor::new(3f32, device)?;
    let mut square = record(device, [&x], |[x]| x.sqr())?;
    let mut negate = record(device, [&x], |[x]| x.neg())?;
    drop(square.send([&x.neg()?.exp()?])?);
    std::mem::forget(negate.send([&x.exp()?])?);
    let squared = square.send([&x])?;
    let negated = negate.send([&x])?.into_future();
    let negated = thread::scope(|it| it.spawn(|| values(&pollster::block_on(negated)?)).join());
    assert_eq!(negated.unwrap()?, [-3.]);
    assert_eq!(values(&pollster::block_on(squared)?)?, [9.]);
    Ok(())
}

/// The closure uploads, so the graph depends on a cache that candle keeps for each thread.
fn a_recording_moves_between_threads(device: &Device) -> Result<()> {
    let model = |[x]: [&Tensor; 1]| x + Tensor::new(&[10f32, 20.], x.device())?;
    let make = || record(device, [&Tensor::zeros(2, DType::F32, device)?], model);
    let mut forward = thread::scope(|scope| scope.spawn(make).join().unwrap())?;
    for n in [1f32, 2., 3.] {
        let _likely_reuse: Vec<_> = (0..64).map(|seed| random(seed, 2, device)).collect();
        let call = || values(&forward.call([&Tensor::new(&[n, n], device)?])?);
        assert_eq!(thread::scope(|scope| scope.spawn(call).join().unwrap())?, [10. + n, 20. + n]);
    }
    thread::spawn(move || drop(forward)).join().unwrap();
    assert_works(device)
}

fn the_closures_error_or_panic_reaches_the_caller(device: &Device) -> Result<()> {
    let x = random(1, 4, device)?;
    // On a GPU the second run is the capture.
    for bad_run in 1..=if device.is_cuda() { 2 } else { 1 } {
        let failing = |fail: fn() -> candle_core::Result<()>| {
            let mut runs = 0;
            record(device, [&x], move |[x]| {
                let y = x.exp()?;
                runs += 1;
                if runs == bad_run { fail().map(|()| y) } else { Ok(y) }
            })
        };
        assert_error(failing(|| bail!("not today")), &["not today"]);
        assert_works(device)?;
        let panic = catch_unwind(AssertUnwindSafe(|| failing(|| panic!("on purpose"))));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"on purpose"));
        assert_works(device)?;
    }
    Ok(())
}

fn dropping_a_recording_drops_its_closure(device: &Device) -> Result<()> {
    let weights = Arc::new(Tensor::new(&[2f32], device)?);
    let weak = Arc::downgrade(&weights);
    let x = Tensor::new(&[4f32], device)?;
    let mut forward = record(device, [&x], move |[x]| x * &*weights)?;
    let output = forward.call([&x])?;
    assert_eq!(weak.strong_count(), 1);
    drop(forward);
    assert_eq!(weak.strong_count(), 0);
    assert_eq!(values(&output)?, [8.]);
    Ok(())
}
