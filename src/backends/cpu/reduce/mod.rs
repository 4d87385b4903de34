//! Reductions of a program's values.
//!
//! The reduced axes are cut into pieces, whose results join pairwise. Where there are too few
//! outputs to share among threads, runs of pieces become segments of their own. All these borders
//! follow from the shape and the strides alone.

mod fold;

use std::ops::Range;

use fold::Fold;

use super::{
    Cpu,
    eval::{Compiled, Machine},
    memory::{
        Grid, GridMut, MergedAxes, MergedAxis, Scratch, arrange_all, arrange_mut, in_memory_order,
        innermost, lane, merge,
    },
    threads::{Block, Tiling},
};
use crate::{
    base::{DType, Result},
    kernels::{Input, Reduce},
};

/// The elements of a piece, for all outputs of a block.
const PIECE: usize = 16384;

/// So many pieces are folded one after another.
const SERIAL_PIECES: usize = 8;

/// How many parts a large reduction has at least, and so how many threads it can use.
const PARTS: usize = 64;

pub fn reduce(
    cpu: &Cpu,
    Reduce { reducer, program, shape, axes, mut output }: Reduce,
) -> Result<()> {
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
    let (inner_kept, inner_reduced) = (innermost(&mut kept), innermost(&mut reduced));
    let (outputs, depth) = (inner_kept.extent(shape), inner_reduced.extent(shape));
    let is_nearer = |leader| inner_reduced.stride(leader) <= inner_kept.stride(leader);
    let along_rows = outputs == 1 || depth > 1 && leader.is_none_or(is_nearer);

    let (block_len, piece_len) = if along_rows {
        ((PIECE / depth.max(1)).clamp(1, 1024), depth.clamp(1, PIECE))
    } else {
        (1024, PIECE / outputs.min(1024))
    };
    let all: MergedAxes =
        kept.iter().chain(&reduced).chain([&inner_kept, &inner_reduced]).cloned().collect();
    kept.extend([MergedAxis::default(), inner_kept]);
    let mut output = arrange_mut(&mut output, &kept);
    let tiling = Tiling::new(output.shape(), [1, block_len]);
    let planes = reduced.iter().map(|group| group.extent(shape)).product();
    let plan = Plan {
        cpu,
        fold: fold::select(reducer, lane(program.dtype())),
        compiled: &Compiled::new(cpu.isa, &program),
        inputs: &arrange_all(program.inputs, &all),
        dtype: lane(program.dtype()),
        along_rows,
        planes,
        depth,
        piece_len,
    };

    let count = planes * depth;
    let cost = (output.len() * count).saturating_mul(Compiled::cost(&program)) / 16;
    let pieces = plan.pieces();
    let segments = (PARTS / tiling.count()).min(pieces / SERIAL_PIECES).max(1);
    let block_bytes = tiling.block_size()[1] * plan.fold.width();
    let partial_bytes = if segments > 1 { tiling.count() * segments * block_bytes } else { 0 };
    let mut partials = cpu.buffer::<u8>(partial_bytes)?;
    if segments > 1 {
        cpu.for_each_item(
            partials.as_mut_slice(partial_bytes).chunks_mut(block_bytes),
            cost,
            |index, partial| {
                let (block, segment) = (tiling.block(index / segments), index % segments);
                let range = pieces * segment / segments..pieces * (segment + 1) / segments;
                plan.worker().fold(block, range, &mut partial[..block.size[1] * plan.fold.width()]);
            },
        );
    }

    let partials = partials.as_slice::<u8>(partial_bytes);
    cpu.for_each_block(&mut output, &tiling, if segments > 1 { 0 } else { cost }, &|blocks| {
        let (mut worker, mut scratch) = (plan.worker(), Scratch::new());
        for (block, output) in blocks {
            let totals = scratch.get(block.size[1] * plan.fold.width());
            if segments > 1 {
                plan.fold.reset(totals);
                for partial in
                    partials.chunks(block_bytes).skip(block.index * segments).take(segments)
                {
                    plan.fold.merge(totals, &partial[..totals.len()]);
                }
            } else {
                worker.fold(block, 0..pieces, totals);
            }
            plan.fold.finish(cpu.isa, totals, count, output);
        }
    });
    Ok(())
}

struct Plan<'a> {
    cpu: &'a Cpu,
    fold: &'static dyn Fold,
    compiled: &'a Compiled,
    /// Arranged as (kept.., reduced.., innermost kept, innermost reduced).
    inputs: &'a [Input<'a>],
    dtype: DType,
    /// Whether the innermost reduced axis is the one that runs along memory.
    along_rows: bool,
    /// The product of the outer reduced axes.
    planes: usize,
    /// The extent of the innermost reduced axis.
    depth: usize,
    piece_len: usize,
}

impl Plan<'_> {
    fn pieces(&self) -> usize {
        self.planes * self.depth.div_ceil(self.piece_len)
    }

    fn worker(&self) -> Worker<'_> {
        Worker { plan: self, machine: Machine::new(self.compiled), values: Scratch::new() }
    }
}

struct Worker<'a> {
    plan: &'a Plan<'a>,
    machine: Machine<'a>,
    values: Scratch,
}

impl Worker<'_> {
    fn fold(&mut self, block: Block, pieces: Range<usize>, totals: &mut [u8]) {
        if pieces.len() <= SERIAL_PIECES {
            self.plan.fold.reset(totals);
            return pieces.for_each(|piece| self.fold_piece(block, piece, totals));
        }
        let middle = pieces.start + pieces.len() / 2;
        self.fold(block, pieces.start..middle, totals);
        let mut scratch = Scratch::new();
        let later = scratch.get(totals.len());
        self.fold(block, middle..pieces.end, later);
        self.plan.fold.merge(totals, later);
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
        let as_it_is = plan.inputs.first().filter(|_| plan.compiled.is_copy).map(part);
        let values =
            match as_it_is.filter(|grid| grid.dtype() == plan.dtype && grid.has_dense_rows()) {
                Some(grid) => grid,
                None => {
                    let size = if plan.along_rows { [outputs, len] } else { [len, outputs] };
                    let mut values =
                        GridMut::over(self.values.get::<u64>(outputs * len), plan.dtype, size);
                    self.machine.run(plan.inputs.iter().map(part), None, values.reborrow());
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
