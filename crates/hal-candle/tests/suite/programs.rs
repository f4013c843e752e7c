//! Seeded random programs over a few tensors, which they read, replace and update in place.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::ops;
use fastrand::Rng;

use super::{assert_same_as_eager, list, random};

list! {
    random_programs_in_f32,
    random_programs_in_f16,
    random_programs_in_bf16,
    random_programs_in_f64,
}

const TENSORS: usize = 6;

fn random_programs_in_f32(device: &Device) -> Result<()> {
    programs(DType::F32, device)
}

fn random_programs_in_f16(device: &Device) -> Result<()> {
    programs(DType::F16, device)
}

/// candle's CPU has no product in `bf16`.
fn random_programs_in_bf16(device: &Device) -> Result<()> {
    programs(device.bf16_default_to_f32(), device)
}

fn random_programs_in_f64(device: &Device) -> Result<()> {
    programs(DType::F64, device)
}

/// Each program is called several times with other numbers and lengths, so that graphs are patched.
fn programs(dtype: DType, device: &Device) -> Result<()> {
    let count = if device.is_cuda() { 12 } else { 2 };
    assert_same_as_eager(device, |runner| {
        let mut results = Vec::new();
        for seed in 0..count {
            let mut numbers = Rng::with_seed(seed);
            let width = [8, 33, 64, 200][seed as usize % 4];
            let new = |n| random(n, (width, width), device)?.to_dtype(dtype);
            let mut tensors = (0..TENSORS).map(new).collect::<Result<Vec<_>, _>>()?;
            for _ in 0..5 {
                let mut program = Rng::with_seed(seed + 100 * dtype as u64);
                let steps = program.usize(1..150);
                runner.run(|| {
                    (0..steps).try_for_each(|_| step(&mut program, &mut numbers, &mut tensors))
                })?;
                // Eager work in between, which also drops a tensor of the call.
                results.push(Tensor::stack(&tensors, 0)?);
                tensors[0] = tensors[0].neg()?;
            }
        }
        Ok(results)
    })
    .map(drop)
}

/// All the tensors are square, and their values stay small.
fn step(program: &mut Rng, numbers: &mut Rng, tensors: &mut [Tensor]) -> candle_core::Result<()> {
    let mut pick = || tensors[program.usize(..TENSORS)].clone();
    let (a, b) = (pick(), pick());
    let (width, device, dtype) = (a.dim(0)?, a.device(), a.dtype());
    let (number, cut) = (numbers.f64(), numbers.usize(1..width));
    let result = match program.u8(..40) {
        0..4 => a.matmul(&b)?.sin()?,
        4..6 => a.narrow(0, 0, cut)?.t()?.matmul(&b.narrow(0, 0, cut)?)?.cos()?,
        6..10 => (a + b.t()?)?.sin()?,
        10..13 => a.affine(number, 0.5 - number)?,
        13..15 => ops::softmax_last_dim(&a)?,
        15..17 => a.broadcast_sub(&b.mean_keepdim(cut % 2)?)?.tanh()?,
        17..20 => Tensor::cat(&[a.narrow(1, 0, cut)?, b.narrow(1, cut, width - cut)?], 1)?,
        20..22 => a.narrow(0, 0, cut)?.pad_with_zeros(0, 0, width - cut)?,
        22..24 => a.gt(&b)?.where_cond(&a, &b.t()?)?,
        24..26 => {
            let rows = (0..width).map(|_| numbers.u32(..width as u32));
            a.index_select(&Tensor::from_iter(rows, device)?, 0)?
        }
        26..28 => a.gather(&b.to_dtype(DType::F32)?.arg_sort_last_dim(true)?, 1)?,
        28..30 => a.copy()?,
        30..32 => a.to_dtype(DType::F32)?.sqr()?.to_dtype(dtype)?,
        32..34 if dtype != DType::F64 => ops::rms_norm(&a, &b.get(cut)?, 1e-3)?.sin()?,
        32..34 => a.broadcast_mul(&b.get(cut)?)?,
        34..38 => return a.slice_set(&b.narrow(0, 0, cut)?.neg()?, 0, width - cut),
        38 => return a.narrow(0, cut, 1)?.zero_set(),
        _ => (&a * b.to_dtype(DType::F64)?.max_all()?.to_scalar::<f64>()?)?,
    };
    tensors[program.usize(..TENSORS)] = result.contiguous()?;
    Ok(())
}
