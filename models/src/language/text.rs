//! Streaming detokenisation: turns tokens into text as they are generated.

use tokenizers::DecodeStream;

use crate::Tokenizer;

/// Decodes tokens one at a time. It holds back an incomplete character, or a possible start of a stop string.
pub struct TextStream<'m> {
    tokenizer: &'m Tokenizer,
    decoder: DecodeStream,
    stops: Vec<String>,
    held: String,
}

impl<'m> TextStream<'m> {
    /// `before` is the text that the new tokens continue. It is needed because some decoders drop a space at the start
    /// of a text.
    pub fn new(tokenizer: &'m Tokenizer, before: &[u32], stops: Vec<String>) -> Self {
        // The decoder's context must start at a character boundary.
        let mut ends = (1..=before.len().min(8)).map(|count| &before[before.len() - count..]);
        let is_whole = |ids: &&[u32]| {
            tokenizer
                .decode(ids)
                .is_ok_and(|it| !it.is_empty() && !it.contains(char::REPLACEMENT_CHARACTER))
        };
        TextStream {
            tokenizer,
            decoder: tokenizer.stream(ends.find(is_whole).unwrap_or_default()),
            stops,
            held: String::new(),
        }
    }

    /// Adds a token. Returns the text that is ready, and whether a stop string has ended the answer.
    pub fn push(&mut self, id: u32) -> (String, bool) {
        let text = self.decoder.step(&[id]).unwrap_or_else(|_| {
            // A stray byte has invalidated characters that were already returned, so restart the decoder.
            self.decoder = self.tokenizer.stream(&[]);
            Some(format!("\u{fffd}{}", self.decoder.step(&[id]).ok().flatten().unwrap_or_default()))
        });
        self.held.extend(text);
        if let Some(end) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(end);
            return (self.flush(), true);
        }
        let may_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let end = self
            .held
            .char_indices()
            .map(|(start, _)| start)
            .find(may_stop)
            .unwrap_or(self.held.len());
        (self.held.drain(..end).collect(), false)
    }

    /// Returns the text that is still held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
