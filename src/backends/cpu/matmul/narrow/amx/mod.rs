//! The micro-kernel for Intel's AMX, with tiles of up to 32 rows by two panels.
//!
//! AMX has eight registers, each of up to 16 rows of 16 words. Registers 0 to 3 hold the sums, 4 and 5 the upper and
//! the lower rows of `a`, and 6 and 7 a piece of each panel. The loop is written once, and runs either on the real
//! instructions (`hardware`) or on a software `model` of them.
#![allow(unsafe_code)]

mod hardware;
mod model;

use std::{ptr, sync::LazyLock};

use hardware::Hardware;
use model::Model;

use super::{
    kernels::{MicroKernel, Sums, Tile, UNSIGNED},
    store::Target,
};
use crate::{
    backends::cpu::{
        memory::{Walk, prefetch},
        simd::Isa,
    },
    base::Encoding,
};

/// The most rows in a register, which is also the number of words in a row. `ROW_BYTES` is the size of a row.
const SIDE: usize = 16;
const ROW_BYTES: usize = 64;

/// AMX's instructions. The const parameters are register numbers.
///
/// # Safety
///
/// Registers must be configured before any other use, and a pointer must be valid for as many rows as its register has.
trait Registers {
    /// Gives each register its number of rows, from 1 to 16. Their contents are then unspecified.
    unsafe fn configure(&mut self, rows: [u8; 8]);
    unsafe fn zero<const T: usize>(&mut self);
    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: isize);
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: isize);
    /// `C += A B`. With `BYTES`, `A` holds signed bytes and `B` unsigned bytes. Otherwise both hold pairs of bf16.
    unsafe fn add_product<const BYTES: bool, const C: usize, const A: usize, const B: usize>(
        &mut self,
    );
}

/// Whether AMX can be used, on a processor that reports it. The first call asks the operating system for permission,
/// and checks the hardware against the model.
#[inline]
pub fn is_usable() -> bool {
    static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: the system has just allowed the instructions.
        Hardware::request() && unsafe { agrees_with_model(|| Hardware) }
    });
    *IS_USABLE
}

/// The AMX micro-kernel. [`is_usable`] must have returned true.
#[inline]
pub fn kernel(isa: Isa, encoding: Encoding) -> MicroKernel {
    kernel_on::<Hardware>(isa, encoding)
}

#[cfg(test)]
pub fn kernel_on_model(isa: Isa, encoding: Encoding) -> MicroKernel {
    kernel_on::<Model>(isa, encoding)
}

#[inline]
fn kernel_on<R: Registers + Default>(isa: Isa, encoding: Encoding) -> MicroKernel {
    /// # Safety
    ///
    /// As for [`sum`].
    unsafe fn run_tile<R: Registers + Default, const BYTES: bool>(
        tile: &Tile,
        target: &Target,
        sums: &mut Sums,
    ) {
        // SAFETY: the caller vouches for the tile and its target.
        unsafe {
            sum::<R, BYTES>(&mut R::default(), tile, sums);
            target.store::<BYTES>(tile, sums, 2);
        }
    }
    let run_tile =
        if encoding == Encoding::I8 { run_tile::<R, true> } else { run_tile::<R, false> };
    MicroKernel {
        isa,
        applies_prefix: false,
        encoding,
        tile: [2 * SIDE, 2],
        offset: UNSIGNED,
        run_tile,
    }
}

/// # Safety
///
/// As for [`MicroKernel::run_tile`]. The registers must be usable.
#[inline(always)]
unsafe fn sum<R: Registers, const BYTES: bool>(registers: &mut R, tile: &Tile, sums: &mut Sums) {
    let [rows, panels] = tile.size;
    let (has_lower, has_right) = (rows > SIDE, panels > 1);
    let [upper, lower] =
        [rows.min(SIDE), if has_lower { rows - SIDE } else { SIDE }].map(|it| it as u8);
    let (whole, rest) = (tile.words / SIDE, tile.words % SIDE);
    // SAFETY: the registers for `a` and for the sums are configured with the tile's rows. Each step reads 16 of the
    // tile's words along K, or zero-padded copies of its last words. `Sums` has room for 32 rows of two panels.
    unsafe {
        registers.configure([upper, upper, lower, lower, upper, lower, SIDE as u8, SIDE as u8]);
        registers.zero::<0>();
        registers.zero::<1>();
        registers.zero::<2>();
        registers.zero::<3>();
        let mut step = |a: *const u8, a_stride: isize, b: *const u8, panel_bytes: usize| {
            registers.load::<4>(a, a_stride);
            registers.load::<6>(b, ROW_BYTES as isize);
            registers.add_product::<BYTES, 0, 4, 6>();
            if has_right {
                registers.load::<7>(b.add(panel_bytes), ROW_BYTES as isize);
                registers.add_product::<BYTES, 1, 4, 7>();
            }
            if has_lower {
                registers.load::<5>(a.offset(SIDE as isize * a_stride), a_stride);
                registers.add_product::<BYTES, 2, 5, 6>();
                if has_right {
                    registers.add_product::<BYTES, 3, 5, 7>();
                }
            }
        };
        for piece in 0..whole {
            let (a, b) = (tile.a.add(piece * ROW_BYTES), tile.b.add(piece * SIDE * ROW_BYTES));
            step(a, tile.a_stride, b, tile.panel_bytes);
            fetch(&tile.ahead, piece);
        }
        if rest > 0 {
            let (mut a, mut b) = ([[0u8; ROW_BYTES]; 2 * SIDE], [[0u8; SIDE * ROW_BYTES]; 2]);
            for (row, to) in (0..).zip(&mut a[..rows]) {
                let from = tile.a.offset(row * tile.a_stride).add(whole * ROW_BYTES);
                ptr::copy_nonoverlapping(from, to.as_mut_ptr(), 4 * rest);
            }
            for (panel, to) in b[..panels].iter_mut().enumerate() {
                let from = tile.b.add(panel * tile.panel_bytes + whole * SIDE * ROW_BYTES);
                ptr::copy_nonoverlapping(from, to.as_mut_ptr(), rest * ROW_BYTES);
            }
            step(a.as_ptr().cast(), ROW_BYTES as isize, b.as_ptr().cast(), SIDE * ROW_BYTES);
        }
        let (to, stride) = (sums.0.as_mut_ptr().cast::<u8>(), 2 * ROW_BYTES as isize);
        registers.store::<0>(to, stride);
        registers.store::<1>(to.add(ROW_BYTES), stride);
        if has_lower {
            let to = to.offset(SIDE as isize * stride);
            registers.store::<2>(to, stride);
            registers.store::<3>(to.add(ROW_BYTES), stride);
        }
    }
}

/// Issues the prefetches of `walk` that belong to one piece, which is 16 words along K.
#[inline(always)]
fn fetch(walk: &Walk, piece: usize) {
    let bytes = SIDE as isize * walk.step;
    let start = walk.start.wrapping_offset(piece as isize * bytes);
    for at in (0..bytes.min((SIDE * ROW_BYTES) as isize)).step_by(ROW_BYTES) {
        (0..4).for_each(|stream| prefetch(start.wrapping_offset(at + stream * walk.spread)));
    }
}

/// Whether the registers give the same sums as the model. The inputs are small integers, so every order of summation is
/// exact.
///
/// # Safety
///
/// The registers must be usable.
unsafe fn agrees_with_model<R: Registers>(registers: impl Fn() -> R) -> bool {
    const WORDS: usize = 40;
    let Ok(isa) = Isa::from_environment() else { return false };
    let whole = |at: usize, modulus: usize| (at * at % modulus) as f32 - (modulus / 2) as f32;
    let [a, b] = [13, 11].map(|modulus| {
        Vec::from_iter((0..2 * SIDE * 2 * WORDS).map(|at| half::bf16::from_f32(whole(at, modulus))))
    });
    [[2 * SIDE, 2], [SIDE + 3, 2], [5, 1]].into_iter().all(|size| {
        let tile = Tile {
            isa,
            a: a.as_ptr().cast(),
            a_stride: 4 * WORDS as isize,
            b: b.as_ptr().cast(),
            panel_bytes: WORDS * ROW_BYTES,
            size,
            words: WORDS,
            ahead: Walk { start: b.as_ptr().cast(), step: 0, spread: 0 },
        };
        let [mut floats, mut bytes] = [(); 2].map(|()| [Sums::ZEROS, Sums::ZEROS]);
        // SAFETY: `a` has 32 rows and `b` two panels of `WORDS` words. The caller vouches for the registers.
        unsafe {
            sum::<R, false>(&mut registers(), &tile, &mut floats[0]);
            sum::<_, false>(&mut Model::default(), &tile, &mut floats[1]);
            sum::<R, true>(&mut registers(), &tile, &mut bytes[0]);
            sum::<_, true>(&mut Model::default(), &tile, &mut bytes[1]);
        }
        floats[0].0 == floats[1].0 && bytes[0].0 == bytes[1].0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A model with a fault: it skips the products that go into register 3.
    #[derive(Default)]
    struct Faulty(Model);

    impl Registers for Faulty {
        unsafe fn configure(&mut self, rows: [u8; 8]) {
            // SAFETY: the caller guarantees what the model requires, here and below.
            unsafe { self.0.configure(rows) }
        }

        unsafe fn zero<const T: usize>(&mut self) {
            // SAFETY: as above.
            unsafe { self.0.zero::<T>() }
        }

        unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: isize) {
            // SAFETY: as above.
            unsafe { self.0.load::<T>(from, stride) }
        }

        unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: isize) {
            // SAFETY: as above.
            unsafe { self.0.store::<T>(to, stride) }
        }

        unsafe fn add_product<const BYTES: bool, const C: usize, const A: usize, const B: usize>(
            &mut self,
        ) {
            if C != 3 {
                // SAFETY: as above.
                unsafe { self.0.add_product::<BYTES, C, A, B>() }
            }
        }
    }

    #[test]
    fn the_first_use_refuses_registers_that_differ_from_the_model() {
        // SAFETY: a model is always usable.
        assert!(unsafe {
            agrees_with_model(Model::default) && !agrees_with_model(Faulty::default)
        });
    }
}
