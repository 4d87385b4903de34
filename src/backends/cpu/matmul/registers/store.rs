//! Stores a tile's sums: adds `beta c`, applies the epilogue's prefix, and writes the result to memory.
#![allow(unsafe_code)]
#![expect(clippy::needless_range_loop, reason = "plain indices keep the sums in registers")]

use std::slice;

use super::unit::Unit;
use crate::backends::cpu::{
    epilogue::{Activation, Combine, Prefix},
    memory::{CACHE_LINE, prefetch},
    simd::Real,
};

/// The destination of a tile of sums.
#[derive(Clone, Copy)]
pub struct Place<T> {
    pub start: *mut T,
    pub stride: isize,
    /// The tile's first row and column, in the coordinates of the prefix's operands.
    pub corner: [usize; 2],
    /// The number of rows to store. Later rows of the tile are discarded.
    pub rows: usize,
    /// The number of lanes to store from each row's last vector.
    pub last_len: usize,
}

impl<T: Real> Place<T> {
    /// Applies the prefix to `sums + beta c`, and stores the result. If `beta` is 0, `c` is not read.
    ///
    /// # Safety
    ///
    /// Nothing else may access the destination, and the prefix's operands must cover it too. There must be at least one
    /// row.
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
            // Both addends are rounded before they are added, as they would be in an expression.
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
        // A discarded row is written to the last real row. Rows are stored in reverse, so the real row overwrites it.
        for row in (0..R).rev() {
            for vector in 0..N {
                // SAFETY: the caller vouches for these elements.
                unit.store(sums[row][vector], unsafe {
                    slice::from_raw_parts_mut(at(own, row, vector).cast_mut(), len(vector))
                });
            }
        }
    }

    /// Prefetches the destination of the tile `strips` tiles further down, and the same part of each operand of the
    /// prefix that is not broadcast along the rows.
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

/// If this were inlined, its addresses would be computed at the start of every call, even when the prefix has no
/// operands.
#[inline(never)]
fn prefetch_operands<T>(prefix: &Prefix<T>, last_of_first_row: [usize; 2], size: [usize; 2]) {
    for (_, end) in prefix.operands_at(last_of_first_row).filter(|(_, (_, stride))| *stride != 0) {
        prefetch_rows(end, size);
    }
}

/// Prefetches the last `lines` cache lines of each row. `end` points to the end of the first row.
#[inline(always)]
fn prefetch_rows<T>((mut end, stride): (*const T, isize), [rows, lines]: [usize; 2]) {
    for _ in 0..rows {
        (0..lines).for_each(|line| prefetch(end.wrapping_byte_sub(line * CACHE_LINE)));
        end = end.wrapping_offset(stride);
    }
}
