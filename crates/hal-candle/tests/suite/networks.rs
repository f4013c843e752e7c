//! Whole models with random weights, and the examples. A GPU gets the real models' shapes.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use candle_transformers::models::llama::{Cache, Config, Llama};
use hal_candle::Options;
use models::llama::Step;
use models::{bert, llama, random_ids, random_weights};

use super::{assert_close, assert_error, assert_same_bits, list, values};

list! {
    a_replay_of_bert_has_the_bits_of_an_eager_run,
    a_replay_of_a_llama_step_has_the_bits_of_an_eager_run,
    the_step_computes_what_stock_llama_does,
    a_prompt_must_fit_the_cache,
    the_examples_run_with_no_network,
}

fn a_replay_of_bert_has_the_bits_of_an_eager_run(device: &Device) -> Result<()> {
    let config = if device.is_cuda() { bert::minilm_config() } else { bert::tiny_config() };
    let config = serde_json::from_value(config)?;
    let load = || BertModel::load(random_weights(DType::F32, device), &config);
    let eager = load()?;
    let recorded = load()?;
    let first = bert::padded(&[1], 16, device)?;
    let mut embed =
        Options::new().shapes(2).record(device, first.each_ref(), move |[ids, mask]| {
            bert::embed(&recorded, ids, mask)
        })?;
    for (used, len) in [(9, 16), (100, 128), (16, 16), (77, 128)] {
        let tokens = random_ids(used as u64, used, device)?.to_vec1()?;
        let [ids, mask] = bert::padded(&tokens, len, device)?;
        let embedding = embed.call([&ids, &mask])?;
        assert!(values(&embedding)?.iter().all(|it| it.is_finite()));
        assert_same_bits(&embedding, &bert::embed(&eager, &ids, &mask)?);
    }
    Ok(())
}

fn a_replay_of_a_llama_step_has_the_bits_of_an_eager_run(device: &Device) -> Result<()> {
    let config = if device.is_cuda() { llama::smollm2_config() } else { llama::tiny_config() };
    let config = llama::parse(&config)?;
    let weights = random_weights(device.bf16_default_to_f32(), device);
    let eager = Step::load(&weights, &config, 12)?;
    let step = Step::load(&weights, &config, 12)?;
    let zero = Tensor::new(&[0u32], device)?;
    let options = Options::new().state(step.cache());
    let mut logits =
        options.record(device, [&zero; 2], move |[token, at]| step.logits(token, at))?;
    for position in 0..12u32 {
        let token = random_ids(position.into(), 1, device)?;
        let position = Tensor::new(&[position], device)?;
        let actual = logits.call([&token, &position])?;
        assert!(values(&actual)?.iter().all(|it| it.is_finite()));
        assert_same_bits(&actual, &eager.logits(&token, &position)?);
    }
    Ok(logits.check([&zero; 2])?)
}

fn the_step_computes_what_stock_llama_does(device: &Device) -> Result<()> {
    let weights = random_weights(DType::F32, device);
    let config = llama::parse(&llama::tiny_config())?;
    generate_beside_stock(&weights, weights.clone(), &config, &[5, 200, 31], 10).map(drop)
}

/// The `count` tokens that a recorded step gives after `prompt`. It checks all logits on the way.
pub(crate) fn generate_beside_stock(
    our_weights: &VarBuilder<'_>,
    stock_weights: VarBuilder<'_>,
    config: &Config,
    prompt: &[u32],
    count: usize,
) -> Result<Vec<u32>> {
    let device = our_weights.device();
    let capacity = prompt.len() + count;
    let stock = Llama::load(stock_weights, config)?;
    let mut cache = Cache::new(true, DType::F32, config, device)?;
    let step = Step::load(our_weights, config, capacity)?;
    let zero = Tensor::new(&[0u32], device)?;
    let options = Options::new().state(step.cache());
    let mut logits =
        options.record(device, [&zero; 2], move |[token, at]| step.logits(token, at))?;
    let tokens = llama::generate(prompt, capacity, device, |token, position| {
        let actual = logits.call([token, &Tensor::new(&[position], device)?])?;
        let expected = stock.forward(&token.unsqueeze(0)?, position as usize, &mut cache)?;
        assert_close(&actual, &expected, 1e-3);
        actual.argmax(1)
    })?;
    Ok(tokens.take(count).collect::<Result<_, _>>()?)
}

fn a_prompt_must_fit_the_cache(device: &Device) -> Result<()> {
    let generate = |prompt| llama::generate(prompt, 3, device, |token, _| Ok(token.clone()));
    assert_error(generate(&[]), &["1 to 3 tokens, not 0"]);
    assert_error(generate(&[1; 4]), &["1 to 3 tokens, not 4"]);
    assert_eq!(generate(&[1; 2])?.count(), 2);
    Ok(())
}

fn the_examples_run_with_no_network(_: &Device) -> Result<()> {
    let ranking = example("embeddings", &["a short one", &"long ".repeat(9), "a short one"])?;
    let lines: Vec<_> = ranking.lines().collect();
    assert_eq!(lines[..2], [" 1.000  a short one"; 2]);
    assert!(lines[2].starts_with(" 0.") && lines.len() == 3, "{ranking}");
    assert_error(example("embeddings", &["a", &"b".repeat(513)]), &["sentence 2 has 513 tokens"]);

    let answer: Vec<u32> = serde_json::from_str(&example("generate", &["--tokens=5", "Why?"])?)?;
    assert_eq!(answer.len(), 5);
    assert_error(example("generate", &["--tokens=2000"]), &["takes 1024 tokens"]);
    Ok(())
}

/// What the example `name` prints, with synthetic weights.
fn example(name: &str, arguments: &[&str]) -> Result<String> {
    let beside_tests = env::current_exe()?.with_file_name("../examples");
    let folder = env::var_os("HAL_TEST_EXAMPLES").map_or(beside_tests, PathBuf::from);
    let output = Command::new(folder.join(name)).arg("--synthetic").args(arguments).output();
    let output = output.with_context(|| format!("cannot run {name}: build the examples first"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
