//! The paths that the CPU's kernels take only for some values or sizes, checked against plain Rust.

use blobmath::{DType::*, *};

use crate::common::*;

fn on_cpu(body: impl Fn() -> Result<()>) {
    [1, 3].into_iter().for_each(|threads| on(&Device::cpu(), threads, &body));
}

/// Returns the bit patterns next to each power of two, then `count` pseudo-random patterns of all magnitudes.
fn patterns(count: u64) -> impl Iterator<Item = u64> {
    let borders = (0..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1, !0 << bit]);
    borders.chain((1..=count).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (n % 64)))
}

#[test]
fn integers_divide_exactly_by_any_scalar_and_by_arrays() {
    macro_rules! check {
        ($($T:ty),*) => {$(
            let x: Vec<$T> = patterns(400).flat_map(|it| [it as $T, !it as $T]).collect();
            for divisor in patterns(40).map(|it| it as $T).chain([3, 7, 10, 100, <$T>::MAX, !6]) {
                let (wide, repeated) = (i128::from(divisor), vec![divisor; x.len()]);
                let exact = |rule: fn(i128, i128) -> i128| -> Vec<$T> {
                    x.iter().map(|&x| if wide == 0 { 0 } else { rule(x.into(), wide) as $T }).collect()
                };
                let floor = |x: i128, y: i128| (x * y.signum()).div_euclid(y.abs());
                let left = |x: i128, y: i128| (x * y.signum()).rem_euclid(y.abs()) * y.signum();
                for by in [Expr::from(divisor), Expr::from(&repeated)] {
                    let (x, of) = (Expr::from(&x), |it: Expr| it.eval()?.into_vec::<$T>());
                    assert_eq!(of(&x / &by)?, exact(|x, y| x / y), "/ {divisor}");
                    assert_eq!(of(x.clone().floor_divide(&by))?, exact(floor), "// {divisor}");
                    assert_eq!(of(x.remainder(by))?, exact(left), "% {divisor}");
                }
            }
        )*};
    }
    on(&Device::cpu(), 1, || {
        check!(i8, u8, i16, u16, i32, u32, i64, u64);
        Ok(())
    });
}

#[test]
fn casts_of_floats_saturate_and_casts_of_integers_round_once() {
    macro_rules! check {
        ($F:ty; $($T:ty),*) => {$(
            let whole: Vec<$T> = patterns(2000).flat_map(|it| [it as $T, !it as $T]).collect();
            let floats = Expr::from(&whole).cast(<$F>::DTYPE).eval()?.into_vec::<$F>()?;
            assert_eq!(floats, whole.iter().map(|&it| it as $F).collect::<Vec<_>>());
            let near = floats.iter().flat_map(|&it| [it, -it, it.next_up(), it.next_down(), it * 3.3]);
            let floats: Vec<$F> = near.chain([<$F>::NAN, <$F>::INFINITY, <$F>::MIN]).collect();
            let whole = Expr::from(&floats).cast(<$T>::DTYPE).eval()?.into_vec::<$T>()?;
            assert_eq!(whole, floats.iter().map(|&it| it as $T).collect::<Vec<_>>());
        )*};
    }
    on_cpu(|| {
        check!(f32; i8, u8, i16, u16, i32, u32, i64, u64);
        check!(f64; i8, u8, i16, u16, i32, u32, i64, u64);
        Ok(())
    });
}

#[test]
fn powers_are_within_two_roundings_and_exact_where_they_can_be() {
    let bases = (-3000..3000)
        .map(|n| 1.0123f64.powi(n * 19))
        .chain((1..3000).map(|n| f64::from(n) / 999.0));
    let x: Vec<f64> = bases.chain([0.0, -0.0, -2.0, INF, -INF, NAN, 5e-324]).collect();
    let narrow: Vec<f32> = x.iter().map(|&x| x as f32).collect();
    on(&Device::cpu(), 1, || {
        for y in [0.0, 1.0, 2.0, 3.0, 4.0, 0.5, -0.5, -1.0, -2.0, 0.375, -7.0, 31.25, 600.5, INF] {
            let (wide_y, narrow_y) = (vec![y; x.len()], vec![y as f32; x.len()]);
            for (wide_y, narrow_y) in
                [(y.into(), y.into()), (Expr::from(&wide_y), Expr::from(&narrow_y))]
            {
                for (&x, got) in x.iter().zip(Expr::from(&x).pow(wide_y).eval()?.into_vec::<f64>()?)
                {
                    let exact = libm::pow(x, y);
                    let is_near = got.to_bits().abs_diff(exact.to_bits()) <= 3;
                    assert!(is_near || got.is_nan() && exact.is_nan(), "{x:e} to {y} is {got:e}");
                }
                let powers = Expr::from(&narrow).pow(narrow_y).eval()?.into_vec::<f32>()?;
                for (&x, got) in narrow.iter().zip(powers) {
                    let exact = libm::pow(x.into(), y) as f32;
                    let is_near = got.to_bits().abs_diff(exact.to_bits()) <= 3;
                    assert!(is_near || got.is_nan() && exact.is_nan(), "{x:e} to {y} is {got:e}");
                }
            }
        }
        for dtype in [F32, F64] {
            let (bases, exponents) = (blob([12, 1], dtype, -3..9), blob([8], dtype, 0..8));
            let exact = (-3..9).flat_map(|base: i32| (0..8).map(move |it| base.pow(it)));
            assert_expr(bases.pow(&exponents), exact);
        }
        Ok(())
    });
}

#[test]
fn the_next_16_bit_float_is_one_bit_away() {
    on_every_device(|| {
        let x: Vec<_> = (0..0x7c00).map(f16::from_bits).collect();
        let next = Expr::from(&x).nextafter(INF).eval()?.into_vec::<f16>()?;
        assert!(next.iter().map(|it| it.to_bits()).eq(1..=0x7c00));
        let x: Vec<_> = (0x8081..=0xff80).map(bf16::from_bits).collect();
        let next = Expr::from(&x).nextafter(0).eval()?.into_vec::<bf16>()?;
        assert!(next.iter().map(|it| it.to_bits()).eq(0x8080..0xff80));
        Ok(())
    });
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn outputs_that_outgrow_the_caches_are_whole_and_stay_within_their_bounds() {
    const COLUMNS: usize = 4099;
    let rows = 9_000_000 / COLUMNS;
    let x: Vec<f64> = (0..rows * COLUMNS).map(|it| it as f64).collect();
    on_cpu(|| {
        let x = x.as_view().reshape([rows, COLUMNS])?;
        let mut y = Blob::full([rows, COLUMNS + 3], -1f64)?;
        type Exact = fn(usize) -> usize;
        let cases: [(Expr, Exact); 5] = [
            ((&x).into(), |at| at),
            (&x * 3 + &x, |at| 4 * at),
            (7.into(), |_| 7),
            (Expr::from(&x).slice(1, ..1), |at| at - at % COLUMNS),
            (Expr::from(&x).flip(1), |at| at - at % COLUMNS + (COLUMNS - 1 - at % COLUMNS)),
        ];
        for (value, exact) in cases {
            assign(&mut y.slice_mut(1, 1..COLUMNS + 1)?, value)?;
            for (row, got) in y.as_slice::<f64>()?.chunks(COLUMNS + 3).enumerate() {
                let inner = (0..COLUMNS).map(|column| exact(row * COLUMNS + column) as f64);
                assert!([-1.0].into_iter().chain(inner).chain([-1.0; 2]).eq(got.iter().copied()));
            }
        }
        Ok(())
    });
}

#[test]
fn sorts_are_stable_for_every_width_length_and_order_of_keys() {
    let shuffled = |at: usize| (at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let kinds: [&dyn Fn(usize) -> f64; 5] = [
        &|at| shuffled(at) as f64 - 8e6,
        &|at| (shuffled(at) % 3) as f64,
        &|at| (at / 3) as f64,
        &|at| -((at / 3) as f64),
        &|at| 2f64.powi(shuffled(at) as i32 % 50),
    ];
    on_cpu(|| {
        for (dtype, len) in all_dtypes().flat_map(|it| [(it, 70), (it, 1500), (it, 70_001)]) {
            for (kind, order) in
                kinds.iter().zip([Order::Ascending, Order::Descending].iter().cycle())
            {
                let keys = blob([len], dtype, (0..len).map(kind));
                let (plain, mut places) = (values(&keys), (0..len).collect::<Vec<_>>());
                let sign = if *order == Order::Ascending { 1.0 } else { -1.0 };
                places.sort_by(|&a, &b| (sign * plain[a]).partial_cmp(&(sign * plain[b])).unwrap());
                let sorted = places.iter().map(|&at| plain[at]);
                assert!(
                    values(keys.sort(0, *order).eval()?).into_iter().eq(sorted),
                    "{dtype} {len}"
                );
                let places = places.iter().map(|&at| at as f64);
                assert!(
                    values(keys.argsort(0, *order).eval()?).into_iter().eq(places),
                    "{dtype} {len}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn batches_of_tiny_products_are_right_in_every_layout() {
    on_cpu(|| {
        for ([m, k, n], dtype) in [[2, 2, 2], [3, 3, 3], [4, 7, 1], [1, 9, 5], [8, 3, 7]]
            .into_iter()
            .zip(FLOATS.iter().cycle())
        {
            let whole =
                |shape: [usize; 3]| (noise(shape, F32).expr() * 3).round().cast(*dtype).eval();
            let [a, b, turned] = [whole([301, m, k])?, whole([301, k, n])?, whole([301, n, k])?];
            for b in [b.view(), turned.view().swap_axes(1, 2)?, b.slice(0, ..1)?] {
                let terms = a.expr().unsqueeze(3) * Expr::from(&b).unsqueeze(1);
                assert_expr(dot(&a, &b), values(terms.sum(2).eval()?));
            }
        }
        Ok(())
    });
}

#[test]
fn indices_transposes_and_permutations_take_little_scratch() {
    const LEN: usize = 1 << 20;
    type Work = fn(&Blob, &Blob, &mut Blob) -> Result<()>;
    let cases: [(&str, Work, usize); 3] = [
        ("take", |x, index, y| assign(y, x.take(0, index)), 0),
        (
            "argmax",
            |x, _, y| {
                assign(&mut y.slice_mut(0, ..1024)?, x.reshape([1024; 2])?.t()?.argmax(1).cast(I64))
            },
            0,
        ),
        ("permutation", |_, _, y| sample_permutation(y), 16 * LEN),
    ];
    for (name, work, bytes) in cases {
        on(&Device::cpu(), 1, || {
            let (x, index, mut y) =
                (Blob::zeros([LEN], I64)?, Blob::zeros([LEN], I32)?, Blob::zeros([LEN], I64)?);
            let before = current::stats()?.bytes_live;
            work(&x, &index, &mut y)?;
            let scratch = (current::stats()?.bytes_peak - before) as usize;
            assert!(scratch < bytes + LEN, "{name} takes {scratch} bytes");
            Ok(())
        });
    }
}

#[test]
fn a_copy_of_any_size_keeps_a_signalling_nan() {
    on_cpu(|| {
        for side in [4, 32, 2500] {
            let x = Blob::from_vec([side; 2], vec![f16::from_bits(0x7c01); side * side])?;
            let [mut plain, mut turned] =
                [Blob::zeros([side; 2], F16)?, Blob::zeros([side; 2], F16)?];
            assign(&mut plain, &x)?;
            assign(&mut turned.view_mut().swap_axes(0, 1)?, &x)?;
            for copy in [plain, turned] {
                assert!(copy.as_slice::<f16>()?.iter().all(|it| it.to_bits() == 0x7c01), "{side}");
            }
        }
        Ok(())
    });
}

#[test]
fn short_rows_each_meet_their_own_bias() {
    on_cpu(|| {
        for shape @ [_, rows, width] in
            [[1, 700, 3], [3, 301, 24], [2, 97, 200], [1, 37, 255], [2, 1111, 16]]
        {
            let (x, scale) = (noise(shape, F32), noise([width], F32).cast(F16).eval()?);
            let bias = noise([shape[0], 1, width], F32);
            let [xs, scales, biases] =
                [x.to_vec::<f32>()?, scale.cast(F32).to_vec()?, bias.to_vec()?];
            let expected = xs.iter().enumerate().map(|(at, x)| {
                let y = x * scales[at % width] + biases[at / (rows * width) * width + at % width];
                ((y * 99.0).clamp(-50.0, 150.0).round_ties_even() + y) as i8
            });
            let y = &x * scale.cast(F32) + &bias;
            let ours = ((&y * 99).clamp(-50, 150).round() + y).cast(I8);
            assert_eq!(ours.to_vec::<i8>()?, Vec::from_iter(expected));
        }
        Ok(())
    });
}

#[test]
fn kept_weights_serve_each_phase_of_each_stride() {
    on_cpu(|| {
        let (x, plain) = (noise([1, 5, 6, 7], F32), noise([5, 3, 4, 5], F32));
        let mut kept = plain.clone();
        kept.keep_packed(true);
        for (stride, padding) in [([2, 3], 0), ([2, 3], 1), ([3, 2], 1), ([1, 1], 0), ([2, 3], 0)] {
            let [ours, expected] = [&kept, &plain]
                .map(|w| x.conv_transpose(w, Slide::new().stride(stride).padding(padding)));
            assert_eq!(ours.to_vec::<f32>()?, expected.to_vec::<f32>()?);
        }
        Ok(())
    });
}
