//! The attention scores of a band of queries: masking, dropout, the online softmax and its gradient.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::LANES;
use crate::{
    backends::{
        cpu::{
            math::{exp_or_zero, mul_or_zero},
            memory::{Grid, GridMut, convert},
            simd::{Isa, Real, Vector, vectorize, vectorize_plainly},
        },
        shared::Attended,
    },
    base::DType,
};

/// Some queries of one head, and the keys of one block up to the last that any of these queries sees.
pub struct Band {
    pub head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Band {
    pub fn new(
        call: &Attended,
        head: usize,
        queries: Range<usize>,
        block: &Range<usize>,
    ) -> Option<Band> {
        let end = seen(call, queries.end - 1).next_multiple_of(LANES).min(block.end);
        (block.start < end).then_some(Band { head, queries, keys: block.start..end })
    }

    /// The number of keys, padded to whole vectors.
    pub fn pitch(&self) -> usize {
        self.keys.len().next_multiple_of(LANES)
    }

    pub fn grid<'a, T: Real>(&self, scores: &'a mut [T]) -> GridMut<'a> {
        let all = GridMut::dense(scores, [self.queries.len(), self.pitch()]);
        all.strips(self.keys.len()).next().expect("a band has keys")
    }

    /// As [`Band::grid`], where `room` holds bf16.
    pub fn narrow_grid<'a, T: Real>(&self, room: &'a mut [T]) -> Grid<'a> {
        let all = GridMut::over(room, DType::BF16, [self.queries.len(), self.pitch()]);
        all.into_view().columns(0..self.keys.len())
    }

    /// Applies the mask, and sets the scores of unseen keys and of the padding to -∞.
    pub fn hide<T: Real>(&self, isa: Isa, call: &Attended, scores: &mut [T], room: &mut [T]) {
        let (size @ [height, width], hidden) =
            ([self.queries.len(), self.keys.len()], T::of(f64::NEG_INFINITY));
        let scores = &mut scores[..height * self.pitch()];
        if let Some(mask) = &call.mask {
            let mut mask = Grid::plane(mask, self.head)
                .part([self.queries.start, self.keys.start], size)
                .as_bits();
            let dtype = if mask.dtype() == DType::U8 { DType::U8 } else { T::DTYPE };
            if mask.dtype() != dtype || !mask.has_dense_rows() {
                let mut copy = GridMut::over(room, dtype, size);
                convert(isa, mask, copy.reborrow());
                mask = copy.into_view();
            }
            vectorize_plainly!(
                isa,
                for (row, scores) in scores.chunks_exact_mut(self.pitch()).enumerate() {
                    match dtype {
                        DType::U8 => scores.iter_mut().zip(mask.row::<u8>(row)).for_each(
                            |(score, &is_seen)| *score = if is_seen == 0 { hidden } else { *score },
                        ),
                        _ => {
                            scores.iter_mut().zip(mask.row::<T>(row)).for_each(|(score, &bias)| {
                                *score = if bias == hidden { hidden } else { *score + bias }
                            })
                        }
                    }
                }
            );
        }
        if seen(call, self.queries.start) >= self.keys.start + self.pitch() && width == self.pitch()
        {
            return;
        }
        for (query, scores) in self.queries.clone().zip(scores.chunks_exact_mut(self.pitch())) {
            scores[seen(call, query).saturating_sub(self.keys.start).min(width)..].fill(hidden);
        }
    }
}

/// Zeroes the elements whose attention weights dropout removes. `elements` has the layout of the band's scores.
pub fn drop_out<E: Copy + Default>(isa: Isa, call: &Attended, band: &Band, elements: &mut [E]) {
    let Some(mask) = call.scoring.dropout else { return };
    let first = band.head * call.queries.shape()[2];
    vectorize_plainly!(
        isa,
        for (query, row) in band.queries.clone().zip(elements.chunks_exact_mut(band.pitch())) {
            let is_kept = mask.of_row(first + query);
            for (element, key) in row.iter_mut().zip(band.keys.start as u32..) {
                *element = if is_kept(key as usize) { *element } else { E::default() };
            }
        }
    )
}

fn seen(call: &Attended, query: usize) -> usize {
    call.scoring.seen(query, [call.queries.shape()[2], call.keys.shape()[2]])
}

/// One step of the online softmax: turns rows of scores into exponentials. For each row, `running` holds the maximum
/// score and the sum of the exponentials so far, and `sums` holds the weighted values so far. Both are rescaled when
/// the maximum grows. If `narrow` is given, the exponentials are written there as bf16 instead.
pub fn exponentiate<T: Real>(
    isa: Isa,
    scores: &mut [T],
    running: &mut [[T; 2]],
    sums: &mut [T],
    narrow: Option<&mut [T]>,
) {
    #[inline(always)]
    fn of_rows<S: Simd, T: Real, V: SimdFloat<S, Element = T>>(
        simd: S,
        has_second_pass: bool,
        scores: &mut [T],
        running: &mut [[T; 2]],
        sums: &mut [T],
    ) {
        let (pitch, width, nothing) =
            (scores.len() / running.len(), sums.len() / running.len(), T::of(f64::NEG_INFINITY));
        // There are two passes, so that one row's long chain of instructions does not wait for another row's.
        for ((row, [greatest, total]), sums) in
            scores.chunks_exact(pitch).zip(&mut *running).zip(sums.chunks_exact_mut(width))
        {
            // Two running maxima take turns, so that their comparisons overlap.
            let mut lanes = [V::splat(simd, *greatest); 2];
            for scores in row.chunks_exact(V::LEN) {
                let scores = V::from_slice(simd, scores);
                lanes = [lanes[1], scores.simd_gt(lanes[0]).select(scores, lanes[0])];
            }
            let new = lanes[0].max(lanes[1]).reduce_max();
            if new > *greatest && *greatest > nothing {
                let factor = exp_or_zero(V::splat(simd, *greatest - new))[0];
                match factor == T::default() {
                    // The earlier keys now have the weight 0, even if their values are not finite.
                    true => sums.fill(factor),
                    false => sums.iter_mut().for_each(|sum| *sum *= factor),
                }
                *total *= factor;
            }
            *greatest = new;
        }
        if !has_second_pass {
            return;
        }
        for (row, [greatest, total]) in scores.chunks_exact_mut(pitch).zip(running) {
            let centre = V::splat(simd, if *greatest > nothing { *greatest } else { T::default() });
            let mut lanes = centre.all(0.0);
            for scores in row.chunks_exact_mut(V::LEN) {
                let exponentials = exp_or_zero(V::from_slice(simd, scores) - centre);
                exponentials.store_slice(scores);
                lanes += exponentials;
            }
            *total += lanes.reduce_sum();
        }
    }
    vectorize!(isa, simd, Long => of_rows::<_, T, Long<_, T>>(simd, narrow.is_none(), scores, running, sums));
    #[cfg(target_arch = "x86_64")]
    if let Some(room) = narrow {
        let running = bytemuck::cast_slice_mut(running.as_flattened_mut()).as_chunks_mut().0;
        super::narrow::weigh(
            isa,
            bytemuck::cast_slice(scores),
            running,
            bytemuck::cast_slice_mut(room),
        );
    }
}

/// The backward pass of the softmax. Turns `scores` into attention weights, and `score_grads` from the gradient of the
/// weights into the gradient of the scores. For each row, `kept` has the two numbers that the forward pass saved, and
/// `dots` has the dot product of its output with its upstream gradient.
pub fn to_score_grads<T: Real>(
    isa: Isa,
    [scores, score_grads]: [&mut [T]; 2],
    kept: &[[T; 2]],
    dots: &[T],
) {
    #[inline(always)]
    fn of_row<S: Simd, V: Vector<S>>(
        simd: S,
        scores: &mut [V::Element],
        score_grads: &mut [V::Element],
        [centre, factor, dot]: [V::Element; 3],
    ) {
        let (centre, factor, dot) =
            (V::splat(simd, centre), V::splat(simd, factor), V::splat(simd, dot));
        for (scores, score_grads) in
            scores.chunks_exact_mut(V::LEN).zip(score_grads.chunks_exact_mut(V::LEN))
        {
            let score = V::from_slice(simd, scores);
            // A masked key has the weight 0, even in a row of NaN.
            let is_hidden = score.simd_eq(score.all(f64::NEG_INFINITY));
            let weights = is_hidden.select(score.all(0.0), exp_or_zero(score - centre) * factor);
            weights.store_slice(scores);
            mul_or_zero(weights, V::from_slice(simd, score_grads) - dot).store_slice(score_grads);
        }
    }
    let pitch = scores.len() / kept.len();
    let rows = scores.chunks_exact_mut(pitch).zip(score_grads.chunks_exact_mut(pitch));
    vectorize!(isa, simd, Long => for ((scores, score_grads), (&[centre, factor], &dot)) in rows.zip(kept.iter().zip(dots)) {
        of_row::<_, Long<_, T>>(simd, scores, score_grads, [centre, factor, dot]);
    })
}
