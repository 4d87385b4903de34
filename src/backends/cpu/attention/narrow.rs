//! Softmax exponentials that are about to be rounded to bf16, for which a short polynomial is accurate enough.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, f32::consts::LOG2_E};

use super::LANES;
use crate::backends::cpu::simd::Isa;

/// The coefficients of a polynomial for `2ʳ` with `r` from 0 to 1, accurate to 9e-5. It is exactly 1 at 0.
const EXP2: [f32; 4] = [0.077_119_09, 0.227_564_4, 0.695_146_14, 1.0];

/// As the second pass of [`exponentiate`](super::scores::exponentiate), but the exponentials go to `weights`, as
/// rows of bf16. A row has as many elements as a row of `scores`.
pub fn weigh(isa: Isa, scores: &[f32], running: &mut [[f32; 2]], weights: &mut [u16]) {
    assert!(isa.dot_units.bf16);
    // SAFETY: `isa.dot_units.bf16` shows that the processor has these features.
    unsafe { weigh_rows(scores, running, weights) }
}

#[target_feature(enable = "avx512f,avx512dq,avx512bf16")]
fn weigh_rows(scores: &[f32], running: &mut [[f32; 2]], weights: &mut [u16]) {
    let pitch = scores.len() / running.len();
    let rows = scores.chunks_exact(pitch).zip(weights.chunks_exact_mut(pitch));
    for ((scores, weights), [greatest, total]) in rows.zip(running) {
        let centre = _mm512_set1_ps(if *greatest > f32::NEG_INFINITY { *greatest } else { 0.0 });
        let mut totals = _mm512_setzero_ps();
        for (scores, weights) in
            scores.as_chunks::<LANES>().0.iter().zip(weights.as_chunks_mut::<LANES>().0)
        {
            // SAFETY: the chunk is one vector.
            let scores = unsafe { _mm512_loadu_ps(scores.as_ptr()) };
            let power = _mm512_mul_ps(_mm512_sub_ps(scores, centre), _mm512_set1_ps(LOG2_E));
            // The fractional part of -∞ counts as 0, and scaling by 2 to the power of -∞ gives 0. NaN stays NaN.
            let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(power);
            let mut series = _mm512_set1_ps(EXP2[0]);
            for coefficient in &EXP2[1..] {
                series = _mm512_fmadd_ps(series, fraction, _mm512_set1_ps(*coefficient));
            }
            let exponentials = _mm512_scalef_ps(series, power);
            totals = _mm512_add_ps(totals, exponentials);
            // SAFETY: both types are 32 plain bytes.
            *weights = unsafe {
                std::mem::transmute::<__m256bh, [u16; LANES]>(_mm512_cvtneps_pbh(exponentials))
            };
        }
        *total += _mm512_reduce_add_ps(totals);
    }
}
