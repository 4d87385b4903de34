use std::ops::Range;

/// `0..len` in pieces of `step`, the last perhaps shorter.
#[inline]
pub fn pieces(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let piece =
        move |start: usize| (start < len).then(|| start..len.min(start.saturating_add(step)));
    std::iter::successors(piece(0), move |last| piece(last.end))
}

pub fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
