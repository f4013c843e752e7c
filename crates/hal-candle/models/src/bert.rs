//! Sentence embeddings from candle-transformers' BERT.

use candle_core::{Result, Tensor};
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

/// The mean of the states of a sentence's tokens, scaled to length one.
pub fn embed(model: &BertModel, tokens: &[u32]) -> Result<Tensor> {
    let ids = Tensor::new(tokens, &model.device)?.unsqueeze(0)?;
    let sum = model.forward(&ids, &ids.zeros_like()?, None)?.squeeze(0)?.sum(0)?;
    sum.broadcast_div(&sum.sqr()?.sum_all()?.sqrt()?)
}
