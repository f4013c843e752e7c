//! Ranks sentences by how close their meaning is to the first one's, with all-MiniLM-L6-v2.
//!
//! ```sh
//! cargo xtask model minilm
//! cargo run --release -p hal-cli --example embed -- "a question" "one answer" "another"
//! ```

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hal_core::Device;
use hal_vm::{Model, Module, Parameters, Tensor};
use hal_weights::Weights;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// Only static shapes compile to fast kernels, so there is a module for each of these lengths.
const LENGTHS: [usize; 3] = [32, 128, 512];
/// The rows of the model's table of tokens.
const VOCABULARY: i64 = 30522;
/// The length of an embedding.
const WIDTH: usize = 384;

#[derive(Parser)]
struct Args {
    /// What `cargo xtask model minilm` wrote.
    #[arg(long, default_value = "target/models/minilm")]
    model: PathBuf,
    /// A query, then the sentences to rank.
    #[arg(default_values = [
        "How do I make my program faster?",
        "The cat slept in the sun all afternoon.",
        "Profile the code first, then optimize its hottest loop.",
        "Bread needs flour, water, yeast and salt.",
        "A GPU can speed up heavy computations.",
    ])]
    sentences: Vec<String>,
}

fn main() -> Result<()> {
    let Args { model: dir, sentences } = Args::parse();
    let (device, weights) = match cuda_hal::open("cuda") {
        Ok(device) => (device, "half.irpa"),
        Err(_) => (cpu_hal::open("cpu")?, "minilm.irpa"),
    };
    let weights =
        Weights::open(dir.join(weights)).context("run `cargo xtask model minilm` first")?;
    let mut parameters = Parameters::new();
    parameters.add("model", &weights);

    // With the same parameters, the models share one copy of the weights on the device.
    let mut models = BTreeMap::new();
    for length in LENGTHS {
        let module = Module::open(dir.join(format!("{}-{length}.vmfb", device.info().driver)))?;
        // SAFETY: we compiled this module ourselves, and `embed` checks what its kernels index by.
        let model = unsafe { module.loader(&device).parameters(&parameters).load() };
        models.insert(length, model?);
    }

    let vocabulary = std::fs::read_to_string(dir.join("vocab.txt"))?;
    let vocabulary = vocabulary.lines().zip(0..).collect();
    let mut embeddings = Vec::new();
    for sentence in &sentences {
        embeddings.push(embed(&device, &mut models, &tokenize(sentence, &vocabulary))?);
    }

    let similarities = embeddings.iter().map(|embedding| cosine(embedding, &embeddings[0]));
    let mut ranking: Vec<_> = similarities.zip(&sentences).skip(1).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("Closest to {:?}, on {}:", sentences[0], device.info().name);
    for (similarity, sentence) in ranking {
        println!("{similarity:7.3}  {sentence:?}");
    }
    Ok(())
}

/// The sum of the model's vectors for each token, which points the same way as their mean.
fn embed(device: &Device, models: &mut BTreeMap<usize, Model>, tokens: &[i64]) -> Result<Vec<f32>> {
    // Kernels do not check indices: an id past the table would read whatever lies there.
    ensure!(tokens.iter().all(|id| (0..VOCABULARY).contains(id)), "a token is not the model's");
    let count = tokens.len();
    let shortest = models.range_mut(count..).next();
    let (&length, model) = shortest.with_context(|| format!("{count} tokens are too many"))?;

    let padded = |values: &[i64]| {
        let mut values = values.to_vec();
        values.resize(length, 0);
        Tensor::from_slice(device, &[1, length], &values).map(Into::into)
    };
    let mask = padded(&vec![1; count])?;
    let segments = padded(&[])?;
    let outputs = model.call("torch_jit", &[padded(tokens)?, mask, segments])?;
    let vectors = &outputs.tensor(0)?.to_vec::<f32>()?[..count * WIDTH];
    Ok((0..WIDTH).map(|column| vectors[column..].iter().step_by(WIDTH).sum()).collect())
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

/// BERT's uncased WordPiece, for languages that put spaces between words.
fn tokenize(sentence: &str, vocabulary: &HashMap<&str, i64>) -> Vec<i64> {
    let mut spaced = String::new();
    for c in sentence.to_lowercase().nfd().filter(|&c| !is_combining_mark(c)) {
        if c.is_alphanumeric() { spaced.push(c) } else { spaced.extend([' ', c, ' ']) }
    }
    let mut tokens = vec![vocabulary["[CLS]"]];
    for word in spaced.split_whitespace() {
        tokens.extend(pieces(word, vocabulary).unwrap_or_else(|| vec![vocabulary["[UNK]"]]));
    }
    tokens.push(vocabulary["[SEP]"]);
    tokens
}

/// Splits a word into the longest pieces that the vocabulary has. BERT gives up on long words.
fn pieces(word: &str, vocabulary: &HashMap<&str, i64>) -> Option<Vec<i64>> {
    let mut rest = (word.chars().count() <= 100).then_some(word)?;
    let mut tokens = Vec::new();
    while !rest.is_empty() {
        let mark = if tokens.is_empty() { "" } else { "##" };
        let token = |end| Some((*vocabulary.get(&*format!("{mark}{}", rest.get(..end)?))?, end));
        let (token, end) = (1..=rest.len()).rev().find_map(token)?;
        tokens.push(token);
        rest = &rest[end..];
    }
    Some(tokens)
}
