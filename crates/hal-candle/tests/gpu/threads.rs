//! Other threads, beside a call and inside it.

use std::sync::Barrier;
use std::thread;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use hal_candle::Graphs;

use crate::suite::{assert_same_bits, assert_works, list, random, values};

list! {
    threads_defer_at_the_same_time,
    threads_that_are_made_to_run_eagerly_share_no_workspace,
    threads_may_be_the_first_to_use_a_module,
    a_thread_runs_eagerly_beside_calls,
    a_thread_waits_for_the_gpu_beside_calls,
    threads_may_exit_beside_calls,
    a_closure_may_wait_for_an_eager_thread,
    a_closure_may_wait_for_a_thread_that_waits_for_the_gpu,
    threads_may_seed_and_draw_from_one_device,
    a_tensor_that_a_listed_kernel_uses_may_be_dropped_elsewhere,
    results_may_be_dropped_elsewhere,
    graphs_move_between_threads_while_their_work_runs,
    a_stream_that_threads_share_runs_eagerly,
}

/// cuBLAS splits such long, thin products, and sums their parts in a workspace.
fn model(device: &Device) -> Result<impl Fn(&Tensor) -> candle_core::Result<Tensor> + Sync> {
    let (up, down) = (random(1, (64, 16384), device)?, random(2, (64, 16384), device)?.t()?);
    device.synchronize()?;
    Ok(move |x: &Tensor| (0..20).try_fold(x.clone(), |x, _| x.matmul(&up)?.matmul(&down)?.sin()))
}

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// cudarc can free memory only on a thread that has used the device.
fn drop_here(tensor: Tensor) {
    tensor.device().synchronize().unwrap();
}

fn threads_defer_at_the_same_time(device: &Device) -> Result<()> {
    let model = model(device)?;
    let expected: Vec<_> = (0..4).map(|seed| model(&random(seed, (32, 64), device)?)).collect();
    device.synchronize()?;
    thread::scope(|scope| {
        for (seed, expected) in expected.iter().enumerate() {
            let model = &model;
            scope.spawn(move || {
                let mut graphs = Graphs::new(device).unwrap();
                for _ in 0..10 {
                    let actual = graphs.run(|| model(&random(seed, (32, 64), device)?)).unwrap();
                    assert_same_bits(&actual, expected.as_ref().unwrap());
                }
            });
        }
    });
    Ok(())
}

/// Nothing is deferred while this thread waits for the GPU, which it does again and again.
fn threads_that_are_made_to_run_eagerly_share_no_workspace(device: &Device) -> Result<()> {
    let context = device.as_cuda_device()?.cuda_stream().context().clone();
    thread::scope(|scope| {
        let others = scope.spawn(|| threads_defer_at_the_same_time(device));
        while !others.is_finished() {
            context.synchronize()?;
        }
        others.join().unwrap()
    })
}

/// candle lets each of them load the module, and unloads all copies but one under its lock.
fn threads_may_be_the_first_to_use_a_module(device: &Device) -> Result<()> {
    let start = Barrier::new(4);
    let first_call = || {
        let (mut graphs, x) = (Graphs::new(device), Tensor::new(&[3f32], device));
        start.wait();
        let (graphs, x) = (graphs.as_mut().unwrap(), x.unwrap());
        let result = graphs.run(|| (x.sqr()? + &x)?.affine(2., 1.)?.sum_keepdim(0)).unwrap();
        assert_eq!(values(&result).unwrap(), [25.]);
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(first_call)));
    Ok(())
}

/// Makes calls on this thread for as long as `other` runs on another.
fn beside_calls(device: &Device, other: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let (model, x) = (model(device)?, random(3, (32, 64), device)?);
    let expected = model(&x)?;
    let mut graphs = Graphs::new(device)?;
    graphs.run(|| model(&x))?;
    thread::scope(|scope| {
        let other = scope.spawn(other);
        while !other.is_finished() {
            assert_same_bits(&graphs.run(|| model(&x))?, &expected);
        }
        other.join().unwrap()
    })
}

fn a_thread_runs_eagerly_beside_calls(device: &Device) -> Result<()> {
    let (model, x) = (model(device)?, random(4, (32, 64), device)?);
    let expected = model(&x)?;
    device.synchronize()?;
    beside_calls(device, || {
        for _ in 0..10 {
            assert_same_bits(&model(&x)?, &expected);
        }
        Ok(())
    })
}

/// Closing a device, seeding it and the legacy stream all wait for the whole GPU.
fn a_thread_waits_for_the_gpu_beside_calls(device: &Device) -> Result<()> {
    beside_calls(device, || {
        for seed in 0..5 {
            let own = Device::new_cuda(crate::ordinal()?)?;
            let draw = || own.set_seed(seed).and_then(|()| Tensor::randn(0f32, 1., 99, &own));
            assert_same_bits(&draw()?, &draw()?);
            let context = own.as_cuda_device()?.cuda_stream().context().clone();
            context.synchronize()?;
            let legacy = context.default_stream();
            assert_eq!(legacy.clone_dtoh(&legacy.clone_htod(&[seed])?)?, [seed]);
        }
        Ok(())
    })
}

/// Each leaves work on its stream, which the driver then destroys.
fn threads_may_exit_beside_calls(device: &Device) -> Result<()> {
    let (model, x) = (model(device)?, random(4, (32, 64), device)?);
    device.synchronize()?;
    beside_calls(device, || {
        Ok((0..100).try_for_each(|_| on_another_thread(|| model(&x).map(drop)))?)
    })
}

/// The other thread is the first to use its kernels, and cuBLAS's for that shape.
fn a_closure_may_wait_for_an_eager_thread(device: &Device) -> Result<()> {
    let x = Tensor::new(&[3f32], device)?;
    let result = Graphs::new(device)?.run(|| {
        let square = x.sqr()?;
        let sum = on_another_thread(|| {
            let ones = |shape: (usize, usize)| Tensor::ones(shape, DType::BF16, device);
            let product = ones((333, 128))?.matmul(&ones((128, 777))?)?;
            product.max_all()?.to_dtype(DType::F64)?.to_scalar::<f64>()
        })?;
        square + sum
    })?;
    assert_eq!(values(&result)?, [137.]);
    Ok(())
}

fn a_closure_may_wait_for_a_thread_that_waits_for_the_gpu(device: &Device) -> Result<()> {
    let draw = || device.set_seed(1).and_then(|()| Tensor::rand(0f32, 1., (), device)?.to_scalar());
    let number: f32 = draw()?;
    let x = Tensor::new(&[3f32], device)?;
    let mut graphs = Graphs::new(device)?;
    let result = graphs.run(|| {
        let square = x.sqr()?;
        assert_eq!(on_another_thread(draw)?, number);
        let fourth = square.sqr()?;
        on_another_thread(|| Device::new_cuda(crate::ordinal().unwrap()).map(drop))?;
        fourth.neg()
    })?;
    assert_eq!((values(&result)?, graphs.counters().kernels), (vec![-81.], 3));
    Ok(())
}

/// The other thread waits for the GPU while it holds candle's lock, which the closure wants.
fn threads_may_seed_and_draw_from_one_device(device: &Device) -> Result<()> {
    let draw = || Tensor::rand(0f32, 1., 64, device);
    let x = Tensor::new(&[3f32], device)?;
    let mut graphs = Graphs::new(device)?;
    thread::scope(|scope| {
        let seed = |seed| device.set_seed(seed).and_then(|()| draw().map(drop));
        let other = scope.spawn(move || (0..30).try_for_each(seed));
        while !other.is_finished() {
            let result = graphs.run(|| x.sqr()? + draw()?.floor()?.min_keepdim(0)?)?;
            assert_eq!(values(&result)?, [9.]);
        }
        Ok(other.join().unwrap()?)
    })
}

fn a_tensor_that_a_listed_kernel_uses_may_be_dropped_elsewhere(device: &Device) -> Result<()> {
    let mut graphs = Graphs::new(device)?;
    for len in [64, 1 << 20, 20 << 20] {
        let older = Tensor::full(2f32, len, device)?;
        device.synchronize()?;
        let result = graphs.run(|| {
            let newer = older.narrow(0, 8, 8)?.sqr()?;
            let result = newer.sqr()?;
            on_another_thread(|| {
                [older, newer].into_iter().for_each(drop_here);
                let _likely_reuse = [len, 8].map(|len| Tensor::zeros(len, DType::F32, device));
                device.synchronize()
            })?;
            Ok(result)
        })?;
        assert_eq!(values(&result)?, [16.; 8]);
    }
    assert_works(device)
}

/// The driver gives their addresses to tensors of other sizes, which a later call frees.
fn results_may_be_dropped_elsewhere(device: &Device) -> Result<()> {
    let mut graphs = Graphs::new(device)?;
    for round in 1..20u32 {
        let result = graphs.run(|| Tensor::full(round, 4096, device))?;
        device.synchronize()?;
        let small = on_another_thread(|| {
            drop_here(result);
            let small =
                (0..8u32).map(|n| Tensor::full(n, 128, device)).collect::<Result<Vec<_>, _>>();
            device.synchronize().and(small)
        })?;
        let [first, kept @ ..] = <[Tensor; 8]>::try_from(small).unwrap();
        graphs.run(|| {
            drop(first);
            Ok(())
        })?;
        graphs.run(|| Tensor::full(99u32, 4096, device)?.sum_all())?;
        for (n, kept) in (1u32..).zip(kept) {
            assert_eq!(kept.to_vec1::<u32>()?, [n; 128]);
        }
    }
    Ok(())
}

fn graphs_move_between_threads_while_their_work_runs(device: &Device) -> Result<()> {
    let model = model(device)?;
    let inputs = [random(3, (32, 64), device)?, random(4, (32, 64), device)?];
    let expected = [model(&inputs[0])?, model(&inputs[1])?];
    let mut graphs = Graphs::new(device)?;
    device.synchronize()?;
    for _ in 0..5 {
        let here = graphs.run(|| model(&inputs[0]))?;
        on_another_thread(|| {
            assert_same_bits(&graphs.run(|| model(&inputs[1])).unwrap(), &expected[1]);
        });
        assert_same_bits(&here, &expected[0]);
    }
    on_another_thread(|| drop(graphs));
    assert_works(device)
}

fn a_stream_that_threads_share_runs_eagerly(_: &Device) -> Result<()> {
    let device = Device::new_cuda_with_stream(crate::ordinal()?)?;
    let mut graphs = Graphs::new(&device)?;
    assert_eq!(values(&graphs.run(|| Tensor::new(&[3f32], &device)?.sqr())?)?, [9.]);
    assert!(graphs.counters().to_string().contains("1 eager (all threads share"));
    Ok(())
}
