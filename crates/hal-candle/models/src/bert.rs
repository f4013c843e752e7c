//! Sentence embeddings from candle-transformers' BERT.

use candle_core::{Device, Result, Tensor};
use candle_transformers::models::bert::BertModel;
use serde_json::{Value, json};

/// The repository of the default model.
pub const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";

/// The shapes of [`MINILM`].
pub fn minilm_config() -> Value {
    config(6, 384, 30522)
}

/// Shapes that are quick on a CPU.
pub fn tiny_config() -> Value {
    config(2, 64, 256)
}

fn config(layers: usize, width: usize, vocabulary: usize) -> Value {
    json!({
        "vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers,
        "num_attention_heads": width / 32, "intermediate_size": 4 * width, "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1, "max_position_embeddings": 512, "type_vocab_size": 2,
        "initializer_range": 0.02, "layer_norm_eps": 1e-12, "pad_token_id": 0,
    })
}

/// The ids and the mask of one sentence, padded to `len`.
pub fn padded(tokens: &[u32], len: usize, device: &Device) -> Result<[Tensor; 2]> {
    let pad = |mut values: Vec<u32>| {
        values.resize(len, 0);
        Tensor::from_vec(values, (1, len), device)
    };
    Ok([pad(tokens.into())?, pad(vec![1; tokens.len()])?])
}

/// For each sentence, the mean of its tokens' states, scaled to length one.
pub fn embed(model: &BertModel, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let states = model.forward(ids, &ids.zeros_like()?, Some(mask))?;
    let sum = states.broadcast_mul(&mask.to_dtype(states.dtype())?.unsqueeze(2)?)?.sum(1)?;
    sum.broadcast_div(&sum.sqr()?.sum_keepdim(1)?.sqrt()?)
}
