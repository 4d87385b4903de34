//! [`Tokenizer`], which converts between text and token ids.

mod gguf;

use std::{collections::HashMap, path::Path};

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context as _, Error, Result};
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions};

use crate::settings::{Metadata, read_text};

/// A language model's tokenizer. It neither pads nor truncates, whatever its file asks for.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The text of each special token, by its id.
    specials: HashMap<u32, String>,
    finder: AhoCorasick,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Tokenizer> {
        let parsed = tokenizers::from_str(&read_text(path.as_ref())?).map_err(Error::from_boxed);
        Tokenizer::new(
            parsed
                .with_context(|| format!("{} is not a valid tokenizer", path.as_ref().display()))?,
        )
    }

    pub(crate) fn of_gguf(metadata: &Metadata) -> Result<Tokenizer> {
        Tokenizer::new(gguf::tokenizer(metadata)?)
    }

    fn new(inner: tokenizers::Tokenizer) -> Result<Tokenizer> {
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let specials: HashMap<_, _> = added
            .filter(|(_, it)| it.special && !it.content.is_empty())
            .map(|(id, it)| (id, it.content))
            .collect();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(specials.values())?;
        Ok(Tokenizer { inner, specials, finder })
    }

    /// Encodes a text as token ids, with the start token first if the model has one. A special token that is written
    /// out in the text is encoded as that token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    /// Decodes token ids to text, and skips special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, &DecodeOptions::default()).map_err(Error::from_boxed)
    }

    /// The id of a token, if the vocabulary has it.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(crate) fn stream(&self, context: &[u32]) -> DecodeStream {
        self.inner.decode_stream(context.into(), DecodeOptions::default())
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encodings =
            self.inner.encode(text, &options.without_padding().without_truncation()).wait();
        Ok(encodings.map_err(Error::from_boxed)?[0].ids().into())
    }

    /// Breaks up each special token in a user's text by inserting `mark` after its first character. It also breaks up a
    /// partial special token at the end of the text, which another message might complete.
    pub(crate) fn escape(&self, text: &str, mark: char) -> String {
        let (mut escaped, mut rest) = (String::new(), text);
        loop {
            let body = rest.trim_end();
            let unfinished = || {
                let starts = self
                    .specials
                    .values()
                    .flat_map(|it| it.char_indices().skip(1).map(|(end, _)| &it[..end]));
                starts.filter_map(|start| body.strip_suffix(start)).map(str::len).min()
            };
            let Some(start) = self.finder.find(rest).map(|it| it.start()).or_else(unfinished)
            else {
                return escaped + rest;
            };
            let first = rest[start..].chars().next().expect("a token is not empty");
            // A token of one character cannot be broken up, so `encode_escaped` looks for the mark after it.
            let (before, after) = rest.split_at(start + first.len_utf8());
            escaped.extend([before, mark.encode_utf8(&mut [0; 4])]);
            rest = after;
        }
    }

    /// Encodes a text whose user-supplied parts went through [`Tokenizer::escape`]. Only the unescaped special tokens
    /// are encoded as special tokens.
    pub(crate) fn encode_escaped(&self, text: &str, mark: char) -> Result<Vec<u32>> {
        let is_escaped = |found: &aho_corasick::Match| {
            text[found.range()].chars().count() == 1 && text[found.end()..].starts_with(mark)
        };
        let found = Vec::from_iter(
            self.finder.find_iter(text).filter(|it| !is_escaped(it)).map(|it| it.range()),
        );
        let meant =
            Vec::from_iter(found.iter().filter_map(|range| self.id_of(&text[range.clone()])));
        let is_special = |id: &u32| self.specials.contains_key(id);
        // Some tokenizers treat the start of a text specially, so only encoding the whole text at once gives the same
        // ids as `transformers`.
        let whole = self.encode_with(&text.replace(mark, ""), EncodeOptions::no_specials())?;
        if whole.iter().filter(|id| is_special(id)).eq(&meant) {
            return Ok(whole);
        }

        let as_text = |text: &str| {
            self.encode_with(text, EncodeOptions::no_specials().with_encode_special_tokens(true))
        };
        let (mut ids, mut start) = (Vec::new(), 0);
        for (range, special) in found
            .into_iter()
            .zip(meant.into_iter().map(Some))
            .chain([(text.len()..text.len(), None)])
        {
            for id in as_text(&text[start..range.start].replace(mark, ""))? {
                match self.specials.get(&id) {
                    None => ids.push(id),
                    // Ordinary merges have produced a special token, so encode its characters one by one.
                    Some(token) => {
                        for character in token.chars() {
                            ids.extend(
                                as_text(&character.to_string())?
                                    .into_iter()
                                    .filter(|id| !is_special(id)),
                            );
                        }
                    }
                }
            }
            ids.extend(special);
            start = range.end;
        }
        Ok(ids)
    }
}
