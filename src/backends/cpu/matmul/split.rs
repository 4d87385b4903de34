//! Split-K, for products whose K is long compared with their output.
//!
//! If threads divided such an output, each would read one operand in full, and the output may be too small to divide at
//! all. So K is split instead, into parts whose number depends only on the shape.

use super::{
    blocking::{DEPTH, block_width},
    product::{BlockProduct, Finish},
    right_operand::RightOperand,
    runs, tile,
};
use crate::{
    backends::cpu::{
        Cpu,
        memory::{Grid, GridMut, pieces},
        simd::{Isa, Real, vectorize_plainly},
    },
    base::Result,
    memory::HostBuffer,
};

const MAX_PARTS: usize = 64;
const MAX_BYTES: usize = 4 << 20;
/// The fewest multiply-adds in a part.
const LEAST_WORK: usize = 1 << 19;

/// The partial product of each part of K.
pub struct Partials {
    sums: HostBuffer,
    parts: usize,
    size: [usize; 2],
}

impl Partials {
    /// Computes the partial products, or returns `None` if K is best left in one piece. The product's `beta` must be 0.
    pub fn of<T: Real>(
        cpu: &Cpu,
        whole: &BlockProduct<T>,
        cost: usize,
    ) -> Result<Option<Partials>> {
        let ([m, k], [_, n]) = (whole.a.size(), whole.b.size());
        let by_work = (m.max(4) * n).saturating_mul(k) / LEAST_WORK;
        let most = (k / m.max(n).max(DEPTH)).min(by_work).min(MAX_BYTES / size_of::<T>() / (m * n));
        // Wide column-major weights are better divided by columns, since the threads that update them divide them that
        // way too.
        let has_own_columns =
            matches!(whole.b, RightOperand::Strided(b) if b.strides()[0] == 1 && n >= m.max(DEPTH));
        if most < 2 || has_own_columns {
            return Ok(None);
        }
        let parts = MAX_PARTS.min(1 << most.ilog2());
        let height = m.div_ceil(cpu.threads_for(cost).div_ceil(parts)).next_multiple_of(tile::ROWS);
        let width = n.min(block_width::<T>(whole.is_gemv));
        runs::reserve::<T>(whole.is_gemv, [height.min(m), width], k / parts + parts)?;
        let mut sums = cpu.buffer::<T>(parts * m * n)?;
        let bands: smallvec::SmallVec<[_; MAX_PARTS]> =
            (sums.as_mut_slice::<T>(parts * m * n).chunks_mut(m * n).enumerate())
                .flat_map(|(part, sums)| {
                    pieces(m, height).zip(sums.chunks_mut(height * n)).map(move |band| (part, band))
                })
                .collect();
        cpu.for_each_item(bands.into_iter(), cost, |_, (part, (rows, sums))| {
            let k_range =
                k / parts * part..if part + 1 == parts { k } else { k / parts * (part + 1) };
            let band = BlockProduct {
                a: whole.a.rows(rows.clone()),
                depth: whole.arithmetic.k_block_depth(k_range.len()),
                ..*whole
            };
            let mut sums = GridMut::dense(sums, [rows.len(), n]);
            for columns in pieces(n, width) {
                runs::multiply(
                    &band.part(k_range.clone(), columns.clone()),
                    sums.columns(columns),
                    &mut |_, _| {},
                );
            }
        });
        Ok(Some(Partials { sums, parts, size: [m, n] }))
    }

    /// Adds the parts up, for the block of the output that starts at `corner`.
    pub fn join<T: Real>(&self, isa: Isa, corner: [usize; 2], mut c: GridMut, finish: Finish) {
        let ([m, n], size) = (self.size, c.size());
        let sums = Grid::dense(self.sums.as_slice::<T>(self.parts * m * n), [self.parts * m, n]);
        let sums = sums.columns(corner[1]..corner[1] + size[1]);
        vectorize_plainly!(
            isa,
            for row in 0..size[0] {
                let totals = c.row::<T>(row);
                for pair in 0..self.parts / 2 {
                    let part = |part: usize| sums.row::<T>(part * m + corner[0] + row);
                    for ((total, &x), &y) in
                        totals.iter_mut().zip(part(2 * pair)).zip(part(2 * pair + 1))
                    {
                        *total = if pair == 0 { x + y } else { x + y + *total };
                    }
                }
            }
        );
        finish(0..size[0], c);
    }
}
