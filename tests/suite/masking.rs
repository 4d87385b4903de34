//! What is masked, ignored or weighted by 0 reaches no result and no gradient, whatever it holds.

use blobmath::{DType::*, *};

use crate::common::*;

#[test]
fn attention_ignores_a_masked_value() {
    for_floats(|dtype| {
        let (q, k) = (filled([1, 2], dtype, 0), filled([3, 2], dtype, 1));
        let v = blob([3, 2], dtype, [1.0, 2.0, 3.0, 6.0, NAN, INF]);
        assert_expr(q.attention(&k, &v, Attend::new().mask(&[true, true, false])), [2, 4]);
        assert_expr(
            q.attention(&k, &v, Attend::new().mask(blob([3], dtype, [0.0, 0.0, -INF]))),
            [2, 4],
        );
        let v = blob([4, 2], dtype, [1.0, 2.0, 3.0, 6.0, 5.0, INF, -INF, -INF]);
        let k = filled([4, 2], dtype, 0);
        assert_close(
            k.attention(&k, &v, Attend::new().causal()).eval()?,
            [1.0, 2.0, 2.0, 4.0, 3.0, INF, -INF, NAN],
            1e-6,
        );
        Ok(())
    });
}

/// The padded positions hold rubbish as queries, keys and values. No query sees them, and the loss skips them.
#[test]
fn padding_changes_no_bit_of_attention_or_its_gradients() {
    on_every_device(|| {
        for (dtype, queries, keys, width) in
            [(F32, 70, 70, 16), (F32, 2, 200, 16), (F64, 5, 9, 3), (BF16, 9, 9, 8)]
        {
            let is_real = |len: usize| range(0, len as i32, 1, 1).remainder(3).ne(1);
            let clean = [[2, queries, width], [1, keys, width], [1, keys, width]]
                .map(|it| noise(it, dtype));
            let bias = is_real(keys).select(noise([keys], dtype), -INF).eval()?;
            let run = |rubbish: f64, is_additive: bool| {
                let [q, k, v] = clean
                    .each_ref()
                    .map(|it| is_real(it.shape()[1]).unsqueeze(1).select(it, rubbish));
                let mask = if is_additive { bias.expr() } else { is_real(keys) };
                let y = q.clone().attention(&k, &v, Attend::new().mask(mask).causal());
                let y = is_real(queries).unsqueeze(1).select(y, 0);
                let loss = y.clone().square().sum(..);
                let of_bias = is_additive.then(|| loss.grad(&bias));
                let all = [y, loss.grad(q), loss.grad(k), loss.grad(v)].into_iter().chain(of_bias);
                Ok::<_, Error>(Vec::from_iter(
                    eval_all(Vec::from_iter(all))?.into_iter().map(values),
                ))
            };
            for is_additive in [false, true] {
                let expected = run(0.5, is_additive)?;
                for rubbish in [NAN, INF, -INF] {
                    assert!(
                        run(rubbish, is_additive)? == expected,
                        "{dtype} {rubbish} {is_additive}"
                    );
                }
            }
        }
        Ok(())
    });
}

#[test]
fn losses_skip_what_does_not_count() {
    for_floats(|dtype| {
        let logits = blob([4], dtype, [-INF, 0.0, INF, 0.0]);
        let loss = logits.binary_cross_entropy_with_logits(&[0, 1, 1, 0]);
        assert_close(loss.clone().eval()?, [0.34657], 1e-5);
        assert_expr(loss.grad(&logits) * 8, [0, -1, 0, 1]);

        for rubbish in [-INF, INF, NAN] {
            let logits = blob([2, 2], dtype, [0.0, 0.0, rubbish, rubbish]);
            for labels in [
                Labels::new(&[0, -1]).ignore(-1),
                Labels::new(&[0, -1]).ignore(-1).weights(&[2.0, 3.0]),
                Labels::new(&[0, 1]).weights(&[2.0, 0.0]),
            ] {
                let loss = logits.cross_entropy(1, labels);
                assert_close(loss.clone().eval()?, [2f64.ln()], 1e-6);
                assert_close(loss.grad(&logits).eval()?, [-0.5, 0.5, 0.0, 0.0], 1e-6);
            }
        }
        Ok(())
    });
}

#[test]
fn interpolation_leaves_out_a_neighbour_whose_share_is_0() {
    for_floats(|dtype| {
        let x = blob([1, 1, 3], dtype, [3.0, 5.0, INF]);
        // A stored image, a computed image and a batch of many narrow images each take a different kernel.
        for x in [x.expr(), &x * 1, x.expr().broadcast([20, 1, 3]).eval()?.into()] {
            let y = x.clone().interpolate([5], Resize::BilinearCorners);
            assert_expr(y.index(0, 0), [3.0, 4.0, 5.0, INF, INF]);
        }
        let column = x.reshape([1, 1, 3, 1])?;
        assert_expr(column.interpolate([5, 1], Resize::BilinearCorners), [3.0, 4.0, 5.0, INF, INF]);
        assert_expr(
            blob([1, 1, 2], dtype, [1.0, NAN]).interpolate([4], Resize::Bilinear),
            [1.0, NAN, NAN, NAN],
        );
        Ok(())
    });
}

#[test]
fn an_upstream_gradient_of_0_gives_0_whatever_the_slope() {
    #[rustfmt::skip]
    let steps: &[fn(Expr) -> Expr] = &[
        |x| x.abs(), |x| x.square(), |x| x.sqrt(), |x| x.rsqrt(), |x| x.recip(), |x| x.exp(), |x| x.expm1(),
        |x| x.log(), |x| x.log1p(), |x| x.log2(), |x| x.log10(), |x| x.erf(), |x| x.sin(), |x| x.cos(), |x| x.tan(),
        |x| x.asin(), |x| x.acos(), |x| x.atan(), |x| x.sinh(), |x| x.cosh(), |x| x.asinh(), |x| x.acosh(),
        |x| x.atanh(), |x| x.tanh(), |x| x.stanh(), |x| x.sigmoid(), |x| x.relu(), |x| x.softplus(), |x| x.gelu(),
        |x| x.gelu_tanh(), |x| x.silu(), |x| x.gelu_grad(), |x| x.silu_grad(), |x| x.tanh_grad(),
        |x| &x * &x, |x| &x / &x, |x| &x * INF, |x| &x / 0.0, |x| x.clone().pow(x), |x| x.pow(0.5),
        |x| x.clone().hypot(x), |x| x.clone().atan2(x), |x| x.clone().logaddexp(x), |x| x.clone().remainder(x),
        |x| x.clone().copysign(x), |x| x.clone().maximum(x),
        |x| x.softmax(1), |x| x.log_softmax(1), |x| x.layer_norm(0.0), |x| x.rms_norm(0.0), |x| x.group_norm(1, 0.0),
        |x| x.t().batch_norm(0.0).t(), |x| x.cumprod(1), |x| x.prod(keepdims(1)), |x| x.logsumexp(keepdims(1)),
        |x| x.std(keepdims(1), 1), |x| x.var(keepdims(1), 1), |x| x.norm(keepdims(1), 2), |x| x.norm(keepdims(1), 3),
        |x| x.max(keepdims(1)), |x| x.cross_entropy(1, &[0; 7]),
    ];
    on_every_device(|| {
        let x = blob([7, 1], F32, [NAN, INF, -INF, 0.0, -1.0, 1e30, 100.0]);
        let (x, is_taken) = (x.expr().broadcast([7, 2]).eval()?, filled([], Bool, 0));
        for (index, step) in steps.iter().enumerate() {
            let gradient = is_taken.select(step(x.expr()), 1).sum(..).grad(&x).eval()?;
            assert!(values(&gradient) == [0.0; 14], "step {index} gives {gradient:?}");
        }
        Ok(())
    });
}

#[test]
fn a_branch_or_a_row_that_does_not_count_leaves_the_rest_right() {
    for_floats(|dtype| {
        let x = blob([2], dtype, [1000, 0]);
        assert_expr(x.gt(0).select(&x, x.expm1()).sum(..).grad(&x), [1, 1]);
        assert_expr((&x * blob([2], dtype, [0, 0])).sqrt().sum(..).grad(&x), [0, 0]);

        let x = blob([2, 2], dtype, [-INF, -INF, 0.0, 0.0]);
        assert_close(x.logsumexp(1).logsumexp(0).grad(&x).eval()?, [0.0, 0.0, 0.5, 0.5], 1e-6);
        let sums = x.index(1, 0)?.logaddexp(x.index(1, 1)?);
        assert_close(sums.clone().logsumexp(0).grad(&x).eval()?, [0.0, 0.0, 0.5, 0.5], 1e-6);
        assert_expr(sums.sum(..).grad(&x), [0.5; 4]);

        // The entropy of a softmax is infinitely steep at a probability of 0.
        let x = blob([3], dtype, [0.0, 0.0, -INF]);
        assert_close(x.softmax(0).sqrt().sum(..).grad(&x).eval()?, [0, 0, 0], 1e-6);

        let (zero, x) = (filled([], dtype, 0), filled([], dtype, 2));
        assert_expr(zero.pow(&x).grad(&x).grad(&x), [0]);
        // An upstream gradient that happens to be 0 still has a gradient of its own.
        assert_expr(zero.sin().square().grad(&zero).grad(&zero), [2]);
        assert_expr((&zero + 1).log().square().grad(&zero).grad(&zero), [2]);
        Ok(())
    });
}

#[test]
fn gradients_pass_through_selections_whose_size_depends_on_the_data() {
    for_floats(|dtype| {
        let x = blob([2], dtype, [1, 2]);
        assert_expr((x.masked_select(x.gt(1))?.sum(..) + x.sum(..)).grad(&x), [1, 2]);
        assert_expr((x.masked_select(x.gt(9))?.sum(..) + x.sum(..)).grad(&x), [1, 1]);
        assert_expr((x.square().repeat_each(0, &[0, 3])?.sum(..) + x.sum(..)).grad(&x), [1, 13]);
        Ok(())
    });
}

#[test]
fn the_t_of_a_batch_is_refused_beside_a_batch() -> Result<()> {
    let (q, k) = (noise([4, 1, 8], F32), noise([4, 1, 8], F32));
    let mut flagged = k.clone();
    flagged.set_transposed(true);
    for turned in [
        k.t().expr(),
        k.expr().t(),
        (&k * 2).t(),
        k.t() * 0.5,
        flagged.expr(),
        flagged.clone().into(),
    ] {
        assert_error(dot(&q, &turned).eval(), ErrorKind::Shape, &["swap_axes", file!()]);
        assert_error((q.swap_axes(1, 2)? + &turned).eval(), ErrorKind::Shape, &["swap_axes"]);
        assert_eq!(dot(q.reshape([4, 8])?, turned).eval()?.shape(), [4, 4]);
    }
    assert_error(
        dot(noise([4, 3, 8], F32), noise([4, 3, 8], F32).t()).eval(),
        ErrorKind::Shape,
        &["swap_axes"],
    );
    assert_error(batch_gemm(1, 0, &q, k.t(), &mut [0f32; 16]), ErrorKind::Shape, &["swap_axes"]);
    let mut across = Blob::zeros([4, 4], F32)?;
    gemm(1, 0, &q, k.t(), &mut across)?;
    assert_close(dot(&q, k.swap_axes(-1, -2)?).eval()?, values(across.diagonal(0).eval()?), 1e-6);
    Ok(())
}
