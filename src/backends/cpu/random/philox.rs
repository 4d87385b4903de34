//! The vectorised Philox4x32-10 generator. Each 64-bit lane works on one block, so the product of two 32-bit words fits
//! in the lane.

use fearless_simd::prelude::*;

use crate::backends::cpu::simd::{Isa, vectorize};

/// [`Philox::fill`] fills slices whose length is a multiple of this.
pub const BATCH: usize = 32;

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u64; 2] = [0x9E37_79B9, 0xBB67_AE85];
const LOW: u64 = 0xFFFF_FFFF;

/// The stream of random 32-bit words for one call.
#[derive(Clone, Copy)]
pub struct Philox {
    pub isa: Isa,
    pub seed: u64,
    pub position: u64,
}

impl Philox {
    /// Fills `pairs` with the words from block `first` onwards. Each `u64` holds two words, the earlier one in its low
    /// half.
    pub fn fill(self, first: u64, pairs: &mut [u64]) {
        vectorize!(self.isa, simd => self.fill_at(simd, first, pairs));
    }

    #[inline(always)]
    fn fill_at<S: Simd>(self, simd: S, first: u64, pairs: &mut [u64]) {
        let lanes = S::u64s::LEN;
        let mut blocks = S::u64s::from_fn(
            simd,
            #[inline(always)]
            |lane| first + lane as u64,
        );
        let position = S::u64s::splat(simd, self.position);
        let mut keys = [[position; 2]; 10];
        for (round, keys) in (0..).zip(&mut keys) {
            let key =
                |start: u64, step: u64| S::u64s::splat(simd, start.wrapping_add(round * step));
            *keys = [key(self.seed, KEY_STEPS[0]), key(self.seed >> 32, KEY_STEPS[1])];
        }
        // Two independent sets of blocks hide the latency of the multiplications.
        for chunk in pairs.chunks_exact_mut(4 * lanes) {
            let next = blocks + lanes as u64;
            let mut states = [
                [blocks, blocks >> 32, position, position >> 32],
                [next, next >> 32, position, position >> 32],
            ];
            blocks = next + lanes as u64;
            // Only the low half of each lane counts, so nothing is masked until it is multiplied.
            for key in &keys {
                for state in &mut states {
                    let [a, b, c, d] = *state;
                    let (from_a, from_c) = ((a & LOW) * MULTIPLIERS[0], (c & LOW) * MULTIPLIERS[1]);
                    *state =
                        [from_c >> 32 ^ (b ^ key[0]), from_c, from_a >> 32 ^ (d ^ key[1]), from_a];
                }
            }
            for ([a, b, c, d], pairs) in states.into_iter().zip(chunk.chunks_exact_mut(2 * lanes)) {
                let (early, late) = (a & LOW | b << 32).interleave(c & LOW | d << 32);
                early.store_slice(&mut pairs[..lanes]);
                late.store_slice(&mut pairs[lanes..]);
            }
        }
    }
}
