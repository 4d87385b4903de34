//! The memory and the work of long graphs. The benchmarks time them.

use blobmath::{DType::*, *};

use crate::common::*;

/// The most bytes that `value` takes beside its operands.
fn peak(value: Expr) -> Result<(u64, Blob)> {
    current::reset_stats()?;
    let (live, result) = (current::stats()?.bytes_live, value.eval()?);
    Ok((current::stats()?.bytes_peak - live, result))
}

const MATRIX: u64 = 128 * 128 * 4;

#[test]
fn the_parts_of_a_join_do_not_hold_their_intermediates() {
    on(&Device::cpu(), 1, || {
        let x = noise([128, 128], F32);
        let parts = || (0..100).map(|it| (dot(&x, &x) + it).softmax(1).max(..));
        let expected = Vec::from_iter(eval_all(Vec::from_iter(parts()))?.iter().flat_map(values));
        for joined in [stack(0, parts()), concat(0, parts().map(|it| it.unsqueeze(0))) * 1] {
            let (bytes, result) = peak(joined)?;
            assert!(bytes < 8 * MATRIX, "{bytes}");
            assert_eq!(values(result), expected);
        }
        Ok(())
    });
}

#[test]
fn a_recurrence_with_a_loss_at_each_step_holds_few_states() {
    on(&Device::cpu(), 1, || {
        let w = (&noise([128, 128], F32) / 8).eval()?;
        let (mut state, mut losses) = (w.expr(), Vec::new());
        for _ in 0..100 {
            state = dot(state, &w).tanh();
            losses.push(dot(&state, &w).log_softmax(1).mean(..));
        }
        let expected: f64 = eval_all(losses.clone())?.iter().flat_map(values).sum();
        let total = losses.iter().fold(Expr::from(0), |total, loss| total + loss);
        for total in [total, stack(0, losses).sum(..)] {
            let (bytes, result) = peak(total)?;
            assert!(bytes < 12 * MATRIX, "{bytes}");
            assert_close(result, [expected], 1e-2);
        }
        Ok(())
    });
}

#[test]
fn rounds_of_descent_in_one_expression_equal_single_steps() -> Result<()> {
    let start = blob([2], F64, [1, -2]);
    let round = |p: Expr<'static>| &p - p.clone().square().sum(..).grad(&p) * 0.001;
    assert_close(
        (0..1600).fold(Expr::from(start), |p, _| round(p)).eval()?,
        [1.0, -2.0].map(|it| it * 0.998f64.powi(1600)),
        1e-12,
    );
    Ok(())
}

#[test]
fn many_views_of_one_blob_each_get_their_gradient() -> Result<()> {
    let x = range(0.0, 60.0, 1.0, 1).reshape([3, 20]).eval()?;
    let rows = Vec::from_iter((0..3).map(|at| x.view().index(0, at).unwrap()));
    let columns = Vec::from_iter((0..20).map(|at| x.view().index(1, at).unwrap()));
    let windows = Vec::from_iter((0..18).map(|at| x.slice(1, at..at + 3).unwrap()));
    for used in [&rows, &columns, &vec![x.view()]] {
        let loss = used.iter().fold(Expr::from(0), |loss, view| loss + view.square().sum(..));
        for targets in [&rows, &columns, &windows] {
            let gradients = eval_all(Vec::from_iter(targets.iter().map(|it| loss.grad(it))))?;
            for (gradient, target) in gradients.iter().zip(targets) {
                assert_eq!(values(gradient), values((target * 2).eval()?));
            }
        }
    }
    let loss = columns[1..].iter().fold(Expr::from(0), |loss, view| loss + view.sum(..));
    assert_error(
        eval_all(Vec::from_iter(columns.iter().map(|it| loss.grad(it)))),
        ErrorKind::Argument,
        &["does not use"],
    );
    Ok(())
}
