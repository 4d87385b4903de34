//! The inner kernel of paged attention: a few queries against the pages of one key head.
//!
//! No dot product runs across the lanes of a vector or across rows, and each sum adds its terms in the order of their
//! positions. So a query's result has the same bits whichever other queries share its tile.
#![expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]

use std::ops::Range;

use fearless_simd::{f32x16, prelude::*};

use crate::{
    backends::cpu::{
        math::exp_or_zero,
        memory::prefetch,
        simd::{Isa, Stored, vectorize},
    },
    expr::op::PAGE,
};

pub const ROWS: usize = 6;

/// The most pages of keys, or slices of values, that a tile takes at once.
pub const SIDE_BY_SIDE: usize = 4;

/// One element of each key in a page, or one slice of a value.
type Line<W> = [W; PAGE];

pub struct Head<'a, W> {
    pub keys: &'a [Line<W>],
    pub values: &'a [Line<W>],
    pub scales: Option<&'a [Line<f32>]>,
    /// The sequence's page table. Unrelated entries may follow its end.
    pub pages: &'a [u32],
    pub key_head: usize,
    pub key_heads: usize,
    pub width: usize,
    pub slices: usize,
}

/// A row for each query, with an element for each position of the pages that any of them sees.
struct Scores<'a> {
    all: &'a mut [f32],
    pitch: usize,
    pages: Range<usize>,
}

/// Calls `$function::<_, W, R, P>` with an `R` of at least `$rows`, and with as many vectors side by side (`P`) as the
/// registers hold.
macro_rules! with_tile {
    ($isa:expr, $rows:expr, $function:ident($($argument:ident: $Type:ty),*)) => {{
        #[inline(always)]
        fn at_level<S: Simd, W: Stored<f32>, const R: usize, const P: usize>(simd: S, $($argument: $Type),*) {
            match const { S::f32s::LEN == PAGE } {
                true => $function::<S, W, R, SIDE_BY_SIDE>(simd, $($argument),*),
                false => $function::<S, W, R, P>(simd, $($argument),*),
            }
        }
        match $rows {
            1 => vectorize!($isa, simd => at_level::<_, W, 1, SIDE_BY_SIDE>(simd, $($argument),*)),
            2 | 3 => vectorize!($isa, simd => at_level::<_, W, 3, 2>(simd, $($argument),*)),
            _ => vectorize!($isa, simd => at_level::<_, W, ROWS, 1>(simd, $($argument),*)),
        }
    }};
}

impl<W: Stored<f32>> Head<'_, W> {
    /// Leaves each query's weighted sum of values in `sums`, and returns the sum of each query's weights. `seen` has
    /// the range of positions that each query sees, in ascending order.
    pub fn attend(
        &self,
        isa: Isa,
        queries: &[f32],
        seen: &[Range<usize>],
        room: &mut [f32],
        sums: &mut [f32],
    ) -> [f32; ROWS] {
        let (rows, value_width) = (seen.len(), self.slices * PAGE);
        let (first, last) = (&seen[0], &seen[rows - 1]);
        let pages = first.start / PAGE..last.end.div_ceil(PAGE);
        let (head, scores) =
            (self, &mut Scores { all: room, pitch: (pages.len() + SIDE_BY_SIDE) * PAGE, pages });
        with_tile!(isa, rows, score(head: &Head<W>, queries: &[f32], rows: usize, scores: &mut Scores));
        let mut totals = [0.0; ROWS];
        for (row, seen) in seen.iter().enumerate() {
            self.scale(0, scores, row);
            let skipped = scores.pages.start * PAGE;
            totals[row] =
                exponentiate(isa, scores.row(row), seen.start - skipped..seen.end - skipped);
            self.scale(1, scores, row);
        }

        // A value that a query does not see may hold anything. So the rows are processed together only for the
        // positions that all of them see, and one by one for the rest.
        let common = if last.start < first.end { last.start..first.end } else { 0..0 };
        sums[..rows * value_width].fill(0.0);
        let mut add = |own: Range<usize>, positions: Range<usize>| {
            if !positions.is_empty() {
                with_tile!(isa, own.len(), add_values(
                    head: &Head<W>, scores: &Scores, own: Range<usize>, positions: Range<usize>, sums: &mut [f32]
                ));
            }
        };
        (0..rows).for_each(|row| add(row..row + 1, seen[row].start..common.start));
        add(0..rows, common.clone());
        (0..rows).for_each(|row| add(row..row + 1, common.end.max(seen[row].start)..seen[row].end));
        totals
    }

    /// The index of this head's part of the sequence's `page`, among all heads of all pages in the pool.
    #[inline(always)]
    fn place(&self, page: usize) -> usize {
        self.pages[page] as usize * self.key_heads + self.key_head
    }

    /// Multiplies a row by the scales of the keys if `which` is 0, or by the scales of the values if it is 1.
    fn scale(&self, which: usize, scores: &mut Scores, row: usize) {
        let Some(scales) = self.scales else { return };
        for (page, line) in scores.pages.clone().zip(scores.row(row).as_chunks_mut::<PAGE>().0) {
            line.iter_mut()
                .zip(&scales[2 * self.place(page) + which])
                .for_each(|(it, scale)| *it *= scale);
        }
    }
}

impl Scores<'_> {
    fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.all[row * self.pitch..][..self.pages.len() * PAGE]
    }
}

#[inline(always)]
fn score<S: Simd, W: Stored<f32>, const R: usize, const P: usize>(
    simd: S,
    head: &Head<W>,
    queries: &[f32],
    rows: usize,
    scores: &mut Scores,
) {
    let (width, last) = (head.width, scores.pages.end - 1);
    // If there are fewer than `R` rows or `P` pages, the last row or page is repeated.
    let keys = |page: usize| &head.keys[head.place(page.min(last)) * width..][..width];
    let mut left = [queries; R];
    for row in 0..R {
        left[row] = &queries[row.min(rows - 1) * width..];
    }
    for first in scores.pages.clone().step_by(P) {
        let (mut right, mut ahead) = ([head.keys; P], [head.keys.as_ptr(); P]);
        for at in 0..P {
            (right[at], ahead[at]) = (keys(first + at), keys(first + at + SIDE_BY_SIDE).as_ptr());
        }
        let sums =
            add_products(simd, [[f32x16::splat(simd, 0.0); P]; R], left, right, ahead, width);
        for row in 0..R {
            let to = &mut scores.all[row * scores.pitch + (first - scores.pages.start) * PAGE..]
                [..P * PAGE];
            for at in 0..P {
                sums[row][at].store_slice(&mut to[at * PAGE..][..PAGE]);
            }
        }
    }
}

/// Adds the values at these positions to the sums of these rows.
#[inline(always)]
fn add_values<S: Simd, W: Stored<f32>, const R: usize, const P: usize>(
    simd: S,
    head: &Head<W>,
    weights: &Scores,
    rows: Range<usize>,
    positions: Range<usize>,
    all_sums: &mut [f32],
) {
    let (slices, last) = (head.slices, (positions.end - 1) / PAGE);
    let all_sums = all_sums.as_chunks_mut::<PAGE>().0;
    for first in (0..slices).step_by(P) {
        let (row_of, slice_of) = (
            |row: usize| (rows.start + row).min(rows.end - 1),
            |at: usize| (first + at).min(slices - 1),
        );
        let mut sums = [[f32x16::splat(simd, 0.0); P]; R];
        for row in 0..R {
            for at in 0..P {
                sums[row][at] =
                    f32x16::from_slice(simd, &all_sums[row_of(row) * slices + slice_of(at)]);
            }
        }
        for page in positions.start / PAGE..last + 1 {
            let (start, end) =
                (positions.start.max(page * PAGE), positions.end.min((page + 1) * PAGE));
            let [own, later] = [head.place(page), head.place((page + 2).min(last))];
            let (mut left, mut right, mut ahead) =
                ([&weights.all[..]; R], [head.values; P], [head.values.as_ptr(); P]);
            for row in 0..R {
                left[row] = &weights.all
                    [row_of(row) * weights.pitch + start - weights.pages.start * PAGE..];
            }
            for at in 0..P {
                right[at] = &head.values[(own * slices + slice_of(at)) * PAGE + start % PAGE..];
                ahead[at] = ahead[at].wrapping_add((later * slices + slice_of(at)) * PAGE);
            }
            sums = add_products(simd, sums, left, right, ahead, end - start);
        }
        for row in 0..R {
            for at in 0..P {
                sums[row][at].store_slice(&mut all_sums[row_of(row) * slices + slice_of(at)]);
            }
        }
    }
}

/// Adds a dot product of depth `len` to each sum, and prefetches `len` lines from each address in `ahead`.
#[inline(always)]
fn add_products<S: Simd, W: Stored<f32>, const R: usize, const P: usize>(
    simd: S,
    mut sums: [[f32x16<S>; P]; R],
    mut left: [&[f32]; R],
    mut right: [&[Line<W>]; P],
    ahead: [*const Line<W>; P],
    len: usize,
) -> [[f32x16<S>; P]; R] {
    // Slicing everything to the same length removes the bounds checks from the loop.
    for row in 0..R {
        left[row] = &left[row][..len];
    }
    for at in 0..P {
        right[at] = &right[at][..len];
    }
    for k_index in 0..len {
        let mut lines = sums[0];
        for at in 0..P {
            prefetch(ahead[at].wrapping_add(k_index));
            lines[at] = W::load(simd, &right[at][k_index]);
        }
        for row in 0..R {
            let left_value = f32x16::splat(simd, left[row][k_index]);
            for at in 0..P {
                sums[row][at] = left_value.mul_add(lines[at], sums[row][at]);
            }
        }
    }
    sums
}

/// Turns the scores in `seen` into exponentials, and the other scores into zeros. Returns the sum of the exponentials.
fn exponentiate(isa: Isa, scores: &mut [f32], seen: Range<usize>) -> f32 {
    scores[..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let lines = scores.as_chunks_mut::<PAGE>().0;
    vectorize!(isa, simd => {
        // Two running maxima take turns, so that their comparisons overlap.
        let mut greatest = [f32x16::splat(simd, f32::NEG_INFINITY); 2];
        for line in &*lines {
            let line = f32x16::from_slice(simd, line);
            greatest = [greatest[1], line.simd_gt(greatest[0]).select(line, greatest[0])];
        }
        let (centre, mut total) = (greatest[0].max(greatest[1]).reduce_max(), f32x16::splat(simd, 0.0));
        for line in lines.iter_mut() {
            let exponentials = exp_or_zero(f32x16::from_slice(simd, line) - centre);
            exponentials.store_slice(line);
            total += exponentials;
        }
        total.reduce_sum()
    })
}
