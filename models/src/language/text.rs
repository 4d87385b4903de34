//! From tokens to text as they come.

use tokenizers::DecodeStream;

use crate::Tokenizer;

/// Holds back what may be half a character, or the start of a stop string.
pub struct TextStream<'m> {
    tokenizer: &'m Tokenizer,
    decoder: DecodeStream,
    stops: Vec<String>,
    held: String,
}

impl<'m> TextStream<'m> {
    /// Some decoders drop a space at the start of a text. `before` is the end of the text that the tokens continue.
    pub fn new(tokenizer: &'m Tokenizer, before: &[u32], stops: Vec<String>) -> Self {
        // The tokens must start at a character.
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

    /// The text that this token releases, and whether a stop string has ended it.
    pub fn push(&mut self, id: u32) -> (String, bool) {
        let text = self.decoder.step(&[id]).unwrap_or_else(|_| {
            // A stray byte has spoilt the characters before it, which are already out.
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

    /// The text that it still holds.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
