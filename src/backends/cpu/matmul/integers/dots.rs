//! int8 dot products, with the best instructions that the processor has.
//!
//! The loops use indices, because an iterator adaptor that the compiler fails to inline halves the speed.
#![allow(unsafe_code, clippy::needless_range_loop)]

use fearless_simd::prelude::*;

use crate::backends::cpu::simd::Isa;

pub trait Dots<S: Simd>: Copy {
    /// Whether 8-bit weight codes are taken as signed. Otherwise they are unsigned, with an offset of 128.
    const TAKES_SIGNED: bool;

    fn simd(self) -> S;

    /// Returns, in each lane, `start` plus the dot product of that lane's bytes in `codes` with the bytes of
    /// `activations`. Each code has `bits` bits, and there are at most 8 words of codes. No activation may be -128,
    /// except under [`run_exactly`].
    fn add(self, bits: usize, start: i32, codes: &[S::i32s], activations: &[i32]) -> S::i32s;

    /// [`Dots::add`] for each of `R` rows with each of `P` vectors of columns.
    #[inline(always)]
    fn add_tile<const P: usize, const R: usize>(
        self,
        bits: usize,
        starts: [i32; R],
        codes: [&[S::i32s]; P],
        activations: [&[i32]; R],
    ) -> [[S::i32s; P]; R] {
        let mut sums = [[codes[0][0]; P]; R];
        for row in 0..R {
            for at in 0..P {
                sums[row][at] = self.add(bits, starts[row], codes[at], activations[row]);
            }
        }
        sums
    }
}

pub trait DotsTask {
    /// Implementations must be `#[inline(always)]`.
    fn run<S: Simd, D: Dots<S>>(self, dots: D);
}

#[inline(always)]
fn on<S: Simd, D: Dots<S>>(dots: D, task: impl DotsTask) {
    dots.simd().vectorize(
        #[inline(always)]
        || task.run(dots),
    );
}

/// Runs the task with the best dot-product instructions of this SIMD level.
pub fn run(isa: Isa, task: impl DotsTask) {
    #[cfg(target_arch = "x86_64")]
    {
        if let Some(avx512) = isa.level.as_avx512() {
            return on(x86::WideVnni(avx512), task);
        } else if let Some(vnni) = x86::Vnni::<true>::new(isa) {
            return on(vnni, task);
        } else if let Some(vnni) = x86::Vnni::<false>::new(isa) {
            return on(vnni, task);
        } else if let Some(avx2) = isa.level.as_avx2() {
            return on(x86::Pairs(avx2), task);
        }
        on(Portable(isa.level.as_sse2().expect("x86-64 has SSE2")), task);
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        #[cfg(target_arch = "aarch64")]
        if let Some(dots) = arm::DotProduct::new(isa) {
            return on(dots, task);
        }
        fearless_simd::dispatch!(isa.level, simd => on(Portable(simd), task));
    }
}

/// As [`run`], for activations that may be -128.
pub fn run_exactly(isa: Isa, task: impl DotsTask) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = isa.level.as_avx2().filter(|_| offset_of_bytes(isa) == 0) {
        return on(x86::Nibbles(x86::Pairs(avx2)), task);
    }
    run(isa, task)
}

/// The offset, 0 or 128, with which [`run`] takes 8-bit codes.
#[inline]
pub fn offset_of_bytes(isa: Isa) -> i32 {
    let mut offset = 0;
    run(isa, &mut offset);
    offset
}

impl DotsTask for &mut i32 {
    #[inline(always)]
    fn run<S: Simd, D: Dots<S>>(self, _: D) {
        *self = if D::TAKES_SIGNED { 0 } else { 128 };
    }
}

/// The fallback, which uses 16-bit multiplications. It takes its operands as VNNI does, so testing it also covers all
/// the code around the VNNI instruction.
#[derive(Clone, Copy)]
struct Portable<S>(S);

impl<S: Simd> Dots<S> for Portable<S> {
    const TAKES_SIGNED: bool = false;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn add(self, _: usize, start: i32, codes: &[S::i32s], activations: &[i32]) -> S::i32s {
        let mut sum = S::i32s::splat(self.0, start);
        for at in 0..codes.len() {
            let (codes, activations) = (codes[at], activations[at]);
            let [codes, activations]: [S::i16s; 2] =
                [codes.bitcast(), S::i32s::splat(self.0, activations).bitcast()];
            sum += (codes & 255).pairwise_dot_product(activations << 8u32 >> 8u32);
            sum += ((codes >> 8u32) & 255).pairwise_dot_product(activations >> 8u32);
        }
        sum
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::{
        arch::{asm, x86_64::*},
        sync::atomic::{Ordering, compiler_fence},
    };

    use fearless_simd::{Avx2, Avx512, i32x8, i32x16, prelude::*};

    use super::{Dots, Isa};

    /// AVX2's `vpmaddubsw`, which adds the products of neighbouring bytes into 16 bits, with saturation.
    #[derive(Clone, Copy)]
    pub struct Pairs(pub Avx2);

    impl Dots<Avx2> for Pairs {
        const TAKES_SIGNED: bool = true;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn add(
            self,
            bits: usize,
            start: i32,
            codes: &[i32x8<Avx2>],
            activations: &[i32],
        ) -> i32x8<Avx2> {
            // `run` is the number of pair sums that can be added in 16 bits without overflow.
            let run =
                if bits == 8 { 1 } else { (i16::MAX as usize / (2 * 127)) / ((1 << bits) - 1) };
            let run = 1 << run.min(codes.len()).ilog2();
            // SAFETY: the token proves that the processor has AVX2.
            unsafe {
                let mut sum = _mm256_set1_epi32(start);
                for index in 0..codes.len() / run {
                    let mut pairs = _mm256_setzero_si256();
                    for at in index * run..(index + 1) * run {
                        let (codes, activations) =
                            (codes[at].into(), _mm256_set1_epi32(activations[at]));
                        pairs = _mm256_add_epi16(
                            pairs,
                            match bits {
                                // The instruction's first operand is unsigned, so the signs of the codes move to the
                                // activations.
                                8 => _mm256_maddubs_epi16(
                                    _mm256_abs_epi8(codes),
                                    _mm256_sign_epi8(activations, codes),
                                ),
                                _ => _mm256_maddubs_epi16(codes, activations),
                            },
                        );
                    }
                    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
                sum.simd_into(self.0)
            }
        }
    }

    /// Multiplies the two nibbles of each unsigned code separately, so that nothing saturates and nothing is negated.
    #[derive(Clone, Copy)]
    pub struct Nibbles(pub Pairs);

    impl Dots<Avx2> for Nibbles {
        const TAKES_SIGNED: bool = false;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0.0
        }

        #[inline(always)]
        fn add(
            self,
            _: usize,
            start: i32,
            codes: &[i32x8<Avx2>],
            activations: &[i32],
        ) -> i32x8<Avx2> {
            let (mut low, mut high) = ([codes[0]; 8], [codes[0]; 8]);
            for at in 0..8 {
                (low[at], high[at]) = (codes[at] & 0x0f0f_0f0f, (codes[at] >> 4u32) & 0x0f0f_0f0f);
            }
            self.0.add(4, start, &low, activations) + (self.0.add(4, 0, &high, activations) << 4u32)
        }
    }

    /// VNNI on 256-bit vectors. With `IS_VEX` it is AVX-VNNI. Otherwise it is AVX-512 VNNI, for processors that have
    /// that extension but do not reach our AVX-512 SIMD level.
    #[derive(Clone, Copy)]
    pub struct Vnni<const IS_VEX: bool>(Avx2);

    impl<const IS_VEX: bool> Vnni<IS_VEX> {
        pub fn new(isa: Isa) -> Option<Self> {
            let has_it = match IS_VEX {
                true => is_x86_feature_detected!("avxvnni"),
                false => {
                    is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl")
                }
            };
            isa.level.as_avx2().filter(|_| has_it && !isa.is_capped()).map(Vnni)
        }

        /// This is assembly, since the intrinsics would not be inlined into code that is compiled for AVX2.
        #[inline]
        #[target_feature(enable = "avx2")]
        fn step(self, mut sum: __m256i, codes: __m256i, activations: __m256i) -> __m256i {
            // SAFETY: `new` has detected the instruction in this encoding, and it touches only these registers.
            unsafe {
                match IS_VEX {
                    true => {
                        asm!("{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) codes, in(ymm_reg) activations, options(pure, nomem, nostack))
                    }
                    false => {
                        asm!("{{evex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) codes, in(ymm_reg) activations, options(pure, nomem, nostack))
                    }
                }
            }
            sum
        }
    }

    impl<const IS_VEX: bool> Dots<Avx2> for Vnni<IS_VEX> {
        const TAKES_SIGNED: bool = false;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn add(
            self,
            _: usize,
            start: i32,
            codes: &[i32x8<Avx2>],
            activations: &[i32],
        ) -> i32x8<Avx2> {
            let mut sum = i32x8::splat(self.0, start).into();
            for at in 0..codes.len() {
                let (codes, activations) = (codes[at], activations[at]);
                // SAFETY: the token proves that the processor has AVX2.
                sum = unsafe {
                    self.step(sum, codes.into(), i32x8::splat(self.0, activations).into())
                };
            }
            sum.simd_into(self.0)
        }
    }

    #[derive(Clone, Copy)]
    pub struct WideVnni(pub Avx512);

    impl Dots<Avx512> for WideVnni {
        const TAKES_SIGNED: bool = false;

        #[inline(always)]
        fn simd(self) -> Avx512 {
            self.0
        }

        #[inline(always)]
        fn add(
            self,
            _: usize,
            start: i32,
            codes: &[i32x16<Avx512>],
            activations: &[i32],
        ) -> i32x16<Avx512> {
            self.add_tile(8, [start], [codes], [activations])[0][0]
        }

        /// The sums are interleaved, so that no instruction waits for the one before it.
        #[inline(always)]
        fn add_tile<const P: usize, const R: usize>(
            self,
            _: usize,
            starts: [i32; R],
            codes: [&[i32x16<Avx512>]; P],
            activations: [&[i32]; R],
        ) -> [[i32x16<Avx512>; P]; R] {
            let mut sums = [[codes[0][0]; P]; R];
            for row in 0..R {
                sums[row] = [i32x16::splat(self.0, starts[row]); P];
            }
            for word in 0..codes[0].len() {
                for row in 0..R {
                    // Without the fence, the compiler loads all activations first, and has to spill the codes.
                    if const { R > 1 } {
                        compiler_fence(Ordering::SeqCst);
                    }
                    let activations = i32x16::splat(self.0, activations[row][word]).into();
                    for at in 0..P {
                        let (sum, codes) = (sums[row][at].into(), codes[at][word].into());
                        // SAFETY: the token proves that the processor has AVX-512 with VNNI.
                        sums[row][at] = unsafe { _mm512_dpbusd_epi32(sum, codes, activations) }
                            .simd_into(self.0);
                    }
                }
            }
            sums
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::{aarch64::int32x4_t, asm, is_aarch64_feature_detected};

    use fearless_simd::{Neon, i32x4, prelude::*};

    use super::{Dots, Isa};

    #[derive(Clone, Copy)]
    pub struct DotProduct(Neon);

    impl DotProduct {
        pub fn new(isa: Isa) -> Option<Self> {
            isa.level.as_neon().filter(|_| is_aarch64_feature_detected!("dotprod")).map(DotProduct)
        }
    }

    impl Dots<Neon> for DotProduct {
        const TAKES_SIGNED: bool = true;

        #[inline(always)]
        fn simd(self) -> Neon {
            self.0
        }

        #[inline(always)]
        fn add(
            self,
            _: usize,
            start: i32,
            codes: &[i32x4<Neon>],
            activations: &[i32],
        ) -> i32x4<Neon> {
            let mut sum: int32x4_t = i32x4::splat(self.0, start).into();
            for at in 0..codes.len() / 4 {
                let (codes, activations) =
                    (&codes.as_chunks::<4>().0[at], &activations[4 * at..][..4]);
                let ([a, b, c, d], activations) = (
                    codes.map(int32x4_t::from),
                    int32x4_t::from(i32x4::from_slice(self.0, activations)),
                );
                // SAFETY: `new` has detected the instruction, whose intrinsic is not stable. It touches only these
                // registers.
                unsafe {
                    asm!(
                        ".arch_extension dotprod",
                        "sdot {sum:v}.4s, {a:v}.16b, {activations:v}.4b[0]",
                        "sdot {sum:v}.4s, {b:v}.16b, {activations:v}.4b[1]",
                        "sdot {sum:v}.4s, {c:v}.16b, {activations:v}.4b[2]",
                        "sdot {sum:v}.4s, {d:v}.16b, {activations:v}.4b[3]",
                        sum = inout(vreg) sum, activations = in(vreg) activations,
                        a = in(vreg) a, b = in(vreg) b, c = in(vreg) c, d = in(vreg) d,
                        options(pure, nomem, nostack),
                    );
                }
            }
            sum.simd_into(self.0)
        }
    }
}
