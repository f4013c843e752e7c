//! The `hal` command.
//!
//! ```sh
//! hal devices
//! hal run --module=model.vmfb --input=@image.npy --profile
//! ```
//!
//! Results go to standard output, and all else to standard error. The exit status is 0 on success,
//! 2 for a bad command line, and 1 for any other failure, a wrong result included.

mod advice;
mod array;
mod call;
mod command;
mod device;
mod draft;
mod executable;
mod flagfile;
mod input;
mod interrupt;
mod iree_flags;
mod modules;
mod output;
mod program;
mod stored;
mod terminal;
mod tracing;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::command::{bench, check, devices, inspect, launch, run};
use crate::terminal::note;

/// Runs GPU kernels, and models compiled by IREE, on CUDA or the CPU.
#[derive(Debug, Parser)]
#[command(name = "hal", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Read more flags from a file, one on each line.
    // Here for `--help` alone: the files are expanded before parsing.
    #[arg(long, global = true, value_name = "FILE", help_heading = "Flag files")]
    flagfile: Vec<PathBuf>,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List the devices, and say why a backend has none.
    Devices(devices::Args),
    /// Show what is in an executable, a module or a checkpoint. Needs no GPU.
    Inspect(inspect::Args),
    /// Run one kernel.
    Launch(launch::Args),
    /// Call a function of a compiled module, with the flags of iree-run-module.
    Run(run::Args),
    /// Measure a function's latency and throughput.
    Bench(bench::Args),
    /// Run a module's check tests.
    Check(check::Args),
}

fn main() -> ExitCode {
    let Err(error) = execute() else { return ExitCode::SUCCESS };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        if !usage.use_stderr() {
            usage.exit();
        }
        usage.to_string().lines().for_each(|line| note!("{line}"));
        return ExitCode::from(2);
    }
    // Whoever closed the pipe has read all that they wanted.
    if error.downcast_ref::<io::Error>().is_none_or(|it| it.kind() != io::ErrorKind::BrokenPipe) {
        for (index, line) in format!("{error:#}").lines().enumerate() {
            note!("{} {line}", if index == 0 { "error:" } else { "      " });
        }
    }
    ExitCode::FAILURE
}

fn execute() -> Result<()> {
    let args = iree_flags::translate(flagfile::expand(std::env::args_os())?)?;
    let cli = Cli::try_parse_from(&args)?;
    warn_of_repeats(&args);
    match cli.command {
        Command::Devices(args) => devices::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Launch(args) => args.tracing.during(|| launch::run(&args)),
        Command::Run(args) => args.tracing.during(|| run::run(&args)),
        Command::Bench(args) => args.tracing.during(|| bench::run(&args)),
        Command::Check(args) => args.tracing.during(|| check::run(&args)),
    }
}

/// Names each flag that takes one value and was given several.
fn warn_of_repeats(args: &[OsString]) {
    let cli = Cli::command();
    let Some(command) = args.get(1).and_then(|name| cli.find_subcommand(name)) else { return };
    let single =
        command.get_arguments().filter(|it| matches!(it.get_action(), clap::ArgAction::Set));
    for name in single.filter_map(clap::Arg::get_long) {
        let flags =
            args.iter().filter_map(|arg| arg.to_str()?.strip_prefix("--")?.split('=').next());
        if flags.filter(|&flag| flag == name).count() > 1 {
            note!("warning: --{name} is repeated, and only the last one is used");
        }
    }
}
