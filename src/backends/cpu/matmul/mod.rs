//! Matrix products (GEMM) on the CPU: `c = alpha a b + beta c`, where `a` is M x K and `b` is K x N.
//!
//! The output is cut into blocks, which the threads share. A long K with a small output is also split into parts
//! (`split`). The order in which an element is summed depends only on the shapes, not on the borders of the blocks. So
//! the borders may depend on the thread count, while the bits of the result do not.
//!
//! The comments in this module use these words:
//!
//! | word | meaning |
//! |---|---|
//! | K block | a range of the K dimension that is accumulated in registers in one pass |
//! | panel | a few columns of `b`, usually packed so that a micro-kernel reads them sequentially |
//! | strip | the few rows of `a` and `c` that a micro-kernel takes at once |
//! | tile | the part of `c` for one strip and one or a few panels, which is held in registers |
//! | band | several strips that are copied or rounded together |
//! | narrow | with bf16 or int8 operands |
//! | kept | of weights: with a packed copy that their blob caches (`keep_packed`) |
//! | prefix | the first steps of an epilogue, which are applied in registers (`cpu/epilogue.rs`) |

mod arithmetic;
mod blocking;
mod call;
mod encoded;
mod exact;
mod few_rows;
mod gemv;
mod int8;
mod integers;
pub mod narrow;
mod pack;
mod product;
pub mod registers;
mod right_operand;
mod runs;
mod split;
pub mod tile;
mod tiled;
mod tiny;

pub use arithmetic::Arithmetic;
use blocking::DEPTH;
pub use blocking::{block_width, cost};
use call::{Call, Right};
pub use encoded::Encoded;
pub use exact::int_matmul;
use integers::Rounding;

use super::{
    Cpu, eval,
    memory::{
        Grid, GridMut, MergedAxis, Prefetcher, arrange, arrange_all, arrange_mut, innermost, merge,
    },
    simd::{Real, with_real},
};
use crate::{
    base::{Precision, Result, Scalar},
    table::{Arg, Input, MatmulCall, Op, Output, Program, Step},
};

/// A product with fewer rows than this is bound by reading `b`.
const SHORT_ROWS: usize = 24;
/// The most elements of `a` that are copied in order to merge a batch of short products into one tall product.
const MOST_COPIED: usize = 1 << 20;

pub fn matmul(
    cpu: &Cpu,
    MatmulCall { alpha, beta, precision, a, b, epilogue, mut output }: MatmulCall,
) -> Result<()> {
    let (rank, shares_b) = (output.shape().len(), is_shared(b));
    let mut arithmetic = Arithmetic::of(cpu.isa, precision, [a.dtype(), b.dtype()]);
    // With kept weights, the bits of a row must not depend on the number of rows.
    if arithmetic.is_narrow() && b.packed().is_none() {
        let [k, n] = Grid::plane(b, 0).size();
        let rows = if shares_b { output.len() / n } else { a.shape()[rank - 2] };
        arithmetic = arithmetic.unless_thin([rows, n, k]);
    }
    if rank == 2
        && !arithmetic.is_narrow()
        && epilogue.is_none()
        && with_real!(a.dtype(), T => multiply_small::<T>(cpu, [alpha, beta], a, b, &mut output))
    {
        return Ok(());
    }
    // With several K blocks, each would round its own share of the scaled sum. So the sum is scaled once, at the end.
    let scales = epilogue.is_none() && [alpha, beta] != [1.0, 0.0];
    let scales_last = scales && alpha != 0.0 && a.shape()[rank - 1] > DEPTH;
    let (op, args) = (
        if beta == 0.0 { Op::Mul } else { Op::MulAddMul },
        [Arg::Scalar(0), Arg::Product, Arg::Scalar(1), Arg::Output(0)],
    );
    let (steps, scalars) =
        (&[Step::new(op, a.dtype(), &args[..op.arity()])], &[alpha, beta].map(Scalar::Float));
    let scaling = scales.then_some(Program { steps, scalars, inputs: &[] });
    if !shares_b
        && alpha != 0.0
        && with_real!(a.dtype(), T => tiny::multiply::<T>(cpu, [a, b], epilogue.or(scaling), &mut output))?
    {
        return Ok(());
    }
    let (alpha, beta, epilogue) = match scales_last {
        true => (1.0, 0.0, scaling),
        false => (alpha, beta, epilogue),
    };
    let extras = epilogue.map_or(&[][..], |program| program.inputs);
    let run = |a: &Input, extras: &[Input], output: &mut Output| {
        let call = Call {
            cpu,
            arithmetic,
            alpha,
            beta,
            a,
            b: Right::Plain(b),
            shares_b,
            epilogue,
            extras,
        };
        with_real!(a.dtype(), T => call.run::<T>(output))
    };
    if rank == 2 || !shares_b {
        return run(a, extras, &mut output);
    }
    as_tall(cpu, a, extras, &mut output, &run)
}

/// Multiplies `x` by a quantised matrix.
pub fn linear(
    cpu: &Cpu,
    precision: Precision,
    x: &Input,
    b: Encoded,
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<()> {
    let extras = epilogue.map_or(&[][..], |program| program.inputs);
    let arithmetic = Arithmetic::of_encoded(cpu.isa, precision, x.dtype(), b.encoding);
    let has_groups = b.encoding.has_blocks() && !arithmetic.is_narrow();
    as_tall(cpu, x, extras, output, &|a, extras, output| {
        let rounding = has_groups.then(|| Rounding::of(cpu, a, b.encoding)).transpose()?;
        let b = Right::Quantized(b, rounding.as_ref().map(Rounding::rows));
        Call { cpu, arithmetic, alpha: 1.0, beta: 0.0, a, b, shares_b: true, epilogue, extras }
            .run::<f32>(output)
    })
}

/// Whether `b` is the same matrix throughout the batch.
#[inline]
fn is_shared(b: &Input) -> bool {
    (0..b.shape().len() - 2).all(|axis| b.strides()[axis] == 0 || b.shape()[axis] == 1)
}

/// A callback that takes `a`, the epilogue's inputs and the output.
type Run<'r> = &'r dyn Fn(&Input, &[Input], &mut Output) -> Result<()>;

/// Runs a batch that shares `b` as one tall product, as far as its axes can be merged. If only the strides of `a` would
/// leave many short products, `a` is copied first.
fn as_tall(cpu: &Cpu, a: &Input, extras: &[Input], output: &mut Output, run: Run) -> Result<()> {
    let (shape, last) = (output.shape(), output.shape().len() - 1);
    let mut groups = merge(0..last, shape, extras.iter().chain([a, output]));
    let rows = innermost(&mut groups);
    let dense_rows =
        || innermost(&mut merge(0..last, shape, extras.iter().chain([&**output]))).extent(shape);
    if !groups.is_empty()
        && rows.extent(shape) < SHORT_ROWS
        && dense_rows() >= 4 * rows.extent(shape)
        && a.dtype() == a.dtype().compute()
        && a.dtype().is_float()
        && !a.layout().is_dense()
        && a.len() <= MOST_COPIED
    {
        return with_real!(a.dtype(), T => {
            let mut buffer = cpu.buffer::<T>(a.len())?;
            let mut copy = Output::over(buffer.as_mut_slice::<T>(a.len()), a.shape())?;
            eval::copy(cpu, a, copy.reborrow())?;
            as_tall(cpu, &copy, extras, output, run)
        });
    }
    groups.extend([rows, MergedAxis::single(last)]);
    run(&arrange(a, &groups), &arrange_all(extras, &groups), &mut arrange_mut(output, &groups))
}

/// The fast path for a small `b` that is a single K block, has rows of whole vectors, and can be read in place. Returns
/// whether it applied.
#[inline]
fn multiply_small<T: Real>(
    cpu: &Cpu,
    scale: [f64; 2],
    a: &Input,
    b: &Input,
    output: &mut Output,
) -> bool {
    let (a, is_kept, b, mut c) =
        (Grid::plane(a, 0), b.packed().is_some(), Grid::plane(b, 0), GridMut::matrix(output));
    let ([m, k], [_, n]) = (a.size(), b.size());
    let applies = m > 1
        && (1..=DEPTH).contains(&k)
        && tile::has_whole_vectors::<T>(cpu.isa, b)
        && scale[0] != 0.0
        && !is_kept
        && a.has_rows_of::<T>()
        && c.view().has_rows_of::<T>()
        && tiled::is_small::<T>(b)
        && cpu.threads_for(cost::<T>(m, n, k)) == 1;
    if applies {
        let b = &tile::Panels::in_place(cpu.isa, b);
        tile::multiply(cpu.isa, scale.map(T::of), a, b, c.reborrow(), &mut Prefetcher::none());
    }
    applies
}
