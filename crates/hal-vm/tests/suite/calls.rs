//! Calling stateless models and test modules.

use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread;

use hal_core::ErrorKind::{Aborted, InvalidArgument, NotFound, OutOfRange};
use hal_core::{Device, Result, Semaphore, error};
use hal_vm::{ElementType, Module, Tensor, Value};

use super::{assert_fails, call, load, tensor};

pub(super) const MODEL: &[u8] = include_bytes!("../fixtures/model.vmfb");

super::tests![
    a_recorded_command_buffer_serves_many_calls_in_flight,
    dynamic_shapes_take_any_size,
    tensors_and_arrays_share_their_memory,
    embedded_weights_reach_the_device,
    outputs_feed_the_next_call_on_another_queue,
    the_host_reads_results_to_loop_and_to_return_scalars,
    a_blocking_function_returns_before_its_input_is_ready,
    an_async_function_can_be_awaited,
    a_failed_input_fails_its_call_and_no_other,
    wrong_inputs_are_named_and_the_model_still_runs,
    a_loop_of_calls_reuses_its_memory,
    early_launch_changes_no_result,
    true_checks_pass_and_false_ones_name_the_element,
];

fn ramp(start: u16) -> Vec<f32> {
    (start..start + 1024).map(f32::from).collect()
}

fn times(values: &[f32], factor: f32) -> Vec<f32> {
    values.iter().map(|value| value * factor).collect()
}

fn a_recorded_command_buffer_serves_many_calls_in_flight(device: &Device) -> Result<()> {
    let mut model = load(device, MODEL)?;
    let inputs: Vec<_> = (1..20).map(|start| tensor(device, &[1024], &ramp(start))).collect();
    let outputs: Vec<_> = inputs.chunks(1).map(|input| model.call("double", input)).collect();
    for (start, output) in (1..).zip(outputs) {
        assert_eq!(output?.tensor(0)?.to_vec::<f32>()?, times(&ramp(start), 2.0));
    }
    Ok(())
}

fn dynamic_shapes_take_any_size(device: &Device) -> Result<()> {
    let mut model = load(device, MODEL)?;
    for [rows, columns] in [[1, 1], [3, 5], [0, 4], [67, 129]] {
        let x: Vec<i32> = (-7..).take(rows * columns).collect();
        let outputs = model.call("module.square", &[tensor(device, &[rows, columns], &x)])?;
        let y = outputs.tensor(0)?;
        assert_eq!((y.shape(), y.element_type()), (&[rows, columns][..], ElementType::I32));
        assert_eq!(y.to_vec::<i32>()?, x.iter().map(|x| x * x).collect::<Vec<_>>());
    }
    Ok(())
}

fn embedded_weights_reach_the_device(device: &Device) -> Result<()> {
    let x = tensor(device, &[2, 3], &[1f32, 0.0, 0.0, 0.0, 1.0, -1.0]);
    // The weights squared are [[30, 36, 45], [66, 81, 102], [109, 134, 169]].
    let y = call::<f32>(&mut load(device, MODEL)?, "layers", &[x])?;
    assert_eq!(y, [30.0, 36.0, 45.0, -43.0, -53.0, -67.0]);
    Ok(())
}

fn outputs_feed_the_next_call_on_another_queue(device: &Device) -> Result<()> {
    let first = load(device, MODEL)?;
    let mut models = [first.fork(&device.queue(1))?, first];
    let mut outputs = models[1].call("double", &[tensor(device, &[1024], &ramp(1))])?;
    for turn in 0..19 {
        outputs = models[turn % 2].call("double", &outputs)?;
    }
    assert_eq!(outputs.tensor(0)?.to_vec::<f32>()?, times(&ramp(1), 1_048_576.0));
    Ok(())
}

fn the_host_reads_results_to_loop_and_to_return_scalars(device: &Device) -> Result<()> {
    let mut model = load(device, MODEL)?;
    let inputs = [2, 100_000].map(|value: i32| tensor(device, &[], &[value]));
    assert_eq!(call::<i32>(&mut model, "triple_until", &inputs)?, [2 * 3i32.pow(10)]);
    let picked = model.call("pick", &[tensor(device, &[4], &[5f32, 6.0, 7.5, 8.0]), 2.into()])?;
    assert!(matches!(picked[..], [Value::F32(7.5)]), "{picked:?}");
    Ok(())
}

fn a_blocking_function_returns_before_its_input_is_ready(device: &Device) -> Result<()> {
    let (mut model, gate) = (load(device, MODEL)?, Semaphore::new());
    let (buffer, queue) = (device.upload(&ramp(1))?, device.queue(1));
    let filled = queue.fill(&buffer, 1.5f32).after(&gate.at(1)).send()?;
    let x = Tensor::from_buffer(buffer, ElementType::F32, &[1024])?.after(&filled);
    let outputs = model.call("double", &[x.into()])?;
    assert!(outputs.tensor(0)?.ready().iter().any(|point| point.query().is_pending()));
    gate.signal(1)?;
    assert_eq!(outputs.tensor(0)?.to_vec::<f32>()?, [3.0; 1024]);
    Ok(())
}

fn an_async_function_can_be_awaited(device: &Device) -> Result<()> {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut model, gate) = (load(device, MODEL)?, Semaphore::new());
    let x = Tensor::from_slice(device, &[4], &[1f32, -2.0, 3.0, -4.0])?.after(&gate.at(1));
    let mut future = std::pin::pin!(model.call("negate$async", &[x.into()])?.into_future());
    let waker = Arc::new(Unpark(thread::current())).into();
    let mut context = Context::from_waker(&waker);
    assert!(future.as_mut().poll(&mut context).is_pending());
    gate.signal(1)?;
    let outputs = loop {
        match future.as_mut().poll(&mut context) {
            Poll::Ready(outputs) => break outputs?,
            Poll::Pending => thread::park(),
        }
    };
    assert_eq!(outputs.tensor(0)?.to_vec::<f32>()?, [-1.0, 2.0, -3.0, 4.0]);
    Ok(())
}

fn a_failed_input_fails_its_call_and_no_other(device: &Device) -> Result<()> {
    let (mut model, gate) = (load(device, MODEL)?, Semaphore::new());
    let x = Tensor::from_slice(device, &[1024], &ramp(1))?;
    let doomed = model.call("double", &[x.clone().after(&gate.at(1)).into()])?;
    let sound = model.call("double", &[x.into()])?;
    gate.fail(error!(Aborted, "the camera is unplugged"));
    assert_fails(doomed.wait(), Aborted, "the camera is unplugged");
    assert_fails(doomed.tensor(0)?.to_bytes(), Aborted, "the camera is unplugged");
    assert_eq!(sound.tensor(0)?.to_vec::<f32>()?, times(&ramp(1), 2.0));
    Ok(())
}

fn wrong_inputs_are_named_and_the_model_still_runs(device: &Device) -> Result<()> {
    let mut model = load(device, MODEL)?;
    let four = || tensor(device, &[4], &[1f32; 4]);
    let elsewhere = tensor(&cpu_hal::open("cpu")?, &[1024], &ramp(1));
    let cases = [
        ("double", vec![], "double: 0 inputs were given, but it takes 1"),
        ("double", vec![four()], "double: input 0 must be 1024xf32, not 4xf32"),
        ("double", vec![tensor(device, &[1024], &[1; 1024])], "must be 1024xf32, not 1024xi32"),
        ("double", vec![1.5f32.into()], "input 0: expected a tensor, not the f32 1.5"),
        ("double", vec![Value::Null], "input 0 must be 1024xf32, not null"),
        ("double", vec![elsewhere], "input 0: the tensor is on"),
        ("square", vec![four()], "input 0 must be ?x?xi32, not 4xf32"),
        ("triple_until", vec![tensor(device, &[], &[1]), four()], "input 1 must be i32, not 4xf32"),
        ("pick", vec![four(), four()], "input 1: expected an i64, not a 4xf32 tensor"),
        ("pick", vec![four(), 1.5.into()], "input 1: expected an i64, not the f64 1.5"),
    ];
    for (function, inputs, cause) in cases {
        assert_fails(model.call(function, &inputs), InvalidArgument, cause);
    }
    assert_fails(model.call("triple", &[]), NotFound, r#"has ["double", "square""#);
    assert_fails(model.call("pick", &[four(), 4.into()]), OutOfRange, "4 bytes at offset 16");
    assert_fails(
        Tensor::from_slice(device, &[2, 3], &[1f32; 5]),
        InvalidArgument,
        "24 bytes, not 20",
    );

    let outputs = model.call("double", &[tensor(device, &[1024], &ramp(1))])?;
    assert_fails(outputs.tensor(0)?.to_vec::<i32>(), InvalidArgument, "1024xf32 is not of i32");
    assert_eq!(outputs.tensor(0)?.to_vec::<f32>()?, times(&ramp(1), 2.0));
    Ok(())
}

fn a_loop_of_calls_reuses_its_memory(device: &Device) -> Result<()> {
    let (mut model, x) = (load(device, MODEL)?, [tensor(device, &[2, 3], &[1f32; 6])]);
    for _ in 0..200 {
        model.call("layers", &x)?.wait()?;
    }
    let stats = device.memory_stats(hal_core::MemoryKind::Device);
    assert!(stats.peak < 16 * 256, "{stats:?}");
    Ok(())
}

fn early_launch_changes_no_result(device: &Device) -> Result<()> {
    let module = Module::new(MODEL)?;
    // SAFETY: the fixture is our own.
    let plain = unsafe { module.loader(device).without_early_launch().load() }?;
    let [plain, early] = [plain, load(device, MODEL)?].map(|mut model| {
        // Each call has two dependent kernels, and reuses the memory that the last one wrote.
        let inputs = (0..200u8).map(|start| tensor(device, &[2, 3], &ramp(start.into())[..6]));
        let outputs: Vec<_> = inputs.map(|x| model.call("layers", &[x])).collect();
        outputs.into_iter().map(|y| y?.tensor(0)?.to_bytes()).collect::<Result<Vec<_>>>()
    });
    assert_eq!(early?, plain?);
    Ok(())
}

fn true_checks_pass_and_false_ones_name_the_element(device: &Device) -> Result<()> {
    let mut model = load(device, include_bytes!("../fixtures/checks.vmfb"))?;
    for name in ["true_eq", "true_almost_eq", "true_all", "true_scalar"] {
        model.call(name, &[])?.wait()?;
    }
    let failures = [
        ("false_eq", "element 2 of 3xi32 is 3, not 4"),
        ("false_almost_eq", "element 1 of 2xf16 is 2, not 2.5"),
        ("false_almost_eq_of_nan", "element 0 of 1xf32 is NaN, not 1"),
        ("false_all", "element 1 of 2xi32 is 0"),
        ("false_scalar", "expected true"),
    ];
    for (name, cause) in failures {
        assert_fails(model.call(name, &[]), Aborted, cause);
    }
    assert_eq!(model.checks(), 9);
    Ok(())
}

fn tensors_and_arrays_share_their_memory(device: &Device) -> Result<()> {
    let array = device.array(&[1f32, 2.0, 3.0, 4.0])?;
    let tensor = Tensor::from_array(&array, &[2, 2])?;
    device.queue(0).fill(&tensor.array::<f32>()?.slice(2..)?, 0.5).send()?;
    assert_eq!(
        (tensor.to_string(), array.download()?),
        ("2x2xf32".into(), vec![1.0, 2.0, 0.5, 0.5])
    );
    assert_fails(tensor.array::<i32>(), InvalidArgument, "2x2xf32 is not of i32");
    assert_fails(Tensor::from_array(&array, &[3]), InvalidArgument, "takes 12 bytes");
    Ok(())
}
