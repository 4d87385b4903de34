//! Random expression trees over random views.
//!
//! Values are small whole numbers wherever the tree has no smooth function, so that every way of
//! computing it must agree exactly.

use blobmath::{DType::*, *};
use proptest::{
    array::uniform6,
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::common::*;

const SENTINEL: f64 = 77.0;

/// A view's layout in its blob. Each axis has a key for its order in memory, a step, and whether it is broadcast.
#[derive(Clone, Debug)]
struct Placement([(u8, isize, bool); 6]);

impl Placement {
    fn strategy() -> impl Strategy<Value = Placement> {
        let axis = (0..2u8, select(&[1, 1, 1, 2, -1, -2][..]), prop::bool::weighted(0.2));
        uniform6(axis).prop_map(Placement)
    }

    /// The stored shape, with a margin around axis 0, and the permutation that leads back.
    fn stored(&self, shape: &[usize], may_repeat: bool) -> (Vec<usize>, Vec<usize>) {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        order.sort_by_key(|&axis| self.0[axis].0);
        let extent = |&axis: &usize| match self.0[axis] {
            (_, _, true) if may_repeat => 1,
            (_, step, _) => shape[axis] * step.unsigned_abs(),
        };
        let back = (0..shape.len()).map(|axis| order.iter().position(|&at| at == axis).unwrap());
        ([3].into_iter().chain(order.iter().map(extent)).collect(), back.collect())
    }
}

/// From the whole blob to the view, for both kinds of view.
macro_rules! place {
    ($whole:expr, $placement:expr, $back:expr) => {{
        let view = $whole.index(0, 1)?.permute($back)?;
        (0..$back.len())
            .try_fold(view, |view, axis| view.step(axis as isize, $placement.0[axis].1))?
    }};
}

#[derive(Clone, Debug)]
enum Tree {
    Leaf(Placement, u8),
    Destination,
    Apply(Function, usize, Vec<Tree>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Function {
    Add,
    Sub,
    Mul,
    Scale,
    Maximum,
    Select,
    Narrow,
    Ramp,
    Transposed,
    Flattened,
    Sum,
    Max,
    ArgMax,
    Dot,
    Tanh,
    Softmax,
    LayerNorm,
}

use Function::*;

const EXACT: [Function; 13] =
    [Add, Sub, Mul, Scale, Maximum, Select, Narrow, Ramp, Transposed, Flattened, Sum, Max, ArgMax];
const SMOOTH: [Function; 9] = [Add, Mul, Scale, Transposed, Sum, Dot, Tanh, Softmax, LayerNorm];

#[derive(Clone, Debug)]
struct Case {
    shape: Vec<usize>,
    dtype: DType,
    tree: Tree,
    output: Placement,
}

fn cases(
    functions: Vec<Function>,
    dtypes: &'static [DType],
    scale: usize,
) -> impl Strategy<Value = Case> {
    let leaf = (Placement::strategy(), any::<u8>())
        .prop_map(|(placement, seed)| Tree::Leaf(placement, seed));
    let tree = prop_oneof![4 => leaf, 1 => Just(Tree::Destination)].prop_recursive(
        4,
        24,
        3,
        move |tree| {
            (select(functions.clone()), 0..6usize, vec(tree, 2))
                .prop_map(|(function, axis, args)| Tree::Apply(function, axis, args))
        },
    );
    let extents = select(&[1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 5, 5, 0][..]);
    let shape = (vec(extents, 0..=6), 0..6usize).prop_map(move |(mut shape, long)| {
        let (count, rank) = (shape.iter().product::<usize>().max(1), shape.len().max(1));
        shape
            .iter_mut()
            .skip(long % rank)
            .take(1)
            .for_each(|extent| *extent *= (scale / count).clamp(1, 600));
        shape
    });
    (shape, select(dtypes), tree, Placement::strategy())
        .prop_map(|(shape, dtype, tree, output)| Case { shape, dtype, tree, output })
}

/// Builds a tree's expression. With `step_by_step`, it evaluates each node into a blob of its own.
struct Builder<'a> {
    case: &'a Case,
    step_by_step: bool,
    blobs: &'a typed_arena::Arena<Blob>,
}

impl<'a> Builder<'a> {
    fn whole_numbers(&self, shape: &[usize], seed: u8) -> Blob {
        let len = shape.iter().product::<usize>() as u32;
        let value = |i: u32| ((i + u32::from(seed)).wrapping_mul(2_654_435_761) >> 20) % 3;
        blob(shape, self.case.dtype, (0..len).map(value))
    }

    fn build(&self, tree: &Tree, destination: &Expr<'a>) -> Result<Expr<'a>> {
        let shape = &self.case.shape[..];
        match tree {
            Tree::Destination => Ok(destination.clone()),
            Tree::Leaf(placement, seed) => {
                let (stored, back) = placement.stored(shape, true);
                let whole = self.blobs.alloc(self.whole_numbers(&stored, *seed));
                Ok(place!(whole.view(), placement, &back).broadcast(shape)?.expr())
            }
            Tree::Apply(function, axis, args) => {
                let (x, y) =
                    (self.build(&args[0], destination)?, self.build(&args[1], destination)?);
                self.apply(*function, (axis % shape.len().max(1)) as isize, x, y)
            }
        }
    }

    /// Each result has the case's shape and dtype again.
    fn apply(&self, function: Function, axis: isize, x: Expr<'a>, y: Expr<'a>) -> Result<Expr<'a>> {
        let Case { shape, dtype, .. } = self.case;
        let (shape, len) = (&shape[..], shape.iter().product::<usize>());
        let step = |value: Expr<'a>| match self.step_by_step {
            true => value.eval().map(|blob| self.blobs.alloc(blob).expr()),
            false => Ok(value),
        };
        // Reductions are bounded again, so that the values stay exact.
        let joined =
            |reduced: Expr<'a>| step(step(step(reduced)?.minimum(3).cast(*dtype))? + y.clone());
        match function {
            Add => step(x + y),
            Sub => step(x - y),
            Mul => step(step(x.clamp(0, 2))? * y),
            Scale => step(step(x * 2)? - y),
            Maximum => step(x.maximum(y)),
            Select => step(step(x.clone().gt(y.clone()))?.select(y, x)),
            Narrow => step(step(x.cast(I8))?.cast(*dtype)),
            Ramp => joined(range(0, len as i32, 1, 1).reshape(shape)),
            Tanh => step(x.tanh()),
            Flattened => step(step(step(x.t())?.reshape(shape))? + y),
            _ if shape.is_empty() => Ok(x),
            Transposed => step(step(x.swap_axes(axis, -1))? + step(y.swap_axes(-1, axis))?)
                .and_then(|sum| step(sum.swap_axes(axis, -1))),
            Sum => joined(step(x.abs())?.reduce(Reducer::Sum, &[axis])),
            Softmax => step(x.softmax(axis)),
            LayerNorm => step(x.layer_norm(1.0)),
            _ if len == 0 => Ok(x),
            Max => joined(x.reduce_all(Reducer::Max)),
            ArgMax => joined(x.reduce_except(Reducer::ArgMax, -1)),
            Dot => {
                let side = shape[shape.len() - 1];
                let mixer =
                    step(range(0, side as i32, 1, 1).lt(2).cast(*dtype).reshape([side, 1]))?;
                let rows = step(x.reshape([len / side, side]))?;
                let columns =
                    step(range(0, side as i32, 1, 1).minimum(1).cast(*dtype).reshape([1, side]))?;
                step(step(step(dot(step(dot(rows, mixer))?, columns))?.reshape(shape))? - y)
            }
        }
    }
}

/// The case's value, after a check that nothing around the output has changed.
fn outcome(case: &Case, step_by_step: bool) -> Result<Vec<f64>> {
    let builder = Builder { case, step_by_step, blobs: &typed_arena::Arena::new() };
    let (stored, back) = case.output.stored(&case.shape, false);
    let (mut whole, old) =
        (filled(stored, case.dtype, SENTINEL), builder.whole_numbers(&case.shape, 1));
    let mut output = place!(whole.view_mut(), case.output, &back);
    copy(&old, &mut output)?;
    if step_by_step {
        assign(&mut output, builder.build(&case.tree, &old.expr())?)?;
    } else {
        update(&mut output, |old| builder.build(&case.tree, &old).unwrap())?;
    }
    let result = values(&output);
    assign(&mut output, SENTINEL)?;
    assert!(values(whole).iter().all(|&value| value == SENTINEL), "a sentinel was overwritten");
    Ok(result)
}

pub fn for_all<S: Strategy>(count: u32, cases: S, check: impl Fn(&S::Value)) {
    let config = Config {
        cases: count,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&cases, |case| {
        check(&case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

fn all_ways_agree(case: &Case, tolerance: f64) {
    let expected = on(&"reference".parse().unwrap(), 1, || outcome(case, true));
    for (device, step_by_step) in
        [(&Device::cpu(), false), (&Device::cpu(), true), (&UNFUSED, false)]
    {
        assert_close(on(device, 2, || outcome(case, step_by_step)), expected.clone(), tolerance);
    }
    assert_close(
        on(&"reference".parse().unwrap(), 1, || outcome(case, false)),
        expected,
        tolerance,
    );
}

#[test]
fn exact_trees_agree_fused_step_by_step_and_on_reference() {
    let floats = cases([&EXACT[..], &[Dot]].concat(), &[F32, F32, F64], 100);
    for_all(400, floats, |case| all_ways_agree(case, 0.0));
    for_all(200, cases(EXACT.into(), &[I8, U8, I32, U32, I64], 100), |case| {
        all_ways_agree(case, 0.0)
    });
}

#[test]
fn smooth_trees_agree_within_rounding() {
    for_all(200, cases(SMOOTH.into(), &[F64], 100), |case| all_ways_agree(case, 1e-11));
    for_all(200, cases(SMOOTH.into(), &[F32], 100), |case| all_ways_agree(case, 1e-4));
}

#[test]
fn large_trees_have_the_same_bits_at_1_2_and_7_threads() {
    for_all(40, cases(SMOOTH.into(), &[F32, F32, F64, BF16], 30_000), |case| {
        let [alone, two, seven] =
            [1, 2, 7].map(|threads| bits(on(&Device::cpu(), threads, || outcome(case, false))));
        assert!(alone == two && alone == seven);
    });
}
