//! The examples' real models, through our loader and graphs, against plain candle.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use models::language::{Model, SMOLLM2};
use models::{Checkpoint, Runner, bert};

use crate::suite::{assert_same_bits, list};

list! {
    minilm_embeds_as_plain_candle_does,
    smollm2_writes_as_plain_candle_does,
}

/// The weights by our loader, and by candle's.
fn both(checkpoint: &Checkpoint, device: &Device) -> Result<[VarBuilder<'static>; 2]> {
    let path = checkpoint.weights.as_ref().context("it has no weights")?;
    // SAFETY: nothing changes a downloaded file.
    let plain = unsafe { VarBuilder::from_mmaped_safetensors(&[path], DType::F32, device) }?;
    Ok([checkpoint.var_builder(DType::F32, device)?, plain])
}

fn minilm_embeds_as_plain_candle_does(device: &Device) -> Result<()> {
    let checkpoint = Checkpoint::open(bert::MINILM)?;
    let config = serde_json::from_value(checkpoint.config.clone())?;
    let [ours, plain] = both(&checkpoint, device)?;
    let (ours, plain) = (BertModel::load(ours, &config)?, BertModel::load(plain, &config)?);
    let mut runner = Runner::deferred(device)?;

    let mut embeddings = Vec::new();
    for sentence in ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."] {
        let tokens = checkpoint.encode(sentence)?;
        let embedding = runner.run(|| bert::embed(&ours, &tokens))?;
        assert_same_bits(&embedding, &bert::embed(&plain, &tokens)?);
        embeddings.push(embedding);
    }
    let likeness = |n: usize| (&embeddings[0] * &embeddings[n])?.sum_all()?.to_scalar::<f32>();
    assert!(likeness(1)? > likeness(2)? + 0.3);
    Ok(())
}

fn smollm2_writes_as_plain_candle_does(device: &Device) -> Result<()> {
    let checkpoint = Checkpoint::open(SMOLLM2)?;
    let prompt =
        Tensor::new(checkpoint.encode("The capital of France is")?, device)?.unsqueeze(0)?;
    let write = |weights, mut runner| {
        let mut model = Model::load(&checkpoint.config, weights)?;
        let tokens = model.generate(&mut runner, &prompt).take(6);
        checkpoint.decode(&tokens.collect::<Result<Vec<_>, _>>()?)
    };
    let [ours, plain] = both(&checkpoint, device)?;
    let text = write(ours, Runner::deferred(device)?)?;
    assert_eq!(text, write(plain, Runner::EAGER)?);
    assert!(text.contains("Paris"), "{text}");
    Ok(())
}
