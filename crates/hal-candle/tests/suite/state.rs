//! Tensors that a closure updates in place, and checking a replay.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use hal_candle::{Options, Recording, record};

use super::{assert_error, list, random, values};

list! {
    only_calls_update_state,
    eager_work_may_read_and_reset_state,
    state_must_be_contiguous,
    a_check_finds_state_that_was_not_declared,
    a_check_finds_a_value_from_the_host,
    a_check_finds_random_numbers,
}

/// A total that starts at 100, and a recording that adds its input's elements to it.
fn adder(device: &Device) -> Result<(Tensor, Recording<1, ()>)> {
    let total = Tensor::new(&[100f32], device)?;
    let kept = total.clone();
    let options = Options::new().state([&total]).shapes(4);
    let add = options.record(device, [&Tensor::new(&[7f32], device)?], move |[x]| {
        kept.slice_set(&(&kept + x.sum_keepdim(0)?)?, 0, 0)
    })?;
    Ok((total, add))
}

fn only_calls_update_state(device: &Device) -> Result<()> {
    let (total, mut add) = adder(device)?;
    let ones = |len| Tensor::ones(len, DType::F32, device);
    add.prepare([&ones(2)?])?;
    add.check([&ones(3)?])?;
    assert_eq!(values(&total)?, [100.]);
    // The last two have a shape that is new at first.
    for (len, expected) in [(1, 101.), (2, 103.), (3, 106.), (4, 110.), (4, 114.)] {
        add.call([&ones(len)?])?;
        assert_eq!(values(&total)?, [expected]);
    }
    Ok(())
}

fn eager_work_may_read_and_reset_state(device: &Device) -> Result<()> {
    let (total, mut add) = adder(device)?;
    let one = Tensor::new(&[1f32], device)?;
    for _ in 0..3 {
        add.call([&one])?;
        total.slice_set(&(&total * 2.)?, 0, 0)?;
    }
    assert_eq!(values(&total)?, [814.]);
    Ok(())
}

fn state_must_be_contiguous(device: &Device) -> Result<()> {
    let x = random(1, (2, 3), device)?;
    let recording = Options::new().state([&x, &x.t()?]).record(device, [], |[]| Ok(()));
    assert_error(recording, &["state 1", "contiguous"]);
    Ok(())
}

fn a_check_finds_state_that_was_not_declared(device: &Device) -> Result<()> {
    let count = Tensor::new(&[0f32], device)?;
    let mut tick = record(device, [], move |[]| {
        count.slice_set(&(&count + 1.)?, 0, 0).map(|()| count.clone())
    })?;
    assert_error(tick.check([]), &["element 0 of output 0", "Options::state"]);
    Ok(())
}

fn a_check_finds_a_value_from_the_host(device: &Device) -> Result<()> {
    let x = Tensor::new(&[0f32, 1.], device)?;
    let mut position = 0.;
    let mut forward = record(device, [&x], move |[x]| {
        position += 1.;
        Ok((x.clone(), (x * position)?))
    })?;
    assert_error(forward.check([&x]), &["element 1 of output 1", "values from the host"]);
    Ok(())
}

fn a_check_finds_random_numbers(device: &Device) -> Result<()> {
    let x = random(1, 64, device)?;
    let mut noise = record(device, [&x], |[x]| x.rand_like(0., 1.))?;
    assert_error(noise.check([&x]), &["random"]);
    Ok(())
}
