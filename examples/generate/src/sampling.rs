//! Choosing the next token.

use anyhow::{Result, ensure};
use blobmath::{Blob, DType, Expr, eval_all, sample_categorical};

#[derive(clap::Args)]
pub struct Sampling {
    /// Above 1 is bolder, and 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.8)]
    temperature: f32,
    /// Draw only from so many of the likeliest tokens, or with 0 from all
    #[arg(long, default_value_t = 40)]
    top_k: usize,
    /// Of those, draw only from the fewest that are together so likely
    #[arg(long, default_value_t = 0.95)]
    top_p: f32,
}

impl Sampling {
    pub fn check(&self) -> Result<()> {
        let Sampling { temperature, top_p, .. } = self;
        ensure!(
            *temperature >= 0.0 && temperature.is_finite(),
            "--temperature is {temperature}, but must be 0 or more"
        );
        ensure!((0.0..=1.0).contains(top_p), "--top-p is {top_p}, but must be from 0 to 1");
        Ok(())
    }

    /// From a row of logits.
    pub fn choose(&self, logits: &Blob) -> Result<u32> {
        if self.temperature == 0.0 {
            return Ok(logits.argmax(..).item()? as u32);
        }
        let count = if self.top_k == 0 { logits.len() } else { self.top_k.min(logits.len()) };
        let [best, ids] = logits.expr().flatten(0).top_k(0, count);
        let scaled = (&best - best.clone().slice(0, ..1)) / self.temperature;
        let shares = scaled.clone().softmax(0);
        let is_surplus = (shares.clone().cumsum(0) - shares).ge(self.top_p.max(f32::MIN_POSITIVE));
        let [kept, ids] = eval_all([is_surplus.select(f32::NEG_INFINITY, scaled), ids])?;
        let mut drawn = Blob::zeros([], DType::I64)?;
        sample_categorical(&kept, &mut drawn)?;
        Ok(Expr::from(ids).take(0, drawn).item()? as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens is drawn, in percent.
    fn drawn(temperature: f32, top_k: usize, top_p: f32) -> [i32; 4] {
        let logits = Blob::from_vec([1, 4], [0.1f32, 0.4, 0.2, 0.3].map(f32::ln).to_vec()).unwrap();
        let mut counts = [0; 4];
        (0..10_000).for_each(|_| {
            counts[Sampling { temperature, top_k, top_p }.choose(&logits).unwrap() as usize] += 1
        });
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
}
