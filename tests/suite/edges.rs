//! Values at which the plain formula, or the plain order of a sum, goes wrong.

use blobmath::{DType::*, ErrorKind::Argument, Reducer::*, *};

use crate::common::*;

/// Two passes in `f64`, on the values as they are stored.
fn normalised(x: &Blob, eps: f64) -> Vec<f64> {
    let x = values(x);
    let mean = |terms: &[f64]| terms.iter().sum::<f64>() / terms.len() as f64;
    let shifted: Vec<f64> = x.iter().map(|it| it - x[0]).collect();
    let centred: Vec<f64> = shifted.iter().map(|it| it - mean(&shifted)).collect();
    let deviation = (mean(&Vec::from_iter(centred.iter().map(|it| it * it))) + eps).sqrt();
    centred.iter().map(|it| it / deviation).collect()
}

#[track_caller]
fn assert_relative(got: Expr, expected: f64, tolerance: f64) {
    let got = got.item().unwrap();
    assert!((got / expected - 1.0).abs() <= tolerance, "got {got:e}, expected {expected:e}");
}

#[test]
fn layer_norm_of_a_constant_row_is_zero() {
    for_floats(|dtype| {
        for (len, value) in [(3, 1000.1), (768, 100_000.1), (5000, -0.1), (7, 3e38), (9, 1e-30)] {
            assert_expr(filled([2, len], dtype, value).expr().layer_norm(1e-12), vec![0; 2 * len]);
            let columns = filled([len, 19], dtype, value);
            assert_expr(columns.t().expr().layer_norm(1e-12), vec![0; 19 * len]);
        }
        Ok(())
    });
}

#[test]
fn norms_keep_their_digits_at_any_mean_and_size() {
    on_every_device(|| {
        let far_from_zero = blob([768], F32, (0..768).map(|i| 1000.0 + f64::from(i) / 1000.0));
        let sizes =
            [1e20, 1e-25, 8e37].map(|size| blob([4], F32, (1..=4).map(|i| f64::from(i) * size)));
        for x in sizes.iter().chain([&far_from_zero]) {
            assert_close(x.expr().layer_norm(0.0).eval()?, normalised(x, 0.0), 4e-7);
            assert_close(x.expr().layer_norm(1e-5).eval()?, normalised(x, 1e-5), 4e-7);
        }
        let (roots, x) =
            ([1, 2, 3, 4].map(|i| f64::from(i) / 7.5f64.sqrt()), blob([4], F64, 1..=4));
        sizes
            .iter()
            .for_each(|x| assert_close(x.expr().rms_norm(0.0).eval().unwrap(), roots, 4e-7));
        for size in [1e200, 1e-200] {
            assert_close((&x * size).layer_norm(0.0).eval()?, normalised(&x, 0.0), 1e-15);
            assert_close((&x * size).rms_norm(0.0).eval()?, roots, 1e-15);
        }
        Ok(())
    });
}

#[test]
fn a_probability_near_one_keeps_its_logarithm() {
    on_every_device(|| {
        for (dtype, gap) in [(F32, 20.0), (F32, 80.0), (F64, 40.0), (BF16, 20.0)] {
            let (x, small) = (blob([1, 2], dtype, [gap, 0.0]), f64::exp(-gap).ln_1p());
            let tolerance = if dtype == BF16 { 4e-3 } else { 1e-6 };
            let mut grad = Blob::zeros([1, 2], dtype)?;
            assert_relative(x.expr().log_softmax(1).reduce_all(Max), -small, tolerance);
            assert_relative(x.t().expr().log_softmax(0).reduce_all(Max), -small, tolerance);
            let loss = cross_entropy(Loss::default(), &x, [0u8], &mut grad)?;
            assert_relative(loss.expr(), small, tolerance);
            assert_relative(grad.expr().reduce_all(Min), -small, tolerance);
        }
        assert_close(
            blob([3], F32, [5, 5, -200]).expr().log_softmax(0).eval()?,
            [0.0, 0.0, -205.0].map(|it| it - 2f64.ln()),
            1e-5,
        );
        Ok(())
    });
}

#[test]
fn activations_have_their_limits_at_infinity() {
    on_every_device(|| {
        for dtype in FLOATS {
            let x = blob([3], dtype, [-INF, INF, NAN]);
            for function in [Expr::gelu, Expr::gelu_tanh, Expr::silu] {
                let y = function(x.expr()).eval()?;
                assert_values(&y, [0.0, INF, NAN]);
                assert!(values(y)[0].is_sign_negative());
            }
            for slope in [Expr::gelu_grad, Expr::silu_grad] {
                assert_expr(slope(x.expr()), [0.0, 1.0, NAN]);
            }
        }
        Ok(())
    });
}

#[test]
fn a_mean_does_not_overflow() {
    on_every_device(|| {
        for (dtype, large) in [(F32, 3e38), (BF16, 2f64.powi(127)), (F64, 1.5e308)] {
            for len in [3, 100_000] {
                let x = filled([len, 2], dtype, large);
                assert_relative(x.expr().reduce_all(Mean), large, 1e-5);
                assert_relative(x.expr().reduce(Mean, &[0]).reduce_all(Max), large, 1e-5);
                assert_relative(x.expr().reduce(Mean, &[1]).reduce_all(Min), large, 1e-5);
            }
        }
        assert_expr(blob([2, 2], F32, [INF, 1.0, INF, -INF]).expr().reduce(Mean, &[1]), [INF, NAN]);
        Ok(())
    });
}

#[test]
fn a_16_bit_float_equals_the_scalar_that_it_was_made_from() {
    on_every_device(|| {
        for dtype in [F16, BF16] {
            let x = blob([3], dtype, [0.1, 0.09, 0.11]);
            assert_expr(x.expr().eq(0.1), [1, 0, 0]);
            assert_expr(x.expr().ne(0.1), [0, 1, 1]);
            assert_expr(x.expr().le(0.1) & x.expr().ge(0.1), [1, 0, 0]);
            assert_expr(Expr::from(0.1).lt(&x), [0, 0, 1]);
            assert_expr(x.expr().abs().eq(0.1), [1, 0, 0]);
        }
        assert_expr(blob([2], F16, [65504.0, INF]).expr().lt(1e9), [1, 0]);
        Ok(())
    });
}

#[test]
fn integers_compare_with_any_scalar() {
    on_every_device(|| {
        let x = blob([3], U8, [0, 7, 255]);
        assert_expr(x.expr().lt(256), [1, 1, 1]);
        assert_expr(x.expr().gt(-1), [1, 1, 1]);
        assert_expr(x.expr().eq(263), [0, 0, 0]);
        assert_expr(x.expr().ne(NAN), [1, 1, 1]);
        assert_expr(x.expr().ge(6.5), [0, 1, 1]);
        assert_expr(Expr::from(7.5).gt(&x), [1, 1, 0]);
        assert_expr(x.expr().clamp(0, 4550), [0, 7, 255]);
        assert_expr(x.expr().clamp(-INF, 9), [0, 7, 9]);
        // The result, 256, does not fit a `u8`.
        assert_error(x.expr().maximum(256).eval(), Argument, &["256"]);
        Ok(())
    });
}

#[test]
fn arithmetic_on_scalars_counts_as_one_scalar_beside_integers() {
    on_every_device(|| {
        let x = m(I32);
        assert_error((&x * 0.5).eval(), Argument, &["0.5", "i32"]);
        assert_error((&x * (Expr::from(1.0) / 2.0)).eval(), Argument, &["0.5", "i32"]);
        assert_expr(&x * (Expr::from(0.5) * 4.0), [2, 4, 6, 8, 10, 12]);
        assert_expr(&m(U8) + (Expr::from(300) - 299), 2..=7);
        Ok(())
    });
}

#[test]
fn a_small_update_by_a_long_product_is_not_lost() {
    on_every_device(|| {
        for [m, n] in [[1, 1], [1, 70], [70, 1], [9, 40], [100, 100]] {
            let (a, b) = (filled([m, 4096], F32, 1), filled([4096, n], F32, 1));
            let [mut updated, mut added] = [(); 2].map(|()| filled([m, n], F32, 1));
            let expected = values((&dot(&a, &b).eval()? * 2e-10 + 1).eval()?);
            assert!(expected[0] > 1.0);
            update(&mut updated, |u| u + dot(&a, &b) * 2e-10)?;
            gemm(2e-10, 1, &a, &b, &mut added)?;
            [updated, added].into_iter().for_each(|it| assert_values(it, expected.clone()));
        }
        Ok(())
    });
}

#[test]
fn a_product_over_20_million_terms_does_not_drift() -> Result<()> {
    const DEPTH: usize = 20_000_000;
    let (tenth, mut ones) = (Blob::full([1, 1], 0.1f32)?, Blob::full([DEPTH, 1], 1f32)?);
    let a = tenth.view().broadcast([2, DEPTH])?;
    for is_kept in [false, true] {
        ones.keep_packed(is_kept);
        on(&Device::cpu(), 2, || {
            assert_relative(dot(a.clone(), &ones).reduce_all(Max), 2e6, 1e-5);
            Ok(())
        });
    }
    Ok(())
}
