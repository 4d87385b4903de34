//! Benchmarks a training step and the main kernels on the default context, to tell whether a change helped. For
//! comparisons with other libraries, see `benches/peers`.

use blobmath::*;
use blobmath_examples::train::model;
use criterion::{Criterion, Throughput};

/// An operation that reads its first argument and writes its second.
type Kernel = fn(&Blob, &mut Blob) -> Result<()>;

fn noise(shape: impl Into<Shape>) -> Result<Blob> {
    let mut blob = Blob::zeros(shape, DType::F32)?;
    sample_uniform(0, 1, &mut blob).map(|()| blob)
}

fn step(criterion: &mut Criterion) -> Result<()> {
    let (x, labels) = (noise([128, 784])?, (&noise([128])? * 10).cast(DType::U8).eval()?);
    let mut model = model::Mlp::new([784, 256, 128, 10])?;
    let mut adam = optim::Optimizer::adam(&model, model::RATE)?;
    criterion.bench_function("training step", |b| {
        b.iter(|| adam.step(&mut model, |model| model.loss(&x, &labels)).unwrap())
    });
    Ok(())
}

fn products(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("gemm");
    for [m, n, k] in
        [[32; 3], [256; 3], [1024; 3], [128, 256, 784], [8, 1536, 384], [1024, 1, 1024]]
    {
        let (a, b, mut c) = (noise([m, k])?, noise([k, n])?, noise([m, n])?);
        group.throughput(Throughput::Elements((2 * m * n * k) as u64));
        group.bench_function(format!("{m}x{n}x{k}"), |it| {
            it.iter(|| mm_dot(&a, &b, &mut c).unwrap())
        });
    }
    Ok(())
}

fn streaming(criterion: &mut Criterion) -> Result<()> {
    let kernels: [(&str, Kernel); 7] = [
        ("axpy", |x, y| axpy(0.5, x, y)),
        ("fused", |x, y| update(y, |y| y * 0.9 + x.expr().square() * 0.1)),
        ("exp", |x, y| exp(x, y)),
        ("transpose", |x, y| copy(x.t(), y)),
        ("sum", |x, y| mv_sum_row(1, 0, x, &mut y.slice_mut(0, ..1)?)),
        ("softmax", |x, y| softmax(1, x, y)),
        ("gaussian", |_, y| sample_gaussian(0, 1, y)),
    ];
    for side in [4, 512] {
        let mut group = criterion.benchmark_group(format!("{side}x{side}"));
        let (x, mut y) = (noise([side; 2])?, noise([side; 2])?);
        for (name, kernel) in kernels {
            group.bench_function(name, |b| b.iter(|| kernel(&x, &mut y).unwrap()));
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    [step, products, streaming].into_iter().try_for_each(|benches| benches(&mut criterion))
}
