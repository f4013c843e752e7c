//! What is particular to CUDA, on a real GPU. What every backend must do is in hal-cts.
//!
//! `HAL_TEST_DEVICE` names the device, by default `cuda`. With no GPU, every test is ignored.
//! `cargo xtask test-gpu` runs them in graph and in stream mode.

mod gpu {
    pub(crate) mod captured;
    pub(crate) mod compilers;
    pub(crate) mod explained;
    pub(crate) mod faults;
    pub(crate) mod features;
    pub(crate) mod hidden;
    pub(crate) mod interop;
    pub(crate) mod launches;
    pub(crate) mod native;
    pub(crate) mod placement;
    pub(crate) mod replays;
    pub(crate) mod support;
}

use std::process::{Command, ExitCode};

use gpu::support::{Need, Test, open};
use gpu::{
    captured, compilers, explained, faults, features, hidden, interop, launches, native, placement,
    replays,
};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    let alone = arguments.exact;
    let tests = [
        captured::TESTS,
        compilers::TESTS,
        features::TESTS,
        hidden::TESTS,
        interop::TESTS,
        launches::TESTS,
        native::TESTS,
        placement::TESTS,
        replays::TESTS,
        explained::TESTS,
        faults::TESTS,
    ];
    // This keeps the context, which takes a second to make, from one test to the next.
    let _keeper = (!arguments.list).then(open);
    let trials = tests.concat().into_iter().map(|test| {
        Trial::ignorable_test(test.name, move || match unmet(test.need) {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None if test.need == Need::OwnProcess && !alone => run_in_child(test),
            None => Ok((test.run)(&open()?).map(|()| Completion::Completed)?),
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

/// Why a test that has this `need` cannot run here.
fn unmet(need: Need) -> Option<String> {
    let devices = match cuda_hal::driver().devices() {
        Ok(devices) => devices,
        Err(error) => return Some(error.to_string()),
    };
    let is_other =
        || open().is_ok_and(|gpu| gpu.info().properties["compute_capability_major"] != 9);
    match need {
        Need::Hopper if is_other() => Some("its fixtures are for sm_90".into()),
        Need::TwoGpus if devices.len() < 2 => Some("needs a second GPU".into()),
        _ => None,
    }
}

fn run_in_child(test: Test) -> Result<Completion, Failed> {
    let child = Command::new(std::env::current_exe()?).args(["--exact", test.name]).output()?;
    if !child.status.success() {
        return Err(String::from_utf8_lossy(&[child.stdout, child.stderr].concat()).into());
    }
    Ok(Completion::Completed)
}
