//! Reads and writes the elements of an array. Data whose order differs from the file's is copied in chunks.

use std::io::{Read, Write};

use super::{reading::Reader, writing::unwritable};
use crate::{
    base::{DType, Dims, Result, Shape, error},
    blob::{Blob, View},
    context::{Context, Device},
    ops::copy,
};

/// Large enough that a transposed chunk fills whole cache lines, yet small compared with the data.
const CHUNK_BYTES: usize = 2 << 20;

/// How an array is stored in a file.
pub struct Stored {
    pub dtype: DType,
    pub shape: Shape,
    pub is_big_endian: bool,
    pub is_column_major: bool,
}

impl Stored {
    pub fn bytes(&self) -> u128 {
        let extents = self.shape.iter().map(|&extent| extent as u128);
        extents.fold(self.dtype.size() as u128, u128::saturating_mul)
    }

    pub fn read(&self, reader: &mut Reader<impl Read>) -> Result<Blob> {
        let mut next = |shape: &Shape| {
            Blob::from_bytes(shape.clone(), self.dtype, |bytes| {
                reader.fill(bytes)?;
                if self.is_big_endian != cfg!(target_endian = "big") {
                    swap_bytes(self.dtype, bytes);
                }
                Ok(())
            })
        };
        if !self.is_column_major || self.shape.without_ones().len() < 2 {
            return next(&self.shape);
        }
        let mut blob = Blob::from_bytes(self.shape.clone(), self.dtype, |_| Ok(()))?;
        let reversed: Dims<usize> = (0..self.shape.len()).rev().collect();
        let mut as_stored = blob.view_mut().permute(&reversed)?;
        for_each_chunk(&as_stored.shape().clone(), self.dtype, |chunk| {
            let mut to = as_stored.reborrow();
            for (axis, range) in (0..).zip(chunk) {
                to = to.slice(axis, range.clone())?;
            }
            copy(next(to.shape())?, &mut to)
        })?;
        Ok(blob)
    }
}

/// The number of bytes that [`write()`] writes for `view`.
pub fn bytes_of(view: &View) -> Result<usize> {
    let bytes = view.shape().count()?.checked_mul(view.dtype().size());
    bytes.ok_or_else(|| error!(Shape, "the size of {} overflows", view.shape()))
}

/// Writes the elements in row-major order, little-endian.
pub fn write(view: &View, to: &mut impl Write) -> Result<()> {
    if view.layout().is_dense() && cfg!(target_endian = "little") {
        return to.write_all(view.reborrow().into_bytes()?).map_err(unwritable);
    }
    view.fetch()?;
    for_each_chunk(view.shape(), view.dtype(), |chunk| {
        let mut from = view.reborrow();
        for (axis, range) in (0..).zip(chunk) {
            from = from.slice(axis, range.clone())?;
        }
        let dense = from.to_blob()?;
        let mut bytes = std::borrow::Cow::from(dense.view().into_bytes()?);
        if cfg!(target_endian = "big") {
            swap_bytes(view.dtype(), bytes.to_mut());
        }
        to.write_all(&bytes).map_err(unwritable)
    })
}

/// Splits `shape` into chunks that are consecutive in row-major order, and calls `visit` with each chunk's range on
/// every axis. `visit` runs in a single-threaded CPU context, whatever the caller's device is, because files are on the
/// host.
fn for_each_chunk(
    shape: &Shape,
    dtype: DType,
    mut visit: impl FnMut(&[std::ops::Range<usize>]) -> Result<()>,
) -> Result<()> {
    if shape.contains(&0) {
        return Ok(());
    }
    let (mut steps, mut room) = (shape.0.clone(), CHUNK_BYTES / dtype.size());
    for step in steps.iter_mut().rev() {
        (*step, room) = (room.clamp(1, *step), room / *step);
    }
    let count = shape.iter().zip(&steps).map(|(extent, &step)| extent.div_ceil(step)).product();
    Context::builder(Device::cpu()).threads(1).build()?.run(|| {
        (0..count).try_for_each(|mut index: usize| {
            let range_of = |(&extent, &step): (&usize, &usize)| {
                let start = index % extent.div_ceil(step) * step;
                index /= extent.div_ceil(step);
                start..extent.min(start + step)
            };
            let mut chunk: Dims<_> = shape.iter().zip(&steps).rev().map(range_of).collect();
            chunk.reverse();
            visit(&chunk)
        })
    })
}

fn swap_bytes(dtype: DType, bytes: &mut [u8]) {
    fn each<const N: usize>(bytes: &mut [u8]) {
        bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|element| element.reverse());
    }
    match dtype.size() {
        2 => each::<2>(bytes),
        4 => each::<4>(bytes),
        8 => each::<8>(bytes),
        _ => {}
    }
}
