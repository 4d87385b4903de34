//! The 3x3 taps of a window as the points of Winograd's method.

use crate::backends::cpu::simd::Real;

pub const POINTS: usize = 16;
/// The channels that are mixed together: a multiple of the lanes of every level.
pub const LANES: usize = 16;

/// How much of each tap goes into each point, along one axis.
const SHARES: [[f64; 3]; 4] = [[1.0, 0.0, 0.0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0.0, 0.0, 1.0]];

/// One point of the weights, for one channel.
#[inline(always)]
pub fn mix_taps<'a, T: Real>(point: usize, row_of: impl Fn(usize) -> &'a [T], mixed: &mut [T]) {
    mixed.fill(T::default());
    for (tap, share) in (0..9).map(|tap| (tap, share(point, tap))).filter(|it| it.1 != 0.0) {
        mixed.iter_mut().zip(row_of(tap)).for_each(|(sum, &weight)| *sum += weight * T::of(share));
    }
}

#[inline(always)]
pub fn share(point: usize, tap: usize) -> f64 {
    SHARES[point / 4][tap / 3] * SHARES[point % 4][tap % 3]
}
