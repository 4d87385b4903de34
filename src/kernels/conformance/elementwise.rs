//! Conformance cases for `Eval` and `Reduce`.

use crate::{
    base::{AxisSet, DType, Reducer, Shape},
    expr::{Expr, assign, range, update, update_all},
    harness::{BORDERS, Harness, Match, Placement, Values},
    ops::{axpy, copy},
    table::Op,
};

pub fn check(harness: &mut Harness) {
    for dtype in DType::ALL {
        let casts = DType::ALL.map(Op::Cast);
        Op::ALL
            .iter()
            .chain(&casts)
            .filter(|op| op.check(dtype).is_ok())
            .for_each(|&op| opcode(harness, op, dtype));
    }
    for len in BORDERS {
        for dtype in [DType::F32, DType::F64] {
            let [x, y] =
                [(); 2].map(|()| harness.placed([len], dtype, Values::Moderate, Placement::Dense));
            harness.case("axpy", Match::Exact, [&x], [&y], |[x], [y]| axpy(0.3, x, y));
        }
    }
    for _ in 0..300 {
        let shape = harness.dice.shape(0..=6, &BORDERS);
        layouts(harness, shape);
    }
    for shape in [[130, 259], [70, 320], [40_000, 3], [3, 40_000], [0, 5]] {
        (0..3).for_each(|_| layouts(harness, shape.into()));
    }
    harness.shapes(100, 0..=5).into_iter().for_each(|shape| several_outputs(harness, shape));
    for _ in 0..600 {
        let shape = harness.dice.shape(0..=5, &BORDERS);
        reduction(harness, shape);
    }
    for shape in [[1, 70_001], [70_001, 2], [5, 20_000], [300, 600], [0, 3]] {
        (0..6).for_each(|_| reduction(harness, shape.into()));
    }
}

fn opcode(harness: &mut Harness, op: Op, dtype: DType) {
    let shape = [3, 67];
    let first =
        harness.input(shape, if op == Op::Select { DType::Bool } else { dtype }, Values::Special);
    let [y, z, w] = [(); 3].map(|()| harness.input(shape, dtype, Values::Special));
    let output = harness.output(shape, op.result_dtype(dtype), Values::SMALL);
    let is_rounded_once = !op.needs_floats() || matches!(op, Op::Sqrt | Op::Recip);
    let wanted = if is_rounded_once { Match::Exact } else { Match::Close };
    harness.case(
        format_args!("{op:?}"),
        wanted,
        [&first, &y, &z, &w],
        [&output],
        |[x, y, z, w], [output]| {
            assign(
                output,
                if op == Op::MulAddMul {
                    x * y + z * w
                } else {
                    Expr::from(x).with_op(op, [y.into(), z.into()])
                },
            )
        },
    );
}

fn layouts(harness: &mut Harness, shape: Shape) {
    let dtype = harness.dice.pick(&DType::ALL);
    let (x, output) = (
        harness.input(&shape, dtype, Values::Special),
        harness.output(&shape, dtype, Values::SMALL),
    );
    harness.case("copy", Match::Exact, [&x], [&output], |[x], [output]| copy(x, output));

    let dtype =
        harness.dice.pick(&[DType::F32, DType::F32, DType::F64, DType::F16, DType::I8, DType::U64]);
    let [x, y] = [(); 2].map(|()| harness.input(&shape, dtype, Values::Moderate));
    let output = harness.output(&shape, dtype, Values::Moderate);
    let len = shape.iter().product::<usize>() as i32;
    harness.case("a fused program", Match::Exact, [&x, &y], [&output], |[x, y], [output]| {
        let counter = range(0, len, 1, 1).reshape(&shape).cast(dtype).minimum(100);
        update(output, |old| old.clone().gt(x).select(x * y + counter, old * 3) - y)
    });
}

fn several_outputs(harness: &mut Harness, shape: Shape) {
    use DType::*;
    let dtype = harness.dice.pick(&[F32, F32, F64, F16, I8, U64]);
    let x = harness.input(&shape, dtype, Values::Moderate);
    let [a, b] = [(); 2].map(|()| harness.output(&shape, dtype, Values::Moderate));
    let flags = harness.output(&shape, Bool, Values::SMALL);
    let other_shape = harness.dice.shape(0..=2, &BORDERS);
    let other = harness.output(other_shape, dtype, Values::Moderate);
    harness.case("update_all", Match::Exact, [&x], [&a, &b, &flags, &other], |[x], outputs| {
        update_all(outputs.each_mut(), |[a, b, flags, other]| {
            let shared = a.clone() * 3 + x;
            [flags.select(shared.clone(), b.clone()), shared.clone() - a, shared.gt(b), other * 2]
        })
    });
}

fn reduction(harness: &mut Harness, shape: Shape) {
    use Reducer::*;
    let reducer = harness.dice.pick(&[Sum, Sum, Mean, Prod, Max, Min, ArgMax, ArgMin]);
    let dtype = if reducer == Mean || harness.dice.below(2) == 0 {
        harness.dice.float_dtype()
    } else {
        harness.dice.pick(&DType::ALL)
    };
    let mut axes = AxisSet::of((0..shape.len()).filter(|_| harness.dice.below(2) == 0));
    if reducer.gives_position() && !shape.is_empty() {
        axes = AxisSet::of([harness.dice.below(shape.len())]);
    }
    if reducer.gives_position() && shape.is_empty()
        || reducer.needs_an_element() && shape.contains(&0)
    {
        return;
    }
    let values = match reducer {
        Sum | Mean => Values::SMALL,
        Prod if dtype.is_float() => Values::Whole(-1, 0),
        _ => harness.dice.pick(&[Values::Special, Values::Moderate, Values::SMALL]),
    };
    let [x, y] = [(); 2].map(|()| harness.input(&shape, dtype, values));
    let output = harness.output(axes.collapse(&shape), reducer.result_dtype(dtype), Values::SMALL);
    let (axes, is_fused) =
        (axes.iter().map(|axis| axis as isize).collect::<Vec<_>>(), harness.dice.below(2) == 0);
    let wanted = if reducer == Mean { Match::Close } else { Match::Exact };
    harness.case(
        format_args!("{reducer:?} over {axes:?}"),
        wanted,
        [&x, &y],
        [&output],
        |[x, y], [output]| {
            let value =
                if is_fused { Expr::from(x).maximum(y) } else { x.into() }.reduce(reducer, &axes);
            assign(output, value.reshape(output.shape()))
        },
    );
}
