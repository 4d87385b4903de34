//! Rounding from `f32` to `bf16`.

/// The nearest `bf16`, ties to even, as an `f32`.
#[inline(always)]
pub fn round_to_bf16(x: f32) -> f32 {
    const QUIET: u32 = 0x0040_0000;
    let bits = x.to_bits();
    // This uses bit masks, because the compiler does not vectorise an `if` here.
    let is_nan = u32::from((bits & 0x7fff_ffff) as i32 > 0x7f80_0000).wrapping_neg();
    let rounded = bits.wrapping_add((0x7fff + (bits >> 16 & 1)) & !is_nan) | QUIET & is_nan;
    f32::from_bits(rounded & 0xffff_0000)
}
