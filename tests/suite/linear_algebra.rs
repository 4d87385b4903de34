//! The module `linalg`. Factorisations are checked against their defining properties, at sizes on both sides of the
//! kernels' block sizes.

use blobmath::{
    DType::*,
    linalg::{Factors::*, *},
    *,
};

use crate::common::*;

const SIDES: [usize; 12] = [0, 1, 2, 3, 4, 5, 13, 17, 40, 65, 150, 290];

fn mt<'a>(x: impl Into<Expr<'a>>) -> Expr<'a> {
    x.into().swap_axes(-1, -2)
}

fn definite(batch: usize, n: usize, dtype: DType) -> Result<Blob> {
    let x = noise([batch, n, n], dtype);
    (x.matmul(mt(&x)) / n + eye([n, n], dtype)).eval()
}

#[track_caller]
fn assert_near<'a>(got: Expr<'a>, wanted: impl Into<Expr<'a>>) {
    let (shape, tolerance) =
        (got.shape().unwrap(), if got.dtype().unwrap() == F32 { 1e-3 } else { 1e-11 });
    let gap = (got - wanted).norm(.., f64::INFINITY).item().unwrap();
    assert!(gap <= tolerance, "{shape} is off by {gap}");
}

#[track_caller]
fn assert_orthonormal(columns: Expr) {
    let (count, dtype) = (*columns.shape().unwrap().last().unwrap(), columns.dtype().unwrap());
    assert_near(mt(&columns).matmul(columns), eye([count; 2], dtype));
}

fn on_the_cpu(body: impl Fn(DType) -> Result<()>) {
    on(&Device::cpu(), 2, || [F32, F64].into_iter().try_for_each(body));
}

#[test]
fn square_systems_are_solved() {
    on_the_cpu(|dtype| {
        for n in SIDES {
            let (a, b) = (definite(2, n, dtype)?, noise([2, n, 37], dtype));
            let l = cholesky(a.tril(0) + noise([n, n], dtype).triu(1)).eval()?;
            assert_near(l.matmul(mt(&l)), &a);
            assert_near(l.triu(1), 0);
            assert_near(a.matmul(cholesky_solve(&l, &b)), &b);
            assert_near(a.triu(0).matmul(solve_triangular(&a, &b, Triangular::UPPER)), &b);
            // With its rows rolled, each step must pivot.
            let rolled = (a.roll(1, 1) + noise([n, n], dtype).expr() / (4 * n)).eval()?;
            assert_near(rolled.matmul(solve(&rolled, &b)), &b);
            assert_near(rolled.matmul(inv(&rolled)), eye([n, n], dtype));
            assert_near(mt(&rolled).matmul((solve(&rolled, &b) * b.detach()).sum(..).grad(&b)), &b);
            let [sign, log] = slogdet(a.roll(1, 1));
            assert_near(log / n.max(1), l.diagonal(0).log().sum(1) * 2 / n.max(1));
            assert_near(sign, if n > 0 && n % 2 == 0 { -1 } else { 1 });
        }
        Ok(())
    });
}

#[test]
fn orthogonal_factors_multiply_to_the_matrix() {
    let sizes = SIDES.map(|n| [n, n]).into_iter().chain([
        [0, 3],
        [3, 0],
        [1, 9],
        [9, 1],
        [7, 4],
        [40, 30],
        [200, 3],
        [70, 220],
        [260, 100],
    ]);
    on_the_cpu(|dtype| {
        for [m, n] in sizes.clone() {
            let (a, k) = (noise([1, m, n], dtype), m.min(n));
            for (factors, [left, right]) in [(Reduced, [k, k]), (Full, [m, n])] {
                let ([q, r], [u, s, vh]) =
                    (eval_all(qr(&a, factors))?, eval_all(svd(&a, factors))?);
                assert_eq!([q.shape()[2], u.shape()[2], vh.shape()[1]], [left, left, right]);
                [q.expr(), u.expr(), mt(&vh)].into_iter().for_each(assert_orthonormal);
                assert_near(q.matmul(r.triu(0)), &a);
                assert_near(r.tril(-1), 0);
                assert_near((u.expr().slice(2, ..k) * &s).matmul(vh.expr().slice(1, ..k)), &a);
                assert_near(svdvals(&a), s.sort(1, Order::Descending));
            }
            let square = a.expr().slice(1, ..k).slice(2, ..k);
            let [values, vectors] = eval_all(eigh(&square))?;
            assert_orthonormal(vectors.expr());
            assert_near((&vectors * &values).matmul(mt(&vectors)).tril(0), square.clone().tril(0));
            assert_near(eigvalsh(square), values.sort(1, Order::Ascending));
        }
        Ok(())
    });
}

#[test]
fn repeated_and_zero_values_converge() {
    on_the_cpu(|dtype| {
        for n in [3, 30, 140] {
            let steps = range(0, n as i32, 1, 1).remainder(3).cast(dtype).diag(0);
            let [q, _] = qr(noise([n, n], dtype), Full);
            let identity = eye([n, n], dtype);
            for a in [
                identity.clone(),
                identity.clone().zeros_like(),
                identity.ones_like() / n,
                q.clone().matmul(steps).matmul(mt(q)),
            ] {
                let a = a.eval()?;
                let ([values, vectors], [u, s, vh]) =
                    (eval_all(eigh(&a))?, eval_all(svd(&a, Reduced))?);
                [vectors.expr(), u.expr(), vh.expr()].into_iter().for_each(assert_orthonormal);
                assert_near((&vectors * &values).matmul(mt(&vectors)), &a);
                assert_near((&u * &s).matmul(&vh), &a);
            }
        }
        Ok(())
    });
}

#[test]
fn a_small_column_of_a_tall_matrix_is_kept() {
    on(&Device::cpu(), 1, || {
        let x = noise([100_000, 3], F32);
        let a = (x.expr().slice(1, ..1) + &x * &[0f32, 0.01, 0.01]).eval()?;
        let ([q, r], exact) = (qr(&a, Reduced), svdvals(a.cast(F64)));
        assert_near(q.matmul(r), &a);
        assert_near(svdvals(&a) / exact.cast(F32), 1);
        Ok(())
    });
}

#[test]
fn the_pseudoinverse_meets_its_four_conditions_at_any_rank() {
    on_the_cpu(|dtype| {
        for [m, rank, n] in [
            [9, 4, 4],
            [4, 4, 9],
            [8, 3, 6],
            [6, 3, 8],
            [5, 0, 5],
            [90, 20, 60],
            [0, 0, 3],
            [120, 70, 70],
        ] {
            let ([left, _], [right, _]) =
                (qr(noise([m, rank], dtype), Reduced), qr(noise([n, rank], dtype), Reduced));
            let (a, b) = (
                (left * (noise([rank], dtype).expr() + 2)).matmul(right.t()).eval()?,
                noise([m], dtype),
            );
            let p = pinv(&a, 1e-4).eval()?;
            assert_near(a.matmul(&p).matmul(&a), &a);
            assert_near(p.matmul(&a).matmul(&p), &p);
            assert_near(a.matmul(&p), a.matmul(&p).t());
            assert_near(p.matmul(&a), p.matmul(&a).t());
            assert_near(lstsq(&a, &b, 1e-4), p.matmul(&b));
            assert_eq!(matrix_rank(&a, 1e-4).item()?, rank as f64);
        }
        Ok(())
    });
}

#[test]
fn huge_and_tiny_matrices_keep_their_digits() {
    on_the_cpu(|dtype| {
        let (a, power) = (definite(1, 6, dtype)?, if dtype == F32 { 1e30 } else { 1e290 });
        for scale in [power, 1.0 / power] {
            let scaled = (&a * scale).eval()?;
            assert_near(svdvals(&scaled) / scale, svdvals(&a));
            assert_near(eigvalsh(&scaled) / scale, eigvalsh(&a));
            assert_near(qr(&scaled, Reduced)[1].clone() / scale, qr(&a, Reduced)[1].clone());
            assert_near(pinv(&scaled, None) * scale, inv(&a));
            assert_near(cholesky(&scaled) / f64::sqrt(scale), cholesky(&a));
        }
        assert_near(det(blob([4], dtype, [power, power, 1.0 / power, 1.0 / power]).diag(0)), 1);
        Ok(())
    });
}

#[test]
fn a_bad_matrix_is_named_and_nothing_is_written() {
    for_floats(|dtype| {
        for n in [2, 70] {
            let kept = blob([2, 3, 1, 1], dtype, [1, 1, 1, 1, 0, 0]);
            let a = (eye([n, n], dtype) * kept).eval()?;
            for (bad, reason) in [
                (cholesky(&a), "not positive definite"),
                (inv(&a), "singular"),
                (solve(&a, &a), "singular"),
                (solve_triangular(&a, &a, Triangular::LOWER), "singular"),
            ] {
                let mut result = filled([2, 3, n, n], dtype, 7);
                assert_error(
                    assign(&mut result, bad),
                    ErrorKind::Argument,
                    &["at [1, 1] of the batch", reason, "linear_algebra.rs"],
                );
                assert_near(result.expr(), 7);
            }
            assert_expr(det(&a), [1, 1, 1, 1, 0, 0]);
        }
        assert_error(inv(m(dtype)).eval(), ErrorKind::Shape, &["inv", "(2,3)", "square"]);
        assert_error(
            svd(noise([3], dtype), Full)[2].clone().eval(),
            ErrorKind::Shape,
            &["svd", "2 axes"],
        );
        assert_error(
            solve(eye([3, 3], dtype), m(dtype)).eval(),
            ErrorKind::Shape,
            &["(3,3)", "(2,3)"],
        );
        assert_error(det(eye([3, 3], I32)).eval(), ErrorKind::DType, &["i32"]);
        Ok(())
    });
}

#[test]
fn nan_and_infinity_stay_within_their_matrix() {
    on_the_cpu(|dtype| {
        for (n, bad) in
            [(3, f64::NAN), (3, f64::INFINITY), (140, f64::NAN), (140, f64::NEG_INFINITY)]
        {
            let a = definite(2, n, dtype)?.scatter_at([0, 1, 0], bad).eval()?;
            let ([_, r], [u, ..], [_, vectors]) = (qr(&a, Reduced), svd(&a, Full), eigh(&a));
            for result in [cholesky(&a), inv(&a), r, u, vectors, pinv(&a, None)] {
                assert_eq!(result.is_nan().any([1, 2]).to_vec::<bool>()?, [true, false]);
            }
        }
        Ok(())
    });
}

#[test]
fn gradients_have_their_limits_at_degenerate_matrices() {
    for_floats(|dtype| {
        let singular = blob([2, 2], dtype, [1, 2, 2, 4]);
        assert_close(det(&singular).grad(&singular).eval()?, [4, -2, -2, 1], 1e-5);
        let identity = eye([3, 3], dtype).eval()?;
        assert_near(eigh(&identity)[0].clone().sum(0).grad(&identity), &identity);
        assert_near(matrix_norm(&identity, MatrixNorm::Nuclear).grad(&identity), &identity);
        Ok(())
    });
}

#[test]
fn neither_threads_nor_the_batch_nor_the_precision_change_the_bits() {
    let all = |a: Expr| -> Result<Vec<_>> {
        let ([q, _], [u, ..], [_, vectors]) = (qr(&a, Reduced), svd(&a, Reduced), eigh(&a));
        let results = [
            cholesky(&a),
            cholesky(&a).sum(..).grad(&a),
            inv(&a),
            solve(&a, &a),
            pinv(&a, None),
            q,
            u,
            vectors,
        ];
        Ok(eval_all(results.map(|it| it.index(0, 0)))?.map(bits).into())
    };
    let a = on(&Device::cpu(), 1, || definite(3, 270, F32));
    let first = || a.expr().slice(0, ..1);
    let alone = on(&Device::cpu(), 1, || all(first()));
    assert!(on(&Device::cpu(), 2, || all(first())) == alone);
    assert!(on(&Device::cpu(), 2, || all(a.expr())) == alone);
    assert!(
        on(&Device::cpu(), 4, || current::with_precision(Precision::Bf16, || all(first())))
            == alone
    );
}

#[test]
fn narrow_floats_are_computed_in_f32() {
    on_every_device(|| {
        let a = definite(1, 20, BF16)?;
        assert_eq!(bits(inv(&a).eval()?), bits(inv(a.cast(F32)).cast(BF16).eval()?));
        Ok(())
    });
}

#[test]
fn on_a_gpu_the_transfers_are_counted() {
    on_gpus(|device| {
        on(device, 1, || {
            let a = definite(1, 8, F32)?;
            current::reset_stats()?;
            let result = (cholesky(&a * 2) + 1).eval()?;
            let stats = current::stats()?;
            assert_eq!((stats.bytes_downloaded, stats.bytes_uploaded), (256, 256));
            assert_near((&result - 1).matmul(mt(&result - 1)), &a * 2);
            Ok(())
        });
    });
}
