//! A text as the numbers of its letters.

use std::{collections::BTreeSet, fs, path::Path};

use blobmath::{Blob, DType, Result, sample_uniform};
use unicode_normalization::UnicodeNormalization;

use crate::{Fallible, model::CONTEXT};

pub struct Text {
    /// In ascending order. An id is a position here.
    pub letters: Vec<char>,
    ids: Vec<u32>,
}

impl Text {
    pub fn read(path: &Path) -> Fallible<Text> {
        let text = fs::read_to_string(path)
            .map_err(|why| format!("{} cannot be read as UTF-8 text: {why}", path.display()))?;
        Text::new(&text).map_err(|why| format!("{} {why}", path.display()).into())
    }

    /// The same whichever system has saved it.
    pub fn new(text: &str) -> Fallible<Text> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let text = String::from_iter(text.nfc());
        if text.contains('\0') {
            return Err("holds zero bytes, so it is binary or UTF-16: save it as UTF-8".into());
        }
        let mut letters = BTreeSet::new();
        letters.extend(text.chars());
        let letters = Vec::from_iter(letters);
        let ids = Vec::from_iter(
            text.chars().map(|letter| letters.partition_point(|&it| it < letter) as u32),
        );
        if ids.len() <= CONTEXT {
            return Err(format!(
                "has {} letters, but training needs more than {CONTEXT}",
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

    /// So many passages from random places, then the same one letter on.
    pub fn batch(&self, count: usize, places: &mut blobmath::Context) -> Result<[Blob; 2]> {
        let mut starts = Blob::zeros([count], DType::F64)?;
        places.run(|| sample_uniform(0, (self.len() - CONTEXT) as f64, &mut starts))?;
        let passages = |skipped: usize| {
            let starts = starts.as_slice::<f64>()?.iter().map(|&start| start as usize + skipped);
            Blob::from_vec(
                [count, CONTEXT],
                starts.flat_map(|start| &self.ids[start..][..CONTEXT]).copied().collect(),
            )
        };
        Ok([passages(0)?, passages(1)?])
    }
}
