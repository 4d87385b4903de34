//! Measures the overhead of expression graphs: how time and peak memory grow with the number of nodes, and the cost of
//! replaying a plan. Prints the tables of `docs/performance.md`.

use std::{hint::black_box, time::Instant};

use blobmath::{
    kernels::{Call, Fusion, Kernels, Query},
    *,
};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Extends a graph by one round, given the graph so far and a weight matrix.
type Round = for<'a> fn(Expr<'a>, &'a Blob) -> Expr<'a>;

/// The graphs to measure: a name, the number of nodes that one round adds, and the round.
const GRAPHS: [(&str, usize, Round); 4] = [
    ("`e * 0.5 + w`", 4, |e, w| e * 0.5 + w),
    ("`(e + e.t()) * 0.5`", 4, |e, _| (e.clone() + e.t()) * 0.5),
    ("`e - mean(e)`", 2, |e, _| e.clone() - e.reduce_all(Reducer::Mean)),
    ("`dot(e, w).tanh()`", 3, |e, w| dot(e, w).tanh()),
];

fn noise(shape: impl Into<Shape>) -> Result<Blob> {
    let mut blob = Blob::zeros(shape, DType::F32)?;
    sample_uniform(-0.3, 0.3, &mut blob).map(|()| blob)
}

fn graph<'a>(round: Round, rounds: usize, weights: &'a Blob) -> Expr<'a> {
    (0..rounds).fold(weights.expr(), |e, _| round(e, weights))
}

fn seconds(work: impl FnOnce() -> Result<Blob>) -> Result<f64> {
    let start = Instant::now();
    black_box(work()?);
    Ok(start.elapsed().as_secs_f64())
}

fn median(runs: usize, measure: impl FnMut(usize) -> Result<f64>) -> Result<f64> {
    let mut all = (0..runs).map(measure).collect::<Result<Vec<_>>>()?;
    all.sort_by(f64::total_cmp);
    Ok(all[runs / 2])
}

/// Times building, evaluating and dropping a graph: first in a new context, and again once its plan is cached.
fn growth() -> Result<()> {
    println!("| each round | nodes | first | again | peak memory |\n|---|---|---|---|---|");
    let weights = noise([16, 16])?;
    for (name, nodes_per_round, round) in GRAPHS {
        for nodes in [1_000, 10_000, 100_000] {
            let once = || seconds(|| graph(round, nodes / nodes_per_round, &weights).eval());
            let new_context = || Context::builder(Device::cpu()).threads(1).build()?.pin();
            let first = median(9, |_| new_context().and_then(|()| once()))?;
            let again = median(9, |_| once())?;
            // Measure memory on a new thread, because this thread keeps the memory of earlier graphs for reuse.
            let before = HEAP.current_usage();
            HEAP.reset_peak_usage();
            std::thread::scope(|scope| scope.spawn(|| new_context().and_then(|()| once())).join())
                .expect("the measuring thread does not panic")?;
            let peak = (HEAP.peak_usage() - before) as f64 / f64::from(1 << 20);
            let [first, again] = [first, again].map(|seconds| seconds * 1e3);
            println!("| {name} | {nodes} | {first:.2} ms | {again:.2} ms | {peak:.2} MiB |");
        }
    }
    Ok(())
}

/// A kernel table that does nothing, so that only the dispatch overhead is timed.
struct Idle;

impl Kernels for Idle {
    fn fusion(&self) -> Fusion {
        Fusion::ALL
    }

    fn supports(&self, _: Query) -> bool {
        true
    }

    fn run(&self, call: Call) -> Result<()> {
        black_box(&call);
        Ok(())
    }
}

/// Builds the gradients of an MLP's squared error with respect to its weights and biases.
fn gradients<'a>(x: &'a Blob, layers: &'a [[Blob; 2]]) -> Vec<Expr<'a>> {
    let mut activations = vec![x.expr()];
    for [w, b] in layers {
        activations.push((dot(activations[activations.len() - 1].clone(), w) + b).relu());
    }
    let (mut dy, mut gradients) = (activations[layers.len()].clone() - x, Vec::new());
    for ([w, _], input) in layers.iter().zip(&activations).rev() {
        gradients.push(dot(input.clone().t(), dy.clone()));
        gradients.push(dy.clone().reduce_except(Reducer::Sum, 1));
        dy = dot(dy, w.t()) * input.clone().relu_grad();
    }
    gradients
}

fn overhead() -> Result<()> {
    let (x, weights) = (noise([16, 16])?, noise([16, 16])?);
    let layers =
        (0..8).map(|_| Ok([noise([16, 16])?, noise([16])?])).collect::<Result<Vec<_>>>()?;
    Context::new(kernels::register("idle", |_| Ok(Idle))?)?.pin()?;

    println!(
        "\n| step | kernel calls | replay, for each | with building the graph |\n|---|---|---|---|"
    );
    for (name, _, round) in &GRAPHS[2..] {
        per_call(&format!("100 rounds of {name}"), || vec![graph(*round, 100, &weights)])?;
    }
    per_call("all gradients of 8 layers", || gradients(&x, &layers))
}

fn per_call<'a>(name: &str, build: impl Fn() -> Vec<Expr<'a>>) -> Result<()> {
    const REPEATS: u32 = 200;
    let (built, before) = (build(), current::stats()?.kernel_calls);
    eval_all(built.clone())?;
    let calls = current::stats()?.kernel_calls - before;
    let time = |values: &dyn Fn() -> Vec<Expr<'a>>| {
        median(31, |_| {
            let start = Instant::now();
            (0..REPEATS).try_for_each(|_| eval_all(values()).map(drop))?;
            Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(REPEATS) / calls as f64)
        })
    };
    let (replay, whole) = (time(&|| built.clone())?, time(&build)?);
    println!("| {name} | {calls} | {replay:.0} ns | {whole:.0} ns |");
    Ok(())
}

fn main() -> Result<()> {
    growth().and_then(|()| overhead())
}
