//! Attention as GEMMs before and after the softmax in `source/weigh.cl`, one piece of the score matrix at a time.
//!
//! A GEMM propagates a NaN in a masked value, since it multiplies the NaN by a weight of 0. So the caller then has the
//! tiled kernel recompute any results that are not finite.

use std::ops::Range;

use super::{ALIGNMENT, LEAST_WORK};
use crate::{
    backends::{
        gpu::{
            Gpu,
            attention::{self, AttentionOperands},
            axes::Operand,
            catalogue::WEIGH,
            code::Code,
            driver::THREADS,
            eval, matmul,
            memory::Buffer,
            source::Stage,
        },
        pieces::pieces,
        shared::Attended,
    },
    base::{DType, Precision, Result},
    table::{Arg, Input, Op, Step},
};

/// The number of threads that share a row of scores.
const SPAN: usize = 32;
/// The maximum number of queries in a piece. With fewer, a causal piece skips more keys, but the GEMMs are smaller.
const MOST_QUERIES: usize = 512;

/// Whether to use this path. Writing the scores and reading them back takes about as long as our tiled kernel needs for
/// a head width of 64. So without tensor cores, only wider heads benefit.
pub fn suits(gpu: &Gpu, call: &Attended, precision: Precision) -> bool {
    let ([q, v], dtype) = ([call.queries, &call.values].map(Input::shape), call.queries.dtype());
    let has_tensor_cores =
        dtype != DType::F64 && (dtype != DType::F32 || precision != Precision::F32);
    let work = call.queries.len().saturating_mul(v[2]);
    let pays =
        q[2].min(v[2]) >= 64 && work >= LEAST_WORK && (has_tensor_cores || q[3] + v[3] >= 192);
    q[2] > attention::FEW && gpu.goes_via_gemm(pays)
}

/// The forward pass. The head axis of the outputs comes before their position axis, as in the inputs.
pub fn forward(
    gpu: &Gpu,
    call: &Attended,
    precision: Precision,
    [results, kept]: [&Operand; 2],
) -> Result<()> {
    let plan = Plan::new(gpu, call, precision);
    let [q, k, v] = plan.stage_inputs()?;
    let sums = plan.stacked(plan.real, call.queries.shape().with_extent(3, v.shape[4]).dims()?)?;
    let [products, weights] = [plan.scores(plan.real)?, plan.scores(plan.dtype)?];
    plan.for_each_piece(|piece| {
        let [products, weights] = [&products, &weights].map(|it| piece.scores(it));
        piece.dot_rows([&q, &k], &products)?;
        let scratch = [weights.clone(), weights.clone(), products.clone(), products];
        piece.weigh(Stage::Results, scratch, kept, &[])?;
        piece.over_keys(weights, &v, &sums)
    })?;
    let inverse_totals = kept.from(3, 1).with_strides(&kept.strides[..3]);
    let code =
        Code::from_steps(&[Step::new(Op::Mul, plan.real, &[Arg::Input(0), Arg::Input(1)])], &[], 0);
    eval::run(
        gpu,
        &code,
        &[sums.split(results), sums.operand(), sums.split(&inverse_totals)],
        &sums.shape,
    )
}

/// Writes the gradients of the queries, the keys and the values. `more` holds the upstream gradient, and its row-wise
/// dot products with the forward results.
pub fn backward(
    gpu: &Gpu,
    call: &Attended,
    precision: Precision,
    gradients: &[Operand; 3],
    kept: &Operand,
    more: &[Operand; 2],
) -> Result<()> {
    let plan = Plan::new(gpu, call, precision);
    let [q, k, v] = plan.stage_inputs()?;
    let upstream =
        plan.staged(&more[0], call.queries.shape().with_extent(3, v.shape[4]).dims()?)?;
    let sums_like = |input: &Input| plan.stacked(plan.real, input.shape().dims()?);
    let [dq, dk, dv] = [sums_like(call.queries)?, sums_like(&call.keys)?, sums_like(&call.values)?];
    let [wide, narrow] = [plan.real, plan.dtype];
    let scratch =
        [plan.scores(narrow)?, plan.scores(narrow)?, plan.scores(wide)?, plan.scores(wide)?];
    plan.for_each_piece(|piece| {
        let scratch = scratch.each_ref().map(|it| piece.scores(it));
        let [weights, score_grads, products, upstream_products] = scratch.clone();
        piece.dot_rows([&q, &k], &products)?;
        piece.dot_rows([&upstream, &v], &upstream_products)?;
        piece.weigh(Stage::OfQueries, scratch, kept, more)?;
        piece.over_keys(score_grads.clone(), &k, &dq)?;
        piece.over_queries(score_grads, &q, &dk)?;
        piece.over_queries(weights, &upstream, &dv)
    })?;
    [dq, dk, dv].iter().zip(gradients).try_for_each(|(sums, gradient)| {
        eval::run(gpu, &Code::copy(wide), &[sums.split(gradient), sums.operand()], &sums.shape)
    })
}

/// Heads stacked into one matrix for each *plane*, which is a pair of a batch item and a key head. The rows are ordered
/// by position, and then by the heads that share the key head.
struct Stacked {
    buffer: Buffer,
    dtype: DType,
    /// `(batch, key heads, positions, heads per key head, width)`
    shape: [usize; 5],
}

impl Stacked {
    fn operand(&self) -> Operand<'_> {
        Operand::dense(&self.buffer, self.dtype, &self.shape)
    }

    /// Views an operand of shape `(batch, heads, positions, width)` with the five axes of `self.shape`.
    fn split<'a>(&self, heads: &Operand<'a>) -> Operand<'a> {
        let [image, head, position, element] = [0, 1, 2, 3].map(|axis| heads.stride(axis));
        heads.with_strides(&[image, head * self.shape[3] as isize, position, head, element])
    }

    fn matrices(&self, plane: usize, position: usize) -> Operand<'_> {
        let [images, key_heads, positions, sharing, width] = self.shape;
        let shape = [images * key_heads, positions * sharing, width];
        Operand::dense(&self.buffer, self.dtype, &shape).from(0, plane).from(1, position * sharing)
    }
}

struct Plan<'a> {
    gpu: &'a Gpu,
    call: &'a Attended<'a>,
    precision: Precision,
    /// `dtype` is the dtype of the GEMM operands, and `real` is the dtype of their results.
    dtype: DType,
    real: DType,
    sharing: usize,
    /// The number of planes and the number of queries in a piece.
    piece: [usize; 2],
    /// The stride between rows of scores.
    pitch: usize,
}

impl<'a> Plan<'a> {
    fn new(gpu: &'a Gpu, call: &'a Attended<'a>, precision: Precision) -> Self {
        let ([q, k], own) = ([call.queries, &call.keys].map(Input::shape), call.queries.dtype());
        // TF32 represents every `f16` exactly, and has the range that small gradients need.
        let (dtype, precision) = match own {
            DType::F16 => (DType::F32, Precision::Tf32),
            _ => (gpu.operand_dtype(own, precision), precision),
        };
        let (sharing, pitch) = (q[1] / k[1], k[2].next_multiple_of(ALIGNMENT));
        let rows = gpu.piece_len() / (sharing * pitch);
        let queries = rows.clamp(1, MOST_QUERIES).min(q[2]);
        let piece = [(rows / queries).clamp(1, k[0] * k[1]), queries];
        Plan { gpu, call, precision, dtype, real: own.compute(), sharing, piece, pitch }
    }

    fn stacked(
        &self,
        dtype: DType,
        [images, heads, positions, width]: [usize; 4],
    ) -> Result<Stacked> {
        let key_heads = self.call.keys.shape()[1];
        let shape = [images, key_heads, positions, heads / key_heads, width];
        Ok(Stacked { buffer: self.gpu.scratch(shape.iter().product(), dtype)?, dtype, shape })
    }

    fn staged(&self, heads: &Operand, shape: [usize; 4]) -> Result<Stacked> {
        let copy = self.stacked(self.dtype, shape)?;
        eval::run(
            self.gpu,
            &Code::copy(self.real),
            &[copy.operand(), copy.split(heads)],
            &copy.shape,
        )?;
        Ok(copy)
    }

    fn stage_inputs(&self) -> Result<[Stacked; 3]> {
        let staged = |input: &Input| self.staged(&Operand::of(input)?, input.shape().dims()?);
        Ok([staged(self.call.queries)?, staged(&self.call.keys)?, staged(&self.call.values)?])
    }

    /// Allocates a buffer for one piece of scores.
    fn scores(&self, dtype: DType) -> Result<(Buffer, DType)> {
        Ok((
            self.gpu.scratch(self.piece[0] * self.piece[1] * self.sharing * self.pitch, dtype)?,
            dtype,
        ))
    }

    /// Visits the last queries of each plane first. They attend to all keys, so their piece initialises every sum over
    /// queries, and later pieces add to those sums.
    fn for_each_piece(&self, visit: impl Fn(&Piece) -> Result<()>) -> Result<()> {
        let [q, k] = [self.call.queries, &self.call.keys].map(Input::shape);
        for planes in pieces(k[0] * k[1], self.piece[0]) {
            for from_the_end in pieces(q[2], self.piece[1]) {
                let queries = q[2] - from_the_end.end..q[2] - from_the_end.start;
                let keys = self.call.scoring.seen(queries.end - 1, [q[2], k[2]]).max(1);
                let rows = queries.len() * self.sharing;
                visit(&Piece { plan: self, planes: planes.clone(), queries, rows, keys })?;
            }
        }
        Ok(())
    }
}

struct Piece<'a> {
    plan: &'a Plan<'a>,
    planes: Range<usize>,
    queries: Range<usize>,
    /// The number of rows of scores in each plane.
    rows: usize,
    /// The piece's queries attend only to the keys before this position.
    keys: usize,
}

impl Piece<'_> {
    fn scores<'b>(&self, (buffer, dtype): &'b (Buffer, DType)) -> Operand<'b> {
        Operand::dense(buffer, *dtype, &[self.planes.len(), self.rows, self.plan.pitch])
    }

    fn of_queries<'b>(&self, stacked: &'b Stacked) -> Operand<'b> {
        stacked.matrices(self.planes.start, self.queries.start)
    }

    fn of_keys<'b>(&self, stacked: &'b Stacked) -> Operand<'b> {
        stacked.matrices(self.planes.start, 0)
    }

    fn multiply(
        &self,
        factors: [Operand; 2],
        sums: &Operand,
        [m, n, k]: [usize; 3],
        adds: bool,
    ) -> Result<()> {
        let shape = [self.planes.len(), m, n, k];
        matmul::plain(self.plan.gpu, factors, sums, &shape, adds, self.plan.precision)
    }

    /// Computes the dot product of each query's row in one operand with each key's row in the other.
    fn dot_rows(&self, [queries, keys]: [&Stacked; 2], scores: &Operand) -> Result<()> {
        let factors = [self.of_queries(queries), self.of_keys(keys).t()];
        self.multiply(factors, scores, [self.rows, self.keys, keys.shape[4]], false)
    }

    /// For each query, sums the rows that belong to the keys, weighted by the query's scores.
    fn over_keys(&self, scores: Operand, rows: &Stacked, sums: &Stacked) -> Result<()> {
        let size = [self.rows, rows.shape[4], self.keys];
        self.multiply([scores, self.of_keys(rows)], &self.of_queries(sums), size, false)
    }

    /// For each key, sums the rows that belong to the queries, weighted by the key's scores.
    fn over_queries(&self, scores: Operand, rows: &Stacked, sums: &Stacked) -> Result<()> {
        let (size, adds) =
            ([self.keys, rows.shape[4], self.rows], self.queries.end < rows.shape[2]);
        self.multiply([scores.t(), self.of_queries(rows)], &self.of_keys(sums), size, adds)
    }

    /// Runs `source/weigh.cl` on this piece. `scratch` is in the order that the kernel expects.
    fn weigh(
        &self,
        stage: Stage,
        scratch: [Operand; 4],
        kept: &Operand,
        more: &[Operand],
    ) -> Result<()> {
        let (plan, [weights, score_grads, products, upstream_products]) = (self.plan, scratch);
        let mut operands =
            attention::operands(plan.call, [weights, score_grads, kept.clone()], more)?;
        (operands[3], operands[4]) = (products, upstream_products);
        AttentionOperands::new(plan.call, operands)
            .launch(&WEIGH, stage)
            .variant("SPAN", SPAN as u64)
            .count("FIRST_PLANE", self.planes.start)
            .count("FIRST_ROW", self.queries.start * plan.sharing)
            .count("PIECE_PLANES", self.planes.len())
            .count("PIECE_ROWS", self.rows)
            .count("PIECE_KEYS", self.keys)
            .count("SCORE_PITCH", plan.pitch)
            .run(plan.gpu, (self.planes.len() * self.rows).div_ceil(THREADS / SPAN))
    }
}
