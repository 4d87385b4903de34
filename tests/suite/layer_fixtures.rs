//! Layers against PyTorch's. `tests/fixtures/make_layer_fixtures.py` describes the file.

use blobmath::{DType::*, nn::*, *};

use crate::common::*;

fn wave(shape: &[usize], phase: usize) -> Blob {
    let steps = (0..shape.iter().product::<usize>()).map(|step| (step * step) as f64);
    Blob::from_vec(shape, steps.map(|square| (square * 0.37 + phase as f64).sin()).collect())
        .unwrap()
}

fn weighted(values: Expr) -> Expr {
    let weights = values.shape().map_or_else(Expr::from, |shape| Expr::from(wave(&shape, 0)));
    (values * (weights + 2)).sum(..)
}

/// The shape of `y`, then the weighted sums.
fn summary<'a>(y: Expr<'a>, operands: impl IntoIterator<Item = &'a Blob>) -> Result<Vec<f64>> {
    let (shape, loss) = (y.shape()?, weighted(y));
    Tracked::in_loss(&loss)?;
    let gradients = operands.into_iter().map(|operand| weighted(loss.grad(operand)));
    let sums = stack(0, [loss.clone()].into_iter().chain(gradients)).eval()?;
    Ok(shape.iter().map(|&extent| extent as f64).chain(values(sums)).collect())
}

fn of_layer<M: Parameters>(
    mut layer: M,
    x: &Blob,
    forward: for<'a> fn(&'a M, &'a Blob) -> Expr<'a>,
) -> Result<Vec<f64>> {
    let is_learnt = |name: &str| name.ends_with("weight") || name.ends_with("bias");
    layer.set_dtype(F64)?;
    for ((_, blob), phase) in layer.named_mut().into_iter().filter(|it| is_learnt(&it.0)).zip(2..) {
        *blob = wave(blob.shape(), phase);
    }
    let learnt = layer.named().into_iter().filter(|it| is_learnt(&it.0)).map(|it| it.1);
    summary(forward(&layer, x), [x].into_iter().chain(learnt))
}

fn run(name: &str, numbers: &[usize]) -> Result<Vec<f64>> {
    let (x, pair) = (&wave(&numbers[..4], 1), |at: usize| [numbers[at], numbers[at + 1]]);
    let y = match name {
        "conv" | "conv_transpose" => {
            let w = &wave(&numbers[4..8], 2);
            let slide = Slide::new()
                .stride(pair(8))
                .padding(pair(10))
                .dilation(pair(12))
                .groups(numbers[16]);
            let y = if name == "conv" {
                x.conv(w, slide)
            } else {
                x.conv_transpose(w, slide.output_padding(pair(14)))
            };
            return summary(y, [x, w]);
        }
        "max_pool" | "avg_pool" => {
            let pool = Pool::new(pair(4)).stride(pair(6)).padding(pair(8)).dilation(pair(10));
            let pool = if numbers[12] == 1 { pool.ceil() } else { pool };
            let pool = if numbers[13] == 1 { pool.skip_padding() } else { pool };
            if name == "max_pool" { x.max_pool(pool) } else { x.avg_pool(pool) }
        }
        "adaptive_max_pool" => x.adaptive_max_pool(pair(4)),
        "adaptive_avg_pool" => x.adaptive_avg_pool(pair(4)),
        "nearest" => x.interpolate(pair(4), Resize::Nearest),
        "bilinear" => x.interpolate(pair(4), Resize::Bilinear),
        "corners" => x.interpolate(pair(4), Resize::BilinearCorners),
        "batch_norm" => return of_layer(BatchNorm::new(6)?, x, |layer, x| layer.forward(x)),
        "group_norm" => {
            return of_layer(GroupNorm::new(numbers[4], 6)?, x, |layer, x| layer.forward(x));
        }
        _ => {
            return of_layer(MultiheadAttention::new(6, numbers[4])?, x, |layer, x| {
                layer.forward(x, Attend::new().causal()).index(0, 0)
            });
        }
    };
    summary(y, [x])
}

#[test]
fn results_and_gradients_are_pytorchs() {
    on_every_device(|| {
        for line in include_str!("../fixtures/layers.txt").lines().skip(1) {
            let (call, expected) = line.split_once(" = ").unwrap();
            let (name, numbers) = call.split_once(' ').unwrap();
            let got =
                run(name, &Vec::from_iter(numbers.split(' ').map(|word| word.parse().unwrap())))?;
            let expected =
                Vec::from_iter(expected.split(' ').map(|word| word.parse::<f64>().unwrap()));
            let agrees = |(got, expected): (&f64, &f64)| {
                (got - expected).abs() < 1e-8 * expected.abs().max(1.0)
            };
            assert!(
                got.len() == expected.len() && got.iter().zip(&expected).all(agrees),
                "{line}: {got:?}"
            );
        }
        Ok(())
    });
}
