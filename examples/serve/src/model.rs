//! A sentence-transformers model, which computes what `SentenceTransformer.encode` does by default.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use blobmath::{Blob, Context, Device, Precision};
use serde_json::json;

use crate::{
    bert::{self, Bert},
    hub,
    modules::{Entry, Module},
    pooling::Pooling,
    settings::Settings,
    tokenizer::Tokenizer,
};

pub struct Model {
    /// The text that is put before each input.
    prompt: String,
    tokenizer: Tokenizer,
    bert: Bert,
    pooling: Pooling,
    modules: Vec<Module>,
    /// The length of an embedding.
    pub dimensions: usize,
}

impl Model {
    /// `name` is a folder or a model on the hub. Its weights are packed as `device` multiplies them fastest.
    pub fn load(name: &str, precision: Precision, device: Device) -> Result<Model> {
        // What loading leaves in these contexts' caches goes with them.
        let mut model = Context::new(Device::cpu())?.run(|| Model::read(name))?;
        if precision != Precision::F32 {
            Context::new(device)?.run(|| model.bert.prepare(precision))?;
        }
        Ok(model)
    }

    fn read(name: &str) -> Result<Model> {
        let entries = Entry::read_all(name)?;
        let (transformer, pooling, others) = match &entries[..] {
            [first, second, others @ ..]
                if [first.kind(), second.kind()] == [Some("Transformer"), Some("Pooling")] =>
            {
                (first, second, others)
            }
            _ => bail!(
                "modules.json lists {:?}, but must start with a Transformer and a Pooling",
                Vec::from_iter(entries.iter().map(|entry| &entry.class))
            ),
        };
        let mut file = Settings::read_optional(hub::optional_file(
            name,
            "config_sentence_transformers.json",
        )?)?;
        file.only("model_type", "SentenceTransformer")?;
        let (prompt, most) = (default_prompt(&mut file)?, file.size("truncate_dim", usize::MAX)?);
        file.finish(&["__version__", "requirements", "similarity_fn_name"])?;

        let (bert, tokenizer) = load_transformer(transformer)?;
        let pooling = Pooling::new(
            Settings::read(&pooling.file("config.json")?)?,
            bert.config.hidden_size,
            tokenizer.prompt_length(&prompt)?,
        )?;
        let (mut width, mut modules) = (pooling.width(), Vec::new());
        for entry in others {
            modules.extend(Module::load(entry, &mut width)?);
        }
        Ok(Model { prompt, tokenizer, bert, pooling, modules, dimensions: width.min(most) })
    }

    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.tokenizer.encode(&format!("{}{text}", self.prompt))?;
        ensure!(ids.len() > self.pooling.skipped, "the text has no tokens to pool");
        Ok(ids)
    }

    /// Takes the token ids of each text, and returns a row for each text.
    pub fn embed(&self, texts: &[Vec<u32>]) -> Result<Blob> {
        let pooled = self.pooling.apply(&self.bert.encode(texts)?, &bert::spans(texts))?;
        let whole = self.modules.iter().try_fold(pooled, |x, module| module.apply(&x))?;
        // sentence-transformers does not normalise again after `truncate_dim` has cut a vector.
        Ok(whole.expr().slice(1, ..self.dimensions).eval()?)
    }
}

fn default_prompt(file: &mut Settings) -> Result<String> {
    let mut prompts: BTreeMap<String, Option<String>> = file.take("prompts")?.unwrap_or_default();
    let Some(name) = file.take::<String>("default_prompt_name")? else { return Ok(String::new()) };
    match prompts.remove(&name) {
        Some(prompt) => Ok(prompt.unwrap_or_default()),
        // Every model has these two, which are empty unless it sets them.
        None if name == "query" || name == "document" => Ok(String::new()),
        None => Err(file.error("default_prompt_name", format!("is {name:?}, which is no prompt"))),
    }
}

fn load_transformer(entry: &Entry) -> Result<(Bert, Tokenizer)> {
    if let Some(path) = entry.optional_file("adapter_config.json")? {
        bail!("{} describes a PEFT adapter: merge it into the model first", path.display());
    }
    let mut file = Settings::default();
    // Early versions named the file after the architecture. The first that has any key counts.
    for family in ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"] {
        if file.values.is_empty() {
            let name = format!("sentence_{family}_config.json");
            file = Settings::read_optional(entry.optional_file(&name)?)?;
        }
    }
    file.only("transformer_task", "feature-extraction")?;
    let text = json!({"method": "forward", "method_output_name": "last_hidden_state"});
    file.only("modality_config", json!({"text": text}))?;
    file.only("module_output_name", "token_embeddings")?;
    let max_length = file.take("max_seq_length")?;
    let lowers_case = file.take("do_lower_case")?.unwrap_or(false);
    // The two lengths apply only to `encode_query` and `encode_document`.
    file.finish(&["unpad_inputs", "query_length", "document_length"])?;

    let bert = Bert::load(&entry.file("config.json")?, &entry.file("model.safetensors")?)?;
    let positions = bert.config.max_position_embeddings;
    Ok((bert, Tokenizer::load(entry, max_length, positions, lowers_case)?))
}
