//! Reductions over the values of an element-wise program.
//!
//! The reduced axes are cut into pieces, whose results are combined pairwise. If there are too few outputs to divide
//! among threads, the pieces are grouped into segments that run in parallel. All these borders depend only on the shape
//! and the strides, and never on the thread count.

mod combine;
mod fold;
mod small;
mod squares;
mod stages;

use std::ops::Range;

use bytemuck::cast_slice_mut;
pub use combine::{Add, Combine, Extreme, Lane, Mul};
use combine::{add_products, fills_a_vector};
use fold::Fold;
pub use squares::sum_squares;

use super::{
    Cpu,
    eval::{self, Compiled, Machine},
    memory::{
        Grid, GridMut, MergedAxes, MergedAxis, Purpose, SMALL_PLANE, Scratch, arrange_all,
        arrange_mut, in_memory_order, innermost, merge,
    },
    simd::{Real, with_real},
    threads::{Block, Tiling},
};
use crate::{
    base::{DType, Dims, Reducer, Result},
    table::{Arg, Input, Op, Program, ReduceCall},
};

/// The base number of elements in a piece, counted over all outputs of a block.
const PIECE: usize = 16384;

/// Up to this many pieces are folded sequentially. More are split in half and combined pairwise.
const SERIAL_PIECES: usize = 8;

/// The number of parts that a large reduction is cut into, if it has fewer output blocks. This bounds how many threads
/// it can then use.
const PARTS: usize = 64;

pub fn reduce(
    cpu: &Cpu,
    ReduceCall { reducer, program, shape, axes, mut output }: ReduceCall,
) -> Result<()> {
    if small::reduce(cpu, reducer, &program, (shape, axes), &mut output)? {
        return Ok(());
    }
    let leader = program
        .inputs
        .iter()
        .max_by_key(|input| input.strides().iter().filter(|&&s| s != 0).count());
    let ordered = in_memory_order(0..shape.len(), leader.unwrap_or(&output));
    let ordered = |is_reduced: bool| {
        ordered.iter().copied().filter(move |axis| axes.contains(axis) == is_reduced)
    };
    let mut kept = merge(ordered(false), shape, program.inputs.iter().chain([&*output]));
    let mut reduced = merge(ordered(true), shape, program.inputs.iter());
    let count: usize = axes.iter().map(|&axis| shape[axis]).product();
    if kept.len() > 1
        && count > 1
        && kept[kept.len() - 1].extent(shape) < SMALL_PLANE
        && output.len() * count > PIECE
        && merge(ordered(false), shape, program.inputs.iter()).len() < kept.len()
    {
        let order: Dims<usize> = ordered(true).chain(ordered(false)).collect();
        return stages::in_another_order(
            cpu,
            ReduceCall { reducer, program, shape, axes, output },
            &order,
        );
    }
    let inner = |groups: &MergedAxes| groups.last().map_or(1, |group| group.extent(shape));
    if reduced.len() > 1
        && inner(&reduced) * inner(&kept) < PIECE / 8
        && output.len() * count > PIECE / 8
    {
        let longest = reduced
            .iter()
            .max_by_key(|group| group.extent(shape))
            .expect("there are at least two reduced groups");
        let order = in_memory_order(0..shape.len(), leader.unwrap_or(&output));
        return stages::longest_first(
            cpu,
            ReduceCall { reducer, program, shape, axes, output },
            longest,
            &order,
        );
    }
    let inner_reduced = innermost(&mut reduced);
    let (extent, depth) = (|index: usize| kept[index].extent(shape), inner_reduced.extent(shape));
    // If a plane would take longer to set up than to fold, a block takes its outputs from the longest kept axis instead
    // of the innermost.
    let outer = (0..kept.len()).max_by_key(|&index| extent(index)).filter(|&longest| {
        let inner = extent(kept.len() - 1);
        inner * depth < 2 * SMALL_PLANE && extent(longest) > 4 * inner
    });
    let inner_kept = outer.map(|index| kept.remove(index)).unwrap_or_else(|| innermost(&mut kept));
    let outputs = inner_kept.extent(shape);
    let is_nearer = |leader| inner_reduced.stride(leader) <= inner_kept.stride(leader);
    // Short rows that must be copied anyway are transposed by the copy, so that they fill vectors.
    let is_strided = |input: &Input| inner_reduced.stride(input) > 1;
    let turns = depth < 32 && outputs >= 32 && (depth < 8 || leader.is_some_and(is_strided));
    let along_rows = outputs == 1 || depth > 1 && !turns && leader.is_none_or(is_nearer);

    // Pieces that pass through scratch are smaller, so that they stay in the L1 cache.
    let is_staged = |input: &Input| {
        input.dtype() != program.dtype()
            || if along_rows { &inner_reduced } else { &inner_kept }.stride(input) != 1
    };
    let is_read_in_place = (eval::is_copy(&program) || factors(reducer, &program).is_some())
        && !program.inputs.iter().any(is_staged);
    let piece = if is_read_in_place {
        PIECE * 4 / program.dtype().size().min(4)
    } else {
        PIECE / program.dtype().size().min(4)
    };
    let (block_len, piece_len) = if along_rows {
        ((piece / depth.max(1)).clamp(1, 1024), depth.clamp(1, piece))
    } else {
        let block_len = piece / 16 * if is_read_in_place { 1 } else { 2 };
        (block_len, (piece / outputs.min(block_len)).min(PIECE))
    };
    let all: MergedAxes =
        kept.iter().chain(&reduced).chain([&inner_kept, &inner_reduced]).cloned().collect();
    kept.extend([MergedAxis::default(), inner_kept]);
    let mut output = arrange_mut(&mut output, &kept);
    let tiling = Tiling::new(output.shape(), [1, block_len]).planes_first(outer.is_some());
    let planes = reduced.iter().map(|group| group.extent(shape)).product();
    let plan = Plan {
        cpu,
        fold: fold::select(reducer, program.dtype()),
        compiled: &Compiled::new(cpu.isa, &program),
        inputs: &arrange_all(program.inputs, &all),
        dtype: program.dtype(),
        factors: factors(reducer, &program).filter(|_| along_rows),
        along_rows,
        planes,
        depth,
        piece_len,
    };

    let cost = (output.len() * count).saturating_mul(Compiled::cost(&program)) / 16;
    let pieces = plan.pieces();
    let mut segments = (PARTS / tiling.count()).min(pieces / SERIAL_PIECES).max(1);
    let block_bytes = tiling.block_size()[1] * plan.fold.width();
    // Each level of the pairwise recursion needs one more set of totals, and so does recomputing a mean that overflows.
    let sums_bytes = block_bytes * (pieces.max(1).ilog2() as usize + 3);
    plan.compiled.reserve()?;
    Purpose::Operand
        .reserve::<u8>(tiling.block_size()[1] * piece_len.min(depth) * plan.dtype.size())?;
    Purpose::Sums.reserve::<u8>(sums_bytes)?;
    if segments > 1 && plan.dtype == DType::Bool && tiling.count() == 1 {
        // If the first piece already decides `any` or `all`, no other piece is read.
        let mut scratch = Scratch::new(Purpose::Sums);
        let totals = scratch.get(block_bytes);
        plan.worker().fold(tiling.block(0), 0..1, totals, &mut []);
        segments = if plan.fold.are_settled(totals) { 1 } else { segments };
    }
    let partial_bytes = if segments > 1 { tiling.count() * segments * block_bytes } else { 0 };
    let mut partials = cpu.buffer::<u8>(partial_bytes)?;
    if segments > 1 {
        cpu.for_each_item(
            partials.as_mut_slice(partial_bytes).chunks_mut(block_bytes),
            cost,
            |index, partial| {
                let (block, segment) = (tiling.block(index / segments), index % segments);
                let range = pieces * segment / segments..pieces * (segment + 1) / segments;
                let totals = &mut partial[..block.size[1] * plan.fold.width()];
                plan.worker().fold(
                    block,
                    range,
                    totals,
                    Scratch::new(Purpose::Sums).get(sums_bytes),
                );
            },
        );
    }

    let partials = partials.as_slice::<u8>(partial_bytes);
    cpu.for_each_block(&mut output, &tiling, if segments > 1 { 0 } else { cost }, &|blocks| {
        let (mut worker, mut scratch) = (plan.worker(), Scratch::new(Purpose::Sums));
        for (block, output) in blocks {
            let (totals, spare) =
                scratch.get(sums_bytes).split_at_mut(block.size[1] * plan.fold.width());
            if segments > 1 {
                plan.fold.reset(totals);
                for partial in
                    partials.chunks(block_bytes).skip(block.index * segments).take(segments)
                {
                    plan.fold.merge(totals, &partial[..totals.len()]);
                }
            } else {
                worker.fold(block, 0..pieces, totals, spare);
            }
            if reducer == Reducer::Mean {
                with_real!(plan.dtype, T => worker.divide::<T>(block, totals, spare));
            }
            plan.fold.finish(cpu.isa, totals, output);
        }
    });
    Ok(())
}

/// If the reduction sums the element-wise product of two inputs (a dot product), returns the indices of those inputs.
fn factors(reducer: Reducer, program: &Program) -> Option<[usize; 2]> {
    let ([step], Reducer::Sum | Reducer::Mean) = (program.steps, reducer) else { return None };
    match (step.op(), step.args()) {
        _ if !step.dtype().is_float() => None,
        (Op::Square, &[Arg::Input(x)]) => Some([x.into(); 2]),
        (Op::Mul, &[Arg::Input(x), Arg::Input(y)]) => Some([x.into(), y.into()]),
        _ => None,
    }
}

struct Plan<'a> {
    cpu: &'a Cpu,
    fold: &'static dyn Fold,
    compiled: &'a Compiled,
    /// Arranged as (kept.., reduced.., innermost kept, innermost reduced).
    inputs: &'a [Input<'a>],
    dtype: DType,
    factors: Option<[usize; 2]>,
    /// Whether the innermost reduced axis runs along the rows that are folded, rather than down the columns.
    along_rows: bool,
    /// The product of the lengths of the outer reduced axes.
    planes: usize,
    /// The length of the innermost reduced axis.
    depth: usize,
    piece_len: usize,
}

impl Plan<'_> {
    fn pieces(&self) -> usize {
        self.planes * self.depth.div_ceil(self.piece_len)
    }

    fn worker(&self) -> Worker<'_> {
        Worker {
            plan: self,
            machine: Machine::new(self.compiled),
            values: Scratch::new(Purpose::Operand),
            scale: None,
        }
    }
}

struct Worker<'a> {
    plan: &'a Plan<'a>,
    machine: Machine<'a>,
    values: Scratch,
    /// If set, each value is multiplied by this before it is folded.
    scale: Option<f64>,
}

impl Worker<'_> {
    fn fold(&mut self, block: Block, pieces: Range<usize>, totals: &mut [u8], spare: &mut [u8]) {
        if pieces.len() <= SERIAL_PIECES {
            self.plan.fold.reset(totals);
            for piece in pieces {
                if self.plan.fold.are_settled(totals) {
                    break;
                }
                self.fold_piece(block, piece, totals);
            }
            return;
        }
        let middle = pieces.start + pieces.len() / 2;
        self.fold(block, pieces.start..middle, totals, spare);
        if self.plan.fold.are_settled(totals) {
            return;
        }
        let (later, spare) = spare.split_at_mut(totals.len());
        self.fold(block, middle..pieces.end, later, spare);
        self.plan.fold.merge(totals, later);
    }

    /// Turns sums into means. A sum that is not finite may have overflowed, so the values are then scaled down and
    /// summed again.
    fn divide<T: Real>(&mut self, block: Block, totals: &mut [u8], spare: &mut [u8]) {
        const UNIT: f64 = 2.0 * (1u64 << 63) as f64;
        let (count, (scaled, spare)) =
            ((self.plan.planes * self.plan.depth) as f64, spare.split_at_mut(totals.len()));
        let totals = cast_slice_mut::<_, T>(totals);
        if totals.iter().any(|total| !total.to_f64().is_finite()) {
            self.scale = Some(1.0 / UNIT);
            self.fold(block, 0..self.plan.pieces(), scaled, spare);
            self.scale = None;
        }
        for (total, scaled) in totals.iter_mut().zip(cast_slice_mut::<_, T>(scaled)) {
            let sum = total.to_f64();
            *total =
                T::of(if sum.is_finite() { sum / count } else { scaled.to_f64() / count * UNIT });
        }
    }

    fn fold_piece(&mut self, block: Block, piece: usize, totals: &mut [u8]) {
        let plan = self.plan;
        let per_plane = plan.depth.div_ceil(plan.piece_len);
        let (plane, first) =
            (block.plane * plan.planes + piece / per_plane, piece % per_plane * plan.piece_len);
        let (outputs, len) = (block.size[1], plan.piece_len.min(plan.depth - first));
        let part = |input| {
            let grid = Grid::plane(input, plane).part([block.corner[1], first], [outputs, len]);
            if plan.along_rows { grid } else { grid.t() }
        };
        let is_ready = |grid: &Grid| {
            grid.dtype() == plan.dtype && grid.has_dense_rows() && self.scale.is_none()
        };
        if let Some(pair) = plan.factors.map(|pair| pair.map(|input| part(&plan.inputs[input])))
            && pair.iter().all(is_ready)
            && fills_a_vector(pair[0])
        {
            return with_real!(plan.dtype, T => add_products::<T>(plan.cpu.isa, pair, cast_slice_mut(totals)));
        }
        let as_it_is = plan.inputs.first().filter(|_| plan.compiled.is_copy).map(part);
        // Narrow rows fill vectors only if they are contiguous, so that they can be concatenated.
        let is_wide = |grid: &Grid| plan.along_rows || outputs >= 16 || grid.flattened().is_some();
        let values = match as_it_is.filter(is_ready).filter(is_wide) {
            Some(grid) => grid,
            None => {
                let size = if plan.along_rows { [outputs, len] } else { [len, outputs] };
                let mut values = GridMut::over(
                    self.values.get::<u8>(outputs * len * plan.dtype.size()),
                    plan.dtype,
                    size,
                );
                self.machine.run(plan.inputs.iter().map(part), None, &mut [values.reborrow()]);
                if let Some(scale) = self.scale {
                    with_real!(plan.dtype, T => for row in 0..size[0] {
                        values.row::<T>(row).iter_mut().for_each(|value| *value *= T::of(scale));
                    });
                }
                values.into_view()
            }
        };
        if plan.along_rows {
            plan.fold.rows(plan.cpu.isa, values, first, totals);
        } else {
            plan.fold.columns(plan.cpu.isa, values, first, totals);
        }
    }
}
