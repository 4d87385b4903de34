//! Small integer helpers that the back ends share.

use std::ops::Range;

/// Splits `0..len` into ranges of length `step`. The last range may be shorter.
#[inline]
pub fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece =
        move |start: usize| (start < len).then(|| start..len.min(start.saturating_add(step)));
    std::iter::successors(piece(0), move |last| piece(last.end))
}

pub fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
