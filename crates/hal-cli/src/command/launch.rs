//! `hal launch`.

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use hal_core::{Arg, Buffer, Device, Kernel, ScalarKind};

use crate::array::Array;
use crate::output::{self, Output};
use crate::stored::{self, Stored};
use crate::terminal::say;
use crate::tracing::Tracing;
use crate::{device, executable, input};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// PTX, a cubin, a fatbin, Triton's JSON, or one of IREE's executables for CUDA or the CPU.
    file: PathBuf,
    /// The kernel to run [default: the file's only one]
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// How many workgroups to run.
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = extent)]
    grid: [u32; 3],
    /// Threads per workgroup [default: what the file declares]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = extent)]
    block: Option<[u32; 3]>,
    /// Workgroups per cluster [default: what the file declares]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = extent)]
    cluster: Option<[u32; 3]>,
    /// Dynamic shared memory per workgroup [default: what the file declares]
    #[arg(long, value_name = "BYTES")]
    shared_memory: Option<u32>,
    /// Run all workgroups at once, for a kernel with a grid-wide barrier.
    #[arg(long)]
    cooperative: bool,
    /// The next argument: a buffer (@file.npy, "4xf32=1 2 3 4", 4xf32 for zeros), a scalar (i32=7)
    /// or a C struct of scalars ("{i64=1; f32=2}").
    #[arg(long = "arg", value_name = "VALUE")]
    arguments: Vec<String>,
    /// Where an argument's buffer goes afterwards, as in 2=@out.npy or 2=- to print it
    /// [default: print those that changed]
    #[arg(long = "output", value_name = "INDEX=TARGET", value_parser = output)]
    outputs: Vec<(usize, Output)>,
    /// Run this many times, and report the median time. The results are those of the first run.
    #[arg(long, value_name = "N", default_value = "1")]
    repeat: NonZeroUsize,
    /// A device such as cuda, cuda://1 or cpu [default: the one that the file is for]
    #[arg(long, value_name = "URI")]
    device: Option<String>,
    #[command(flatten)]
    pub(crate) tracing: Tracing,
}

/// How many elements of a buffer are printed.
const PRINTED: usize = 1024;

fn extent(text: &str) -> Result<[u32; 3]> {
    let mut extent = [1; 3];
    let sizes = text.split(',').collect::<Vec<_>>();
    ensure!(sizes.len() <= 3, "there are only three axes");
    for (axis, size) in extent.iter_mut().zip(sizes) {
        *axis = size.trim().parse()?;
    }
    Ok(extent)
}

fn output(text: &str) -> Result<(usize, Output)> {
    let (index, target) = text.split_once('=').context("expected an index, as in 2=@out.npy")?;
    Ok((index.parse()?, target.parse()?))
}

/// An argument as the user gave it.
enum Argument {
    Buffer(Array),
    Value(Vec<u8>, Option<ScalarKind>),
}

/// An argument as the kernel gets it.
enum Passed {
    Buffer(Buffer),
    Value(Vec<u8>, Option<ScalarKind>),
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let image = fs::read(&args.file).with_context(|| args.file.display().to_string())?;
    let arguments =
        args.arguments.iter().map(|spec| parse_argument(spec)).collect::<Result<Vec<_>>>()?;
    let device =
        device::open(args.device.as_deref(), &[executable::driver_for(&image)], |_| Ok(()), Ok)?;
    let kernel = configure(args, load(args, &device, &image)?)?;

    let mut passed = Vec::new();
    let mut buffers = BTreeMap::new();
    for (index, argument) in arguments.into_iter().enumerate() {
        passed.push(match argument {
            Argument::Value(bytes, kind) => Passed::Value(bytes, kind),
            Argument::Buffer(Array { ty, bytes }) => {
                let buffer = stored::upload(&device, bytes)?;
                buffers.insert(index, Stored::Device(ty, buffer.clone()));
                Passed::Buffer(buffer)
            }
        });
    }
    let outputs = args.outputs.iter().map(|(index, output)| match buffers.get(index) {
        Some(buffer) => Ok((output, buffer)),
        None => bail!("--output: argument {index}, counting from 0, is no buffer"),
    });
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    // With no outputs, the buffers that change are printed.
    let watched = buffers.iter().filter(|_| outputs.is_empty());
    let before = watched.clone().map(|(_, it)| it.fingerprint()).collect::<Result<Vec<_>>>()?;

    let list = passed.iter().map(|argument| match argument {
        Passed::Buffer(buffer) => buffer.write().into(),
        Passed::Value(bytes, Some(kind)) => Arg::scalar(bytes, *kind),
        Passed::Value(bytes, None) => Arg::bytes(bytes),
    });
    let mut recorder = device.record_reusable();
    // SAFETY: the user vouches for the kernel and its arguments, as in any launch.
    unsafe { recorder.dispatch(&kernel, args.grid, &list.collect::<Vec<_>>()) }?;
    let commands = recorder.finish()?;
    let queue = device.queue(0);

    let mut times = Vec::new();
    for round in 0..args.repeat.get() {
        let start = Instant::now();
        queue.submit(&commands).send()?.wait()?;
        times.push(start.elapsed());
        if round == 0 {
            output::deliver(&outputs, PRINTED)?;
            for ((index, buffer), before) in watched.clone().zip(&before) {
                if buffer.fingerprint()? != *before {
                    buffer.print(&format!("arg[{index}]: "), PRINTED)?;
                }
            }
        }
    }
    times.sort_unstable();
    let runs = match times.len() {
        1 => "first run".to_owned(),
        runs => format!("median of {runs} runs"),
    };
    let name = &kernel.info().name;
    let time = times[(times.len() - 1) / 2];
    Ok(say!("{name} took {time:.1?} from submission to completion ({runs})")?)
}

fn load(args: &Args, device: &Device, image: &[u8]) -> Result<Kernel> {
    #[cfg(feature = "cuda")]
    if args.file.extension().is_some_and(|it| it == "json") {
        return Ok(cuda_hal::triton::load(device, &args.file)?);
    }
    // SAFETY: the user has asked for this file's code to be run.
    let executable =
        unsafe { device.load_trusted(image) }.with_context(|| args.file.display().to_string())?;
    let kernel = match (&args.kernel, executable.kernels()) {
        (Some(name), _) => executable.kernel(name)?,
        (None, [_]) => executable.kernel_at(0)?,
        (None, _) => bail!("choose one of the file's kernels with --kernel=NAME: {executable:?}"),
    };
    // Triton's JSON beside the file applies unless the user passes the hidden arguments too.
    #[cfg(feature = "cuda")]
    if kernel.info().params.as_ref().is_some_and(|it| it.len() > args.arguments.len())
        && args.file.with_extension("json").exists()
    {
        return Ok(cuda_hal::triton::load(device, &args.file)?);
    }
    Ok(kernel)
}

fn configure(args: &Args, mut kernel: Kernel) -> Result<Kernel> {
    if let Some(size) = args.block {
        kernel = kernel.with_workgroup_size(size)?;
    }
    ensure!(
        kernel.workgroup_size().is_some(),
        "{:?} declares no workgroup size; give one with --block",
        kernel.info().name
    );
    if let Some(size) = args.cluster {
        kernel = kernel.with_cluster_size(size)?;
    }
    if let Some(bytes) = args.shared_memory {
        kernel = kernel.with_shared_memory(bytes)?;
    }
    if args.cooperative {
        kernel = kernel.with_cooperative_launch()?;
    }
    Ok(kernel)
}

fn parse_argument(spec: &str) -> Result<Argument> {
    let parse =
        |spec: &str| match <[_; 1]>::try_from(input::parse("--arg", &[spec.to_owned()], |_| None)?)
        {
            Ok([Some(array)]) => Ok(array),
            _ => bail!("--arg={spec}: expected one array or scalar"),
        };
    let Some(fields) = spec.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        let array = parse(spec)?;
        // PTX has no type for the parameters that are small floats.
        let kind = match array.ty.element.to_string().as_str() {
            "f32" | "f64" => Some(ScalarKind::Float),
            name => {
                name.trim_start_matches(['s', 'u']).starts_with('i').then_some(ScalarKind::Integer)
            }
        };
        let is_scalar = array.ty.shape.is_empty();
        return Ok(if is_scalar {
            Argument::Value(array.bytes, kind)
        } else {
            Argument::Buffer(array)
        });
    };
    // C's layout: each field is aligned to its elements' size, and the whole to the largest.
    let mut bytes = Vec::new();
    let mut largest = 1;
    for field in fields.split_terminator(';') {
        let field = parse(field)?;
        let alignment = field.ty.element.bits().div_ceil(8).max(1);
        bytes.resize(bytes.len().next_multiple_of(alignment), 0);
        bytes.extend(field.bytes);
        largest = largest.max(alignment);
    }
    bytes.resize(bytes.len().next_multiple_of(largest), 0);
    Ok(Argument::Value(bytes, None))
}
