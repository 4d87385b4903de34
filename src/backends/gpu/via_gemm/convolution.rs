//! A convolution, or either of its gradients, as a GEMM over im2col patches.

use std::ops::Range;

use super::{ALIGNMENT, LEAST_WORK, with_sums};
use crate::{
    backends::{
        gpu::{Gpu, axes::Operand, catalogue::UNFOLD, matmul, memory::Buffer, windows::Sliding},
        pieces::pieces,
    },
    base::{Convolution, Result},
    expr::op::Convolve,
    table::{Call, Input},
};

/// Unfolding an element costs about as much as 30 multiply-adds in our tiled kernel, and even in `f32` cuBLAS saves two
/// thirds of the cost of each multiply-add.
const LEAST_COLUMNS: usize = 48;

/// Whether to use this path. `size` is the `[m, n, k]` of the matrix product.
pub fn suits(gpu: &Gpu, groups: usize, size @ [_, columns, _]: [usize; 3]) -> bool {
    let work = size.into_iter().fold(1, usize::saturating_mul);
    groups == 1 && gpu.goes_via_gemm(columns >= LEAST_COLUMNS && work >= LEAST_WORK)
}

pub fn run(
    gpu: &Gpu,
    &Convolve { form, window, .. }: &Convolve,
    [rows, columns, k]: [usize; 3],
    call: Call,
) -> Result<()> {
    let (precision, epilogue, ([a, b], ref output)) =
        (call.precision, call.epilogue(), call.operands());
    let [x, w, y] = form.roles([a, b, output]).map(Input::shape);
    let (real, is_weights) = (a.dtype().compute(), form == Convolution::Weights);
    let dtype = gpu.operand_dtype(if a.dtype() == b.dtype() { a.dtype() } else { real }, precision);
    // Only the number of positions grows with the batch, so only that dimension is split into pieces.
    let most = |len: usize| (4 * gpu.piece_len() / len).max(1);
    let [height, depth] = match is_weights {
        true => [rows, most(rows.max(columns)).min(k)],
        false => [most(k).min(rows), k],
    };
    let as_stored = |lines, k| if is_weights { [k, lines] } else { [lines, k] };
    let room = |lines: usize| {
        let [down, across]: [usize; 2] = as_stored(lines, depth);
        gpu.scratch(down * across.next_multiple_of(ALIGNMENT), dtype)
    };
    let buffers = [room(height)?, room(columns)?];

    // Unfolds part of the left (0) or right (1) operand, as a matrix of `lines` by `k_range`. A line is a row of the
    // left operand or a column of the right operand.
    let unfold = |side: usize, lines: Range<usize>, k_range: &Range<usize>| -> Result<Operand> {
        let (buffer, [down, across]): (&Buffer, _) =
            (&buffers[side], as_stored(lines.len(), k_range.len()));
        let (matrix, pitch) =
            (Operand::dense(buffer, dtype, &[]), across.next_multiple_of(ALIGNMENT));
        Sliding::new(form, window.tracks(x, y), [a, b], None, (matrix.clone(), output.shape()))?
            .convolution(&UNFOLD, w, 1, rows)
            .constant("IS_LEFT", side == 0)
            .count("FIRST_LINE", lines.start)
            .count("FIRST_TERM", k_range.start)
            .count("MATRIX_ROWS", down)
            .count("MATRIX_COLUMNS", across)
            .count("MATRIX_PITCH", pitch)
            .cost_of_each(columns)
            .run_threads(gpu, down * across)?;
        let matrix = matrix.with_strides(&[pitch as isize, 1]);
        Ok(if is_weights { matrix.t() } else { matrix })
    };

    let [_, second, third, fourth] = output.shape().dims()?;
    let strides = match is_weights {
        true => [1, columns, fourth * second * columns, second * columns],
        false => [third * fourth * columns, 1, fourth * columns, columns],
    };
    with_sums(gpu, (output, epilogue), real, &strides.map(|it| it as isize), |sums| {
        let sums = sums.with_strides(&[columns as isize, 1]);
        for k_range in pieces(k, depth) {
            let right = unfold(1, 0..columns, &k_range)?.t();
            for rows in pieces(rows, height) {
                let (shape, sums) =
                    ([rows.len(), columns, k_range.len()], sums.from(0, rows.start));
                let factors = [unfold(0, rows, &k_range)?, right.clone()];
                matmul::plain(gpu, factors, &sums, &shape, k_range.start > 0, precision)?;
            }
        }
        Ok(())
    })
}
