//! Measures the peak throughput of arithmetic, on threads that do not synchronise as they work.

use std::hint::black_box;

use blobmath::DType;
use blobmath_benches::{Timer, in_parallel};
use fearless_simd::{Level, dispatch, prelude::*};

const CHAINS: usize = 12;

pub fn multiply_adds(threads: usize, lane_bytes: usize) -> Timer<'static> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: AVX-512F was detected above, and it is the only feature that `wide_chains` needs.
        let work = |bytes: &mut usize| unsafe { wide_chains(*bytes) };
        return in_parallel(vec![lane_bytes / threads; threads], work);
    }
    let level = Level::new();
    in_parallel(
        vec![lane_bytes / threads; threads],
        move |&mut bytes| dispatch!(level, simd => chains(simd, bytes)),
    )
}

#[inline(always)]
fn chains<S: Simd>(simd: S, lane_bytes: usize) {
    let factor = S::f32s::splat(simd, black_box(0.5));
    let mut sums = black_box([factor; CHAINS]);
    for _ in 0..lane_bytes / (CHAINS * size_of::<S::f32s>()) {
        for sum in &mut sums {
            *sum = factor.mul_add(*sum, factor);
        }
    }
    black_box(sums);
}

/// Like `chains`, but uses AVX-512 even on processors before Ice Lake, where `Level` stops at AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn wide_chains(lane_bytes: usize) {
    use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};
    let factor = _mm512_set1_ps(black_box(0.5));
    let mut sums = black_box([factor; CHAINS]);
    for _ in 0..lane_bytes / size_of_val(&sums) {
        for sum in &mut sums {
            *sum = _mm512_fmadd_ps(factor, *sum, factor);
        }
    }
    black_box(sums);
}

/// Returns the compute limit of a bf16 or `I8` matrix product with this many multiply-adds, or `None` if the processor
/// lacks the AVX-512 dot-product instruction for that dtype.
#[cfg(target_arch = "x86_64")]
pub fn dot_products(threads: usize, dtype: DType, multiply_adds: usize) -> Option<Timer<'static>> {
    macro_rules! chains {
        ($instruction:literal, $rounds:expr) => {
            // SAFETY: the processor has the instruction, and this touches only the registers that it names.
            unsafe {
                std::arch::asm!(
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16",
                    "vpxord zmm\\n, zmm\\n, zmm\\n",
                    ".endr",
                    "2:",
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                    concat!($instruction, " zmm\\n, zmm16, zmm16"),
                    ".endr",
                    "dec r12",
                    "jnz 2b",
                    "vzeroupper",
                    inout("r12") $rounds => _,
                    clobber_abi("C"),
                )
            }
        };
    }
    let has_it = match dtype {
        DType::BF16 => is_x86_feature_detected!("avx512bf16"),
        _ => is_x86_feature_detected!("avx512vnni"),
    };
    let rounds = (multiply_adds * dtype.size()).div_ceil(threads * 16 * 64);
    has_it.then(|| {
        in_parallel(vec![rounds; threads], move |&mut rounds| match dtype {
            DType::BF16 => chains!("vdpbf16ps", rounds),
            _ => chains!("vpdpbusd", rounds),
        })
    })
}

#[cfg(not(target_arch = "x86_64"))]
pub fn dot_products(_: usize, _: DType, _: usize) -> Option<Timer<'static>> {
    None
}
