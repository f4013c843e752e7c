//! A pipeline on tokio: while one batch computes, the next uploads and the previous downloads.
//!
//! Each stage has a queue of its own, and each batch is a task that awaits its last stage. To see
//! the overlap, run it with `HAL_TRACE=pipeline.json` and open that in Perfetto.

use anyhow::Result;
use hal_core::{Array, CommandBuffer, Device, In, InOut, MemoryKind};
use tokio::task::JoinSet;

const BATCHES: usize = 6;
const N: usize = 1 << 22;

const ROUNDS: usize = 24;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let _trace = hal_trace::Trace::from_env()?;
    let device = cuda_hal::open(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let model = record_model(&device)?;

    let mut tasks = JoinSet::new();
    for batch in 1..=BATCHES {
        let host = device.allocate_in(MemoryKind::Pinned, N * size_of::<f32>())?.typed()?;
        host.map()?.fill(batch as f32);
        let (x, y) = (device.zeros(N)?, device.zeros(N)?);
        let job = process(model.clone(), host, x, y);
        tasks.spawn(async move { (batch, job.await) });
    }
    for (batch, host) in tasks.join_all().await {
        assert!(host?.map()?.iter().all(|&y| y == (ROUNDS * batch) as f32));
    }
    println!("{BATCHES} batches went through 3 queues");
    Ok(())
}

/// Replaces the values in `host` with the model's results.
async fn process(
    model: CommandBuffer,
    host: Array<f32>,
    x: Array<f32>,
    y: Array<f32>,
) -> Result<Array<f32>> {
    let [upload, compute, download] = [0, 1, 2].map(|index| host.buffer().device().queue(index));
    // None of these blocks: the GPU itself waits from one queue to the next.
    let uploaded = upload.copy(&host, &x).send()?;
    let computed = compute.submit(&model).bind([&x, &y]).after(&uploaded).send()?;
    let downloaded = download.copy(&y, &host).after(&computed).send()?;
    downloaded.await?;
    Ok(host)
}

/// `y = ROUNDS * x`, the slow way.
fn record_model(device: &Device) -> Result<CommandBuffer> {
    let saxpy = device.load(include_bytes!("../kernels/saxpy.ptx"))?.kernel("saxpy")?;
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

    let mut rec = device.record_reusable();
    let (x, y) = (rec.array_slot(N), rec.array_slot(N));
    rec.push_group("model")?;
    rec.fill(y, 0.0)?;
    for _ in 0..ROUNDS {
        rec.launch(&saxpy, (1.0, x, y, N as u32))?;
    }
    rec.pop_group()?;
    Ok(rec.finish()?)
}
