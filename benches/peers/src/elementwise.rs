//! Benchmarks of operations that are bound by memory bandwidth or by vectorised maths functions.

use anyhow::Result;
use blobmath::{DType::*, *};
use ndarray::{ArrayD, IxDyn};

use crate::{
    noise,
    products::widen,
    row::{Bench, timer},
};

/// An operation that writes its output from a matrix and a vector with one element for each column.
type Work = fn(&Blob, &Blob, &mut Blob) -> blobmath::Result<()>;

/// Each name is also the name of the matching case in `peers.py`.
const SUMS_AND_BROADCASTS: [(&str, Work); 4] = [
    ("add_row", |_, v, y| mv_add_row(1, 1, v, y)),
    ("add_column", |x, _, y| mv_add_col(1, 1, x.slice(1, ..1)?, y)),
    ("sum_rows", |x, _, y| mv_sum_row(1, 0, x, y)),
    ("sum_columns", |x, _, y| mv_sum_col(1, 0, x, y)),
];

const SOFTMAX: Work = |x, _, y| softmax(1, x, y);

const OTHERS: [(&str, Work, f64); 13] = [
    ("copy", |x, _, y| copy(x, y), 1.0),
    ("axpy", |x, _, y| axpy(0.5, x, y), 1.0),
    ("exp", |x, _, y| exp(x, y), 2.0),
    ("tanh", |x, _, y| tanh(x, y), 3.0),
    ("log", |x, _, y| log(x, y), 1.5),
    ("sigmoid", |x, _, y| map(Expr::sigmoid, x, y), 1.5),
    ("gelu", |x, _, y| map(Expr::gelu, x, y), 1.5),
    ("softmax", SOFTMAX, 2.0),
    ("layer_norm", |x, _, y| assign(y, x.expr().layer_norm(1e-5)), 2.0),
    ("cross_entropy", |x, _, y| cross_entropy(Loss::default(), x, [7u8; 256], y).map(drop), 2.0),
    ("transpose", |x, _, y| copy(x.t(), y), 2.0),
    ("uniform", |_, _, y| sample_uniform(0, 1, y), 3.0),
    ("gaussian", |_, _, y| sample_gaussian(0, 1, y), 2.0),
];

pub fn rows(bench: &Bench) -> Result<()> {
    let plain = SUMS_AND_BROADCASTS.map(|(name, work)| (name, work, 1.0));
    for (name, work, target) in plain.into_iter().chain(OTHERS) {
        on_a_matrix(bench, name, [256, 1024], work, ("best", target))?;
    }
    for shape in [[1_000_000, 3], [3, 1_000_000], [255, 1023], [257, 1025]] {
        for (name, work) in SUMS_AND_BROADCASTS.into_iter().chain([("softmax", SOFTMAX)]) {
            on_a_matrix(bench, name, shape, work, ("PyTorch", 1.0))?;
        }
    }
    [swap_axis, add_rows, sort, small_call, layouts].into_iter().try_for_each(|row| row(bench))
}

fn on_a_matrix(
    bench: &Bench,
    name: &str,
    shape @ [rows, columns]: [usize; 2],
    work: Work,
    target: (&'static str, f64),
) -> Result<()> {
    let Some(row) = bench.row(format!("{name} {rows}x{columns}")) else { return Ok(()) };
    let (x, v) = ((noise(shape, F32)?.expr() * 2 + 2.001).eval()?, noise([columns], F32)?);
    let y = match name {
        "sum_rows" => noise([columns], F32),
        "sum_columns" => noise([rows], F32),
        "transpose" => noise([columns, rows], F32),
        _ => noise(shape, F32),
    }?;
    let row = if matches!(name, "uniform" | "gaussian") { row.random(0.02) } else { row };
    row.ours(y.clone(), |y| work(&x, &v, y))
        .python(name, &[&x, &v, &y])?
        .copy_limit(4 * (x.len() + y.len()))
        .target(target.0, target.1)
        .run()
}

fn swap_axis(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("SwapAxis (0,2) 64x32x128") else { return Ok(()) };
    let (x, y) = (noise([64, 32, 128], F32)?, noise([128, 32, 64], F32)?);
    row.ours(y.clone(), |y| SwapAxis::new(0, 2).forward(WriteMode::Overwrite, &x, y))
        .python("swap_axis", &[&x, &y])?
        .copy_limit(8 * x.len())
        .target("best", 2.0)
        .run()
}

fn add_rows(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("add_take_grad 4096 rows of 256") else { return Ok(()) };
    let index = (noise([4096], F64)?.expr().abs() * 29_999).cast(I64).eval()?;
    let (src, table) = (noise([4096, 256], F32)?, noise([30_000, 256], F32)?);
    row.ours(table.clone(), |table| add_take_grad(Bounds::Check, &index, &src, table))
        .python("add_take_grad", &[&index, &src, &table])?
        .target("PyTorch", 1.5)
        .run()
}

/// We sort in place, whereas PyTorch writes to separate outputs. So our time includes copying the keys and filling in
/// the positions.
fn sort(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("sort_by_key 1000000") else { return Ok(()) };
    let keys = noise([1_000_000], F32)?;
    let mut sorted = keys.clone();
    let work = |positions: &mut Blob| {
        copy(&keys, &mut sorted)?;
        assign(positions, range(0, keys.len() as i64, 1, 1))?;
        sort_by_key(Order::Ascending, &mut sorted, positions)
    };
    row.ours(Blob::zeros(keys.shape(), I64)?, work)
        .python("sort", &[&keys])?
        .target("PyTorch", 1.5)
        .run()
}

fn small_call(bench: &Bench) -> Result<()> {
    let Some(row) = bench.row("axpy 16") else { return Ok(()) };
    let (x, y) = (noise([16], F32)?, noise([16], F32)?);
    let array =
        |blob: &Blob| anyhow::Ok(ArrayD::from_shape_vec(IxDyn(&[16]), blob.to_vec::<f32>()?)?);
    let x_array = array(&x)?;
    row.ours(y.clone(), |y| axpy(0.5, &x, y))
        .python("axpy", &[&x, &x, &y])?
        .peer(
            "ndarray",
            array(&y)?,
            |y| y.scaled_add(0.5, &x_array),
            |y| widen(y.as_slice().unwrap()),
        )
        .target("ndarray", 2.0)
        .run()
}

fn layouts(bench: &Bench) -> Result<()> {
    for (name, shape, transposed) in
        [("rank 5", &[4, 8, 8, 32, 32][..], false), ("transposed", &[256, 1024], true)]
    {
        let Some(row) = bench.row(format!("axpy {name}")) else { continue };
        let (mut x, flat) = (noise(shape, F32)?, noise([256 * 1024], F32)?);
        x.set_transposed(transposed);
        let as_vector = timer(flat.clone(), |y| axpy(0.5, &flat, y).unwrap());
        row.ours(x.clone(), |y| axpy(0.5, &x, y))
            .yardstick("flat", None, as_vector)
            .target("flat", 1.0 / 1.1)
            .run()?;
    }
    Ok(())
}
