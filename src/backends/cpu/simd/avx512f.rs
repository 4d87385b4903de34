//! Vectors of 512 bits that need only AVX-512F.
//!
//! The AVX-512 level of `fearless_simd` starts at Ice Lake. Matmuls and long functions such as `exp` need only
//! AVX-512F, and without this module they would run at half the vector width on Skylake and Cascade Lake.
#![allow(unsafe_code)]

use std::{arch::x86_64::*, marker::PhantomData, ops};

use super::{
    lanes::{Lanes, Mask},
    real::Real,
};

/// A token that proves that the processor has AVX-512F. Every vector made from the token proves the same.
#[derive(Clone, Copy)]
pub struct Avx512F(());

/// A 512-bit vector of `T`.
pub type Zmm<T> = Register<Avx512F, T>;

/// The type behind [`Zmm`]. It takes its token as a type parameter, as the vectors of other SIMD levels do.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Register<S, T>(pub __m512, PhantomData<(S, T)>);

/// The bits of a [`Zmm`], as unsigned integers of the width of `T`.
#[derive(Clone, Copy)]
pub struct ZmmBits<T>(__m512i, PhantomData<T>);

/// A mask with one bit for each lane. The bits beyond the last lane are meaningless.
#[derive(Clone, Copy)]
pub struct ZmmMask<T>(u16, PhantomData<T>);

/// Evaluates `$single` for 4-byte lanes and `$double` for 8-byte lanes. Use it only where a token or a vector proves
/// AVX-512F.
macro_rules! by_size {
    ($single:expr, $double:expr) => {
        // SAFETY: these intrinsics touch no memory, and the token or vector proves AVX-512F.
        unsafe { if const { size_of::<T>() == 4 } { $single } else { $double } }
    };
}

/// Applies the `f32` or the `f64` intrinsic to vectors, and evaluates to an `__m512`.
macro_rules! apply {
    ($single:expr, $double:expr; $($x:expr),*) => {
        by_size!($single($($x.0),*), _mm512_castpd_ps($double($(_mm512_castps_pd($x.0)),*)))
    };
}

impl Avx512F {
    pub fn detect() -> Option<Avx512F> {
        is_x86_feature_detected!("avx512f").then_some(Avx512F(()))
    }

    /// Compiles `body`, which must be `#[inline(always)]`, for AVX-512F.
    #[inline(always)]
    pub fn vectorize(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx512f")]
        fn enabled(body: impl FnOnce()) {
            body();
        }
        // SAFETY: `self` proves AVX-512F.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    pub fn vector<T>(self, register: __m512) -> Zmm<T> {
        Register(register, PhantomData)
    }

    #[inline(always)]
    pub fn splat<T: Real>(self, value: T) -> Zmm<T> {
        self.vector(by_size!(
            _mm512_set1_ps(bytemuck::cast(value)),
            _mm512_castpd_ps(_mm512_set1_pd(bytemuck::cast(value)))
        ))
    }
}

macro_rules! operators {
    ($Type:ident: $($Trait:ident::$name:ident($x:ident $(, $y:ident: $Y:ty)?) => $result:expr;)*) => {$(
        impl<T: Real> ops::$Trait$(<$Y>)? for $Type<T> {
            type Output = Self;

            #[inline(always)]
            fn $name(self $(, $y: $Y)?) -> Self {
                let $x = self;
                Self($result, PhantomData)
            }
        }
    )*};
}

operators! { Zmm:
    Add::add(x, y: Self) => apply!(_mm512_add_ps, _mm512_add_pd; x, y);
    Sub::sub(x, y: Self) => apply!(_mm512_sub_ps, _mm512_sub_pd; x, y);
    Mul::mul(x, y: Self) => apply!(_mm512_mul_ps, _mm512_mul_pd; x, y);
    Div::div(x, y: Self) => apply!(_mm512_div_ps, _mm512_div_pd; x, y);
    Neg::neg(x) => Self::from_bits(x.to_bits() ^ x.all(-0.0).to_bits()).0;
}

operators! { ZmmBits:
    Add::add(x, y: Self) => by_size!(_mm512_add_epi32(x.0, y.0), _mm512_add_epi64(x.0, y.0));
    Sub::sub(x, y: Self) => by_size!(_mm512_sub_epi32(x.0, y.0), _mm512_sub_epi64(x.0, y.0));
    BitAnd::bitand(x, y: Self) => by_size!(_mm512_and_epi32(x.0, y.0), _mm512_and_epi64(x.0, y.0));
    BitOr::bitor(x, y: Self) => by_size!(_mm512_or_epi32(x.0, y.0), _mm512_or_epi64(x.0, y.0));
    BitXor::bitxor(x, y: Self) => by_size!(_mm512_xor_epi32(x.0, y.0), _mm512_xor_epi64(x.0, y.0));
    Not::not(x) => by_size!(
        _mm512_xor_epi32(x.0, _mm512_set1_epi32(-1)),
        _mm512_xor_epi64(x.0, _mm512_set1_epi64(-1))
    );
    Shl::shl(x, by: u32) => by_size!(
        _mm512_sllv_epi32(x.0, _mm512_set1_epi32(by as i32)),
        _mm512_sllv_epi64(x.0, _mm512_set1_epi64(by.into()))
    );
    Shr::shr(x, by: u32) => by_size!(
        _mm512_srlv_epi32(x.0, _mm512_set1_epi32(by as i32)),
        _mm512_srlv_epi64(x.0, _mm512_set1_epi64(by.into()))
    );
}

operators! { ZmmMask:
    BitAnd::bitand(x, y: Self) => x.0 & y.0;
    BitOr::bitor(x, y: Self) => x.0 | y.0;
    Not::not(x) => !x.0;
}

impl<T: Real> Zmm<T> {
    #[inline(always)]
    fn compare<const PREDICATE: i32>(self, other: Self) -> ZmmMask<T> {
        let (x, y) = (self.0, other.0);
        let bits = by_size!(
            _mm512_cmp_ps_mask::<PREDICATE>(x, y),
            _mm512_cmp_pd_mask::<PREDICATE>(_mm512_castps_pd(x), _mm512_castps_pd(y)).into()
        );
        ZmmMask(bits, PhantomData)
    }
}

macro_rules! methods {
    ($($name:ident($($arg:ident),*) => $single:expr, $double:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self),*) -> Self {
            Register(apply!($single, $double; self $(, $arg)*), PhantomData)
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident => $predicate:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> ZmmMask<T> {
            self.compare::<$predicate>(other)
        }
    )*};
}

const TO_NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

impl<T: Real> Lanes<Avx512F> for Zmm<T> {
    type Element = T;
    type Mask = ZmmMask<T>;
    type Bits = ZmmBits<T>;
    const LEN: usize = 64 / size_of::<T>();

    #[inline(always)]
    fn all(self, value: f64) -> Self {
        Avx512F(()).splat(T::of(value))
    }

    #[inline(always)]
    fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: the register holds `LEN` values of `T`, and is aligned for them.
        unsafe { std::slice::from_raw_parts_mut((&raw mut self.0).cast(), Self::LEN) }
    }

    #[inline(always)]
    fn to_bits(self) -> ZmmBits<T> {
        // SAFETY: having a vector proves AVX-512F.
        ZmmBits(unsafe { _mm512_castps_si512(self.0) }, PhantomData)
    }

    #[inline(always)]
    fn from_bits(bits: ZmmBits<T>) -> Self {
        // SAFETY: as above.
        Register(unsafe { _mm512_castsi512_ps(bits.0) }, PhantomData)
    }

    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        Self::from_bits(self.abs().to_bits() | sign.to_bits() & self.all(-0.0).to_bits())
    }

    #[inline(always)]
    fn is_nan(self) -> ZmmMask<T> {
        self.compare::<_CMP_UNORD_Q>(self)
    }

    methods! {
        abs() => _mm512_abs_ps, _mm512_abs_pd;
        sqrt() => _mm512_sqrt_ps, _mm512_sqrt_pd;
        round_ties_even() => _mm512_roundscale_ps::<TO_NEAREST>, _mm512_roundscale_pd::<TO_NEAREST>;
        min(other) => _mm512_min_ps, _mm512_min_pd;
        mul_add(factor, term) => _mm512_fmadd_ps, _mm512_fmadd_pd;
        mul_sub(factor, term) => _mm512_fmsub_ps, _mm512_fmsub_pd;
    }

    comparisons! {
        simd_eq => _CMP_EQ_OQ;
        simd_lt => _CMP_LT_OQ;
        simd_le => _CMP_LE_OQ;
        simd_gt => _CMP_GT_OQ;
        simd_ge => _CMP_GE_OQ;
    }
}

impl<T: Real> Mask<Avx512F, Zmm<T>> for ZmmMask<T> {
    #[inline(always)]
    fn select(self, if_so: Zmm<T>, if_not: Zmm<T>) -> Zmm<T> {
        let (clear, set) = (if_not.0, if_so.0);
        let register = by_size!(
            _mm512_mask_blend_ps(self.0, clear, set),
            _mm512_castpd_ps(_mm512_mask_blend_pd(
                self.0 as u8,
                _mm512_castps_pd(clear),
                _mm512_castps_pd(set)
            ))
        );
        Register(register, PhantomData)
    }

    #[inline(always)]
    fn all_true(self) -> bool {
        if const { size_of::<T>() == 4 } { self.0 == u16::MAX } else { self.0 as u8 == u8::MAX }
    }
}
