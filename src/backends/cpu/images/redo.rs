//! Detects results that Winograd's method has made inaccurate, and recomputes them by direct convolution.
//!
//! Winograd's method adds and subtracts neighbouring pixels and taps before it multiplies. So an infinity becomes NaN,
//! and a result is lost if it is tiny compared with the products that cancel in it: a sum of positive terms may even
//! come out negative.

use super::{Sliding, weights::Taps};
use crate::backends::cpu::{
    memory::Grid,
    simd::{Real, Stored, with_stored},
};

/// A result is recomputed if it is smaller than this fraction of the products that cancel in it. Their rounding errors
/// are some hundred times smaller still, so a result that is kept has the right sign. On random operands, about one
/// result in 30,000 is recomputed.
pub const LEAST_SHARE: f64 = 1.0 / 65536.0;

/// Recomputes each NaN among the `sums` of one output pixel, which is given by its image, row and column. The sums
/// belong to the output channels from `first` on.
#[cold]
pub fn replace_nans<T: Real>(
    sliding: &Sliding<T>,
    taps: &Taps,
    [image, row, column]: [usize; 3],
    first: usize,
    sums: &mut [T],
) {
    let (across, weights) = (sliding.tracks[1], taps.by_tap());
    let under_taps: [_; 9] = std::array::from_fn(|tap| {
        let left =
            usize::try_from(across.under(column, tap % 3)).ok().filter(|&it| it < across.extent)?;
        let start = sliding.row_start(image, row, tap / 3)? + left * sliding.channels;
        Some((
            &sliding.image[start..][..sliding.channels],
            Grid::plane(&weights, taps.number(sliding, tap)),
        ))
    });
    for (output, sum) in (first..).zip(sums).filter(|(_, sum)| sum.to_f64().is_nan()) {
        let mut total = 0.0;
        for &(pixel, weights) in under_taps.iter().flatten() {
            if !f64::is_nan(total) {
                total += with_stored!(weights.dtype(), dot::<T>(pixel, weights, output));
            }
        }
        *sum = T::of(total);
    }
}

/// The dot product of a pixel with one row of the weights, in `f64`.
fn dot<T: Real, W: Stored<T>>(pixel: &[T], weights: Grid, row: usize) -> f64 {
    let terms =
        pixel.iter().zip(weights.line::<W>(row)).map(|(x, w)| x.to_f64() * w.widened().to_f64());
    // Four accumulators take turns, so that their additions overlap.
    terms.fold([0.0; 4], |[a, b, c, d], term| [b, c, d, a + term]).iter().sum()
}

/// Whether nearly all weights in a sample are 0, as in an identity kernel. Such a kernel gives many zeros next to
/// nonzero pixels, and recomputing them all would be slow.
pub fn is_sparse<T: Real>(sliding: &Sliding<T>, taps: &Taps) -> bool {
    fn count<T: Real, W: Stored<T>>(weights: Grid) -> usize {
        weights.line::<W>(0).filter(|weight| weight.widened() != T::default()).count()
    }
    let weights = taps.by_tap();
    let planes = (0..9).map(|tap| Grid::plane(&weights, taps.number(sliding, tap)));
    let others: usize =
        planes.map(|it| with_stored!(it.dtype(), count::<T>(it.columns(0..16)))).sum();
    (1..=16).contains(&others)
}

/// Whether the weight gradient must be recomputed, because it is not finite, or because it has mixed signs although
/// `image` and `dy` each have only one sign.
pub fn spoils_weights<T: Real>(gradient: &[T], image: &[T], dy: &[T]) -> bool {
    !gradient.iter().fold(true, |holds, value| holds & value.is_finite())
        || has_one_sign(dy) && has_one_sign(image) && !has_one_sign(gradient)
}

/// Whether no two of the values have opposite signs. This stops at the first pair that does.
fn has_one_sign<T: Real>(values: &[T]) -> bool {
    let zero = T::default();
    let Some(first) = values.iter().position(|&value| value != zero) else { return true };
    let is_positive = values[first] > zero;
    values[first..].iter().all(|&value| value == zero || (value > zero) == is_positive)
}
