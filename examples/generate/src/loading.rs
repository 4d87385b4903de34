//! From a model's name to the model and its tokenizer.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use blobmath::{Encoding, io::Archive};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::{
    config::Config,
    hub, vocabulary,
    weights::{Format, Weights},
};

const INDEX: &str = "model.safetensors.index.json";

/// All of a model but its weights' values, which a prompt that is refused need not wait for.
pub fn open(
    name: &str,
    tokenizer: Option<&Path>,
    encoding: Option<Encoding>,
) -> Result<(Config, Tokenizer, Weights)> {
    let given = tokenizer.map(read_tokenizer).transpose()?;
    if Path::new(name).is_file() || name.ends_with(".gguf") && !Path::new(name).is_dir() {
        let path = match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, model, file] if !Path::new(name).exists() && !Path::new(owner).exists() => {
                fetch(&format!("{owner}/{model}"), file)?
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
    let config = Config::from_json(&read_json(&fetch(name, "config.json")?)?)
        .context("its config.json cannot be used")?;
    let tokenizer = given.map_or_else(|| read_tokenizer(&fetch(name, "tokenizer.json")?), Ok)?;
    let path = fetch(name, "model.safetensors")
        .or_else(|error| with_shards(name, fetch(name, INDEX).map_err(|_| error)?))?;
    Ok((config, tokenizer, Weights::new(Archive::open(path)?, Format::Transformers, encoding)?))
}

/// The index, once all that it lists is there.
fn with_shards(name: &str, index: PathBuf) -> Result<PathBuf> {
    if !Path::new(name).is_dir() {
        let json = read_json(&index)?;
        let files = json["weight_map"]
            .as_object()
            .into_iter()
            .flat_map(|map| map.values().filter_map(Value::as_str));
        // `Archive` refuses the others, which would be written outside the model's folder.
        for file in
            BTreeSet::from_iter(files).into_iter().filter(|file| !file.contains(['/', '\\']))
        {
            fetch(name, file)?;
        }
    }
    Ok(index)
}

fn fetch(name: &str, file: &str) -> Result<PathBuf> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let path = runtime.block_on(hub::folder(name, &[file]))?.join(file);
    ensure!(path.exists(), "there is no {}", path.display());
    Ok(path)
}

/// Without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("{} cannot be read", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is not JSON", path.display()))
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let parsed = read_text(path)?.parse::<Tokenizer>();
    let mut tokenizer =
        parsed.map_err(|error| anyhow!("{} is no tokenizer: {error}", path.display()))?;
    // Its file may ask for these, and a prompt must stay as it is.
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    Ok(tokenizer)
}
