//! The tests that run on every kind of device. Their fixtures are compiled for all of them.

mod calls;
mod devices;
mod imports;
mod limits;
mod linking;
mod state;
mod weight_types;
mod weights;

use std::fmt::Debug;
use std::process::ExitCode;

use hal_core::{Device, ErrorKind, Result};
use hal_vm::{Element, Model, Module, Parameters, Tensor, Value};
use hal_weights::Weights;
use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn(&Device) -> Result<()>);

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub(super) const TESTS: &[super::Test] = &[$((stringify!($test), $test)),*];
    };
}
use tests;

/// Runs each test on a device of its own, or ignores them all if none can be opened.
pub(crate) fn run(open: Option<fn() -> Result<Device>>) -> ExitCode {
    let tests = [
        calls::TESTS,
        devices::TESTS,
        imports::TESTS,
        limits::TESTS,
        linking::TESTS,
        state::TESTS,
        weight_types::TESTS,
        weights::TESTS,
    ];
    let trials = tests.concat().into_iter().map(|(name, test)| {
        let run = move || Ok(test(&open.ok_or("there is no device")?()?)?);
        Trial::test(name, run).with_ignored_flag(open.is_none())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn load(device: &Device, fixture: &'static [u8]) -> Result<Model> {
    // SAFETY: the fixtures are our own, and their kernels stay within their tensors.
    unsafe { Module::new(fixture)?.load(device) }
}

fn tensor<T: Element>(device: &Device, shape: &[usize], data: &[T]) -> Value {
    Tensor::from_slice(device, shape, data).unwrap().into()
}

/// A file whose data starts at a multiple of 64 bytes.
fn safetensors_file(tensors: &[(&str, &[f32])]) -> Vec<u8> {
    let mut index = Vec::new();
    let mut data = Vec::new();
    for (name, values) in tensors {
        let offsets = [data.len(), data.len() + size_of_val(*values)];
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        let shape = values.len();
        index.push(format!(
            r#""{name}":{{"dtype":"F32","shape":[{shape}],"data_offsets":{offsets:?}}}"#
        ));
    }
    let mut index = format!("{{{}}}", index.join(",")).into_bytes();
    index.resize((8 + index.len()).next_multiple_of(64) - 8, b' ');
    [&(index.len() as u64).to_le_bytes()[..], &index, &data].concat()
}

fn safetensors(scope: &str, tensors: &[(&str, &[f32])]) -> Result<Parameters> {
    let mut parameters = Parameters::new();
    parameters.add(scope, &Weights::from_bytes(safetensors_file(tensors))?);
    Ok(parameters)
}

/// Calls `function` and reads its first output.
fn call<T: Element>(model: &mut Model, function: &str, inputs: &[Value]) -> Result<Vec<T>> {
    model.call(function, inputs)?.tensor(0)?.to_vec()
}

#[track_caller]
fn assert_fails(result: Result<impl Debug>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}
