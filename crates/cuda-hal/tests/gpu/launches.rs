//! Cooperative launch, occupancy, the stack and the heap, and launches that lack what they need.

use cuda_hal::{NativeOp, RecordNative};
use hal_core::ErrorKind::{DeviceLost, InvalidArgument, OutOfRange};
use hal_core::{Device, Kernel, Result, args};

use super::support::{
    assert_error, assert_works, basic, fixture, open_with, poisoned, run, stepped, tests, words,
};

tests! {
    AnyGpu: the_largest_cooperative_grid_passes_a_barrier_and_a_larger_is_refused,
    AnyGpu: occupancy_follows_threads_and_shared_memory,
    AnyGpu: a_raw_function_runs_in_a_native_operation,
    AnyGpu: a_kernel_that_always_needs_shared_memory_is_refused_without,
    AnyGpu: a_kernel_that_may_not_need_shared_memory_runs_without,
    AnyGpu: code_that_needs_the_device_runtime_says_how_to_link_it,
    AnyGpu: naming_faults_changes_no_result,
    OwnProcess: fault_free_with_a_larger_stack_and_heap,
    OwnProcess: fault_for_want_of_shared_memory_says_so,
    OwnProcess: fault_for_want_of_a_cooperative_launch_says_so,
}

fn demanding(device: &Device, name: &str, threads: u32) -> Result<Kernel> {
    device.load(fixture!("demanding.ptx"))?.kernel(name)?.with_workgroup_size(threads)
}

/// Replays with a second table too, since re-pointing a graph's node must keep it cooperative.
fn the_largest_cooperative_grid_passes_a_barrier_and_a_larger_is_refused(
    device: &Device,
) -> Result<()> {
    const THREADS: usize = 128;
    let kernel = demanding(device, "exchange", THREADS as u32)?;
    let kernel = kernel.with_cooperative_launch()?.with_early_launch()?;
    let grid = kernel.occupancy()?.workgroups;
    let count = grid as usize * THREADS;
    let (middle, out) = (poisoned::<u32>(device, count)?, poisoned::<u32>(device, count)?);

    let mut rec = device.record_reusable();
    let input = rec.slot(4 * count);
    let mut record = |grid: u32| {
        // SAFETY: there is one thread for each word, or the dispatch is refused.
        unsafe { rec.dispatch(&kernel, grid, args![input.read(), middle.write(), out.write()]) }
    };
    assert_error(record(grid + 1).err(), OutOfRange, &["exchange", "cooperative"]);
    record(grid)?;
    record(grid)?;
    let commands = rec.finish()?;
    for seed in [1, 2] {
        let values = words(seed, count);
        device.queue(0).submit(&commands).bind([&device.upload(&values)?]).send()?.wait()?;
        let mut expected: Vec<_> = values.iter().map(|word| word.wrapping_add(1)).collect();
        expected.rotate_left(THREADS);
        assert!(out.download::<u32>()? == expected);
    }
    Ok(())
}

fn occupancy_follows_threads_and_shared_memory(device: &Device) -> Result<()> {
    let step = basic(device, "step")?;
    let per_unit = |kernel: Kernel| kernel.occupancy().map(|it| it.workgroups_per_unit);
    let by_threads = per_unit(step.with_workgroup_size(512)?)?;
    assert!((2..=4).contains(&by_threads), "{by_threads}");
    assert_eq!(per_unit(step.with_workgroup_size(256)?)?, 2 * by_threads);

    let greedy = step.with_shared_memory(device.info().limits.shared_memory)?;
    assert_eq!(greedy.occupancy()?.workgroups, device.info().compute_units);
    // With room for only one workgroup, the largest is the best.
    assert_eq!(greedy.best_workgroup_threads()?, 1024);
    Ok(())
}

fn a_raw_function_runs_in_a_native_operation(device: &Device) -> Result<()> {
    let (step, input) = (basic(device, "step")?, words(4, 64));
    let data = device.upload(&input)?;
    let launch = NativeOp::replayed(step, |step, call| {
        let function = cuda_hal::raw_function(step)?;
        let (mut address, mut addend) = (call.operands()[0].address, 7u32);
        let mut arguments = [(&raw mut address).cast(), (&raw mut addend).cast()];
        let (launch, extra) = (call.context().api().cuLaunchKernel, std::ptr::null_mut());
        // SAFETY: there is one thread for each word.
        call.context().check("cuLaunchKernel", unsafe {
            launch(function, 2, 1, 1, 32, 1, 1, 0, call.stream(), arguments.as_mut_ptr(), extra)
        })
    });
    // SAFETY: it writes its one operand, on the stream it is given.
    run(device, |rec| unsafe { rec.native("step", &[data.write()], launch) })?;
    assert_eq!(data.download::<u32>()?, stepped(&input, [7]));

    let foreign = cpu_hal::kernel(&cpu_hal::open("cpu")?, "idle", |_| Ok(()))?;
    assert_error(cuda_hal::raw_function(&foreign).err(), InvalidArgument, &["idle"]);
    Ok(())
}

fn a_kernel_that_always_needs_shared_memory_is_refused_without(device: &Device) -> Result<()> {
    let (reverse, mut values) = (demanding(device, "always_reverse", 256)?, words(5, 256));
    let data = device.upload(&values)?;
    // SAFETY: there is one thread for each word.
    let reverse_with = |kernel| run(device, |rec| unsafe { rec.dispatch(kernel, 1, args![data]) });
    assert_error(reverse_with(&reverse).err(), InvalidArgument, &["always_", "with_shared_memory"]);
    reverse_with(&reverse.with_shared_memory(1024)?)?;
    values.reverse();
    assert_eq!(data.download::<u32>()?, values);
    Ok(())
}

fn a_kernel_that_may_not_need_shared_memory_runs_without(device: &Device) -> Result<()> {
    let values = words(6, 256);
    let data = device.upload(&values)?;
    for image in [fixture!("demanding.ptx"), fixture!("demanding.fatbin")] {
        let kernel = device.load(image)?.kernel("maybe_reverse")?.with_workgroup_size(256)?;
        // SAFETY: with a zero, the kernel does nothing.
        run(device, |rec| unsafe { rec.dispatch(&kernel, 1, args![data, 0u32]) })?;
        assert_eq!(data.download::<u32>()?, values);
    }
    Ok(())
}

fn code_that_needs_the_device_runtime_says_how_to_link_it(device: &Device) -> Result<()> {
    assert_error(device.load(fixture!("nested.ptx")).err(), InvalidArgument, &["-lcudadevrt"]);
    assert_works(device)
}

fn naming_faults_changes_no_result(_: &Device) -> Result<()> {
    let device = open_with("faults=name")?;
    let (step, input) = (basic(&device, "step")?, words(7, 64));
    let mut rec = device.record_reusable();
    let slot = rec.slot(256);
    // SAFETY: there is one thread for each word.
    (1..=3u32).try_for_each(|addend| unsafe { rec.dispatch(&step, 2, args![slot, addend]) })?;
    let commands = rec.finish()?;
    for data in [device.upload(&input)?, device.upload(&input)?] {
        device.queue(0).submit(&commands).bind([&data]).send()?.wait()?;
        assert_eq!(data.download::<u32>()?, stepped(&input, 1..=3));
    }
    Ok(())
}

/// The limits are the whole process's, so it has one of its own.
fn fault_free_with_a_larger_stack_and_heap(_: &Device) -> Result<()> {
    const HEAP: u64 = 96 << 20;
    assert_error(open_with("stack_size=1000000000").err(), InvalidArgument, &["stack_size"]);
    let device = open_with(&format!("stack_size=32768&heap_size={HEAP}"))?;
    open_with("stack_size=1024&heap_size=1024")?; // This must lower neither.

    let (values, out) = (words(8, 64), poisoned::<u32>(&device, 1)?);
    let (sum, input) = (demanding(&device, "recursive_sum", 1)?, device.upload(&values)?);
    // SAFETY: the kernel reads 64 words and writes one.
    run(&device, |rec| unsafe { rec.dispatch(&sum, 1, args![input.read(), 64u32, out]) })?;
    assert_eq!(out.download::<u32>()?, [values.into_iter().fold(0, u32::wrapping_add)]);

    let can_malloc = demanding(&device, "can_malloc", 1)?;
    for (bytes, expected) in [(HEAP / 2, 1), (HEAP * 2, 0)] {
        // SAFETY: the kernel writes one word.
        run(&device, |rec| unsafe { rec.dispatch(&can_malloc, 1, args![bytes, out]) })?;
        assert_eq!(out.download::<u32>()?, [expected]);
    }
    let too_late = open_with(&format!("heap_size={}", 2 * HEAP));
    assert_error(too_late.err(), InvalidArgument, &["heap_size", "malloc"]);
    assert_works(&device)
}

fn fault_for_want_of_shared_memory_says_so(device: &Device) -> Result<()> {
    let (reverse, data) = (demanding(device, "maybe_reverse", 1024)?, device.allocate(4096)?);
    // SAFETY: the write to shared memory only faults.
    let outcome = run(device, |rec| unsafe { rec.dispatch(&reverse, 1, args![data, 1u32]) });
    assert_error(outcome.err(), DeviceLost, &["maybe_reverse", "with_shared_memory"]);
    Ok(())
}

fn fault_for_want_of_a_cooperative_launch_says_so(device: &Device) -> Result<()> {
    let (exchange, data) = (demanding(device, "exchange", 1)?, device.allocate(4)?);
    // SAFETY: the one thread traps at the barrier.
    let outcome = run(device, |rec| unsafe { rec.dispatch(&exchange, 1, args![data, data, data]) });
    assert_error(outcome.err(), DeviceLost, &["exchange", "with_cooperative_launch"]);
    Ok(())
}
