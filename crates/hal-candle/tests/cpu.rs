//! On the CPU, where closures run eagerly.
//!
//! With `--ignored`, it downloads the examples' real models and compares them with stock candle.

mod real_weights;
mod suite;

use candle_core::Device;
use libtest_mimic::{Arguments, Trial};

fn main() -> std::process::ExitCode {
    let trial = |test: &'static suite::Test| Trial::test(test.name(), || test.run(&Device::Cpu));
    let downloads = real_weights::TESTS.iter().map(|test| trial(test).with_ignored_flag(true));
    let trials = suite::tests().map(trial).chain(downloads);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
