//! Kernels from IREE, nvcc and Triton, against results computed on the host.

use cuda_hal::triton;
use hal_core::{Arg, AsArg, Device, ErrorKind, In, InOut, Result, args};

use super::support::{assert_error, assert_works, fixture, poisoned, random, run, tests};

tests! {
    AnyGpu: iree_container_with_header_runs,
    AnyGpu: bare_iree_container_runs,
    AnyGpu: legacy_iree_container_runs,
    AnyGpu: mixed_arguments_reach_ptx,
    Hopper: mixed_arguments_reach_a_cubin,
    AnyGpu: mixed_arguments_reach_a_fatbin,
    AnyGpu: mixed_arguments_reach_a_compressed_fatbin,
    Hopper: a_concatenated_fatbin_gives_the_part_for_this_gpu,
    Hopper: arguments_over_4_kib_reach_the_kernel,
    Hopper: triton_softmax_runs,
    Hopper: triton_supplies_clusters_and_scratch_memory,
    AnyGpu: matmul_uses_over_48_kib_of_shared_memory,
    AnyGpu: future_ptx_is_refused_with_both_versions,
    AnyGpu: invalid_ptx_is_refused_with_the_compilers_log,
    AnyGpu: code_for_another_architecture_is_refused,
}

fn floats(seed: u64, count: usize) -> Vec<f32> {
    random(seed, count, |rng| rng.f32() * 8.0 - 4.0)
}

fn iree_container_with_header_runs(device: &Device) -> Result<()> {
    multiply(device, fixture!("multiply-iree-3.14.fb"), 2)
}

fn bare_iree_container_runs(device: &Device) -> Result<()> {
    multiply(device, fixture!("multiply-iree-3.8.fb"), 2)
}

fn legacy_iree_container_runs(device: &Device) -> Result<()> {
    multiply(device, fixture!("multiply-iree-2023.fb"), 1)
}

/// Each input's length is passed as `words_per_length` constants, low half first.
fn multiply(device: &Device, image: &[u8], words_per_length: usize) -> Result<()> {
    const COUNT: usize = 1001;
    let kernel = device.load(image)?.kernel_at(0)?;
    let (a, b) = (floats(1, COUNT), floats(2, COUNT));
    let buffers = [device.upload(&a)?, device.upload(&b)?, poisoned::<f32>(device, COUNT + 1)?];
    let lengths = [COUNT as u32, 0][..words_per_length].repeat(2);
    let args = buffers.iter().map(AsArg::as_arg).chain(lengths.iter().map(AsArg::as_arg));
    let args: Vec<Arg<'_>> = args.collect();
    let grid = (COUNT as u32).div_ceil(kernel.info().workgroup_size.unwrap()[0]);

    // SAFETY: the kernel touches `COUNT` floats of each buffer.
    run(device, |rec| unsafe { rec.dispatch(&kernel, [grid, 1, 1], &args) })?;

    let product = a.iter().zip(&b).map(|(a, b)| (a * b).to_bits());
    assert_eq!(buffers[2].download::<u32>()?, product.chain([u32::MAX]).collect::<Vec<_>>());
    Ok(())
}

fn mixed_arguments_reach_ptx(device: &Device) -> Result<()> {
    mixed(device, fixture!("mixed.ptx"))
}

fn mixed_arguments_reach_a_cubin(device: &Device) -> Result<()> {
    mixed(device, fixture!("mixed.cubin"))
}

fn mixed_arguments_reach_a_fatbin(device: &Device) -> Result<()> {
    mixed(device, fixture!("mixed.fatbin"))
}

fn mixed_arguments_reach_a_compressed_fatbin(device: &Device) -> Result<()> {
    mixed(device, fixture!("mixed-lz4.fatbin"))
}

fn mixed(device: &Device, image: &[u8]) -> Result<()> {
    const COUNT: u32 = 1000;
    let (tag, bias, shift) = (201u8, -0x0123_4567_89ab_cdef_i64, -12345i16);
    let (scale, offset, mask) = (0x7654_3210_i64, -77i64, 0x0f1e_2d3c_4b5a_6978_i64);
    // `Affine`: on a little-endian machine the top half of `offset` falls in its padding.
    let affine = [scale, offset, mask];
    let executable = device.load(image)?;
    let kernel = executable.kernel("mixed")?.with_workgroup_size([128, 1, 1])?;
    let nothing = executable.kernel("nothing")?.with_workgroup_size([1, 1, 1])?;
    let values = random(3, COUNT as usize, |rng| rng.i32(..));
    let (input, out) = (device.upload(&values)?, poisoned::<i64>(device, values.len())?);

    // SAFETY: `mixed` touches `COUNT` elements of each buffer, and `nothing` none.
    run(device, |rec| unsafe {
        rec.dispatch(&nothing, [1, 1, 1], &[])?;
        rec.dispatch(&kernel, [8, 1, 1], args![tag, input.read(), bias, shift, affine, COUNT, out])
    })?;

    let rest = bias + i64::from(tag) + i64::from(shift);
    let expected = values.iter().map(|&value| ((i64::from(value) * scale + offset) ^ mask) + rest);
    assert_eq!(out.download::<i64>()?, expected.collect::<Vec<_>>());
    Ok(())
}

fn a_concatenated_fatbin_gives_the_part_for_this_gpu(device: &Device) -> Result<()> {
    let executable = device.load(fixture!("concatenated.fatbin"))?;
    for kernel in cuda_hal::image::Image::parse(fixture!("hopper.ptx"))?.kernels() {
        executable.kernel(&kernel.name)?;
    }
    assert_eq!(executable.kernel("mixed").unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}

fn arguments_over_4_kib_reach_the_kernel(device: &Device) -> Result<()> {
    let pick = device.load(fixture!("wide.cubin"))?.kernel("pick")?;
    let pick = pick.with_workgroup_size([1, 1, 1])?;
    let (wide, out) = (super::support::words(4, 1100), poisoned::<u32>(device, 1)?);
    let args = [Arg::bytes(bytemuck::cast_slice(&wide)), 1099u32.as_arg(), out.as_arg()];
    // SAFETY: the index is within the struct, and one word is written.
    run(device, |rec| unsafe { rec.dispatch(&pick, [1, 1, 1], &args) })?;
    assert_eq!(out.download::<u32>()?, [wide[1099]]);
    Ok(())
}

fn triton_softmax_runs(device: &Device) -> Result<()> {
    const ROWS: usize = 37;
    const COLUMNS: usize = 300;
    let softmax = triton::kernel(
        &device.load(fixture!("triton/softmax.cubin"))?,
        fixture!("triton/softmax.json"),
    )?;
    let values = floats(5, ROWS * COLUMNS);
    let (x, out) = (device.upload(&values)?, poisoned::<f32>(device, values.len())?);
    // SAFETY: there is one workgroup for each row.
    run(device, |rec| unsafe {
        rec.dispatch(&softmax, ROWS as u32, args![x.read(), out, COLUMNS as u32])
    })?;

    for (row, found) in values.chunks(COLUMNS).zip(out.download::<f32>()?.chunks(COLUMNS)) {
        let sum: f64 = row.iter().map(|&x| f64::from(x).exp()).sum();
        for (&x, &found) in row.iter().zip(found) {
            let expected = f64::from(x).exp() / sum;
            assert!((f64::from(found) / expected - 1.0).abs() < 1e-5, "{found}, not {expected}");
        }
    }
    Ok(())
}

fn triton_supplies_clusters_and_scratch_memory(device: &Device) -> Result<()> {
    const MOST: u32 = 40 * 1024;
    let values = floats(5, MOST as usize);
    let x = device.array(&values)?;
    for (code, json) in [
        (fixture!("triton/paired.ptx"), fixture!("triton/paired.json")),
        (fixture!("triton/described.cubin"), fixture!("triton/described.json")),
    ] {
        let executable = device.load(code)?;
        assert_error(
            triton::kernel(&executable, b"{}").err(),
            ErrorKind::InvalidArgument,
            &["Triton"],
        );
        // SAFETY: each program doubles 1,024 of the first `count` items.
        let double = unsafe {
            triton::kernel(&executable, json)?.declare::<(In<f32, 16>, InOut<f32, 16>, u32)>(
                |(x, out, count)| {
                    x.require([count])?;
                    out.require([count]).map(|()| [count / 1024, 1, 1])
                },
            )
        }?;
        let mut rec = device.record_reusable();
        let (out, count) = (rec.array_slot(MOST as usize), rec.variable_in(0..=MOST));
        rec.fill(out, 0.0)?;
        rec.launch(&double, (&x, out, count))?;
        let (commands, out) = (rec.finish()?, device.zeros::<f32>(MOST as usize)?);
        for items in [1024, MOST, 0, 3 * 1024] {
            device.queue(0).submit(&commands).bind([&out]).set(count, items).send()?;
            let expected =
                values.iter().zip(0..).map(|(x, at)| if at < items { 2.0 * x } else { 0.0 });
            assert!(expected.eq(out.download()?), "{double:?} over {items} items");
        }
    }
    Ok(())
}

fn matmul_uses_over_48_kib_of_shared_memory(device: &Device) -> Result<()> {
    const SIDE: usize = 192;
    let matmul = device.load(fixture!("matmul.ptx"))?.kernel("matmul")?;
    let matmul = matmul.with_workgroup_size([16, 16, 1])?.with_shared_memory(72 << 10)?;
    // Small integers, so that every order of summation is exact.
    let [a, b] = [6, 7].map(|seed| random(seed, SIDE * SIDE, |rng| f32::from(rng.i8(..))));
    let (left, right) = (device.upload(&a)?, device.upload(&b)?);
    let c = poisoned::<f32>(device, SIDE * SIDE)?;

    // SAFETY: the launch has the shape that `matmul.cu` asks for.
    run(device, |rec| unsafe {
        rec.dispatch(&matmul, [2, 2, 1], args![left.read(), right.read(), c, SIDE as i32])
    })?;

    let element =
        |i: usize| (0..SIDE).map(|k| a[i / SIDE * SIDE + k] * b[k * SIDE + i % SIDE]).sum();
    assert_eq!(c.download::<f32>()?, (0..SIDE * SIDE).map(element).collect::<Vec<f32>>());
    Ok(())
}

fn ptx(version: &str, target: &str, body: &str) -> Vec<u8> {
    format!(".version {version}\n.target {target}\n.address_size 64\n.entry k() {{ {body} }}")
        .into()
}

fn future_ptx_is_refused_with_both_versions(device: &Device) -> Result<()> {
    let mut version = 0;
    // SAFETY: the pointer is valid.
    unsafe { (cuda_driver_sys::Api::load().unwrap().cuDriverGetVersion)(&mut version) };
    let driver = format!("{}.{}", version / 1000, version % 1000 / 10);
    let refusal = device.load(&ptx("99.1", "sm_75", "ret;")).err();
    assert_error(refusal, ErrorKind::Incompatible, &["99.1", &driver]);
    assert_works(device)
}

fn invalid_ptx_is_refused_with_the_compilers_log(device: &Device) -> Result<()> {
    let refusal = device.load(&ptx("8.0", "sm_75", "mov.u32 undeclared, 1;")).err();
    assert_error(refusal, ErrorKind::InvalidArgument, &["line 4", "undeclared"]);
    assert_works(device)
}

fn code_for_another_architecture_is_refused(device: &Device) -> Result<()> {
    // Byte 49 is the architecture in the ELF flags. No GPU that CUDA 12 supports is sm_30.
    let mut cubin = fixture!("mixed.cubin").to_vec();
    cubin[49] = 30;
    assert_error(device.load(&cubin).err(), ErrorKind::Incompatible, &["sm_30"]);
    let ptx = b".version 8.0 .target sm_990 .address_size 64 .entry idle { ret; }";
    assert_error(device.load(ptx).err(), ErrorKind::Incompatible, &["compute_990"]);
    assert_works(device)
}
