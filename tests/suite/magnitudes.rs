//! Results that are right for huge, tiny and constant values, wherever the result itself is in range.

use blobmath::{DType::*, nn::*, *};

use crate::common::*;

/// Returns magnitudes whose squares overflow or underflow, and ordinary ones.
fn sizes(dtype: DType) -> &'static [f64] {
    match dtype {
        F64 => &[1.0, 1e25, 1e160, 3e307, 1e-160, 1e-300],
        _ => &[1.0, 1e19, 1e25, 6e37, 1e-19, 1e-25, 1e-36],
    }
}

#[test]
fn norms_and_their_gradients() {
    for_floats(|dtype| {
        for &size in sizes(dtype) {
            let x = blob([2], dtype, [3.0 * size, -4.0 * size]);
            assert_close((x.norm(.., 2) / size).eval()?, [5], 1e-5);
            assert_close(x.norm(.., 2).grad(&x).eval()?, [0.6, -0.8], 1e-6);
            assert_close((x.norm(.., 3) / size).eval()?, [91f64.cbrt()], 1e-5);
            assert_close((x.norm(.., -2) / size).eval()?, [2.4], 1e-5);
        }
        let special = blob([4, 2], dtype, [0.0, 0.0, INF, 1.0, NAN, INF, 0.0, -2.0]);
        assert_expr(special.norm(1, 2), [0.0, INF, NAN, 2.0]);
        assert_expr(special.norm(1, 4), [0.0, INF, NAN, 2.0]);
        Ok(())
    });
}

#[test]
fn each_row_or_column_of_a_long_reduction_gets_its_own_scale() {
    for_floats(|dtype| {
        let sizes = blob([3, 1], dtype, [sizes(dtype)[2], 1.0, sizes(dtype)[5]]);
        let unit = noise([3, 20_000], dtype);
        let x = (&unit * &sizes).eval()?;
        let expected = values(unit.norm(1, 2).eval()?);
        assert_close((x.norm(keepdims(1), 2) / &sizes).eval()?, expected.clone(), 1e-3);
        assert_close((x.t().to_blob()?.norm(keepdims(0), 2) / sizes.t()).eval()?, expected, 1e-3);
        assert_close(
            (x.std(keepdims(1), 1) / &sizes).eval()?,
            values(unit.std(1, 1).eval()?),
            1e-5,
        );
        Ok(())
    });
}

#[test]
fn deviations_and_variances() {
    for_floats(|dtype| {
        for &size in sizes(dtype) {
            let x = blob([3], dtype, [1.0, 3.0, 5.0].map(|it| it * size));
            assert_close((x.std(0, 1) / size).eval()?, [2], 1e-6);
            assert_close(x.std(0, 1).grad(&x).eval()?, [-0.5, 0.0, 0.5], 1e-6);
            let constant = filled([147], dtype, std::f64::consts::PI * size);
            assert_expr(stack(0, [constant.std(0, 1), constant.var(0, 0)]), [0, 0]);
        }
        Ok(())
    });
    on_every_device(|| {
        // In `outlier`, the first element's square overflows. In `wide`, the difference from the mean overflows.
        let outlier = (range(0, 1000, 1, 1).eq(0).cast(F32) * 1e20).eval()?;
        assert_close((outlier.var(0, 1) / 1e37).eval()?, [1], 1e-5);
        let wide = blob([4], F32, [-3e38, 3e38, 3e38, 3e38]);
        assert_close((wide.std(0, 1) / 3e38).eval()?, [1], 1e-6);
        assert_values(blob([2], F16, [3e4, 4e4]).norm(0, 2).eval()?, [49984]);
        Ok(())
    });
}

#[test]
fn batch_and_group_norm_give_zeros_for_constants() {
    on_every_device(|| {
        for (dtype, value) in
            [(F32, 31415.93), (F32, -3.3e38), (F32, 0.1), (F64, 1e200), (BF16, 1e30)]
        {
            let x = filled([3, 4, 7, 7], dtype, value);
            for y in [x.batch_norm(1e-5), x.group_norm(2, 1e-5)] {
                assert_expr(y.abs().max(..), [0]);
            }
        }
        Ok(())
    });
}

#[test]
fn batch_and_group_norm_keep_their_digits_at_any_mean_and_size() {
    for_floats(|dtype| {
        let (unit, dy) = ((&noise([3, 4, 5], dtype) * 8).round().eval()?, noise([3, 4, 5], dtype));
        let norms: [fn(Expr) -> Expr; 2] = [|x| x.batch_norm(0.0), |x| x.group_norm(2, 0.0)];
        let both = |norm: fn(Expr) -> Expr, x: &Blob, size: f64| {
            eval_all([norm(x.expr()), (norm(x.expr()) * &dy).sum(..).grad(x) * size])
        };
        for norm in norms {
            let expected = both(norm, &unit, 1.0)?.map(values);
            let scaled = sizes(dtype).iter().map(|&size| (size / 2.0, 0.0));
            for (size, mean) in scaled.chain([(1.0, 8e6), (0.25, -3e6)]) {
                let got = both(norm, &(&unit * size + mean).eval()?, size)?;
                assert_close(&got[0], expected[0].clone(), 1e-5);
                assert_close(&got[1], expected[1].clone(), 1e-5);
            }
        }
        Ok(())
    });
    on_every_device(|| {
        for pair in [[-3e25, 5e25], [-3.4e38, 3.4e38]] {
            assert_close(blob([2, 1], F32, pair).batch_norm(1e-5).eval()?, [-1, 1], 1e-6);
            assert_close(blob([1, 2], F32, pair).group_norm(1, 1e-5).eval()?, [-1, 1], 1e-6);
        }
        let mut norm = BatchNorm::new(1)?;
        [norm.running_mean, norm.running_var, norm.bias] =
            [31415.93, 0.0, 0.25].map(|it| filled([1], F32, it));
        norm.set_training(false);
        assert_expr(norm.forward(filled([2, 1], F32, 31415.93)), [0.25; 2]);
        Ok(())
    });
}

/// A convolution that the CPU does by Winograd's method, and both its gradients.
fn convolved(x: &Blob, w: &Blob, dy: &Blob) -> Result<[Blob; 3]> {
    let y = x.conv(w, Slide::new().padding(1));
    let loss = y.clone().sum(..).with_grad([y.clone()], |_| [dy.expr()]);
    eval_all([y, loss.grad(x), loss.grad(w)])
}

#[test]
fn a_convolution_keeps_infinities() {
    for_floats(|dtype| {
        let [ones, infinite] = [1.0, INF].map(|value| filled([2, 16, 7, 6], dtype, value));
        let w = filled([16, 16, 3, 3], dtype, 1);
        let [y, _, dw] = convolved(&infinite, &w, &ones)?;
        let [_, dx, _] = convolved(&ones, &w, &infinite)?;
        for result in [y, dw, dx] {
            assert_expr(result.eq(INF).all(..), [1]);
        }
        Ok(())
    });
}

#[test]
fn a_convolution_of_operands_that_are_not_negative_is_not_negative() {
    for_floats(|dtype| {
        for sparsity in [0.5, 0.9, 0.99] {
            let sparse = |shape| (noise(shape, dtype).abs() - sparsity).relu().pow(3).eval();
            let (x, dy) = (sparse([2, 16, 9, 8])?, sparse([2, 16, 9, 8])?);
            for result in convolved(&x, &(&noise([16, 16, 3, 3], dtype) - 0.4).relu().eval()?, &dy)?
            {
                assert!(result.min(..).item()? >= 0.0);
            }
        }
        Ok(())
    });
}

#[test]
fn a_weight_of_0_hides_a_huge_pixel() {
    on_every_device(|| {
        let (x, mut w) = (noise([1, 16, 8, 8], F32), noise([16, 16, 3, 3], F32));
        assign(&mut w.slice_mut(3, 2..)?, 0)?;
        let expected = x.conv(&w, Slide::new()).slice(3, ..3).eval()?;
        for huge in [1e8, 1e30] {
            // Only the last column of the window reaches column 4 from the first three positions.
            let mut x = x.clone();
            assign(&mut x.slice_mut(3, 4..)?, huge)?;
            assert_close(x.conv(&w, Slide::new()).slice(3, ..3).eval()?, values(&expected), 1e-4);
        }
        Ok(())
    });
}

#[test]
fn item_never_rounds() {
    on_every_device(|| {
        let odd = Blob::full([], (1i64 << 53) + 1)?;
        assert_error(odd.item(), ErrorKind::DType, &["9007199254740993", "item_as::<i64>"]);
        assert_error(
            Blob::full([], u64::MAX)?.expr().item(),
            ErrorKind::DType,
            &["item_as::<u64>"],
        );
        assert_error(Blob::full([], i64::MAX)?.item(), ErrorKind::DType, &["exactly"]);
        assert_eq!(
            (odd.item_as::<i64>()?, (&odd + 1).item()?),
            ((1 << 53) + 1, 2f64.powi(53) + 2.0)
        );
        assert_error(odd.item_as::<i32>(), ErrorKind::DType, &["item_as", "i64"]);
        Ok(())
    });
}
