//! Character-level tokenisation of a text file, and a loader of training batches from it.

use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

use blobmath::{
    Blob, Result,
    data::{Dataset, Loader, from_fn},
    sample_uniform,
};
use blobmath_examples::{Fallible, gpt::model::CONTEXT};
use unicode_normalization::UnicodeNormalization;

pub struct Text {
    /// The vocabulary: the text's distinct characters in ascending order. A token id is an index into this list.
    pub letters: Vec<char>,
    ids: Arc<[u32]>,
}

impl Text {
    pub fn read(path: &Path) -> Fallible<Text> {
        let text = fs::read_to_string(path)
            .map_err(|why| format!("{} cannot be read as UTF-8 text: {why}", path.display()))?;
        Text::new(&text).map_err(|why| format!("{} {why}", path.display()).into())
    }

    /// Tokenises `text`. It first removes a byte order mark, and normalises line endings and Unicode composition (NFC),
    /// so the tokens do not depend on the system that saved the file.
    pub fn new(text: &str) -> Fallible<Text> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let text = String::from_iter(text.nfc());
        if text.contains('\0') {
            return Err("contains NUL bytes, so it is binary or UTF-16: save it as UTF-8".into());
        }
        let mut letters = BTreeSet::new();
        letters.extend(text.chars());
        let letters = Vec::from_iter(letters);
        let ids: Arc<[u32]> = Arc::from_iter(
            text.chars().map(|letter| letters.partition_point(|&it| it < letter) as u32),
        );
        if ids.len() <= CONTEXT {
            return Err(format!(
                "has {} characters, but training needs more than {CONTEXT}",
                ids.len()
            )
            .into());
        }
        Ok(Text { letters, ids })
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn first(&self) -> u32 {
        self.ids[0]
    }

    /// Returns a loader of `[inputs, targets]` batches. An input is a passage of `CONTEXT` tokens, and its target is
    /// the passage that starts one token later. The text is divided into equal stretches, and each passage starts at a
    /// random position within its stretch.
    pub fn loader(
        &self,
        batch_size: usize,
    ) -> Result<Loader<impl Dataset<Batch = [Blob; 2]> + use<>>> {
        let (ids, places) = (self.ids.clone(), self.len() - CONTEXT);
        let stretches = (places / CONTEXT).max(batch_size);
        let passages = from_fn(stretches, move |chosen| {
            let mut shares = vec![0f64; chosen.len()];
            sample_uniform(0, 1, &mut shares[..])?;
            let start = |(&stretch, share): (&usize, &f64)| {
                ((stretch as f64 + share) * places as f64 / stretches as f64) as usize
            };
            let from = |skipped: usize| {
                let starts =
                    chosen.iter().zip(&shares).map(|it| start(it).min(places - 1) + skipped);
                Blob::from_vec(
                    [chosen.len(), CONTEXT],
                    starts.flat_map(|start| &ids[start..][..CONTEXT]).copied().collect(),
                )
            };
            Ok([from(0)?, from(1)?])
        });
        Loader::new(passages, batch_size)?.shuffle(0).drop_last()
    }
}
