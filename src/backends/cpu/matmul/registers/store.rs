//! What happens to a tile's sums between its inner loop and memory.
#![allow(unsafe_code)]
#![expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]

use std::slice;

use super::unit::Unit;
use crate::backends::cpu::{
    epilogue::{Activation, Combine, Prefix},
    memory::{CACHE_LINE, prefetch},
    simd::Real,
};

/// The elements that a tile of sums goes to.
#[derive(Clone, Copy)]
pub struct Place<T> {
    pub start: *mut T,
    pub stride: isize,
    /// Its first row and column, as the prefix counts them.
    pub corner: [usize; 2],
    /// Later rows of the tile are dropped.
    pub rows: usize,
    /// The lanes of each row's last vector.
    pub last_len: usize,
}

impl<T: Real> Place<T> {
    /// Stores `sums + beta c`, after the prefix. With `beta` 0, `c` is not read.
    ///
    /// # Safety
    ///
    /// These elements must have no other user, and the prefix's operands must reach them too. There must be a row.
    #[inline(always)]
    pub unsafe fn store<U: Unit<T>, const R: usize, const N: usize>(
        self,
        unit: U,
        mut sums: [[U::Register; N]; R],
        beta: T,
        prefix: &Prefix<T>,
    ) {
        let len = |vector: usize| if vector + 1 < N { U::LANES } else { self.last_len };
        let at = |(start, stride): (*const T, isize), row: usize, vector: usize| {
            start
                .wrapping_offset(row.min(self.rows - 1) as isize * stride)
                .wrapping_add(vector * U::LANES)
        };
        macro_rules! each {
            (|$sum:ident $(, $old:ident in $from:ident)?| $value:expr) => {
                for row in 0..R {
                    for vector in 0..N {
                        // SAFETY: the caller vouches for these elements.
                        $(let $old = unit.load(unsafe { slice::from_raw_parts(at($from, row, vector), len(vector)) });)?
                        let $sum = sums[row][vector];
                        sums[row][vector] = $value;
                    }
                }
            };
        }
        let own = (self.start.cast_const(), self.stride);
        if beta != T::default() {
            // Both terms round before they are added, as those of an expression do.
            each!(|sum, old in own| unit.add(unit.mul(unit.splat(beta), old), sum));
        }
        for (how, operand) in prefix.operands_at(self.corner) {
            if how == Combine::Multiply {
                each!(|sum, other in operand| unit.mul(sum, other));
            } else {
                // The product with 1 or -1 is exact, so one loop adds and subtracts.
                let sign = unit.splat(T::of(if how == Combine::Add { 1.0 } else { -1.0 }));
                each!(|sum, other in operand| unit.mul_add(other, sign, sum));
            }
        }
        match prefix.activation {
            Activation::Identity => {}
            Activation::Relu => each!(|sum| unit.relu(sum)),
            Activation::Clamp(bounds) => each!(|sum| unit.clamp(sum, bounds)),
        }
        // A dropped row goes to the last one, which is then stored over it.
        for row in (0..R).rev() {
            for vector in 0..N {
                // SAFETY: the caller vouches for these elements.
                unit.store(sums[row][vector], unsafe {
                    slice::from_raw_parts_mut(at(own, row, vector).cast_mut(), len(vector))
                });
            }
        }
    }

    /// Prefetches what a tile that lies `strips` tiles further down will store to, and the prefix's operands that have more than one row.
    #[inline(always)]
    pub fn prefetch<U: Unit<T>, const R: usize, const N: usize>(
        self,
        strips: usize,
        prefix: &Prefix<T>,
    ) {
        let (last, lines) = (
            (N - 1) * U::LANES + self.last_len - 1,
            (N * size_of::<U::Register>()).div_ceil(CACHE_LINE),
        );
        prefetch_rows(
            (
                self.start.wrapping_offset((strips * R) as isize * self.stride).wrapping_add(last),
                self.stride,
            ),
            [R, lines],
        );
        if prefix.has_operands() {
            prefetch_operands(
                prefix,
                [self.corner[0] + strips * R, self.corner[1] + last],
                [R, lines],
            );
        }
    }
}

/// Inlined, its addresses would be worked out at the start of each call, whether or not there is an operand.
#[inline(never)]
fn prefetch_operands<T>(prefix: &Prefix<T>, last_of_first_row: [usize; 2], size: [usize; 2]) {
    for (_, end) in prefix.operands_at(last_of_first_row).filter(|(_, (_, stride))| *stride != 0) {
        prefetch_rows(end, size);
    }
}

/// The last `lines` cache lines of each row, from the end of the first row.
#[inline(always)]
fn prefetch_rows<T>((mut end, stride): (*const T, isize), [rows, lines]: [usize; 2]) {
    for _ in 0..rows {
        (0..lines).for_each(|line| prefetch(end.wrapping_byte_sub(line * CACHE_LINE)));
        end = end.wrapping_offset(stride);
    }
}
