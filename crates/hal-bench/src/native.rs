//! cuBLAS calls over buffers that change on every send.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use cuda_hal::sys::CUstream;
use cuda_hal::{NativeOp, RecordNative};
use cudarc::cublas::result::{set_stream, sgemm};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, sys};
use cudarc::driver::CudaContext;
use hal_core::{Buffer, Error};

use crate::measure::{compare, time, total};
use crate::raw_graph::Chain;
use crate::report::{Report, Target};
use crate::serving::{Adder, STEP, TURNS};
use crate::workload::Bench;

/// Every matrix is `N` by `N`.
const N: usize = 128;
const BYTES: usize = N * N * size_of::<f32>();
const WORKSPACE: usize = 32 << 20;

pub(crate) fn new_buffers(bench: &Bench, report: &mut Report) -> Result<()> {
    let device = &bench.device;
    let adder = Adder::new(bench)?;
    let stream = CudaContext::new(device.info().ordinal)?.default_stream();
    let blas = Arc::new(Mutex::new(CudaBlas::new(stream)?));
    let workspace = device.allocate(WORKSPACE)?;
    // No pair is used twice by one side, so that no cache of graphs can help.
    let pairs =
        |_| (0..total(TURNS)).map(|turn| Pair::new(bench, turn)).collect::<Result<Vec<_>>>();
    let our_pairs = pairs(())?;
    let raw_pairs = pairs(())?;
    let fixed = Pair::new(bench, 1)?;

    let record = || {
        let mut rec = device.record_reusable();
        let input = rec.slot(BYTES);
        let output = rec.slot(BYTES);
        let op = squaring(&blas);
        adder.record(&mut rec, STEP / 2)?;
        // The sum is an operand only to put the call in the chain.
        let operands = [input.read(), output.write(), workspace.write(), adder.sum().write()];
        // SAFETY: `square` reads the first and writes the next two.
        unsafe { rec.native("sgemm", &operands, op) }?;
        adder.record(&mut rec, STEP / 2)?;
        rec.finish()
    };
    let changing = record()?;
    let unchanged = record()?;
    let queue = device.queue(0);
    let send = |commands, pair: &Pair| {
        time(|| Ok(queue.submit(commands).bind([&pair.input, &pair.output]).send()?.wait()?))
    };

    let addresses = |pair: &Pair| -> Result<_> {
        Ok([pair.input.address()?, pair.output.address()?, workspace.address()?])
    };
    let mut chain = Chain::of(&bench.raw, &adder.raw_launches(STEP / 2))?;
    chain.push_captured(&|stream| square(&blas, addresses(&fixed)?, stream))?;
    chain.extend(&adder.raw_launches(STEP / 2))?;
    let graph = chain.finish()?;

    let mut ours = our_pairs.iter();
    let mut raws = raw_pairs.iter();
    let [ours, unchanged, raw] = compare(
        TURNS,
        [
            &mut || send(&changing, ours.next().unwrap_or(&fixed)),
            &mut || send(&unchanged, &fixed),
            &mut || {
                let addresses = addresses(raws.next().unwrap_or(&fixed))?;
                time(|| {
                    graph.set_captured(STEP / 2, &|stream| square(&blas, addresses, stream))?;
                    graph.replay(1)
                })
            },
        ],
    )?;
    our_pairs.iter().chain(&raw_pairs).chain([&fixed]).try_for_each(Pair::check)?;
    let work = "150 kernels and cuBLAS over new buffers";
    report.row(work, ours, "the unchanged replay", unchanged, Target::Within(1.25));
    report.row(work, ours, "raw capture and child update", raw, Target::None);
    adder.check(2 * total(TURNS) * STEP, total(TURNS) * STEP)
}

/// 30 calls, over a few pairs of buffers that take turns.
pub(crate) fn rotating(bench: &Bench, report: &mut Report) -> Result<()> {
    const CALLS: usize = 30;
    let (device, queue) = (&bench.device, bench.device.queue(0));
    let stream = CudaContext::new(device.info().ordinal)?.default_stream();
    let blas = Arc::new(Mutex::new(CudaBlas::new(stream)?));
    let workspace = device.allocate(WORKSPACE)?;
    for count in [9, 32] {
        let pairs = || (0..count).map(|index| Pair::new(bench, index)).collect::<Result<Vec<_>>>();
        let (ours, raws) = (pairs()?, pairs()?);
        let mut rec = device.record_reusable();
        let operands = [rec.slot(BYTES).read(), rec.slot(BYTES).write(), workspace.write()];
        // SAFETY: `square` reads the first and writes the next two.
        (0..CALLS).try_for_each(|_| unsafe { rec.native("sgemm", &operands, squaring(&blas)) })?;
        let commands = rec.finish()?;
        let graph = |pair: &Pair| {
            let addresses = [pair.input.address()?, pair.output.address()?, workspace.address()?];
            Chain::captured(&bench.raw, &|stream| {
                (0..CALLS).try_for_each(|_| square(&blas, addresses, stream))
            })?
            .finish()
        };
        let graphs = raws.iter().map(graph).collect::<Result<Vec<_>>>()?;
        let send =
            |pair: &Pair| queue.submit(&commands).bind([&pair.input, &pair.output]).send()?.wait();
        let [our_times, raw_times] = compare(
            20,
            [&mut || time(|| Ok(ours.iter().try_for_each(send)?)), &mut || {
                time(|| graphs.iter().try_for_each(|it| it.replay(1)))
            }],
        )?
        .map(|times| times.per(count));
        ours.iter().chain(&raws).try_for_each(Pair::check)?;
        let work = format!("30 cuBLAS calls over {count} rotating buffers");
        report.row(&work, our_times, "a raw graph for each", raw_times, Target::Within(1.1));
    }
    Ok(())
}

fn squaring(blas: &Arc<Mutex<CudaBlas>>) -> NativeOp {
    NativeOp::replayed(blas.clone(), |blas, call| {
        let addresses = std::array::from_fn(|index| call.operands()[index].address);
        square(blas, addresses, call.stream()).map_err(Error::other)
    })
}

/// A matrix with one small integer throughout, and room for its square.
struct Pair {
    value: f32,
    input: Buffer,
    output: Buffer,
}

impl Pair {
    fn new(bench: &Bench, index: usize) -> Result<Self> {
        let value = (1 + index % 100) as f32;
        let upload = |value| bench.device.upload(&vec![value; N * N]);
        Ok(Self { value, input: upload(value)?, output: upload(f32::NAN)? })
    }

    fn check(&self) -> Result<()> {
        let expected = N as f32 * self.value * self.value;
        ensure!(
            self.output.download::<f32>()?.iter().all(|&it| it == expected),
            "a product is wrong"
        );
        Ok(())
    }
}

fn square(
    blas: &Mutex<CudaBlas>,
    [input, output, workspace]: [u64; 3],
    stream: CUstream,
) -> Result<()> {
    let blas = blas.lock().unwrap_or_else(PoisonError::into_inner);
    let handle = *blas.handle();
    let a = input as _;
    let c = output as _;
    let n = N as i32;
    // SAFETY: the addresses are those of a `Pair` and of the workspace.
    unsafe {
        set_stream(handle, stream.cast())?;
        sys::cublasSetWorkspace_v2(handle, workspace as _, WORKSPACE).result()?;
        Ok(sgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &1.0, a, n, a, n, &0.0, c, n)?)
    }
}
