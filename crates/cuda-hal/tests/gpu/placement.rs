//! Where a queue's kernels really run.

use std::sync::mpsc;

use cuda_hal::{NativeOp, RecordNative};
use hal_core::{Device, Kernel, Priority, Queue, QueueOptions, Result, args};

use super::support::{assert_works, tests};

tests! {
    Hopper: partitions_keep_to_their_own_multiprocessors,
    Hopper: a_cooperative_grid_that_is_too_large_for_its_partition_fails,
    AnyGpu: a_priority_reaches_the_stream,
}

/// Marks the word of the multiprocessor that it runs on.
const MARK: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry mark(.param .u64 seen) {
    .reg .b32 sm;
    .reg .b64 word;
    ld.param.u64 word, [seen];
    mov.u32 sm, %smid;
    mad.wide.u32 word, sm, 4, word;
    st.global.u32 [word], 1;
    nanosleep.u32 5000;
    ret;
}";

fn mark(device: &Device) -> Result<Kernel> {
    device.load(MARK.as_bytes())?.kernel("mark")?.with_workgroup_size(128)
}

/// The multiprocessors that `queue` uses for independent kernels, before and after re-pointing.
fn used_by(queue: &Queue) -> Result<Vec<usize>> {
    let (device, mark) = (queue.device(), mark(queue.device())?);
    let mut rec = device.record_reusable();
    let slot = rec.slot(3 * 1024);
    for branch in 0..3 {
        // SAFETY: no GPU has more than 256 multiprocessors.
        unsafe { rec.dispatch(&mark, 4096, args![slot.slice(1024 * branch..)?.slice(..1024)?]) }?;
    }
    let commands = rec.finish()?;
    let seen = device.upload(&[0u32; 6 * 256])?;
    for half in [seen.slice(..3 * 1024)?, seen.slice(3 * 1024..)?] {
        queue.submit(&commands).bind([&half]).send()?.wait()?;
    }
    let seen = seen.download::<u32>()?;
    Ok((0..256).filter(|sm| seen.chunks(256).any(|branch| branch[*sm] == 1)).collect())
}

fn partitions_keep_to_their_own_multiprocessors(device: &Device) -> Result<()> {
    let all = device.info().compute_units;
    let mut every = Vec::new();
    for count in [16, 10, all - 32] {
        let queue = device.new_queue(QueueOptions::new().with_compute_units(count))?;
        let used = used_by(&queue)?;
        assert!(queue.compute_units() >= count);
        assert_eq!(used.len(), queue.compute_units() as usize, "of {count}");
        let shared: Vec<_> = used.iter().filter(|sm| every.contains(*sm)).collect();
        assert!(shared.is_empty(), "the partition of {count} overlaps others at {shared:?}");
        every.extend(used);
    }
    assert_eq!(every.len(), all as usize);
    assert_eq!(used_by(&device.queue(0))?.len(), all as usize, "an ordinary queue has them all");
    Ok(())
}

fn a_cooperative_grid_that_is_too_large_for_its_partition_fails(device: &Device) -> Result<()> {
    let queue = device.new_queue(QueueOptions::new().with_compute_units(16))?;
    let (mark, seen) = (mark(device)?.with_cooperative_launch()?, device.allocate(1024)?);
    // SAFETY: no GPU has more than 256 multiprocessors.
    let run = |grid: u32| unsafe { queue.dispatch(&mark, grid, args![seen]) }.send()?.wait();
    run(16)?;
    let error = run(mark.occupancy()?.workgroups).unwrap_err();
    assert!(error.to_string().contains("cooperative"), "{error}");
    assert_works(device)
}

fn a_priority_reaches_the_stream(device: &Device) -> Result<()> {
    type GetPriority = unsafe extern "C" fn(cuda_hal::sys::CUstream, *mut i32) -> u32;
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the driver is already loaded for good, and this is the symbol's signature.
    let get = unsafe {
        *libloading::Library::new(name).unwrap().get::<GetPriority>("cuStreamGetPriority").unwrap()
    };
    let priority_of = |queue: Queue| -> Result<i32> {
        let (sender, seen) = mpsc::channel();
        let ask = NativeOp::uncaptured(move |call| {
            let mut priority = 1;
            // SAFETY: the stream is valid during the call.
            assert_eq!(unsafe { get(call.stream(), &mut priority) }, 0);
            Ok(_ = sender.send(priority))
        });
        let mut rec = device.record();
        // SAFETY: it touches no memory.
        unsafe { rec.native("ask", &[], ask) }?;
        queue.submit(&rec.finish()?).send()?.wait()?;
        Ok(seen.recv().unwrap())
    };
    assert_eq!(priority_of(device.queue(0))?, 0);
    assert!(priority_of(device.new_queue(QueueOptions::new().with_priority(Priority::High))?)? < 0);
    Ok(())
}
