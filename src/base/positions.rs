use std::cmp::Ordering;

/// A shared stable sort, for code that is not speed-critical. Each instantiation of the standard sort with a new
/// closure costs a third of a second of build time.
#[inline(never)]
pub(crate) fn sort_positions(positions: &mut [usize], compare: &dyn Fn(usize, usize) -> Ordering) {
    positions.sort_by(|&i, &j| compare(i, j));
}

/// Like [`sort_positions`], but sorts by a key.
pub(crate) fn sort_positions_by_key<K: Ord>(positions: &mut [usize], key: impl Fn(usize) -> K) {
    if !positions.is_sorted_by_key(|&position| key(position)) {
        sort_positions(positions, &|i, j| key(i).cmp(&key(j)));
    }
}
