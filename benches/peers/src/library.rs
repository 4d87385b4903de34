//! The rows of the array library, on two matrices of floats and one of column numbers.

use anyhow::Result;
use blobmath::{DType::*, *};

use crate::{noise, row::Bench};

type Work = fn(&Blob, &Blob, &Blob) -> blobmath::Result<Blob>;

macro_rules! rows {
    (|$x:ident, $y:ident, $i:ident| $($name:literal: $value:expr;)*) => {
        &[$(($name, |$x, $y, $i| {
            let _ = ($x, $y, $i);
            $value
        })),*]
    };
}

/// A row's name is also its key in `library.py`.
const ROWS: &[(&str, Work)] = rows! { |x, y, i|
    "concat": concat(1, [x, y]).eval();
    "stack": stack(0, [x, y]).eval();
    "pad": x.pad(.., [2, 2], Pad::Reflect).eval();
    "roll": x.roll(1, 100).eval();
    "flip": x.flip(1).eval();
    "tile": x.tile([2, 2]).eval();
    "tril": x.tril(300).eval();
    "take": x.take(1, i.index(0, 0)?).eval();
    "take_along_axis": x.take_along_axis(1, i).eval();
    "scatter_add": x.scatter_add(1, i, y).eval();
    "scatter_max": x.scatter_max(1, i, y).eval();
    "one_hot": i.index(1, 0)?.one_hot(1024, I64).eval();
    "nonzero": x.gt(0).nonzero();
    "masked_select": x.masked_select(y.gt(0));
    "unique": i.unique();
    "searchsorted": linspace(-1f32, 1.0, 1025).searchsorted(x, Side::Left).eval();
    "sort": x.sort(1, Order::Ascending).eval();
    "sort flat": x.flatten(0).sort(0, Order::Ascending).eval();
    "argsort": x.argsort(1, Order::Ascending).eval();
    "top_k": x.top_k(1, 10)[0].clone().eval();
    "cumsum": x.cumsum(1).eval();
    "cumsum down": x.cumsum(0).eval();
    "cummax": x.cummax(1).eval();
    "diff": x.diff(1).eval();
    "var": x.var(1, 1).eval();
    "logsumexp": x.logsumexp(1).eval();
    "norm": x.norm(1, 2).eval();
    "count_nonzero": x.count_nonzero(1).eval();
    "einsum": einsum("ik,jk->ij", [x, y]).eval();
    "tan": x.tan().eval();
    "asin": x.asin().eval();
    "atan": x.atan().eval();
    "sinh": x.sinh().eval();
    "asinh": x.asinh().eval();
    "log2": x.abs().log2().eval();
    "atan2": x.atan2(y).eval();
    "hypot": x.hypot(y).eval();
    "logaddexp": x.logaddexp(y).eval();
    "remainder": x.remainder(y).eval();
    "shift and xor": ((i >> 3) ^ i).eval();
    "eye": eye([256, 1024], F32).eval();
    "linspace": linspace(0f32, 1.0, x.len()).eval();
    "sample_integers": drawn(x.shape(), |to| sample_integers(0, 10, to));
    "sample_categorical": drawn([256], |to| sample_categorical(x, to));
};

pub fn rows(bench: &Bench) -> Result<()> {
    let shape = [256, 1024];
    let (x, y) = (noise(shape, F32)?, noise(shape, F32)?);
    let i = drawn(shape, |to| sample_integers(0, 1024, to))?;
    for (name, work) in ROWS {
        let Some(row) = bench.row(format!("library: {name}")) else { continue };
        let result = work(&x, &y, &i)?;
        // So few classes are too few for their moments to agree.
        let row = match *name {
            "sample_integers" => row.random(0.02),
            "sample_categorical" => row.random(0.3),
            _ => row,
        };
        // As in Python, each result is dropped before the next is made.
        row.ours(result.clone(), |_| work(&x, &y, &i).map(drop))
            .python(&format!("library: {name}"), &[&x, &y, &i, &result])?
            .target("best", 1.0)
            .run()?;
    }
    Ok(())
}

fn drawn(
    shape: impl Into<Shape>,
    sample: impl Fn(&mut Blob) -> blobmath::Result<()>,
) -> blobmath::Result<Blob> {
    let mut blob = Blob::empty(shape, I64)?;
    sample(&mut blob).map(|()| blob)
}
