//! The examples' real models, through our loader and a recording, against stock candle.

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::BertModel;
use models::{Checkpoint, bert, llama};

use crate::suite::networks::generate_beside_stock;
use crate::suite::{assert_close, assert_same_bits, list};

list! {
    minilm_embeds_as_stock_candle_does,
    smollm2_writes_as_stock_candle_does,
}

/// The weights by our loader, and by candle's.
fn both(checkpoint: &Checkpoint, device: &Device) -> Result<[VarBuilder<'static>; 2]> {
    let path = checkpoint.weights.as_ref().context("it has no weights")?;
    // SAFETY: nothing changes a downloaded file.
    let stock = unsafe { VarBuilder::from_mmaped_safetensors(&[path], DType::F32, device) }?;
    Ok([hal_candle::var_builder(path, DType::F32, device)?, stock])
}

fn minilm_embeds_as_stock_candle_does(device: &Device) -> Result<()> {
    let checkpoint = Checkpoint::open(bert::MINILM)?;
    let config = serde_json::from_value(checkpoint.config.clone())?;
    let [ours, stock] = both(&checkpoint, device)?;
    let ours = BertModel::load(ours, &config)?;
    let stock = BertModel::load(stock, &config)?;
    let first = bert::padded(&[0], 12, device)?;
    let mut embed = hal_candle::record(device, first.each_ref(), move |[ids, mask]| {
        bert::embed(&ours, ids, mask)
    })?;

    let mut embeddings = Vec::new();
    for sentence in ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."] {
        let tokens = checkpoint.encode(sentence)?;
        let [ids, mask] = bert::padded(&tokens, 12, device)?;
        let embedding = embed.call([&ids, &mask])?;
        assert_same_bits(&embedding, &bert::embed(&stock, &ids, &mask)?);
        let [ids, mask] = bert::padded(&tokens, tokens.len(), device)?;
        assert_close(&embedding, &bert::embed(&stock, &ids, &mask)?, 1e-5);
        embeddings.push(embedding);
    }
    let likeness = |n: usize| (&embeddings[0] * &embeddings[n])?.sum_all()?.to_scalar::<f32>();
    assert!(likeness(1)? > likeness(2)? + 0.3);
    Ok(())
}

fn smollm2_writes_as_stock_candle_does(device: &Device) -> Result<()> {
    let checkpoint = Checkpoint::open(llama::SMOLLM2)?;
    let config = llama::parse(&checkpoint.config)?;
    let [ours, stock] = both(&checkpoint, device)?;
    let prompt = checkpoint.encode("The capital of France is")?;
    let text = checkpoint.decode(&generate_beside_stock(&ours, stock, &config, &prompt, 6)?)?;
    assert!(text.contains("Paris"), "{text}");
    Ok(())
}
