//! What `grad` recognises, refuses and costs. `slopes.rs` checks the rules themselves.

use blobmath::{DType::*, *};
use proptest::{collection::vec, prelude::*};

use crate::{common::*, properties::for_all};

fn vector(values: &[f64]) -> Blob {
    blob([values.len()], F64, values.iter().copied())
}

#[test]
fn zeros_kinks_and_ties_have_pytorchs_gradients() {
    on_every_device(|| {
        let x = vector(&[3.0, 0.0, 5.0]);
        assert_expr(x.prod(..).grad(&x), [0, 15, 0]);

        let (a, b) = (vector(&[0.0, 0.0, 3.0]), vector(&[2.0, 0.0, 2.0]));
        assert_close(a.pow(&b).sum(..).grad(&a).eval()?, [0, 0, 6], 1e-12);
        assert_close(a.pow(&b).sum(..).grad(&b).eval()?, [0.0, 0.0, 9.8875], 1e-4);

        let x = vector(&[1.0, 2.0, 4.0]);
        assert_close(
            x.layer_norm(1e-12).index(0, 0).grad(&x).eval()?,
            [0.22908, -0.34362, 0.11454],
            1e-5,
        );

        let (x, nan) = (vector(&[1.0, 2.0]), vector(&[f64::NAN, 3.0]));
        assert_expr(
            Expr::from(&[true, false]).select(&x, &nan).square().sum(..).grad(&nan),
            [0, 6],
        );

        let (x, zero) = (vector(&[0.0, 2.0, 2.0]), vector(&[0.0; 3]));
        assert_expr(x.max(..).grad(&x), [0.0, 0.5, 0.5]);
        assert_expr(x.maximum(2).sum(..).grad(&x), [0.0, 0.5, 0.5]);
        assert_expr(x.clamp(0, 3).sum(..).grad(&x), [0, 1, 1]);
        let high = vector(&[0.0, 2.0, 1.0]);
        let clamped = x.clamp(&zero, &high).sum(..);
        assert_expr(clamped.grad(&x), [1.0, 0.5, 0.0]);
        assert_expr(clamped.grad(&high), [0.0, 0.5, 1.0]);
        assert_expr((x.relu() + x.abs()).sum(..).grad(&x), [0, 2, 2]);
        assert_expr(x.cummax(0).sum(..).grad(&x), [1, 1, 1]);
        assert_expr((zero.norm(.., 2) + zero.std(.., 1) + zero.norm(.., 3)).grad(&zero), [0; 3]);
        assert_expr(
            zero.binary_cross_entropy_with_logits(&[0.0, 1.0, 0.5]).grad(&zero) * 3,
            [0.5, -0.5, 0.0],
        );
        Ok(())
    });
}

#[test]
fn a_norms_gradient_survives_a_large_mean_and_huge_values() {
    on_every_device(|| {
        for (len, scale, mean) in [(3, 1.0, 1e4), (3, 1e25, 0.0), (48, 1e-25, 0.0), (48, 1.0, 1e4)]
        {
            let x = ((noise([2, len], F32).expr() * 8).round() * scale + mean).eval()?;
            let (wide, dy) = (x.cast(F64).eval()?, noise([2, len], F64));
            let slopes = |x: &Blob| {
                ((x.layer_norm(0.0).cast(F64) * &dy).sum(..).grad(x).cast(F64) * scale).eval()
            };
            assert_close(slopes(&x)?, values(slopes(&wide)?), 1e-5);
        }
        Ok(())
    });
}

#[test]
fn every_float_dtype_has_gradients_of_its_own() {
    for_floats(|dtype| {
        let (x, w) = (m(dtype), filled([3], dtype, 0.5));
        let gradient = x.matmul(&w).cast(F32).square().sum(..).grad(&w).eval()?;
        assert_eq!(gradient.dtype(), dtype);
        assert_values(gradient, values((x.matmul(&w) * 2).matmul(&x).eval()?));
        let logits = Blob::zeros([2, 2], dtype)?;
        let loss = logits.cross_entropy(1, &[0, 1]);
        assert_eq!(loss.dtype()?, dtype);
        assert_expr(loss.grad(&logits), [-0.25, 0.25, 0.25, -0.25]);
        Ok(())
    });
}

#[test]
fn what_has_no_gradient_is_named() -> Result<()> {
    let (x, other, whole) = (m(F32), m(F32), m(I32));
    let refused = |gradient: Expr, kind, parts: &[&str]| {
        assert_error(gradient.eval(), kind, &[parts, &["grad", file!()]].concat())
    };
    refused(x.square().grad(&x), ErrorKind::Shape, &["(2,3)", "one element"]);
    refused(whole.sum(..).grad(&x), ErrorKind::DType, &["the loss", "i64"]);
    refused(whole.cast(F32).sum(..).grad(&whole), ErrorKind::DType, &["i32"]);
    refused(x.sum(..).grad(2.0), ErrorKind::Argument, &["bare number"]);
    refused(x.sum(..).grad(&other) + 1, ErrorKind::Argument, &["does not use the f32 (2,3)"]);
    refused(x.detach().sum(..).grad(&x), ErrorKind::Argument, &["only through detach"]);
    refused(x.gt(0).cast(F32).sum(..).grad(&x), ErrorKind::Argument, &["only through gt"]);
    refused(
        x.slice(1, ..1)?.sum(..).grad(x.slice(1, 1..)?),
        ErrorKind::Argument,
        &["does not use"],
    );
    refused(
        x.exp().with_grad([&x], |dy| [dy.sum(0)]),
        ErrorKind::Shape,
        &["input 0 is (3,), but must be (2,3)"],
    );
    refused(x.exp().with_grad([&x], |dy| [dy.cast(F64)]), ErrorKind::DType, &["f64"]);
    refused(x.exp().with_grad(vec![&x], |_| vec![]), ErrorKind::Argument, &["0 gradients for 1"]);
    let mut escaped = None;
    let _ = x.exp().with_grad([&x], |dy| [escaped.insert(dy).clone()]);
    refused(escaped.unwrap() * 2, ErrorKind::Argument, &["only as part of a gradient"]);
    Ok(())
}

#[test]
fn tied_weights_add_up_and_steps_of_the_loss_have_gradients() {
    on_every_device(|| {
        let w = m(F64);
        let loss =
            (w.expr() * 2).sum(..) + w.t().index(0, 1)?.sum(..) + w.index(0, 0)?.square().sum(..);
        let (first, rest) = (values(w.index(0, 0)?), [2.0, 3.0, 2.0]);
        let expected = (0..3).map(|at| rest[at] + 2.0 * first[at]).chain(rest);
        assert_expr(loss.grad(&w), expected);

        let hidden = &w * 3;
        assert_expr(hidden.clone().square().sum(..).grad(&hidden), values((&w * 6).eval()?));
        let mut moved = w.clone();
        update(&mut moved, |w| &w - w.clone().square().sum(..).grad(&w) * 0.25)?;
        assert_values(moved, values((&w * 0.5).eval()?));

        let lent = [1.0, 2.0, 3.0];
        assert_expr((Expr::from(&lent[1..]) * &lent[..2]).sum(..).grad(&lent), [2, 4, 2]);
        Ok(())
    });
}

/// Slices, steps and swaps, each as its kind, an axis and two numbers.
fn view_of<'a>(owner: &'a Blob, steps: &[(u8, isize, usize, usize)]) -> Result<View<'a>> {
    steps.iter().try_fold(owner.view(), |view, &(kind, axis, a, b)| {
        let len = view.shape()[axis as usize];
        match kind {
            0 => view.slice(axis, a % len..a % len + 1 + b % (len - a % len)),
            1 => view.step(axis, [-1, 2, -2, 3][a % 4]),
            _ => view.swap_axes(axis, (a % 3) as isize),
        }
    })
}

#[test]
fn the_gradient_of_any_view_is_that_view_of_its_owners() {
    let view = || vec((0..3u8, 0..3isize, any::<usize>(), any::<usize>()), 0..4);
    let check = |(uses, target): &(Vec<Vec<_>>, Vec<_>)| -> Result<()> {
        let places = range(0.0, 60.0, 1.0, 1).reshape([3, 4, 5]).eval()?;
        let (mut loss, mut expected) = (Expr::from(0), [0.0; 60]);
        for steps in uses {
            let view = view_of(&places, steps)?;
            let weights = range(1.0, view.len() as f64 + 1.0, 1.0, 1).reshape(view.shape());
            for (weight, place) in (1..).zip(values(&view)) {
                expected[place as usize] += f64::from(weight);
            }
            loss = loss + (weights * view).sum(..);
        }
        assert_expr(loss.grad(&places), expected);
        let target = view_of(&places, target)?;
        let wanted =
            Vec::from_iter(values(&target).into_iter().map(|place| expected[place as usize]));
        match loss.grad(target).eval() {
            Ok(gradient) => assert_values(gradient, wanted),
            Err(error) => assert!(wanted.iter().all(|&it| it == 0.0), "{error}"),
        }
        Ok(())
    };
    for_all(300, (vec(view(), 1..4), view()), |case| check(case).unwrap());
}

#[test]
fn a_broadcast_view_counts_each_repeat() -> Result<()> {
    let row = vector(&[1.0, 2.0]);
    let rows = row.view().broadcast([3, 2])?;
    assert_expr(rows.square().sum(..).grad(&row), [6, 12]);
    assert_expr(rows.square().sum(..).grad(rows), [6, 12, 6, 12, 6, 12]);
    Ok(())
}

#[test]
fn gradients_nest_to_any_order() -> Result<()> {
    let x = Blob::full([], 2.0)?;
    let mut value = x.pow(3);
    for expected in [12, 12, 6, 0, 0] {
        value = value.grad(&x);
        assert_expr(value.clone(), [expected]);
    }
    Ok(())
}

/// The calls of each kernel, and the most memory in use, during `work`.
fn profile(work: impl FnOnce() -> Result<()>) -> Stats {
    let mut context =
        Context::builder(Device::cpu()).threads(1).seed(0).profile(true).build().unwrap();
    context.run(|| work().and_then(|()| current::stats())).unwrap()
}

fn calls(stats: &Stats, kernel: &str) -> usize {
    let rows = stats.to_string();
    rows.lines().filter(|line| line.split_whitespace().any(|word| word == kernel)).count()
}

#[test]
fn gradients_share_one_backward_pass_of_fused_kernels() {
    let stats = profile(|| {
        let (x, w) = (noise([8, 40], F32), noise([40, 40], F32));
        let hidden = x.layer_norm(1e-5).matmul(&w);
        let loss = hidden.softmax(1).cross_entropy(1, &[0; 8]);
        current::reset_stats()?;
        eval_all([loss.grad(&x), loss.grad(&w), loss]).map(drop)
    });
    assert!(
        calls(&stats, "norm_backward") == 1 && calls(&stats, "softmax_backward") == 1,
        "{stats}"
    );
    // Three forward, the loss, and four backward.
    assert_eq!(stats.kernel_calls, 8, "{stats}");
}

#[test]
fn recomputing_saves_memory_and_changes_no_bit() {
    let peak = |recomputes: bool, result: &mut Vec<u64>| {
        let stats = profile(|| {
            let (x, w) = (noise([512, 64], F32), (noise([64, 64], F32).expr() * 0.2).eval()?);
            fn block<'a>(x: Expr<'a>, w: &'a Blob) -> Expr<'a> {
                (0..8).fold(x, |x, _| x.matmul(w).tanh())
            }
            let next =
                |x, _| if recomputes { Expr::recompute(x, |x| block(x, &w)) } else { block(x, &w) };
            *result = bits((0..8).fold(x.expr(), next).sum(..).grad(&w).eval()?);
            Ok(())
        });
        stats.bytes_peak
    };
    let (mut kept, mut again) = (Vec::new(), Vec::new());
    let [high, low] = [peak(false, &mut kept), peak(true, &mut again)];
    assert!(kept == again && 3 * low < high, "{low} and {high}");
}

#[test]
fn a_long_chain_needs_no_deep_stack() -> Result<()> {
    let x = Blob::full([], 1.0)?;
    assert_expr((0..50_000).fold(x.expr(), |y, _| y + &x).grad(&x), [50_001]);
    Ok(())
}

#[test]
fn many_slices_of_one_array_cost_one_pass_over_it() {
    let stats = profile(|| {
        let x = Blob::zeros([256, 1024], F32)?;
        let whole = x.expr();
        let of_steps = (0..256).map(|row| whole.clone().index(0, row).exp().sum(..));
        let of_views = (0..256).map(|row| x.index(0, row).unwrap().exp().sum(..));
        let loss = of_steps.chain(of_views).reduce(|a, b| a + b).unwrap();
        assert_expr(loss.grad(&x).min(..), [2]);
        Ok(())
    });
    assert!(stats.bytes_peak < 8 << 20, "{stats}");
}

#[test]
fn descent_on_a_table_visits_only_its_rows_and_has_the_bits_of_a_whole_pass() {
    let ids = [7, 4000, 7, 0, 7, 4095];
    fn stepped<'a>(table: Expr<'a>, ids: &'a [i32]) -> Expr<'a> {
        &table - table.clone().take(0, ids).cumsum(0).sin().sum(..).grad(&table) * 0.1
    }
    on_every_device(|| {
        let mut table = noise([4096, 16], F32);
        let whole = stepped(table.expr(), &ids).eval()?;
        assert_refused(
            &mut table,
            |table| update(table, |it| stepped(it, &[4096])),
            ErrorKind::Index,
            &["4096"],
        );
        update(&mut table, |table| stepped(table, &ids))?;
        assert_eq!(bits(table), bits(whole));
        Ok(())
    });
    let stats =
        profile(|| update(&mut Blob::zeros([4096, 256], F32)?, |table| stepped(table, &ids)));
    assert!(stats.bytes_peak < 5 << 20, "{stats}");
}

#[test]
fn cross_entropy_has_pytorchs_values_on_any_axis() {
    on_every_device(|| {
        let logits = blob([2, 3], F64, [1.0, 2.0, 3.0, 0.5, -1.0, 0.0]);
        let logs = values(logits.log_softmax(1).eval()?);
        let weights = [1.0, 2.0, 4.0];
        let row =
            |row: usize| -(0..3).map(|class| weights[class] * logs[3 * row + class]).sum::<f64>();
        let plain = || Labels::new(&[2, 0]);
        let cases = [
            (plain(), -(logs[2] + logs[3]) / 2.0),
            (plain().ignore(0), -logs[2]),
            (plain().weights(&weights), -(4.0 * logs[2] + logs[3]) / 5.0),
            (plain().weights(&weights).ignore(2), -logs[3]),
            (
                plain().label_smoothing(0.3),
                -(0.7 * (logs[2] + logs[3]) + 0.1 * logs.iter().sum::<f64>()) / 2.0,
            ),
            (
                plain().label_smoothing(0.3).weights(&weights),
                (0.1 * (row(0) + row(1)) - 0.7 * (4.0 * logs[2] + logs[3])) / 5.0,
            ),
        ];
        for (labels, expected) in cases {
            assert_close(logits.cross_entropy(-1, labels.clone()).eval()?, [expected], 1e-12);
            assert_close(logits.t().cross_entropy(0, labels).eval()?, [expected], 1e-12);
        }
        let soft = Labels::new(logits.ones_like() / 3).weights(&weights);
        assert_close(logits.cross_entropy(1, soft).eval()?, [(row(0) + row(1)) / 6.0], 1e-12);

        let masked = vector(&[0.0, f64::NEG_INFINITY]);
        for labels in [Labels::new(0), Labels::new(0).weights(&[1.0; 2]), Labels::new(&[1.0, 0.0])]
        {
            let loss = masked.cross_entropy(0, labels);
            assert_expr(loss.grad(&masked) + loss, [0, 0]);
        }
        Ok(())
    });
}

#[test]
fn a_loss_refuses_targets_that_do_not_fit() {
    let (x, shape, argument) = (m(F32), ErrorKind::Shape, ErrorKind::Argument);
    assert_error(x.cross_entropy(1, &[0, 1, 2]).eval(), shape, &["cross_entropy", "(2,)", file!()]);
    assert_error(
        x.cross_entropy(1, Labels::new(&[0, 1]).weights(&[1f32])).eval(),
        shape,
        &["3 classes"],
    );
    assert_error(x.cross_entropy(1, Labels::new(&x).ignore(0)).eval(), argument, &["ignore"]);
    assert_error(
        x.cross_entropy(1, Labels::new(&x).label_smoothing(2.0)).eval(),
        argument,
        &["smoothing"],
    );
    assert!(x.cross_entropy(1, &[0, 3]).grad(&x).eval().is_err());
    assert!(x.cross_entropy(1, Labels::new(&[0, 3]).weights(&[1f32; 3])).eval().is_err());
    assert_error(x.sum(keepdims(1)).squared_error(x.sum(1)).eval(), shape, &["(2,1)", "(2,)"]);
    assert_error(x.huber_error(&x, 0.0).eval(), argument, &["delta"]);
}
