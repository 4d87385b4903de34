//! Language models: loading, building prompts, and generating text.

mod chat;
mod generation_config;
mod generator;
mod loading;
mod request;
mod sampling;
mod speculation;
mod text;

use std::sync::OnceLock;

use anyhow::{Context as _, Result};
use chat::Template;
pub use chat::{Message, Role};
use generation_config::Decoding;
pub use generator::{Event, Finish, Generator};
pub use loading::{LoadOptions, weight_format};
pub use request::{Refusal, Request};
pub use sampling::Sampling;

use crate::{Llama, Tokenizer};

/// A Llama, Mistral, Qwen2 or Qwen3 model, with its tokenizer, its chat template and its end-of-sequence tokens.
pub struct LanguageModel {
    network: Llama,
    tokenizer: Tokenizer,
    decoding: Decoding,
    name: String,
    /// The chat template. For a model in a folder, it is read on first use.
    template: OnceLock<Option<Template>>,
}

impl LanguageModel {
    /// Loads a model. `name` is a name on the Hugging Face Hub, a local folder, a local GGUF file, or
    /// `owner/model/file.gguf` on the Hub.
    pub fn open(name: &str) -> Result<LanguageModel> {
        LanguageModel::open_with(name, &LoadOptions::default())
    }

    /// Like [`LanguageModel::open`], with options.
    pub fn open_with(name: &str, options: &LoadOptions) -> Result<LanguageModel> {
        loading::load(name, options).with_context(|| format!("{name} cannot be loaded"))
    }

    /// The network, for a decoding loop of your own.
    pub fn network(&self) -> &Llama {
        &self.network
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Builds a request to continue `text`, without a chat template. Special tokens that are written out in the text
    /// are encoded as those tokens.
    pub fn completion(&self, text: &str) -> Result<Request> {
        Ok(Request { continues_text: true, ..self.request(self.tokenizer.encode(text)?) })
    }

    /// Builds a request for the assistant's next message, using the model's chat template. Text inside a message is
    /// never encoded as a special token.
    pub fn chat(&self, messages: &[Message]) -> Result<Request> {
        let template =
            self.template()?.with_context(|| format!("{} has no chat template", self.name))?;
        Ok(self.request(template.prompt(&self.tokenizer, messages)?))
    }

    /// Whether the model has a chat template.
    pub fn can_chat(&self) -> Result<bool> {
        Ok(self.template()?.is_some())
    }

    /// Generates the whole answer to one request. Use a [`Generator`] to stream tokens, or to answer many requests at
    /// once.
    pub fn generate(&self, request: Request) -> Result<String> {
        let capacity =
            self.network.context().min(request.prompt.len().saturating_add(request.max_tokens));
        let (mut generator, mut answer) = (Generator::new(self, capacity, None)?, String::new());
        generator.add(request, ())?;
        while !generator.is_empty() {
            for ((), event) in generator.step()? {
                match event {
                    Event::Token { text, .. } | Event::Finished { text, .. } => answer += &text,
                    Event::Failed(error) => return Err(error),
                }
            }
        }
        Ok(answer)
    }

    fn request(&self, prompt: Vec<u32>) -> Request {
        let sampling = Sampling {
            repetition_penalty: self.decoding.repetition_penalty,
            ..Sampling::default()
        };
        Request { sampling, ..Request::new(prompt) }
    }

    fn template(&self) -> Result<Option<&Template>> {
        let template = match self.template.get() {
            Some(template) => template,
            None => Template::of_folder(&self.name).map(|it| self.template.get_or_init(|| it))?,
        };
        Ok(template.as_ref())
    }
}
