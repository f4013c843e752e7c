//! What changes between the replays of a command buffer, and that it builds no graph again.

use cuda_hal::{NativeCall, NativeOp, RecordNative, Swizzle, TensorLayout, TensorMap};
use hal_core::ErrorKind::{InvalidArgument, OutOfRange};
use hal_core::{
    Buffer, CommandBuffer, CommandStats, Device, ElementType, Kernel, MemoryKind, Order, Priority,
    QueueOptions, Recorder, Result, args,
};

use super::support::{assert_error, basic, fixture, poisoned, random, stepped, tests, words};

tests! {
    AnyGpu: a_native_operation_over_new_buffers_is_swapped_in,
    AnyGpu: a_native_operation_may_enqueue_other_work_for_other_buffers,
    AnyGpu: a_native_operation_follows_its_variables,
    AnyGpu: an_import_that_comes_back_does_not_rebuild_its_graph,
    AnyGpu: loops_hold_native_operations_on_the_gpu_or_through_the_host,
    AnyGpu: loops_stay_on_the_gpu_with_a_priority_and_on_a_partition,
    AnyGpu: bodies_with_no_work_replay_without_a_fault,
    Hopper: early_kernels_keep_their_order_across_barriers_and_empty_grids,
    Hopper: a_tensor_map_follows_its_slot,
    Hopper: wrong_tensor_maps_are_refused,
}

/// Whether the device under test makes graphs of reusable command buffers.
fn has_graphs() -> bool {
    !std::env::var("HAL_TEST_DEVICE").is_ok_and(|uri| uri.contains("mode=stream"))
}

/// Launches `step` with 1 for its addend over the 32 words of operand 0.
fn launch(step: &Kernel, call: &NativeCall<'_>) -> Result<()> {
    let context = call.context();
    let mut address = call.operands()[0].address;
    let mut addend = 1u32;
    let mut arguments = [(&raw mut address).cast(), (&raw mut addend).cast()];
    let function = cuda_hal::raw_function(step)?;
    let (stream, none) = (call.stream(), std::ptr::null_mut());
    // SAFETY: there is one thread for each word.
    let code = unsafe {
        let launch = context.api().cuLaunchKernel;
        launch(function, 1, 1, 1, 32, 1, 1, 0, stream, arguments.as_mut_ptr(), none)
    };
    context.check("cuLaunchKernel", code)
}

/// Steps a slot of 32 words by 5, by `op`, and by 7.
fn around(device: &Device, op: NativeOp) -> Result<CommandBuffer> {
    let step = basic(device, "step")?;
    let mut rec = device.record_reusable();
    let data = rec.slot(128);
    // SAFETY: there is one thread for each word, and the operation touches only those.
    unsafe {
        rec.dispatch(&step, 1, args![data, 5u32])?;
        rec.native("step", &[data.write()], op)?;
        rec.dispatch(&step, 1, args![data, 7u32])?;
    }
    rec.finish()
}

fn a_native_operation_over_new_buffers_is_swapped_in(device: &Device) -> Result<()> {
    let step = basic(device, "step")?;
    let commands = around(device, NativeOp::replayed(step, |step, call| launch(step, call)))?;
    let buffers =
        (0..20).map(|seed| device.upload(&words(seed, 32))).collect::<Result<Vec<_>>>()?;
    for buffer in buffers.iter().chain(&buffers[16..]) {
        device.queue(0).submit(&commands).bind([buffer]).send()?;
    }
    for (seed, buffer) in (0..).zip(&buffers) {
        let addends = [5, 1, 7].repeat(if seed < 16 { 1 } else { 2 });
        assert_eq!(buffer.download::<u32>()?, stepped(&words(seed, 32), addends));
    }
    let CommandStats { builds, captures, repoints, .. } = commands.stats();
    assert_eq!([builds, captures, repoints], if has_graphs() { [2, 24, 3 * 22] } else { [0; 3] });
    Ok(())
}

/// As cuBLAS does for another alignment. Here that is no kernel, one or two.
fn a_native_operation_may_enqueue_other_work_for_other_buffers(device: &Device) -> Result<()> {
    let step = basic(device, "step")?;
    let launches = |address: u64| address / 128 % 3;
    let op = NativeOp::replayed(step, move |step, call| {
        (0..launches(call.operands()[0].address)).try_for_each(|_| launch(step, call))
    });
    let commands = around(device, op)?;
    let input = words(1, 32 * 30);
    let all = device.upload(&input)?;
    let mut expected = Vec::new();
    for (index, input) in input.chunks(32).enumerate() {
        let buffer = all.slice(128 * index..)?;
        device.queue(0).submit(&commands).bind([&buffer]).send()?;
        let addends = [vec![5], vec![1; launches(buffer.address()?) as usize], vec![7]].concat();
        expected.extend(stepped(input, addends));
    }
    assert_eq!(all.download::<u32>()?, expected);
    Ok(())
}

/// Like cuBLAS, it changes its grid with the size, and sometimes its kernel's shape.
fn a_native_operation_follows_its_variables(device: &Device) -> Result<()> {
    let mut expected = words(1, 32 * 64);
    let data = device.upload(&expected)?;
    let mut rec = device.record_reusable();
    let (rows, unlisted) = (rec.variable_in(1..=64), rec.variable::<u32>());
    let op = NativeOp::replayed(basic(device, "step")?, move |step, call| {
        assert_error(call.get(unlisted).err(), InvalidArgument, &["read()"]);
        let (rows, mut address, mut addend) = (call.get(rows)?, call.operands()[0].address, 1u32);
        let (grid, block) = if rows % 16 == 0 { (rows / 16, 512) } else { (rows, 32) };
        let mut arguments = [(&raw mut address).cast(), (&raw mut addend).cast()];
        let (function, stream) = (cuda_hal::raw_function(step)?, call.stream());
        let (launch, none) = (call.context().api().cuLaunchKernel, std::ptr::null_mut());
        // SAFETY: there is at most one thread for each word.
        let code = unsafe {
            launch(function, grid, 1, 1, block, 1, 1, 0, stream, arguments.as_mut_ptr(), none)
        };
        call.context().check("cuLaunchKernel", code)
    });
    rec.fill(&device.allocate(4)?, 0u32)?;
    // SAFETY: it touches only its operand.
    unsafe { rec.native("rows", &[rows.read(), data.write()], op) }?;
    let commands = rec.finish()?;
    let mut settled = CommandStats::default();
    for round in 0..8 {
        settled = commands.stats();
        for count in 1..=64 {
            device.queue(0).submit(&commands).set(rows, count).set(unlisted, round).send()?;
            let head = &mut expected[..32 * count as usize];
            head.copy_from_slice(&stepped(head, [1]));
        }
        assert!(data.download::<u32>()? == expected, "round {round}");
    }
    assert_eq!(commands.stats(), settled);
    Ok(())
}

/// A long copy starts as the driver's own kind of node, and so costs one more build.
fn an_import_that_comes_back_does_not_rebuild_its_graph(device: &Device) -> Result<()> {
    for (len, skew, most_builds) in [(1000, 0, 1), (4099, 4, 1), (70 << 20, 0, 2), (3 << 20, 1, 2)]
    {
        let lender = device.allocate(skew + len + 8)?;
        let source = device.allocate_in(MemoryKind::Pinned, len)?;
        let mut rec = device.record_reusable();
        let target = rec.slot(len + 6);
        rec.fill(target, 0xabu8)?;
        rec.copy(&source, target.slice(..len)?)?;
        let commands = rec.finish()?;
        lender.upload(&vec![1u8; lender.len()])?;
        for seed in 0..5 {
            let block = random(seed, 1021, |rng| rng.u8(..));
            let bytes = &block.repeat(len / 1021 + 1)[..len];
            source.upload(bytes)?;
            // SAFETY: the import holds the lender, which is not used until the work has ended.
            let import: Buffer = unsafe {
                device.import_device(lender.address()? + skew as u64, len + 6, lender.clone())
            }?;
            device.queue(0).submit(&commands).bind([&import]).send()?.wait()?;
            drop(import);
            let expected = [&vec![1; skew], bytes, &[0xab; 6], &[1; 2]].concat();
            assert!(lender.download::<u8>()? == expected, "{len} bytes, step {seed}");
        }
        assert!(commands.stats().builds <= most_builds, "{len} bytes: {:?}", commands.stats());
    }
    Ok(())
}

fn loops_hold_native_operations_on_the_gpu_or_through_the_host(device: &Device) -> Result<()> {
    let step = basic(device, "step")?;
    let plain = |step: &mut Kernel, call: &NativeCall<'_>| launch(step, call);
    let allocating = |step: &mut Kernel, call: &NativeCall<'_>| {
        let context = call.context();
        let mut address = 0;
        // SAFETY: the memory is freed on the stream that it was allocated on.
        unsafe {
            let code = (context.api().cuMemAllocAsync)(&raw mut address, 256, call.stream());
            context.check("cuMemAllocAsync", code)?;
            launch(step, call)?;
            context.check("cuMemFreeAsync", (context.api().cuMemFreeAsync)(address, call.stream()))
        }
    };
    for (op, stays_on_gpu) in [
        (NativeOp::replayed(step.clone(), plain), has_graphs()),
        (NativeOp::replayed(step.clone(), allocating), false),
        (NativeOp::new(move |call| launch(&step, call)), false),
    ] {
        let turn = around(device, op)?;
        let running = device.upload(&[1u32])?;
        let mut rec = device.record_reusable();
        let data = rec.slot(128);
        rec.repeat_while(&running, 3, |body| body.run_with(&turn, args![data]))?;
        let commands = rec.finish()?;
        let mut buffers = Vec::new();
        for seed in 0..3 {
            let buffer = device.upload(&words(seed, 32))?;
            device.queue(0).submit(&commands).bind([&buffer]).send()?.wait()?;
            assert_eq!(buffer.download::<u32>()?, stepped(&words(seed, 32), [5, 1, 7].repeat(3)));
            buffers.push(buffer);
        }
        assert_eq!(commands.stats().host_steps, if stays_on_gpu { 0 } else { 3 * 4 });
    }
    Ok(())
}

fn loops_stay_on_the_gpu_with_a_priority_and_on_a_partition(device: &Device) -> Result<()> {
    let step = basic(device, "step")?;
    let flags = device.upload(&[1u32, 0])?;
    let mut rec = device.record_reusable();
    let data = rec.slot(128);
    let (groups, addend) = (rec.variable_in(0..=1), rec.variable::<u32>());
    // SAFETY: there is at most one thread for each word.
    let turn = |rec: &mut Recorder| unsafe { rec.dispatch(&step, groups, args![data, addend]) };
    rec.repeat_while(&flags, 2, turn)?;
    rec.branch(&flags.slice(4..)?, |then| then.fill(data, 0u32), turn)?;
    let commands = rec.finish()?;

    let mut options = vec![QueueOptions::new(), QueueOptions::new().with_priority(Priority::High)];
    let has_partitions = device.info().features.queue_partitions;
    options.extend(has_partitions.then(|| QueueOptions::new().with_compute_units(8)));
    for options in &options {
        let queue = device.new_queue(*options)?;
        let buffer = device.upload(&words(1, 32))?;
        for (count, value) in [(0, 1), (1, 2), (0, 3), (1, 4)] {
            queue.submit(&commands).bind([&buffer]).set(groups, count).set(addend, value).send()?;
        }
        assert_eq!(buffer.download::<u32>()?, stepped(&words(1, 32), [2, 2, 2, 4, 4, 4]));
    }
    if has_graphs() && device.info().properties["driver_version"] >= 12080 {
        let CommandStats { builds, host_steps, .. } = commands.stats();
        assert_eq!([builds, host_steps], [2 * options.len() as u64, 0]);
    }
    Ok(())
}

/// The fault that this guards against takes several queues, and up to a hundred launches.
fn bodies_with_no_work_replay_without_a_fault(device: &Device) -> Result<()> {
    let sends = if has_graphs() { 500 } else { 2 };
    let step = basic(device, "step")?;
    let yes = device.upload(&[1u32])?;
    let mut rec = device.record_reusable();
    let (data, groups) = (rec.slot(128), rec.variable_in(0..=1));
    // SAFETY: there is at most one thread for each word.
    let maybe = |rec: &mut Recorder| unsafe { rec.dispatch(&step, groups, args![data, 1u32]) };
    rec.repeat_while(&yes, 3, |_| Ok(()))?;
    rec.repeat_while(&yes, 3, maybe)?;
    rec.branch(&yes, |_| Ok(()), maybe)?;
    rec.when(&yes, maybe)?;
    let commands = rec.finish()?;

    let mut buffers = Vec::new();
    for _ in 0..4 {
        let (queue, buffer) =
            (device.new_queue(QueueOptions::new())?, device.upload(&words(1, 32))?);
        for send in 0..sends {
            queue.submit(&commands).bind([&buffer]).set(groups, u32::from(send == 1)).send()?;
        }
        buffers.push((queue, buffer));
    }
    for (_, buffer) in buffers {
        assert_eq!(buffer.download::<u32>()?, stepped(&words(1, 32), [1; 4]));
    }
    Ok(())
}

fn early_kernels_keep_their_order_across_barriers_and_empty_grids(device: &Device) -> Result<()> {
    const WORDS: usize = 1 << 16;
    const GROUPS: u32 = WORDS as u32 / 256;
    let early = device.load(fixture!("hopper.ptx"))?.kernel("early_step")?;
    let early = early.with_workgroup_size(256)?.with_early_launch()?;
    let mut expected = words(1, 3 * WORDS);
    let data = device.upload(&expected)?;
    let mut rec = device.record_reusable().with_order(Order::Explicit);
    let groups = rec.variable_in(0..=3 * GROUPS);
    for _ in 0..10 {
        // SAFETY: there is at most one thread for each word, and the kernel waits for those before.
        unsafe {
            for part in 0..3 {
                rec.dispatch(&early, GROUPS, args![data.slice(4 * WORDS * part..)?, 1u32])?;
            }
            rec.barrier();
            rec.dispatch(&early, 3 * GROUPS, args![data, 2u32])?;
            rec.barrier();
            rec.dispatch(&early, groups, args![data, 3u32])?;
            rec.barrier();
        }
    }
    let commands = rec.finish()?;
    for (count, addends) in [(0, &[1, 2][..]), (3 * GROUPS, &[1, 2, 3]), (0, &[1, 2])] {
        device.queue(0).submit(&commands).set(groups, count).send()?;
        expected = stepped(&expected, addends.repeat(10));
        assert!(data.download::<u32>()? == expected, "with {count} workgroups");
    }
    assert!(commands.stats().builds <= 2, "{:?}", commands.stats());
    Ok(())
}

fn a_tensor_map_follows_its_slot(device: &Device) -> Result<()> {
    const PITCH: usize = 24;
    let load_tile =
        device.load(fixture!("tiles.ptx"))?.kernel("load_tile")?.with_workgroup_size(1)?;
    let layout = TensorLayout::new(ElementType::U32, &[20, 10], &[8, 4]);
    let map = TensorMap::new(device, layout.with_strides(&[4 * PITCH as u64]))?;
    let mut rec = device.record_reusable();
    let (tensor, out) = (rec.slot(4 * PITCH * 10), rec.slot(128));
    let x = rec.variable::<u32>();
    rec.fill(tensor.slice(4 * PITCH * 9..)?, 7u32)?;
    // SAFETY: it loads one tile, and writes its 32 words.
    unsafe { rec.dispatch(&load_tile, 1, args![map.over(tensor.read()), x, 7u32, out]) }?;
    let commands = rec.finish()?;

    let mut sent = Vec::new();
    for left in [0, 4, 16] {
        let mut input = words(left as u64, PITCH * 10);
        let table = [device.upload(&input)?, poisoned::<u32>(device, 32)?];
        device.queue(0).submit(&commands).bind(&table).set(x, left as u32).send()?;
        input[PITCH * 9..].fill(7);
        let word = |x, y| if x < 20 && y < 10 { input[y * PITCH + x] } else { 0 };
        sent.push((table, Vec::from_iter((0..32).map(|at| word(left + at % 8, 7 + at / 8)))));
    }
    for ([_, out], expected) in sent {
        assert_eq!(out.download::<u32>()?, expected);
    }
    assert!(commands.stats().builds <= 1);
    Ok(())
}

fn wrong_tensor_maps_are_refused(device: &Device) -> Result<()> {
    let layout = |shape: &[u64], tile: &[u32]| TensorLayout::new(ElementType::U32, shape, tile);
    for (layout, kind, cause) in [
        (layout(&[], &[]), OutOfRange, "0 axes"),
        (layout(&[8, 8], &[8]), InvalidArgument, "2 axes"),
        (layout(&[8, 0], &[8, 1]), OutOfRange, "shape"),
        (layout(&[512], &[512]), OutOfRange, "256"),
        (layout(&[8, 8], &[3, 1]), InvalidArgument, "12 bytes"),
        (layout(&[9, 8], &[4, 1]), InvalidArgument, "[36]"),
        (layout(&[64, 8], &[16, 1]).with_swizzle(Swizzle::Bytes32), InvalidArgument, "swizzled"),
    ] {
        assert_error(TensorMap::new(device, layout).err(), kind, &["tensor map", cause]);
    }
    TensorMap::new(device, layout(&[64], &[32]).with_swizzle(Swizzle::Bytes128))?;

    let load_tile =
        device.load(fixture!("tiles.ptx"))?.kernel("load_tile")?.with_workgroup_size(1)?;
    let map = TensorMap::new(device, layout(&[8, 4], &[8, 4]))?;
    let buffer = device.allocate(256)?;
    for (bytes, kind, cause) in [(0..127, OutOfRange, "128"), (8..256, InvalidArgument, "aligned")]
    {
        let tensor = buffer.slice(bytes)?;
        // SAFETY: it is refused.
        let recorded = unsafe {
            device.record().dispatch(&load_tile, 1, args![map.over(&tensor), 0u32, 0u32, buffer])
        };
        assert_error(recorded.err(), kind, &["argument 0", cause]);
    }
    Ok(())
}
