//! Your own kernel, from `kernels/saxpy.cu` to a result.
//!
//! ```sh
//! nvcc -ptx -arch=sm_75 saxpy.cu    # or -cubin, or -fatbin
//! cargo run --example own_kernel
//! ```

use hal_core::{In, InOut};

const N: u32 = 1000;

fn main() -> anyhow::Result<()> {
    let device = cuda_hal::open(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let executable = device.load(include_bytes!("../kernels/saxpy.ptx"))?;
    let saxpy = executable.kernel("saxpy")?;
    // The signature is checked against the PTX, and each launch against the bounds.
    // SAFETY: the kernel touches the first `n` elements of `x` and `y`, one in each thread.
    let saxpy = unsafe {
        saxpy.with_workgroup_size(256)?.declare::<(f32, In<f32>, InOut<f32>, u32)>(
            |(_, x, y, n)| {
                x.require([n])?;
                y.require([n])?;
                Ok([n.div_ceil(256), 1, 1])
            },
        )
    }?;

    let x = device.array(&Vec::from_iter((0..N).map(|i| i as f32)))?;
    let y = device.array(&[1.0; N as usize])?;
    device.queue(0).launch(&saxpy, (2.0, &x, &y, N)).send()?;

    assert_eq!(y.download()?, Vec::from_iter((0..N).map(|i| (2 * i + 1) as f32)));
    println!("y = 2x + 1 for {N} values, on {}", device.info().name);
    Ok(())
}
