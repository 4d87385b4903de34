//! Passes blocks of rows to a row kernel, converted to the compute type and laid out for SIMD.

use crate::{
    backends::cpu::{
        Cpu,
        memory::{
            Grid, GridMut, MergedAxes, MergedAxis, ThreadScratch, arrange, arrange_mut, convert,
            innermost, merge,
        },
        simd::Real,
        threads::{Block, Tiling},
    },
    base::{Result, Shape},
    table::{Input, Output},
};

/// Rows shorter than this are processed side by side, one in each lane. Only the length decides, so the bits of a row's
/// result do not depend on its strides or its neighbours.
pub const SHORTEST_ALONE: usize = 32;

/// Side-by-side rows are padded to a multiple of this, the largest lane count of any SIMD level.
const LANES: usize = 16;

/// A kernel that computes its second grid from its first. Both grids may have padding rows after the block's rows.
pub type RowKernel<'a> = &'a (dyn Fn(Block, Grid, GridMut) + Sync);

pub struct Rows<'a> {
    cpu: &'a Cpu,
    groups: MergedAxes,
    pub tiling: Tiling,
    cost: usize,
}

impl<'a> Rows<'a> {
    /// Prepares to process the rows along `axis`, in the row-major order of the other axes.
    pub fn new(
        cpu: &'a Cpu,
        axis: usize,
        source: Option<&Input>,
        output: Option<&Output>,
    ) -> Rows<'a> {
        let operands = source.into_iter().chain(output.map(|output| &**output));
        Rows::over(cpu, axis, operands)
    }

    fn over<'o>(
        cpu: &'a Cpu,
        axis: usize,
        operands: impl Iterator<Item = &'o Input<'o>> + Clone,
    ) -> Rows<'a> {
        let shape = operands.clone().next().expect("a kernel has an operand").shape();
        let groups = around(axis, operands.clone());
        let len = shape[axis];
        let height = match len {
            ..SHORTEST_ALONE => (2048 / len).next_multiple_of(LANES),
            // A block has at least `LANES` rows, so that strided rows are read in whole cache lines.
            SHORTEST_ALONE..=4096 => (4096 / len).max(LANES),
            _ if len <= 1 << 16
                && operands.clone().any(|it| it.strides()[axis].unsigned_abs() > 4) =>
            {
                LANES
            }
            _ => 1,
        };
        let tiling =
            Tiling::new(&Shape::of(groups.iter().map(|group| group.extent(shape))), [height, len]);
        Rows { cpu, groups, tiling, cost: shape.iter().product::<usize>().saturating_mul(2) }
    }

    /// Runs `kernel` from `source` to `output`. Without a `source`, the kernel reads the output's old values.
    pub fn map<T: Real>(
        &self,
        source: Option<&Input>,
        output: &mut Output,
        kernel: RowKernel,
    ) -> Result<()> {
        self.run::<T>(source, None, output, kernel)
    }

    /// Runs a backward kernel. Its first grid holds `values`, and its second grid starts out as the upstream gradient
    /// `dy`.
    pub fn backward<T: Real>(
        cpu: &Cpu,
        axis: usize,
        values: &Input,
        dy: Option<&Input>,
        output: &mut Output,
        kernel: RowKernel,
    ) -> Result<()> {
        let rows = Rows::over(cpu, axis, [values, output].into_iter().chain(dy));
        rows.run::<T>(Some(values), Some(dy), output, kernel)
    }

    /// If `start` is `Some`, the kernel's second grid is initialised: from the inner operand if there is one, and
    /// otherwise from the output's old values.
    fn run<T: Real>(
        &self,
        source: Option<&Input>,
        start: Option<Option<&Input>>,
        output: &mut Output,
        kernel: RowKernel,
    ) -> Result<()> {
        let source = source.map(|source| arrange(source, &self.groups));
        let start = start.map(|start| start.map(|start| arrange(start, &self.groups)));
        let mut output = arrange_mut(output, &self.groups);
        let suits = |operand: &Input| suits::<T>(Grid::plane(operand, 0));
        let scratch = self.scratch::<T>(source.as_ref().is_some_and(suits) && suits(&output))?;
        self.cpu.for_each_block(&mut output, &self.tiling, self.cost, &|blocks| {
            scratch.with(|scratch: &mut [T]| {
                for (block, output) in blocks {
                    let source = source.as_ref().map(|source| part(source, block));
                    let start =
                        start.as_ref().map(|start| start.as_ref().map(|it| part(it, block)));
                    self.run_block(block, source, start, Some(output), scratch, kernel);
                }
            });
        });
        Ok(())
    }

    /// Runs `kernel` over `source`, and discards what it writes.
    pub fn visit<T: Real>(&self, source: &Input, kernel: RowKernel) -> Result<()> {
        let (source, scratch) = (arrange(source, &self.groups), self.scratch::<T>(false)?);
        self.cpu.for_each_range(self.tiling.count(), self.cost, &|indices| {
            scratch.with(|scratch: &mut [T]| {
                for block in indices.map(|index| self.tiling.block(index)) {
                    self.run_block(block, Some(part(&source, block)), None, None, scratch, kernel);
                }
            });
        });
        Ok(())
    }

    fn scratch<T: Real>(&self, is_needless: bool) -> Result<ThreadScratch> {
        let [rows, len] = padded(self.tiling.block_size());
        ThreadScratch::reserve::<T>(
            self.cpu,
            if is_needless { 0 } else { 2 * rows * len },
            self.tiling.count(),
        )
    }

    fn run_block<T: Real>(
        &self,
        block: Block,
        source: Option<Grid>,
        start: Option<Option<Grid>>,
        output: Option<GridMut>,
        scratch: &mut [T],
        kernel: RowKernel,
    ) {
        let (isa, rows) = (self.cpu.isa, 0..block.size[0]);
        let (before, after) = scratch.split_at_mut(scratch.len() / 2);
        let x = source.filter(|&source| suits::<T>(source)).unwrap_or_else(|| {
            if padded(block.size) != block.size {
                before.fill(T::default());
            }
            let mut staged = stage(before, block.size);
            let old_output = || output.as_ref().expect("a kernel has an operand").view();
            convert(isa, source.unwrap_or_else(old_output), staged.rows(rows.clone()));
            staged.into_view()
        });
        match output {
            Some(mut output) if suits::<T>(output.view()) => {
                start.flatten().into_iter().for_each(|it| convert(isa, it, output.reborrow()));
                kernel(block, x, output)
            }
            output => {
                if start.is_some() && padded(block.size) != block.size {
                    after.fill(T::default());
                }
                let mut y = stage(after, block.size);
                if let (Some(start), Some(output)) = (start, &output) {
                    convert(isa, start.unwrap_or(output.view()), y.rows(rows.clone()));
                }
                kernel(block, x, y.reborrow());
                output
                    .into_iter()
                    .for_each(|output| convert(isa, y.view().rows(rows.clone()), output));
            }
        }
    }
}

/// Merges the axes so that `axis` becomes the columns, and the other axes precede it in row-major order.
pub fn around<'o>(
    axis: usize,
    operands: impl Iterator<Item = &'o Input<'o>> + Clone,
) -> MergedAxes {
    let shape = operands.clone().next().expect("a kernel has an operand").shape();
    let mut groups = merge((0..shape.len()).filter(|&other| other != axis), shape, operands);
    let rows = innermost(&mut groups);
    groups.extend([rows, MergedAxis::single(axis)]);
    groups
}

fn part<'a>(operand: &'a Input, block: Block) -> Grid<'a> {
    Grid::plane(operand, block.plane).part(block.corner, block.size)
}

fn suits<T: Real>(grid: Grid) -> bool {
    grid.size()[1] >= SHORTEST_ALONE && grid.has_rows_of::<T>()
}

fn padded([rows, len]: [usize; 2]) -> [usize; 2] {
    [if len < SHORTEST_ALONE { rows.next_multiple_of(LANES) } else { rows }, len]
}

fn stage<T: Real>(scratch: &mut [T], size: [usize; 2]) -> GridMut<'_> {
    let [rows, len] = padded(size);
    if len < SHORTEST_ALONE {
        GridMut::dense(scratch, [len, rows]).t()
    } else {
        GridMut::dense(scratch, [rows, len])
    }
}
