//! Imports that other modules and closures provide.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use hal_core::ErrorKind::{
    Aborted, FailedPrecondition, Incompatible, InvalidArgument, Unsupported,
};
use hal_core::{Device, Result, Semaphore, error};
use hal_vm::{Model, Module, Tensor, Value};

use super::{assert_fails, call, load, tensor};

super::tests![
    a_module_calls_a_library_whose_state_forks_copy,
    an_import_that_is_missing_or_differs_is_named,
    a_library_that_is_too_old_is_refused,
    the_last_fork_deinitializes_the_modules_in_reverse,
    a_closure_that_fails_after_a_store_leaves_no_usable_state,
    a_closure_takes_and_returns_scalars,
    a_closure_between_kernels_need_not_block,
    a_call_after_a_closure_has_panicked_starts_afresh,
    a_closure_that_fails_or_returns_the_wrong_values_is_named,
];

const APPLICATION: &[u8] = include_bytes!("../fixtures/application.vmfb");
const LIBRARY: &[u8] = include_bytes!("../fixtures/library.vmfb");

fn a_module_calls_a_library_whose_state_forks_copy(device: &Device) -> Result<()> {
    let application = Module::new(APPLICATION)?;
    // SAFETY: the fixtures are our own.
    let mut model = unsafe { application.loader(device).link(&Module::new(LIBRARY)?).load() }?;
    let x = [tensor(device, &[4], &[1f32, 2.0, 3.0, 4.0])];
    assert_eq!(call::<f32>(&mut model, "main", &x)?, [5.0, 9.0, 13.0, 17.0]);
    for mut model in [model.fork(&device.queue(1))?, model] {
        assert_eq!(call::<f32>(&mut model, "main", &x)?, [11.0, 15.0, 19.0, 23.0]);
        let short = [tensor(device, &[3], &[1f32; 3])];
        assert_fails(model.call("main", &short), InvalidArgument, "main: input 0 must be 4xf32");
    }
    Ok(())
}

fn an_import_that_is_missing_or_differs_is_named(device: &Device) -> Result<()> {
    assert_fails(
        load(device, APPLICATION),
        Unsupported,
        r#""library.step", which is not provided"#,
    );

    // With its zip left off a module has no checksum, so an import can be renamed.
    let renamed = |fixture: &[u8], from: &[u8], to: &[u8]| {
        let mut file = fixture[64..].to_vec();
        while let Some(start) = file.windows(from.len()).position(|bytes| bytes == from) {
            file[start..][..to.len()].copy_from_slice(to);
        }
        Module::new(file)
    };
    let application = renamed(APPLICATION, b"library.step", b"endless.spin")?;
    let endless = Module::new(include_bytes!("../fixtures/endless.vmfb"))?;
    // SAFETY: neither has kernels.
    let loaded = unsafe { application.loader(device).link(&endless).load() };
    assert_fails(loaded, Incompatible, r#"calls "endless.spin" as "0r_r", but it takes []"#);
    Ok(())
}

const SERVICE: &[u8] = include_bytes!("../fixtures/service-2.vmfb");

/// Loads `client.vmfb` on `service`. Both call `note` with a number.
fn load_client(
    device: &Device,
    service: &'static [u8],
    note: impl Fn(i32) -> Result<()> + Send + Sync + 'static,
) -> Result<Model> {
    let client = Module::new(include_bytes!("../fixtures/client.vmfb"))?;
    let loader =
        client.loader(device).link(&Module::new(service)?).function("host.note", move |inputs| {
            let &[Value::I32(number)] = inputs else { panic!("{inputs:?}") };
            note(number).map(|()| Vec::new())
        });
    // SAFETY: neither has kernels.
    unsafe { loader.load() }
}

fn a_library_that_is_too_old_is_refused(device: &Device) -> Result<()> {
    let loaded = load_client(device, include_bytes!("../fixtures/service-1.vmfb"), |_| Ok(()));
    assert_fails(
        loaded,
        Incompatible,
        "needs version 2 of `service`, but the linked one is version 1",
    );
    Ok(())
}

fn the_last_fork_deinitializes_the_modules_in_reverse(device: &Device) -> Result<()> {
    let (sender, notes) = mpsc::channel();
    let model = load_client(device, SERVICE, move |number| {
        sender.send(number).map_err(hal_core::Error::other)
    })?;
    let fork = model.fork(&device.queue(1))?;
    drop(model);
    assert_eq!(notes.try_iter().count(), 0);
    drop(fork);
    assert_eq!(Vec::from_iter(notes.try_iter()), [20, 10]);
    Ok(())
}

fn a_closure_that_fails_after_a_store_leaves_no_usable_state(device: &Device) -> Result<()> {
    for (input, cause) in
        [(1, "half written: step: host.note: no"), (2, "half written: it panicked")]
    {
        let mut model = load_client(device, SERVICE, |number| match number {
            1 => Err(error!(Aborted, "no")),
            2 => std::panic::resume_unwind(Box::new(())),
            _ => Ok(()),
        })?;
        model.call("step", &[0.into()])?;
        let failed = catch_unwind(AssertUnwindSafe(|| model.call("step", &[input.into()])));
        assert!(!matches!(failed, Ok(Ok(_))));
        assert_fails(model.call("step", &[0.into()]), FailedPrecondition, cause);
        assert_fails(model.fork(&device.queue(1)), FailedPrecondition, cause);
    }
    Ok(())
}

fn with_divide(device: &Device, divide: fn(&[Value]) -> Result<Vec<Value>>) -> Result<Model> {
    let module = Module::new(include_bytes!("../fixtures/callbacks.vmfb"))?;
    let loader = module.loader(device).function("host.divide", divide);
    // SAFETY: the fixture is our own.
    unsafe { loader.function("host.pass", |inputs| Ok(inputs.to_vec())).load() }
}

fn a_closure_takes_and_returns_scalars(device: &Device) -> Result<()> {
    let mut model = with_divide(device, |inputs| {
        let &[Value::I32(a), Value::I32(b)] = inputs else { panic!("{inputs:?}") };
        Ok(vec![(a / b).into(), (a % b).into(), (a as f32 / b as f32).into()])
    })?;
    let outputs = model.call("divide", &[7.into(), 2.into()])?;
    assert!(matches!(outputs[..], [Value::I32(3), Value::I32(1), Value::F32(3.5)]), "{outputs:?}");
    Ok(())
}

fn a_closure_between_kernels_need_not_block(device: &Device) -> Result<()> {
    let mut model = with_divide(device, |_| unreachable!())?;
    let gate = Semaphore::new();
    let x = Tensor::from_slice(device, &[4], &[1f32, 2.0, 3.0, 4.0])?.after(&gate.at(1));
    let outputs = model.call("between_kernels", &[x.into()])?;
    gate.signal(1)?;
    assert_eq!(outputs.tensor(0)?.to_vec::<f32>()?, [4.0, 16.0, 36.0, 64.0]);
    Ok(())
}

fn a_call_after_a_closure_has_panicked_starts_afresh(device: &Device) -> Result<()> {
    let mut model = with_divide(device, |_| std::panic::resume_unwind(Box::new(())))?;
    let divide = AssertUnwindSafe(|| model.call("divide", &[7.into(), 2.into()]));
    assert!(catch_unwind(divide).is_err());
    let x = [tensor(device, &[4], &[1f32; 4])];
    assert_eq!(call::<f32>(&mut model, "between_kernels", &x)?, [4.0; 4]);
    Ok(())
}

fn a_closure_that_fails_or_returns_the_wrong_values_is_named(device: &Device) -> Result<()> {
    let divide = |closure| with_divide(device, closure)?.call("divide", &[7.into(), 2.into()]);
    assert_fails(divide(|_| Err(error!(Aborted, "no"))), Aborted, "divide: host.divide: no");
    assert_fails(divide(|_| Ok(vec![])), InvalidArgument, "it returned 0 values, not 3");
    let wrong = divide(|_| Ok(vec![1.into(), Value::Null, 1f32.into()]));
    assert_fails(wrong, InvalidArgument, "host.divide: output 1: expected an i32, not null");
    Ok(())
}
