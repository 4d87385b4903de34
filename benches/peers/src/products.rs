//! Benchmarks of matrix products.

use anyhow::Result;
use blobmath::{Blob, DType, DType::*, Element, assign, dot, mm_dot};
use bytemuck::Pod;
use ndarray::{Array2, ArrayView2, ShapeBuilder, linalg::general_mat_mul};
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions};
use rten_tensor::Matrix;

use crate::{
    noise,
    row::{Bench, Row, timer},
};

/// The sizes `[m, n, k]` of a matrix product, and whether each operand is transposed.
#[derive(Clone, Copy)]
struct GemmCase([usize; 3], [bool; 2]);

const PLAIN: [bool; 2] = [false; 2];
const TRANSPOSES: [[bool; 2]; 4] = [PLAIN, [false, true], [true, false], [true, true]];

pub fn rows(bench: &Bench) -> Result<()> {
    for size in [[256; 3], [1024; 3], [2048; 3], [128, 256, 784]] {
        for (transposes, dtype) in TRANSPOSES.map(|it| (it, F32)).into_iter().chain([(PLAIN, F64)])
        {
            against_all(bench, GemmCase(size, transposes), dtype, 1.0)?;
        }
    }
    for side in [32, 64] {
        against_all(bench, GemmCase([side; 3], PLAIN), F32, 1.2)?;
    }
    for m in [8, 32] {
        against_all(bench, GemmCase([m, 1536, 384], PLAIN), F32, 1.1)?;
        prepacked(bench, GemmCase([m, 1536, 384], PLAIN))?;
    }
    for transposed in [false, true] {
        against_all(bench, GemmCase([1024, 1, 1024], [transposed, false]), F32, 1.0)?;
    }
    [F16, BF16].into_iter().try_for_each(|dtype| half_precision(bench, dtype))?;
    for (dtype, is_kept) in [(F16, false), (BF16, false), (BF16, true), (F32, true)] {
        one_row(bench, dtype, is_kept)?;
    }
    random_sizes(bench)
}

impl GemmCase {
    fn name(self, dtype: DType) -> String {
        let GemmCase([m, n, k], transposes) = self;
        let [a, b] = transposes.map(|transposed| if transposed { 'T' } else { 'N' });
        format!("{} {m}x{n}x{k} {a}{b} {dtype}", if n == 1 { "GEMV" } else { "GEMM" })
    }

    fn operands(self, dtype: DType) -> Result<[Blob; 2]> {
        let GemmCase([m, n, k], transposes) = self;
        let operand = |[rows, columns]: [usize; 2], transposed: bool| {
            let mut blob =
                noise(if transposed { [columns, rows] } else { [rows, columns] }, dtype)?;
            blob.set_transposed(transposed);
            anyhow::Ok(blob)
        };
        Ok([operand([m, k], transposes[0])?, operand([k, n], transposes[1])?])
    }

    fn ours<'a>(self, row: Row<'a>, [a, b]: &'a [Blob; 2]) -> Result<Row<'a>> {
        let [m, n, k] = self.0;
        let row = row.ours(Blob::zeros([m, n], a.dtype())?, move |c| mm_dot(a, b, c));
        Ok(row.fma_limit(m * n * k * a.dtype().compute().size()))
    }
}

fn against_all(bench: &Bench, product: GemmCase, dtype: DType, target: f64) -> Result<()> {
    let Some(row) = bench.row(product.name(dtype)) else { return Ok(()) };
    let operands = product.operands(dtype)?;
    let row = product.ours(row, &operands)?.python("product", &operands.each_ref())?;
    let row = if product.0[0] == 2048 { row.target("limit", 0.85) } else { row };
    match dtype {
        F32 => with_rust_peers(row, &operands, bench.threads)?,
        _ => with_gemm::<f64>(row, &operands, bench.threads)?,
    }
    .target("best", target)
    .run_for(if product.0[0] == 2048 { 7 } else { 11 })
}

fn prepacked(bench: &Bench, product: GemmCase) -> Result<()> {
    let Some(row) = bench.row(product.name(F32) + " packed") else { return Ok(()) };
    let mut operands = product.operands(F32)?;
    operands[1].keep_packed(true);
    let (a, executor) = (matrix(&operands[0])?, GemmExecutor::<f32>::new());
    let b = executor.prepack_b(matrix(&operands[1])?);
    let multiply = |c: &mut Vec<f32>| {
        executor
            .gemm(c, GemmInputA::Unpacked(a), GemmInputB::Packed(&b), GemmOptions::default())
            .unwrap();
    };
    let row = product.ours(row, &operands)?.peer(
        "rten",
        vec![0.0; product.0[0] * product.0[1]],
        multiply,
        |c| widen(c),
    );
    row.target("best", 1.1).run()
}

fn half_precision(bench: &Bench, dtype: DType) -> Result<()> {
    let product = GemmCase([1024; 3], PLAIN);
    let Some(row) = bench.row(product.name(dtype)) else { return Ok(()) };
    let (operands, [a, b]) = (product.operands(dtype)?, product.operands(F32)?);
    let in_f32 = timer(a.clone(), |c| mm_dot(&a, &b, c).unwrap());
    product.ours(row, &operands)?.yardstick("our f32", None, in_f32).target("our f32", 0.85).run()
}

/// Times one `f32` row multiplied by a layer's weights, against the same product with unpacked `f32` weights.
fn one_row(bench: &Bench, dtype: DType, is_kept: bool) -> Result<()> {
    let name =
        format!("GEMV 1x1024x1024 NT f32 by {dtype}{}", if is_kept { " packed" } else { "" });
    let Some(row) = bench.row(name) else { return Ok(()) };
    let (x, mut weights) = (noise([1, 1024], F32)?, noise([1024, 1024], dtype)?);
    let wide = weights.cast(F32).eval()?;
    weights.keep_packed(is_kept);
    let in_f32 = timer(x.clone(), |y| assign(y, dot(&x, wide.expr().t())).unwrap());
    let row = row.ours(x.clone(), |y| assign(y, dot(&x, weights.cast(F32).t())));
    row.yardstick("our f32", None, in_f32).target("our f32", 1.0).run()
}

/// Looks for performance cliffs at random sizes. The report summarises these rows in one.
fn random_sizes(bench: &Bench) -> Result<()> {
    blobmath::current::seed(200)?;
    let draws =
        (noise([200, 3], F64)?.expr().abs() * 1500 + 1).cast(U32).eval()?.into_vec::<u32>()?;
    for (index, size) in draws.as_chunks::<3>().0.iter().enumerate() {
        let product = GemmCase(size.map(|side| side as usize), TRANSPOSES[index % 4]);
        let Some(row) = bench.row(format!("random {}", product.name(F32).to_lowercase())) else {
            continue;
        };
        let (operands, c) = (product.operands(F32)?, Blob::zeros(&product.0[..2], F32)?);
        let row = row.ours(c, |c| mm_dot(&operands[0], &operands[1], c));
        with_rust_peers(row, &operands, bench.threads)?.run_for(5)?;
    }
    Ok(())
}

fn with_rust_peers<'a>(row: Row<'a>, operands: &'a [Blob; 2], threads: usize) -> Result<Row<'a>> {
    let row = with_rten(with_gemm::<f32>(row, operands, threads)?, operands)?;
    // `ndarray` is multi-threaded only with an optional feature, so it is compared on one thread.
    if threads == 1 { with_ndarray(row, operands) } else { Ok(row) }
}

fn with_ndarray<'a>(row: Row<'a>, [a, b]: &'a [Blob; 2]) -> Result<Row<'a>> {
    let view = |blob: &'a Blob| {
        let (data, strides) = stored::<f32>(blob)?;
        anyhow::Ok(ArrayView2::from_shape(blob.shape().dims::<2>()?.strides(strides), data)?)
    };
    let (a, b) = (view(a)?, view(b)?);
    let (c, multiply) = (Array2::zeros([a.nrows(), b.ncols()]), move |c: &mut Array2<f32>| {
        general_mat_mul(1.0, &a, &b, 0.0, c)
    });
    Ok(row.peer("ndarray", c, multiply, |c| widen(c.as_slice().unwrap())))
}

fn with_rten<'a>(row: Row<'a>, [a, b]: &'a [Blob; 2]) -> Result<Row<'a>> {
    let (len, a, b) = (a.shape()[0] * b.shape()[1], matrix(a)?, matrix(b)?);
    let executor = GemmExecutor::<f32>::new();
    let multiply = move |c: &mut Vec<f32>| {
        executor
            .gemm(c, GemmInputA::Unpacked(a), GemmInputB::Unpacked(b), GemmOptions::default())
            .unwrap();
    };
    Ok(row.peer("rten", vec![0.0; len], multiply, |c| widen(c)))
}

fn with_gemm<'a, T>(row: Row<'a>, [a, b]: &'a [Blob; 2], threads: usize) -> Result<Row<'a>>
where
    T: Element + Pod + From<u8> + Into<f64>,
{
    let ([m, k], [_, n]) = (a.shape().dims()?, b.shape().dims()?);
    let [(a, a_strides), (b, b_strides)] = [stored::<T>(a)?, stored::<T>(b)?];
    let parallelism =
        if threads == 1 { gemm::Parallelism::None } else { gemm::Parallelism::Rayon(threads) };
    let ([a_row, a_column], [b_row, b_column]) =
        (a_strides.map(usize::cast_signed), b_strides.map(usize::cast_signed));
    let (a, b, zero, one) = (a.as_ptr(), b.as_ptr(), T::from(0), T::from(1));
    #[rustfmt::skip]
    // SAFETY: the sizes and strides are those of blobs that outlive the row, and `c` is m by n.
    let multiply = move |c: &mut Vec<T>| unsafe {
        gemm::gemm(
            m, n, k, c.as_mut_ptr(), 1, n as isize, false, a, a_column, a_row, b, b_column, b_row,
            zero, one, false, false, false, parallelism,
        );
    };
    Ok(row.peer("gemm", vec![zero; m * n], multiply, |c| widen(c)))
}

fn matrix(blob: &Blob) -> Result<Matrix<'_, f32>> {
    let (data, strides) = stored(blob)?;
    Ok(Matrix::from_data_with_strides(blob.shape().dims()?, data, strides)?)
}

/// Returns a matrix's storage, and its row and column strides.
fn stored<T: Element + Pod>(blob: &Blob) -> Result<(&[T], [usize; 2])> {
    let [rows, columns] = blob.shape().dims()?;
    if !blob.is_transposed() {
        return Ok((blob.as_slice()?, [columns, 1]));
    }
    Ok((Box::leak(Box::new(blob.t())).as_slice()?, [1, rows]))
}

pub fn widen<T: Copy + Into<f64>>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}
