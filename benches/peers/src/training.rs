//! Benchmarks of the MLP's training step and of Adam's update.

use std::mem::swap;

use anyhow::Result;
use blobmath::{Blob, Context, DType::*, Device, Expr, nn::Parameters, optim, update};
use blobmath_benches::in_parallel;
use blobmath_examples::{
    by_hand::model::{self as by_hand, Parameter},
    train::model::{Mlp, RATE},
};
use candle_core::{Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW, loss::cross_entropy};
use fearless_simd::{Level, dispatch};
use rayon::prelude::*;

use crate::{
    noise,
    products::widen,
    row::{Bench, timer},
};

const LAYERS: [usize; 4] = [784, 256, 128, 10];
const BATCH: usize = 128;

pub fn rows(bench: &Bench) -> Result<()> {
    step(bench, "training step", 1.0)?;
    // Tiny inputs give gradients whose squares are subnormal, as happens in late epochs.
    step(bench, "training step, subnormal moments", 1e-18)?;
    for len in [235_000, 16_000_000] {
        let mean = |m: f32, [g, _]: [f32; 2]| m * 0.9 + g * 0.1;
        adam(bench, "mean", len, |m, [g, _]| m * 0.9 + g * 0.1, mean)?;
        let square = |v: f32, [g, _]: [f32; 2]| v * 0.999 + g * g * 0.001;
        adam(bench, "mean_square", len, |v, [g, _]| v * 0.999 + g.square() * 0.001, square)?;
        let weights = |w: f32, [m, v]: [f32; 2]| w - m / (v.sqrt() + 1e-8) * 0.001;
        adam(bench, "weights", len, |w, [m, v]| w - m / (v.sqrt() + 1e-8) * 0.001, weights)?;
        whole_adam(bench, len)?;
    }
    crowded(bench)?;
    inside_rayon(bench)
}

fn batch(scale: f64) -> Result<[Blob; 2]> {
    let x = (noise([BATCH, LAYERS[0]], F32)?.expr().abs() * scale).eval()?;
    Ok([x, (noise([BATCH], F32)?.expr().abs() * 9.99).cast(I64).eval()?])
}

/// Times a training step. The contenders are compared by the loss of their second step.
fn step(bench: &Bench, name: &str, scale: f64) -> Result<()> {
    let Some(row) = bench.row(name) else { return Ok(()) };
    let ([x, labels], mut ours) = (batch(scale)?, Trainer::new()?);
    // The peers and the hand-written step store their weights as (inputs, outputs).
    let weights = ours.model.named().into_iter().map(|(_, blob)| blob.expr().t().eval());
    let weights = weights.collect::<Result<Vec<Blob>, _>>()?;
    let mut candle = CandleMlp::new(&x, &labels, &weights)?;
    let mut by_hand = by_hand::Mlp::new(LAYERS, F32)?;
    by_hand.parameters().zip(&weights).for_each(|(it, blob)| it.value = blob.clone());
    ours.step(&x, &labels)?;
    by_hand.step(&x, &labels)?;
    candle.step()?;
    let second_loss = by_hand.step(&x, &labels)?.item()?;
    let by_hand = timer(by_hand, |model| drop(model.step(&x, &labels).unwrap()));
    row.ours(Blob::zeros([], F32)?, |loss| ours.step(&x, &labels).map(|new| *loss = new))
        .python("training_step", &[&x, &labels].into_iter().chain(&weights).collect::<Vec<_>>())?
        .peer("candle", 0.0, |loss| *loss = candle.step().unwrap(), |&loss| vec![loss.into()])
        .yardstick("by hand", Some(vec![second_loss]), by_hand)
        .fma_limit(4 * multiply_adds())
        .target("by hand", 1.0)
        .target("PyTorch", if bench.threads == 1 { 1.8 } else { 2.5 })
        .target("torch.compile", 1.5)
        .target("JAX", 1.5)
        .run_for(31)
}

/// Counts the multiply-adds of a step. Each layer has three matrix products, except that the first needs no gradient
/// for the images.
fn multiply_adds() -> usize {
    let sizes = LAYERS.windows(2).map(|pair| BATCH * pair[0] * pair[1]);
    3 * sizes.sum::<usize>() - BATCH * LAYERS[0] * LAYERS[1]
}

struct Trainer {
    model: Mlp,
    adam: optim::Optimizer,
}

impl Trainer {
    fn new() -> blobmath::Result<Trainer> {
        let model = Mlp::new(LAYERS)?;
        Ok(Trainer { adam: optim::Optimizer::adam(&model, RATE)?, model })
    }

    fn step(&mut self, x: &Blob, labels: &Blob) -> blobmath::Result<Blob> {
        self.adam.step(&mut self.model, |model| model.loss(x, labels))
    }
}

struct CandleMlp {
    x: Tensor,
    labels: Tensor,
    weights: Vec<Var>,
    optimizer: AdamW,
}

impl CandleMlp {
    fn new(x: &Blob, labels: &Blob, weights: &[Blob]) -> Result<CandleMlp> {
        let cpu = &candle_core::Device::Cpu;
        let tensor = |blob: &Blob| {
            anyhow::Ok(Tensor::from_slice(blob.as_slice::<f32>()?, &blob.shape()[..], cpu)?)
        };
        let weights = weights
            .iter()
            .map(|blob| Ok(Var::from_tensor(&tensor(blob)?)?))
            .collect::<Result<Vec<_>>>()?;
        let optimizer =
            AdamW::new(weights.clone(), ParamsAdamW { weight_decay: 0.0, ..Default::default() })?;
        Ok(CandleMlp {
            x: tensor(x)?,
            labels: Tensor::new(labels.as_slice::<i64>()?, cpu)?,
            weights,
            optimizer,
        })
    }

    fn step(&mut self) -> Result<f32> {
        let layer = |x: &Tensor, at: usize| {
            x.matmul(&self.weights[at])?.broadcast_add(&self.weights[at + 1])
        };
        let logits = layer(&layer(&layer(&self.x, 0)?.relu()?, 2)?.relu()?, 4)?;
        let loss = cross_entropy(&logits, &self.labels)?;
        self.optimizer.backward_step(&loss)?;
        Ok(loss.to_scalar()?)
    }
}

fn adam(
    bench: &Bench,
    name: &str,
    len: usize,
    expression: for<'e> fn(Expr<'e>, [Expr<'e>; 2]) -> Expr<'e>,
    by_hand: impl Fn(f32, [f32; 2]) -> f32 + Copy + Sync,
) -> Result<()> {
    let Some(row) = bench.row(format!("Adam's {name}, {len}")) else { return Ok(()) };
    let (old, first, second) =
        (noise([len], F32)?, noise([len], F32)?, (noise([len], F32)?.expr() + 2).eval()?);
    let level = Level::new();
    let hand_loop = move |(to, first, second): &mut (&mut [f32], &[f32], &[f32])| {
        dispatch!(level, _ => for ((to, &first), &second) in to.iter_mut().zip(*first).zip(*second) {
            *to = by_hand(*to, [first, second]);
        });
    };
    let (mut own, share) = (old.to_vec::<f32>()?, len.div_ceil(bench.threads));
    let (firsts, seconds) = (first.as_slice()?, second.as_slice()?);
    hand_loop(&mut (&mut own, firsts, seconds));
    let result = widen(&own);
    let shares = own.chunks_mut(share).zip(firsts.chunks(share)).zip(seconds.chunks(share));
    let shares = shares.map(|((to, first), second)| (to, first, second)).collect();
    row.ours(old.clone(), |to| update(to, |old| expression(old, [first.expr(), second.expr()])))
        .python(&format!("adam_{name}"), &[&old, &first, &second])?
        .yardstick("a hand loop", Some(result), in_parallel(shares, hand_loop))
        .target("a hand loop", 1.0 / 1.5)
        .target("numexpr", 2.0)
        .run()
}

/// Times all three of Adam's updates in one pass. The contenders are compared by the weights after their first step.
fn whole_adam(bench: &Bench, len: usize) -> Result<()> {
    let Some(row) = bench.row(format!("Adam in one pass, {len}")) else { return Ok(()) };
    let (weights, gradient, zeros) =
        (noise([len], F32)?, noise([len], F32)?, Blob::zeros([len], F32)?);
    let mut parameter = Parameter {
        value: zeros.clone(),
        gradient: gradient.clone(),
        mean: zeros.clone(),
        mean_square: zeros,
    };
    let mut steps = 0;
    let step = |value: &mut Blob| {
        steps += 1;
        swap(value, &mut parameter.value);
        parameter.adam(steps).map(|()| swap(value, &mut parameter.value))
    };
    row.ours(weights.clone(), step)
        .python("adam", &[&weights, &gradient])?
        .target("PyTorch", 1.0)
        .run()
}

/// Measures oversubscription: the same training steps run on eight callers that each have the whole thread budget, or
/// on one single-threaded caller for each core.
fn crowded(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("eight callers").filter(|_| bench.threads > 1) else { return Ok(()) };
    let [x, labels] = &batch(1.0)?;
    let callers = |count: usize, budget: usize| {
        let work = move |trainer: &mut _| train(trainer, x, labels, 8 * 8 / count);
        anyhow::Ok(in_parallel(trainers(count, budget)?, work))
    };
    row.yardstick("blobmath", Some(vec![]), callers(8, bench.threads)?)
        .yardstick("one for each core", None, callers(bench.threads, 1)?)
        .target("one for each core", 0.9)
        .run()
}

/// Times eight training jobs on the application's rayon pool. Their contexts have either the whole thread budget or one
/// thread each.
fn inside_rayon(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("callers inside rayon").filter(|_| bench.threads > 1) else {
        return Ok(());
    };
    let [x, labels] = &batch(1.0)?;
    let jobs = |budget: usize| {
        anyhow::Ok(timer(trainers(8, budget)?, move |jobs| {
            jobs.par_iter_mut().for_each(|trainer| train(trainer, x, labels, 8));
        }))
    };
    row.yardstick("blobmath", Some(vec![]), jobs(bench.threads)?)
        .yardstick("one thread each", None, jobs(1)?)
        .target("one thread each", 0.9)
        .run()
}

fn trainers(count: usize, budget: usize) -> Result<Vec<(Context, Trainer)>> {
    let context = || Context::builder(Device::cpu()).threads(budget).build();
    (0..count).map(|_| Ok((context()?, Trainer::new()?))).collect()
}

fn train((context, model): &mut (Context, Trainer), x: &Blob, labels: &Blob, steps: usize) {
    context.run(|| (0..steps).for_each(|_| drop(model.step(x, labels).unwrap())));
}
