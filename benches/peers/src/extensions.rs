//! Benchmarks of linear algebra and Fourier transforms, and of two training jobs that differentiate through them.

use anyhow::Result;
use blobmath::{
    DType::*,
    fft::{Frames, Window},
    linalg::{Factors::Reduced, Triangular},
    nn::Linear,
    optim::Optimizer,
    *,
};

use crate::{noise, row::Bench};

pub fn rows(bench: &Bench) -> Result<()> {
    for dtype in [F32, F64] {
        for [count, n] in
            [[1, 8], [1, 32], [1, 128], [1, 512], [1, 2048], [4096, 3], [1024, 8], [64, 24]]
        {
            factorisations(bench, count, n, dtype)?;
        }
        for [count, len] in
            [[1, 64], [1024, 64], [1, 1024], [256, 1000], [64, 4099], [1, 1 << 16], [1, 1 << 20]]
        {
            transforms(bench, &[count, len], dtype)?;
        }
        transforms(bench, &[4, 256, 256], dtype)?;
    }
    for points in [128, 1024] {
        gaussian_process(bench, points)?;
    }
    spectrogram_loss(bench, [2, 4096])?;
    spectrogram_loss(bench, [16, 16384])
}

/// Where a call has several outputs, only one is compared.
fn factorisations(bench: &Bench, count: usize, n: usize, dtype: DType) -> Result<()> {
    type Call = fn(&Blob, &Blob) -> blobmath::Result<Blob>;
    let calls: [(&str, Call); 8] = [
        ("cholesky", |a, _| linalg::cholesky(a).eval()),
        ("solve", |a, b| linalg::solve(a, b).eval()),
        ("inv", |a, _| linalg::inv(a).eval()),
        ("slogdet", |a, _| eval_all(linalg::slogdet(a)).map(|[_, log]| log)),
        ("qr", |a, _| eval_all(linalg::qr(a, Reduced)).map(|[_, r]| r)),
        ("svd", |a, _| eval_all(linalg::svd(a, Reduced)).map(|[_, s, _]| s)),
        ("eigh", |a, _| eval_all(linalg::eigh(a)).map(|[values, _]| values)),
        ("lstsq", |a, b| linalg::lstsq(a, b, None).eval()),
    ];
    for (name, call) in calls {
        let columns = if name == "lstsq" { n.div_ceil(2) } else { n };
        let Some(row) = bench.row(format!("linalg: {name} {count}x{n}x{columns} {dtype}")) else {
            continue;
        };
        let (mut a, b) = (noise([count, n, columns], dtype)?, noise([count, n, 4], dtype)?);
        // The other calls need a symmetric or a well-conditioned matrix.
        if !["svd", "lstsq"].contains(&name) {
            a = (a.matmul(a.expr().swap_axes(1, 2)) / n + eye([n, n], dtype) * 0.1).eval()?;
        }
        row.ours(b.clone(), |y| call(&a, &b).map(|new| *y = new))
            .python(&format!("linalg_{name}"), &[&a, &b])?
            .within(2e-3)
            .target("best", 1.0)
            .run_for(if n > 1000 { 3 } else { 7 })?;
    }
    Ok(())
}

/// Times Fourier transforms along all axes but the first.
fn transforms(bench: &Bench, shape: &[usize], dtype: DType) -> Result<()> {
    let (size, axes) =
        (Vec::from_iter(shape.iter().map(usize::to_string)).join("x"), &[1, 2][..shape.len() - 1]);
    for name in ["fft", "rfft"] {
        let Some(row) = bench.row(format!("fourier: {name} {size} {dtype}")) else { continue };
        let x = noise(&[shape, if name == "fft" { &[2] } else { &[] }].concat()[..], dtype)?;
        let transform = || if name == "fft" { fft::fft(&x, axes) } else { fft::rfft(&x, axes) };
        row.ours(x.clone(), |y| transform().eval().map(|new| *y = new))
            .python(&format!("fourier_{name}"), &[&x])?
            .target("best", 1.0)
            .run_for(7)?;
    }
    Ok(())
}

/// Times an Adam step on a Gaussian process's marginal likelihood, with a length scale for each feature.
fn gaussian_process(bench: &Bench, points: usize) -> Result<()> {
    let Some(row) = bench.row(format!("trains: Gaussian process, {points} points")) else {
        return Ok(());
    };
    let (x, y) = (noise([points, 4], F32)?, noise([points], F32)?);
    let mut logs = Blob::zeros([6], F32)?;
    let mut adam = Optimizer::adam(&logs, 1e-3)?;
    let step = |loss: &mut Blob| {
        adam.step(&mut logs, |logs| {
            let [scales, signal, noise] = logs.exp().split(0, [4, 1, 1]);
            let z = &x / scales;
            let squares = z.clone().square().sum(1);
            let distances = squares.clone().unsqueeze(1) + squares - z.clone().matmul(z.t()) * 2;
            let l =
                linalg::cholesky((distances * -0.5).exp() * signal + eye([points; 2], F32) * noise);
            let whitened = linalg::solve_triangular(&l, &y, Triangular::LOWER);
            whitened.square().sum(0) * 0.5 + l.diagonal(0).log().sum(0)
        })
        .map(|new| *loss = new)
    };
    row.ours(y.clone(), step).python("gaussian_process", &[&x, &y])?.target("PyTorch", 1.5).run()
}

/// Times an Adam step on the L1 distance between log spectrograms at three resolutions. The model is a linear layer
/// that maps 16 samples to 16.
fn spectrogram_loss(bench: &Bench, [batch, len]: [usize; 2]) -> Result<()> {
    let Some(row) = bench.row(format!("trains: spectrogram loss, {batch}x{len}")) else {
        return Ok(());
    };
    let (x, target, first) =
        (noise([batch, len], F32)?, noise([batch, len], F32)?, Linear::new(16, 16)?);
    let windows = [256, 512, 1024]
        .map(|len| Window::Hann.periodic(len, F32).expect("f32 is a valid dtype for a window"));
    let (mut model, mut adam) = (first.clone(), Optimizer::adam(&first, 1e-3)?);
    let step = |loss: &mut Blob| {
        adam.step(&mut model, |model| {
            let y = model.forward(x.expr().reshape([INFER, 16])).reshape([batch, len]);
            windows.iter().fold(Expr::from(0), |sum, window| {
                let frames = Frames::new(window.len()).window(window);
                let [ours, wanted] = [y.clone(), target.expr()]
                    .map(|it| (fft::abs(fft::stft(it, &frames)) + 1e-5).log());
                sum + (ours - wanted).abs().mean(..)
            })
        })
        .map(|new| *loss = new)
    };
    let bias = first.bias.as_ref().expect("a new linear layer has a bias");
    row.ours(x.clone(), step)
        .python("spectrogram_loss", &[&x, &target, &first.weight, bias])?
        .target("PyTorch", 1.5)
        .run()
}
