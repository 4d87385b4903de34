//! A software model of AMX's registers. It panics where the processor would raise a fault.
#![allow(unsafe_code)]

use half::bf16;

use super::{Registers, SIDE};

type Row = [[u8; 4]; SIDE];

/// The rows of each register.
#[derive(Default)]
pub struct Model([Vec<Row>; 8]);

impl Registers for Model {
    unsafe fn configure(&mut self, rows: [u8; 8]) {
        assert!(rows.iter().all(|&rows| (1..=SIDE).contains(&rows.into())));
        // Fill with garbage rather than zeros, since the real registers keep their contents if their shapes do not
        // change.
        self.0 = rows.map(|rows| vec![[[0x7f; 4]; SIDE]; rows.into()]);
    }

    unsafe fn zero<const T: usize>(&mut self) {
        self.0[T].fill(Row::default());
    }

    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: isize) {
        for (index, row) in (0..).zip(&mut self.0[T]) {
            // SAFETY: the caller vouches for each row.
            *row = unsafe { from.offset(index * stride).cast::<Row>().read() };
        }
    }

    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: isize) {
        for (index, &row) in (0..).zip(&self.0[T]) {
            // SAFETY: the caller vouches for each row.
            unsafe { to.offset(index * stride).cast::<Row>().write(row) };
        }
    }

    unsafe fn add_product<const BYTES: bool, const C: usize, const A: usize, const B: usize>(
        &mut self,
    ) {
        let [sums, a, b] = self.0.get_disjoint_mut([C, A, B]).expect("the registers differ");
        assert!(sums.len() == a.len() && b.len() == SIDE);
        for (sums, a) in sums.iter_mut().zip(&*a) {
            for (&a, b) in a.iter().zip(&*b) {
                sums.iter_mut().zip(b).for_each(|(sum, &b)| *sum = add_words(BYTES, *sum, a, b));
            }
        }
    }
}

/// Adds the dot product of two words to a sum.
fn add_words(are_bytes: bool, sum: [u8; 4], a: [u8; 4], b: [u8; 4]) -> [u8; 4] {
    if are_bytes {
        let products = a.into_iter().zip(b).map(|(a, b)| i32::from(a.cast_signed()) * i32::from(b));
        return products.fold(i32::from_le_bytes(sum), i32::wrapping_add).to_le_bytes();
    }
    let [a, b] =
        [a, b].map(|word| [0, 2].map(|at| bf16::from_le_bytes([word[at], word[at + 1]]).to_f32()));
    (f32::from_le_bytes(sum) + a[0] * b[0] + a[1] * b[1]).to_le_bytes()
}
