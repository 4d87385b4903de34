//! Tests the tile shapes of AVX-512 on 512-bit vectors, which any processor can emulate with its own vectors.

use fearless_simd::prelude::*;

use super::*;
use crate::backends::cpu::simd::Wide;

/// Checks two strips by two panels, whose last vector lacks `short` lanes. Integer values keep all sums exact.
fn check<S: Simd, T: Real, const R: usize, const N: usize, const PACKS: bool>(
    simd: S,
    short: usize,
    beta: f64,
) {
    let (width, depth) = (N * Wide::<S, T>::LEN, 11);
    let (columns, c_stride) = (width - short, 2 * width + 1);
    let numbers = |len: usize, modulus: usize| {
        (0..len).map(|at| T::of((at * at % modulus) as f64)).collect::<Vec<_>>()
    };
    let (a, b) = (numbers(2 * R * depth, 7), numbers(2 * depth * width, 13));
    let (mut c, mut copy) = (numbers(2 * R * c_stride, 5), vec![T::default(); b.len()]);

    let mut expected = Vec::from_iter(c.iter().map(|it| it.to_f64()));
    for (row, column) in (0..2 * R).flat_map(|row| (0..2 * columns).map(move |it| (row, it))) {
        let panel = &b[column / columns * depth * width + column % columns..];
        let term = |at: usize| a[row * depth + at].to_f64() * panel[at * width].to_f64();
        let element = &mut expected[row * c_stride + column];
        *element = 2.0 * (0..depth).map(term).sum::<f64>() + beta * *element;
    }
    let tiles = Tiles {
        prefix: Prefix::NONE,
        a: a.as_ptr(),
        a_stride: depth as isize,
        b: b.as_ptr(),
        b_stride: width as isize,
        panel_stride: depth * width,
        copy: copy.as_mut_ptr(),
        c: c.as_mut_ptr(),
        c_stride: c_stride as isize,
        depth,
        strips: 2,
        panels: 2,
        columns,
        alpha: T::of(2.0),
        beta: T::of(beta),
    };
    let unit = Portable::<S, Wide<S, T>>::new(simd);
    // SAFETY: the vectors above were made for these tiles.
    unsafe { run_on::<T, _, R, N, PACKS>(unit, &tiles, &mut Prefetcher::none()) };
    assert!(
        c.iter().map(|it| it.to_f64()).eq(expected),
        "{R} x {N} of {}, {short} short",
        T::DTYPE
    );
    assert!(!PACKS || copy == b);
}

fn check_each_shape<S: Simd, T: Real>(simd: S) {
    macro_rules! shapes {
        ($($R:literal)*) => {
            [$([check::<S, T, $R, 1, false>, check::<S, T, $R, 2, false>, check::<S, T, $R, 3, false>, check::<S, T, $R, 4, false>]),*]
        };
    }
    type Check<S> = fn(S, usize, f64);
    let shapes: [[Check<S>; 4]; ROWS] = shapes!(1 2 3 4 5 6);
    for beta in [0.0, 3.0] {
        for check in shapes.as_flattened() {
            (0..Wide::<S, T>::LEN).for_each(|short| check(simd, short, beta));
        }
        check::<S, T, ROWS, 4, true>(simd, 0, beta);
    }
}

#[test]
fn each_tile_shape_is_right_with_512_bits() {
    let level = fearless_simd::Level::new();
    #[cfg(target_arch = "x86_64")]
    let simd = level.as_sse2().unwrap();
    #[cfg(target_arch = "aarch64")]
    let simd = level.as_neon().unwrap();
    check_each_shape::<_, f32>(simd);
    check_each_shape::<_, f64>(simd);
}
