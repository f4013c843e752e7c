//! `record`, `call` and `send`.

use std::sync::Arc;
use std::thread;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use hal_candle::record;

use super::{assert_same_bits, assert_works, list, random, values};

list! {
    several_inputs_give_several_outputs,
    a_later_call_leaves_earlier_results_alone,
    calls_are_ordered_with_eager_work,
    inputs_and_outputs_may_be_views,
    inputs_may_be_of_any_type_or_empty,
    results_have_no_gradients,
    calls_can_be_awaited_or_dropped,
    a_recording_moves_between_threads,
    dropping_a_recording_drops_its_closure,
    only_a_call_runs_the_closure_and_it_may_have_any_shape,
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

fn calls_can_be_awaited_or_dropped(device: &Device) -> Result<()> {
    let x = Tensor::new(3f32, device)?;
    let mut square = record(device, [&x], |[x]| x.sqr())?;
    let mut negate = record(device, [&x], |[x]| x.neg())?;
    drop(square.send([&x.neg()?.exp()?])?);
    let squared = square.send([&x])?;
    let negated = negate.send([&x])?.into_future();
    let negated = thread::scope(|it| it.spawn(|| values(&pollster::block_on(negated)?)).join());
    assert_eq!(negated.unwrap()?, [-3.]);
    assert_eq!(values(&pollster::block_on(squared)?)?, [9.]);
    Ok(())
}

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

fn only_a_call_runs_the_closure_and_it_may_have_any_shape(device: &Device) -> Result<()> {
    let (total, mut runs) = (Tensor::zeros(1, DType::F32, device)?, 0.);
    let mut add = record(device, [&random(1, 9, device)?], move |[x]| {
        runs += 1.;
        total.slice_set(&((&total + x.sum_keepdim(0)?)? + runs)?, 0, 0)?;
        Ok(total.clone())
    })?;
    let first = add.call([&Tensor::new(&[10f32], device)?])?;
    let second = add.call([&Tensor::new(&[20f32, 30.], device)?])?;
    assert_eq!([values(&first)?, values(&second)?], [[11.], [63.]]);
    Ok(())
}
