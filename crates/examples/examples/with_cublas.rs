//! A dense layer in one graph: our kernel, cuBLAS's GEMM, and our kernel again.
//!
//! It is recorded once, and replayed with other inputs and batch sizes. cuBLAS chooses other kernels
//! as the batch grows, so each size is checked against eager cuBLAS and against the host.

use anyhow::Result;
use cuda_hal::{NativeCall, NativeOp, RecordNative};
use cudarc::cublas::result::{CublasError, set_stream, sgemm};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, sys};
use cudarc::driver::CudaContext;
use hal_core::{Array, CommandBuffer, Device, Error, GridOnly, In, InOut, Out, Recorder, Variable};

/// The length of a row. Matrices are in row-major order.
const N: usize = 1024;
const MAX_ROWS: usize = 64;
const MEAN: f32 = 3.0;

fn main() -> Result<()> {
    let _trace = hal_trace::Trace::from_env()?;
    let device = cuda_hal::open(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let weights = device.array(&matrix(N, 0))?;
    let replayed = layer(&device, device.record_reusable(), &weights)?;
    // A command buffer that is not reusable runs on a stream, and so calls cuBLAS each time.
    let eager = layer(&device, device.record(), &weights)?;

    let inputs = [device.array(&matrix(MAX_ROWS, 1))?, device.array(&matrix(MAX_ROWS, 2))?];
    let expected = [1, 2].map(|seed| on_the_host(&matrix(MAX_ROWS, seed), &matrix(N, 0)));
    let output = device.zeros::<f32>(MAX_ROWS * N)?;
    let (queue, sizes) = (device.queue(0), 1..=MAX_ROWS);
    for (step, batch) in sizes.clone().chain(sizes.rev()).cycle().take(6 * MAX_ROWS).enumerate() {
        for (commands, rows) in [&replayed, &eager] {
            queue.fill(&output, f32::NAN).send()?;
            queue
                .submit(commands)
                .bind([&inputs[step % 2], &output])
                .set(*rows, batch as u32)
                .send()?;
            let found = output.slice(..batch * N)?.download()?;
            assert!(found == expected[step % 2][..batch * N], "a batch of {batch} is wrong");
        }
    }
    println!("every batch from 1 to {MAX_ROWS} is right, with {:?}", replayed.0.stats());
    Ok(())
}

/// The layer from one slot to another, and the variable for how many rows it computes.
fn layer(
    device: &Device,
    mut rec: Recorder,
    weights: &Array<f32>,
) -> Result<(CommandBuffer, Variable<u32>)> {
    let executable = device.load(include_bytes!("../kernels/layer.ptx"))?;
    let kernel = |name| executable.kernel(name)?.with_workgroup_size(N as u32);
    // SAFETY: in both, a workgroup touches one row of each array.
    let (center, relu) = unsafe {
        let center = kernel("center")?.declare::<(In<f32>, f32, Out<f32>, GridOnly<u32>)>(
            |(x, _, y, rows)| {
                x.require([rows, N as u32])?;
                y.require([rows, N as u32]).map(|()| [rows, 1, 1])
            },
        )?;
        let relu = kernel("relu")?.declare::<(InOut<f32>, GridOnly<u32>)>(|(x, rows)| {
            x.require([rows, N as u32]).map(|()| [rows, 1, 1])
        })?;
        (center, relu)
    };

    let (input, output) = (rec.array_slot(MAX_ROWS * N), rec.array_slot(MAX_ROWS * N));
    let (centered, workspace) = (rec.array_scratch(MAX_ROWS * N), rec.scratch(32 << 20));
    let rows = rec.variable_in(1..=MAX_ROWS as u32);
    let blas = CudaBlas::new(CudaContext::new(device.info().ordinal)?.default_stream())?;
    let gemm = NativeOp::replayed(blas, move |blas, call| {
        gemm(blas, call, call.get(rows)?).map_err(Error::other)
    });

    rec.launch(&center, (input, MEAN, centered, rows))?;
    let operands =
        [centered.read(), weights.read(), output.overwrite(), workspace.write(), rows.read()];
    // SAFETY: `gemm` touches only its operands, which have room for the most rows.
    unsafe { rec.native("sgemm", &operands, gemm) }?;
    rec.launch(&relu, (output, rows))?;
    Ok((rec.finish()?, rows))
}

/// Enqueues `c = a * b`, for so many `rows` of `a`.
fn gemm(blas: &CudaBlas, call: &NativeCall<'_>, rows: u32) -> Result<(), CublasError> {
    let [a, b, c, workspace] = std::array::from_fn(|index| call.operands()[index]);
    let (a, b, c) = (a.address as _, b.address as _, c.address as _);
    let (handle, n, rows) = (*blas.handle(), N as i32, rows as i32);
    // SAFETY: the stream and the operands are valid for work that is enqueued now.
    unsafe {
        set_stream(handle, call.stream().cast())?;
        // Without a workspace, cuBLAS would put allocations into the graph.
        sys::cublasSetWorkspace_v2(handle, workspace.address as _, workspace.len).result()?;
        // It is column-major, so the factors trade places.
        sgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, rows, n, &1.0, b, n, a, n, &0.0, c, n)
    }
}

/// Small integers, whose sums are exact in any order.
fn matrix(rows: usize, seed: usize) -> Vec<f32> {
    (0..rows * N).map(|i| ((i * i + seed * i) % 1009 % 9) as f32 - 1.0).collect()
}

fn on_the_host(input: &[f32], weights: &[f32]) -> Vec<f32> {
    let term = |i: usize, k: usize| (input[i / N * N + k] - MEAN) * weights[k * N + i % N];
    (0..input.len()).map(|i| (0..N).map(|k| term(i, k)).sum::<f32>().max(0.0)).collect()
}
