//! Finding a model's files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use hf_hub::{HFClientSync, split_id};
use tokenizers::Tokenizer;

/// A model's configuration, weights and tokenizer.
#[derive(Debug)]
pub struct Checkpoint {
    /// What `config.json` holds.
    pub config: serde_json::Value,
    /// `None` if they are random, or come from elsewhere.
    pub weights: Option<PathBuf>,
    /// Without one, each byte is a token.
    tokenizer: Option<Tokenizer>,
}

impl Checkpoint {
    /// Opens the folder `model`, or else downloads the Hugging Face repository of that name.
    pub fn open(model: &str) -> Result<Self> {
        let mut checkpoint = Self::without_weights(model)?;
        let is_folder = Path::new(model).is_dir();
        checkpoint.weights = Some(find(model, if is_folder { "" } else { "model.safetensors" })?);
        Ok(checkpoint)
    }

    /// As [`open`](Self::open), for weights that come from elsewhere.
    pub fn without_weights(model: &str) -> Result<Self> {
        let (config, tokenizer) = (find(model, "config.json")?, find(model, "tokenizer.json")?);
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {path:?}"));
        let config = serde_json::from_slice(&read(&config)?).context("config.json")?;
        let mut tokenizer = Tokenizer::from_bytes(read(&tokenizer)?).map_err(Error::from_boxed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self { config, weights: None, tokenizer: Some(tokenizer) })
    }

    /// A model with no files, for [`random_weights`](crate::random_weights).
    pub fn synthetic(config: serde_json::Value) -> Self {
        Self { config, weights: None, tokenizer: None }
    }

    /// Its weights, or random ones.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        Ok(match &self.weights {
            Some(path) => hal_candle::var_builder(path, dtype, device)?,
            None => crate::random_weights(dtype, device),
        })
    }

    /// The number of a special token. A synthetic model has none.
    pub fn token(&self, name: &str) -> Option<u32> {
        self.tokenizer.as_ref()?.token_to_id(name)
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(match &self.tokenizer {
            Some(it) => it.encode(text, true).map_err(Error::from_boxed)?.get_ids().into(),
            None => text.bytes().map(u32::from).collect(),
        })
    }

    /// The text of `tokens`, or their numbers if the model is synthetic.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match &self.tokenizer {
            Some(it) => it.decode(tokens, true).map_err(Error::from_boxed),
            None => Ok(format!("{tokens:?}")),
        }
    }
}

fn find(model: &str, file: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(file));
    }
    let (owner, name) = split_id(model);
    let download = HFClientSync::new()?.model(owner, name).download_file().filename(file).send();
    download.with_context(|| format!("cannot download {file} of {model:?}: try --synthetic"))
}
