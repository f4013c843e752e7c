//! Runs the examples, each of which checks its own result: on the GPU that `HAL_TEST_DEVICE` names
//! if there is one, and on the CPU those that can.

use std::env;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;
use std::process::Command;

use libtest_mimic::{Arguments, Failed, Trial};

const ON_GPU: &[&str] = &[
    "generate",
    "health",
    "own_kernel",
    "share_weights",
    "solver",
    "with_cublas",
    "with_cudarc",
    "with_dlpack",
    "with_nvrtc",
    "with_tokio",
];
const ON_CPU: &[&str] = &["health", "share_weights", "solver", "with_dlpack"];

fn main() {
    let has_gpu = cuda_hal::driver().devices().is_ok_and(|devices| !devices.is_empty());
    let gpu = env::var("HAL_TEST_DEVICE").unwrap_or("cuda://0".into());
    let on_gpu = ON_GPU.iter().map(|name| {
        let uri = gpu.clone();
        Trial::test(format!("gpu::{name}"), move || run(name, &uri)).with_ignored_flag(!has_gpu)
    });
    let on_cpu = ON_CPU.iter().map(|name| Trial::test(format!("cpu::{name}"), || run(name, "cpu")));
    let in_python = ["torch", "jax"].map(|package| {
        Trial::test(format!("gpu::with_python::{package}"), || with_python(package))
            .with_ignored_flag(!(has_gpu && is_installed(package)))
    });
    let trials = on_gpu.chain(on_cpu).chain(in_python);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit()
}

fn is_installed(package: &str) -> bool {
    let find = format!("import importlib.util as it; assert it.find_spec('{package}')");
    finish(Command::new("python3").args(["-c", &find])).is_ok()
}

fn with_python(package: &str) -> Result<(), Failed> {
    let library = built(&format!("{DLL_PREFIX}with_python{DLL_SUFFIX}"))?;
    let script = include_str!("../examples/with_python.py");
    finish(Command::new("python3").args(["-c", script]).arg(library).arg(package))
}

fn run(example: &str, uri: &str) -> Result<(), Failed> {
    finish(Command::new(built(example)?).arg(uri))
}

fn built(example: &str) -> Result<PathBuf, Failed> {
    // `cargo test` builds the examples next to the directory of the tests.
    let folder = env::current_exe()?.with_file_name("../examples");
    Ok(env::var_os("HAL_TEST_EXAMPLES").map_or(folder, PathBuf::from).join(example))
}

fn finish(command: &mut Command) -> Result<(), Failed> {
    let program = command.get_program().to_owned();
    let output = command.output();
    let output = output.map_err(|error| format!("cannot start {}: {error}", program.display()))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    if output.status.success() {
        Ok(())
    } else {
        Err(format!("{}\n{errors}", output.status).into())
    }
}
