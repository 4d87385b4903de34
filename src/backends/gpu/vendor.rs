//! Turns a matrix product into calls to the vendor's BLAS, which supports only one batch axis and column-major
//! matrices.

use smallvec::SmallVec;

use super::{
    axes::{Axes, Axis, Operand},
    driver::{Gemm, MAX_BATCH, Matrix},
    memory::Queue,
};
use crate::{
    backends::blas_layout::BlasLayout,
    base::{Precision, Result},
};

/// With more than `FEW_CALLS` calls, a single launch of our own kernel is faster, unless each call has at least
/// `WORK_OF_A_CALL` multiply-adds.
const FEW_CALLS: usize = 64;
const WORK_OF_A_CALL: usize = 1 << 24;

pub struct Calls<'a> {
    queue: &'a Queue,
    gemms: SmallVec<[Gemm<'a>; 1]>,
}

impl<'a> Calls<'a> {
    /// Builds the calls for `c = alpha a b + beta c`, if the library accepts these layouts. The axes are the batch
    /// axes, followed by the `m`, `n` and `k` axes.
    pub fn new(
        queue: &'a Queue,
        operands: &[Operand<'a>; 3],
        (mut outer, [rows, columns, depth]): (Axes, [Axis; 3]),
        [alpha, beta]: [f64; 2],
        precision: Precision,
    ) -> Result<Option<Calls<'a>>> {
        let ascends = |&at: &usize| outer.0[at].strides.iter().all(|&stride| stride >= 0);
        let planes = match (0..outer.0.len()).filter(ascends).max_by_key(|&at| outer.0[at].extent) {
            Some(longest) => outer.0.remove(longest),
            None => Axes::default().pop(operands.len()),
        };
        let work = [&planes, &rows, &columns, &depth].map(|axis| axis.extent);
        let is_worth_it = outer.count() <= FEW_CALLS
            || work.into_iter().fold(1, usize::saturating_mul) >= WORK_OF_A_CALL;
        let (true, [Some(a), Some(b), Some(c)]) =
            (is_worth_it, operands.each_ref().map(|it| it.buffer))
        else {
            return Ok(None);
        };
        let memories = [queue.read(a)?, queue.read(b)?, queue.write(c)?];

        let gemm = |(item, first): (usize, usize)| {
            let matrix = |index: usize, down: &Axis, across: &Axis| {
                let distance = outer.place(index, item) + first as isize * planes.strides[index];
                Some(Matrix {
                    memory: memories[index],
                    dtype: operands[index].dtype,
                    offset: operands[index].offset.checked_add_signed(distance)?,
                    layout: BlasLayout::of(
                        [down, across].map(|it| (it.extent, it.strides[index])),
                    )?,
                    batch_stride: planes.strides[index] as i64,
                })
            };
            let oriented = |[left, right]: [usize; 2], rows: &Axis, columns: &Axis| {
                let c = matrix(2, rows, columns).filter(|c| !c.layout.is_transposed)?;
                let extent = |axis: &Axis| i32::try_from(axis.extent).ok();
                Some(Gemm {
                    size: [extent(rows)?, extent(columns)?, extent(&depth)?],
                    batch: (planes.extent - first).min(MAX_BATCH) as i32,
                    alpha,
                    beta,
                    precision,
                    matrices: [matrix(left, rows, &depth)?, matrix(right, &depth, columns)?, c],
                })
            };
            // A row-major `c` is the column-major `cᵀ = bᵀ aᵀ`.
            oriented([1, 0], &columns, &rows).or_else(|| oriented([0, 1], &rows, &columns))
        };
        let starts = |item| (0..planes.extent).step_by(MAX_BATCH).map(move |first| (item, first));
        let gemms: Option<_> = (0..outer.count()).flat_map(starts).map(gemm).collect();
        Ok(gemms.map(|gemms| Calls { queue, gemms }))
    }

    /// Initialises the library, which may need memory, so that initialisation cannot fail after the output has been
    /// written.
    pub fn prepare(&self) -> Result<()> {
        self.queue.hardware.retry_on_oom(|| self.queue.stream.multiply(&[]).map(drop))
    }

    /// Runs the calls, and returns whether the library accepted them.
    pub fn run(&self) -> Result<bool> {
        let multiply = || self.queue.stream.multiply(&self.gemms);
        // Retry after running out of memory only if that cannot add to an output twice.
        if self.gemms.len() == 1 || self.gemms.iter().all(|gemm| gemm.beta == 0.0) {
            return self.queue.hardware.retry_on_oom(multiply);
        }
        self.prepare().and_then(|()| multiply())
    }
}
