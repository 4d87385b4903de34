//! [`Request`]: a prompt with its generation options.

use super::Sampling;

/// The stop strings are checked after every token, so their number and length are limited.
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

/// A prompt with its generation options. Build it with [`LanguageModel::chat`](super::LanguageModel::chat) or
/// [`completion`](super::LanguageModel::completion), and then set its fields as needed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The prompt's token ids.
    pub prompt: Vec<u32>,
    /// The maximum number of tokens to generate, like `max_new_tokens` in `transformers`. By default, only the model's
    /// context limits it.
    pub max_tokens: usize,
    /// How tokens are chosen. The default is greedy decoding.
    pub sampling: Sampling,
    /// Stop strings: the answer ends before the first occurrence of any of them. There may be up to 16, each of up to
    /// 1,024 bytes.
    pub stop: Vec<String>,
    /// Whether to keep generating after an end-of-sequence token.
    pub ignores_end: bool,
    /// Whether to use speculative decoding, which guesses the next tokens from earlier parts of the text. It is on by
    /// default, and changes only the speed.
    pub speculates: bool,
    /// Whether the answer continues the prompt's text. If so, a leading space in the answer is kept.
    pub continues_text: bool,
}

/// Why a request was rejected.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// The request is invalid, so a retry will not help.
    #[error("{0}")]
    Invalid(String),
    /// The key-value cache is full. Try again when other requests have finished.
    #[error("the key-value cache is full")]
    Full,
}

impl Request {
    /// Creates a request for these token ids, with the default options.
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

    /// Checks the options, and that the prompt fits into a context of `context` tokens.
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
            format!(
                "there may be at most {MAX_STOPS} stop strings, each of 1 to {MAX_STOP_BYTES} bytes"
            )
        } else {
            return self.sampling.check();
        };
        Err(Refusal::Invalid(fault))
    }
}
