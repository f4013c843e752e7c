//! `hal run`.

use anyhow::Result;
use hal_core::{Device, MemoryKind};

use super::devices;
use crate::call::{self, Call};
use crate::terminal::{bytes, note, say};
use crate::tracing::Tracing;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(rename_all = "snake_case")]
pub(crate) struct Args {
    /// List the devices instead.
    #[arg(long)]
    list_devices: bool,
    /// Say how much memory the device needed.
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    print_statistics: Option<bool>,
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
    let (device, mut model) = args.call.program.load(&call.module, 1)?;
    let inputs = call.upload(&device)?;

    // If nobody reads this, there may still be files to write.
    let _ = say!("EXEC @{}", call.function.name());
    let results = model.call(call.function.name(), &inputs)?;
    results.wait()?;
    if call.uses_results() {
        call.deliver(&results)?
    } else {
        call.print("result", &results)?
    }
    if call.has_expectations() {
        say!("[SUCCESS] all results match their expected values")?;
    }
    if args.print_statistics == Some(true) {
        print_statistics(&device);
    }
    Ok(())
}

fn print_statistics(device: &Device) {
    for (name, kind) in [("device", MemoryKind::Device), ("pinned", MemoryKind::Pinned)] {
        let stats = device.memory_stats(kind);
        let [peak, used, pooled] =
            [stats.peak, stats.used, stats.pooled].map(|it| bytes(it as u64));
        note!("{name} memory: {peak} at its peak, {used} in use, {pooled} pooled");
    }
}
