//! The weights that dropout takes out of attention.

use crate::{
    base::{DType, Result, Shape},
    expr::{Expr, compose::positions},
};

/// The steps of a hash of 32 bits: each shifts, takes the exclusive or, and multiplies. The constants are those of
/// Chris Wellons's `lowbias32`.
const ROUNDS: [(u32, u32); 3] = [(16, 0x7feb_352d), (15, 0x846c_a68b), (16, 1)];
/// Spreads the positions of keys over all 32 bits.
const KEY_STEP: u32 = 0x9e37_79b9;

/// Which weights of an [`Attention`](super::Attention) count as 0, after the softmax. It is a hash of each weight's
/// position, so it takes no memory, and the backward pass finds the same weights. The others are not scaled up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DropMask {
    pub(crate) seed: [u32; 2],
    /// A weight is kept if its hash is at least this.
    pub(crate) threshold: u32,
}

impl DropMask {
    /// From one position of a context's generator.
    pub(crate) fn new(share: f64, generator: [u64; 2]) -> DropMask {
        let words = generator.into_iter().flat_map(|word| [word as u32, (word >> 32) as u32]);
        let seed = [1, 2].map(|start| {
            words.clone().fold(start, |hash, word| mixed(hash ^ word).wrapping_add(KEY_STEP))
        });
        DropMask { seed, threshold: (share * 2f64.powi(32)).round() as u32 }
    }

    /// For the query at `row`, which counts through the batch, the heads and the queries: whether the weight of a key is kept.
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

    /// The same bools for all the `scores`.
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
