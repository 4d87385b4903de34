//! From a model's name to the model and its tokenizer.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use blobmath::{Encoding, io::Archive};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::{
    config::Config,
    generation, hub,
    settings::{Settings, read_json, read_text},
    vocabulary,
    weights::{Format, Weights},
};

const INDEX: &str = "model.safetensors.index.json";

/// All of a model but its weights' values, which a prompt that is refused need not wait for.
pub fn open(
    name: &str,
    tokenizer: Option<&Path>,
    encoding: Option<Encoding>,
    ignores_generation_config: bool,
) -> Result<(Config, Tokenizer, Weights)> {
    let given = tokenizer.map(read_tokenizer).transpose()?;
    if Path::new(name).is_file() || name.ends_with(".gguf") && !Path::new(name).is_dir() {
        let path = match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, model, file] if !Path::new(name).exists() && !Path::new(owner).exists() => {
                hub::file(&format!("{owner}/{model}"), file)?
            }
            _ => name.into(),
        };
        let archive = Archive::open(path)?;
        let metadata = &archive.load_gguf_metadata()?;
        ensure!(
            !metadata.is_empty(),
            "it is no GGUF file of a model: for safetensors, give their folder"
        );
        let config = Config::from_gguf(metadata)?;
        let tokenizer = given.map_or_else(|| vocabulary::tokenizer(metadata), Ok)?;
        return Ok((config, tokenizer, Weights::new(archive, Format::Gguf, encoding)?));
    }
    let config_path = hub::file(name, "config.json")?;
    let mut config = Config::from_json(Settings::read(&config_path)?)?;
    config.ends = generation::read(name, &config_path, ignores_generation_config)?;
    let tokenizer =
        given.map_or_else(|| read_tokenizer(&hub::file(name, "tokenizer.json")?), Ok)?;
    let path = hub::file(name, "model.safetensors")
        .or_else(|error| with_shards(name, hub::file(name, INDEX).map_err(|_| error)?))?;
    Ok((config, tokenizer, Weights::new(Archive::open(path)?, Format::Transformers, encoding)?))
}

/// The index, once all that it lists is there.
fn with_shards(name: &str, index: PathBuf) -> Result<PathBuf> {
    if !Path::new(name).is_dir() {
        let json: Value = read_json(&index)?;
        let files = json["weight_map"]
            .as_object()
            .into_iter()
            .flat_map(|map| map.values().filter_map(Value::as_str));
        // `Archive` refuses the others, which would be written outside the model's folder.
        for file in
            BTreeSet::from_iter(files).into_iter().filter(|file| !file.contains(['/', '\\']))
        {
            hub::file(name, file)?;
        }
    }
    Ok(index)
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let parsed = read_text(path)?.parse::<Tokenizer>();
    let mut tokenizer =
        parsed.map_err(|error| anyhow!("{} is no tokenizer: {error}", path.display()))?;
    // Its file may ask for these, and a prompt must stay as it is.
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    Ok(tokenizer)
}
