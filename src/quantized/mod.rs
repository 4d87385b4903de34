//! Frozen weights in few bits.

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

/// Gives the floats of these rows. It may be asked for them twice.
type Read<'r, 'a> = &'r mut (dyn FnMut(Range<usize>) -> Result<Expr<'a>> + Send);

/// The doc test of one method, which has a `(3, 64)` matrix `w` of halves.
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

/// A matrix of frozen weights, `(outputs, inputs)`, packed for products in one of the [`Encoding`]s.
///
/// It takes the place of the blob that it is made from. One copy serves all threads, and one more each
/// GPU. On one device and SIMD level, a row of a product has the same bits in any batch.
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
    /// Quantises a matrix of floats, on this thread.
    ///
    #[doc = example!("assert!(Quantized::new(Blob::full([3, 40], 0.5f32)?, Encoding::Q4_0).is_err());")]
    ///
    /// # Errors
    ///
    /// `Shape` unless it is a matrix whose rows are one or more whole blocks, `DType` unless it holds
    /// floats, and `Argument` for a weight that is not finite or is too large for the encoding. A matrix
    /// whose weights are so small that the encoding would miss its stated error is an `Argument` error too.
    /// A read-only encoding is `Unsupported`.
    pub fn new(weights: impl AsView, encoding: Encoding) -> Result<Quantized> {
        Quantized::of(weights.as_view(), encoding).map_err(|error| error.during("Quantized::new"))
    }

    pub(crate) fn of(weights: View, encoding: Encoding) -> Result<Quantized> {
        Quantized::encode(weights.shape(), encoding, &mut |rows| {
            Ok(weights.reborrow().slice(0, rows)?.into())
        })
    }

    /// Quantises one band of rows after another. If the weights turn out to be tiny, it starts again
    /// with better rounding of the scales, and measures the error unless that rounding is enough.
    pub(crate) fn encode(shape: &Shape, encoding: Encoding, read: Read) -> Result<Quantized> {
        let count = measure(shape, encoding)?[0] * shape[1];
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

    /// From the blocks of row after row, as a GGUF file holds them.
    ///
    #[doc = example!("let again = Quantized::from_bytes([3, 64], Encoding::Q4_0, &w.to_bytes()?)?;")]
    ///
    /// # Errors
    ///
    /// As for [`Quantized::new`], and `Shape` if there are more bytes or fewer.
    pub fn from_bytes(
        shape: impl Into<Shape>,
        encoding: Encoding,
        bytes: &[u8],
    ) -> Result<Quantized> {
        let (shape, given) = (shape.into(), bytes.len());
        let assemble = || {
            let [rows, row_bytes] = measure(&shape, encoding)?;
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

    /// Has `fill` give one band of rows after another.
    pub(crate) fn assemble(shape: &Shape, encoding: Encoding, fill: Fill) -> Result<Quantized> {
        ensure!(cfg!(target_endian = "little"), Unsupported, "this processor is big-endian");
        let ([rows, _], terms) = (measure(shape, encoding)?, shape[1]);
        let extents = encoding.panels_shape([rows, terms]);
        let panels = Blob::from_bytes(extents.into(), encoding.dtype(), |panels| {
            pack::all([rows, terms], encoding, fill, panels)
        })?;
        Ok(Quantized(PackedMatrix { encoding, shape: [rows, terms], panels: panels.into() }))
    }

    /// The blocks of row after row, as a GGUF file holds them.
    ///
    #[doc = example!("assert_eq!(w.to_bytes()?.len(), 3 * 2 * 18);")]
    ///
    /// # Errors
    ///
    /// `OutOfMemory`
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (mut bytes, len) = (Vec::new(), self.byte_len());
        bytes.try_reserve_exact(len).map_err(|_| {
            error!(OutOfMemory, "Quantized::to_bytes: the system refused {len} bytes")
        })?;
        self.0.for_each_band(&mut |band| {
            bytes.extend_from_slice(band);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// An `f32` blob that holds nothing but these packed weights, as [`Parameters::quantize`](crate::nn::Parameters::quantize)
    /// leaves them. It can be the weight of a [`Linear`](crate::nn::Linear) or an [`Embedding`](crate::nn::Embedding).
    ///
    #[doc = example!("let layer = nn::Linear::from_weights(w.into_blob()?, None)?;
assert_eq!(layer.forward(&[127f32; 64]).to_vec::<f32>()?, [4064.0; 3]);")]
    pub fn into_blob(self) -> Result<Blob> {
        let shape = self.shape().into();
        Blob::from_frozen(Frozen { matrix: self.0, shape, precision: None }, DType::F32)
    }

    /// `[outputs, inputs]`
    ///
    #[doc = example!("assert_eq!(w.shape(), [3, 64]);")]
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape
    }

    /// How it holds its weights.
    ///
    #[doc = example!("assert_eq!(w.encoding(), Encoding::Q4_0);")]
    pub fn encoding(&self) -> Encoding {
        self.0.encoding
    }

    /// The bytes that its weights take. In memory, its rows are rounded up to a multiple of 16.
    ///
    #[doc = example!("assert_eq!(w.byte_len(), 108);")]
    pub fn byte_len(&self) -> usize {
        self.0.shape[0] * self.0.encoding.row_bytes(self.0.shape[1])
    }

    /// `x` times the transpose of this matrix: from `(.., inputs)` to `(.., outputs)`, in the dtype of
    /// `x`, which is `f32` or 16 bits. What follows element by element runs in the same kernel.
    ///
    /// Where the weights are blocks, every 32 elements of `x` are first rounded to 8 bits and a scale,
    /// and the sums are of integers. `I8` has one scale for about 1,024 elements. The gradient of `x` passes
    /// that rounding as if it were exact. `BF16` weights meet `x` in bf16 if the [`Precision`](crate::Precision) allows.
    ///
    #[doc = example!("assert_eq!((w.linear(&[127f32; 64]) + 1).eval()?.to_vec::<f32>()?, [4065.0; 3]);")]
    #[track_caller]
    pub fn linear<'a>(&'a self, x: impl Into<Expr<'a>>) -> Expr<'a> {
        compose("Quantized::linear", [x.into()], |[x]| x.times_packed(&self.0))
    }

    /// The row of each id as `f32`s, along a new last axis. An id outside the matrix is an error.
    ///
    #[doc = example!("assert_eq!(w.take(&[2, 0]).shape()?, [2, 64]);")]
    #[track_caller]
    pub fn take<'a>(&'a self, ids: impl Into<Expr<'a>>) -> Expr<'a> {
        compose("Quantized::take", [ids.into()], |[ids]| ids.rows_of_packed(&self.0))
    }

    /// The whole matrix as `f32`s.
    ///
    #[doc = example!("assert_eq!(w.dequantize().mean(..).item()?, 0.5);")]
    #[track_caller]
    pub fn dequantize(&self) -> Expr<'_> {
        compose("Quantized::dequantize", [], |[]| {
            Ok(self.take(range(0, self.0.shape[0] as i64, 1, 1)))
        })
    }
}

/// The rows, and the bytes of one. Those of the padded matrix do not overflow.
fn measure(shape: &Shape, encoding: Encoding) -> Result<[usize; 2]> {
    let (&[rows @ (1..), terms @ (1..)], block) = (&shape[..], encoding.block_len()) else {
        return Err(error!(
            Shape,
            "the weights are {shape}, but must be a matrix that is not empty"
        ));
    };
    ensure!(
        terms.is_multiple_of(block),
        Shape,
        "the rows have {terms} weights, which the blocks of {block} of {encoding} do not divide"
    );
    let bytes = rows.saturating_add(PANEL).saturating_mul(terms).saturating_mul(size_of::<f32>());
    ensure!(bytes <= isize::MAX as usize, Shape, "the size of {shape} overflows");
    Ok([rows, encoding.row_bytes(terms)])
}

impl fmt::Debug for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Quantized(shape={}, encoding={})", Shape::from(self.shape()), self.encoding())
    }
}
