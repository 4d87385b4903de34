//! Sorts short lines side by side, one in each lane, by comparisons that do not depend on the keys.

use crate::backends::cpu::simd::{Isa, vectorize};

pub const LINES: usize = 16;

/// Whether that is quicker than a radix sort of each.
pub fn suits([lines, len]: [usize; 2]) -> bool {
    lines >= LINES / 4 && len <= 4096
}

/// Batcher's merge exchange, as in Knuth's section 5.2.2.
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
