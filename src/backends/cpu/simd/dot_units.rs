//! Detects the processor's dot-product instructions for bf16 and int8.
#![cfg_attr(target_arch = "x86_64", allow(unsafe_code))]

/// Each flag is set only if the processor reports the instructions. All of them need AVX-512.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct DotUnits {
    /// `vpdpbusd` on 512 bits.
    pub vnni: bool,
    /// AVX-512's conversions to bf16, with `vdpbf16ps`.
    pub bf16: bool,
    /// Whether `vdpbf16ps` is faster than `f32` arithmetic. On Intel's processors it is half as fast.
    pub bf16_is_fast: bool,
    /// AMX for bf16 and int8. The process must still get the operating system's permission to use it.
    pub amx: bool,
}

impl DotUnits {
    #[cfg(target_arch = "x86_64")]
    pub fn detect() -> DotUnits {
        use std::{arch::x86_64::__cpuid_count, sync::LazyLock};

        /// AMX-BF16, AMX-TILE and AMX-INT8, in EDX of leaf 7.
        const AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        // The result is cached, because each CPUID takes microseconds in a virtual machine.
        static FOUND: LazyLock<DotUnits> = LazyLock::new(|| {
            if !is_x86_feature_detected!("avx512bw") || !is_x86_feature_detected!("avx512vl") {
                return DotUnits::default();
            }
            #[allow(unused_unsafe, reason = "it is safe only from Rust 1.94 on")]
            // SAFETY: a processor with AVX-512 has both leaves.
            let [vendor, features] = [0, 7].map(|leaf| unsafe { __cpuid_count(leaf, 0) });
            let bf16 =
                is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512dq");
            DotUnits {
                vnni: is_x86_feature_detected!("avx512vnni"),
                bf16,
                bf16_is_fast: bf16 && vendor.ebx == u32::from_le_bytes(*b"Auth"),
                amx: cfg!(target_os = "linux") && bf16 && features.edx & AMX == AMX,
            }
        });
        *FOUND
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn detect() -> DotUnits {
        DotUnits::default()
    }

    /// The units that matrix products use, each followed by a comma.
    pub fn names(self) -> String {
        let units = [(self.has_fast_bf16(), "bf16, "), (self.vnni, "VNNI, "), (self.amx, "AMX, ")];
        units.into_iter().filter_map(|(is_used, name)| is_used.then_some(name)).collect()
    }

    pub fn has_fast_bf16(self) -> bool {
        self.bf16_is_fast || self.amx
    }
}
