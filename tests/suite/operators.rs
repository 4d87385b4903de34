//! Special functions, statistics, indexing and losses that are composed of other operations. `tests/operators` checks
//! them all against PyTorch.

use blobmath::{DType::*, *};

use crate::common::*;

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

#[test]
fn special_functions_keep_their_digits() {
    type Row = (fn(Expr<'static>) -> Expr<'static>, [f64; 5], [f64; 5]);
    // The values are SciPy's.
    let rows: [Row; 4] = [
        (
            Expr::erfc,
            [-2.5, -0.125, 0.5, 3.0, 9.0],
            [
                1.999593047982555,
                1.1403162048013338,
                0.4795001221869535,
                2.2090496998585445e-05,
                4.137031746513811e-37,
            ],
        ),
        (
            Expr::erfinv,
            [-0.9990234375, -0.25, 9.313225746154785e-10, 0.75, 0.9999998807907104],
            [
                -2.3314677736219473,
                -0.2253120550121781,
                8.253631419062224e-10,
                0.8134198475976184,
                3.7439211627768,
            ],
        ),
        (
            Expr::lgamma,
            [-3.25, 9.5367431640625e-07, 1.0009765625, 2.5, 1000000.0],
            [
                -0.6231534513209985,
                13.8629430607239,
                -0.0005629031799912055,
                0.2846828704729192,
                12815504.569147611,
            ],
        ),
        (
            Expr::digamma,
            [-2.25, 0.0009765625, 1.0, 7.5, 1000000.0],
            [
                4.158583564657972,
                -1024.5756104293407,
                -0.5772156649015329,
                1.9467574842460866,
                13.81551005796419,
            ],
        ),
    ];
    for_floats(|dtype| {
        for (function, xs, wanted) in rows {
            let ratios = function(blob([5], dtype, xs).into()).cast(F64)
                / Blob::from_vec([5], wanted.into())?;
            assert_close(ratios.eval()?, [1; 5], if dtype == F32 { 3e-6 } else { 1e-14 });
        }
        let x = blob([5], dtype, [-INF, -1.0, 1.0, INF, NAN]);
        assert_expr(x.erfinv(), [NAN, -INF, INF, NAN, NAN]);
        assert_expr(x.lgamma(), [INF, INF, 0.0, INF, NAN]);
        assert_expr(x.erfc().round(), [2.0, 2.0, 0.0, 0.0, NAN]);
        assert_expr(x.zeros_like().xlogy(&x), [0.0, 0.0, 0.0, 0.0, NAN]);
        assert_expr(x.isclose(&x, 1.0, 1.0), [1, 1, 1, 1, 0]);
        let large = blob([4], dtype, [-INF, 1000.0, 1000.0, -INF]);
        assert_close(
            large.logcumsumexp(0).eval()?,
            [-INF, 1000.0, 1000.0 + 2f64.ln(), 1000.0 + 2f64.ln()],
            1e-4,
        );
        assert_close(large.elu(1.0).sum(0).grad(&large).eval()?, [0, 1, 1, 0], 0.0);
        assert_expr(x.nextafter(1.0).slice(0, 1..3).sum(0).grad(&x), [0, 1, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn statistics_treat_nan_and_edges_as_pytorch_does() {
    for_floats(|dtype| {
        let x = blob([2, 4], dtype, [4.0, 1.0, 3.0, 2.0, 0.0, NAN, 5.0, 1.0]);
        assert_expr(x.median(1), [2.0, NAN]);
        assert_expr(x.quantile(1, &[0.0, 0.5]), [1.0, NAN, 2.5, NAN]);
        let edges = blob([3], dtype, [1, 2, 4]);
        assert_expr(x.histogram(&edges), [2, 3]);
        assert_error(
            x.histogram(edges.flip(0)).eval(),
            ErrorKind::Argument,
            &["histogram", "must ascend"],
        );
        assert_error(x.quantile(1, 1.5).eval(), ErrorKind::Argument, &["1.5"]);
        assert_error(Expr::from(&[1, -1]).bincount(0), ErrorKind::Argument, &["negative"]);
        assert_expr(blob([2, 2], dtype, [1e6, 1e6 + 2.0, 3.0, 1.0]).cov(1), [2, -2, -2, 2]);
        Ok(())
    });
}

#[test]
fn indices_are_checked_one_axis_at_a_time() {
    on_every_device(|| {
        let x = m(I32);
        assert_expr(x.take_at([Expr::from(&[1, 0]).unsqueeze(1), (&[2, 0]).into()]), [6, 4, 3, 1]);
        assert_error(x.take_at([0, 3]).eval(), ErrorKind::Index, &["is 3, but must be in 0..3"]);
        assert_error(x.scatter_at([0, 3], 1).eval(), ErrorKind::Index, &["must be in 0..3"]);
        assert_error(
            x.masked_scatter(true, &[1, 2]).eval(),
            ErrorKind::Argument,
            &["fewer elements"],
        );
        assert_expr(
            x.searchsorted(Expr::from(&[2, 9, 2, 5]).reshape([2, 2]), Side::Right),
            [2, 3, 0, 2],
        );
        assert_expr(x.pad(1, [-2, 1], Pad::Reflect), [3, 2, 6, 5]);
        assert_error(x.pad(1, [-2, -2], Pad::Edge).eval(), ErrorKind::Shape, &["remove 4"]);
        Ok(())
    });
}

#[test]
fn scatters_reduce_integers_and_floats_alike() {
    on_every_device(|| {
        for dtype in [I8, I64, F16, F64] {
            let (x, given) = (blob([3], dtype, [2, 7, -4]), blob([4], dtype, [3, -5, 1, 1]));
            for (reducer, with_own, without) in [
                (Reducer::Sum, [6, 7, -8], [4, 7, -4]),
                (Reducer::Prod, [6, 7, 20], [3, 7, -5]),
                (Reducer::Min, [1, 7, -5], [1, 7, -5]),
                (Reducer::Max, [3, 7, 1], [3, 7, 1]),
            ] {
                assert_expr(x.scatter_reduce(0, &[0, 2, 0, 2], &given, reducer, true), with_own);
                assert_expr(x.scatter_reduce(0, &[0, 2, 0, 2], &given, reducer, false), without);
            }
            assert_expr(
                x.scatter_reduce(0, &[0, 2, 0, 2], &given, Reducer::Mean, false),
                [2, 7, -2],
            );
        }
        let table = blob([2, 1], F32, [-1, -3]);
        assert_expr(table.embedding_bag(&[1, 0, 1], &[0, 2, 2], Reducer::Max), [-1, 0, -3]);
        assert_error(
            table.embedding_bag(&[1, 0], &[1, 0], Reducer::Sum).eval(),
            ErrorKind::Argument,
            &["offsets"],
        );
        Ok(())
    });
}

#[test]
fn ctc_sums_over_all_paths() {
    for_floats(|dtype| {
        let logits = noise([5, 1, 3], dtype);
        let chances = values(logits.softmax(2).eval()?);
        for labels in [&[][..], &[2], &[1, 1], &[2, 1, 2], &[1, 1, 1, 1]] {
            let paths =
                (0..243usize).map(|number| [1, 3, 9, 27, 81].map(|place| number / place % 3));
            let spells = |path: &[usize; 5]| {
                path.chunk_by(|a, b| a == b)
                    .map(|run| run[0] as i32)
                    .filter(|&it| it != 0)
                    .eq(labels.iter().copied())
            };
            let total: f64 = paths
                .filter(spells)
                .map(|path| (0..5).map(|step| chances[3 * step + path[step]]).product::<f64>())
                .sum();
            let (row, count) =
                (blob([1, labels.len()], I32, labels.iter().copied()), [labels.len() as i64]);
            let loss = logits.ctc_loss(&[5], Transcripts::new(&row, &count).summed());
            assert_close(loss.clone().eval()?, [-total.ln()], 1e-5);
            assert!(values(loss.grad(&logits).eval()?).iter().all(|it| it.is_finite()));
        }
        let blank = Transcripts::new(Blob::full([1, 1], 0)?, &[1]);
        assert_error(logits.ctc_loss(&[5], blank).eval(), ErrorKind::Argument, &["blank"]);
        Ok(())
    });
}

#[test]
fn several_draws_have_the_right_frequencies() {
    on_every_device(|| {
        let logits = blob([4], F32, [0.5, 0.0, 0.3, 0.2]).log().broadcast([5000, 4]).eval()?;
        let shares = |drawn: Expr| (drawn.bincount(4)?.cast(F64) / 5000).eval();
        let mut drawn = Blob::zeros([5000, 2], I64)?;
        sample_with_replacement(&logits, &mut drawn)?;
        assert_close(shares(drawn.expr().index(1, 1))?, [0.5, 0.0, 0.3, 0.2], 0.025);
        assert_close(drawn.diff(1).eq(0).cast(F64).mean(..).eval()?, [0.38], 0.025);

        sample_without_replacement(&logits, &mut drawn)?;
        assert_close(shares(drawn.expr().index(1, 0))?, [0.5, 0.0, 0.3, 0.2], 0.025);
        assert_close(shares(drawn.expr().index(1, 1))?, [0.339, 0.0, 0.375, 0.286], 0.025);
        assert_expr(drawn.diff(1).ne(0).all(..), [1]);

        let state = current::rng_state()?;
        assert_error(
            sample_without_replacement(logits.index(0, 0)?, &mut [0i64; 4]),
            ErrorKind::Argument,
            &["fewer logits"],
        );
        assert_eq!(current::rng_state()?, state);
        Ok(())
    });
}
