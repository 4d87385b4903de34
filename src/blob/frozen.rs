//! Packed matrices, and frozen blobs, whose only storage is a packed matrix.

use std::{any::Any, sync::Arc};

use half::{bf16, f16};

use super::{Blob, View, view::Origin};
use crate::{
    base::{DType, Encoding, Layout, PANEL, Precision, Result, Shape, codes},
    memory::{Compressed, Storage, Transfers},
};

/// A matrix of shape `[rows, k]`, packed into the panels that `base/encoding.rs` defines.
#[derive(Clone)]
pub struct PackedMatrix {
    pub encoding: Encoding,
    pub shape: [usize; 2],
    /// The panels are created on the host and never written again, so the host's copy is always up to date.
    pub panels: Arc<Blob>,
}

impl PackedMatrix {
    /// Calls `take` with the encoded bytes of all rows in the file layout, a few rows at a time.
    pub fn for_each_band(&self, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (encoding, [rows, k]) = (self.encoding, self.shape);
        let row_bytes = encoding.row_bytes(k);
        let mut band = vec![0; PANEL.min(rows) * row_bytes];
        let panels = self.panels.view().into_bytes()?.chunks(encoding.panel_bytes(k));
        (0..).step_by(PANEL).zip(panels).try_for_each(|(first, panel)| {
            let band = &mut band[..PANEL.min(rows - first) * row_bytes];
            encoding.separate(panel, 0, row_bytes, band);
            take(band)
        })
    }
}

/// The weights of a prepared layer. Matrix products read them in packed form. For any other reader, they are decoded.
#[derive(Clone)]
pub struct Frozen {
    /// For a convolution, each row is ordered by kernel position first, with the input channels innermost.
    pub matrix: PackedMatrix,
    /// The blob's shape.
    pub shape: Shape,
    /// The precision of matrix products with these weights. With `None`, they use the context's precision.
    pub precision: Option<Precision>,
}

impl Frozen {
    #[inline]
    fn of(storage: &Storage) -> Option<&Frozen> {
        (storage.packed()?.only_copy()? as &dyn Any).downcast_ref()
    }
}

impl Compressed for Frozen {
    fn decode(&self, dtype: DType, bytes: &mut [u8]) -> Result<()> {
        let (PackedMatrix { encoding, shape: [_, k], .. }, channels) =
            (&self.matrix, self.shape[1]);
        let (mut values, mut rows) = (vec![0.0; *k], bytes.chunks_mut(k * dtype.size()));
        self.matrix.for_each_band(&mut |band| {
            for (row, to) in band.chunks(encoding.row_bytes(*k)).zip(&mut rows) {
                codes::decode(*encoding, row, &mut values);
                let by_channel =
                    (0..channels).flat_map(|first| values[first..].iter().step_by(channels));
                for (to, &value) in to.chunks_mut(dtype.size()).zip(by_channel) {
                    match dtype {
                        DType::F16 => to.copy_from_slice(&f16::from_f32(value).to_ne_bytes()),
                        DType::BF16 => to.copy_from_slice(&bf16::from_f32(value).to_ne_bytes()),
                        _ => to.copy_from_slice(&value.to_ne_bytes()),
                    }
                }
            }
            Ok(())
        })
    }

    fn evict(&mut self, transfers: &Transfers) -> Result<()> {
        Arc::get_mut(&mut self.matrix.panels).map_or(Ok(()), |it| it.storage.evict(transfers))
    }
}

impl Blob {
    /// The encoding into which [`prepare`](crate::nn::Parameters::prepare) or
    /// [`quantize`](crate::nn::Parameters::quantize) has packed this weight, or `None` if it is a plain array.
    ///
    /// ```
    /// # use blobmath::{nn::*, *};
    /// let mut layer = Linear::new(64, 8)?;
    /// assert_eq!(layer.weight.encoding(), None);
    /// layer.prepare(Precision::Int8)?;
    /// assert_eq!(layer.weight.encoding(), Some(Encoding::I8));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn encoding(&self) -> Option<Encoding> {
        Some(Frozen::of(&self.storage)?.matrix.encoding)
    }

    /// Creates a blob of `dtype` whose only storage is the `frozen` weights.
    pub(crate) fn from_frozen(frozen: Frozen, dtype: DType) -> Result<Blob> {
        let layout = Layout::dense(frozen.shape.clone())?;
        Ok(Blob::holding(
            Storage::compressed(dtype, layout.len(), Box::new(frozen))?,
            dtype,
            layout,
        ))
    }
}

impl<'a> View<'a> {
    /// Returns the frozen weights if this view covers all of them, in their stored order or, if `is_transposed`, as
    /// their transpose.
    #[inline]
    pub(crate) fn frozen(&self, is_transposed: bool) -> Option<&'a Frozen> {
        let Origin::Stored(storage) = self.origin else { return None };
        let frozen = Frozen::of(storage)?;
        let whole = Layout::dense(frozen.shape.clone()).ok()?;
        let expected = match is_transposed {
            true if frozen.shape.len() != 2 => return None,
            true => whole.swapped(0, 1),
            false => whole,
        };
        (self.shape() == expected.shape() && self.layout.coincides_with(&expected))
            .then_some(frozen)
    }
}
