//! all-MiniLM-L6-v2: from Hugging Face's ONNX file to modules. models/minilm has the recipe.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::iree::{self, Iree};
use crate::shell::{Run, command, root, target_dir};

const URL: &str = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main";

/// Each file's path in the model's repository, and its SHA-256.
const FILES: [(&str, &str); 2] = [
    ("onnx/model.onnx", "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"),
    ("vocab.txt", "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3"),
];

/// The tokens to a sentence that the `embed` example has modules for.
const LENGTHS: [u32; 3] = [32, 128, 512];

/// How the matrices are stored.
#[derive(Clone, Copy)]
pub(crate) enum Weights {
    /// As they were published, in `minilm.irpa`.
    Full,
    /// As tensor cores read them, in `half.irpa`.
    Half,
}

/// The downloaded model.
pub(crate) struct Minilm<'a> {
    iree: &'a Iree,
    pub(crate) dir: PathBuf,
}

/// Builds what the `embed` example runs.
pub(crate) fn build(iree: &Iree) -> Result<()> {
    let minilm = Minilm::download(iree)?;
    // The model is compiled where it will run, so it may use all that this processor has.
    let host = [iree::CPU, &["--iree-llvmcpu-target-cpu=host"]].concat();
    for length in LENGTHS {
        for (device, weights, flags) in
            [("cpu", Weights::Full, &host), ("cuda", Weights::Half, &tensor_core_flags())]
        {
            let module = minilm.dir.join(format!("{device}-{length}.vmfb"));
            eprintln!("compiling {}", module.display());
            iree.compile(&minilm.import(weights, Some([1, length]))?, flags, &module).run()?;
        }
    }
    eprintln!("now try: cargo run --release -p hal-cli --example embed");
    Ok(())
}

pub(crate) fn tensor_core_flags() -> Vec<&'static str> {
    include_str!("../../models/minilm/cuda.flags").lines().collect()
}

impl<'a> Minilm<'a> {
    pub(crate) fn download(iree: &'a Iree) -> Result<Self> {
        let dir = target_dir().join("models/minilm");
        for (name, sha256) in FILES {
            download(&format!("{URL}/{name}"), sha256, &dir.join(name))?;
        }
        Ok(Self { iree, dir })
    }

    /// Writes its weights, and its source for inputs of `shape` or of any. Returns the source.
    pub(crate) fn import(&self, weights: Weights, shape: Option<[u32; 2]>) -> Result<PathBuf> {
        let name = match weights {
            Weights::Full => "minilm",
            Weights::Half => "half",
        };
        let parameters = self.dir.join(name).with_extension("irpa");
        let suffix = shape.map(|[batch, length]| format!("-{batch}x{length}")).unwrap_or_default();
        let mlir = self.dir.join(format!("{name}{suffix}.mlir"));
        if mlir.exists() && parameters.exists() {
            return Ok(mlir);
        }

        eprintln!("importing {}", mlir.display());
        let onnx = mlir.with_extension("onnx");
        fs::copy(self.dir.join("onnx/model.onnx"), &onnx)?;
        let rewrite = |script: &str| {
            let mut python = self.iree.python();
            python.arg(root().join("models/minilm").join(script)).args([&onnx, &onnx]);
            python
        };
        if let Weights::Half = weights {
            rewrite("halve.py").run()?;
        }
        if let Some(shape) = shape {
            rewrite("fix_shapes.py").args(shape.map(|size| size.to_string())).run()?;
        }
        let mut import = self.iree.python();
        import.args(["-m", "iree.compiler.tools.import_onnx", "--opset-version=17"]).arg(&onnx);
        import.args(["--externalize-params", "--save-params-to"]).arg(parameters);
        import.arg("-o").arg(&mlir).run()?;
        fs::remove_file(onnx)?;
        Ok(mlir)
    }
}

fn download(url: &str, sha256: &str, path: &Path) -> Result<()> {
    let is_right = || -> Result<bool> {
        Ok(path.exists() && command("sha256sum").arg(path).read()?.contains(sha256))
    };
    if !is_right()? {
        eprintln!("downloading {url}");
        let flags = ["--fail", "--location", "--progress-bar", "--create-dirs", url, "--output"];
        command("curl").args(flags).arg(path).run()?;
        ensure!(is_right()?, "{url} has changed: its SHA-256 is no longer {sha256}");
    }
    Ok(())
}
