//! `hal inspect`.

mod weights;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hal_core::{ErrorKind, KernelInfo, Param};
use hal_vm::Module;
use hal_weights::{Format, Weights};

use crate::terminal::{bytes, count, say};
use crate::{device, executable};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// A CUDA executable, a CPU library, a .vmfb module, or weights: an .irpa, .safetensors or
    /// .gguf file, or a sharded checkpoint's index or folder.
    file: PathBuf,
    /// List the kernels of CPU libraries too. That runs their code.
    #[arg(long)]
    trust: bool,
    /// Print a checkpoint's tensors and all of its metadata as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let path = || args.file.display().to_string();
    // Weights come first, because they can be too large to read into memory.
    let not_weights = match Weights::open(&args.file) {
        Ok(weights) if args.json => return weights::print_json(&weights),
        Ok(weights) => return weights::print(&weights),
        Err(error) => error,
    };
    if not_weights.kind() == ErrorKind::Unsupported || starts_like_weights(&args.file) {
        return Err(not_weights.into());
    }
    let is_named_like_weights =
        args.file.is_dir() || has_extension(&args.file, &["safetensors", "gguf", "irpa", "json"]);
    let show_code = || {
        let contents = fs::read(&args.file)?;
        ensure!(!args.json, "--json is only for weights");
        match contents.starts_with(b"PK") || contents.get(8..12) == Some(b"IREE") {
            true => module(args, &Module::new(contents)?),
            false => executable(args, &contents),
        }
    };
    show_code()
        .with_context(path)
        .map_err(|error| if is_named_like_weights { not_weights.into() } else { error })
}

fn starts_like_weights(path: &Path) -> bool {
    let mut start = Vec::new();
    // Reading from a pipe would lose its start.
    path.is_file()
        && File::open(path).and_then(|file| file.take(16).read_to_end(&mut start)).is_ok()
        && Format::detect(&start).is_some()
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|it| extensions.iter().any(|known| it.eq_ignore_ascii_case(known)))
}

fn module(args: &Args, module: &Module) -> Result<()> {
    say!("IREE module {}", module.name())?;
    say!("devices: {}", module.targets().join(", "))?;
    let mut imports: Vec<_> = module.imports().filter_map(|name| name.split('.').next()).collect();
    imports.sort_unstable();
    imports.dedup();
    say!("imports: {}", imports.join(", "))?;
    say!("functions:")?;
    module.functions().iter().try_for_each(|function| say!("  {function}"))?;
    for embedded in module.executables() {
        say!("")?;
        say!("{}, {}", embedded.format, bytes(embedded.image.len() as u64))?;
        // The module may be for other devices too.
        if let Err(error) = executable(args, embedded.image) {
            say!("its kernels cannot be listed: {error:#}")?;
        }
    }
    Ok(())
}

fn executable(args: &Args, image: &[u8]) -> Result<()> {
    if executable::driver_for(image) == "cuda" {
        return cuda_executable(image);
    }
    if !args.trust {
        return Ok(say!("ELF file for a CPU; --trust runs its code to list its kernels")?);
    }
    let device = device::registry().open("cpu?threads=1&queues=1")?;
    // SAFETY: the user has said to trust the file.
    let library = unsafe { device.load_trusted(image) }?;
    say!("IREE library for the CPU, {}", count(library.kernels().len(), "kernel"))?;
    library.kernels().iter().try_for_each(kernel)
}

#[cfg(feature = "cuda")]
fn cuda_executable(image: &[u8]) -> Result<()> {
    let image = cuda_hal::image::Image::parse(image)?;
    let architectures = image.architectures().collect::<Vec<_>>().join(" and ");
    let ptx = image.ptx_version().map(|(major, minor)| format!(" (PTX {major}.{minor})"));
    let (format, kernels) = (image.format(), count(image.kernels().len(), "kernel"));
    say!("{format} for {architectures}{}, {kernels}", ptx.unwrap_or_default())?;
    image.kernels().try_for_each(kernel)
}

#[cfg(not(feature = "cuda"))]
fn cuda_executable(_: &[u8]) -> Result<()> {
    anyhow::bail!("it may be for CUDA, but this hal was built without the `cuda` feature")
}

fn kernel(info: &KernelInfo) -> Result<()> {
    let describe = |param: &Param| match param {
        Param::Buffer { .. } => "buffer".to_owned(),
        Param::Value { size } => count(*size as usize, "byte"),
        _ => "buffer or 8 bytes".to_owned(),
    };
    let params = info.params.as_ref().map(|all| all.iter().map(describe).collect::<Vec<_>>());
    say!("  {}({})", info.name, params.map_or("unknown".to_owned(), |all| all.join(", ")))?;
    for (what, size) in [("workgroup", info.workgroup_size), ("cluster", info.cluster_size)] {
        if let Some([x, y, z]) = size {
            say!("    {what} size: {x},{y},{z}")?;
        }
    }
    if info.shared_memory > 0 {
        say!("    shared memory: {} bytes", info.shared_memory)?;
    }
    if let Some(location) = &info.location {
        say!("    source: {}:{}", location.file, location.line)?;
    }
    Ok(())
}
