//! What a closure may do.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use candle_core::{DType, Device, Tensor, bail};
use hal_candle::{Graphs, eagerly};

use super::{assert_error, assert_same_as_eager, assert_works, list, random, values};

list! {
    host_values_and_replaced_tensors_are_not_frozen,
    uploads_may_have_any_size,
    fills_and_copies_may_have_any_size_and_alignment,
    it_may_read_back_and_branch,
    work_before_an_error_or_a_panic_is_done,
    what_eager_refuses_fails_at_the_same_call,
    calls_nest,
    results_outlive_their_graphs,
    a_call_that_repeats_builds_and_patches_nothing,
}

fn host_values_and_replaced_tensors_are_not_frozen(device: &Device) -> Result<()> {
    assert_same_as_eager(device, |runner| {
        let (mut weights, mut cache) = (random(0, (8, 8), device)?, random(1, (1, 8), device)?);
        let mut results = Vec::new();
        for step in 1..70 {
            let next = random(step, (8, 8), device)?;
            results.push(runner.run(|| {
                let row = cache.narrow(0, step - 1, 1)?.matmul(&weights)?;
                weights = next;
                cache = Tensor::cat(&[&cache, &(row / step as f64)?.cos()?], 0)?;
                cache.matmul(&cache.t()?)
            })?);
        }
        Ok(results)
    })
    .map(drop)
}

fn uploads_may_have_any_size(device: &Device) -> Result<()> {
    assert_same_as_eager(device, |runner| {
        let upload = |len: usize| {
            let bytes = (0..len).map(|n| (n * 7 + len) as u8);
            Tensor::from_iter(bytes, device)?.maximum(9u8)
        };
        let lens = (1..600).chain([3583, 3584, 3585, 4096, 4097, 70_000, 3 << 20]);
        Ok(runner.run(|| lens.map(upload).collect())?)
    })
    .map(drop)
}

fn fills_and_copies_may_have_any_size_and_alignment(device: &Device) -> Result<()> {
    let source = Tensor::from_iter((0..5 << 20).map(|n: u32| (n % 251 + 1) as u8), device)?;
    assert_same_as_eager(device, |runner| {
        let mut results = Vec::new();
        for len in [1, 15, 16, 17, 255, 4096, 4112, 100_001, (4 << 20) + 1] {
            for start in [0, 1, 16] {
                results.push(runner.run(|| source.narrow(0, start, len)?.force_contiguous())?);
                // It is likely to get the memory of the copy that is dropped.
                runner.run(|| source.narrow(0, start, len)?.force_contiguous().map(drop))?;
                results.push(runner.run(|| Tensor::zeros(len, DType::U8, device))?);
            }
        }
        Ok(results)
    })
    .map(drop)
}

fn it_may_read_back_and_branch(device: &Device) -> Result<()> {
    let weights = random(1, (16, 16), device)?;
    assert_same_as_eager(device, |runner| {
        let step = |x: Tensor, _| match x.argmax(1)?.reshape(())?.to_scalar::<u32>()? % 2 {
            0 => x.matmul(&weights)?.sin(),
            _ => (x.matmul(&weights.t()?)? + x)?.tanh(),
        };
        Ok(vec![runner.run(|| (0..100).try_fold(random(2, (1, 16), device)?, step))?])
    })
    .map(drop)
}

fn work_before_an_error_or_a_panic_is_done(device: &Device) -> Result<()> {
    let mut graphs = Graphs::new(device)?;
    let total = Tensor::ones(1, DType::F32, device)?;
    let double = || total.slice_set(&(&total * 2.)?, 0, 0);
    assert_error(
        graphs.run(|| double().and_then::<(), _>(|()| bail!("not today"))),
        &["not today"],
    );
    assert_eq!(values(&total)?, [2.]);
    let panics = || graphs.run(|| double().map::<(), _>(|()| panic!("on purpose")));
    let panic = catch_unwind(AssertUnwindSafe(panics)).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
    assert_eq!(values(&total)?, [4.]);
    graphs.run(double)?;
    assert_eq!(values(&total)?, [8.]);
    assert_works(device)
}

/// On a GPU, candle launches an empty grid for an empty tensor, and cuBLAS refuses some shapes.
fn what_eager_refuses_fails_at_the_same_call(device: &Device) -> Result<()> {
    let x = random(1, (3, 4), device)?;
    let empty = |shape: (usize, usize)| Tensor::zeros(shape, DType::F32, device);
    let attempts: [&dyn Fn() -> candle_core::Result<Tensor>; 4] = [
        &|| empty((0, 4))?.exp(),
        &|| empty((3, 0))?.matmul(&empty((0, 4))?),
        &|| empty((0, 3))?.matmul(&x),
        &|| empty((if device.is_cuda() { 1 << 40 } else { 1 }, 1)),
    ];
    assert_same_as_eager(device, |runner| {
        let attempt = |it: &dyn Fn() -> candle_core::Result<Tensor>| {
            let before = x.exp()?;
            before * f64::from(1 + u8::from(it().is_ok()))
        };
        Ok(runner.run(|| attempts.into_iter().map(attempt).collect())?)
    })
    .map(drop)
}

fn calls_nest(device: &Device) -> Result<()> {
    let x = Tensor::new(&[2f32], device)?;
    let result = Graphs::new(device)?.run(|| {
        let x = x.sqr()?;
        let x = Graphs::new(device)?.run(|| &x + 1.)?.sqr()?;
        eagerly(|| &x - 5.)?.neg()
    })?;
    assert_eq!(values(&result)?, [-20.]);
    Ok(())
}

fn results_outlive_their_graphs(device: &Device) -> Result<()> {
    let x = Tensor::new(&[1f32, 2.], device)?;
    let make = |factor: u8| Graphs::new(device)?.run(|| (&x * f64::from(factor))?.neg());
    let [first, second, third] = [make(2)?, make(3)?, make(4)?];
    drop(first);
    let fourth = Graphs::new(device)?.run(move || second.sqr()?.sqr())?;
    assert_eq!([values(&third)?, values(&fourth)?], [[-4., -8.], [81., 1296.]]);
    Ok(())
}

fn a_call_that_repeats_builds_and_patches_nothing(device: &Device) -> Result<()> {
    let x = random(1, (16, 16), device)?;
    let sum = x.zeros_like()?;
    let forward = || {
        let last = (0..50).try_fold(x.clone(), |y, _| (y.matmul(&x)? + x.t()?)?.sin())?;
        sum.slice_set(&last, 0, 0)
    };
    forward()?; // It loads candle's modules.
    let mut graphs = Graphs::new(device)?;
    graphs.run(forward)?;
    let first = graphs.counters();
    graphs.run(forward)?;
    let second = graphs.counters();
    if device.is_cuda() {
        assert!(first.kernels > 150 && first.launches < 15 && first.eager.is_empty(), "{first}");
        assert_eq!((second.kernels, second.patched), (2 * first.kernels, 0), "{second}");
        assert_eq!(
            (second.built, second.products_captured),
            (first.built, first.products_captured)
        );
    } else {
        assert!(second.to_string().ends_with("2 eager (the device is not a CUDA device)"));
    }
    Ok(())
}
