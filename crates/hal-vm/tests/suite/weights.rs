//! Weights that are shared, mapped or of the wrong size, and modules from earlier compilers.

use hal_core::{Device, ErrorKind, MemoryKind, Result};
use hal_vm::{Model, Module, Parameters};

use super::{assert_fails, call, safetensors, safetensors_file, tensor};

super::tests![
    modules_from_each_compiler_share_one_copy_of_a_weight,
    weights_of_one_name_from_different_files_stay_apart,
    a_file_is_mapped_on_the_cpu_and_copied_elsewhere,
    a_weight_longer_than_is_read_is_refused_unless_that_is_allowed,
];

const WEIGHTY: [&[u8]; 3] = [
    include_bytes!("../fixtures/weighty.vmfb"),
    include_bytes!("../fixtures/weighty-3.11.vmfb"),
    include_bytes!("../fixtures/weighty-3.12.vmfb"),
];
const LEN: usize = 1 << 18;

fn load(device: &Device, fixture: &'static [u8], parameters: &Parameters) -> Result<Model> {
    // SAFETY: the fixture is our own.
    unsafe { Module::new(fixture)?.loader(device).parameters(parameters).load() }
}

fn add_last(model: &mut Model) -> Result<Vec<f32>> {
    let x = tensor(model.queue().device(), &[4], &[1f32, 2.0, 3.0, 4.0]);
    call(model, "add_last", &[x])
}

/// How many copies of the weight the device has allocated.
fn copies(device: &Device) -> usize {
    device.memory_stats(MemoryKind::Device).used / (4 * LEN)
}

fn modules_from_each_compiler_share_one_copy_of_a_weight(device: &Device) -> Result<()> {
    let parameters = safetensors("model", &[("table", &vec![10.0; LEN])])?;
    let mut models = std::thread::scope(|scope| {
        let parameters = &parameters;
        let loads = WEIGHTY.map(|it| scope.spawn(move || load(device, it, &parameters.clone())));
        loads.into_iter().map(|load| load.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    let mut elsewhere = load(&cpu_hal::open("cpu")?, WEIGHTY[0], &parameters)?;
    assert_eq!(add_last(&mut elsewhere)?, [11.0, 12.0, 13.0, 14.0]);
    while let Some(mut model) = models.pop() {
        assert_eq!(add_last(&mut model)?, [11.0, 12.0, 13.0, 14.0]);
        assert_eq!(copies(device), 1);
    }
    device.queue(0).barrier().send()?.wait()?;
    assert_eq!(copies(device), 0, "it is freed with the last model");
    assert_eq!(add_last(&mut load(device, WEIGHTY[0], &parameters)?)?, [11.0, 12.0, 13.0, 14.0]);
    Ok(())
}

fn weights_of_one_name_from_different_files_stay_apart(device: &Device) -> Result<()> {
    let common = Parameters::new();
    let models = [10.0, 20.0].map(|value| {
        let mut parameters = common.clone();
        let file = safetensors_file(&[("table", &vec![value; LEN])]);
        parameters.add("model", &hal_weights::Weights::from_bytes(file)?);
        load(device, WEIGHTY[0], &parameters)
    });
    let [first, second] = models;
    assert_eq!([add_last(&mut first?)?[0], add_last(&mut second?)?[0]], [11.0, 21.0]);
    Ok(())
}

fn a_file_is_mapped_on_the_cpu_and_copied_elsewhere(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, safetensors_file(&[("table", &vec![10.0; LEN])]))?;
    let mut parameters = Parameters::new();
    // SAFETY: nothing else knows of the file.
    unsafe { parameters.map_file("model", &file) }?;
    let mut model = load(device, WEIGHTY[0], &parameters)?;
    assert_eq!(add_last(&mut model)?, [11.0, 12.0, 13.0, 14.0]);
    assert_eq!(copies(device), usize::from(!device.info().is_host));
    Ok(())
}

fn a_weight_longer_than_is_read_is_refused_unless_that_is_allowed(device: &Device) -> Result<()> {
    let weights = |len| safetensors("model", &[("table", &vec![1.0; len]), ("unused", &[1.0])]);
    assert_eq!(load(device, WEIGHTY[0], &weights(LEN)?)?.warnings(), [""; 0]);
    let long = weights(LEN + 1)?;
    let cause =
        r#"parameter "table" has 1048580 bytes of F32 [262145], but the module reads 1048576"#;
    assert_fails(load(device, WEIGHTY[0], &long), ErrorKind::InvalidArgument, cause);

    let module = Module::new(WEIGHTY[0])?;
    // SAFETY: the fixture is our own.
    let model =
        unsafe { module.loader(device).parameters(&long).allow_mismatched_parameters().load() }?;
    assert_eq!(model.warnings(), [cause]);
    Ok(())
}
