//! Divides the work on one matrix among threads.

use faer::MatMut;

use super::{Cpu, Number};
use crate::{
    backends::cpu::{
        memory::{Grid, GridMut, convert},
        threads::FirstError,
    },
    base::Result,
};

/// Work of fewer flops than this is not split into strips.
const LEAST_SPLIT_FLOPS: usize = 1 << 21;
/// The target width of a strip. Each strip repacks the other operand of its matmuls, so narrow strips waste time.
const STRIP: usize = 256;

#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub cpu: &'a Cpu,
    /// False if the other threads are busy with other matrices of the batch.
    pub has_helpers: bool,
}

impl Team<'_> {
    /// Cuts a matrix into strips of columns, and calls `work` with each strip's first column index and the strip
    /// itself. One column takes `flops_each` floating-point operations.
    pub fn strips<T: Number>(
        self,
        matrix: MatMut<T>,
        flops_each: usize,
        work: &(dyn Fn(usize, MatMut<T>) -> Result<()> + Sync),
    ) -> Result<()> {
        let (columns, flops) = (matrix.ncols(), matrix.ncols() * flops_each);
        if flops < LEAST_SPLIT_FLOPS || columns < 32 {
            return work(0, matrix);
        }
        let width = columns.div_ceil((columns / (2 * STRIP)).max(1) * 2).next_multiple_of(16);
        let mut rest = Some(matrix);
        let strips = (0..columns).step_by(width).map(|first| {
            let (strip, others) = rest
                .take()
                .expect("each strip puts the remaining columns back")
                .split_at_col_mut(width.min(columns - first));
            rest = Some(others);
            (first, strip)
        });
        let (failure, cost) = (FirstError::default(), if self.has_helpers { flops } else { 0 });
        self.cpu.for_each_item(strips, cost, |_, (first, strip)| {
            failure.note(first, work(first, strip))
        });
        failure.finish().map_err(|(_, error)| error)
    }

    /// Copies a row-major matrix of this size to column-major order.
    pub fn transpose<T: Number>(self, from: &[T], [rows, columns]: [usize; 2], to: &mut [T]) {
        if rows * columns > 256 {
            return convert(
                self.cpu.isa,
                Grid::dense(from, [rows, columns]).t(),
                GridMut::over(to, T::DTYPE, [columns, rows]),
            );
        }
        for row in 0..rows {
            (0..columns).for_each(|column| to[column * rows + row] = from[row * columns + column]);
        }
    }
}
