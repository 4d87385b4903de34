//! Searches for the evenly spaced quantisation levels that best approximate a group of weights.
//!
//! Each candidate maps the weights onto a range slightly wider or narrower than the range of the codes. Weighted least
//! squares then fits the levels to the resulting codes. Large weights get more importance, because they contribute more
//! to a matrix product.

use std::array;

/// The quantisation levels `floor + step * code`.
#[derive(Clone, Copy)]
pub struct Levels {
    pub step: f32,
    pub floor: f32,
}

impl Levels {
    pub fn codes<const N: usize>(self, weights: &[f32; N], range: [f32; 2]) -> [f32; N] {
        let inverse = inverse(self.step);
        array::from_fn(|at| nearest((weights[at] - self.floor) * inverse, range))
    }
}

/// Returns the largest absolute value. NaN propagates.
pub fn peak(values: &[f32]) -> f32 {
    let magnitudes = values.iter().map(|value| value.abs().to_bits().cast_signed());
    f32::from_bits(magnitudes.fold(0, i32::max).cast_unsigned())
}

/// Returns the first value with the largest magnitude, including its sign.
pub fn extreme(values: &[f32]) -> f32 {
    let peak = peak(values);
    values.iter().copied().find(|value| peak > 0.0 && value.abs() == peak).unwrap_or(peak)
}

/// Returns `1 / scale`, or 0 if that is not finite.
pub fn inverse(scale: f32) -> f32 {
    Some(scale.recip()).filter(|it| it.is_finite()).unwrap_or(0.0)
}

/// Rounds `value` to the nearest integer from `low` to `high`.
#[inline]
pub fn nearest(value: f32, [low, high]: [f32; 2]) -> f32 {
    // An `f32` this large has no fractional bits, so adding and subtracting it rounds. Unlike `round`, this is
    // vectorised on any processor.
    const WHOLE: f32 = 12_582_912.0;
    (value.clamp(low, high) + WHOLE) - WHOLE
}

/// Fits asymmetric levels, for codes from 0 to `top`. The floor (the lowest level) is at most 0.
pub fn with_floor<const N: usize>(weights: &[f32; N], top: f32) -> Levels {
    let [low, high] =
        weights.iter().fold([0f32, f32::MIN], |[low, high], &it| [low.min(it), high.max(it)]);
    let typical = (sum::<N>(|at| weights[at] * weights[at]) / N as f32).sqrt();
    let importance = weights.map(|weight| typical + weight.abs());
    let (all, total) = (sum::<N>(|at| importance[at]), sum::<N>(|at| importance[at] * weights[at]));
    let spread = |stretch: f32| Levels { step: (high - low) / (top + stretch), floor: low };
    best(weights, &importance, [0.0, top], spread, |codes| {
        let first = sum::<N>(|at| importance[at] * codes[at]);
        let (square, cross) = moments(codes, weights, &importance);
        let determinant = all * square - first * first;
        match (square * total - first * cross) / determinant {
            floor @ ..=0.0 => {
                Levels { step: ((all * cross - first * total) / determinant).max(0.0), floor }
            }
            _ => Levels { step: cross / square, floor: 0.0 },
        }
    })
}

/// Fits symmetric levels, for signed codes. The weight with the largest magnitude maps to the most negative code.
pub fn through_zero<const N: usize>(weights: &[f32; N], range: [f32; 2]) -> Levels {
    let (extreme, importance) = (extreme(weights), weights.map(|weight| weight * weight));
    let spread = |stretch: f32| Levels { step: extreme / (range[0] - stretch), floor: 0.0 };
    best(weights, &importance, range, spread, |codes| {
        let (square, cross) = moments(codes, weights, &importance);
        Levels { step: cross / square, floor: 0.0 }
    })
}

/// Returns the integer multiple of `unit` that is the best step for signed codes. The candidates are the integers near
/// `guess` and near `-guess` that fit in a signed byte.
pub fn best_multiple<const N: usize>(
    weights: &[f32; N],
    range: [f32; 2],
    unit: f32,
    guess: f32,
) -> f32 {
    let error = |multiple: f32| {
        let levels = Levels { step: unit * multiple, floor: 0.0 };
        let codes = levels.codes(weights, range);
        sum::<N>(|at| (levels.step * codes[at] - weights[at]).powi(2))
    };
    let near = (-2i8..=2).map(|offset| (guess + f32::from(offset)).clamp(-127.0, 127.0));
    let candidates = near.flat_map(|multiple| [multiple, -multiple]).map(|it| (it, error(it)));
    candidates.fold((guess, error(guess)), |best, it| if it.1 < best.1 { it } else { best }).0
}

fn moments<const N: usize>(
    codes: &[f32; N],
    weights: &[f32; N],
    importance: &[f32; N],
) -> (f32, f32) {
    (
        sum::<N>(|at| importance[at] * codes[at] * codes[at]),
        sum::<N>(|at| importance[at] * codes[at] * weights[at]),
    )
}

/// Tries each candidate, and returns the levels with the least weighted squared error. A failed fit has an error of
/// NaN, so it is never chosen.
fn best<const N: usize>(
    weights: &[f32; N],
    importance: &[f32; N],
    range: [f32; 2],
    spread: impl Fn(f32) -> Levels,
    refit: impl Fn(&[f32; N]) -> Levels,
) -> Levels {
    let error = |levels: Levels, codes: &[f32; N]| {
        sum::<N>(|at| {
            importance[at] * (levels.floor + levels.step * codes[at] - weights[at]).powi(2)
        })
    };
    let mut best = spread(0.0);
    let mut least = error(best, &best.codes(weights, range));
    for eighths in -8i8..=8 {
        let codes = spread(f32::from(eighths) / 8.0).codes(weights, range);
        let levels = refit(&codes);
        let error = error(levels, &codes);
        if error < least {
            (best, least) = (levels, error);
        }
    }
    best
}

/// Sums `N` terms with four accumulators, so that the compiler vectorises the loop.
#[inline(always)]
fn sum<const N: usize>(term: impl Fn(usize) -> f32) -> f32 {
    let mut lanes = [0.0; 4];
    for four in 0..N / 4 {
        lanes = array::from_fn(|lane| lanes[lane] + term(4 * four + lane));
    }
    lanes.iter().sum()
}
