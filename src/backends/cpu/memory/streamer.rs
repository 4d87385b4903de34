//! Non-temporal (streaming) stores, which bypass the caches, so that the target's cache lines are not read first.
#![allow(unsafe_code)]

use super::{
    caches::CACHE_LINE,
    convert::convert,
    grid::{Grid, GridMut},
};
use crate::backends::cpu::simd::Isa;

/// A guard for non-temporal stores. Dropping it issues a fence, after which all its stores are visible.
pub struct Streamer;

impl Streamer {
    /// Whether streaming to `output` pays. Short rows have too few whole cache lines, unless they consist only of whole
    /// lines.
    #[inline]
    pub fn suits(output: &GridMut) -> bool {
        let (grid, width) = (output.view(), output.view().dtype().size());
        let (bytes, step) = (grid.size()[1] * width, grid.strides()[0].unsigned_abs() * width);
        grid.has_dense_rows()
            && (bytes >= 512 || (bytes | step | grid.address().addr()).is_multiple_of(CACHE_LINE))
    }

    /// Like [`convert`] within one dtype. It uses non-temporal stores if the source's rows are contiguous or each
    /// broadcast one value.
    pub fn convert(isa: Isa, from: Grid, mut to: GridMut) {
        let (dtype, mut pattern, streamer) = (from.dtype(), [0u64; 512], Streamer);
        let len = size_of_val(&pattern) / dtype.size();
        if Streamer::suits(&to) && from.has_dense_rows() {
            // SAFETY: `to` outlives the streamer.
            return unsafe { streamer.copy(isa, from, to.reborrow(), [].into_iter()) };
        }
        if from.strides()[1] != 0 || !to.view().has_dense_rows() || to.size()[1] < len {
            return convert(isa, from, to);
        }
        let mut pattern = GridMut::over(&mut pattern, dtype, [1, len]);
        for (index, row) in to.reborrow().bands(1).enumerate() {
            convert(isa, from.rows(index..index + 1).repeated([1, len]), pattern.reborrow());
            for part in row.strips(len) {
                // SAFETY: as above.
                unsafe {
                    streamer.copy(
                        isa,
                        pattern.view().columns(0..part.size()[1]),
                        part,
                        [].into_iter(),
                    )
                };
            }
        }
    }

    /// Copies between grids of one dtype whose rows are contiguous. Meanwhile it prefetches from the first two
    /// addresses of `ahead`, half a cache line from each for every line that it stores. More prefetching would delay
    /// the stores.
    ///
    /// # Safety
    ///
    /// Nothing may use the elements of `to` until this `Streamer` is dropped.
    #[inline]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, unused_mut))]
    pub unsafe fn copy(
        &self,
        isa: Isa,
        from: Grid,
        to: GridMut,
        mut ahead: impl Iterator<Item = *const u8>,
    ) {
        #[cfg(target_arch = "x86_64")]
        if isa.level.as_avx2().is_some() {
            let (to, mut ahead) = (to.into_view(), [ahead.next(), ahead.next()]);
            assert!(from.dtype() == to.dtype() && from.size() == to.size() && to.has_dense_rows());
            // SAFETY: `to` came as a `GridMut` of the source's dtype and size, and the processor has AVX2.
            return unsafe { stream_rows(from, to, &mut ahead) };
        }
        convert(isa, from, to);
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence()
        };
    }
}

/// # Safety
///
/// As for [`stream`], for each row.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream_rows(from: Grid, to: Grid, ahead: &mut [Option<*const u8>; 2]) {
    assert!(from.has_dense_rows());
    let width = to.dtype().size();
    let start_of = |grid: Grid, row: usize| {
        grid.address().wrapping_offset(row as isize * grid.strides()[0] * width as isize)
    };
    for row in 0..to.size()[0] {
        // SAFETY: `from` borrows its dense rows, and the caller vouches for `to`.
        unsafe {
            let bytes = std::slice::from_raw_parts(start_of(from, row), to.size()[1] * width);
            stream(bytes, start_of(to, row), ahead);
        }
    }
}

/// # Safety
///
/// `to` must have room for `from.len()` bytes, which nothing else may use until a store fence.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn stream(from: &[u8], to: *mut u8, ahead: &mut [Option<*const u8>; 2]) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_stream_si256};

    use super::caches::prefetch;
    let first = (to.addr().wrapping_neg() % CACHE_LINE).min(from.len());
    let (lines, rest) = from[first..].as_chunks::<CACHE_LINE>();
    let places = ahead.map(|place| place.unwrap_or(from.as_ptr()));
    // SAFETY: all accesses lie within `from` and `to`, and the whole cache lines of `to` are aligned.
    unsafe {
        for (index, line) in lines.iter().enumerate() {
            for (half, place) in places.into_iter().enumerate() {
                prefetch(place.wrapping_add(index * CACHE_LINE / 2));
                let target = to.add(first + index * CACHE_LINE + 32 * half);
                _mm256_stream_si256(
                    target.cast(),
                    _mm256_loadu_si256(line[32 * half..].as_ptr().cast()),
                );
            }
        }
        for (at, part) in [(0, &from[..first]), (from.len() - rest.len(), rest)] {
            if !part.is_empty() {
                to.add(at).copy_from_nonoverlapping(part.as_ptr(), part.len());
            }
        }
    }
    ahead.iter_mut().flatten().for_each(|place| *place = place.wrapping_add(from.len() / 2));
}
