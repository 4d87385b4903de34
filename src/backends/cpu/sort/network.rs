//! Sorts short lines side by side, one in each lane, with a fixed sequence of comparisons that does not depend on the
//! keys.

use crate::backends::cpu::simd::{Integer, Isa, vectorize, vectorize_plainly};

pub const LINES: usize = 16;

/// The algorithm for sorting lines side by side: [`sort`], [`places`] or [`least`].
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Sort,
    Places,
    Least,
}

impl Method {
    /// Chooses the algorithm for the first `k` of `len` keys of `width` bytes. Returns `None` if sorting one line at a
    /// time is faster.
    pub fn choose(
        [lines, len]: [usize; 2],
        width: usize,
        k: usize,
        wants_positions: bool,
    ) -> Option<Method> {
        // The narrower the keys, the fewer lines it takes to make up for the unused lanes.
        match lines >= (1 + width).min(LINES / 2) {
            false => None,
            _ if !wants_positions => {
                (len <= if width == 8 { 64 } else { 4096 }).then_some(Method::Sort)
            }
            _ if 3 * k < len && len < 256 * width && k * len * width <= 4096 => Some(Method::Least),
            _ => (len <= if width == 8 { 32 } else { 96 }).then_some(Method::Places),
        }
    }
}

/// Whether every line is already in ascending order.
pub fn ascend<K: Integer>(isa: Isa, keys: &[[K; LINES]]) -> bool {
    let in_order = |pair: &[[K; LINES]]| {
        (0..LINES).fold(true, |all, lane| all & (pair[0][lane] <= pair[1][lane]))
    };
    vectorize_plainly!(isa, keys.windows(2).all(in_order))
}

/// Finds the positions of each line's smallest keys in ascending order, with one pass over the keys for each.
pub fn least<K: Integer>(isa: Isa, keys: &[[K; LINES]], positions: &mut [[K; LINES]]) {
    let mut last = [[K::ZERO; LINES]; 2];
    vectorize_plainly!(
        isa,
        for positions in positions {
            let (mut best, mut place) = ([K::RANGE[1]; LINES], [K::ZERO; LINES]);
            // Scan from the end, so that the first of several equal keys wins.
            for (at, keys) in keys.iter().enumerate().rev() {
                let at = K::of(at as u64);
                for lane in 0..LINES {
                    let (key, [taken, after]) = (keys[lane], [last[0][lane], last[1][lane]]);
                    let is_left = (key > taken) | (key == taken) & (at >= after);
                    let mask = K::ZERO.minus(K::of((is_left & (key <= best[lane])).into()));
                    (best[lane], place[lane]) =
                        (key & mask | best[lane] & !mask, at & mask | place[lane] & !mask);
                }
            }
            (*positions, last) = (place, [best, place.map(|at| at.plus(K::ONE))]);
        }
    );
}

/// Computes each key's rank in a stable sort, by counting the keys that go before it.
pub fn places<K: Integer>(isa: Isa, keys: &[[K; LINES]], places: &mut [[K; LINES]]) {
    vectorize_plainly!(
        isa,
        for (at, (&own, place)) in keys.iter().zip(places).enumerate() {
            let mut after = [K::ZERO; LINES];
            for other in &keys[..at] {
                (0..LINES).for_each(|lane| {
                    after[lane] = after[lane].plus(K::of((other[lane] > own[lane]).into()))
                });
            }
            for other in &keys[at + 1..] {
                (0..LINES).for_each(|lane| {
                    after[lane] = after[lane].minus(K::of((other[lane] < own[lane]).into()))
                });
            }
            (0..LINES).for_each(|lane| place[lane] = K::of(at as u64).minus(after[lane]));
        }
    );
}

/// Batcher's merge-exchange sorting network, from section 5.2.2 of Knuth's *The Art of Computer Programming*.
pub fn sort<W: Ord + Copy>(isa: Isa, keys: &mut [[W; LINES]]) {
    let (len, top) = (keys.len(), keys.len().next_power_of_two() / 2);
    let mut run = top;
    vectorize!(isa, _ => while run > 0 {
        let (mut span, mut first, mut distance) = (top, 0, run);
        loop {
            let mut start = first;
            while start + distance < len {
                let (early, late) = keys.split_at_mut(start + distance);
                for (low, high) in early[start..][..run].iter_mut().zip(late) {
                    let (a, b) = (*low, *high);
                    for lane in 0..LINES {
                        (low[lane], high[lane]) = (a[lane].min(b[lane]), a[lane].max(b[lane]));
                    }
                }
                start += 2 * run;
            }
            if span == run {
                break;
            }
            (distance, span, first) = (span - run, span / 2, run);
        }
        run /= 2;
    });
}
