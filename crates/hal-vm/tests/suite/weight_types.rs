//! Weights of the right size, and of the right or the wrong element type.

use hal_core::ErrorKind::InvalidArgument;
use hal_core::{Device, Result};
use hal_vm::{Module, Parameters};
use hal_weights::Weights;

use super::{assert_fails, tensor};

super::tests![
    right_weights_of_mixed_precision_are_accepted,
    a_weight_that_a_kernel_reads_as_another_type_is_refused,
];

/// The weights of `mixed.mlir`.
const RIGHT: [(&str, &str, &[usize]); 8] = [
    ("gain", "F16", &[8]),
    ("widened", "BF16", &[8]),
    ("converted", "BF16", &[8]),
    ("variable", "F32", &[8]),
    ("matrix", "F16", &[32, 64]),
    ("square", "F16", &[32, 32]),
    ("bias", "BF16", &[32, 32]),
    ("table", "BF16", &[8]),
];

/// Runs the module with its weight `name` stored as `data_type`, and returns its warnings.
fn run(device: &Device, name: &str, data_type: &str, is_lenient: bool) -> Result<Vec<String>> {
    let mut parameters = Parameters::new();
    for (key, right, shape) in RIGHT {
        let data_type = if key == name { data_type } else { right };
        let size = shape.iter().product::<usize>() * if data_type.ends_with("32") { 4 } else { 2 };
        let header = format!(
            r#"{{"{key}":{{"dtype":"{data_type}","shape":{shape:?},"data_offsets":[0,{size}]}}}}"#
        );
        let file = [&header.len().to_le_bytes(), header.as_bytes(), &vec![1; size]].concat();
        parameters.add("model", &Weights::from_bytes(file)?);
    }
    let module = Module::new(include_bytes!("../fixtures/mixed.vmfb"))?;
    let loader = module.loader(device).parameters(&parameters);
    let loader = if is_lenient { loader.allow_mismatched_parameters() } else { loader };
    // SAFETY: the fixture is our own, and the function that looks up indices is not called.
    let mut model = unsafe { loader.load() }?;
    // A variable is bound only when a function is called.
    model.call("accumulate", &[tensor(device, &[8], &[1f32; 8])])?.wait()?;
    Ok(model.warnings())
}

fn right_weights_of_mixed_precision_are_accepted(device: &Device) -> Result<()> {
    assert_eq!(run(device, "gain", "F16", false)?, [""; 0]);
    assert_eq!(run(device, "widened", "U16", false)?, [""; 0], "NumPy has no bf16");
    Ok(())
}

fn a_weight_that_a_kernel_reads_as_another_type_is_refused(device: &Device) -> Result<()> {
    for (name, given, wanted) in [
        ("gain", "BF16", "f16"),
        ("gain", "I16", "f16"),
        ("widened", "F16", "bf16"),
        ("converted", "F16", "bf16"),
        ("variable", "I32", "f32"),
        ("matrix", "BF16", "f16"),
        ("square", "BF16", "f16"),
    ] {
        let cause = format!("parameter {name:?} is {given}, but the kernel");
        assert_fails(run(device, name, given, false), InvalidArgument, &cause);
        let [warning] = &run(device, name, given, true)?[..] else { panic!("not one warning") };
        assert!(
            warning.starts_with(&cause) && warning.ends_with(&format!(" as {wanted}")),
            "{warning}"
        );
    }
    Ok(())
}
