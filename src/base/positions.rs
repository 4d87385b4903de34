use std::cmp::Ordering;

/// A stable sort for wherever speed is not the point. Each call of the standard one with a closure
/// of its own costs a third of a second of build time.
#[inline(never)]
pub(crate) fn sort_positions(positions: &mut [usize], compare: &dyn Fn(usize, usize) -> Ordering) {
    positions.sort_by(|&i, &j| compare(i, j));
}

/// As [`sort_positions`], by a key.
pub(crate) fn sort_positions_by_key<K: Ord>(positions: &mut [usize], key: impl Fn(usize) -> K) {
    if !positions.is_sorted_by_key(|&position| key(position)) {
        sort_positions(positions, &|i, j| key(i).cmp(&key(j)));
    }
}
