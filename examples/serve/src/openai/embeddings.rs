//! Parses requests and builds responses for OpenAI's embeddings API.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Serialize;
use serde_json::{Value, json};

use super::Refusal;
use crate::queue::Embedding;

#[derive(Clone, Copy)]
pub enum Encoding {
    Float,
    Base64,
}

/// What the served model allows.
pub struct Limits {
    pub texts: usize,
    pub dimensions: usize,
}

/// Returns a request's texts and the encoding that it asks for. The request's `model` is ignored, because only one
/// embedding model is served.
pub fn parse(body: &[u8], limits: &Limits) -> Result<(Vec<String>, Encoding), Refusal> {
    let mut fields = super::fields(body)?;
    let mut field = |name| fields.remove(name).unwrap_or_default();

    let encoding = match field("encoding_format") {
        Value::Null => Encoding::Float,
        name if name == "float" => Encoding::Float,
        name if name == "base64" => Encoding::Base64,
        _ => return Err(Refusal::of("encoding_format", "must be \"float\" or \"base64\"")),
    };
    let dimensions = field("dimensions");
    if !dimensions.is_null() && dimensions != limits.dimensions {
        return Err(Refusal::of(
            "dimensions",
            format!("must be {} for this model", limits.dimensions),
        ));
    }
    let texts = texts(field("input"), limits.texts).map_err(|fault| Refusal::of("input", fault))?;
    Ok((texts, encoding))
}

fn texts(input: Value, most: usize) -> Result<Vec<String>, String> {
    let items = match input {
        Value::Null => return Err("is missing".into()),
        Value::Array(items) => items,
        Value::String(_) => vec![input],
        _ => return Err("must be a string or a list of strings".into()),
    };
    if items.is_empty() {
        return Err("is an empty list".into());
    } else if items.len() > most {
        return Err(format!("has {} items, but the limit is {most}", items.len()));
    }
    let text = |(index, item)| match item {
        Value::String(text) if text.is_empty() => {
            Err(format!("has an empty string at index {index}"))
        }
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Array(_) => {
            Err("must be text: token ids belong to another model's vocabulary. \
                 With LangChain, pass check_embedding_ctx_length=False"
                .into())
        }
        _ => Err(format!("has something other than a string at index {index}")),
    };
    items.into_iter().enumerate().map(text).collect()
}

/// The response body. It is a struct because a `Value` would print each `f32` with the digits of an `f64`.
#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Float(Vec<f32>),
    Base64(String),
}

pub fn answer(model: &str, embeddings: Vec<Embedding>, encoding: Encoding) -> Response {
    let tokens: usize = embeddings.iter().map(|embedding| embedding.tokens).sum();
    let item = |(index, Embedding { values, .. })| {
        let embedding = match encoding {
            Encoding::Float => Encoded::Float(values),
            Encoding::Base64 => {
                let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
                Encoded::Base64(BASE64_STANDARD.encode(bytes))
            }
        };
        Item { object: "embedding", index, embedding }
    };
    let data = embeddings.into_iter().enumerate().map(item).collect();
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Json(List { object: "list", data, model, usage }).into_response()
}
