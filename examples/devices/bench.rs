//! The GPU benchmark of `devices --bench`. `benches/peers/gpu.py` prints the same rows for PyTorch.

use std::{iter, time::Instant};

use anstream::println;
use blobmath::{DType::*, nn::Parameters, optim::Optimizer, *};
use blobmath_examples::{
    cnn::model::Cnn,
    gpt::model::{CONTEXT, Gpt},
    train::model::{Mlp, RATE},
};

/// An operation that reads its first argument and writes its second.
type Work = fn(&Blob, &mut Blob) -> Result<()>;

/// The memory-bound operations: a name, the operation, and its memory traffic in multiples of one operand's size.
const STREAMING: [(&str, Work, f64); 9] = [
    ("copy", |x, y| copy(x, y), 2.0),
    ("axpy", |x, y| axpy(0.5, x, y), 3.0),
    ("fused", |x, y| update(y, |y| y * 0.9 + x.expr().square() * 0.1), 3.0),
    (
        "sum of all",
        |x, y| {
            assign(&mut y.view_mut().index(0, 0)?.index(0, 0)?, x.expr().reduce_all(Reducer::Sum))
        },
        1.0,
    ),
    ("sum of rows", |x, y| mv_sum_row(1, 0, x, &mut y.slice_mut(0, ..1)?), 1.0),
    ("sum of columns", |x, y| mv_sum_col(1, 0, x, &mut y.slice_mut(1, ..1)?), 1.0),
    ("softmax", |x, y| softmax(1, x, y), 2.0),
    ("layer norm", |x, y| assign(y, x.expr().layer_norm(1e-5)), 2.0),
    ("transpose", |x, y| copy(x.t(), &mut y.view_mut().reshape(x.t().shape())?), 2.0),
];

pub fn run(small: bool) -> Result<()> {
    let (side, bytes) = if small { (256, 4 << 20) } else { (4096, 1 << 30) };
    for dtype in [F32, F16, BF16] {
        let (a, mut c) = (noise([side; 2], dtype)?, noise([side; 2], dtype)?);
        let time = median(|| mm_dot(&a, &a, &mut c))?;
        let rate = 2.0 * (side as f64).powi(3) / time / 1e9;
        report(&format!("GEMM {side}³ {dtype}"), time, format!("{rate:.0} GFLOP/s"));
    }

    let mut rate_of_copy = None;
    for dtype in [F32, BF16] {
        let shape = [bytes / dtype.size() / 1024, 1024];
        let (x, mut y) = (noise(shape, dtype)?, noise(shape, dtype)?);
        for (name, work, passes) in STREAMING {
            let (name, time) = (format!("{name} {dtype}"), median(|| work(&x, &mut y))?);
            let rate = passes * bytes as f64 / time / 1e9;
            let share = 100.0 * rate / *rate_of_copy.get_or_insert(rate);
            report(&name, time, format!("{rate:.0} GB/s, {share:.0}% of the first copy"));
        }
    }

    let ids = |shape: &[usize], end: f64| (&noise(shape, F32)? * (end - 0.01)).cast(I32).eval();
    let (mlp, batch) =
        (Mlp::new([784, 256, 128, 10])?, [noise([128, 784], F32)?, ids(&[128], 10.0)?]);
    step("MLP step", Optimizer::adam(&mlp, RATE)?, mlp, batch, Mlp::loss)?;
    let (cnn, batch) = (Cnn::new(28, 10)?, [noise([64, 1, 28, 28], F32)?, ids(&[64], 10.0)?]);
    step("CNN step", Optimizer::adam(&cnn, RATE)?, cnn, batch, |model, x, labels| {
        model.forward(x.expr()).cross_entropy(-1, Labels::new(labels).bounds(Bounds::Clip))
    })?;
    let (gpt, batch) = (Gpt::new(65)?, [ids(&[12, CONTEXT], 65.0)?, ids(&[12, CONTEXT], 65.0)?]);
    step(
        "GPT step",
        Optimizer::adamw(&gpt, RATE)?.clip_norm(1.0)?,
        gpt,
        batch,
        |model, x, labels| {
            model.forward(x).cross_entropy(-1, Labels::new(labels).bounds(Bounds::Clip))
        },
    )?;
    layers(side)?;

    let (x, mut y) = (noise([16], F32)?, noise([16], F32)?);
    let launches = || {
        current::synchronize()?;
        let start = Instant::now();
        (0..500).try_for_each(|_| axpy(0.5, &x, &mut y))?;
        Ok(start.elapsed().as_secs_f64() / 500.0)
    };
    report("a launch", median_of(launches)?, "of the host's time".into());
    Ok(())
}

/// Times attention, convolution and quantised linear layers. When `side` is 4,096, their sizes match layers of
/// ResNet-50 and of a language model with 8 billion parameters.
fn layers(side: usize) -> Result<()> {
    let heads = noise([4, 8, side / 2, 64], F32)?;
    let (image, filters) = (noise([side / 128, 128, 28, 28], F32)?, noise([128, 128, 3, 3], F32)?);
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        current::with_precision(precision, || {
            let time = median(|| {
                heads.attention(&heads, &heads, Attend::new().causal()).eval().map(drop)
            })?;
            report(&format!("attention {precision}"), time, format!("causal, {}", heads.shape()));
            let time = median(|| image.conv(&filters, Slide::new().padding(1)).eval().map(drop))?;
            report(&format!("convolution {precision}"), time, format!("3x3, {}", image.shape()));
            Ok::<_, Error>(())
        })?;
    }
    let (query, keys) = (noise([1, 32, 1, 128], BF16)?, noise([1, 8, side, 128], BF16)?);
    let time = median(|| query.attention(&keys, &keys, Attend::new()).eval().map(drop))?;
    report("decoding's attention", time, keys.shape().to_string());
    let (weights, prompt) = (noise([4 * side, side], F32)?, noise([side / 8 + 64, side], F32)?);
    for encoding in [Encoding::BF16, Encoding::Q4_K] {
        let weights = Quantized::new(&weights, encoding)?;
        for (name, x) in [("decoding", prompt.slice(0, ..1)?), ("prompt", prompt.view())] {
            let product = || current::with_precision(Precision::Bf16, || weights.linear(&x).eval());
            report(
                &format!("{name} {encoding}"),
                median(|| product().map(drop))?,
                x.shape().to_string(),
            );
        }
    }
    Ok(())
}

/// Times a training step. The batch is marked as written on the host before each step, so the time includes its upload.
fn step<M: Parameters>(
    name: &str,
    mut optimizer: Optimizer,
    mut model: M,
    [mut x, labels]: [Blob; 2],
    loss: for<'a> fn(&'a M, &'a Blob, &'a Blob) -> Expr<'a>,
) -> Result<()> {
    let mut step = || {
        if x.dtype() == F32 {
            x.as_mut_slice::<f32>().map(drop)
        } else {
            x.as_mut_slice::<i32>().map(drop)
        }?;
        optimizer.step(&mut model, |model| loss(model, &x, &labels)).map(drop)
    };
    // On CUDA, warm up until every call has its specialised kernel.
    (0..if current::device()?.to_string().starts_with("cuda") { 260 } else { 0 })
        .try_for_each(|_| step())?;
    let (time, before) = (median(&mut step)?, current::stats()?);
    let after = step().and_then(|()| current::stats())?;
    let moved = |stats: &Stats| stats.bytes_uploaded + stats.bytes_downloaded;
    let (calls, bytes) = (after.kernel_calls - before.kernel_calls, moved(&after) - moved(&before));
    report(name, time, format!("{calls} calls, {bytes} bytes moved"));
    Ok(())
}

fn report(name: &str, seconds: f64, remark: String) {
    println!("{name:<22}{:>10.1} µs  {remark}", seconds * 1e6);
}

fn noise(shape: impl Into<Shape>, dtype: DType) -> Result<Blob> {
    let mut blob = Blob::zeros(shape, dtype)?;
    sample_uniform(0, 1, &mut blob).map(|()| blob)
}

/// Returns the median time of one call in seconds, after a warm-up that compiles the kernels.
fn median(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut time = |calls: u32| {
        let start = Instant::now();
        (0..calls).try_for_each(|_| work())?;
        current::synchronize().map(|()| start.elapsed().as_secs_f64() / f64::from(calls))
    };
    let calls = (0.03 / time(1).and_then(|_| time(1))?).clamp(1.0, 300.0) as u32;
    median_of(|| time(calls))
}

fn median_of(sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut samples = iter::repeat_with(sample).take(11).collect::<Result<Vec<_>>>()?;
    Ok(*samples.select_nth_unstable_by(5, f64::total_cmp).1)
}
