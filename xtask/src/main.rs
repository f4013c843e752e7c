//! The workspace's development commands, one module each. Run `cargo xtask --help`.

mod adopt;
mod bench_gpu;
mod bundle;
mod candle;
mod codegen;
mod cross;
mod fixtures;
mod fuzz;
mod iree;
mod last_release;
mod loom;
mod minilm;
mod model;
mod onnx;
mod performance;
mod ptx;
mod shell;
mod stablehlo;
mod suite;
mod test;
mod test_gpu;
mod tools;

use clap::Parser;

/// Development commands for this workspace.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Install and depend on the crates from outside the checkout, as packages and from git.
    Adopt,
    /// Measure the HAL beside the raw driver, cudarc and IREE. Needs a GPU.
    BenchGpu(bench_gpu::Args),
    /// Lint hal-candle, which is outside the workspace, and run its tests on the CPU.
    Candle(candle::Args),
    /// Regenerate the committed bindings and flatbuffers code from pinned inputs.
    Codegen(codegen::Args),
    /// Check that the crates compile for Windows and for arm64 Linux.
    Cross,
    /// Rebuild the compiled test fixtures from their sources with pinned compilers.
    Fixtures(fixtures::Args),
    /// Feed the parsers of untrusted files with libFuzzer. Needs a C++ compiler.
    Fuzz(fuzz::Args),
    /// Write the tables and the chart of docs/performance.md from `bench-gpu --json`.
    Performance(performance::Args),
    /// Check that CUDA 12.0 can assemble every PTX file, for the oldest GPU that it names.
    Ptx,
    /// Build the last release's examples and doc samples against these crates.
    LastRelease,
    /// Run every test and doctest. Needs only Rust; GPU tests are skipped where there is no GPU.
    Test(test::Args),
    /// Check the interleavings of the scheduler's threads with loom.
    Loom,
    /// Run every test that needs a GPU, in every configuration. Fails where there is none.
    TestGpu(test_gpu::Args),
    /// Build a model that the README or an example runs.
    Model(model::Args),
    /// Run the ONNX node tests that IREE's own runtime passes.
    Onnx(onnx::Args),
    /// Run a directory of StableHLO check tests.
    Stablehlo(stablehlo::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Adopt => adopt::run(),
        Command::BenchGpu(args) => bench_gpu::run(args),
        Command::Candle(args) => candle::run(args),
        Command::Codegen(args) => codegen::run(args),
        Command::Cross => cross::run(),
        Command::Fixtures(args) => fixtures::run(args),
        Command::Fuzz(args) => fuzz::run(args),
        Command::Performance(args) => performance::run(args),
        Command::Ptx => ptx::run(),
        Command::LastRelease => last_release::run(),
        Command::Test(args) => test::run(args),
        Command::Loom => loom::run(),
        Command::TestGpu(args) => test_gpu::run(args),
        Command::Model(args) => model::run(args),
        Command::Onnx(args) => onnx::run(args),
        Command::Stablehlo(args) => stablehlo::run(args),
    }
}
