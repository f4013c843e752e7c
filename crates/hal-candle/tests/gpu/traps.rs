//! What goes wrong when candle is captured by hand. Each ends in the right result or a clear error.

use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor, cuda::set_force_dmmv};
use candle_core::{DType, Device, Module, Tensor};
use candle_transformers::models::bert::BertModel;
use candle_transformers::models::llama::{Cache, Llama};
use hal_candle::{Options, record};
use models::{bert, llama, random_ids, random_weights};

use crate::suite::{assert_error, assert_same_bits, assert_works, list, random, values};

list! {
    uploads_and_layouts_outlive_their_host_memory,
    reading_back_is_refused,
    synchronizing_is_refused,
    another_thread_that_synchronizes_the_gpu_fails_the_capture,
    an_upload_that_is_large_or_changes_is_refused,
    outputs_that_change_shape_are_refused,
    keeping_a_new_tensor_is_refused,
    dropping_an_older_tensor_is_refused,
    a_closure_that_kept_a_tensor_never_runs_again,
    a_closure_whose_capture_failed_never_runs_again,
    stock_llama_is_refused,
    a_recording_inside_another_is_refused,
    a_stream_that_threads_share_is_refused,
    event_tracking_is_off_for_the_capture_alone,
    another_threads_work_is_not_captured,
    recordings_that_run_at_once_have_workspaces_of_their_own,
    quantized_products_are_refused_until_they_need_no_scratch,
    bert_in_f16_replays_what_it_gives_eagerly,
}

/// Checks that recording `forward` fails with all of `mentions`, and harms nothing.
#[track_caller]
fn assert_refused(
    device: &Device,
    mentions: &[&str],
    forward: impl FnMut([&Tensor; 1]) -> candle_core::Result<Tensor> + Send + 'static,
) -> Result<()> {
    assert_error(record(device, [&random(1, 4, device)?], forward), mentions);
    assert_works(device)
}

fn uploads_and_layouts_outlive_their_host_memory(device: &Device) -> Result<()> {
    let model = |[x]: [&Tensor; 1]| {
        let ramp = Tensor::arange(0f32, 1024., x.device())?.reshape((32, 32))?;
        x.t()?.broadcast_add(&ramp)?.sum(0)
    };
    let mut forward = record(device, [&random(0, (32, 32), device)?], model)?;
    for seed in 1..4 {
        let x = random(seed, (32, 32), device)?;
        assert_same_bits(&forward.call([&x])?, &model([&x])?);
    }
    Ok(())
}

fn reading_back_is_refused(device: &Device) -> Result<()> {
    let mentions = ["cannot record \"forward\"", "must not read a tensor back"];
    assert_refused(device, &mentions, |[x]| x * f64::from(x.to_vec1::<f32>()?[0]))?;
    assert_refused(device, &mentions, |[x]| x.to_device(&Device::Cpu))
}

fn synchronizing_is_refused(device: &Device) -> Result<()> {
    assert_refused(device, &["do not synchronize"], |[x]| {
        let y = x.exp()?;
        x.device().synchronize().map(|()| y)
    })
}

fn another_thread_that_synchronizes_the_gpu_fails_the_capture(device: &Device) -> Result<()> {
    assert_refused(device, &["let no other thread synchronize"], |[x]| {
        let context = x.device().as_cuda_device()?.cuda_stream().context().clone();
        _ = thread::spawn(move || context.synchronize()).join();
        x.exp()
    })
}

fn an_upload_that_is_large_or_changes_is_refused(device: &Device) -> Result<()> {
    assert_refused(device, &["over 4 KiB"], |[x]| Tensor::arange(0f32, 1025., x.device()))?;
    let mut position = 0u32;
    assert_refused(device, &["same data on every run"], move |[x]| {
        position += 1;
        Tensor::new(position, x.device())
    })
}

fn outputs_that_change_shape_are_refused(device: &Device) -> Result<()> {
    let mut len = 0;
    assert_refused(device, &["shapes must be fixed"], move |[x]| {
        len += 1;
        x.narrow(0, 0, len)
    })
}

fn keeping_a_new_tensor_is_refused(device: &Device) -> Result<()> {
    let mut history = Vec::new();
    assert_refused(device, &["must not keep a tensor", "outlives"], move |[x]| {
        history.push(x.exp()?);
        x.neg()
    })
}

fn dropping_an_older_tensor_is_refused(device: &Device) -> Result<()> {
    for drops_last in [false, true] {
        let mut older = vec![random(2, 4, device)?, random(3, 4, device)?];
        assert_refused(device, &["drop an older"], move |[x]| {
            let _held = older.pop().filter(|_| drops_last);
            x.neg()
        })?;
    }
    Ok(())
}

fn a_closure_that_kept_a_tensor_never_runs_again(device: &Device) -> Result<()> {
    let ones = |len| Tensor::ones(len, DType::F32, device);
    let mut history = Vec::new();
    let mut forward = Options::new().shapes(4).record(device, [&ones(1)?], move |[x]| {
        if x.elem_count() == 2 {
            history.push(x.exp()?);
        }
        x.neg()
    })?;
    assert_error(forward.call([&ones(2)?]), &["must not keep a tensor"]);
    assert_error(forward.call([&ones(3)?]), &["cannot run again"]);
    assert_eq!(values(&forward.call([&ones(1)?])?)?, [-1.]);
    drop(forward);
    assert_works(device)
}

fn a_closure_whose_capture_failed_never_runs_again(device: &Device) -> Result<()> {
    let ones = |len| Tensor::ones(len, DType::F32, device);
    let mut history = Vec::new();
    let mut forward = Options::new().shapes(4).record(device, [&ones(1)?], move |[x]| {
        if x.elem_count() == 2 {
            history.push(x.exp()?);
            x.to_vec1::<f32>()?;
        }
        x.neg()
    })?;
    assert_error(forward.call([&ones(2)?]), &["must not read a tensor back"]);
    assert_error(forward.call([&ones(3)?]), &["cannot run again"]);
    drop(forward);
    assert_works(device)
}

/// It grows its cache by `cat`.
fn stock_llama_is_refused(device: &Device) -> Result<()> {
    let config = llama::parse(&llama::tiny_config())?;
    let model = Llama::load(random_weights(DType::F32, device), &config)?;
    let mut cache = Cache::new(true, DType::F32, &config, device)?;
    let token = random_ids(1, (1, 1), device)?;
    let step = record(device, [&token], move |[token]| model.forward(token, 0, &mut cache));
    assert_error(step, &["the closure must"]);
    assert_works(device)
}

fn a_recording_inside_another_is_refused(device: &Device) -> Result<()> {
    let mut inner = record(device, [&random(1, 4, device)?], |[x]| x.neg())?;
    assert_refused(device, &["inside another"], move |[x]| inner.call([x]))?;
    assert_refused(device, &["inside another"], |[x]| {
        record(x.device(), [x], |[x]| x.neg())?.call([x])
    })
}

fn a_stream_that_threads_share_is_refused(_: &Device) -> Result<()> {
    let device = Device::new_cuda_with_stream(crate::ordinal()?)?;
    let x = random(1, 4, &device)?;
    assert_error(record(&device, [&x], |[x]| x.neg()), &["all threads share", "Device::new_cuda"]);
    Ok(())
}

fn event_tracking_is_off_for_the_capture_alone(_: &Device) -> Result<()> {
    let device = Device::new_cuda_with_stream(crate::ordinal()?)?;
    let weights = random(1, (64, 64), &device)?.tanh()?;
    let model = move |[x]: [&Tensor; 1]| x.matmul(&weights)?.t()?.gelu();
    // SAFETY: no other thread has the device.
    let options = unsafe { Options::new().with_stream_alone() };
    let mut forward = options.record(&device, [&random(2, (8, 64), &device)?], model.clone())?;
    assert!(device.as_cuda_device()?.is_event_tracking());
    for seed in 3..6 {
        let x = random(seed, (8, 64), &device)?;
        assert_same_bits(&forward.call([&x])?, &model([&x])?);
    }
    Ok(())
}

/// The other thread adds one to a total during each run of the closure.
fn another_threads_work_is_not_captured(device: &Device) -> Result<()> {
    let total = Tensor::zeros((1, 1), DType::F32, device)?;
    let one = Tensor::ones((1, 1), DType::F32, device)?;
    device.synchronize()?;
    let (ask, asked) = mpsc::channel::<mpsc::Sender<()>>();
    let shared = total.clone();
    let worker = thread::spawn(move || {
        for _done in asked {
            shared.slice_set(&(&shared + one.matmul(&one)?)?, 0, 0)?;
            values(&shared)?;
        }
        anyhow::Ok(())
    });
    let x = Tensor::new(&[[3f32]], device)?;
    let mut square = record(device, [&x], move |[x]| {
        let (done, is_done) = mpsc::channel();
        _ = ask.send(done);
        _ = is_done.recv();
        x.matmul(x)
    })?;
    for _ in 0..3 {
        assert_eq!(values(&square.call([&x])?)?, [9.]);
    }
    drop(square);
    worker.join().unwrap()?;
    assert_eq!(values(&total)?, [2.]);
    Ok(())
}

/// cuBLAS splits such long, thin products, and sums their parts in its workspace.
fn recordings_that_run_at_once_have_workspaces_of_their_own(device: &Device) -> Result<()> {
    let up = random(1, (64, 16384), device)?;
    let down = random(2, (64, 16384), device)?.t()?;
    let model = move |[x]: [&Tensor; 1]| {
        (0..20).try_fold(x.clone(), |x, _| x.matmul(&up)?.matmul(&down)?.sin())
    };
    let mut recordings = Vec::new();
    let mut cases = Vec::new();
    for seed in 0..4 {
        let x = random(seed, (32, 64), device)?;
        let options = Options::new().queue(&hal_candle::hal_device(device)?.queue(seed));
        recordings.push(options.record(device, [&x], model.clone())?);
        cases.push((model([&x])?, x));
    }
    for _ in 0..10 {
        cases.rotate_left(1);
        let calls = recordings.iter_mut().zip(&cases).map(|(it, (_, x))| it.send([x]));
        let calls = calls.collect::<Result<Vec<_>, _>>()?;
        let eager = model([&cases[0].1])?;
        for (call, (expected, _)) in calls.into_iter().zip(&cases) {
            assert_same_bits(&call.outputs()?, expected);
        }
        assert_same_bits(&eager, &cases[0].0);
    }
    Ok(())
}

fn quantized_products_are_refused_until_they_need_no_scratch(device: &Device) -> Result<()> {
    let weights = random(1, (64, 512), &Device::Cpu)?;
    let product =
        QMatMul::from_qtensor(QTensor::quantize_onto(&weights, GgmlDType::Q8_0, device)?)?;
    let model = move |[x]: [&Tensor; 1]| product.forward(x);
    for rows in [1, 32] {
        let x = random(2, (rows, 512), device)?;
        assert_error(record(device, [&x], model.clone()), &["quantized", "set_force_dmmv(true)"]);
        set_force_dmmv(true);
        let checked = record(device, [&x], model.clone()).and_then(|mut it| it.check([&x.sin()?]));
        set_force_dmmv(false);
        checked?;
    }
    Ok(())
}

/// That is NaN, since its mask overflows.
fn bert_in_f16_replays_what_it_gives_eagerly(device: &Device) -> Result<()> {
    let config = serde_json::from_value(bert::tiny_config())?;
    let model = BertModel::load(random_weights(DType::F16, device), &config)?;
    let inputs = bert::padded(&[1, 2, 3], 8, device)?;
    let mut embed =
        record(device, inputs.each_ref(), move |[ids, mask]| bert::embed(&model, ids, mask))?;
    Ok(embed.check(inputs.each_ref())?)
}
