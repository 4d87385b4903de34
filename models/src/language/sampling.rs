//! Choosing the next token.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use blobmath::{Blob, Expr, View, eval_all};
use rand_pcg::{
    Pcg32,
    rand_core::{RngCore, SeedableRng},
};

use super::Refusal;

/// How a token is chosen from the logits. The steps apply from the last field to the first, as in `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// The same seed gives the same tokens.
    pub seed: u64,
    /// Nucleus sampling: keep the most likely tokens until their probabilities add up to this value.
    pub top_p: f32,
    /// Keep only this many of the most likely tokens, or with 0 all.
    pub top_k: usize,
    /// Divides the logits. With 0, which is the default, the most likely token is taken.
    pub temperature: f32,
    /// Is subtracted from the logit of each token that the answer has, as in OpenAI's API.
    pub presence_penalty: f32,
    /// Is subtracted once for each time that the answer has the token.
    pub frequency_penalty: f32,
    /// Divides the positive logit of each token in the prompt or the answer, and multiplies a negative one. 1 is none.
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
    /// Refuses a value outside its range.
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

/// Each request has its own, and draws one number for each token. So its tokens do not depend on any other request.
pub struct Sampler {
    options: Sampling,
    generator: Pcg32,
}

impl Sampler {
    pub fn new(options: Sampling) -> Sampler {
        Sampler { options, generator: Pcg32::seed_from_u64(options.seed) }
    }

    /// From a vector of logits, after the tokens of the prompt and of the answer so far.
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
        let (shares, ids) = if top_k > 0 {
            let [best, ids] = eval_all(logits.top_k(0, top_k.min(len)))?;
            (softmax(best.into())?, Some(ids))
        } else if top_p < 1.0 {
            nucleus(&softmax(logits)?, top_p).map(|[shares, ids]| (shares, Some(ids)))?
        } else {
            (softmax(logits)?, None)
        };
        let mut shares = shares.as_slice::<f32>()?;
        if top_p < 1.0 {
            shares = &shares[..=passing(shares, top_p.into())];
        }
        let total = shares.chunks(CHUNK).map(sum).sum::<f64>();
        ensure!(total > 0.0, "the model's logits are not finite");
        let drawn =
            passing(shares, total * (f64::from(self.generator.next_u32()) + 0.5) / 2f64.powi(32));
        Ok(ids.map_or(Ok(drawn as i64), |ids| ids.as_slice::<i64>().map(|ids| ids[drawn]))? as u32)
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

/// The greatest shares and their ids, in descending order, until they add up to `top_p` or more. Few are needed as a rule.
fn nucleus(shares: &Blob, top_p: f32) -> Result<[Blob; 2]> {
    let mut count = 64;
    loop {
        let best = eval_all(shares.expr().top_k(0, shares.len().min(count)))?;
        if count >= shares.len() || best[0].sum(..).item()? >= top_p.into() {
            return Ok(best);
        }
        count *= 16;
    }
}

/// The shares that are added up together.
const CHUNK: usize = 256;

/// In several lanes, which the compiler vectorises.
fn sum(shares: &[f32]) -> f64 {
    let (mut lanes, (whole, rest)) = ([0.0; 8], shares.as_chunks::<8>());
    whole.iter().for_each(|shares| lanes = std::array::from_fn(|lane| lanes[lane] + shares[lane]));
    lanes.iter().chain(rest).map(|&it| f64::from(it)).sum()
}

/// The position of the share with which the running total reaches `level`, or else of the last share above 0.
fn passing(shares: &[f32], mut level: f64) -> usize {
    for (first, chunk) in (0..).step_by(CHUNK).zip(shares.chunks(CHUNK)) {
        let total = sum(chunk);
        if total < level {
            level -= total;
            continue;
        }
        for (at, &share) in chunk.iter().enumerate() {
            level -= f64::from(share);
            if level <= 0.0 && share > 0.0 {
                return first + at;
            }
        }
    }
    shares.iter().rposition(|&share| share > 0.0).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use blobmath::AsView;

    use super::*;

    /// How often each of four tokens is drawn, in percent.
    fn drawn(temperature: f32, top_k: usize, top_p: f32) -> [i32; 4] {
        // The four lie in different chunks, among tokens that are never drawn.
        let mut logits = vec![f32::NEG_INFINITY; 1200];
        (0..)
            .step_by(300)
            .zip([0.1f32, 0.4, 0.2, 0.3])
            .for_each(|(id, share)| logits[id] = share.ln());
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
            (drawn(1.0, 0, 1.0), [10, 40, 20, 30]),
            (drawn(0.5, 9, 1.0), [3, 53, 13, 30]),
            (drawn(1.0, 3, 1.0), [0, 44, 22, 33]),
            (drawn(1.0, 0, 0.6), [0, 57, 0, 43]),
            (drawn(1.0, 0, 0.0), [0, 100, 0, 0]),
            (drawn(1e-44, 0, 1.0), [0, 100, 0, 0]),
            (drawn(0.0, 0, 1.0), [0, 100, 0, 0]),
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
