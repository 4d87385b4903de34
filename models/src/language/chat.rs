//! Renders a model's chat template in the same way as `apply_chat_template` in `transformers`.

use std::{collections::BTreeMap, fmt::Write};

use anyhow::{Context as _, Result, ensure};
use blobmath::io;
use minijinja::{Environment, Error, ErrorKind, syntax::SyntaxConfig, value::Serde};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Tokenizer, hub,
    settings::{Metadata, Settings, read_text, texts},
};

/// The maximum number of steps that rendering may take. A template comes with a model's files, and might never
/// terminate.
const FUEL: u64 = 10_000_000;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// The author of the message.
    pub role: Role,
    /// The text of the message.
    pub content: String,
}

/// The author of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The system prompt: instructions that come before the chat.
    System,
    /// The person who is chatting with the model.
    User,
    /// The model.
    Assistant,
}

impl Message {
    /// Creates a system message, with instructions that come before the chat.
    pub fn system(content: impl Into<String>) -> Message {
        Message { role: Role::System, content: content.into() }
    }

    /// Creates a message from the user.
    pub fn user(content: impl Into<String>) -> Message {
        Message { role: Role::User, content: content.into() }
    }

    /// Creates a message from the model, such as an earlier answer.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message { role: Role::Assistant, content: content.into() }
    }
}

pub struct Template {
    source: String,
    /// The special tokens that the template may use, such as `bos_token` and `eos_token`, as strings.
    tokens: BTreeMap<String, String>,
}

impl Template {
    pub fn of_folder(model: &str) -> Result<Option<Template>> {
        let mut config =
            Settings::read_optional(hub::optional_file(model, "tokenizer_config.json")?)?;
        let source = match (
            hub::optional_file(model, "chat_template.jinja")?,
            config.values.get("chat_template"),
        ) {
            (Some(path), _) => Some(read_text(&path)?),
            (_, Some(Value::Array(named))) => named
                .iter()
                .find(|it| it["name"] == "default")
                .and_then(|it| it["template"].as_str())
                .map(String::from),
            _ => config.take("chat_template")?,
        };
        // A token is a string, or an object with options.
        let tokens = config.values.iter().filter(|(key, _)| key.ends_with("_token"));
        let tokens = tokens.filter_map(|(key, it)| {
            Some((key.clone(), it.as_str().or(it["content"].as_str())?.into()))
        });
        Ok(source.map(|source| Template { source, tokens: tokens.collect() }))
    }

    pub fn of_gguf(metadata: &Metadata) -> Option<Template> {
        let source = metadata.get("tokenizer.chat_template")?.text()?.into();
        let token = |name: &str| {
            let id =
                metadata.get(&format!("tokenizer.ggml.{name}_id")).and_then(io::Value::number)?;
            Some((
                name.into(),
                texts(metadata, "tokenizer.ggml.tokens").ok()?.get(id as usize)?.clone(),
            ))
        };
        Some(Template {
            source,
            tokens: ["bos_token", "eos_token"].into_iter().filter_map(token).collect(),
        })
    }

    pub fn prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        ensure!(!messages.is_empty(), "a chat needs at least one message");
        // Find an escape character that no message contains. Unicode reserves this range for internal use.
        let mark = ('\u{fdd0}'..='\u{fdef}')
            .find(|&mark| messages.iter().all(|it| !it.content.contains(mark)));
        let mark =
            mark.context("the messages cannot be escaped, because they contain all of Unicode's noncharacters from U+FDD0 to U+FDEF")?;
        let escaped = messages
            .iter()
            .map(|it| Message { role: it.role, content: tokenizer.escape(&it.content, mark) });
        let mut variables = json!({"messages": Vec::from_iter(escaped), "add_generation_prompt": true, "tools": null, "documents": null});
        self.tokens.iter().for_each(|(name, token)| variables[name] = token[..].into());
        let text = environment()
            .and_then(|it| it.render_str(&self.source.replace("\r\n", "\n"), Serde(&variables)));
        tokenizer.encode_escaped(&text.context("the chat template has failed")?, mark)
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<String, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format)).map(|()| text).map_err(Error::from)
    });
    Ok(environment)
}
