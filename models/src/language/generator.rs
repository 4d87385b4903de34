//! Continuous batching: requests join and leave the running batch at each step.

use std::collections::VecDeque;

use anyhow::{Error, Result};
use blobmath::{
    Blob, DType,
    nn::{KvCache, KvSequence},
};

use super::{LanguageModel, Refusal, Request, sampling::Sampler, speculation, text::TextStream};

/// The number of prompt tokens that one step processes. This bounds the memory for activations, and how long a new
/// prompt can delay the running requests.
const PROMPT_TOKENS: usize = 256;

/// Up to about this many tokens, a step takes little longer than reading the weights. Speculative guesses use the part
/// of this budget that the requests leave free.
const CHEAP_TOKENS: usize = 16;

/// Generates answers to many requests at once, with continuous batching and one shared key-value cache. It runs on the
/// calling thread's context.
///
/// A request gets the same tokens alone, in any batch, and with or without speculative decoding. `T` is a tag of your
/// choice that identifies the request of each event. When the cache is full, the newest requests pause until there is
/// room.
///
/// ```no_run
/// use blobmath_models::{Event, Generator, LanguageModel, Message};
///
/// let model = LanguageModel::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let (mut generator, mut answers) = (Generator::new(&model, 4096, None)?, vec![String::new(); 2]);
/// for (index, question) in ["Why is the sky blue?", "What is a prime?"].into_iter().enumerate() {
///     generator.add(model.chat(&[Message::user(question)])?, index)?;
/// }
/// while !generator.is_empty() {
///     for (index, event) in generator.step()? {
///         match event {
///             Event::Token { text, .. } | Event::Finished { text, .. } => answers[index] += &text,
///             Event::Failed(error) => return Err(error),
///         }
///     }
/// }
/// # anyhow::Ok(())
/// ```
pub struct Generator<'m, T> {
    model: &'m LanguageModel,
    cache: KvCache,
    context: usize,
    /// Both lists are sorted oldest first. Paused requests are all newer than the running ones, and hold no cache
    /// pages.
    running: Vec<ActiveRequest<'m, T>>,
    paused: VecDeque<ActiveRequest<'m, T>>,
}

/// What a step produced for one request.
#[derive(Debug)]
pub enum Event {
    /// The request has generated one more token.
    Token {
        /// The token's id.
        id: u32,
        /// The text that the token adds. An incomplete character, or a possible start of a stop string, is held back
        /// for a later event.
        text: String,
    },
    /// The request has finished, and has been removed from the generator.
    Finished {
        /// Any text that was still held back.
        text: String,
        /// Why the request finished.
        reason: Finish,
    },
    /// The request has failed, and has been removed from the generator.
    Failed(Error),
}

/// Why an answer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model produced an end-of-sequence token or a stop string.
    Stop,
    /// The answer has reached `max_tokens`, or the context is full.
    Length,
}

struct ActiveRequest<'m, T> {
    tag: T,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The length of `tokens` at which the request ends.
    most_tokens: usize,
    sequence: KvSequence,
    /// The tokens that this step appends to `sequence`: first unprocessed tokens, then any speculative guesses.
    input: Vec<u32>,
    guesses: usize,
    sampler: Sampler,
    text: TextStream<'m>,
    ignores_end: bool,
    speculates: bool,
}

impl<'m, T: Clone> Generator<'m, T> {
    /// Creates a generator whose key-value cache holds `cache_tokens` tokens for all requests together. That also
    /// limits each request's context. See [`Llama::cache`](crate::Llama::cache) for the default `cache_dtype`.
    pub fn new(
        model: &'m LanguageModel,
        cache_tokens: usize,
        cache_dtype: Option<DType>,
    ) -> Result<Self> {
        let (cache, context) = (
            model.network.cache(cache_tokens, cache_dtype)?,
            model.network.context().min(cache_tokens),
        );
        Ok(Generator { model, cache, context, running: Vec::new(), paused: VecDeque::new() })
    }

    /// Adds a request. Its events will carry `tag`, and the next step starts to process its prompt.
    pub fn add(&mut self, request: Request, tag: T) -> Result<(), Refusal> {
        request.check(self.context)?;
        let Request { prompt, max_tokens, sampling, stop, ignores_end, speculates, continues_text } =
            request;
        let vocabulary = self.model.network.vocabulary();
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Refusal::Invalid(format!(
                "the prompt has the token {id}, but the model's vocabulary has only {vocabulary} tokens"
            )));
        }
        let sequence =
            self.start(&prompt).filter(|_| self.paused.is_empty()).ok_or(Refusal::Full)?;
        self.running.push(ActiveRequest {
            tag,
            prompt_len: prompt.len(),
            // The last token is never fed back into the model, so it needs no position.
            most_tokens: prompt.len().saturating_add(max_tokens).min(self.context + 1),
            sequence,
            input: Vec::new(),
            guesses: 0,
            sampler: Sampler::new(sampling),
            text: TextStream::new(
                &self.model.tokenizer,
                if continues_text { &prompt } else { &[] },
                stop,
            ),
            tokens: prompt,
            ignores_end,
            speculates,
        });
        Ok(())
    }

    /// Cancels the requests for whose tag `is_wanted` returns false, and frees their part of the cache.
    pub fn retain(&mut self, mut is_wanted: impl FnMut(&T) -> bool) {
        self.running.retain(|job| is_wanted(&job.tag));
        self.paused.retain(|job| is_wanted(&job.tag));
    }

    /// The number of unfinished requests.
    pub fn len(&self) -> usize {
        self.running.len() + self.paused.len()
    }

    /// Whether all requests have ended.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of tokens that the cache still has room for.
    pub fn available(&self) -> usize {
        self.cache.available()
    }

    /// Runs the model once, and returns the resulting events. The batch has a chunk of each unfinished prompt
    /// (prefill), and the last token of every other request (decode).
    ///
    /// After an error, all requests are unchanged.
    pub fn step(&mut self) -> Result<Vec<(T, Event)>> {
        self.resume();
        self.reserve();
        self.share_out_prompts();
        let (mut batch, mut wanted, mut end) = (Vec::new(), Vec::new(), 0);
        for job in &mut self.running {
            end += job.input.len() as u32;
            if job.input.len() >= job.unread() {
                wanted.extend(end - 1 - job.guesses as u32..end);
            }
            batch.push((&mut job.sequence, &job.input[..]));
        }
        let mut events = Vec::new();
        if batch.is_empty() {
            return Ok(events);
        }
        let (logits, mut first) =
            (self.model.network.forward(&mut self.cache, &mut batch, &wanted)?, 0);
        self.running.retain_mut(|job| {
            if job.unread() > 0 {
                return true;
            }
            first += job.guesses + 1;
            let last = job.advance(
                &logits,
                first - job.guesses - 1,
                &self.model.decoding.ends,
                &mut events,
            );
            let last = last.unwrap_or_else(|error| Some(Event::Failed(error)));
            last.map(|event| events.push((job.tag.clone(), event))).is_none()
        });
        Ok(events)
    }

    /// Creates a sequence with cache pages for all of `tokens`, if the cache has room.
    fn start(&self, tokens: &[u32]) -> Option<KvSequence> {
        let mut sequence = self.cache.sequence(tokens);
        sequence.reserve(tokens.len() - sequence.tokens().len()).ok().map(|()| sequence)
    }

    fn resume(&mut self) {
        while let Some(sequence) = self.paused.front().and_then(|job| self.start(&job.tokens)) {
            self.running
                .extend(self.paused.pop_front().map(|job| ActiveRequest { sequence, ..job }));
        }
    }

    /// Reserves the cache pages that each request needs in this step, and makes the speculative guesses.
    fn reserve(&mut self) {
        let mut index = 0;
        while let Some(job) = self.running.get_mut(index) {
            if job.sequence.reserve(job.unread()).is_ok() {
                index += 1;
            } else if let Some(mut newest) = self.running.pop() {
                newest.sequence.truncate(0);
                self.paused.push_front(newest);
            }
        }
        let most_guesses =
            (CHEAP_TOKENS / self.running.len().max(1)).saturating_sub(self.running.len());
        for job in &mut self.running {
            let most = most_guesses.min(job.most_tokens - job.tokens.len() - 1);
            job.input = match job.speculates && job.unread() == 1 && most > 0 {
                true => speculation::guess(&job.tokens, most),
                false => Vec::new(),
            };
            if job.sequence.reserve(1 + job.input.len()).is_err() {
                job.input.clear();
            }
            job.guesses = job.input.len();
        }
    }

    /// Divides a step's prompt budget equally between the prompts, and gives what a short prompt leaves over to the
    /// others. So a short prompt never waits for a long one.
    fn share_out_prompts(&mut self) {
        let mut jobs = Vec::from_iter(&mut self.running);
        jobs.sort_by_key(|job| job.unread());
        let (count, mut left) = (jobs.len(), PROMPT_TOKENS);
        for (index, job) in jobs.into_iter().enumerate() {
            let len = job.unread().min(left / (count - index)).max(1);
            if job.unread() > 1 {
                left = left.saturating_sub(len);
            }
            job.input.splice(..0, job.tokens[job.sequence.tokens().len()..][..len].iter().copied());
        }
    }
}

impl<T: Clone> ActiveRequest<'_, T> {
    /// The number of tokens that the model has not processed yet.
    fn unread(&self) -> usize {
        self.tokens.len().saturating_sub(self.sequence.tokens().len())
    }

    /// Samples a token from row `first` of the logits, and from each following row as long as the guesses were right.
    /// Returns the final event if the request has ended.
    fn advance(
        &mut self,
        logits: &Blob,
        first: usize,
        ends: &[u32],
        events: &mut Vec<(T, Event)>,
    ) -> Result<Option<Event>> {
        for row in first..=first + self.guesses {
            let id = self.sampler.choose(
                logits.view().index(0, row)?,
                self.tokens.split_at(self.prompt_len).into(),
            )?;
            self.tokens.push(id);
            let is_end = !self.ignores_end && ends.contains(&id);
            let (text, has_stopped) =
                if is_end { (String::new(), true) } else { self.text.push(id) };
            events.push((self.tag.clone(), Event::Token { id, text }));
            if has_stopped || self.tokens.len() == self.most_tokens {
                let reason = if has_stopped { Finish::Stop } else { Finish::Length };
                return Ok(Some(Event::Finished { text: self.text.flush(), reason }));
            }
            if self.sequence.tokens().get(self.tokens.len() - 1) != Some(&id) {
                break;
            }
        }
        self.sequence.truncate(self.tokens.len() - 1);
        Ok(None)
    }
}
