//! Whole steps: several results, shared graphs, scratch by liveness, and the cache of plans.

use blobmath::{
    DType::*,
    ErrorKind::{Argument, Index, Shape},
    Reducer::*,
    *,
};

use crate::{common::*, fusion::cost, heap::ALLOCATIONS};

fn adam([w, m, v]: [&mut Blob; 3], g: &Blob, rate: f64) -> Result<()> {
    update_all([w, m, v], |[w, m, v]| {
        let (m, v) = (m * 0.9 + g * 0.1, v * 0.99 + g.expr().square() * 0.01);
        [w - m.clone() / (v.clone().sqrt() + 1e-8) * rate, m, v]
    })
}

#[test]
fn adam_is_one_pass_with_the_bits_of_three() -> Result<()> {
    let [mut w, mut m, g] = [(); 3].map(|()| noise([70, 90], F32));
    let mut v = filled([70, 90], F32, 0.5);
    let (new_m, new_v) = ((&m * 0.9 + &g * 0.1).eval()?, (&v * 0.99 + &g * &g * 0.01).eval()?);
    let new_w = (&w - &new_m / (new_v.expr().sqrt() + 1e-8) * 0.25).eval()?;
    assert_eq!(cost(|| adam([&mut w, &mut m, &mut v], &g, 0.25)), (1, 0));
    assert_eq!([w, m, v].map(bits), [new_w, new_m, new_v].map(bits));
    Ok(())
}

#[test]
fn each_destination_is_seen_as_it_was() {
    for_floats(|dtype| {
        let (mut x, mut y) = (blob([2, 2], dtype, 1..=4), blob([2, 2], dtype, 5..=8));
        let mut total = [0i64];
        let mut views = [x.view_mut(), y.view_mut(), total.as_view_mut()];
        update_all(views.each_mut(), |[x, y, _]| {
            [y.clone().t(), dot(x.clone(), y), x.cast(I64).reduce_all(Sum)]
        })?;
        assert_values(x, [5, 7, 6, 8]);
        assert_values(y, [19, 22, 43, 50]);
        assert_eq!(total, [10]);
        Ok(())
    });
}

#[test]
fn results_may_be_none_empty_repeated_or_plain_operands() {
    on_every_device(|| {
        assert!(eval_all(Vec::<Expr>::new())?.is_empty());
        update_all(Vec::<&mut Blob>::new(), |none| none)?;
        let (x, empty) = (m(F32), Blob::zeros([0, 3], F32)?);
        let doubled = &x * 2;
        let [a, b, c, d, e] = eval_all([doubled.clone(), doubled, x.expr(), &empty + 1, 7.into()])?;
        [a, b].into_iter().for_each(|it| assert_values(it, [2, 4, 6, 8, 10, 12]));
        assert_values(c, 1..=6);
        assert!(d.shape() == [0, 3] && e.item()? == 7.0);
        Ok(())
    });
}

#[test]
fn an_error_in_any_value_writes_no_destination() {
    on_every_device(|| {
        let (mut x, mut y, beyond) = (m(F32), m(F32), [0u8, 3]);
        let outcome = update_all([&mut x, &mut y], |[x, y]| [x + 1, y.t()]);
        assert_error(outcome, Shape, &["update_all: value 1:", "(3,2)"]);
        let outcome = update_all(vec![&mut x, &mut y], |old| vec![old[0].clone() + 1]);
        assert_error(outcome, Argument, &["1 values for 2 destinations"]);
        // This error is found only after the preceding kernels have run.
        let outcome = update_all([&mut x, &mut y], |[x, y]| {
            [x + 1, y.softmax(1).softmax_grad(Loss::default(), &beyond)]
        });
        assert_error(outcome, Index, &["3"]);
        [x, y].into_iter().for_each(|it| assert_values(it, 1..=6));
        Ok(())
    });
}

#[test]
fn an_error_names_the_line_that_built_the_step() {
    let (x, bytes) = (m(F32), m(U8));
    let faults = [
        (line!(), &x + x.t()),
        (line!(), dot(&x, &x)),
        (line!(), x.expr().reduce(Sum, &[2])),
        (line!(), bytes.expr().exp()),
        (line!(), &bytes + 0.5),
    ];
    for (line, fault) in faults {
        let error = (fault.cast(F64) * 2).relu().eval().unwrap_err().to_string();
        assert!(error.contains(&format!("(at {}:{line}:", file!())), "{error}");
    }
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn a_graph_may_have_two_million_nodes_and_takes_no_stack() {
    let work = || {
        let x = blob([2], I32, [1, 2]);
        let chain = |nodes: usize| (1..nodes).fold(x.expr(), |chain, _| -chain);
        let longest = chain(1 << 21);
        assert_expr(longest.clone(), [-1, -2]);
        assert_error((-longest).eval(), Argument, &["2097152 nodes"]);
        assert_error((chain(1 << 20) + chain(1 << 20)).eval(), Argument, &["2097152 nodes"]);
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn shared_nodes_are_computed_once() {
    on_every_device(|| {
        let x = blob([2], I32, [1, 2]);
        assert_expr((0..30).fold(x.expr(), |sum, _| sum.clone() + sum), [1 << 30, i32::MIN]);
        assert_expr((0..9000).fold(x.expr(), |sum, _| sum + &x), [9001, 18002]);
        Ok(())
    });
    let x = noise([64, 64], F32);
    let centred = (0..40).fold(x.expr(), |e, _| e.clone() - e.reduce_all(Mean));
    assert!(cost(|| centred.eval().map(drop)).0 <= 80);
}

#[test]
fn scratch_is_reused_after_its_last_reader() {
    let (x, mut to) = (noise([128, 128], F32), noise([128, 128], F32));
    let mut buffers = |value: Expr| cost(|| assign(&mut to, value)).1 / (128 * 128 * 4);
    assert_eq!(buffers((0..100).fold(x.expr(), |e, _| dot(e, &x).tanh())), 2);
    assert_eq!(buffers((0..16).fold(x.expr(), |e, _| e.clone() + e.t())), 2);
    assert_eq!(buffers((0..40).fold(x.expr(), |e, _| e.clone() - e.reduce_all(Mean))), 1);
    assert_eq!(buffers((0..40).fold(x.expr(), |e, _| (e * 2).softmax(1))), 1);
    // A sum of many products keeps few of them at a time.
    assert!(buffers((0..50).fold(x.expr(), |sum, _| sum + dot(&x, &x).relu())) <= 2);
}

#[test]
fn a_warm_step_neither_plans_nor_allocates() {
    on(&Device::cpu(), 2, || {
        let [mut w, mut m, mut v] = [(); 3].map(|()| filled([40, 40], F32, 0.5));
        let batches = [(); 2].map(|()| noise([30, 40], F32));
        let mut step = |round: usize| {
            let (before, x) = ((ALLOCATIONS.get(), current::stats()?.plans), &batches[round % 2]);
            let h = (0..20).fold(x.expr(), |h, _| dot(h, &w).tanh().layer_norm(1e-5));
            let [_loss, g] = eval_all([h.clone().square().reduce_all(Mean), dot(x.t(), h)])?;
            adam([&mut w, &mut m, &mut v], &g, 1.0 / (1 + round) as f64)?;
            Ok::<_, Error>((ALLOCATIONS.get() - before.0, current::stats()?.plans - before.1))
        };
        assert_eq!(step(0)?.1, 2);
        step(1)?;
        assert_eq!([step(2)?, step(3)?], [(0, 0); 2]);
        Ok(())
    });
}

#[test]
fn a_plan_is_replayed_only_for_what_it_was_made_for() {
    on_every_device(|| {
        let x = blob([2, 2], F32, 1..=4);
        let twice = |x: View| (x.expr() * 2).eval();
        assert_values(twice(x.view())?, [2, 4, 6, 8]);
        assert_values(twice(x.view().t()?)?, [2, 6, 4, 8]);
        assert_values(twice(x.view().step(0, -1)?)?, [6, 8, 2, 4]);
        assert_values(twice(blob([2, 2], I32, 1..=4).view())?, [2, 4, 6, 8]);

        let (bytes, nan) = (m(U8), filled([2, 2], F32, NAN));
        assert_expr(&bytes + 1, 2..=7);
        assert_error((&bytes + 256).eval(), Argument, &["256"]);
        for (factor, expected) in [(2.0, [NAN; 4]), (0.0, [NAN; 4])] {
            assert_expr(dot(&x, &nan) * factor, expected);
        }
        Ok(())
    });
}

#[test]
fn the_cache_keeps_the_plans_in_use_and_drops_the_rest() {
    on(&Device::cpu(), 1, || {
        let x = noise([5000], F32);
        let is_planned = |len: usize| {
            let before = current::stats()?.plans;
            x.slice(0, ..len)?.softmax(0).eval()?;
            Ok::<_, Error>(current::stats()?.plans > before)
        };
        assert!(is_planned(1)?);
        for len in 2..5000 {
            assert!(is_planned(len)? && !is_planned(1)?);
        }
        assert!(is_planned(2)? && !is_planned(4999)?);
        Ok(())
    });
}
