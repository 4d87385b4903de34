//! Parses requests and builds responses for OpenAI's chat completions API.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
};

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response, Sse, sse},
};
use blobmath_models::{Event, Finish, LanguageModel, Message, Request, Role, Sampling};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::Refusal;

/// How the client wants its response: streamed or whole, and with what usage counts.
pub struct ResponseOptions {
    streams: bool,
    streams_usage: bool,
    prompt_tokens: usize,
}

/// The fields of a JSON object that have not been read yet.
struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default())
            .map_err(|why| Refusal::of(name, format!("is not valid: {why}")))
    }

    /// Rejects each remaining field, unless it is null, an empty list, or equal to its value in `defaults`.
    fn finish(self, defaults: Value) -> Result<(), Refusal> {
        let asks = |(name, value): &(String, Value)| {
            !value.is_null() && *value != json!([]) && *value != defaults[name]
        };
        self.0
            .into_iter()
            .find(asks)
            .map_or(Ok(()), |(name, _)| Err(Refusal::of(&name, "is not supported")))
    }
}

/// Parses a chat request, whose prompt may have up to `context` tokens. The request's `model` is ignored, because only
/// one chat model is served.
pub fn parse(
    body: &[u8],
    model: &LanguageModel,
    context: usize,
) -> Result<(Request, ResponseOptions), Refusal> {
    let mut fields = Fields(super::fields(body)?);
    let messages: Vec<_> =
        fields.take("messages")?.ok_or_else(|| Refusal::of("messages", "is missing"))?;
    let messages =
        messages.into_iter().map(|it| message(Fields(it))).collect::<Result<Vec<_>, _>>()?;
    let mut request = model
        .chat(&messages)
        .map_err(|why| Refusal::of("messages", format!("cannot be used: {why:#}")))?;

    let limits = [fields.take::<usize>("max_tokens")?, fields.take("max_completion_tokens")?];
    request.max_tokens = limits.into_iter().flatten().min().unwrap_or(usize::MAX);
    if let Some(one @ Value::String(_)) = fields.0.get_mut("stop") {
        *one = json!([one.take()]);
    }
    request.stop = fields.take("stop")?.unwrap_or_default();
    request.sampling = Sampling {
        seed: fields.take::<i64>("seed")?.map_or_else(random, i64::cast_unsigned),
        top_p: fields.take("top_p")?.unwrap_or(1.0),
        top_k: fields.take("top_k")?.unwrap_or(0),
        temperature: fields.take("temperature")?.unwrap_or(1.0),
        presence_penalty: fields.take("presence_penalty")?.unwrap_or(0.0),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(0.0),
        repetition_penalty: fields
            .take("repetition_penalty")?
            .unwrap_or(request.sampling.repetition_penalty),
    };
    let mut options = Fields(fields.take("stream_options")?.unwrap_or_default());
    let form = ResponseOptions {
        streams: fields.take("stream")?.unwrap_or(false),
        streams_usage: options.take("include_usage")?.unwrap_or(false),
        prompt_tokens: request.prompt.len(),
    };
    options.finish(json!({"include_obfuscation": false}))?;
    // These fields do not affect the answer.
    for label in ["model", "user", "safety_identifier", "prompt_cache_key"] {
        fields.take::<String>(label)?;
    }
    fields.finish(json!({
        "n": 1, "logprobs": false, "logit_bias": {}, "store": false, "tool_choice": "none",
        "response_format": {"type": "text"}, "modalities": ["text"],
    }))?;
    request.check(context)?;
    Ok((request, form))
}

fn message(mut fields: Fields) -> Result<Message, Refusal> {
    let role = match fields.take::<String>("role")?.as_deref() {
        Some("system" | "developer") => Role::System,
        Some("user") => Role::User,
        Some("assistant") => Role::Assistant,
        _ => return Err(Refusal::of("role", "must be system, developer, user or assistant")),
    };
    let content = match fields.take("content")? {
        Some(Value::String(text)) => Some(text),
        Some(Value::Array(parts)) => {
            let texts =
                parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
            texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
        }
        _ => None,
    };
    fields.finish(json!({}))?;
    Ok(Message {
        role,
        content: content
            .ok_or_else(|| Refusal::of("content", "must be a string or a list of text parts"))?,
    })
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The receiving end of a chat's events. Dropping it tells the worker that the client has disconnected.
struct Answer {
    events: UnboundedReceiver<Event>,
    form: ResponseOptions,
    /// The JSON fields that a whole response and each streamed chunk have in common.
    envelope: Value,
    tokens: usize,
}

pub async fn answer(
    model: &str,
    form: ResponseOptions,
    events: UnboundedReceiver<Event>,
) -> Result<Response, Refusal> {
    let object = if form.streams { "chat.completion.chunk" } else { "chat.completion" };
    let envelope = json!({"id": format!("chatcmpl-{:016x}", random()), "object": object, "created": super::now(), "model": model});
    let answer = Answer { events, form, envelope, tokens: 0 };
    if answer.form.streams { Ok(answer.stream()) } else { answer.whole().await }
}

impl Answer {
    /// Waits for the next piece of text. The last piece comes with its `finish_reason`.
    async fn next(&mut self) -> Result<(String, Option<&'static str>), Refusal> {
        let why = match self.events.recv().await {
            Some(Event::Token { text, .. }) => {
                self.tokens += 1;
                return Ok((text, None));
            }
            Some(Event::Finished { text, reason }) => {
                return Ok((text, Some(if reason == Finish::Stop { "stop" } else { "length" })));
            }
            Some(Event::Failed(error)) => format!("{error:#}"),
            None => "the worker has stopped".into(),
        };
        Err(Refusal::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("chat completion failed: {why}"),
        ))
    }

    async fn whole(mut self) -> Result<Response, Refusal> {
        let mut content = String::new();
        loop {
            let (text, reason) = self.next().await?;
            content += &text;
            if reason.is_some() {
                let mut body = self.choice(
                    "message",
                    json!({"role": "assistant", "content": content}),
                    reason,
                );
                body["usage"] = self.usage();
                return Ok(Json(body).into_response());
            }
        }
    }

    fn stream(self) -> Response {
        let first = self.choice("delta", json!({"role": "assistant", "content": ""}), None);
        let others = stream::unfold(Some(self), async |answer| {
            let mut answer = answer?;
            let (text, reason) = match answer.next().await {
                Ok(next) => next,
                Err(refusal) => return Some((vec![refusal.body()], None)),
            };
            let mut chunks = Vec::from_iter(
                (!text.is_empty()).then(|| answer.choice("delta", json!({"content": text}), None)),
            );
            if reason.is_none() {
                return Some((chunks, Some(answer)));
            }
            chunks.push(answer.choice("delta", json!({}), reason));
            if answer.form.streams_usage {
                (answer.envelope["usage"], answer.envelope["choices"]) =
                    (answer.usage(), json!([]));
                chunks.push(answer.envelope);
            }
            Some((chunks, None))
        });
        let chunks = stream::iter([first]).chain(others.flat_map(stream::iter));
        let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
        Sse::new(lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line))))
            .into_response()
    }

    fn choice(&self, key: &str, message: Value, reason: Option<&str>) -> Value {
        let mut body = self.envelope.clone();
        body["choices"] =
            json!([{"index": 0, key: message, "logprobs": null, "finish_reason": reason}]);
        body
    }

    fn usage(&self) -> Value {
        let (prompt, completion) = (self.form.prompt_tokens, self.tokens);
        json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
    }
}
