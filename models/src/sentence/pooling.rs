//! The Pooling module of sentence-transformers, which turns a text's token embeddings into one vector.

use std::ops::Range;

use anyhow::Result;
use blobmath::{Blob, DType::F32, Expr, Reducer, View, assign};
use serde_json::Value;

use crate::settings::Settings;

#[derive(Clone, Copy)]
enum Mode {
    First,
    Max,
    Mean,
    SumOverRootOfCount,
    WeightedByPosition,
    Last,
}

/// Each mode, with its name in `pooling_mode` and the boolean key that older files set instead. If an older file sets
/// several modes, their results are concatenated in this order.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "pooling_mode_cls_token"),
    (Mode::Max, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (Mode::SumOverRootOfCount, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::WeightedByPosition, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Mode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

pub struct Pooling {
    /// The results of all modes are concatenated.
    modes: Vec<Mode>,
    token_width: usize,
    /// The number of tokens at the start of each text that are left out.
    pub skipped: usize,
}

impl Pooling {
    pub fn new(mut file: Settings, token_width: usize, prompt_tokens: usize) -> Result<Pooling> {
        let mut modes = Vec::new();
        for (mode, _, old_key) in MODES {
            modes.extend((file.take(old_key)? == Some(true)).then_some(mode));
        }
        let names = match file.take("pooling_mode")? {
            Some(Value::Array(names)) if !names.is_empty() => Some(names),
            name => name.map(|name| vec![name]),
        };
        if let Some(names) = names {
            let find = |name: &Value| match MODES.iter().find(|(_, known, _)| name == known) {
                Some(&(mode, ..)) => Ok(mode),
                None => Err(file.error("pooling_mode", format!("has the unknown mode {name}"))),
            };
            modes = names.iter().map(find).collect::<Result<_>>()?;
        } else if modes.is_empty() {
            modes.push(Mode::Mean);
        }
        let skipped = if file.take("include_prompt")? == Some(false) { prompt_tokens } else { 0 };
        file.only("embedding_dimension", token_width)?;
        file.only("word_embedding_dimension", token_width)?;
        file.finish(&[])?;
        Ok(Pooling { modes, token_width, skipped })
    }

    pub fn width(&self) -> usize {
        self.modes.len() * self.token_width
    }

    /// Returns a row for each span of `tokens`. Each span must be longer than `skipped`.
    pub fn apply(&self, tokens: &Blob, spans: &[Range<usize>]) -> Result<Blob> {
        let mut pooled = Blob::zeros([spans.len(), self.width()], F32)?;
        for (row, span) in spans.iter().enumerate() {
            let text = tokens.slice(0, span.start + self.skipped..span.end)?;
            for (index, &mode) in self.modes.iter().enumerate() {
                let columns = index * self.token_width..(index + 1) * self.token_width;
                let mut output = pooled.slice_mut(1, columns)?.index(0, row)?;
                assign(&mut output, self.pool(mode, text.clone())?)?;
            }
        }
        Ok(pooled)
    }

    fn pool<'a>(&self, mode: Mode, text: View<'a>) -> Result<Expr<'a>> {
        let (count, text) = (text.shape()[0], Expr::from(text));
        Ok(match mode {
            Mode::First => text.index(0, 0),
            Mode::Max => text.reduce(Reducer::Max, &[0]),
            Mode::Mean => text.reduce(Reducer::Mean, &[0]),
            Mode::SumOverRootOfCount => text.reduce(Reducer::Sum, &[0]) / (count as f64).sqrt(),
            Mode::WeightedByPosition => {
                // Positions count from 1, and from the start of the prompt even if that is left out.
                let positions = self.skipped + 1..=self.skipped + count;
                let total = positions.clone().sum::<usize>() as f32;
                let weights = positions.map(|position| position as f32 / total).collect();
                (text * Blob::from_vec([count, 1], weights)?).reduce(Reducer::Sum, &[0])
            }
            Mode::Last => text.index(0, count - 1),
        })
    }
}
