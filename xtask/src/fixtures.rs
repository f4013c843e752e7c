//! `cargo xtask fixtures`: compiled test inputs are committed, so that testing needs only cargo.
//!
//! Each [`Group`] has a module that rebuilds its files from the sources beside them.

pub(crate) mod cli;
mod compilers;
mod cpu;
mod cuda;
mod kernels;
mod vm;
mod weights;

use anyhow::Result;
use clap::ValueEnum;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Rebuild only these groups.
    groups: Vec<Group>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Group {
    /// cuda-hal's executables, from nvcc, Triton and three versions of IREE.
    Cuda,
    /// cpu-hal's ELF libraries.
    Cpu,
    /// The README's model, and the modules and arrays of hal-cli's tests.
    Cli,
    /// The PTX of the examples and of hal-trace's tests.
    Kernels,
    /// The modules of hal-vm's tests.
    Vm,
    /// The files of hal-weights' tests.
    Weights,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let groups = if args.groups.is_empty() { Group::value_variants() } else { &args.groups };
    groups.iter().try_for_each(|group| match group {
        Group::Cuda => cuda::build(),
        Group::Cpu => cpu::build(),
        Group::Cli => cli::build(),
        Group::Kernels => kernels::build(),
        Group::Vm => vm::build(),
        Group::Weights => weights::build(),
    })
}
