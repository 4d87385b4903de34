//! The choice of SIMD level, and the float types that kernels are written over.

use bytemuck::Pod;
use fearless_simd::{Level, SimdFloatElement, f32x16, f64x8, prelude::*};

use super::constants::Constants;
use crate::base::{Element, Result, Scalar, error};

/// A SIMD level that this processor has and that the kernels are compiled for.
#[derive(Clone, Copy)]
pub struct Isa {
    pub level: Level,
    has_wide_tiles: bool,
}

const LEVEL_NAMES: [&str; 4] = ["sse2", "avx2", "avx512", "neon"];

impl Isa {
    /// The best level, or the one that `BLOBMATH_SIMD` names if that is lower.
    pub fn from_environment() -> Result<Isa> {
        let best = Level::new();
        let cap = std::env::var_os("BLOBMATH_SIMD").unwrap_or_default();
        let name = cap.to_string_lossy().trim().to_ascii_lowercase().replace('-', "");
        let capped = match name.as_str() {
            #[cfg(target_arch = "x86_64")]
            "sse2" => best.as_sse2().map(Level::Sse2),
            #[cfg(target_arch = "x86_64")]
            "avx2" => best.as_avx2().map(Level::Avx2),
            name if name.is_empty() || LEVEL_NAMES.contains(&name) => None,
            _ => {
                let known = LEVEL_NAMES.join(", ");
                return Err(error!(Device, "BLOBMATH_SIMD is {cap:?}, but must be one of {known}"));
            }
        };
        Ok(Isa { level: capped.unwrap_or(best), has_wide_tiles: capped.is_none() && has_avx512f() })
    }

    pub fn name(self) -> &'static str {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) if self.has_wide_tiles => "AVX2 with AVX-512 products",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            _ if cfg!(target_arch = "x86_64") => "SSE2",
            _ if cfg!(target_arch = "aarch64") => "NEON",
            _ => "portable SIMD",
        }
    }

    /// Whether products run on AVX-512F, which some processors have below the level of that name.
    #[inline]
    pub fn has_wide_tiles(self) -> bool {
        self.has_wide_tiles
    }

    /// How many `T`s a vector of a product's tile holds.
    #[inline]
    pub fn tile_lanes<T: Real>(self) -> usize {
        let bytes = match self.level {
            _ if self.has_wide_tiles() => 64,
            #[cfg(target_arch = "x86")]
            Level::Avx512(_) => 64,
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Level::Avx2(_) => 32,
            _ => 16,
        };
        bytes / size_of::<T>()
    }
}

fn has_avx512f() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Compiles the body once for each level, and runs the one for `$isa` with its token in `$simd`.
///
/// Whatever the body calls must be `#[inline(always)]` to get that level's instructions.
#[cfg(target_arch = "x86_64")]
macro_rules! vectorize {
    // `fearless_simd::dispatch!` would compile SSE4.2 as well, which gains nothing here.
    ($isa:expr, $simd:pat => $body:expr) => {
        match $isa.level {
            fearless_simd::Level::Avx512(token) => vectorize!(@on token, $simd => $body),
            fearless_simd::Level::Avx2(token) => vectorize!(@on token, $simd => $body),
            level => vectorize!(@on level.as_sse2().expect("x86-64 has SSE2"), $simd => $body),
        }
    };
    (@on $token:expr, $simd:pat => $body:expr) => {{
        let token = $token;
        fearless_simd::Simd::vectorize(token, #[inline(always)] || {
            let $simd = token;
            $body
        })
    }};
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! vectorize {
    ($isa:expr, $simd:pat => $body:expr) => { fearless_simd::dispatch!($isa.level, $simd => $body) };
}

pub(super) use vectorize;

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + Element + Pod + Constants {
    /// 512 bits at any level. Where that is several registers, their long chains of arithmetic overlap.
    type Wide<S: Simd>: SimdFloat<S, Element = Self>;

    #[inline(always)]
    fn of(value: f64) -> Self {
        Self::from_scalar(Scalar::Float(value))
    }

    #[inline(always)]
    fn to_f64(self) -> f64 {
        self.to_scalar().to_f64()
    }
}

impl Real for f32 {
    type Wide<S: Simd> = f32x16<S>;
}

impl Real for f64 {
    type Wide<S: Simd> = f64x8<S>;
}

/// Evaluates the body with `$T` naming the type that a float dtype computes in.
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype == $crate::base::DType::F64 {
            type $T = f64;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}

pub(super) use with_real;

/// The widest vector of `T` at level `S`.
pub type Native<S, T> = <T as SimdFloatElement>::Native<S>;

pub type Wide<S, T> = <T as Real>::Wide<S>;

#[inline(always)]
pub fn lanes<S: Simd, T: Real>(_: S) -> usize {
    Native::<S, T>::LEN
}

/// A vector of `f32` or `f64`.
pub trait Vector<S: Simd>: SimdFloat<S, Element: Real> {
    /// A vector of this type with `value` in every lane.
    #[inline(always)]
    fn all(self, value: f64) -> Self {
        Self::splat(self.token(), Real::of(value))
    }

    /// Loads fewer values than there are lanes, and takes the rest from `padding`.
    #[inline(always)]
    fn from_partial(values: &[Self::Element], padding: Self) -> Self {
        Self::from_fn(
            padding.token(),
            #[inline(always)]
            |lane| values.get(lane).copied().unwrap_or(padding[lane]),
        )
    }

    /// Stores as many lanes as `values` has room for.
    #[inline(always)]
    fn store_partial(self, values: &mut [Self::Element]) {
        // A loop over all lanes unrolls; one over `values` would become a call of `memcpy`.
        for lane in 0..Self::LEN {
            if let Some(value) = values.get_mut(lane) {
                *value = self[lane];
            }
        }
    }
}

impl<S: Simd, V: SimdFloat<S, Element: Real>> Vector<S> for V {}
