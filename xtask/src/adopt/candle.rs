//! The program of a fresh project that records a candle model, which runs eagerly on the CPU.

use candle_core::{Device, Tensor};

fn main() -> candle_core::Result<()> {
    let x = Tensor::new(&[-2f32, 3.0], &Device::Cpu)?;
    let mut forward = hal_candle::record(&Device::Cpu, [&x], |[x]| x.sqr())?;
    assert_eq!(forward.call([&x])?.to_vec1::<f32>()?, [4.0, 9.0]);
    println!("ran, and recorded a forward pass");
    Ok(())
}
