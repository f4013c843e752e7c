//! Ranks sentences by their likeness to the first, with candle-transformers' unmodified BERT.
//!
//! `cargo run --release --features cuda --example embeddings`

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_transformers::models::bert::{BertModel, Config};
use clap::Parser;
use models::{Checkpoint, bert};

/// Lengths are padded to a multiple of this, so that a few recordings serve all sentences.
const LENGTH_STEP: usize = 32;

/// Rank sentences by their likeness to the first.
#[derive(Parser)]
struct Args {
    #[arg(default_values = [
        "How do I make my model run faster?",
        "The cat sleeps on the windowsill.",
        "Replaying a recorded graph speeds up inference.",
        "Bread needs flour, water and salt.",
    ])]
    sentences: Vec<String>,
    /// A Hugging Face repository, or a folder.
    #[arg(long, default_value = bert::MINILM)]
    model: String,
    /// Use a tiny model with random weights, and download nothing.
    #[arg(long, conflicts_with = "model")]
    synthetic: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = Device::cuda_if_available(0)?;
    let checkpoint = match args.synthetic {
        true => Checkpoint::synthetic(bert::tiny_config()),
        false => Checkpoint::open(&args.model)?,
    };
    let weights = match &checkpoint.weights {
        Some(path) => hal_candle::var_builder(path, DType::F32, &device)?,
        None => models::random_weights(DType::F32, &device),
    };
    let config: Config = serde_json::from_value(checkpoint.config.clone())?;
    let model = BertModel::load(weights, &config)?;

    let limit = config.max_position_embeddings;
    let mut inputs = Vec::new();
    for (number, sentence) in (1..).zip(&args.sentences) {
        let tokens = checkpoint.encode(sentence)?;
        let len = tokens.len();
        ensure!((1..=limit).contains(&len), "sentence {number} has {len} tokens, not 1 to {limit}");
        inputs.push(bert::padded(&tokens, len.next_multiple_of(LENGTH_STEP).min(limit), &device)?);
    }

    let options = hal_candle::Options::new().input_names(["ids", "mask"]).shapes(16);
    let mut embed = options
        .record(&device, inputs[0].each_ref(), move |[ids, mask]| bert::embed(&model, ids, mask))?;

    let first = embed.call(inputs[0].each_ref())?;
    let mut ranking = Vec::new();
    for (input, sentence) in inputs.iter().zip(&args.sentences) {
        let likeness = (embed.call(input.each_ref())? * &first)?.sum_all()?;
        ranking.push((likeness.to_scalar::<f32>()?, sentence));
    }
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (likeness, sentence) in ranking {
        println!("{likeness:6.3}  {sentence}");
    }
    Ok(())
}
