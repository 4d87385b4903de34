//! Chooses the SIMD level at run time, and dispatches to the code that is compiled for it.

use fearless_simd::Level;

#[cfg(target_arch = "x86_64")]
use super::Avx512F;
use super::dot_units::DotUnits;
use crate::base::{Result, error};

/// A SIMD level that this processor has and that the kernels are compiled for.
#[derive(Clone, Copy)]
pub struct Isa {
    pub level: Level,
    /// The AVX-512F token. Some processors have AVX-512F without reaching the AVX-512 level of `fearless_simd`.
    pub avx512f: Option<Avx512F>,
    pub dot_units: DotUnits,
    /// Whether streaming stores slow down when they go to several places in turn. On a Zen 5 they take up to four times as long.
    pub prefers_one_stream: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    is_capped: bool,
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
        let is_capped = capped.is_some();
        let found = DotUnits::detect();
        let units = if is_capped { DotUnits::default() } else { found };
        Ok(Isa {
            dot_units: DotUnits { amx: units.amx && name != "avx512", ..units },
            // Only AMD's processors, from Zen 4 on, have a fast bf16 dot product, so that flag identifies them.
            prefers_one_stream: found.bf16_is_fast,
            level: capped.unwrap_or(best),
            avx512f: Avx512F::detect().filter(|_| !is_capped),
            is_capped,
        })
    }

    pub fn name(self) -> &'static str {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) if self.avx512f.is_some() => "AVX2 with AVX-512F",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            _ if cfg!(target_arch = "x86_64") => "SSE2",
            _ if cfg!(target_arch = "aarch64") => "NEON",
            _ => "portable SIMD",
        }
    }

    /// The level that every x86-64 processor has.
    #[cfg(target_arch = "x86_64")]
    pub fn baseline(self) -> Isa {
        let level = Level::Sse2(self.level.as_sse2().expect("x86-64 has SSE2"));
        Isa { level, avx512f: None, dot_units: DotUnits::default(), is_capped: true, ..self }
    }

    /// The best level whose vectors have at most `bytes` bytes, if there is one.
    pub fn with_vectors_within(self, bytes: usize) -> Option<Isa> {
        #[cfg(target_arch = "x86_64")]
        if let 16..64 = bytes {
            let avx2 = self.level.as_avx2().filter(|_| bytes >= 32).map(Level::Avx2);
            return Some(avx2.map_or_else(|| self.baseline(), |level| Isa { level, ..self }));
        }
        (bytes >= self.tile_lanes::<u8>()).then_some(self)
    }

    /// Whether the user has capped the SIMD level with `BLOBMATH_SIMD`.
    #[cfg(target_arch = "x86_64")]
    pub fn is_capped(self) -> bool {
        self.is_capped
    }

    /// The number of `T`s in one vector of a matmul tile.
    #[inline]
    pub fn tile_lanes<T>(self) -> usize {
        let bytes = match self.level {
            _ if self.avx512f.is_some() => 64,
            #[cfg(target_arch = "x86")]
            Level::Avx512(_) => 64,
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            Level::Avx2(_) => 32,
            _ => 16,
        };
        bytes / size_of::<T>()
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy)]
pub enum Avx512F {}

#[cfg(not(target_arch = "x86_64"))]
impl Avx512F {
    fn detect() -> Option<Avx512F> {
        None
    }
}

/// Compiles the body once for each SIMD level, and runs the version for `$isa` with its token in `$simd`. `$Long<_, T>`
/// names the vector type for long functions such as `exp`. It is [`Wide`](super::Wide) except on SSE2, where four
/// copies of each function would cost that rare level more build time than the other two levels together.
///
/// Whatever the body calls must be `#[inline(always)]` to get that level's instructions.
#[cfg(target_arch = "x86_64")]
macro_rules! vectorize {
    // `fearless_simd::dispatch!` would compile SSE4.2 as well, which gains nothing here.
    ($isa:expr, $simd:pat $(, $Long:ident)? => $body:expr) => {
        match $isa.level {
            fearless_simd::Level::Avx512(token) => vectorize!(@on token, $simd $(, $Long = Wide)? => $body),
            fearless_simd::Level::Avx2(token) => vectorize!(@on token, $simd $(, $Long = Wide)? => $body),
            level => vectorize!(@on level.as_sse2().expect("x86-64 has SSE2"), $simd $(, $Long = Native)? => $body),
        }
    };
    (@on $token:expr, $simd:pat $(, $Long:ident = $Vector:ident)? => $body:expr) => {{
        $(use $crate::backends::cpu::simd::$Vector as $Long;)?
        let token = $token;
        fearless_simd::Simd::vectorize(token, #[inline(always)] || {
            let $simd = token;
            $body
        })
    }};
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! vectorize {
    ($isa:expr, $simd:pat $(, $Long:ident)? => $body:expr) => {{
        $(use $crate::backends::cpu::simd::Wide as $Long;)?
        fearless_simd::dispatch!($isa.level, $simd => $body)
    }};
}

pub(crate) use vectorize;

/// Like [`vectorize!`], for a body that uses only the [`Lanes`](super::Lanes) methods of `$Long`. The body gets 512-bit
/// vectors on every processor with AVX-512F.
#[cfg(target_arch = "x86_64")]
macro_rules! vectorize_lanes {
    ($isa:expr, $simd:pat, $Long:ident => $body:expr) => {
        match ($isa.avx512f, $isa.level.as_avx2()) {
            (Some(token), _) => token.vectorize(#[inline(always)] || {
                use $crate::backends::cpu::simd::Register as $Long;
                let $simd = token;
                $body
            }),
            (_, Some(token)) => vectorize!(@on token, $simd, $Long = Wide => $body),
            _ => vectorize!(@on $isa.level.as_sse2().expect("x86-64 has SSE2"), $simd, $Long = Native => $body),
        }
    };
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use vectorize as vectorize_lanes;
#[cfg(target_arch = "x86_64")]
pub(crate) use vectorize_lanes;

/// Like [`vectorize!`], for loops that are memory-bound or seldom run. The compiler vectorises them only for AVX2 and
/// the baseline, since each level costs build time.
macro_rules! vectorize_plainly {
    ($isa:expr, $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        match $isa.level.as_avx2() {
            Some(token) => fearless_simd::Simd::vectorize(
                token,
                #[inline(always)]
                || $body,
            ),
            None => $body,
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            let _ = $isa;
            $body
        }
    }};
}

pub(crate) use vectorize_plainly;
