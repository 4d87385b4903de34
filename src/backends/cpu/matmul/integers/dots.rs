//! Dot products of bytes, with the best instructions that the processor has.
//!
//! The loops are over indices: an adaptor that the compiler leaves out of line halves the speed.
#![allow(unsafe_code, clippy::needless_range_loop)]

use fearless_simd::prelude::*;

use crate::backends::cpu::simd::Isa;

pub trait Dots<S: Simd>: Copy {
    /// Whether codes of 8 bits are signed. If not, they are too high by 128.
    const TAKES_SIGNED: bool;

    fn simd(self) -> S;

    /// In each lane, `start` plus the products of the bytes of its codes with those of the terms. The codes
    /// have this many `bits`, and at most 8 words. No term is -128, except under [`run_exactly`].
    fn add(self, bits: usize, start: i32, codes: &[S::i32s], terms: &[i32]) -> S::i32s;

    /// [`Dots::add`] for each of `R` rows with each of `P` vectors of columns.
    #[inline(always)]
    fn add_tile<const P: usize, const R: usize>(
        self,
        bits: usize,
        starts: [i32; R],
        codes: [&[S::i32s]; P],
        terms: [&[i32]; R],
    ) -> [[S::i32s; P]; R] {
        let mut sums = [[codes[0][0]; P]; R];
        for row in 0..R {
            for at in 0..P {
                sums[row][at] = self.add(bits, starts[row], codes[at], terms[row]);
            }
        }
        sums
    }
}

pub trait Task {
    /// It must be `#[inline(always)]`.
    fn run<S: Simd, D: Dots<S>>(self, dots: D);
}

#[inline(always)]
fn on<S: Simd, D: Dots<S>>(dots: D, task: impl Task) {
    dots.simd().vectorize(
        #[inline(always)]
        || task.run(dots),
    );
}

/// Runs the task with the best dot products of this level.
pub fn run(isa: Isa, task: impl Task) {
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

/// As [`run`], for terms that may be -128.
pub fn run_exactly(isa: Isa, task: impl Task) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = isa.level.as_avx2().filter(|_| offset_of_bytes(isa) == 0) {
        return on(x86::Nibbles(x86::Pairs(avx2)), task);
    }
    run(isa, task)
}

/// By how much [`run`] has codes of 8 bits too high.
#[inline]
pub fn offset_of_bytes(isa: Isa) -> i32 {
    let mut offset = 0;
    run(isa, &mut offset);
    offset
}

impl Task for &mut i32 {
    #[inline(always)]
    fn run<S: Simd, D: Dots<S>>(self, _: D) {
        *self = if D::TAKES_SIGNED { 0 } else { 128 };
    }
}

/// By products of 16 bits. It takes its operands as VNNI does, so its tests cover all around that instruction.
#[derive(Clone, Copy)]
struct Portable<S>(S);

impl<S: Simd> Dots<S> for Portable<S> {
    const TAKES_SIGNED: bool = false;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn add(self, _: usize, start: i32, codes: &[S::i32s], terms: &[i32]) -> S::i32s {
        let mut sum = S::i32s::splat(self.0, start);
        for at in 0..codes.len() {
            let (codes, terms) = (codes[at], terms[at]);
            let [codes, terms]: [S::i16s; 2] =
                [codes.bitcast(), S::i32s::splat(self.0, terms).bitcast()];
            sum += (codes & 255).pairwise_dot_product(terms << 8u32 >> 8u32);
            sum += ((codes >> 8u32) & 255).pairwise_dot_product(terms >> 8u32);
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

    /// AVX2 adds the products of neighbours into 16 bits, with saturation.
    #[derive(Clone, Copy)]
    pub struct Pairs(pub Avx2);

    impl Dots<Avx2> for Pairs {
        const TAKES_SIGNED: bool = true;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0
        }

        #[inline(always)]
        fn add(self, bits: usize, start: i32, codes: &[i32x8<Avx2>], terms: &[i32]) -> i32x8<Avx2> {
            // So many pairs fit in 16 bits.
            let run =
                if bits == 8 { 1 } else { (i16::MAX as usize / (2 * 127)) / ((1 << bits) - 1) };
            let run = 1 << run.min(codes.len()).ilog2();
            // SAFETY: the token proves that the processor has AVX2.
            unsafe {
                let mut sum = _mm256_set1_epi32(start);
                for index in 0..codes.len() / run {
                    let mut pairs = _mm256_setzero_si256();
                    for at in index * run..(index + 1) * run {
                        let (codes, terms) = (codes[at].into(), _mm256_set1_epi32(terms[at]));
                        pairs = _mm256_add_epi16(
                            pairs,
                            match bits {
                                // Its first operand is unsigned, so the signs move to the other.
                                8 => _mm256_maddubs_epi16(
                                    _mm256_abs_epi8(codes),
                                    _mm256_sign_epi8(terms, codes),
                                ),
                                _ => _mm256_maddubs_epi16(codes, terms),
                            },
                        );
                    }
                    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
                sum.simd_into(self.0)
            }
        }
    }

    /// Takes the halves of each unsigned code apart, so that nothing saturates and nothing is negated.
    #[derive(Clone, Copy)]
    pub struct Nibbles(pub Pairs);

    impl Dots<Avx2> for Nibbles {
        const TAKES_SIGNED: bool = false;

        #[inline(always)]
        fn simd(self) -> Avx2 {
            self.0.0
        }

        #[inline(always)]
        fn add(self, _: usize, start: i32, codes: &[i32x8<Avx2>], terms: &[i32]) -> i32x8<Avx2> {
            let (mut low, mut high) = ([codes[0]; 8], [codes[0]; 8]);
            for at in 0..8 {
                (low[at], high[at]) = (codes[at] & 0x0f0f_0f0f, (codes[at] >> 4u32) & 0x0f0f_0f0f);
            }
            self.0.add(4, start, &low, terms) + (self.0.add(4, 0, &high, terms) << 4u32)
        }
    }

    /// On 256 bits: AVX-VNNI if it `IS_VEX`, or else that of AVX-512 on processors below our level of that name.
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

        /// Assembly, since the intrinsics would not be inlined into code that is compiled for AVX2.
        #[inline]
        #[target_feature(enable = "avx2")]
        fn step(self, mut sum: __m256i, codes: __m256i, terms: __m256i) -> __m256i {
            // SAFETY: `new` has found the instruction in this form, and it touches only these registers.
            unsafe {
                match IS_VEX {
                    true => {
                        asm!("{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) codes, in(ymm_reg) terms, options(pure, nomem, nostack))
                    }
                    false => {
                        asm!("{{evex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) codes, in(ymm_reg) terms, options(pure, nomem, nostack))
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
        fn add(self, _: usize, start: i32, codes: &[i32x8<Avx2>], terms: &[i32]) -> i32x8<Avx2> {
            let mut sum = i32x8::splat(self.0, start).into();
            for at in 0..codes.len() {
                let (codes, terms) = (codes[at], terms[at]);
                // SAFETY: the token proves that the processor has AVX2.
                sum = unsafe { self.step(sum, codes.into(), i32x8::splat(self.0, terms).into()) };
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
            terms: &[i32],
        ) -> i32x16<Avx512> {
            self.add_tile(8, [start], [codes], [terms])[0][0]
        }

        /// The sums take turns, so that no instruction waits for the one before it.
        #[inline(always)]
        fn add_tile<const P: usize, const R: usize>(
            self,
            _: usize,
            starts: [i32; R],
            codes: [&[i32x16<Avx512>]; P],
            terms: [&[i32]; R],
        ) -> [[i32x16<Avx512>; P]; R] {
            let mut sums = [[codes[0][0]; P]; R];
            for row in 0..R {
                sums[row] = [i32x16::splat(self.0, starts[row]); P];
            }
            for word in 0..codes[0].len() {
                for row in 0..R {
                    // Or else the compiler loads all terms first, and has to spill the codes.
                    if const { R > 1 } {
                        compiler_fence(Ordering::SeqCst);
                    }
                    let terms = i32x16::splat(self.0, terms[row][word]).into();
                    for at in 0..P {
                        let (sum, codes) = (sums[row][at].into(), codes[at][word].into());
                        // SAFETY: the token proves that the processor has AVX-512 with VNNI.
                        sums[row][at] =
                            unsafe { _mm512_dpbusd_epi32(sum, codes, terms) }.simd_into(self.0);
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
        fn add(self, _: usize, start: i32, codes: &[i32x4<Neon>], terms: &[i32]) -> i32x4<Neon> {
            let mut sum: int32x4_t = i32x4::splat(self.0, start).into();
            for at in 0..codes.len() / 4 {
                let (codes, terms) = (&codes.as_chunks::<4>().0[at], &terms[4 * at..][..4]);
                let ([a, b, c, d], terms) =
                    (codes.map(int32x4_t::from), int32x4_t::from(i32x4::from_slice(self.0, terms)));
                // SAFETY: `new` has found the instruction, whose intrinsic is not stable. It touches only these registers.
                unsafe {
                    asm!(
                        ".arch_extension dotprod",
                        "sdot {sum:v}.4s, {a:v}.16b, {terms:v}.4b[0]",
                        "sdot {sum:v}.4s, {b:v}.16b, {terms:v}.4b[1]",
                        "sdot {sum:v}.4s, {c:v}.16b, {terms:v}.4b[2]",
                        "sdot {sum:v}.4s, {d:v}.16b, {terms:v}.4b[3]",
                        sum = inout(vreg) sum, terms = in(vreg) terms,
                        a = in(vreg) a, b = in(vreg) b, c = in(vreg) c, d = in(vreg) d,
                        options(pure, nomem, nostack),
                    );
                }
            }
            sum.simd_into(self.0)
        }
    }
}
