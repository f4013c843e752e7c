//! `hal check`: a test is a function that takes and returns nothing, and calls `check.*`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::advice::Advisor;
use crate::modules::Modules;
use crate::program;
use crate::terminal::{count, say};
use crate::tracing::Tracing;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// A module from iree-compile, or - for standard input.
    #[arg(required_unless_present = "module")]
    file: Option<PathBuf>,
    /// The same, as IREE's tools spell it. The last is tested, and may import from the others.
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    module: Vec<PathBuf>,
    #[command(flatten)]
    program: program::Args,
    #[command(flatten)]
    pub(crate) tracing: Tracing,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let modules = Modules::read(&[args.file.as_slice(), &args.module].concat())?;
    let (tests, others): (Vec<_>, Vec<_>) = program::own_functions(&modules.main)
        .partition(|function| function.inputs().is_empty() && function.outputs().is_empty());
    ensure!(!tests.is_empty(), "the module has no tests: functions without inputs or results");
    let initial = args.program.load(&modules, 1)?;
    let device = initial.queue().device();
    args.tracing.begin_calls(|| Advisor::new(device, &modules));

    for other in others {
        say!("skipped {}: it has inputs or results", other.name())?;
    }
    let mut failed = 0;
    let mut checks = 0;
    for name in tests.iter().map(|test| test.name()) {
        // Each test starts from the state that the initializer left.
        let mut model = initial.fork(&device.queue(0))?;
        let before = model.checks();
        let outcome = model.call(name, &[]).and_then(|outputs| args.program.wait(&outputs));
        let ran = (model.checks() - before) as usize;
        checks += ran;
        match outcome {
            Ok(()) => say!("ok      {name} ({})", count(ran, "check"))?,
            Err(error) => {
                failed += 1;
                say!("FAILED  {name}: {error}")?;
            }
        }
    }
    let passed = tests.len() - failed;
    say!("{} passed, {failed} failed; {} ran", count(passed, "test"), count(checks, "check"))?;
    args.program.print_statistics(device);
    ensure!(failed == 0, "{} failed", count(failed, "test"));
    ensure!(checks > 0, "the tests checked nothing");
    Ok(())
}
