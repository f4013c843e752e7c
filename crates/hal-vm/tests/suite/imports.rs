//! The runtime functions that compiled models seldom call.

use hal_core::ErrorKind::{FailedPrecondition, NotFound, OutOfRange};
use hal_core::{Device, Pod, Result};
use hal_vm::{Module, Tensor, Value};

use super::{assert_fails, call, load, safetensors, tensor};

const IMPORTS: &[u8] = include_bytes!("../fixtures/imports.vmfb");

super::tests![
    a_wait_may_come_before_its_signal,
    a_failed_fence_stops_what_waits_for_it,
    waiting_for_a_fence_that_nothing_signals_is_an_error,
    an_indirect_dispatch_runs_the_grid_in_its_buffer,
    gather_places_parts_of_splats_and_data,
    a_view_must_fit_its_buffer,
];

fn bytes<T: Pod>(values: &[T]) -> Value {
    Value::Bytes(bytemuck::cast_slice(values).to_vec())
}

fn a_wait_may_come_before_its_signal(device: &Device) -> Result<()> {
    const PENDING: i32 = 17;
    const TIMED_OUT: i32 = 4;
    let mut model = load(device, IMPORTS)?;
    for _ in 0..3 {
        let words = Tensor::from_slice(device, &[3], &[-1, -2, -3])?;
        let statuses = model.call("wait_before_signal", &[(&words).into()])?;
        assert!(
            matches!(statuses[..], [Value::I32(PENDING), Value::I32(TIMED_OUT), Value::I32(0)]),
            "{statuses:?}"
        );
        assert_eq!(words.to_vec::<i32>()?, [7, 7, 14]);
    }
    Ok(())
}

fn a_failed_fence_stops_what_waits_for_it(device: &Device) -> Result<()> {
    let mut model = load(device, IMPORTS)?;
    let target = Tensor::from_slice(device, &[5], &[9u8; 5])?;
    let mut update = |status: i32, data: [u8; 4]| {
        call::<u8>(&mut model, "update_unless", &[status.into(), bytes(&data), (&target).into()])
    };
    assert_eq!(update(0, [1, 2, 3, 4])?, [1, 2, 3, 4, 9]);
    assert_fails(update(5, [0; 4]), NotFound, "the module failed a fence");
    assert_fails(target.to_bytes(), NotFound, "the module failed a fence");
    assert_eq!(update(0, [5, 6, 7, 8])?, [5, 6, 7, 8, 9]);
    Ok(())
}

fn waiting_for_a_fence_that_nothing_signals_is_an_error(device: &Device) -> Result<()> {
    let outcome = load(device, IMPORTS)?.call("wait_for_nothing", &[]);
    assert_fails(outcome, FailedPrecondition, "a fence that it never signals");
    Ok(())
}

fn an_indirect_dispatch_runs_the_grid_in_its_buffer(device: &Device) -> Result<()> {
    // The first executable doubles 1,024 floats, and its first workgroup starts at the first.
    let kernels = Module::new(super::calls::MODEL)?;
    let is_ours = |format: &str| device.info().formats.iter().any(|ours| ours == format);
    let double = kernels.executables().into_iter().find(|it| is_ours(it.format)).unwrap();
    let mut model = load(device, IMPORTS)?;
    for (workgroups, expected) in [(0u32, -1.0), (1, 6.0)] {
        let (counts, x) = (tensor(device, &[3], &[0; 3]), tensor(device, &[1024], &[3f32; 1024]));
        let y = Tensor::from_slice(device, &[1024], &[-1f32; 1024])?;
        let inputs = [bytes(double.image), bytes(&[workgroups, 1, 1]), counts, x, (&y).into()];
        model.call("dispatch_indirect", &inputs)?.wait()?;
        assert_eq!(y.to_vec::<f32>()?[0], expected);
    }
    Ok(())
}

fn a_view_must_fit_its_buffer(device: &Device) -> Result<()> {
    const F32: i32 = 0x2100_0020;
    const I4: i32 = 0x1000_0004;
    let mut model = load(device, IMPORTS)?;
    let mut view = |len: i64, element: i32, [rows, columns]: [i64; 2]| {
        let bytes = tensor(device, &[16], &[7u8; 16]);
        let inputs = [bytes, len.into(), element.into(), rows.into(), columns.into()];
        model.call("view", &inputs)?.tensor(0)?.to_bytes()
    };
    assert_eq!(view(16, F32, [2, 2])?, [7; 16]);
    assert_eq!(view(16, F32, [1, 1])?, [7; 4]);
    assert_eq!(view(5, I4, [3, 3])?, [7; 5]);
    assert_eq!(view(0, F32, [0, 9])?, [0; 0]);
    assert_fails(
        view(8, F32, [2, 2]),
        OutOfRange,
        "2x2xf32 tensor of 16 bytes, but its buffer has 8",
    );
    assert_fails(view(4, I4, [3, 3]), OutOfRange, "of 5 bytes, but its buffer has 4");
    assert_fails(view(16, F32, [1 << 62, 4]), OutOfRange, "too large");
    Ok(())
}

fn gather_places_parts_of_splats_and_data(device: &Device) -> Result<()> {
    let mut parameters = safetensors("", &[("word", &[f32::from_le_bytes([1, 2, 3, 4])])])?;
    parameters
        .add("", &hal_weights::Weights::from_bytes(include_bytes!("../fixtures/splats.irpa"))?);
    let module = Module::new(IMPORTS)?;
    // SAFETY: `gather` dispatches nothing.
    let mut model = unsafe { module.loader(device).parameters(&parameters).load() }?;
    let target = Tensor::from_slice(device, &[12], &[0xffu8; 12])?;
    // `halves` repeats the bytes 1 2, `ones` is all ones, and `word` is 1 2 3 4.
    let keys = bytes(&[[0u32, 6], [6, 4], [10, 4]]);
    // From where in the parameter, to where in the target, and how many bytes.
    let spans = bytes(&[[1u64, 0, 3], [0, 4, 2], [1, 7, 3]]);
    model.call("gather", &[(&target).into(), keys, bytes(b"halvesonesword"), spans])?.wait()?;
    assert_eq!(target.to_bytes()?, [2, 1, 2, 0xff, 1, 1, 0xff, 2, 3, 4, 0xff, 0xff]);
    Ok(())
}
