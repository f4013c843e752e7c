//! Language models of many families behind one type, and greedy generation.

use std::collections::HashMap;
use std::fmt;
use std::io::Cursor;

use anyhow::bail;
use candle_core::quantized::gguf_file::{Content, TensorInfo, Value as Field, VersionedMagic};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::quantized_llama::ModelWeights;
use candle_transformers::models::{
    gemma2, gemma3, llama, mistral, mixtral, olmo, phi, phi3, qwen2, qwen3, starcoder2,
};
use serde_json::{Value, from_value, json};

use crate::{Runner, random_weights};

/// The repository of the default model.
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The sizes of a model.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub hidden_width: usize,
    pub vocabulary: usize,
}

#[allow(missing_docs, reason = "the names say it")]
impl Sizes {
    pub const TINY: Self = Self::new([3, 256, 4, 2, 64, 512, 256]);
    pub const SMOLLM2_135M: Self = Self::new([30, 576, 9, 3, 64, 1536, 49152]);
    pub const LLAMA_1B: Self = Self::new([16, 2048, 32, 8, 64, 8192, 128_256]);
    pub const QWEN3_600M: Self = Self::new([28, 1024, 16, 8, 128, 3072, 151_936]);
    pub const GEMMA3_1B: Self = Self::new([26, 1152, 4, 1, 256, 6912, 262_144]);

    const fn new(sizes: [usize; 7]) -> Self {
        let [layers, width, heads, key_heads, head_width, hidden_width, vocabulary] = sizes;
        Self { layers, width, heads, key_heads, head_width, hidden_width, vocabulary }
    }

    /// A `config.json` for `family`. It has the keys of all, and each ignores the others'.
    pub fn config(self, family: &str) -> Value {
        let mut config = json!({
            "model_type": family, "num_hidden_layers": self.layers, "hidden_size": self.width,
            "num_attention_heads": self.heads, "num_key_value_heads": self.key_heads,
            "head_dim": self.head_width, "intermediate_size": self.hidden_width,
            "vocab_size": self.vocabulary, "max_position_embeddings": 8192, "rope_theta": 1e5,
            "rms_norm_eps": 1e-5, "hidden_act": "silu", "tie_word_embeddings": true,
            "attention_bias": false, "sliding_window": 512, "use_sliding_window": false,
        });
        let particular = json!({
            "max_window_layers": self.layers, "hidden_activation": "gelu_pytorch_tanh",
            "rope_local_base_freq": 1e4, "query_pre_attn_scalar": self.head_width,
            "sliding_window_pattern": 6, "num_experts_per_tok": 2, "num_local_experts": 4,
            "use_flash_attn": false, "layer_norm_eps": 1e-5, "norm_epsilon": 1e-5,
            "partial_rotary_factor": 0.5, "qk_layernorm": false, "use_bias": true,
        });
        for (key, value) in particular.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        config
    }
}

/// A model with its cache. A clone shares the weights, and goes on from the same position.
pub struct Model(Box<dyn Forward>);

trait Forward: FnMut(&Tensor, usize) -> Result<Tensor> + Send {
    fn boxed_clone(&self) -> Box<dyn Forward>;
}

impl<F: FnMut(&Tensor, usize) -> Result<Tensor> + Clone + Send + 'static> Forward for F {
    fn boxed_clone(&self) -> Box<dyn Forward> {
        Box::new(self.clone())
    }
}

impl Model {
    /// The model that `config` describes.
    pub fn load(config: &Value, weights: VarBuilder<'_>) -> anyhow::Result<Self> {
        macro_rules! load {
            ($new:path $(, $flag:expr)?) => {{
                let mut model = $new($($flag,)? &from_value(config.clone())?, weights)?;
                Self(Box::new(move |ids: &Tensor, position| model.forward(ids, position)))
            }};
        }
        Ok(match config["model_type"].as_str().unwrap_or_default() {
            "llama" => {
                let config = from_value::<llama::LlamaConfig>(config.clone())?.into_config(false);
                let mut cache =
                    llama::Cache::new(true, weights.dtype(), &config, weights.device())?;
                let model = llama::Llama::load(weights, &config)?;
                Self(Box::new(move |ids: &Tensor, position| {
                    model.forward(ids, position, &mut cache)
                }))
            }
            "phi" => {
                let mut model = phi::Model::new(&from_value(config.clone())?, weights)?;
                Self(Box::new(move |ids: &Tensor, _| model.forward(ids)))
            }
            "gemma2" => load!(gemma2::Model::new, false),
            "gemma3_text" => load!(gemma3::Model::new, false),
            "mistral" => load!(mistral::Model::new),
            "mixtral" => load!(mixtral::Model::new),
            "olmo" => load!(olmo::Model::new),
            "phi3" => load!(phi3::Model::new),
            "qwen2" => load!(qwen2::ModelForCausalLM::new),
            "qwen3" => load!(qwen3::ModelForCausalLM::new),
            "starcoder2" => load!(starcoder2::Model::new),
            family => bail!("the model_type {family:?} is not among those of the examples"),
        })
    }

    /// A quantized Llama.
    pub fn quantized(mut model: ModelWeights) -> Self {
        Self(Box::new(move |ids: &Tensor, position| model.forward(ids, position)))
    }

    /// A Llama with random weights in `Q4_K`.
    pub fn random_quantized(sizes: Sizes, device: &Device) -> Result<Self> {
        let Sizes { width, hidden_width, vocabulary, .. } = sizes;
        let weights = random_weights(DType::F32, &Device::Cpu);
        // Every tensor is a prefix of the one norm or the one matrix in the file.
        let norm = QTensor::quantize(&weights.get(width, "weight")?, GgmlDType::F32)?;
        let rows = QTensor::quantize(&weights.get((101, width), "rows")?, GgmlDType::Q4K)?;
        let rows = rows.data()?.repeat(vocabulary.max(hidden_width).div_ceil(101));
        let file = [&*norm.data()?, &rows].concat();

        let keys = sizes.key_heads * sizes.head_width;
        let layer = [
            ("attn_norm", vec![width]),
            ("attn_q", vec![width, width]),
            ("attn_k", vec![keys, width]),
            ("attn_v", vec![keys, width]),
            ("attn_output", vec![width, width]),
            ("ffn_norm", vec![width]),
            ("ffn_gate", vec![hidden_width, width]),
            ("ffn_up", vec![hidden_width, width]),
            ("ffn_down", vec![width, hidden_width]),
        ];
        let layers = (0..sizes.layers)
            .flat_map(|n| layer.clone().map(|(name, dims)| (format!("blk.{n}.{name}"), dims)));
        let ends =
            [("token_embd".into(), vec![vocabulary, width]), ("output_norm".into(), vec![width])];
        let info = |(name, dims): (String, Vec<usize>)| {
            let (ggml_dtype, offset) = match dims.len() {
                1 => (GgmlDType::F32, 0),
                _ => (GgmlDType::Q4K, norm.storage_size_in_bytes() as u64),
            };
            (name + ".weight", TensorInfo { ggml_dtype, shape: dims.into(), offset })
        };
        let counts = [
            ("attention.head_count", sizes.heads),
            ("attention.head_count_kv", sizes.key_heads),
            ("block_count", sizes.layers),
            ("embedding_length", width),
            ("rope.dimension_count", sizes.head_width),
        ];
        let mut metadata: HashMap<_, _> =
            counts.map(|(key, count)| (format!("llama.{key}"), Field::U32(count as u32))).into();
        metadata.insert("llama.attention.layer_norm_rms_epsilon".into(), Field::F32(1e-5));
        let tensor_infos = layers.chain(ends).map(info).collect();
        let magic = VersionedMagic::GgufV3;
        let content = Content { magic, metadata, tensor_infos, tensor_data_offset: 0 };
        ModelWeights::from_gguf(content, &mut Cursor::new(file), device).map(Self::quantized)
    }

    /// The logits of the token after `ids`, of which the first is at `position`.
    pub fn logits(&mut self, ids: &Tensor, position: usize) -> Result<Tensor> {
        self.0(ids, position)?.flatten_all()
    }

    /// The likeliest such token, in the shape of `ids`.
    pub fn next(&mut self, ids: &Tensor, position: usize) -> Result<Tensor> {
        self.logits(ids, position)?.argmax_keepdim(0)?.unsqueeze(0)
    }

    /// The likeliest tokens after `prompt`, without end. The host reads each before the next.
    pub fn generate<'a>(
        &'a mut self,
        runner: &'a mut Runner,
        prompt: &Tensor,
    ) -> impl Iterator<Item = Result<u32>> + use<'a> {
        let (mut ids, mut position) = (prompt.clone(), 0);
        std::iter::repeat_with(move || {
            let next = runner.run(|| self.next(&ids, position))?;
            position += std::mem::replace(&mut ids, next).elem_count();
            ids.reshape(())?.to_scalar()
        })
    }
}

impl Clone for Model {
    fn clone(&self) -> Self {
        Self((*self.0).boxed_clone())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Model")
    }
}
