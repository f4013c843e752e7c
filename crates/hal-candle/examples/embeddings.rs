//! Ranks sentences by their likeness to the first, with candle-transformers' unmodified BERT.
//!
//! `cargo run --release --features cuda --example embeddings`

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_transformers::models::bert::{BertModel, Config};
use clap::Parser;
use hal_candle::Graphs;
use models::{Checkpoint, bert};

/// Rank sentences by their likeness to the first.
#[derive(Parser)]
struct Args {
    #[arg(default_values = [
        "How do I make my model run faster?",
        "The cat sleeps on the windowsill.",
        "Launching kernels as graphs speeds up inference.",
        "Bread needs flour, water and salt.",
    ])]
    sentences: Vec<String>,
    /// A Hugging Face repository, or a folder.
    #[arg(long, default_value = bert::MINILM)]
    model: String,
    /// Use a tiny model with random weights, and download nothing.
    #[arg(long, conflicts_with = "model")]
    synthetic: bool,
    /// Run plain candle, for comparison.
    #[arg(long)]
    eager: bool,
    /// How often to embed them all again, to measure the rate.
    #[arg(long, default_value_t = 10)]
    rounds: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = Device::cuda_if_available(0)?;
    let checkpoint = match args.synthetic {
        true => Checkpoint::synthetic(bert::tiny_config()),
        false => Checkpoint::open(&args.model)?,
    };
    let config: Config = serde_json::from_value(checkpoint.config.clone())?;
    let model = BertModel::load(checkpoint.var_builder(DType::F32, &device)?, &config)?;

    let limit = config.max_position_embeddings;
    let mut inputs = Vec::new();
    for (number, sentence) in (1..).zip(&args.sentences) {
        let tokens = checkpoint.encode(sentence)?;
        let len = tokens.len();
        ensure!((1..=limit).contains(&len), "sentence {number} has {len} tokens, not 1 to {limit}");
        inputs.push(tokens);
    }

    let mut graphs = Graphs::new(&device)?;
    let mut embed = |tokens: &Vec<u32>| {
        let forward = || bert::embed(&model, tokens)?.to_vec1::<f32>();
        if args.eager { forward() } else { graphs.run(forward) }
    };
    let embeddings = inputs.iter().map(&mut embed).collect::<Result<Vec<_>, _>>()?;
    let likeness = |it: &Vec<f32>| it.iter().zip(&embeddings[0]).map(|(a, b)| a * b).sum::<f32>();
    let mut ranking: Vec<_> = embeddings.iter().map(likeness).zip(&args.sentences).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (likeness, sentence) in ranking {
        println!("{likeness:6.3}  {sentence}");
    }

    let (start, count) = (Instant::now(), args.rounds.saturating_mul(inputs.len()));
    inputs.iter().cycle().take(count).try_for_each(|tokens| embed(tokens).map(drop))?;
    eprintln!("{:.1} sentences a second", count as f64 / start.elapsed().as_secs_f64());
    eprintln!("{}", graphs.counters());
    Ok(())
}
