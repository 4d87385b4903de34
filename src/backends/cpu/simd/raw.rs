//! Loads for inner loops that have checked their bounds beforehand.
#![allow(unsafe_code)]

use fearless_simd::prelude::*;

use super::Vector;

/// Going through a slice would cost a test for null.
///
/// # Safety
///
/// A vector's elements must lie at `start`.
#[inline(always)]
pub unsafe fn read_vector<S: Simd, V: Vector<S>>(_: S, start: *const V::Element) -> V {
    const { assert!(size_of::<V>() == V::LEN * size_of::<V::Element>()) };
    // SAFETY: the caller vouches for the elements. A vector has nothing else but the token, of which there is one.
    unsafe { start.cast::<V>().read_unaligned() }
}
