//! From tokens to text as they come. It needs a twentieth of the tokenizer's memory.

use anyhow::{Result, anyhow};
use tokenizers::{Decoder, DecoderWrapper, Tokenizer};

/// After so many tokens that each end within a character, the bytes are taken to be stray ones.
const MOST_WAITING: usize = 64;

pub struct Spelling {
    /// One after another, with the special ones left empty.
    tokens: String,
    borders: Vec<usize>,
    decoder: Option<DecoderWrapper>,
    /// The tokens of a character that is not yet whole.
    waiting: Vec<String>,
}

impl Spelling {
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Spelling {
        let (mut tokens, mut borders, added) =
            (String::new(), vec![0], tokenizer.get_added_vocabulary());
        for id in (0..).take(vocabulary.min(tokenizer.get_vocab_size(false) + added.len())) {
            tokens.extend(tokenizer.id_to_token(id).filter(|token| !added.is_special_token(token)));
            borders.push(tokens.len());
        }
        Spelling { tokens, borders, decoder: tokenizer.get_decoder().cloned(), waiting: Vec::new() }
    }

    /// What this token adds to the text.
    pub fn next(&mut self, id: u32) -> Result<String> {
        let Some(&[start, end]) = self.borders.get(id as usize..id as usize + 2) else {
            return Ok(String::new());
        };
        self.waiting.push(self.tokens[start..end].into());
        // Some decoders drop a space at the start of a text, so a letter stands for all that came before.
        let tokens = [&["a".into()], &self.waiting[..]].concat();
        let text = match &self.decoder {
            Some(decoder) => decoder.decode(tokens).map_err(|error| anyhow!(error))?,
            None => tokens.join(" "),
        };
        if text.ends_with(char::REPLACEMENT_CHARACTER) && self.waiting.len() < MOST_WAITING {
            return Ok(String::new());
        }
        self.waiting.clear();
        Ok(text.chars().skip(1).collect())
    }
}
