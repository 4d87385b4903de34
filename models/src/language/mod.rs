//! Language models: their files, their prompts, and the generation of their answers.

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

/// A Llama, Mistral, Qwen2 or Qwen3, with its tokenizer, its chat template and the tokens that end a text.
pub struct LanguageModel {
    network: Llama,
    tokenizer: Tokenizer,
    decoding: Decoding,
    name: String,
    /// A folder's is read when it is first needed.
    template: OnceLock<Option<Template>>,
}

impl LanguageModel {
    /// Loads a model by its name on the hub, its folder, its GGUF file, or `owner/model/file.gguf` on the hub.
    pub fn open(name: &str) -> Result<LanguageModel> {
        LanguageModel::open_with(name, &LoadOptions::default())
    }

    /// As [`LanguageModel::open`], with options.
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

    /// A request to continue a text as it is. Special tokens that are written out in the text count as those tokens.
    pub fn completion(&self, text: &str) -> Result<Request> {
        Ok(Request { continues_text: true, ..self.request(self.tokenizer.encode(text)?) })
    }

    /// A request for the assistant's next message, by the model's chat template. No text of a message becomes a special token.
    pub fn chat(&self, messages: &[Message]) -> Result<Request> {
        let template =
            self.template()?.with_context(|| format!("{} has no chat template", self.name))?;
        Ok(self.request(template.prompt(&self.tokenizer, messages)?))
    }

    /// Whether it has a chat template.
    pub fn can_chat(&self) -> Result<bool> {
        Ok(self.template()?.is_some())
    }

    /// The whole answer to one request. A [`Generator`] gives it token by token, and answers many requests at once.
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
