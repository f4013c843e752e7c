//! `cargo xtask bench-gpu`: builds hal-bench with its peers and models, and runs it.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::bundle::{self, Bundle};
use crate::candle;
use crate::iree::{self, Iree};
use crate::minilm::{self, Minilm, Weights};
use crate::shell::{Run, cargo, command, target_dir};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Run nothing, and write a folder whose `./run` does the same on a machine with no Rust. It
    /// holds no weights: for the MiniLM rows, give it `--weights target/models/minilm`.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Leave out the rows that need IREE's tools and MiniLM, and so download nothing.
    #[arg(long)]
    no_models: bool,
    /// Build hal-candle's benchmark instead, which takes a CUDA toolkit and a long time.
    #[arg(long, conflicts_with = "no_models")]
    candle: bool,
    /// For the benchmark: names to run, `--json FILE`, `--check`, `--device URI`.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    rest: Vec<String>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let dir = args.bundle.clone().unwrap_or_else(|| target_dir().join("bench-bundle"));
    if args.candle {
        return run_candle(&dir, &args);
    }
    let mut build = cargo();
    build.args(["build", "--release", "--package=hal-bench"]);
    let mut script = r#""$here/hal-bench""#.to_owned();
    if !args.no_models {
        build.arg("--package=hal-cli");
        script += r#" --models "$here""#;
    }
    let programs = bundle::build(&mut build)?;

    let mut bundle = Bundle::create(&dir, &script)?;
    programs.iter().try_for_each(|program| bundle.add(&program.path, &program.name))?;
    let mut run = command(std::path::absolute(dir.join("run"))?);
    if !args.no_models {
        let iree = Iree::install()?;
        for tool in ["iree-run-module", "iree-benchmark-module"] {
            bundle.add(&iree.run_module().with_file_name(tool), tool)?;
        }
        let minilm = Minilm::download(&iree)?;
        for module in compile_modules(&iree, &minilm)? {
            fs::copy(&module, dir.join(module.file_name().unwrap_or_default()))?;
        }
        write_reference(&iree, &minilm, &dir)?;
        run.arg("--weights").arg(&minilm.dir);
    }
    bundle.finish()?;
    if args.bundle.is_some() { Ok(()) } else { run.args(&args.rest).run() }
}

fn run_candle(dir: &Path, args: &Args) -> Result<()> {
    let programs = candle::build(&["--bench=candle"])?;
    let mut bundle = Bundle::create(dir, r#""$here/candle""#)?;
    programs.iter().try_for_each(|program| bundle.add(&program.path, &program.name))?;
    bundle.finish()?;
    let mut run = command(std::path::absolute(dir.join("run"))?);
    if args.bundle.is_some() { Ok(()) } else { run.args(&args.rest).run() }
}

/// Compiles those that are not yet in the build directory.
fn compile_modules(iree: &Iree, minilm: &Minilm<'_>) -> Result<Vec<PathBuf>> {
    let dir = target_dir().join("models/bench");
    fs::create_dir_all(&dir)?;
    fs::write(dir.join("tiny.mlir"), TINY)?;
    fs::write(dir.join("chain200.mlir"), chain(200)?)?;

    let sentence = Some([1, 128]);
    let tensor_cores = minilm::tensor_core_flags();
    let mut builds = Vec::new();
    for (name, source, flags) in [
        ("tiny", dir.join("tiny.mlir"), iree::CUDA),
        ("chain200", dir.join("chain200.mlir"), iree::CUDA),
        ("minilm", minilm.import(Weights::Half, sentence)?, &tensor_cores),
        ("minilm_f32", minilm.import(Weights::Full, sentence)?, iree::CUDA),
        ("minilm_dynamic", minilm.import(Weights::Full, None)?, iree::CUDA),
    ] {
        // IREE's runtime is faster with some modules if they are compiled without binding tables.
        let direct = [flags, &["--iree-hal-indirect-command-buffers=false"]].concat();
        builds.push((format!("{name}_direct"), source.clone(), direct));
        builds.push((name.to_owned(), source, flags.to_vec()));
    }
    let batch = minilm.import(Weights::Half, Some([32, 128]))?;
    builds.push(("minilm_batch".to_owned(), batch, tensor_cores));
    let cpu = [iree::CPU, &["--iree-llvmcpu-target-cpu=x86-64-v3"]].concat();
    builds.push(("minilm_cpu".to_owned(), minilm.import(Weights::Full, sentence)?, cpu));

    let compile = |(name, source, flags): (String, PathBuf, Vec<&str>)| {
        let module = dir.join(name).with_extension("vmfb");
        if !module.exists() {
            eprintln!("compiling {}", module.display());
            iree.compile(&source, &flags, &module).run()?;
        }
        Ok(module)
    };
    builds.into_iter().map(compile).collect()
}

/// Writes a sentence of common words, and what the f32 model makes of it in IREE's own runtime.
fn write_reference(iree: &Iree, minilm: &Minilm<'_>, dir: &Path) -> Result<()> {
    let tokens = [101].into_iter().chain(1996..2122).chain([102]);
    let tokens = tokens.map(|token: u32| token.to_string()).collect::<Vec<_>>().join(" ");
    fs::write(dir.join("minilm_tokens.txt"), &tokens)?;
    let mut run = command(iree.run_module());
    run.current_dir(dir).args(["--module=minilm_cpu.vmfb", "--function=torch_jit"]);
    run.arg(format!("--parameters=model={}", minilm.dir.join("minilm.irpa").display()));
    run.args([&tokens, "1", "0"].map(|values| format!("--input=1x128xi64={values}")));
    run.args(["--device=local-sync", "--output=@minilm_f32.bin"]).read().map(drop)
}

const TINY: &str = "func.func @main(%x: tensor<1024xf32>) -> tensor<1024xf32> {
  %y = stablehlo.add %x, %x : tensor<1024xf32>
  return %y : tensor<1024xf32>
}
";

/// Layers of `x = tanh(x w)`.
fn chain(layers: usize) -> Result<String> {
    let (x, w) = ("tensor<16x128xf32>", "tensor<128x128xf32>");
    let mut text = format!("func.func @main(%x0: {x}, %w: {w}) -> {x} {{\n");
    for (layer, next) in (0..layers).zip(1..) {
        let product = format!("stablehlo.dot_general %x{layer}, %w, contracting_dims = [1] x [0]");
        writeln!(text, "  %m{layer} = {product} : ({x}, {w}) -> {x}")?;
        writeln!(text, "  %x{next} = stablehlo.tanh %m{layer} : {x}")?;
    }
    Ok(text + &format!("  return %x{layers} : {x}\n}}\n"))
}
