//! Beside cudarc: one context, memory and streams lent both ways, and no copies between the two.

use std::mem::ManuallyDrop;

use anyhow::Result;
use cuda_hal::{Context, NativeOp, RecordNative, interop};
use cudarc::driver::{CudaContext, DevicePtr};
use hal_core::{Error, In, InOut};

const N: usize = 1 << 20;

fn main() -> Result<()> {
    let device = cuda_hal::open(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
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
    let queue = device.queue(0);

    // Both libraries use the GPU's primary context, so there is nothing to hand over.
    let context = CudaContext::new(device.info().ordinal)?;
    assert_eq!(context.cu_ctx().cast(), Context::of(&device)?.raw());
    let stream = context.new_stream()?;

    // Their memory becomes a buffer, which owns it from here on, and their stream a timepoint.
    let theirs = stream.clone_htod(&Vec::from_iter((0..N).map(|i| i as f32)))?;
    let address = theirs.device_ptr(&stream).0;
    // SAFETY: the slice is `4 * N` bytes on this GPU, and nothing else has it.
    let x = unsafe { device.import_device(address, 4 * N, theirs) }?.typed::<f32>()?;
    // SAFETY: the stream is live, and of the same context.
    let uploaded = unsafe { interop::import_stream(&queue, stream.cu_stream().cast()) }?;

    let y = device.array(&vec![1.0f32; N])?;
    let arguments = (2.0, &x, &y, N as u32);
    let computed = queue.launch(&saxpy, arguments).after(&uploaded).send()?;

    // Our timepoint goes back to their stream, and our buffer becomes a slice that they never free.
    // SAFETY: the stream is live, and `y` outlives the slice.
    let mut lent = unsafe {
        interop::export_to_stream(&queue, &computed, stream.cu_stream().cast())?;
        ManuallyDrop::new(stream.upgrade_device_ptr::<f32>(y.buffer().address()?, N))
    };
    assert_eq!(stream.clone_dtoh(&*lent)?, Vec::from_iter((0..N).map(|i| (2 * i + 1) as f32)));

    // Events work like streams. They clear `y`, and then we run the kernel again.
    stream.memset_zeros(&mut *lent)?;
    let event = stream.record_event(None)?;
    // SAFETY: the event is live.
    let cleared = unsafe { interop::import_event(&queue, event.cu_event().cast()) }?;

    // Our stream is lent for the length of a native operation, in which they copy `y` to `x`.
    let copy = NativeOp::new(move |call| {
        let (from, to) = (call.operands()[0], call.operands()[1]);
        // SAFETY: the stream and the operands are valid for work that is enqueued now.
        let copied = unsafe {
            let stream = call.stream().cast();
            cudarc::driver::result::memcpy_dtod_async(to.address, from.address, to.len, stream)
        };
        copied.map_err(Error::other)
    });
    let mut rec = device.record();
    rec.launch(&saxpy, arguments)?;
    // SAFETY: the copy touches its operands, on the stream that it is given.
    unsafe { rec.native("cudarc copy", &[y.read(), x.overwrite()], copy) }?;
    let copied = queue.submit(&rec.finish()?).after(&cleared).send()?;

    // SAFETY: the event is live, and of the same context.
    unsafe { interop::export_to_event(&queue, &copied, event.cu_event().cast()) }?;
    event.synchronize()?;
    copied.wait()?; // The event tells that the work has run, and this that it succeeded.
    assert_eq!(x.download()?, Vec::from_iter((0..N).map(|i| (2 * i) as f32)));
    println!("shared a context, memory, streams and events with cudarc");
    Ok(())
}
