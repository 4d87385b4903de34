//! Loads a language model's network and tokenizer, given its name.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Result, bail, ensure};
use blobmath::{Encoding, io::Archive};
use serde_json::Value;

use super::{Decoding, LanguageModel, Template};
use crate::{
    Llama, Tokenizer, hub,
    llama::{Config, Format, Weights},
    settings::{Settings, read_json},
};

const INDEX: &str = "model.safetensors.index.json";

/// These tokens also end a sequence, though a model's files often name only one of them.
const ENDS: [&str; 4] = ["<|end_of_text|>", "<|endoftext|>", "<|eot_id|>", "<|im_end|>"];

/// How [`LanguageModel::open_with`] loads a model.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// The encoding to convert the weight matrices to. By default, each matrix keeps the encoding that it has in the
    /// file.
    ///
    /// As in llama.cpp, the output matrix keeps at least 6 bits per weight, and a matrix whose row length is not a
    /// multiple of the block size gets smaller blocks.
    pub weights: Option<Encoding>,
    /// A `tokenizer.json` to use instead of the model's own tokenizer.
    pub tokenizer: Option<PathBuf>,
    /// Whether to read only the end-of-sequence tokens from `generation_config.json`. Otherwise it is an error if that
    /// file asks for unsupported decoding, such as beam search.
    pub ignores_generation_config: bool,
}

/// Parses the command-line name of an encoding: `f32`, `f16`, `bf16`, `i8`, `q8`, `q6k`, `q5k`, `q5`, `q4k` or `q4`.
pub fn weight_format(name: &str) -> Result<Encoding> {
    Ok(match name {
        "f32" => Encoding::F32,
        "f16" => Encoding::F16,
        "bf16" => Encoding::BF16,
        "i8" => Encoding::I8,
        "q8" => Encoding::Q8_0,
        "q6k" => Encoding::Q6_K,
        "q5k" => Encoding::Q5_K,
        "q5" => Encoding::Q5_0,
        "q4k" => Encoding::Q4_K,
        "q4" => Encoding::Q4_0,
        _ => bail!("the format must be f32, f16, bf16, i8, q8, q6k, q5k, q5, q4k or q4"),
    })
}

pub fn load(name: &str, options: &LoadOptions) -> Result<LanguageModel> {
    let (given, template) = (options.tokenizer.as_ref(), OnceLock::new());
    let is_gguf = Path::new(name).is_file() || name.ends_with(".gguf") && !Path::new(name).is_dir();
    let (config, mut decoding, tokenizer, weights) = if is_gguf {
        let archive = Archive::open(gguf_file(name)?)?;
        let metadata = &archive.load_gguf_metadata()?;
        ensure!(
            !metadata.is_empty(),
            "it is not a GGUF model file: for a safetensors model, give its folder"
        );
        let (config, decoding) = (Config::from_gguf(metadata)?, Decoding::of_gguf(metadata)?);
        let tokenizer = given.map_or_else(|| Tokenizer::of_gguf(metadata), Tokenizer::open)?;
        template.get_or_init(|| Template::of_gguf(metadata));
        (config, decoding, tokenizer, Weights::new(archive, Format::Gguf, options.weights)?)
    } else {
        let config_path = hub::file(name, "config.json")?;
        let config = Config::from_json(Settings::read(&config_path)?)?;
        let decoding = Decoding::of_folder(name, &config_path, options.ignores_generation_config)?;
        let tokenizer =
            Tokenizer::open(given.cloned().map_or_else(|| hub::file(name, "tokenizer.json"), Ok)?)?;
        let archive = Archive::open(safetensors(name)?)?;
        (config, decoding, tokenizer, Weights::new(archive, Format::Transformers, options.weights)?)
    };
    decoding.ends.extend(ENDS.iter().filter_map(|end| tokenizer.id_of(end)));
    Ok(LanguageModel {
        network: Llama::load(config, weights)?,
        tokenizer,
        decoding,
        name: name.into(),
        template,
    })
}

fn gguf_file(name: &str) -> Result<PathBuf> {
    match name.splitn(3, '/').collect::<Vec<_>>()[..] {
        [owner, model, file] if !owner.is_empty() && !Path::new(owner).exists() => {
            hub::file(&format!("{owner}/{model}"), file)
        }
        _ => Ok(name.into()),
    }
}

/// Returns the path of `model.safetensors`. For a sharded model, fetches all shards and returns the path of the index.
fn safetensors(name: &str) -> Result<PathBuf> {
    let Some(index) = hub::optional_file(name, "model.safetensors")?
        .is_none()
        .then(|| hub::optional_file(name, INDEX))
        .transpose()?
        .flatten()
    else {
        return hub::file(name, "model.safetensors");
    };
    let json: Value = read_json(&index)?;
    let files = json["weight_map"]
        .as_object()
        .into_iter()
        .flat_map(|map| map.values().filter_map(Value::as_str));
    BTreeSet::from_iter(files).into_iter().try_for_each(|file| hub::file(name, file).map(drop))?;
    Ok(index)
}
