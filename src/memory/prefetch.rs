//! Software prefetching. Outside x86-64, these functions do nothing.
#![cfg_attr(target_arch = "x86_64", allow(unsafe_code))]

pub const CACHE_LINE: usize = 64;

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// Prefetches `bytes` bytes from `start`, one cache line at a time. The addresses need not be valid.
#[inline(always)]
pub fn prefetch_bytes<T>(start: *const T, bytes: usize) {
    (0..bytes).step_by(CACHE_LINE).for_each(|at| prefetch(start.wrapping_byte_add(at)));
}

/// Prefetches all of a value, wherever it starts within a cache line.
#[inline(always)]
pub fn prefetch_value<T: ?Sized>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast::<u8>(), size_of_val(value) + CACHE_LINE - 1);
}
