//! A sentence-transformers model, which computes what `SentenceTransformer.encode` does by default.

mod modules;
mod pooling;
mod tokenizer;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use blobmath::{Blob, Precision};
use modules::{Entry, Module};
use pooling::Pooling;
use serde_json::json;
use tokenizer::Tokenizer;

use crate::{
    bert::{self, Bert},
    hub,
    settings::Settings,
};

/// Turns texts into vectors, as `SentenceTransformer(name).encode(texts)` does in Python.
///
/// ```no_run
/// let model = blobmath_models::SentenceTransformer::open("sentence-transformers/all-MiniLM-L6-v2")?;
/// assert_eq!(model.encode(&["a cat", "a dog"])?.shape(), [2, 384]);
/// # anyhow::Ok(())
/// ```
pub struct SentenceTransformer {
    /// The text that is put before each input.
    prompt: String,
    tokenizer: Tokenizer,
    bert: Bert,
    pooling: Pooling,
    modules: Vec<Module>,
    dimensions: usize,
}

impl SentenceTransformer {
    /// Loads a model from the Hugging Face Hub or a local folder.
    pub fn open(name: &str) -> Result<SentenceTransformer> {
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
            bert.width(),
            tokenizer.prompt_length(&prompt)?,
        )?;
        let (mut width, mut modules) = (pooling.width(), Vec::new());
        for entry in others {
            modules.extend(Module::load(entry, &mut width)?);
        }
        Ok(SentenceTransformer {
            prompt,
            tokenizer,
            bert,
            pooling,
            modules,
            dimensions: width.min(most),
        })
    }

    /// Packs the encoder's weights for `precision`, in the layout that is fastest on the current device.
    pub fn prepare(&mut self, precision: Precision) -> Result<()> {
        Ok(self.bert.prepare(precision)?)
    }

    /// The length of an embedding.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// Returns one embedding per text, as the rows of a matrix. Each row is bit for bit the same, whatever the other
    /// texts are.
    pub fn encode(&self, texts: &[impl AsRef<str>]) -> Result<Blob> {
        let (mut rows, mut batch, mut tokens) = (Vec::new(), Vec::new(), 0);
        for (index, text) in texts.iter().enumerate() {
            let ids = self.tokens(text.as_ref())?;
            tokens += ids.len();
            batch.push(ids);
            if tokens >= Bert::BATCH_TOKENS || index + 1 == texts.len() {
                rows.extend(self.embed(&batch)?.to_vec::<f32>()?);
                (batch, tokens) = (Vec::new(), 0);
            }
        }
        Ok(Blob::from_vec([texts.len(), self.dimensions], rows)?)
    }

    /// Tokenises a text, and truncates it to the model's maximum length.
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.tokenizer.encode(&format!("{}{text}", self.prompt))?;
        ensure!(ids.len() > self.pooling.skipped, "the text has no tokens to pool");
        Ok(ids)
    }

    /// Like [`SentenceTransformer::encode`], but takes token ids from [`SentenceTransformer::tokens`] and runs them as
    /// one batch.
    pub fn embed(&self, texts: &[Vec<u32>]) -> Result<Blob> {
        ensure!(
            texts.iter().all(|ids| ids.len() > self.pooling.skipped),
            "a text has no tokens to pool"
        );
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
        // Every model has these two prompts, which are empty unless it sets them.
        None if name == "query" || name == "document" => Ok(String::new()),
        None => Err(file
            .error("default_prompt_name", format!("is {name:?}, which is not among its prompts"))),
    }
}

fn load_transformer(entry: &Entry) -> Result<(Bert, Tokenizer)> {
    if let Some(path) = entry.optional_file("adapter_config.json")? {
        bail!("{} describes a PEFT adapter: merge it into the model first", path.display());
    }
    let mut file = Settings::default();
    // Early versions named the file after the architecture. Use the first such file that is not empty.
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

    let bert = Bert::load(|name| entry.file(name))?;
    let tokenizer = Tokenizer::load(entry, max_length, &bert, lowers_case)?;
    Ok((bert, tokenizer))
}
