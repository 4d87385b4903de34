//! Partial selection for top-k: finds the `k` smallest keys of a line that is much longer than `k`.

use super::{
    Entry,
    keys::{Coding, least_and_most},
};
use crate::{
    backends::cpu::{
        memory::{Grid, pieces},
        simd::{Integer, Isa, vectorize_plainly},
    },
    memory::List,
};

/// The number of keys that are encoded at once.
const CHUNK: usize = 2048;
/// The number of keys that are compared at once.
const RUN: usize = 16;

/// The number of groups that the keys are dealt into. The `k`th smallest of the groups' minima is a tight upper bound
/// on the `k` smallest keys.
fn groups(k: usize) -> usize {
    (2 * k).next_multiple_of(RUN)
}

pub fn suits(k: usize, len: usize) -> bool {
    groups(k) <= (len / 4).min(CHUNK) || k <= len / 16
}

/// The number of `u64` words of scratch that [`positions`] needs.
pub fn room(k: usize) -> usize {
    2 * CHUNK + 2 * (2 * k + 2 * RUN)
}

/// Returns the positions of the `k` smallest keys of a line, smallest key first.
pub fn positions<'a, K: Integer>(
    isa: Isa,
    coding: Coding<K>,
    line: Grid,
    k: usize,
    room: &'a mut [u64],
) -> &'a [u64] {
    let ((keys, room), len, groups) = (room.split_at_mut(2 * CHUNK), line.size()[1], groups(k));
    let (keys, least) = bytemuck::cast_slice_mut::<_, K>(keys).split_at_mut(CHUNK);
    let (mut bound, mut leasts) = (K::RANGE[1], List::new());
    if groups <= CHUNK {
        let least = &mut least[..groups];
        least.fill(bound);
        for columns in pieces(len, CHUNK) {
            coding.encode(isa, line.columns(columns.clone()), keys);
            if len > CHUNK {
                leasts.push(least_and_most(isa, &keys[..columns.len()])[0]);
            }
            vectorize_plainly!(
                isa,
                for keys in keys[..columns.len()].chunks(groups) {
                    let (runs, rest) = keys.as_chunks::<RUN>();
                    for (least, keys) in least.as_chunks_mut::<RUN>().0.iter_mut().zip(runs) {
                        let keys = *keys;
                        (0..RUN).for_each(|at| least[at] = least[at].min(keys[at]));
                    }
                    least[runs.len() * RUN..]
                        .iter_mut()
                        .zip(rest)
                        .for_each(|(least, &key)| *least = key.min(*least));
                }
            );
        }
        bound = kth_least(least, k, &mut room[..groups]);
    }

    // Earlier keys win ties, so once `k` keys equal the limit, later equal keys are skipped.
    let mut best = Best { k, room: bytemuck::cast_slice_mut(&mut room[..4 * k + 4 * RUN]), len: 0 };
    let (mut ties, mut limit) = (0, Some(bound));
    for (chunk, columns) in pieces(len, CHUNK).enumerate() {
        if limit.is_none_or(|most| leasts.get(chunk).is_some_and(|&least| least > most)) {
            continue;
        }
        if groups > CHUNK || len > CHUNK {
            coding.encode(isa, line.columns(columns.clone()), keys);
        }
        let (keys, mut at) = (&keys[..columns.len()], 0);
        while let Some(most) = limit
            && let Some(found) = next_at_most(isa, &keys[at..], most)
        {
            at += found + 1;
            ties += usize::from(keys[at - 1] == most);
            if let Some(worst) = best.add([keys[at - 1].bits(), (columns.start + at - 1) as u64]) {
                (limit, ties) = (worst.checked_sub(1).map(K::of), 0);
            } else if ties == k {
                (limit, ties) = (most.bits().checked_sub(1).map(K::of), 0);
            }
        }
    }
    best.prune();
    best.room[..k].sort_unstable();
    (0..k).for_each(|index| room[index] = room[2 * index + 1]);
    &room[..k]
}

#[inline]
fn kth_least<K: Integer>(keys: &[K], k: usize, room: &mut [u64]) -> K {
    if keys.len() <= 2 * RUN {
        let is_enough = |bound: &&K| keys.iter().filter(|key| key <= bound).count() >= k;
        return *keys
            .iter()
            .filter(is_enough)
            .min()
            .expect("the largest key bounds at least `k` keys");
    }
    room.iter_mut().zip(keys).for_each(|(to, key)| *to = key.bits());
    K::of(*room.select_nth_unstable(k - 1).1)
}

#[inline(never)]
fn next_at_most<K: Integer>(isa: Isa, keys: &[K], most: K) -> Option<usize> {
    let mut skipped = 0;
    vectorize_plainly!(
        isa,
        for run in keys.as_chunks::<RUN>().0 {
            if run.iter().fold(false, |any, &key| any | (key <= most)) {
                break;
            }
            skipped += RUN;
        }
    );
    keys[skipped..].iter().position(|&key| key <= most).map(|at| skipped + at)
}

/// The candidates for the `k` smallest entries. Whenever `room` fills up, all but the `k` smallest are dropped.
struct Best<'a> {
    k: usize,
    room: &'a mut [Entry],
    len: usize,
}

impl Best<'_> {
    /// Adds a candidate. If that causes entries to be dropped, returns the largest key that is kept.
    #[inline]
    fn add(&mut self, entry: Entry) -> Option<u64> {
        self.room[self.len] = entry;
        self.len += 1;
        (self.len == self.room.len()).then(|| self.prune())
    }

    fn prune(&mut self) -> u64 {
        let len = std::mem::replace(&mut self.len, self.k);
        self.room[..len].select_nth_unstable(self.k - 1).1[0]
    }
}
