//! Clusters, programmatic dependent launch, globals, and the limits of a launch.

use hal_core::{Device, ErrorKind, Kernel, Result, args};

use super::support::{
    assert_error, assert_works, basic, fixture, poisoned, run, stepped, tests, words,
};

tests! {
    Hopper: a_compiled_in_cluster_size_is_used,
    Hopper: a_cluster_size_can_be_chosen,
    Hopper: a_grid_counts_workgroups_where_the_driver_counts_clusters,
    Hopper: indirect_counts_must_be_whole_clusters,
    Hopper: early_launches_keep_their_order,
    AnyGpu: a_global_is_shared_by_host_and_kernels,
    AnyGpu: shared_memory_works_up_to_its_limit_and_is_refused_past_it,
    AnyGpu: a_grid_works_up_to_its_limit_and_is_refused_past_it,
}

fn a_compiled_in_cluster_size_is_used(device: &Device) -> Result<()> {
    for image in [fixture!("hopper.ptx"), fixture!("hopper.cubin")] {
        assert_rotates(device, &device.load(image)?.kernel("rotate_by_fours")?, 4)?;
    }
    Ok(())
}

fn a_cluster_size_can_be_chosen(device: &Device) -> Result<()> {
    let rotate = device.load(fixture!("hopper.ptx"))?.kernel("rotate")?;
    for size in [2, 8, 16] {
        assert_rotates(device, &rotate.with_cluster_size([size, 1, 1])?, size as usize)?;
    }
    Ok(())
}

fn a_grid_counts_workgroups_where_the_driver_counts_clusters(device: &Device) -> Result<()> {
    let kernel = device.load(fixture!("clustered.cubin"))?.kernel("count_groups")?;
    let out = device.upload(&[0u32; 8])?;
    // SAFETY: each workgroup writes one word.
    run(device, |rec| unsafe { rec.dispatch(&kernel, 4, args![out]) })?;
    assert_eq!(out.download::<u32>()?, [4, 4, 4, 4, 0, 0, 0, 0]);
    Ok(())
}

fn indirect_counts_must_be_whole_clusters(device: &Device) -> Result<()> {
    let rotate = device.load(fixture!("hopper.ptx"))?.kernel("rotate_by_fours")?;
    let (rotate, mut values) = (rotate.with_workgroup_size(1)?, words(3, 8));
    let (input, out) = (device.upload(&values)?, poisoned::<u32>(device, 8)?);
    let run = |groups: u32| {
        let (counts, mut rec) = (device.upload(&[groups, 1, 1])?, device.record());
        // SAFETY: there is at most one workgroup for each word.
        unsafe { rec.dispatch_indirect(&rotate, &counts, args![input.read(), out.overwrite()])? };
        device.queue(0).submit(&rec.finish()?).send()?.wait()
    };
    assert_eq!(run(6).map_err(|error| error.kind()), Err(ErrorKind::InvalidArgument));
    run(8)?;
    values.chunks_mut(4).for_each(|cluster| cluster.rotate_left(1));
    assert_eq!(out.download::<u32>()?, values);
    Ok(())
}

/// Replays with a second table too, since re-pointing a graph's node must keep its cluster size.
fn assert_rotates(device: &Device, kernel: &Kernel, cluster: usize) -> Result<()> {
    let mut rec = device.record_reusable();
    let (input, out) = (rec.slot(64), rec.slot(64));
    let kernel = kernel.with_workgroup_size([1, 1, 1])?;
    // SAFETY: there is one workgroup for each word.
    unsafe { rec.dispatch(&kernel, [16, 1, 1], args![input.read(), out])? };
    let commands = rec.finish()?;

    let tables = [1, 2].map(|seed| (words(seed, 16), poisoned::<u32>(device, 16).unwrap()));
    for (values, out) in &tables {
        device.queue(0).submit(&commands).bind([&device.upload(values)?, out]).send()?.wait()?;
        let mut expected = values.clone();
        expected.chunks_mut(cluster).for_each(|cluster| cluster.rotate_left(1));
        assert_eq!(out.download::<u32>()?, expected);
    }
    Ok(())
}

fn early_launches_keep_their_order(device: &Device) -> Result<()> {
    const COUNT: usize = 1 << 14;
    let step = device.load(fixture!("hopper.ptx"))?.kernel("early_step")?;
    let step = step.with_workgroup_size([128, 1, 1])?.with_early_launch()?;
    let scratch = device.allocate(4 * COUNT)?;
    let mut rec = device.record_reusable();
    let data = rec.slot(4 * COUNT);
    for addend in 0..100u32 {
        // An early launch may also follow a copy or a barrier, which cannot trigger it.
        match addend {
            0 | 50 => rec.copy(data, &scratch)?,
            70 => rec.barrier(),
            _ => {}
        }
        // SAFETY: there is one thread for each word, and it waits before touching it.
        unsafe { rec.dispatch(&step, [COUNT as u32 / 128, 1, 1], args![data, addend])? };
    }
    let commands = rec.finish()?;

    let inputs = [words(1, COUNT), words(2, COUNT)];
    let buffers = [device.upload(&inputs[0])?, device.upload(&inputs[1])?];
    for (input, data) in inputs.iter().zip(&buffers) {
        device.queue(0).submit(&commands).bind([data]).send()?.wait()?;
        assert_eq!(data.download::<u32>()?, stepped(input, 0..100));
        assert_eq!(scratch.download::<u32>()?, stepped(input, 0..50));
    }
    Ok(())
}

fn a_global_is_shared_by_host_and_kernels(device: &Device) -> Result<()> {
    let executable = device.load(fixture!("basics.ptx"))?;
    let (table, scale) = (executable.global("table")?, basic(device, "scale_by_table")?);
    assert_error(executable.global("absent").err(), ErrorKind::NotFound, &["absent"]);
    assert_eq!(table.download::<u32>()?, [2, 3, 5, 7]);
    let input = words(1, 32);
    let data = device.upload(&input)?;

    run(device, |rec| {
        rec.update(&table.slice(4..12)?, &[11u32, 13])?;
        rec.barrier();
        // SAFETY: there is one thread for each word.
        unsafe { rec.dispatch(&scale, [1, 1, 1], args![data]) }
    })?;

    let factors = [2, 11, 13, 7].into_iter().cycle();
    let expected = input.iter().zip(factors).map(|(value, factor)| value.wrapping_mul(factor));
    assert_eq!(data.download::<u32>()?, expected.collect::<Vec<_>>());
    Ok(())
}

fn shared_memory_works_up_to_its_limit_and_is_refused_past_it(device: &Device) -> Result<()> {
    let (step, limit) = (basic(device, "step")?, device.info().limits.shared_memory);
    let refusal = step.with_shared_memory(limit + 1).err();
    assert_error(refusal, ErrorKind::OutOfRange, &[&limit.to_string(), &(limit + 1).to_string()]);

    // A smaller size chosen later must not lower what the larger one may use.
    let (large, small) = (step.with_shared_memory(limit)?, step.with_shared_memory(16)?);
    let input = words(1, 32);
    let data = device.upload(&input)?;
    // SAFETY: there is one thread for each word.
    run(device, |rec| unsafe {
        rec.dispatch(&small, [1, 1, 1], args![data, 1u32])?;
        rec.dispatch(&large, [1, 1, 1], args![data, 2u32])
    })?;
    assert_eq!(data.download::<u32>()?, stepped(&input, [1, 2]));
    Ok(())
}

fn a_grid_works_up_to_its_limit_and_is_refused_past_it(device: &Device) -> Result<()> {
    let nothing = device.load(fixture!("mixed.ptx"))?.kernel("nothing")?;
    let nothing = nothing.with_workgroup_size([1, 1, 1])?;
    // SAFETY: the kernel does nothing.
    let launch = |y| run(device, |rec| unsafe { rec.dispatch(&nothing, [1, y, 1], &[]) });
    launch(65_535)?;
    assert_error(launch(65_536).err(), ErrorKind::OutOfRange, &["nothing", "y = 65536", "65535"]);
    assert_works(device)
}
