//! `cargo xtask model NAME`: builds the models that the README and the examples run.

use anyhow::Result;

use crate::iree::Iree;
use crate::shell::{Run, command};
use crate::{fixtures, minilm, tools};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[arg(value_enum)]
    model: Model,
}

#[derive(Clone, Debug, clap::ValueEnum)]
enum Model {
    /// Train and compile models/digits again.
    Digits,
    /// Download all-MiniLM-L6-v2 (90 MB) and compile it into target/models/minilm.
    Minilm,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let iree = Iree::install()?;
    match args.model {
        Model::Digits => digits(&iree),
        Model::Minilm => minilm::build(&iree),
    }
}

fn digits(iree: &Iree) -> Result<()> {
    let packages = [
        "cloudpickle==3.1.3",
        "joblib==1.6.0",
        "narwhals==2.31.0",
        "numpy==2.4.6",
        "scikit-learn==1.9.1",
        "scipy==1.17.1",
        "threadpoolctl==3.8.0",
    ];
    let packages = tools::pypi("scikit-learn", &packages)?;
    command("python3").env("PYTHONPATH", packages).arg("models/digits/train.py").run()?;
    fixtures::cli::compile_digits(iree)
}
