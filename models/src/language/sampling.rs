//! Samples the next token from the logits.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use blobmath::{Blob, Expr, View, eval_all};
use rand_pcg::{
    Pcg32,
    rand_core::{RngCore, SeedableRng},
};

use super::Refusal;

/// The options for sampling a token from the logits. As in `transformers`, the penalties apply first, then the
/// temperature, then top-k, then top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// The random seed. The same seed gives the same tokens.
    pub seed: u64,
    /// Nucleus sampling: keep the most likely tokens until their probabilities add up to this value.
    pub top_p: f32,
    /// Top-k sampling: keep only this many of the most likely tokens. 0 keeps all.
    pub top_k: usize,
    /// The logits are divided by this value. 0, the default, means greedy decoding: always take the most likely token.
    pub temperature: f32,
    /// Subtracted from the logit of each token that already occurs in the answer, as in OpenAI's API.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that the token occurs in the answer.
    pub frequency_penalty: f32,
    /// Penalises each token that occurs in the prompt or the answer: a positive logit is divided by this value, and a
    /// negative logit is multiplied by it. 1 means no penalty.
    pub repetition_penalty: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Sampling {
            seed: 0,
            top_p: 1.0,
            top_k: 0,
            temperature: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

impl Sampling {
    /// Checks that each option is within its range.
    pub fn check(&self) -> Result<(), Refusal> {
        for (name, value, range, rule) in [
            ("temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0, "from -2 to 2"),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0, "from -2 to 2"),
            ("repetition_penalty", self.repetition_penalty, 0.01..=100.0, "from 0.01 to 100"),
        ] {
            if !range.contains(&value) {
                return Err(Refusal::Invalid(format!("{name} is {value}, but must be {rule}")));
            }
        }
        Ok(())
    }
}

/// Each request has its own sampler, which uses one random number per token. So its tokens do not depend on any other
/// request.
pub struct Sampler {
    options: Sampling,
    generator: Pcg32,
}

impl Sampler {
    pub fn new(options: Sampling) -> Sampler {
        Sampler { options, generator: Pcg32::seed_from_u64(options.seed) }
    }

    /// Samples the next token from a vector of logits. `prompt` and `answer` are the tokens so far, for the penalties.
    pub fn choose(&mut self, logits: View, [prompt, answer]: [&[u32]; 2]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.options;
        let (len, logits) = (logits.len(), self.penalised(logits, prompt, answer)?);
        if temperature == 0.0 {
            let best = logits.clone().argmax(0).item()? as usize;
            ensure!(logits.index(0, best).item()?.is_finite(), "the model's logits are not finite");
            return Ok(best as u32);
        }
        let softmax =
            |logits: Expr| ((&logits - logits.clone().max(0)) / temperature).softmax(0).eval();
        let (probs, ids) = if top_k > 0 {
            let [best, ids] = eval_all(logits.top_k(0, top_k.min(len)))?;
            (softmax(best.into())?, Some(ids))
        } else if top_p < 1.0 {
            nucleus(&softmax(logits)?, top_p).map(|[probs, ids]| (probs, Some(ids)))?
        } else {
            (softmax(logits)?, None)
        };
        let mut probs = probs.as_slice::<f32>()?;
        if top_p < 1.0 {
            probs = &probs[..=index_reaching(probs, top_p.into())];
        }
        let total = probs.chunks(CHUNK).map(sum).sum::<f64>();
        ensure!(total > 0.0, "the model's logits are not finite");
        let sampled = index_reaching(
            probs,
            total * (f64::from(self.generator.next_u32()) + 0.5) / 2f64.powi(32),
        );
        Ok(ids.map_or(Ok(sampled as i64), |ids| ids.as_slice::<i64>().map(|ids| ids[sampled]))?
            as u32)
    }

    fn penalised<'a>(&self, logits: View<'a>, prompt: &[u32], answer: &[u32]) -> Result<Expr<'a>> {
        let Sampling { presence_penalty, frequency_penalty, repetition_penalty: factor, .. } =
            self.options;
        if [presence_penalty, frequency_penalty, factor] == [0.0, 0.0, 1.0] {
            return Ok(logits.into());
        }
        let (mut logits, mut counts) = (logits.to_vec::<f32>()?, BTreeMap::new());
        for &id in BTreeSet::from_iter(prompt.iter().chain(answer)) {
            let logit = &mut logits[id as usize];
            *logit = if *logit > 0.0 { *logit / factor } else { *logit * factor };
        }
        answer.iter().for_each(|&id| *counts.entry(id as usize).or_insert(0.0) += 1.0);
        counts
            .into_iter()
            .for_each(|(id, count)| logits[id] -= presence_penalty + count * frequency_penalty);
        Ok(Blob::from_vec([logits.len()], logits)?.into())
    }
}

/// The highest probabilities and their token ids, in descending order: enough to add up to at least `top_p`. Usually
/// only a few are needed.
fn nucleus(probs: &Blob, top_p: f32) -> Result<[Blob; 2]> {
    let mut count = 64;
    loop {
        let best = eval_all(probs.expr().top_k(0, probs.len().min(count)))?;
        if count >= probs.len() || best[0].sum(..).item()? >= top_p.into() {
            return Ok(best);
        }
        count *= 16;
    }
}

/// Probabilities are summed in chunks of this length.
const CHUNK: usize = 256;

/// Sums in eight lanes, so that the compiler vectorises the loop.
fn sum(probs: &[f32]) -> f64 {
    let (mut lanes, (whole, rest)) = ([0.0; 8], probs.as_chunks::<8>());
    whole.iter().for_each(|probs| lanes = std::array::from_fn(|lane| lanes[lane] + probs[lane]));
    lanes.iter().chain(rest).map(|&it| f64::from(it)).sum()
}

/// The index at which the cumulative probability reaches `level`, or else the index of the last non-zero probability.
fn index_reaching(probs: &[f32], mut level: f64) -> usize {
    for (first, chunk) in (0..).step_by(CHUNK).zip(probs.chunks(CHUNK)) {
        let total = sum(chunk);
        if total < level {
            level -= total;
            continue;
        }
        for (at, &prob) in chunk.iter().enumerate() {
            level -= f64::from(prob);
            if level <= 0.0 && prob > 0.0 {
                return first + at;
            }
        }
    }
    probs.iter().rposition(|&prob| prob > 0.0).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use blobmath::AsView;

    use super::*;

    /// How often each of four tokens is sampled, in percent.
    fn sampled(temperature: f32, top_k: usize, top_p: f32) -> [i32; 4] {
        // The four tokens lie in different chunks, among tokens with probability 0.
        let mut logits = vec![f32::NEG_INFINITY; 1200];
        (0..)
            .step_by(300)
            .zip([0.1f32, 0.4, 0.2, 0.3])
            .for_each(|(id, prob)| logits[id] = prob.ln());
        let (mut sampler, mut counts) =
            (Sampler::new(Sampling { temperature, top_k, top_p, ..Sampling::default() }), [0; 4]);
        for _ in 0..10_000 {
            let id = sampler.choose(logits.as_view(), [&[], &[]]).unwrap() as usize;
            assert!(id.is_multiple_of(300));
            counts[id / 300] += 1;
        }
        counts.map(|count| (count + 99) / 100)
    }

    #[test]
    fn tokens_are_drawn_as_the_options_say() {
        for (got, expected) in [
            (sampled(1.0, 0, 1.0), [10, 40, 20, 30]),
            (sampled(0.5, 9, 1.0), [3, 53, 13, 30]),
            (sampled(1.0, 3, 1.0), [0, 44, 22, 33]),
            (sampled(1.0, 0, 0.6), [0, 57, 0, 43]),
            (sampled(1.0, 0, 0.0), [0, 100, 0, 0]),
            (sampled(1e-44, 0, 1.0), [0, 100, 0, 0]),
            (sampled(0.0, 0, 1.0), [0, 100, 0, 0]),
        ] {
            let is_near = |(got, expected): (i32, i32)| (got - expected).abs() <= expected.min(2);
            assert!(got.into_iter().zip(expected).all(is_near), "{got:?} against {expected:?}");
        }
    }

    #[test]
    fn penalties_lower_the_tokens_that_they_name() {
        let choose = |options: Sampling, logits: [f32; 3]| {
            Sampler::new(options).choose(logits.as_view(), [&[0], &[1, 1]])
        };
        let plain = Sampling::default();
        for (options, logits, expected) in [
            (Sampling { repetition_penalty: 2.0, ..plain }, [3.0, 3.0, 2.0], 2),
            (Sampling { repetition_penalty: 2.0, ..plain }, [-2.0, -2.0, -3.0], 2),
            (Sampling { presence_penalty: 0.6, ..plain }, [2.0, 3.0, 0.0], 1),
            (Sampling { presence_penalty: 1.2, ..plain }, [2.0, 3.0, 0.0], 0),
            (Sampling { frequency_penalty: 0.6, ..plain }, [2.0, 3.0, 0.0], 0),
        ] {
            assert_eq!(choose(options, logits).unwrap(), expected, "{options:?}");
        }
        for (temperature, top_k, top_p) in
            [(0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 2, 1.0), (1.0, 0, 0.5)]
        {
            assert!(
                choose(Sampling { temperature, top_k, top_p, ..plain }, [0.0, f32::NAN, 1.0])
                    .is_err()
            );
        }
    }
}
