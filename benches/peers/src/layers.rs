//! Benchmarks of attention, rotary embeddings and normalisation layers.

use anyhow::Result;
use blobmath::{DType::*, *};

use crate::{noise, row::Bench};

pub fn rows(bench: &Bench) -> Result<()> {
    for len in [128, 512, 2048, 8192] {
        let shape = [(1024 / len).max(1), if len > 2048 { 2 } else { 8 }, len, 64];
        attention(bench, shape)?;
    }
    if let Some(row) = bench.row("rotary 32x256x64") {
        let (x, angles) = (noise([32, 256, 64], F32)?, noise([256, 32], F32)?);
        row.ours(x.clone(), |y| assign(y, x.rotary(Pairs::Halves, &angles)))
            .python("rotary", &[&x, &angles])?
            .copy_limit(8 * x.len())
            .run()?;
    }
    if let Some(row) = bench.row("RMS norm") {
        let x = noise([256, 1024], F32)?;
        row.ours(x.clone(), |y| assign(y, x.rms_norm(1e-5)))
            .python("rms_norm", &[&x; 3])?
            .copy_limit(8 * x.len())
            .run()?;
    }
    if let Some(row) = bench.row("batch norm and gradient 32x64x28x28") {
        let (x, dy) = (noise([32, 64, 28, 28], F32)?, noise([32, 64, 28, 28], F32)?);
        row.ours(x.clone(), |dx| assign(dx, (x.batch_norm(1e-5) * &dy).sum(..).grad(&x)))
            .python("batch_norm", &[&x, &dy])?
            .run()?;
    }
    Ok(())
}

fn attention(bench: &Bench, shape: [usize; 4]) -> Result<()> {
    let name = format!("causal attention {}", shape.map(|extent| extent.to_string()).join("x"));
    let [q, k, v, dy] =
        &[noise(shape, F32)?, noise(shape, F32)?, noise(shape, F32)?, noise(shape, F32)?];
    let forward = || q.attention(k, v, Attend::new().causal());
    if let Some(row) = bench.row(&name) {
        row.ours(q.clone(), |y| assign(y, forward()))
            .python("attention", &[q, k, v])?
            .target("PyTorch", 1.2)
            .run_for(7)?;
    }
    let Some(row) = bench.row(format!("{name}, and gradients")) else { return Ok(()) };
    let both = |dk: &mut Blob| {
        let loss = (forward() * dy).sum(..);
        eval_all([q, k, v].map(|it| loss.grad(it))).map(|[_, new, _]| *dk = new)
    };
    row.ours(k.clone(), both).python("attention", &[q, k, v, dy])?.target("PyTorch", 1.2).run_for(7)
}
