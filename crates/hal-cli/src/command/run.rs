//! `hal run`.

use anyhow::{Context, Result};

use super::devices;
use crate::advice::Advisor;
use crate::call::{self, Call};
use crate::terminal::say;
use crate::tracing::Tracing;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(rename_all = "snake_case")]
pub(crate) struct Args {
    /// List the devices instead.
    #[arg(long)]
    list_devices: bool,
    #[command(flatten)]
    call: call::Args,
    #[command(flatten)]
    pub(crate) tracing: Tracing,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if args.list_devices {
        return devices::run(&devices::Args::default());
    }
    let mut call = Call::new(&args.call)?;
    let mut model = args.call.program.load(&call.modules, 1)?;
    let device = model.queue().device().clone();
    let inputs = call.upload(&device)?;
    args.tracing.begin_calls(|| Advisor::new(&device, &call.modules));

    // If nobody reads this, there may still be files to write.
    let _ = say!("EXEC @{}", call.function.name());
    let results = model.call(call.function.name(), &inputs)?;
    args.call.program.wait(&results).with_context(|| call.function.name().to_owned())?;
    if call.uses_results() {
        call.deliver(&results)?
    } else {
        call.print("result", &results)?
    }
    if call.has_expectations() {
        say!("[SUCCESS] all results match their expected values")?;
    }
    args.call.program.print_statistics(&device);
    Ok(())
}
