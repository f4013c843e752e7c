//! Heat on a plate, by Jacobi's method, on `cuda` or `cpu`. The device tests for convergence.
//!
//! Each sweep reads its grid from a buffer. Once a sweep changes little enough, a kernel empties
//! that grid, and the remaining sweeps run nothing. The host looks only at every hundredth step.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use hal_core::{Device, InOut, Kernel, Registry, args};

/// Cells along each side, the fixed edges included.
const N: usize = 32;
const INNER: u32 = N as u32 - 2;
const TOLERANCE: f32 = 1e-6;

// `struct Progress` of `kernels/jacobi.cu`, as five `u32`s.
const ROWS: usize = 0;
const STEPS: usize = 3;
const CHANGE: usize = 4;

fn main() -> Result<()> {
    let _trace = hal_trace::Trace::from_env()?;
    let registry = Registry::new([cuda_hal::driver(), cpu_hal::driver()]);
    let uri = std::env::args().nth(1);
    let device = uri.map_or_else(|| registry.open_default(), |uri| registry.open(&uri))?;
    let on_gpu = device.info().driver == "cuda";
    let (sweep, judge) = if on_gpu { cuda_kernels(&device) } else { cpu_kernels(&device) }?;

    let is_edge = |i: usize| [i % N, i / N].iter().any(|&at| at == 0 || at == N - 1);
    let start = Vec::from_iter((0..N * N).map(|i| if is_edge(i) { exact(i) } else { 0.0 }));
    let plates = [device.array(&start)?, device.array(&start)?];
    let progress = device.array(&[INNER, 1, 1, 0, 0])?;
    let change = progress.slice(CHANGE..)?;
    // SAFETY: its one thread touches one `Progress`.
    let judge =
        unsafe { judge.declare::<(InOut<u32>, f32)>(|(it, _)| it.require([5]).map(|()| [1; 3])) }?;

    let mut rec = device.record_reusable();
    for step in 0..100 {
        let (from, to) = (&plates[step % 2], &plates[1 - step % 2]);
        // SAFETY: the grid is the plate's inner rows or nothing, and the arguments are as declared.
        unsafe {
            rec.dispatch_indirect(&sweep, &progress, args![from.read(), to, change, N as u32])
        }?;
        rec.launch(&judge, (&progress, TOLERANCE))?;
    }
    let hundred_steps = rec.finish()?;

    for _ in 0..100 {
        device.queue(0).submit(&hundred_steps).send()?.wait()?;
        let progress = progress.download()?;
        if progress[ROWS] == 0 {
            let steps = progress[STEPS] as usize;
            let plate = plates[steps % 2].download()?;
            let error = (0..N * N).map(|i| (plate[i] - exact(i)).abs()).fold(0.0, f32::max);
            assert!(plate.iter().all(|heat| heat.is_finite()) && error < 1e-3, "off by {error}");
            println!("converged in {steps} steps on {}, within {error:.1e}", device.info().name);
            return Ok(());
        }
    }
    bail!("no convergence in 10,000 steps")
}

/// `x * y` solves Laplace's equation, so with these edges it is the answer everywhere.
fn exact(cell: usize) -> f32 {
    (cell % N * (cell / N)) as f32 / (N * N) as f32
}

fn cuda_kernels(device: &Device) -> Result<(Kernel, Kernel)> {
    let executable = device.load(include_bytes!("../kernels/jacobi.ptx"))?;
    let sweep = executable.kernel("sweep")?.with_workgroup_size(INNER)?;
    Ok((sweep, executable.kernel("judge")?.with_workgroup_size(1)?))
}

/// The same as closures.
fn cpu_kernels(device: &Device) -> Result<(Kernel, Kernel)> {
    let sweep = cpu_hal::kernel(device, "sweep", |group| {
        let (from, to) = (group.buffer::<f32>(0)?, group.buffer::<f32>(1)?);
        let (change, row) = (&group.atomics(2)?[0], group.index() + 1);
        for i in row * N + 1..row * N + N - 1 {
            let mean =
                [i - 1, i + 1, i - N, i + N].map(|i| from[i].get()).iter().sum::<f32>() / 4.0;
            to[i].set(mean);
            change.fetch_max((mean - from[i].get()).abs().to_bits(), Relaxed);
        }
        Ok(())
    })?;
    let judge = cpu_hal::kernel(device, "judge", |group| {
        let progress = group.buffer::<u32>(0)?;
        if progress[ROWS].get() > 0 {
            if f32::from_bits(progress[CHANGE].take()) < group.value(1)? {
                progress[ROWS].set(0);
            }
            progress[STEPS].update(|steps| steps + 1);
        }
        Ok(())
    })?;
    Ok((sweep, judge))
}
