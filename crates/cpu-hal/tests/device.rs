//! What is particular to the CPU device. hal-cts has what every backend must do.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use cpu_hal::{NativeOp, RecordNative};
use hal_core::{Arg, Device, ErrorKind, Kernel, Result, args, error};

fn run(device: &Device, kernel: &Kernel, grid: [u32; 3], args: &[Arg<'_>]) -> Result<()> {
    let queue = device.queue(0);
    // SAFETY: in this file, workgroups write only items of their own.
    let done = unsafe { queue.dispatch(kernel, grid, args) }.send()?;
    done.wait_timeout(Duration::from_secs(60))
}

fn increment(device: &Device) -> Result<Kernel> {
    cpu_hal::kernel(device, "increment", |group| {
        group.buffer::<u32>(0)?[group.index()].update(|count| count + 1);
        Ok(())
    })
}

#[test]
fn uris_name_the_one_device_and_its_threads() -> Result<()> {
    assert_eq!(cpu_hal::open("cpu://0?threads=3")?.info().compute_units, 3);
    assert_eq!(&cpu_hal::driver().devices()?[0], cpu_hal::open("cpu")?.info());
    let kind = |uri| cpu_hal::open(uri).unwrap_err().kind();
    assert_eq!(kind("cpu://1"), ErrorKind::NotFound);
    assert_eq!(kind("cpu?threads=0"), ErrorKind::OutOfRange);
    assert_eq!(kind("cpu?threads=1025"), ErrorKind::OutOfRange);
    assert_eq!(kind("cpu?threads=all"), ErrorKind::InvalidArgument);
    Ok(())
}

#[test]
fn new_memory_is_aligned_and_zero() -> Result<()> {
    let device = cpu_hal::open("cpu?pools=off")?;
    for len in [1, 63, 257, 5000, 1 << 20] {
        let buffer = device.allocate(len)?;
        assert_eq!(buffer.address()? % 64, 0);
        assert_eq!(buffer.download::<u8>()?, vec![0; len]);
        buffer.upload(&vec![0xffu8; len])?;
    }
    Ok(())
}

#[test]
fn buffers_cannot_add_up_to_more_than_the_machine_has() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let memory = device.info().memory as usize;
    let _kept = device.allocate(1 << 20)?;
    for len in [memory - 4096, memory + 1, usize::MAX / 2, usize::MAX] {
        assert_eq!(device.allocate(len).unwrap_err().kind(), ErrorKind::ResourceExhausted);
    }
    assert_eq!(device.upload(&[7u8])?.download::<u8>()?, [7]);
    Ok(())
}

#[test]
fn every_workgroup_runs_once_and_knows_its_place() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(3);
    for threads in [1, 2, 5] {
        let device = cpu_hal::open(&format!("cpu?threads={threads}"))?;
        let locate = cpu_hal::kernel(&device, "locate", |group| {
            let [x, y, z] = group.id();
            group.buffer::<[u32; 4]>(0)?[group.index()].update(|old| [x, y, z, old[3] + 1]);
            Ok(())
        })?;
        for _ in 0..100 {
            let grid = [(); 3].map(|()| random.u32(1..10));
            let mut expected = Vec::new();
            for z in 0..grid[2] {
                (0..grid[1]).for_each(|y| expected.extend((0..grid[0]).map(|x| [x, y, z, 1])));
            }
            let out = device.upload(&vec![[99u32, 99, 99, 0]; expected.len()])?;
            run(&device, &locate, grid, args![out])?;
            assert_eq!(out.download::<[u32; 4]>()?, expected);
        }
    }
    Ok(())
}

#[test]
fn workgroups_run_on_every_thread_at_once_each_with_its_own_shared_memory() -> Result<()> {
    let (device, all_here) = (cpu_hal::open("cpu?threads=4")?, Barrier::new(4));
    let kernel = cpu_hal::kernel(&device, "meet", move |group| {
        let shared = group.shared::<u32>()?;
        shared.iter().for_each(|item| item.set(group.id()[0]));
        all_here.wait();
        group.buffer(0)?[group.index()].set(shared.iter().map(|item| item.get()).sum::<u32>());
        Ok(())
    })?;
    let out = device.upload(&[7u32; 4])?;
    run(&device, &kernel.with_shared_memory(400)?, [4, 1, 1], args![out])?;
    assert_eq!(out.download::<u32>()?, [0, 100, 200, 300]);
    Ok(())
}

#[test]
fn a_single_workgroup_stays_on_the_queues_thread() -> Result<()> {
    let (device, threads) = (cpu_hal::open("cpu?threads=4")?, Arc::new(Mutex::new(HashSet::new())));
    let seen = threads.clone();
    let kernel = cpu_hal::kernel(&device, "note", move |_| {
        seen.lock().unwrap().insert(thread::current().id());
        Ok(())
    })?;
    (0..100).try_for_each(|_| run(&device, &kernel, [1; 3], &[]))?;
    assert_eq!(threads.lock().unwrap().len(), 1);
    Ok(())
}

#[test]
fn a_kernel_that_occupies_every_worker_does_not_hold_up_another_queue() -> Result<()> {
    let (device, gate) = (cpu_hal::open("cpu?threads=2")?, Arc::new(Barrier::new(3)));
    let inner = gate.clone();
    let blocked = cpu_hal::kernel(&device, "blocked", move |_| {
        inner.wait();
        inner.wait();
        Ok(())
    })?;
    let other = device.queue(1);
    // SAFETY: it has no arguments.
    let done = unsafe { other.dispatch(&blocked, [2, 1, 1], &[]) }.send()?;
    gate.wait();
    let counts = device.upload(&[1u32; 64])?;
    run(&device, &increment(&device)?, [64, 1, 1], args![counts])?;
    assert_eq!(counts.download::<u32>()?, [2; 64]);
    gate.wait();
    done.wait()
}

#[test]
fn a_failing_workgroup_ends_its_submission_and_nothing_else() -> Result<()> {
    let (device, calls) = (cpu_hal::open("cpu?threads=3")?, Arc::new(AtomicUsize::new(0)));
    let counted = calls.clone();
    let failing = cpu_hal::kernel(&device, "failing", move |group| {
        counted.fetch_add(1, SeqCst);
        match group.value::<u32>(0)? {
            0 => Err(error!(DeviceLost, "no luck")),
            _ => panic!("no luck in {:?}", group.grid()),
        }
    })?;
    let counts = device.upload(&[0u32; 8])?;
    for mode in [0u32, 1] {
        let mut rec = device.record();
        // SAFETY: the kernel touches no memory, and the operation only its operand.
        unsafe {
            rec.dispatch(&failing, device.info().limits.grid, args![mode])?;
            rec.native(
                "after",
                &[counts.may_write()],
                NativeOp::new(|it| it.buffer(0).map(|words| words[0].set(100u32))),
            )?;
        }
        let error = device.queue(0).submit(&rec.finish()?).send()?.wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted);
        let text = error.to_string();
        assert!(text.contains("\"failing\"") && text.contains("no luck"), "{text}");
        run(&device, &increment(&device)?, [8, 1, 1], args![counts])?;
    }
    assert_eq!(counts.download::<u32>()?, [2; 8]);
    assert!(calls.load(SeqCst) <= 6);
    Ok(())
}

#[test]
fn a_closure_that_misreads_its_arguments_is_told_which() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let kernel = cpu_hal::kernel(&device, "typed", |group| {
        group.value::<u32>(0).and(group.buffer::<u32>(1)).map(drop)
    })?;
    let buffer = device.allocate(16)?;
    let refusal = |args: &[Arg<'_>]| {
        buffer.upload(&[0u8; 16]).unwrap();
        run(&device, &kernel, [1; 3], args).unwrap_err().to_string()
    };
    assert!(refusal(args![1f32, buffer]).contains("argument 0: an integer is wanted, but a float"));
    assert!(refusal(args![1u32]).contains("no argument 1 among 1"));
    assert!(refusal(args![1u64, buffer]).contains("argument 0 has 8 bytes"));
    assert!(refusal(args![buffer, buffer]).contains("argument 0 is a buffer"));
    assert!(refusal(args![1u32, 1u32]).contains("argument 1 is a value"));
    assert!(refusal(args![1u32, buffer.slice(1..)?]).contains("argument 1: it is not aligned"));
    run(&device, &kernel, [1; 3], args![1u32, device.allocate(0)?])
}

#[test]
fn an_indirect_grid_is_read_when_reached_and_checked() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let (kernel, grid, counts) =
        (increment(&device)?, device.allocate(12)?, device.upload(&[0u32; 8])?);
    let run = |wanted: [u32; 3]| {
        let mut rec = device.record();
        rec.update(&grid, &wanted)?;
        // SAFETY: each workgroup has its own item, and indexing is checked.
        unsafe { rec.dispatch_indirect(&kernel, &grid, args![counts]) }?;
        device.queue(0).submit(&rec.finish()?).send()?.wait()
    };
    run([3, 2, 1])?;
    run([u32::MAX, 0, 1])?;
    assert_eq!(counts.download::<u32>()?, [1, 1, 1, 1, 1, 1, 0, 0]);
    let error = run([1, 65536, 1]).unwrap_err();
    assert!(error.to_string().contains("grid y = 65536"), "{error}");
    Ok(())
}

#[test]
fn a_failure_in_an_indirect_dispatch_stops_what_follows() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let (kernel, counts) = (increment(&device)?, device.upload(&[0u32; 4])?);
    // The second is past the end of `counts`, and the third past the device's limit.
    for (wanted, outcome, calls) in [
        ([4, 1, 1], Ok(()), 2),
        ([5, 1, 1], Err(ErrorKind::Aborted), 1),
        ([1, 65536, 1], Err(ErrorKind::OutOfRange), 1),
    ] {
        counts.upload(&[0u32; 4])?;
        let (grid, called) = (device.upload(&wanted)?, device.upload(&[0u32])?);
        let mut rec = device.record();
        let count_call = |group: &cpu_hal::Workgroup<'_>| {
            group.atomics(0)?[0].fetch_add(1, SeqCst);
            Ok(())
        };
        // SAFETY: each workgroup has its own item, and indexing is checked.
        unsafe {
            rec.native("before", &[called.may_write()], NativeOp::new(count_call))?;
            rec.dispatch_indirect(&kernel, &grid, args![counts])?;
            rec.native("after", &[called.may_write()], NativeOp::new(count_call))?;
        }
        let done = device.queue(0).submit(&rec.finish()?).send()?;
        assert_eq!(done.wait().map_err(|error| error.kind()), outcome);
        assert_eq!(called.download::<u32>()?, [calls]);
    }
    Ok(())
}

#[test]
fn workgroups_share_atomics() -> Result<()> {
    let device = cpu_hal::open("cpu?threads=4")?;
    let sum = device.upload(&[0u32])?;
    let add = cpu_hal::kernel(&device, "add", |group| {
        group.atomics(0)?[0].fetch_add(group.index() as u32, SeqCst);
        Ok(())
    })?;
    run(&device, &add, [50_000, 1, 1], args![sum])?;
    assert_eq!(sum.download::<u32>()?, [(0..50_000).sum::<u32>()]);
    Ok(())
}

#[test]
fn a_native_operation_runs_in_its_place_on_the_bound_buffer() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let (first, mut rec) = (device.allocate(4)?, device.record_reusable());
    let slot = rec.slot(8);
    rec.fill(slot.slice(4..)?, 5u32)?;
    // SAFETY: its operand is declared written.
    unsafe {
        rec.native(
            "swap",
            &[slot.write()],
            NativeOp::new(|group| {
                let items = group.buffer::<u32>(0)?;
                items[0].swap(&items[1]);
                Ok(())
            }),
        )
    }?;
    rec.copy(slot.slice(..4)?, &first)?;
    let bound = device.upload(&[1u32, 2])?;
    device.queue(0).submit(&rec.finish()?).bind([&bound]).send()?.wait()?;
    assert_eq!((bound.download::<u32>()?, first.download::<u32>()?), (vec![5, 1], vec![5]));
    Ok(())
}

#[test]
fn a_native_operation_of_another_backend_is_refused() -> Result<()> {
    let mut rec = cpu_hal::open("cpu")?.record();
    struct Foreign;
    impl hal_core::backend::NativeOperation for Foreign {}
    // SAFETY: it does nothing.
    unsafe { rec.native("gemm", &[], Foreign) }?;
    assert!(rec.finish().unwrap_err().to_string().contains("\"gemm\" is not for the CPU"));
    Ok(())
}

#[test]
fn fills_that_race_on_two_queues_take_turns() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let buffer = device.allocate(1 << 16)?;
    for _ in 0..50 {
        device.queue(0).fill(&buffer, 0x0102u16).send()?;
        device.queue(1).fill(&buffer, 0x0304_0304u32).send()?;
        let items = buffer.download::<u16>()?;
        assert!([0x0102, 0x0304].iter().any(|value| items.iter().all(|item| item == value)));
    }
    Ok(())
}
