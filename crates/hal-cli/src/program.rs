//! From a module's file to a model on a device: what `run`, `bench` and `check` share.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use hal_core::Device;
use hal_vm::{Function, Model, Module, Parameters};
use indicatif::{ProgressBar, ProgressStyle};

use crate::device::{self, Uri};

/// Weights smaller than this load before anyone could read a progress bar.
const PROGRESS_FROM: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// A device such as cuda, cuda://1 or cpu [default: the best that the module was compiled for]
    #[arg(long, value_name = "URI")]
    device: Option<String>,
    /// An .irpa or .safetensors file of weights. May be repeated.
    #[arg(long, value_name = "[SCOPE=]FILE")]
    parameters: Vec<String>,
}

impl Args {
    /// Opens the device with `queues` queues, and runs the module's initializer on it.
    pub(crate) fn load(&self, module: &Module, queues: usize) -> Result<(Device, Model)> {
        let mut parameters = Parameters::new();
        for spec in &self.parameters {
            let (scope, path) = spec.split_once('=').unwrap_or(("", spec));
            // SAFETY: like any tool that maps its inputs, we rely on the user to leave them alone.
            unsafe { parameters.map_file(scope, path) }?;
        }

        let is_collective = uses_collectives(module);
        let mut targets = module.targets();
        if targets.is_empty() {
            targets.push("cpu");
        }
        let adjust = |uri: &mut Uri| {
            uri.default_option("queues", queues);
            if is_collective { collectives::choose_device(uri) } else { Ok(()) }
        };
        let load = |device| Ok((initialize(module, &parameters, &device)?, device));
        let (model, device) = device::open(self.device.as_deref(), &targets, adjust, load)?;
        Ok((device, model))
    }
}

fn initialize(module: &Module, parameters: &Parameters, device: &Device) -> Result<Model> {
    let mut bar = None;
    let mut loader = module.loader(device).parameters(parameters).progress(|done, total| {
        if total >= PROGRESS_FROM {
            bar.get_or_insert_with(|| progress_bar(total)).set_position(done);
        }
    });
    if uses_collectives(module) {
        loader = loader.channel(&collectives::connect(device)?);
    }
    // SAFETY: a module is a program, and the user has asked for this one to be run.
    Ok(unsafe { loader.load() }?)
}

/// Reads the module at `path`, where `-` is standard input.
pub(crate) fn read(path: &Path) -> Result<Module> {
    if path != "-" {
        return Ok(Module::open(path)?);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Module::new(bytes).context("standard input")
}

/// The functions that the module's author wrote, without those that the compiler adds.
pub(crate) fn own_functions(module: &Module) -> impl Iterator<Item = &Function> {
    let is_added = |name: &str| name.starts_with("__") || name.contains('$');
    module.functions().iter().filter(move |function| !is_added(function.name()))
}

pub(crate) fn uses_collectives(module: &Module) -> bool {
    module.imports().any(|import| import == "hal.channel.create")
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

    /// Unless the user named a GPU, the ranks on a host take its GPUs in turn.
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
