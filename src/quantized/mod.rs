//! Quantised weight matrices, which are read-only and packed for matrix products.

mod encode;
mod fit;
mod pack;
mod precision;

use std::{fmt, ops::Range};

use encode::TinyScales;
use pack::Fill;
use precision::{Errors, Magnitude};

use crate::{
    base::{DType, Encoding, PANEL, Result, Shape, ensure, error},
    blob::{AsView, Blob, Frozen, PackedMatrix, View},
    expr::{Expr, compose, range},
};

/// A callback that returns the floats of a range of rows. It may be called twice for the same rows.
type Read<'r, 'a> = &'r mut (dyn FnMut(Range<usize>) -> Result<Expr<'a>> + Send);

/// Builds a method's doc test. The test gets a `(3, 64)` matrix `w` filled with 0.5.
macro_rules! example {
    ($code:literal) => {
        concat!(
            "```\n# use blobmath::*;\n",
            "let w = Quantized::new(Blob::full([3, 64], 0.5f32)?, Encoding::Q4_0)?;\n",
            $code,
            "\n# Ok::<(), Error>(())\n```"
        )
    };
}

/// A read-only weight matrix of shape `(outputs, inputs)`, quantised to one of the [`Encoding`]s and packed for matrix
/// products.
///
/// It replaces the blob that it was made from. All threads share one copy, and each GPU holds one more. On a given
/// device and SIMD level, each row of a matrix product is bit-identical in any batch.
///
/// ```
/// # use blobmath::*;
/// let (layer, x) = (nn::Linear::new(256, 10)?, Blob::full([4, 256], 0.1f32)?);
/// let weight = Quantized::new(&layer.weight, Encoding::Q8_0)?;
/// let error = weight.linear(&x) - dot(&x, layer.weight.t());
/// assert!(error.abs().max(..).item()? < 0.01);
/// # Ok::<(), Error>(())
/// ```
pub struct Quantized(pub(crate) PackedMatrix);

impl Quantized {
    /// Quantises a matrix of floats. The work is done on the CPU.
    ///
    #[doc = example!("assert!(Quantized::new(Blob::full([3, 40], 0.5f32)?, Encoding::Q4_0).is_err());")]
    ///
    /// # Errors
    ///
    /// `Shape` unless `weights` is a matrix whose rows consist of one or more whole blocks. `DType` unless it holds
    /// floats. `Argument` if a weight is not finite or is too large for the encoding, or if the weights are so small
    /// that the encoding would exceed its documented error. `Unsupported` if the encoding is read-only.
    pub fn new(weights: impl AsView, encoding: Encoding) -> Result<Quantized> {
        Quantized::of(weights.as_view(), encoding).map_err(|error| error.during("Quantized::new"))
    }

    pub(crate) fn of(weights: View, encoding: Encoding) -> Result<Quantized> {
        Quantized::encode(weights.shape(), encoding, &mut |rows| {
            Ok(weights.reborrow().slice(0, rows)?.into())
        })
    }

    /// Quantises the matrix one band of rows at a time. If the weights turn out to be tiny, it starts again and rounds
    /// the scales up. If the weights are too small for that to be certainly enough, it also measures the error.
    pub(crate) fn encode(shape: &Shape, encoding: Encoding, read: Read) -> Result<Quantized> {
        let count = rows_and_row_bytes(shape, encoding)?[0] * shape[1];
        let [mut plain, mut careful] = [TinyScales::AsReference, TinyScales::RoundedUp]
            .map(|tiny| Magnitude::new(encoding, tiny, count));
        let quantized = Quantized::assemble(shape, encoding, &mut |rows, bytes| {
            let band = read(rows)?;
            encode::rows(band.clone(), encoding, TinyScales::AsReference, bytes)?;
            plain.add(band.clone()).and_then(|()| careful.add(band))
        })?;
        if plain.is_safe() {
            return Ok(quantized);
        }
        drop(quantized);

        let mut errors = Errors::default();
        let quantized = Quantized::assemble(shape, encoding, &mut |rows, bytes| {
            let (extents, band) = ([rows.len(), shape[1]], read(rows)?);
            encode::rows(band.clone(), encoding, TinyScales::RoundedUp, bytes)?;
            if careful.is_safe() {
                return Ok(());
            }
            let decode =
                |bytes: &[u8]| Quantized::from_bytes(extents, encoding, bytes)?.dequantize().eval();
            errors.add(band, &decode(bytes)?, &|scaled| {
                let mut bytes = bytes.to_vec();
                encode::rows(scaled, encoding, TinyScales::RoundedUp, &mut bytes)?;
                decode(&bytes)
            })
        })?;
        errors.require_small(encoding).map(|()| quantized)
    }

    /// Creates a matrix from its encoded blocks in row-major order, as a GGUF file stores them.
    ///
    #[doc = example!("let again = Quantized::from_bytes([3, 64], Encoding::Q4_0, &w.to_bytes()?)?;")]
    ///
    /// # Errors
    ///
    /// As for [`Quantized::new`], and `Shape` if the number of bytes does not match the shape.
    pub fn from_bytes(
        shape: impl Into<Shape>,
        encoding: Encoding,
        bytes: &[u8],
    ) -> Result<Quantized> {
        let (shape, given) = (shape.into(), bytes.len());
        let assemble = || {
            let [rows, row_bytes] = rows_and_row_bytes(&shape, encoding)?;
            let needed = rows * row_bytes;
            ensure!(
                needed == given,
                Shape,
                "{shape} takes {needed} bytes as {encoding}, but {given} are given"
            );
            Quantized::assemble(&shape, encoding, &mut |rows, band| {
                band.copy_from_slice(&bytes[rows.start * row_bytes..][..band.len()]);
                Ok(())
            })
        };
        assemble().map_err(|error| error.during("Quantized::from_bytes"))
    }

    /// Builds the packed matrix, calling `fill` for the encoded bytes of each band of rows.
    pub(crate) fn assemble(shape: &Shape, encoding: Encoding, fill: Fill) -> Result<Quantized> {
        ensure!(cfg!(target_endian = "little"), Unsupported, "this processor is big-endian");
        let ([rows, _], k) = (rows_and_row_bytes(shape, encoding)?, shape[1]);
        let extents = encoding.panels_shape([rows, k]);
        let panels = Blob::from_bytes(extents.into(), encoding.dtype(), |panels| {
            pack::all([rows, k], encoding, fill, panels)
        })?;
        Ok(Quantized(PackedMatrix { encoding, shape: [rows, k], panels: panels.into() }))
    }

    /// Returns the encoded blocks in row-major order, as a GGUF file stores them.
    ///
    #[doc = example!("assert_eq!(w.to_bytes()?.len(), 3 * 2 * 18);")]
    ///
    /// # Errors
    ///
    /// `OutOfMemory`
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (mut bytes, len) = (Vec::new(), self.byte_len());
        bytes.try_reserve_exact(len).map_err(|_| {
            error!(OutOfMemory, "Quantized::to_bytes: the system refused to allocate {len} bytes")
        })?;
        self.0.for_each_band(&mut |band| {
            bytes.extend_from_slice(band);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Converts the matrix to an `f32` blob whose only storage is the packed weights, like the blobs that
    /// [`Parameters::quantize`](crate::nn::Parameters::quantize) produces. The blob can be the weight of a
    /// [`Linear`](crate::nn::Linear) or an [`Embedding`](crate::nn::Embedding).
    ///
    #[doc = example!("let layer = nn::Linear::from_weights(w.into_blob()?, None)?;
assert_eq!(layer.forward(&[127f32; 64]).to_vec::<f32>()?, [4064.0; 3]);")]
    pub fn into_blob(self) -> Result<Blob> {
        let shape = self.shape().into();
        Blob::from_frozen(Frozen { matrix: self.0, shape, precision: None }, DType::F32)
    }

    /// Returns `[outputs, inputs]`.
    ///
    #[doc = example!("assert_eq!(w.shape(), [3, 64]);")]
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape
    }

    /// Returns the encoding of the weights.
    ///
    #[doc = example!("assert_eq!(w.encoding(), Encoding::Q4_0);")]
    pub fn encoding(&self) -> Encoding {
        self.0.encoding
    }

    /// Returns the size of the encoded weights in bytes. In memory, the number of rows is padded to a multiple of 16,
    /// which this size does not include.
    ///
    #[doc = example!("assert_eq!(w.byte_len(), 108);")]
    pub fn byte_len(&self) -> usize {
        self.0.shape[0] * self.0.encoding.row_bytes(self.0.shape[1])
    }

    /// Multiplies `x` by the transpose of this matrix, like PyTorch's `F.linear` without a bias. `x` has the shape
    /// `(.., inputs)`, and must be `f32` or a 16-bit float. The result has the shape `(.., outputs)` and the dtype of
    /// `x`. Element-wise operations on the result are fused into the same kernel.
    ///
    /// With a block encoding, each group of 32 elements of `x` is first quantised to 8 bits with its own scale, and the
    /// dot products use integers. With `I8`, about 1,024 elements share a scale. The gradient of `x` treats this
    /// rounding as exact (a straight-through estimator). `BF16` weights are multiplied by `x` in bf16 if the
    /// [`Precision`](crate::Precision) allows it.
    ///
    #[doc = example!("assert_eq!((w.linear(&[127f32; 64]) + 1).eval()?.to_vec::<f32>()?, [4065.0; 3]);")]
    #[track_caller]
    pub fn linear<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        compose("Quantized::linear", [x.into()], |[x]| x.times_packed(&self.0))
    }

    /// Looks up the row of each id as `f32`s, like an embedding. The result has the shape of `ids` plus a last axis of
    /// size `inputs`. An id outside the matrix is an error.
    ///
    #[doc = example!("assert_eq!(w.take(&[2, 0]).shape()?, [2, 64]);")]
    #[track_caller]
    pub fn take<'a>(&'a self, ids: impl Into<Expr<'a>>) -> Expr<'a> {
        compose("Quantized::take", [ids.into()], |[ids]| ids.rows_of_packed(&self.0))
    }

    /// Decodes the whole matrix to `f32`s.
    ///
    #[doc = example!("assert_eq!(w.dequantize().mean(..).item()?, 0.5);")]
    #[track_caller]
    pub fn dequantize(&self) -> Expr<'_> {
        compose("Quantized::dequantize", [], |[]| {
            Ok(self.take(range(0, self.0.shape[0] as i64, 1, 1)))
        })
    }
}

/// Validates `shape`, and returns the number of rows and the bytes per row. It also checks that the size of the padded
/// matrix does not overflow.
fn rows_and_row_bytes(shape: &Shape, encoding: Encoding) -> Result<[usize; 2]> {
    let (&[rows @ (1..), k @ (1..)], block) = (&shape[..], encoding.block_len()) else {
        return Err(error!(
            Shape,
            "the weights are {shape}, but must be a matrix with at least one element"
        ));
    };
    ensure!(
        k.is_multiple_of(block),
        Shape,
        "the rows have {k} weights, but {encoding} needs a multiple of its block size, {block}"
    );
    let bytes = rows.saturating_add(PANEL).saturating_mul(k).saturating_mul(size_of::<f32>());
    ensure!(bytes <= isize::MAX as usize, Shape, "the size of {shape} overflows");
    Ok([rows, encoding.row_bytes(k)])
}

impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Quantized(shape={}, encoding={})", Shape::from(self.shape()), self.encoding())
    }
}
