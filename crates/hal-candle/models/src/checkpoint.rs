//! Finding a model's files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use hf_hub::{HFClientSync, split_id};
use tokenizers::Tokenizer;

/// A model's configuration, weights and tokenizer.
#[derive(Debug)]
pub struct Checkpoint {
    /// What `config.json` holds.
    pub config: serde_json::Value,
    /// `None` if the model is synthetic.
    pub weights: Option<PathBuf>,
    /// Without one, each byte is a token.
    tokenizer: Option<Tokenizer>,
}

impl Checkpoint {
    /// Opens the folder `model`, or else downloads the Hugging Face repository of that name.
    pub fn open(model: &str) -> Result<Self> {
        let [config, tokenizer, weights] = if Path::new(model).is_dir() {
            ["config.json", "tokenizer.json", ""].map(|name| Path::new(model).join(name))
        } else {
            let (owner, name) = split_id(model);
            let repository = HFClientSync::new()?.model(owner, name);
            let get = |name: &str| {
                let advice = || format!("cannot download {name} of {model:?}: try --synthetic");
                repository.download_file().filename(name).send().with_context(advice)
            };
            [get("config.json")?, get("tokenizer.json")?, get("model.safetensors")?]
        };
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {path:?}"));
        let config = serde_json::from_slice(&read(&config)?).context("config.json")?;
        let mut tokenizer = Tokenizer::from_bytes(read(&tokenizer)?).map_err(Error::from_boxed)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(Self { config, weights: Some(weights), tokenizer: Some(tokenizer) })
    }

    /// A model with no files, for [`random_weights`](crate::random_weights).
    pub fn synthetic(config: serde_json::Value) -> Self {
        Self { config, weights: None, tokenizer: None }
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
