//! From a module's file to a model on a device: what `run`, `bench` and `check` share.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use hal_core::{Device, MemoryKind};
use hal_vm::{Function, Model, Module, Outputs, Parameters};
use hal_weights::Weights;
use indicatif::{ProgressBar, ProgressStyle};

use crate::device::{self, Uri};
use crate::modules::Modules;
use crate::terminal::{bytes, note};

/// Weights smaller than this load before anyone could read a progress bar.
const PROGRESS_FROM: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// A device such as cuda, cuda://1 or cpu. Repeat it for a module that was compiled for several
    /// [default: the best that the module was compiled for]
    #[arg(long, value_name = "URI")]
    device: Vec<String>,
    /// Weights: an .irpa, .safetensors or .gguf file, or a sharded checkpoint. May be repeated.
    #[arg(long, value_name = "[SCOPE=]PATH")]
    parameters: Vec<String>,
    /// Whether the CPU copies weights, or maps their files, which then must not change.
    #[arg(long = "parameter_mode", value_name = "MODE", default_value = "file")]
    parameter_mode: ParameterMode,
    /// Only warn of a weight that is too long, or that a kernel reads as another type.
    #[arg(long)]
    allow_mismatched_parameters: bool,
    /// Let each kernel start while the one before it ends, on GPUs that can.
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
    early_launch: bool,
    /// Fail if loading, or a call, takes longer.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Say how much memory the device needed.
    #[arg(long = "print_statistics", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    print_statistics: Option<bool>,
    /// The GPU that `cuda` stands for, as in IREE's tools.
    #[arg(long = "cuda_default_index", value_name = "N", hide = true)]
    default_gpu: Option<u32>,
}

/// `file` and `preload` are the names in IREE's tools.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ParameterMode {
    #[value(alias = "preload")]
    File,
    Mmap,
}

pub(crate) fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Args {
    /// Opens the devices with `queues` queues each, and runs the modules' initializers on them.
    pub(crate) fn load(&self, modules: &Modules, queues: usize) -> Result<Model> {
        let mut parameters = Parameters::new();
        for spec in &self.parameters {
            // A path may have a `=` of its own, as in `epoch=3.safetensors`.
            let scoped = spec
                .split_once('=')
                .filter(|(_, path)| Path::new(path).exists() || !Path::new(spec).exists());
            let (scope, path) = scoped.unwrap_or(("", spec));
            let weights = match self.parameter_mode {
                ParameterMode::File => Weights::open(path),
                // SAFETY: by choosing this mode, the user promises to leave the files alone.
                ParameterMode::Mmap => unsafe { Weights::map(path) },
            };
            parameters.add(scope, &weights?);
        }

        let mut targets = modules.all().map(Module::targets).rfind(|targets| !targets.is_empty());
        let targets = targets.get_or_insert(vec!["cpu"]);
        let adjust = |uri: &mut Uri| {
            uri.default_option("queues", queues);
            if uri.driver == "cuda" && uri.device.is_empty() {
                uri.device = self.default_gpu.map(|index| index.to_string()).unwrap_or_default();
            }
            if modules.use_collectives() { collectives::choose_device(uri) } else { Ok(()) }
        };
        let initialize = |devices: &[Device]| self.initialize(modules, &parameters, devices);

        // If the module can run on the last device alone, that one overrides the others.
        let (last, earlier) = self.device.split_last().unzip();
        let earlier = earlier.unwrap_or_default();
        let on_all = |last: Device, alone: anyhow::Error| {
            let open = |uri: &String| device::open(Some(uri), &[], adjust, Ok);
            let devices = earlier.iter().map(open).chain([Ok(last)]).collect::<Result<Vec<_>>>();
            let why = format!("the last device alone will not do ({alone:#})");
            initialize(&devices.map_err(|error| error.context(why))?)
        };
        let on_last_or_all = |last: Device| match initialize(std::slice::from_ref(&last)) {
            Err(error) if !earlier.is_empty() && device::is_incompatible(&error) => {
                on_all(last, error)
            }
            outcome => outcome.inspect(|_| {
                for uri in earlier {
                    note!("warning: --device={uri} is not used: the module needs only the last");
                }
            }),
        };
        let model = device::open(last.map(String::as_str), targets, adjust, on_last_or_all)?;
        model.warnings().iter().for_each(|warning| note!("warning: {warning}"));
        Ok(model)
    }

    fn initialize(
        &self,
        modules: &Modules,
        parameters: &Parameters,
        devices: &[Device],
    ) -> Result<Model> {
        let mut bar = None;
        let mut loader = modules.main.loader(&devices[0]).parameters(parameters);
        loader = loader.progress(|done, total| {
            if total >= PROGRESS_FROM {
                bar.get_or_insert_with(|| progress_bar(total)).set_position(done);
            }
        });
        loader = modules.libraries.iter().fold(loader, |loader, library| loader.link(library));
        loader = devices[1..].iter().fold(loader, |loader, it| loader.add_device(&it.queue(0)));
        if !self.early_launch {
            loader = loader.without_early_launch();
        }
        if self.allow_mismatched_parameters {
            loader = loader.allow_mismatched_parameters();
        }
        if let Some(timeout) = self.timeout {
            loader = loader.timeout(timeout);
        }
        if modules.use_collectives() {
            loader = loader.channel(&collectives::connect(&devices[0])?);
        }
        // SAFETY: a module is a program, and the user has asked for these to be run.
        Ok(unsafe { loader.load() }?)
    }

    /// Waits for a call, but no longer than `--timeout` allows.
    pub(crate) fn wait(&self, outputs: &Outputs) -> hal_core::Result<()> {
        self.timeout.map_or_else(|| outputs.wait(), |timeout| outputs.wait_timeout(timeout))
    }

    /// Prints the device's memory use, if `--print_statistics` asks for it.
    pub(crate) fn print_statistics(&self, device: &Device) {
        if self.print_statistics != Some(true) {
            return;
        }
        for (name, kind) in [("device", MemoryKind::Device), ("pinned", MemoryKind::Pinned)] {
            let stats = device.memory_stats(kind);
            let [peak, used, pooled] =
                [stats.peak, stats.used, stats.pooled].map(|it| bytes(it as u64));
            note!("{name} memory: {peak} at its peak, {used} in use, {pooled} pooled");
        }
    }
}

/// The functions that the module's author wrote, without those that the compiler adds.
pub(crate) fn own_functions(module: &Module) -> impl Iterator<Item = &Function> {
    let is_added = |name: &str| name.starts_with("__") || name.contains('$');
    module.functions().iter().filter(move |function| !is_added(function.name()))
}

/// A bar that shows only on a terminal, and clears itself when it is dropped.
fn progress_bar(total: u64) -> ProgressBar {
    let template = "loading weights {wide_bar} {bytes}/{total_bytes} ({bytes_per_sec})";
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    ProgressBar::new(total).with_style(style)
}

#[cfg(feature = "nccl")]
mod collectives {
    use anyhow::Result;
    use hal_core::{Channel, Device};
    use nccl_channel::{Connector, Job};

    use crate::device::Uri;

    /// Unless the user named a GPU, the ranks on a host get its GPUs round-robin.
    pub(super) fn choose_device(uri: &mut Uri) -> Result<()> {
        if uri.driver == "cuda" && uri.device.is_empty() {
            let gpus = cuda_hal::driver().devices()?.len().max(1);
            uri.device = (Job::from_env()?.local_rank() as usize % gpus).to_string();
        }
        Ok(())
    }

    pub(super) fn connect(device: &Device) -> Result<Channel> {
        Ok(Connector::new()
            .connect(device)
            .map_err(|it| it.context("the module uses collectives"))?)
    }
}

#[cfg(not(feature = "nccl"))]
mod collectives {
    use anyhow::{Result, bail};

    pub(super) fn choose_device(_: &mut crate::device::Uri) -> Result<()> {
        Ok(())
    }

    pub(super) fn connect(_: &hal_core::Device) -> Result<hal_core::Channel> {
        bail!("the module uses collectives, but this hal was built without the `nccl` feature")
    }
}
