//! A sentence-transformers model: its encoder, and how it turns a text into tokens.

use std::{fs, path::Path};

use anyhow::{Result, anyhow, ensure};
use blobmath::{Context, Device};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{Tokenizer, TruncationParams};

use crate::bert::{Bert, read_json};

const POOLING: &str = "1_Pooling/config.json";
const SETTINGS: &str = "sentence_bert_config.json";
const TOKENIZER: &str = "tokenizer.json";
pub const FILES: [&str; 5] = [POOLING, SETTINGS, TOKENIZER, "config.json", "model.safetensors"];

#[derive(Deserialize)]
struct Settings {
    max_seq_length: usize,
    #[serde(default)]
    do_lower_case: bool,
}

pub struct Model {
    pub bert: Bert,
    tokenizer: Tokenizer,
    lowers_case: bool,
}

impl Model {
    pub fn load(folder: &Path) -> Result<Model> {
        // What loading leaves in this context's cache goes with it.
        let bert = Context::new(Device::cpu())?.run(|| Bert::load(folder))?;
        require_mean_pooling(&folder.join(POOLING))?;
        let settings: Settings = read_json(&folder.join(SETTINGS))?;
        let max_length = settings.max_seq_length.min(bert.config.max_position_embeddings);
        ensure!(
            max_length > 2,
            "the model takes {max_length} tokens, which leaves none for a text"
        );

        let path = folder.join(TOKENIZER);
        let tokenizer = tokenizer(&path, max_length);
        let tokenizer =
            tokenizer.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        Ok(Model { bert, tokenizer, lowers_case: settings.do_lower_case })
    }

    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        let text = if self.lowers_case { &text.to_lowercase() } else { text };
        let encoding =
            self.tokenizer.encode_fast(text.trim(), true).map_err(|error| anyhow!(error))?;
        Ok(encoding.get_ids().into())
    }
}

/// The file has a length and a padding of its own, which sentence-transformers overrides too.
fn tokenizer(path: &Path, max_length: usize) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer: Tokenizer =
        fs::read_to_string(path)?.trim_start_matches('\u{feff}').parse()?;
    tokenizer
        .with_padding(None)
        .with_truncation(Some(TruncationParams { max_length, ..Default::default() }))?;
    Ok(tokenizer)
}

fn require_mean_pooling(path: &Path) -> Result<()> {
    let settings: Map<String, Value> = read_json(path)?;
    let chosen = settings.iter().filter_map(|(key, value)| match value {
        Value::String(mode) if key == "pooling_mode" => Some(&mode[..]),
        Value::Bool(true) => key.strip_prefix("pooling_mode_"),
        _ => None,
    });
    let chosen = Vec::from_iter(chosen);
    ensure!(
        matches!(chosen[..], ["mean" | "mean_tokens"]),
        "{} asks for the pooling {chosen:?}, but only the mean is served",
        path.display()
    );
    Ok(())
}
