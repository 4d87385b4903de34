//! Loads for inner loops that have checked their bounds beforehand.
#![allow(unsafe_code)]

use fearless_simd::prelude::*;

use super::Vector;

/// Loads a vector through a raw pointer. Going through a slice would add a null check.
///
/// # Safety
///
/// `start` must point to `V::LEN` elements.
#[inline(always)]
pub unsafe fn read_vector<S: Simd, V: Vector<S>>(_: S, start: *const V::Element) -> V {
    const { assert!(size_of::<V>() == V::LEN * size_of::<V::Element>()) };
    // SAFETY: the caller vouches for the elements. Besides its lanes, a vector holds only the SIMD token, and the
    // caller has passed such a token.
    unsafe { start.cast::<V>().read_unaligned() }
}
