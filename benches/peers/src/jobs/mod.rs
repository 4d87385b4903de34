//! Benchmarks of training jobs with recurrent loops, expert routing, sparse embeddings and dropout. A timed call takes
//! one step on each of a few batches, and returns their losses.

mod models;

use anyhow::Result;
use blobmath::{DType::*, nn::*, optim::Optimizer, *};
use blobmath_models::ResNet;
use models::{Mixture, Recommender, Tagger};

use crate::{networks::DistilGpt2, noise, row::Bench};

const BATCHES: usize = 4;
const CLASSES: usize = 10;

pub fn rows(bench: &Bench) -> Result<()> {
    for [width, batch, positions] in [[32, 16, 300], [128, 32, 100], [256, 64, 50], [512, 32, 50]] {
        for has_lengths in [false, true] {
            let size = [width, batch, positions];
            tagger(bench, "LSTM", size, has_lengths, Lstm::new(width, width, 1)?, |it, x| {
                it.forward(x).0
            })?;
            tagger(bench, "GRU", size, has_lengths, Gru::new(width, width, 1)?, |it, x| {
                it.forward(x).0
            })?;
        }
    }
    mixture(bench, 64, 256)?;
    mixture(bench, 256, 1024)?;
    recommender(bench)?;
    distilgpt2(bench)?;
    resnet18(bench)
}

fn integers(shape: impl Into<Shape>, low: usize, high: usize) -> Result<Blob> {
    let mut blob = Blob::zeros(shape, I64)?;
    sample_integers(low as i128, high as i128, &mut blob)?;
    Ok(blob)
}

/// Lists the operands for the Python peer: the batches, then the model's initial weights.
fn operands<'a>(batches: &[&'a Blob], model: &'a impl Parameters) -> Vec<&'a Blob> {
    batches.iter().copied().chain(model.named().into_iter().map(|(_, blob)| blob)).collect()
}

fn steps(
    mut step: impl FnMut(usize) -> blobmath::Result<Blob>,
) -> impl FnMut(&mut Blob) -> blobmath::Result<()> {
    move |losses| {
        (0..losses.len())
            .try_for_each(|batch| assign(&mut losses.view_mut().index(0, batch)?, step(batch)?))
    }
}

fn tagger<R: Parameters + Clone>(
    bench: &Bench,
    kind: &str,
    [width, batch, positions]: [usize; 3],
    has_lengths: bool,
    recurrent: R,
    forward: for<'a> fn(&'a R, Sequences<'a>) -> Expr<'a>,
) -> Result<()> {
    let name = format!(
        "job: {kind} of {width}, {batch}x{positions}{}",
        if has_lengths { ", with lengths" } else { "" }
    );
    let Some(row) = bench.row(name) else { return Ok(()) };
    let first = Tagger { recurrent, head: Linear::new(width, CLASSES)? };
    let mut model = Tagger { recurrent: first.recurrent.clone(), head: first.head.clone() };
    let (x, labels) = (
        noise([BATCHES, batch, positions, width], F32)?,
        integers([BATCHES, batch, positions], 0, CLASSES)?,
    );
    let lengths = integers(
        [BATCHES, batch],
        if has_lengths { positions / 2 } else { positions },
        positions + 1,
    )?;
    let mut adam = Optimizer::adam(&model, 1e-3)?;
    let step = |index: usize| {
        let own = lengths.index(0, index)?;
        let longest = own.max(..).item()? as usize;
        let [x, labels] =
            [x.index(0, index)?.slice(1, ..longest)?, labels.index(0, index)?.slice(1, ..longest)?];
        adam.step(&mut model, |model| {
            let input = if has_lengths { Sequences::new(x).lengths(own) } else { x.into() };
            model.head.forward(forward(&model.recurrent, input)).cross_entropy(-1, labels)
        })
    };
    let row = row.ours(Blob::zeros([BATCHES], F32)?, steps(step));
    row.python(&format!("{kind}_job"), &operands(&[&x, &labels, &lengths], &first))?
        .target("best", 1.5)
        .run()
}

fn mixture(bench: &Bench, width: usize, tokens: usize) -> Result<()> {
    let Some(row) = bench.row(format!("job: 16 layers of 8 experts of {width}, {tokens} tokens"))
    else {
        return Ok(());
    };
    let new = || (0..16).map(|_| Mixture::new(width, 8)).collect::<blobmath::Result<Vec<_>>>();
    let (first, mut model, x) = (new()?, new()?, noise([BATCHES, tokens, width], F32)?);
    model.load_from(first.named())?;
    let mut adam =
        Optimizer::adam(&model, 1e-4)?.allow_unused(|name, _| name.contains("experts"))?;
    let step = |index: usize| {
        let x = x.index(0, index)?;
        adam.step(&mut model, |layers| {
            Expr::from(layers.iter().try_fold(x.expr(), |x, layer| layer.forward(x)))
                .squared_error(0)
        })
    };
    let row = row.ours(Blob::zeros([BATCHES], F32)?, steps(step));
    row.python("mixture_job", &operands(&[&x], &first))?.within(1e-3).target("best", 1.5).run_for(5)
}

fn recommender(bench: &Bench) -> Result<()> {
    const ROWS: usize = 1_000_000;
    let Some(row) = bench.row("job: a recommender with a million rows") else { return Ok(()) };
    let (first, mut model, shape) =
        (Recommender::new(ROWS, 32)?, Recommender::new(ROWS, 32)?, [64, 2048]);
    model.load_from(first.named())?;
    let data = [&integers(shape, 0, ROWS)?, &integers(shape, 0, ROWS / 10)?, &noise(shape, F32)?];
    let mut adam = Optimizer::adam(&model, 0.01)?.sparse(|_, _| true)?;
    let step = |index: usize| {
        let batch = [data[0].index(0, index)?, data[1].index(0, index)?, data[2].index(0, index)?];
        adam.step(&mut model, |model| model.loss(batch))
    };
    let row = row.ours(Blob::zeros([shape[0]], F32)?, steps(step));
    row.python("recommender_job", &operands(&data, &first))?.target("best", 2.0).run()
}

/// Our dropout masks differ from PyTorch's, so the losses agree only roughly. A first loss without dropout must agree
/// closely.
fn distilgpt2(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("job: distilgpt2 with attention dropout and padding") else {
        return Ok(());
    };
    let (mut weights, mut model) = (bench.exported("distilgpt2")?, DistilGpt2::new()?);
    let [ids, labels] = ["input", "labels"]
        .map(|name| weights.remove(name).expect("the export has the input and the labels"));
    model.load_from(weights)?;
    let lengths = Blob::from_vec([4], vec![128i64, 100, 80, 113])?;
    let labels = lengths.length_mask(128).select(labels, -100).eval()?;
    fn loss<'a>(
        model: &'a DistilGpt2,
        [ids, labels, lengths]: [&'a Blob; 3],
        dropout: f64,
    ) -> Expr<'a> {
        let how = Attend::new().causal().key_lengths(lengths).dropout(dropout);
        model.attending(ids, how).cross_entropy(-1, Labels::new(labels).ignore(-100))
    }
    let batch = [&ids, &labels, &lengths];
    bench.compare("distilgpt2_loss", &batch, &[loss(&model, batch, 0.0).item()?], 1e-4)?;
    let mut adamw = Optimizer::adamw(&model, 1e-5)?;
    let row = row.ours(
        Blob::zeros([1], F32)?,
        steps(|_| adamw.step(&mut model, |model| loss(model, batch, 0.1))),
    );
    row.python("distilgpt2_job", &batch)?.within(0.05).target("best", 1.5).run_for(5)
}

fn resnet18(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("job: ResNet-18 from a .pth") else { return Ok(()) };
    let (mut model, x, labels) =
        (ResNet::new(18, 1000)?, noise([16, 3, 224, 224], F32)?, integers([16], 0, 1000)?);
    model.load(bench.export("resnet18.pth")?)?;
    let mut sgd = Optimizer::sgd(&model, 1e-3)?.momentum(0.9)?;
    let step = |_| sgd.step(&mut model, |model| model.forward(x.expr()).cross_entropy(1, &labels));
    let row = row.ours(Blob::zeros([2], F32)?, steps(step));
    row.python("resnet18_job", &[&x, &labels])?.within(1e-3).target("best", 1.5).run_for(5)
}
