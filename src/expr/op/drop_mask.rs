//! The dropout mask for attention weights.

use crate::{
    base::{DType, Result, Shape},
    expr::{Expr, compose::positions},
};

/// The rounds of a 32-bit hash, each an xorshift and a multiplication. The constants are from Chris Wellons's
/// `lowbias32`.
const ROUNDS: [(u32, u32); 3] = [(16, 0x7feb_352d), (15, 0x846c_a68b), (16, 1)];
/// Spreads the positions of keys over all 32 bits.
const KEY_STEP: u32 = 0x9e37_79b9;

/// Decides which weights of an [`Attention`](super::Attention) dropout zeroes after the softmax. The mask is a hash of
/// each weight's position, so it takes no memory, and the backward pass can recompute it. The weights that are kept are
/// not scaled up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DropMask {
    pub(crate) seed: [u32; 2],
    /// A weight is kept if its hash is at least this.
    pub(crate) threshold: u32,
}

impl DropMask {
    /// Creates a mask that drops each weight with the given `probability`, seeded from one state of a context's random
    /// generator.
    pub(crate) fn new(probability: f64, generator: [u64; 2]) -> DropMask {
        let words = generator.into_iter().flat_map(|word| [word as u32, (word >> 32) as u32]);
        let seed = [1, 2].map(|start| {
            words.clone().fold(start, |hash, word| mixed(hash ^ word).wrapping_add(KEY_STEP))
        });
        DropMask { seed, threshold: (probability * 2f64.powi(32)).round() as u32 }
    }

    /// Returns a function that tells, for each key, whether one query's weight is kept. `row` is the query's row-major
    /// index over the batch, the heads and the queries.
    ///
    /// ```
    /// # use blobmath::kernels::op::Attention;
    /// fn is_kept(attention: &Attention, row: usize, key: usize) -> bool {
    ///     attention.dropout.is_none_or(|mask| mask.of_row(row)(key))
    /// }
    /// ```
    #[inline(always)]
    pub fn of_row(self, row: usize) -> impl Fn(usize) -> bool {
        let start = mixed(mixed((row as u32).wrapping_add(self.seed[0])) ^ self.seed[1]);
        #[inline(always)]
        move |key| mixed((key as u32).wrapping_mul(KEY_STEP).wrapping_add(start)) >= self.threshold
    }

    /// Builds the same mask as an expression of bools, for scores of the shape `scores`.
    pub(super) fn kept(self, scores: &Shape) -> Result<Expr<'static>> {
        let mixed = |x| {
            ROUNDS
                .into_iter()
                .fold(x, |x: Expr<'static>, (shift, factor)| (&x ^ (&x >> shift)) * factor)
        };
        let rows = scores.with_extent(3, 1);
        let [row, key] = [positions(rows.count()?)?.reshape(rows), positions(scores[3])?]
            .map(|it| it.cast(DType::U32));
        let start = mixed(mixed(row + self.seed[0]) ^ self.seed[1]);
        Ok(mixed(key * KEY_STEP + start).ge(self.threshold))
    }
}

#[inline(always)]
fn mixed(x: u32) -> u32 {
    ROUNDS.into_iter().fold(x, |x, (shift, factor)| (x ^ (x >> shift)).wrapping_mul(factor))
}
