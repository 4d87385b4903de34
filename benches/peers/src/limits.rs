//! Measures the hardware's limits: peak copy and arithmetic throughput, on threads that do not synchronise as they
//! work.

use std::{
    hint::black_box,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use blobmath::DType;
use fearless_simd::{Level, dispatch, prelude::*};

const CHAINS: usize = 12;

/// Runs the work the given number of times, and returns the total time.
pub type Timer<'a> = Box<dyn FnMut(u32) -> Duration + 'a>;

/// Returns a timer that runs `work` on each share in its own thread, and reports the slowest thread's time.
pub fn in_parallel<'a, S: Send + 'a>(
    mut shares: Vec<S>,
    work: impl Fn(&mut S) + Sync + 'a,
) -> Timer<'a> {
    Box::new(move |times| {
        let (work, ready) = (&work, &Barrier::new(shares.len()));
        let timed = move |share: &mut S| {
            ready.wait();
            let start = Instant::now();
            (0..times).for_each(|_| work(black_box(&mut *share)));
            start.elapsed()
        };
        let (own, others) = shares.split_first_mut().expect("the thread count is at least 1");
        thread::scope(|scope| {
            let others: Vec<_> =
                others.iter_mut().map(|share| scope.spawn(move || timed(share))).collect();
            others.into_iter().fold(timed(own), |longest, other| longest.max(other.join().unwrap()))
        })
    })
}

pub fn copy(threads: usize, bytes: usize) -> Timer<'static> {
    let shares = vec![[vec![1u8; bytes / threads], vec![2u8; bytes / threads]]; threads];
    in_parallel(shares, |[from, to]| to.copy_from_slice(from))
}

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
