//! Tiles of up to 32 rows by two panels, on Intel's AMX.
//!
//! AMX has eight registers, each of up to 16 rows of 16 words. Registers 0 to 3 hold the sums, 4 and 5 the upper
//! and the lower rows of `a`, and 6 and 7 a piece of each panel. The loop is written once, over the real
//! instructions (`hardware`) and over a software `model` of them.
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

/// The most rows of a register, and the words and the bytes of one row.
const SIDE: usize = 16;
const ROW_BYTES: usize = 64;

/// AMX's instructions. The constants are the numbers of registers.
///
/// # Safety
///
/// Registers must be configured before any other use, and a pointer must reach as many rows as its register has.
trait Registers {
    /// Gives each register its number of rows, from 1 to 16. Their contents are then unspecified.
    unsafe fn configure(&mut self, rows: [u8; 8]);
    unsafe fn zero<const T: usize>(&mut self);
    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: isize);
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: isize);
    /// `C += A B`. The words are signed bytes by unsigned ones if `BYTES`, and else pairs of bf16.
    unsafe fn add_product<const BYTES: bool, const C: usize, const A: usize, const B: usize>(
        &mut self,
    );
}

/// For a processor that reports AMX. The first call asks the system for it, and checks it against the model.
#[inline]
pub fn is_usable() -> bool {
    static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: the system has just allowed the instructions.
        Hardware::request() && unsafe { agrees_with_model(|| Hardware) }
    });
    *IS_USABLE
}

/// Needs [`is_usable`].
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
    // SAFETY: the registers of `a` and of the sums have the tile's rows. Each step reads 16 of its words, or the
    // padded copies of its last ones. `Sums` has room for 32 rows of two panels.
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

/// The share of a walk that belongs to the 16 words of one piece.
#[inline(always)]
fn fetch(walk: &Walk, piece: usize) {
    let bytes = SIDE as isize * walk.step;
    let start = walk.start.wrapping_offset(piece as isize * bytes);
    for at in (0..bytes.min((SIDE * ROW_BYTES) as isize)).step_by(ROW_BYTES) {
        (0..4).for_each(|stream| prefetch(start.wrapping_offset(at + stream * walk.spread)));
    }
}

/// Whether the registers give the model's sums, on small whole numbers for which every order of summation is exact.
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

    /// Leaves out the products into one register.
    #[derive(Default)]
    struct Faulty(Model);

    impl Registers for Faulty {
        unsafe fn configure(&mut self, rows: [u8; 8]) {
            // SAFETY: the caller's promise is the model's, here and below.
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
