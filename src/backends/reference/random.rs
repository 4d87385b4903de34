//! The reference kernel for random sampling, on a scalar Philox generator.

use std::f64::consts::TAU;

use super::{Reference, collect};
use crate::{
    base::{DType, Result, Scalar, sort_positions_by_key},
    expr::op::{Distribution, Random},
    table::Call,
};

pub fn random(
    _: &Reference,
    &Random { distribution, seed, position, .. }: &Random,
    call: Call,
) -> Result<()> {
    let ([], mut output) = call.operands();
    let compute = output.dtype().compute();
    let word = |w: usize| philox(seed, [w as u64 / 4, position])[w % 4];
    let wide_draw = |i: usize| u64::from(word(2 * i)) | u64::from(word(2 * i + 1)) << 32;
    let fraction = |i: usize| match compute {
        DType::F64 => (wide_draw(i) >> 11) as f64 / 2f64.powi(53),
        _ => f64::from(word(i) >> 8) / 2f64.powi(24),
    };
    let round = |x: f64| Scalar::Float(x).cast(compute).to_f64();

    let mut shuffled = Vec::new();
    if distribution == Distribution::Permutation {
        let draws = collect(output.len(), |i| Ok(wide_draw(i)))?;
        shuffled = collect(output.len(), Ok)?;
        sort_positions_by_key(&mut shuffled, |i| draws[i]);
    }
    for i in 0..output.len() {
        let value = match distribution {
            Distribution::Uniform { low, span, scale, last } => {
                Scalar::Float((scale * round(low + round(fraction(i) * span))).min(last))
            }
            Distribution::Gaussian { mean, std } => {
                let radius = (-2.0 * (1.0 - fraction(i & !1)).ln()).sqrt();
                let (sin, cos) = (TAU * fraction(i | 1)).sin_cos();
                Scalar::Float(mean + std * radius * [cos, sin][i % 2])
            }
            Distribution::Bernoulli { threshold } => Scalar::Bool(u64::from(word(i)) < threshold),
            Distribution::Permutation => Scalar::UInt(shuffled[i] as u64),
        };
        output.set(i, value)?;
    }
    Ok(())
}

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
fn philox(key: u64, counter: [u64; 2]) -> [u32; 4] {
    let halves = |x: u64| [x as u32, (x >> 32) as u32];
    let mut key = halves(key);
    let [[mut a, mut b], [mut c, mut d]] = counter.map(halves);
    for _ in 0..10 {
        let [low_a, high_a] = halves(u64::from(a) * 0xD251_1F53);
        let [low_c, high_c] = halves(u64::from(c) * 0xCD9E_8D57);
        [a, b, c, d] = [high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    [a, b, c, d]
}

#[test]
fn philox_gives_its_published_answers() {
    assert_eq!(philox(0, [0, 0]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    assert_eq!(philox(!0, [!0, !0]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    let digits_of_pi =
        philox(0x299f_31d0_a409_3822, [0x85a3_08d3_243f_6a88, 0x0370_7344_1319_8a2e]);
    assert_eq!(digits_of_pi, [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]);
}
