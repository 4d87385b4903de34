use blobmath::{DType::*, ErrorKind::*, Reducer::*, *};

use crate::common::*;

#[test]
fn operands_broadcast_as_in_numpy() {
    for_floats(|dtype| {
        let (column, row) = (blob([2, 1], dtype, [10, 20]), blob([3], dtype, 1..=3));
        assert_expr(&column + &row, [11, 12, 13, 21, 22, 23]);
        assert_expr((100 - &m(dtype)).t(), [99, 96, 98, 95, 97, 94]);
        assert_expr((&column * &row).t().reshape([6]) + 1, [11, 21, 21, 41, 31, 61]);
        let (mut matrix, mut sums) = (m(dtype), Blob::zeros([2], dtype)?);
        assign(&mut sums, matrix.expr().reduce(Sum, &[1]))?;
        assert_values(sums, [6, 15]);
        assign(&mut matrix, &row)?;
        assert_values(&matrix, [1, 2, 3, 1, 2, 3]);
        assert_refused(&mut matrix, |to| assign(to, m(dtype).t()), Shape, &["(3,2)", "(2,3)"]);
        Ok(())
    });
}

#[test]
fn an_error_names_the_step_and_its_operands() {
    let x = m(F32);
    assert_error((&x * 2 + x.t()).exp().eval(), Shape, &["eval: add:", "(2,3) and (3,2)"]);
    assert_error(dot(&x, &x).relu().shape(), Shape, &["dot: a is (2,3) and b is (2,3)"]);
    assert_error(x.expr().maximum(m(U8)).item(), DType, &["maximum:", "f32 and u8"]);
    assert_error(x.expr().reshape([4]).eval(), Shape, &["reshape:", "(2,3)", "(4,)"]);
    assert_error(x.expr().layer_norm(-1.0).eval(), Argument, &["layer_norm:", "eps"]);
    assert_error(dot(&x, 2.0).eval(), Shape, &["dot:", "rank 1"]);
}

#[test]
fn dot_is_numpys_matmul() {
    for_floats(|dtype| {
        let (x, two, three) = (m(dtype), blob([2], dtype, [1, 2]), filled([3], dtype, 1));
        let stack = blob([2, 3, 1], dtype, 1..=6);
        for (product, shape, expected) in [
            (dot(&three, &three), &[][..], &[3][..]),
            (dot(&x, &three), &[2], &[6, 15]),
            (dot(&two, &x) + &three, &[3], &[10, 13, 16]),
            (dot(&three, &stack), &[2, 1], &[6, 15]),
            (dot(&x, &stack), &[2, 2, 1], &[14, 32, 32, 77]),
            (dot(two.reshape([2, 1])?, two.reshape([1, 2])?), &[2, 2], &[1, 2, 2, 4]),
            (dot(dot(&x, x.t()), &two) - dot(&x, &three), &[2], &[72, 171]),
        ] {
            assert_eq!(product.shape()?[..], *shape);
            assert_expr(product, expected.iter().copied());
        }
        Ok(())
    });
}

#[test]
fn update_sees_the_destination_as_it_was() {
    for_floats(|dtype| {
        let old = blob([40, 40], dtype, (0..1600).map(|i| i % 7 - 3));
        let formulas: [fn(Expr) -> Expr; 8] = [
            |x| x.t(),
            |x| x.clone() - x.t() * 2,
            |x| x.clone() - x.reduce(Max, &[0]),
            |x| x.reduce_all(Sum),
            |x| dot(x.clone(), x),
            |x| x.clone() + dot(x.clone().t(), x).relu(),
            |x| x.t().softmax(0),
            |x| x.clone().reshape([4, 400]).t().reshape([40, 40]) * x,
        ];
        for formula in formulas {
            let (mut updated, mut assigned) = (old.clone(), old.clone());
            update(&mut updated, formula)?;
            assign(&mut assigned, formula(old.expr()))?;
            assert_close(updated, values(assigned), 1e-6);
        }
        let mut square = blob([2, 2], dtype, 1..=4);
        update(&mut square, |x| dot(x.clone().t(), x))?;
        assert_values(square, [10, 14, 14, 20]);
        Ok(())
    });
}

#[test]
fn a_closures_argument_cannot_escape() {
    on_every_device(|| {
        let (mut x, mut escaped) = (m(F32), None);
        update(&mut x, |x| {
            assert_error(x.clone().eval(), Argument, &["closure"]);
            assert_eq!(x.shape().unwrap(), [2, 3]);
            escaped = Some(x.clone());
            x
        })?;
        let escaped = escaped.unwrap();
        assert_refused(&mut x, |x| assign(x, escaped.clone()), Argument, &["closure"]);
        assert_refused(&mut x, |x| update(x, |x| x + escaped), Argument, &["closure"]);
        Ok(())
    });
}

#[test]
fn nan_propagates_through_extremes() {
    for_floats(|dtype| {
        let (x, y) = (blob([3], dtype, [NAN, -1.0, 5.0]), blob([3], dtype, [0.0, NAN, 2.0]));
        assert_expr(x.expr().maximum(&y), [NAN, NAN, 5.0]);
        assert_expr(x.expr().minimum(&y), [NAN, NAN, 2.0]);
        assert_expr(x.expr().clamp(0, 4), [NAN, 0.0, 4.0]);
        assert_expr(x.expr().clamp(&y, 9), [NAN, NAN, 5.0]);
        assert_expr(x.expr().relu(), [NAN, 0.0, 5.0]);
        Ok(())
    });
}

#[test]
fn activations_have_their_stated_forms() {
    for_floats(|dtype| {
        let x = blob([4], dtype, [-1.5, 0.0, 0.5, 2.5]);
        let stanh = values(&x).into_iter().map(|x| 1.7159047 * (0.66666667 * x).tanh());
        assert_close(x.expr().stanh().eval()?, stanh, 1e-6);
        assert_expr(x.expr().round(), [-2, 0, 0, 2]);
        assert_expr(x.expr().relu_grad(), [0, 0, 1, 1]);
        assert_eq!(
            [x.expr().relu_grad().eval()?.dtype(), x.expr().le(0).eval()?.dtype()],
            [dtype, Bool]
        );
        assert_expr(blob([2], dtype, [1000, -1000]).expr().softplus(), [1000, 0]);
        Ok(())
    });
}

#[test]
fn each_slope_takes_the_output_or_the_input_as_stated() {
    on_every_device(|| {
        type Function = fn(Expr) -> Expr;
        let x = blob([4], F64, [-2.0, -0.3, 0.4, 3.0]);
        let pairs: [(Function, Function); 5] = [
            (|x| x.sigmoid(), |x| x.sigmoid().sigmoid_grad()),
            (|x| x.tanh(), |x| x.tanh().tanh_grad()),
            (|x| x.stanh(), |x| x.stanh().stanh_grad()),
            (|x| x.gelu(), |x| x.gelu_grad()),
            (|x| x.silu(), |x| x.silu_grad()),
        ];
        for (function, slope) in pairs {
            let measured = ((function(&x + 1e-6) - function(&x - 1e-6)) / 2e-6).eval()?;
            assert_close(slope(x.expr()).eval()?, values(measured), 1e-8);
        }
        Ok(())
    });
}

#[test]
fn a_borrow_ends_at_the_last_use_of_its_expression() -> Result<()> {
    let mut x = m(F32);
    let doubled = &x * 2;
    assert_eq!(doubled.shape()?, [2, 3]);
    zero(&mut x)?;
    assert_values(x, [0; 6]);
    Ok(())
}
