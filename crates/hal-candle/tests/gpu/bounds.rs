//! The limits that docs/candle.md states.

use anyhow::Result;
use candle_core::cuda::cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use candle_core::{DType, Device};
use models::language::{Model, Sizes};
use models::{Runner, random_ids, random_weights};

use crate::suite::{assert_same_as_eager, assert_same_bits, list, random};

list! {
    long_running_generation_of_4096_tokens,
    long_running_service_of_1000_prompts,
    more_sequences_of_kernels_than_the_cache_holds,
    memory_that_a_call_frees_is_reused_in_it,
}

/// What may be used beyond 1.25 times eager's peak, but for the graphs and cuBLAS's handle.
const ALLOWANCE: u64 = (320 + 32) << 20;

fn model(device: &Device) -> Result<Model> {
    let sizes = Sizes { layers: 2, vocabulary: 256, ..Sizes::QWEN3_600M };
    Model::load(&sizes.config("qwen3"), random_weights(DType::BF16, device))
}

fn long_running_generation_of_4096_tokens(device: &Device) -> Result<()> {
    assert_bounded(device, |runner| {
        let (mut model, prompt) = (model(device)?, random_ids(1, (1, 8), device)?);
        Ok(model.generate(runner, &prompt).take(4096).collect::<Result<_, _>>()?)
    })
}

fn long_running_service_of_1000_prompts(device: &Device) -> Result<()> {
    assert_bounded(device, |runner| {
        let (model, mut tokens) = (model(device)?, Vec::new());
        for n in 0..1000 {
            let (mut model, prompt) =
                (model.clone(), random_ids(1, (1, 1 + n * 377 % 1000), device)?);
            tokens.extend(model.generate(runner, &prompt).take(2).collect::<Result<Vec<_>, _>>()?);
        }
        Ok(tokens)
    })
}

fn more_sequences_of_kernels_than_the_cache_holds(device: &Device) -> Result<()> {
    let x = random(1, 64, device)?;
    let counters = assert_same_as_eager(device, |runner| {
        let chain = |bits: u32| {
            (0..11).try_fold(x.clone(), |y, n| if bits >> n & 1 == 1 { y.sin() } else { y + &x })
        };
        let calls =
            (0..1100).chain(0..10).map(|bits| runner.run(|| chain(bits << 1 | bits & 1)?.cos()));
        let short: Vec<_> = calls.collect::<Result<_, _>>()?;
        let mut rng = fastrand::Rng::with_seed(1);
        let long =
            runner.run(|| (0..4000).try_fold(x.clone(), |y, _| y.sin()? + chain(rng.u32(..))?))?;
        Ok([short, vec![long]].concat())
    })?;
    assert!(counters.built > 1024 && counters.cached_graphs <= 1024, "{counters:?}");
    assert!(counters.cached_kernels <= 32 * 1024, "{counters:?}");
    Ok(())
}

fn memory_that_a_call_frees_is_reused_in_it(device: &Device) -> Result<()> {
    for mebibytes in [20, 100] {
        assert_bounded(device, |runner| {
            let x = random(1, mebibytes << 18, device)?;
            let y = runner.run(|| (0..60).try_fold(x.clone(), |y, _| y.sin()))?;
            let part = x.narrow(0, 0, 99)?;
            assert_same_bits(&y.narrow(0, 0, 99)?, &(0..60).try_fold(part, |y, _| y.sin())?);
            Ok(Vec::new())
        })?;
    }
    Ok(())
}

fn assert_bounded(
    device: &Device,
    program: impl Fn(&mut Runner) -> Result<Vec<u32>>,
) -> Result<()> {
    let (expected, eager_peak) = with_peak(device, || program(&mut Runner(None)))?;
    let ((actual, counters), peak) = with_peak(device, || {
        let mut runner = Runner::deferred(device)?;
        Ok((program(&mut runner)?, runner.0.unwrap().counters()))
    })?;
    println!("{} MiB against {}: {counters:?}", peak >> 20, eager_peak >> 20);
    assert!(actual == expected);
    assert!(peak <= eager_peak / 4 * 5 + ALLOWANCE);
    assert!(counters.cached_graphs <= 1024 && counters.cached_kernels <= 32 * 1024);
    Ok(())
}

/// With the most memory that the driver's pool, where all tensors are, took meanwhile.
fn with_peak<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    let gpu = device.as_cuda_device()?.cuda_stream().context().cu_device();
    let (mut pool, mut before, mut peak) = (std::ptr::null_mut(), 0u64, 0u64);
    let (current, high) =
        (Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH);
    device.synchronize()?;
    // SAFETY: the pointers are to locals, and both attributes have eight bytes.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, gpu).result()?;
        sys::cuMemPoolGetAttribute(pool, current, (&raw mut before).cast()).result()?;
        sys::cuMemPoolSetAttribute(pool, high, (&raw mut peak).cast()).result()?;
        let result = work()?;
        device.synchronize()?;
        sys::cuMemPoolGetAttribute(pool, high, (&raw mut peak).cast()).result()?;
        let mut after = 0u64;
        sys::cuMemPoolGetAttribute(pool, current, (&raw mut after).cast()).result()?;
        assert_eq!(after, before, "it gives all its memory back");
        Ok((result, peak.saturating_sub(before)))
    }
}
