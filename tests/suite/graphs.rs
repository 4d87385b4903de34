//! Random graphs with shared nodes, several results, and destinations that they also read.
//!
//! Values stay small whole numbers, so every way of computing them must agree exactly.

use std::sync::LazyLock;

use blobmath::{
    DType::*,
    Reducer::*,
    kernels::{Call, Fusion, Kernels},
    *,
};
use proptest::{collection::vec, prelude::*, sample::select};
use typed_arena::Arena;

use crate::{common::*, properties::for_all};

/// Takes two earlier values and a scalar. Each value is a square matrix of the graph's `side`, or one row or column.
type Operation = for<'a> fn(&Steps<'a>, Expr<'a>, Expr<'a>, i32) -> Expr<'a>;

const OPERATIONS: [Operation; 34] = [
    |s, x, y, _| s.bounded(x + y),
    |s, x, y, _| s.bounded(x - y),
    |s, x, y, _| s.bounded(x * y),
    |s, x, y, k| s.bounded(s.step(x * k) + y),
    |s, x, y, k| s.bounded(x - s.step(y * k)),
    |s, x, y, k| s.bounded(s.step(x * k) + s.step(y * 2)),
    |s, x, y, _| s.step(x.maximum(y)),
    |s, x, _, _| s.step(-x),
    |s, x, y, k| s.step(s.step(x.clone().gt(k)).select(y, x)),
    |s, x, _, _| s.step(s.step(x.cast(I8)).cast(s.dtype)),
    |s, x, _, _| s.step(x.t()),
    |s, x, _, _| {
        s.step(s.step(s.step(s.square(x).t()).reshape([s.side.pow(2)])).reshape([s.side; 2]))
    },
    |s, x, _, _| s.bounded(s.step(x.reduce(Sum, &[0])).cast(s.dtype)),
    |s, x, _, _| s.step(x.reduce(Max, &[1])),
    |s, x, y, _| s.step(s.step(x.reduce_all(Min)).maximum(y)),
    |s, x, _, _| s.step(s.step(s.step(x.abs()).cast(F64).tanh()).round().cast(s.dtype)),
    |s, x, _, _| s.bounded(x + s.step(range(0, s.side as i32, 1, 1).cast(s.dtype))),
    |s, x, y, _| s.bounded(s.product(x, y)),
    |s, x, y, _| s.bounded(s.product(x.clone(), y) + x),
    |s, x, y, k| s.bounded(x.clone() + s.step(s.product(x.t(), y) * k)),
    |s, x, y, _| s.bounded(s.product(x.clone(), y.clone()) - s.product(y, x)),
    |s, x, _, k| s.step(x.flip((k & 1) as isize)),
    |s, x, _, k| s.step(x.roll((k & 1) as isize, k as isize)),
    |s, x, y, _| s.step(s.step(s.square(x).diagonal(0)).maximum(y)),
    |s, x, _, _| s.step(s.square(x).slice(1, s.side - 1..)),
    |s, x, y, k| {
        let cut = (k + 1) as usize % s.side;
        s.step(concat(1, [s.square(x).slice(1, cut..), s.square(y).slice(1, ..cut)]))
    },
    |s, x, y, _| s.step(s.step(stack(0, [s.square(x), s.square(y)])).max(0)),
    |s, x, _, _| {
        s.step(s.step(s.square(x).pad(.., [1, 0], Pad::Wrap)).slice(0, 1..).slice(1, ..s.side))
    },
    |s, x, _, k| s.bounded(s.step(x.cumsum((k & 1) as isize)).cast(s.dtype)),
    |s, x, _, k| s.step(x.sort((k & 1) as isize, Order::Ascending)),
    |s, x, y, k| s.step(s.square(x).take_along_axis((k & 1) as isize, s.indices(y))),
    |s, x, y, _| s.step(s.square(x).scatter(0, s.indices(y.clone()).slice(1, ..1), y)),
    |s, x, y, _| s.bounded(s.square(x).scatter_add(1, s.indices(y.clone()), y)),
    // The softmax gives the maxima of a line at least 1 / side each, and the other elements 0.
    |s, x, _, k| {
        let shares = s.step(s.step(x.cast(F32) * 1000).softmax((k & 1) as isize));
        s.step(shares.gt(1e-4).cast(s.dtype))
    },
];

struct Steps<'a> {
    side: usize,
    dtype: DType,
    /// Where each operation's result goes, if they are evaluated one at a time.
    blobs: Option<&'a Arena<Blob>>,
}

impl<'a> Steps<'a> {
    fn step(&self, value: Expr<'a>) -> Expr<'a> {
        match self.blobs {
            Some(blobs) => blobs.alloc(value.eval().unwrap()).expr(),
            None => value,
        }
    }

    fn bounded(&self, value: Expr<'a>) -> Expr<'a> {
        self.step(self.step(value).clamp(-4, 4))
    }

    fn square(&self, value: Expr<'a>) -> Expr<'a> {
        if value.shape().unwrap() == [self.side; 2] {
            return value;
        }
        let zeros = range(0, self.side.pow(2) as i32, 1, 1).reshape([self.side; 2]).lt(0);
        self.step(value + zeros.cast(self.dtype))
    }

    fn indices(&self, value: Expr<'a>) -> Expr<'a> {
        self.step(self.square(value).cast(I32).remainder(self.side))
    }

    /// Rounded, so that no later step depends on whether a 16-bit value was stored.
    fn product(&self, x: Expr<'a>, y: Expr<'a>) -> Expr<'a> {
        let float = if self.dtype == F64 { F64 } else { F32 };
        let [x, y] = [x, y].map(|factor| self.square(factor).cast(float));
        let product = self.step(dot(x, y));
        if self.dtype == float { product } else { self.bounded(product).cast(self.dtype) }
    }
}

#[derive(Clone, Debug)]
struct Graph {
    side: usize,
    dtype: DType,
    /// For each node: its operation, and how many nodes back each of its two arguments is.
    nodes: Vec<(usize, usize, usize)>,
    /// For each result: how many nodes back it is, and the memory layout of its destination.
    results: Vec<(usize, u8)>,
}

fn graphs(sides: &'static [usize], nodes: usize) -> impl Strategy<Value = Graph> {
    let back = || prop_oneof![0..2usize, 0..6usize, 0..40usize];
    let nodes = vec((0..OPERATIONS.len(), back(), back()), 0..nodes);
    (select(sides), select(&[F32, F32, F32, F64, I32, F16][..]), nodes, vec((back(), 0..4u8), 1..5))
        .prop_map(|(side, dtype, nodes, results)| Graph { side, dtype, nodes, results })
}

impl Graph {
    fn build<'a>(&self, mut values: Vec<Expr<'a>>, steps: &Steps<'a>, round: i32) -> Vec<Expr<'a>> {
        let pick = |values: &[Expr<'a>], back: usize| {
            values[values.len() - 1 - back % values.len()].clone()
        };
        for (index, &(operation, x, y)) in (0..).zip(&self.nodes) {
            let (x, y, scalar) = (pick(&values, x), pick(&values, y), (index + round) % 4 - 1);
            values.push(OPERATIONS[operation](steps, x, y, scalar));
        }
        self.results.iter().map(|&(back, _)| pick(&values, back)).collect()
    }

    fn operand(&self, shape: [usize; 2], seed: usize) -> Blob {
        let value = |i: usize| (((i + 31 * seed) as u32).wrapping_mul(2_654_435_761) >> 20) % 5;
        blob(shape, self.dtype, (0..shape[0] * shape[1]).map(|i| f64::from(value(i)) - 2.0))
    }

    /// The new blobs, then all the memory of the destinations. Each round has other values and scalars.
    fn outcome(&self, round: usize, one_at_a_time: bool) -> Result<Vec<Vec<f64>>> {
        let (side, blobs) = (self.side, Arena::new());
        let steps = Steps { side, dtype: self.dtype, blobs: one_at_a_time.then_some(&blobs) };
        let inputs = [[side, 1], [1, side], [side; 2]].map(|shape| self.operand(shape, round));
        let whole = |seed| self.operand([2 * side, side], seed + round);
        let mut wholes: Vec<Blob> = (1..=self.results.len()).map(whole).collect();
        let mut destinations = Vec::new();
        for (whole, (_, placement)) in wholes.iter_mut().zip(&self.results) {
            destinations.push(match placement {
                0 => whole.slice_mut(0, ..side)?.t()?,
                1 => whole.view_mut().step(0, -2)?,
                _ => whole.slice_mut(0, side..)?,
            });
        }

        let old =
            destinations.iter().map(|it| it.as_view().to_blob()).collect::<Result<Vec<_>>>()?;
        let results =
            self.build(inputs.iter().chain(&old).map(Blob::expr).collect(), &steps, round as i32);
        let new = if one_at_a_time {
            destinations
                .iter_mut()
                .zip(&results)
                .try_for_each(|(to, it)| assign(to, it.clone()))?;
            results.into_iter().map(Expr::eval).collect::<Result<_>>()?
        } else {
            update_all(Vec::from_iter(&mut destinations), |old| {
                self.build(inputs.iter().map(Blob::expr).chain(old).collect(), &steps, round as i32)
            })?;
            eval_all(results)?
        };
        Ok(new.iter().chain(&wholes).map(values).collect())
    }

    fn check(&self, devices: &[&Device]) {
        let rounds =
            |one_at_a_time| (0..3).map(|round| self.outcome(round, one_at_a_time)).collect();
        let expected: Vec<_> = on(&Device::cpu(), 1, || rounds(true));
        for device in devices {
            assert!(on(device, 2, || rounds(false)) == expected, "on {device}");
        }
    }
}

/// The CPU's kernels with very low fusion limits, so that the planner reaches each limit.
static CRAMPED: LazyLock<Device> = LazyLock::new(|| {
    struct Cramped(Box<dyn Kernels>);
    impl Kernels for Cramped {
        fn base(&self) -> Option<&dyn Kernels> {
            Some(&*self.0)
        }
        fn fusion(&self) -> Fusion {
            Fusion::ALL.programs(6, 5)
        }
        fn run(&self, call: Call) -> Result<()> {
            let mut programs = call.passes().iter().map(|pass| pass.program);
            assert!(programs.all(|it| it.steps.len() <= 6 && it.inputs.len() <= 5));
            self.0.run(call)
        }
    }
    register("cramped", |setup| Ok(Cramped(kernels::open(&Device::cpu(), setup)?))).unwrap()
});

#[test]
fn one_plan_equals_one_operation_at_a_time() {
    let devices = [&Device::cpu(), &UNFUSED, &CRAMPED, &"reference".parse().unwrap()];
    for_all(600, graphs(&[1, 2, 3, 5], 24), |graph| graph.check(&devices));
}

#[test]
#[cfg_attr(not(feature = "slow"), ignore = "slow: cargo test --features slow")]
fn so_it_does_where_hoisting_and_threads_pay() {
    for_all(60, graphs(&[67, 200], 16), |graph| graph.check(&[&Device::cpu(), &CRAMPED]));
}

#[test]
fn so_it_does_on_gpus() {
    on_gpus(|gpu| for_all(25, graphs(&[3, 18], 16), |graph| graph.check(&[gpu])));
}
