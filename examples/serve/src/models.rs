//! The served models. All workers share one copy of their weights.

use anyhow::{Context as _, Result};
use blobmath::{Context, Device, Precision};
use blobmath_models::{LanguageModel, LoadOptions, Message, SentenceTransformer};

use crate::Options;

pub struct Models {
    pub embedding: Option<SentenceTransformer>,
    pub chat: Option<LanguageModel>,
}

impl Models {
    pub fn load(options: &Options) -> Result<Models> {
        // Load in temporary contexts, so that the buffers cached during loading are freed afterwards.
        let mut models = Context::new(Device::cpu())?.run(|| {
            let chat =
                options.chat_model.as_ref().map(|name| chat_model(name, options)).transpose()?;
            let embedding = (!options.no_embeddings)
                .then(|| SentenceTransformer::open(&options.model))
                .transpose()?;
            anyhow::Ok(Models { embedding, chat })
        })?;
        if let Some(model) =
            models.embedding.as_mut().filter(|_| options.precision != Precision::F32)
        {
            Context::new(options.workers[0].device.clone())?
                .run(|| model.prepare(options.precision))?;
        }
        Ok(models)
    }
}

fn chat_model(name: &str, options: &Options) -> Result<LanguageModel> {
    let loading = LoadOptions {
        weights: options.chat_weights,
        tokenizer: None,
        ignores_generation_config: options.ignore_generation_config,
    };
    let model = LanguageModel::open_with(name, &loading)?;
    model
        .chat(&[Message::user("ready")])
        .with_context(|| format!("{name} cannot be used as a chat model"))?;
    Ok(model)
}
