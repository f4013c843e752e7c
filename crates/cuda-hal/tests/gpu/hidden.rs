//! What a kernel's code shows that its launch does not say: globals, stores, and kinds of scalar.

use hal_core::{Device, ErrorKind, Executable, Kernel, Result, args};

use super::support::{assert_error, fixture, run, tests};

tests! {
    Hopper: globals_are_ordered_like_buffers,
    Hopper: a_store_through_a_read_operand_is_ordered,
    Hopper: a_scalar_of_the_wrong_kind_is_refused,
    Hopper: early_launch_leaves_a_reader_of_constants_behind_its_writer,
}

fn kernel(code: &Executable, name: &str) -> Result<Kernel> {
    code.kernel(name)?.with_workgroup_size(1)
}

fn globals_are_ordered_like_buffers(device: &Device) -> Result<()> {
    for image in [fixture!("hidden.ptx"), fixture!("hidden.cubin")] {
        let code = device.load(image)?;
        let (read, write) = (kernel(&code, "read_late")?, kernel(&code, "write_late")?);
        let (offset, scale, out) =
            (code.global("offset")?, code.global("scale")?, device.allocate(4)?);
        offset.upload(&[10u32])?;
        scale.upload(&[100u32])?;
        // SAFETY: the kernels touch their one word, and their module's globals.
        unsafe {
            device.queue(1).dispatch(&read, 1, args![out]).send()?;
            scale.upload(&[200u32])?;
            offset.upload(&[20u32])?;
            assert_eq!(out.download::<u32>()?, [110]);

            device.queue(0).dispatch(&write, 1, args![30u32]).send()?;
            assert_eq!(device.queue(1).download::<u32>(&offset).send()?.wait()?, [30]);
            run(device, |rec| {
                rec.dispatch(&write, 1, args![40u32])?;
                rec.copy(&offset, &out)
            })?;
        }
        assert_eq!(out.download::<u32>()?, [40]);
    }
    Ok(())
}

fn a_store_through_a_read_operand_is_ordered(device: &Device) -> Result<()> {
    let code = device.load(fixture!("hidden.ptx"))?;
    let (read, between, out) =
        (kernel(&code, "read_late")?, device.allocate(4)?, device.allocate(8)?);
    code.global("scale")?.upload(&[7u32])?;
    let mut rec = device.record_reusable();
    // SAFETY: its PTX shows the store, which the declaration leaves out.
    unsafe { rec.dispatch(&read, 1, args![between.read()]) }?;
    rec.copy(&between, &out.slice(..4)?)?;
    device.queue(0).submit(&rec.finish()?).send()?;
    device.queue(1).copy(&between, &out.slice(4..)?).send()?;
    assert_eq!(out.download::<u32>()?, [7, 7]);
    Ok(())
}

fn a_scalar_of_the_wrong_kind_is_refused(device: &Device) -> Result<()> {
    let sine = kernel(&device.load(fixture!("hidden.ptx"))?, "sine")?;
    let (out, mut rec) = (device.allocate(4)?, device.record());
    let count = rec.variable::<u32>();
    // SAFETY: the kernel writes one float.
    let mut launch = |args: &[hal_core::Arg<'_>]| unsafe { rec.dispatch(&sine, 1, args) }.err();
    let refused = |error, words| assert_error(error, ErrorKind::InvalidArgument, &["sine", words]);
    refused(launch(args![out, 2, 1f64, 1]), "argument 1: a float is wanted, but an integer");
    refused(launch(args![out, count, 1f64, 1]), "argument 1: a float is wanted, but an integer");
    refused(launch(args![out, 2f32, out, 1]), "argument 2: a float is wanted, but a buffer");
    refused(launch(args![out, 2f32, 1f64, 1f32]), "argument 3: an integer is wanted, but a float");
    assert_eq!(launch(args![out, 2f32, 1f64, 1u32]), None);
    Ok(())
}

fn early_launch_leaves_a_reader_of_constants_behind_its_writer(device: &Device) -> Result<()> {
    let code = device.load_for_early_launch(fixture!("hidden.ptx"))?;
    let (store, read) = (kernel(&code, "store_after_trigger")?, kernel(&code, "read_scale")?);
    let (scale, out) = (code.global("scale")?, device.allocate(4 * 200)?);
    run(device, |rec| {
        // SAFETY: each kernel writes its one word.
        (0..200).try_for_each(|turn| unsafe {
            rec.dispatch(&store, 1, args![scale, turn as u32 + 1])?;
            rec.dispatch(&read, 1, args![out.slice(4 * turn..4 * turn + 4)?])
        })
    })?;
    assert_eq!(out.download::<u32>()?, Vec::from_iter(1..=200));
    Ok(())
}
