//! Tests each micro-kernel that this processor has, and the AMX kernel on its software model, together with their
//! packing.

use half::bf16;

use super::*;
use crate::{backends::cpu::memory::reserve_conversion, base::Element};

fn kernels(encoding: Encoding) -> Vec<MicroKernel> {
    let isa = Isa::from_environment().unwrap();
    let mut all = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        all.extend([
            amx::kernel_on_model(isa, encoding),
            amx::kernel_on_model(isa.baseline(), encoding),
        ]);
        all.extend(avx512::kernel(isa, encoding));
        all.extend(
            (encoding == Encoding::I8).then(|| MicroKernel::portable(isa.baseline(), false)),
        );
        if isa.dot_units.amx && amx::is_usable() {
            all.push(amx::kernel(isa, encoding));
        }
    }
    if encoding == Encoding::I8 {
        all.extend([false, true].map(|is_exact| MicroKernel::portable(isa, is_exact)));
    }
    all
}

/// Integer values keep all sums exact. All four combinations of row-major and column-major operands are tested.
fn check<A: Element, C: Element + bytemuck::Pod>(
    encoding: Encoding,
    to_element: fn(i32) -> A,
    to_whole: fn(C) -> i32,
) {
    reserve().and(reserve_conversion()).unwrap();
    let whole = |len: usize, modulus: usize| {
        Vec::from_iter((0..len).map(|at| (at * at % modulus) as i32 - (modulus / 2) as i32))
    };
    let sizes = [[1, 1, 1], [7, 17, 33], [8, 64, 64], [33, 47, 130], [50, 130, 95], [5, 16, 576]];
    for kernel in kernels(encoding) {
        for (index, [m, n, k]) in sizes.repeat(4).into_iter().enumerate() {
            let (a, b) = (whole(m * k, 251), whole(k * n, 61));
            let [a_values, b_values] =
                [&a, &b].map(|it| Vec::from_iter(it.iter().map(|&it| to_element(it))));
            let [turns_a, turns_b] = [1, 2].map(|bit| (index / sizes.len()) & bit > 0);
            let grid = |values, [rows, columns]: [usize; 2], turns| match turns {
                true => Grid::dense(values, [columns, rows]).t(),
                false => Grid::dense(values, [rows, columns]),
            };
            let (mut room, mut scratch) =
                (vec![u32::MAX; (k + 40) * (n + 16)], Scratch::new(Purpose::Narrow));
            let panels =
                Encoded::pack(kernel.isa, encoding, grid(&b_values, [k, n], turns_b), &mut room);
            let left = Left::new(kernel, grid(&a_values, [m, k], turns_a), &mut scratch);
            let mut c = vec![C::zeroed(); m * n];
            for beta in [0.0, 1.0] {
                left.multiply(
                    [1.0, beta],
                    &Prefix::NONE,
                    panels,
                    GridMut::dense(&mut c, [m, n]),
                    &mut Prefetcher::none(),
                );
            }
            let term = |row: usize, column: usize, at: usize| {
                a[if turns_a { at * m + row } else { row * k + at }]
                    * b[if turns_b { column * k + at } else { at * n + column }]
            };
            let expected =
                (0..m * n).map(|at| 2 * (0..k).map(|it| term(at / n, at % n, it)).sum::<i32>());
            assert!(
                c.into_iter().map(to_whole).eq(expected),
                "{m} x {n} x {k} in tiles of {:?}",
                kernel.tile
            );
        }
    }
}

#[test]
fn each_kernel_for_bf16_is_right() {
    check::<f32, f32>(Encoding::BF16, |it| it as f32, |it| it as i32);
    check::<bf16, f32>(Encoding::BF16, |it| bf16::from_f32(it as f32), |it| it as i32);
}

#[test]
fn each_kernel_for_bytes_is_right() {
    check::<i8, i32>(Encoding::I8, |it| it as i8, |it| it);
}
