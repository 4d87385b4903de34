//! What to generate.

use super::Sampling;

/// Each token is compared with the stop strings, so these are limited.
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

/// A prompt, and how to answer it. [`LanguageModel::chat`](super::LanguageModel::chat) and
/// [`completion`](super::LanguageModel::completion) make one, whose fields you may then set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The token ids.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. By default only the model's context limits them.
    pub max_tokens: usize,
    /// How tokens are chosen. By default the likeliest is taken.
    pub sampling: Sampling,
    /// The answer ends before the first of these strings. There may be 16, of up to 1,024 bytes.
    pub stop: Vec<String>,
    /// Whether to go on after a token that ends a text.
    pub ignores_end: bool,
    /// Whether to guess the next tokens from earlier parts of the text, as by default. That changes only the speed.
    pub speculates: bool,
    /// Whether the answer continues the prompt's text, and so keeps a space at its start.
    pub continues_text: bool,
}

/// Why a request is not taken.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// It can never be answered.
    #[error("{0}")]
    Invalid(String),
    /// It can be tried again once others have finished.
    #[error("the key-value cache is full")]
    Full,
}

impl Request {
    /// With the defaults.
    pub fn new(prompt: Vec<u32>) -> Request {
        Request {
            prompt,
            max_tokens: usize::MAX,
            sampling: Sampling::default(),
            stop: Vec::new(),
            ignores_end: false,
            speculates: true,
            continues_text: false,
        }
    }

    /// Checks its options, and that its prompt fits a context of this many tokens.
    pub fn check(&self, context: usize) -> Result<(), Refusal> {
        let len = self.prompt.len();
        let fault = if len == 0 {
            "the prompt is empty".into()
        } else if len > context {
            format!("the prompt has {len} tokens, but the model's context holds {context}")
        } else if self.max_tokens == 0 {
            "max_tokens is 0, but must be 1 or more".into()
        } else if self.stop.len() > MAX_STOPS
            || self.stop.iter().any(|it| !(1..=MAX_STOP_BYTES).contains(&it.len()))
        {
            format!("there may be {MAX_STOPS} stop strings, each of 1 to {MAX_STOP_BYTES} bytes")
        } else {
            return self.sampling.check();
        };
        Err(Refusal::Invalid(fault))
    }
}
