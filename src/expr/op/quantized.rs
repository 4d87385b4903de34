//! Operations on the packed panels of a quantised matrix, whose layout `base/encoding.rs` describes. Their conformance
//! cases are among those of `Quantized`.
//!
//! The decompositions dequantise the whole matrix. They extract bit fields with `f32` arithmetic, which is exact for
//! bytes and which every kernel table supports.

use super::{Convolve, first, one};
use crate::{
    base::{
        Bounds, Convolution, DType, Encoding, GROUP, INFER, LEAST_PEAK, PANEL, Result, Shape,
        blocks::{Blocks, Field, Floor, Integers},
        codes, ensure, keepdims,
    },
    blob::Blob,
    expr::{
        Expr,
        compose::positions,
        concat,
        grad::Backward,
        graph::{Definition, Flow},
    },
    memory::Few,
    table::{Images, Indices, Primitive, Programs, Spec, Traits, exactly, require},
};

/// Multiplies an `f32` array of shape `(.., depth)` by the transpose of a quantised matrix. The inputs are that array
/// and the matrix's panels. It may have an epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub encoding: Encoding,
    /// The matrix has `rows` rows and `depth` columns (the K dimension), not counting padding.
    pub rows: usize,
    pub depth: usize,
}

impl Linear {
    fn check_panels(&self, panels: &Spec) -> Result<()> {
        let Linear { encoding, rows, depth } = *self;
        require!(
            panels.shape == encoding.panels_shape([rows, depth]),
            panels.dtype == encoding.dtype()
        );
        Ok(())
    }
}

impl Primitive for Linear {
    fn name(&self) -> &'static str {
        "linear"
    }

    fn traits(&self) -> Traits {
        let factors = u8::from(self.encoding == Encoding::BF16);
        Traits { programs: Programs::Epilogue, factors, ..Traits::FLOATS }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x, panels] = exactly(inputs)?;
        let (shape, depth) = (&x.shape, self.depth);
        self.check_panels(panels)?;
        ensure!(
            shape.last() == Some(&depth),
            Shape,
            "x is {shape}, but the size of its last axis must be {depth}"
        );
        require!(x.dtype == DType::F32 || x.dtype == DType::BF16 && self.traits().factors > 0);
        Ok([x.with_shape(shape.with_extent(shape.len() - 1, self.rows))].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[0].len() as f64 * self.rows as f64)
    }

    fn packed_weights(&self) -> Option<(Encoding, [usize; 2])> {
        Some((self.encoding, [self.rows, self.depth]))
    }
}

impl Definition for Linear {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x, panels] = first(inputs);
        let weights = matrix(*self, panels)?;
        // Kernels for `I8` may round `x` in different ways, so the decomposition does not round it.
        let rounds = self.encoding.has_blocks() && self.encoding != Encoding::I8;
        one(if rounds { rounded(x)? } else { x }.matmul(weights.t()))
    }

    fn flow(&self, input: usize) -> Flow {
        if input == 0 { Flow::Passes } else { FROZEN }
    }

    fn gradient(&self, at: &mut Backward) -> Result<()> {
        // The gradient ignores the rounding of `x`. The weights are dequantised one band of rows at a time.
        const BAND_WEIGHTS: usize = 1 << 22;
        let ([_, panels], dy) = (at.inputs(), at.upstream(0));
        let (all, height) = (positions(self.rows)?, BAND_WEIGHTS.div_ceil(self.depth));
        let bands = (0..self.rows).step_by(height).map(|first| {
            let band = first..self.rows.min(first + height);
            let weights =
                Expr::call(Dequantize(*self), [panels.clone(), all.clone().slice(0, band.clone())]);
            dy.clone().slice(-1, band).matmul(weights)
        });
        at.give(0, bands.reduce(|sum, band| sum + band).expect("a matrix has rows"));
        Ok(())
    }
}

/// Dequantises selected rows of the matrix to `f32`. The inputs are the panels and a vector of row indices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dequantize(pub Linear);

impl Primitive for Dequantize {
    fn name(&self) -> &'static str {
        "dequantize"
    }

    fn traits(&self) -> Traits {
        Traits::OWN_DTYPE
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [panels, index] = exactly(inputs)?;
        let [count] = index.shape.dims()?;
        self.0.check_panels(panels)?;
        Ok([Spec { shape: [count, self.0.depth].into(), dtype: DType::F32 }].into())
    }

    fn indices(&self, _: &Shape) -> Option<Indices> {
        Some(Indices::below(self.0.rows, Bounds::Check))
    }

    fn bytes(&self, inputs: &[Spec]) -> Option<f64> {
        Some(self.infer(inputs).ok()?[0].bytes())
    }
}

impl Definition for Dequantize {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [panels, index] = first(inputs);
        one(matrix(self.0, panels)?.take(0, index))
    }

    fn flow(&self, _: usize) -> Flow {
        FROZEN
    }
}

/// A [`Convolve`] of `f32` images with one group, whose weights are a quantised matrix with a row for each output
/// channel. A row is ordered by kernel tap, and within each tap by input channel. The inputs are the images and the
/// panels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantizedConvolve {
    pub convolve: Convolve,
    pub weights: Linear,
}

impl QuantizedConvolve {
    /// Returns the shape that the weights have in PyTorch's convention, for images of the shape `image`.
    fn weights_shape(&self, image: &Shape) -> Shape {
        let taps = self.convolve.window.size.map(|taps| taps as usize);
        Shape::of(
            [self.weights.rows, image[1]]
                .into_iter()
                .chain(taps[4 - image.len()..].iter().copied()),
        )
    }
}

impl Primitive for QuantizedConvolve {
    fn name(&self) -> &'static str {
        "quantized_conv"
    }

    fn traits(&self) -> Traits {
        Traits { images: Images::Writes, ..self.weights.traits() }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let ([x, panels], Linear { encoding, rows, depth }) = (exactly(inputs)?, self.weights);
        require!((3..=4).contains(&x.shape.len()) && x.dtype.compute() == DType::F32);
        let (weights, channels) = (self.weights_shape(&x.shape), x.shape[1]);
        // Every operand of an image operation is padded to rank 4, so the panels may have two extra axes of size 1.
        let panels = panels.with_shape(Shape::of(panels.shape.iter().copied().take(2)));
        self.weights.check_panels(&panels)?;
        require!(
            self.convolve.form == Convolution::Forward && self.convolve.groups == 1,
            weights.count()? == rows * depth && encoding.suits_convolution(channels),
        );
        self.convolve.infer(&[x.clone(), x.with_shape(weights)])
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * self.infer(inputs).ok()?[0].len() as f64 * self.weights.depth as f64)
    }

    fn packed_weights(&self) -> Option<(Encoding, [usize; 2])> {
        self.weights.packed_weights()
    }
}

impl Definition for QuantizedConvolve {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x, panels] = first(inputs);
        let panels = panels.flatten(1);
        let rows = Expr::call(Dequantize(self.weights), [panels, positions(self.weights.rows)?]);
        let shape = self.weights_shape(&x.0.shape);
        let weights = rows.reshape([shape[0], INFER, shape[1]]).swap_axes(1, 2).reshape(shape);
        one(Expr::call(self.convolve, [x, weights]))
    }
}

const FROZEN: Flow = Flow::Stops("quantised weights are frozen");

/// Rounds `x` to 8 bits, with a scale for each group, and returns the dequantised values.
fn rounded(x: Expr) -> Result<Expr> {
    let shape = x.extents()?;
    let groups = x.reshape([shape.count()? / GROUP, GROUP]);
    let peak = groups.clone().abs().max(keepdims(1));
    let inverse = peak.clone().gt(LEAST_PEAK).select(127 / &peak, 0);
    Ok(((groups * inverse).round() * (peak / 127)).reshape(shape))
}

/// Dequantises the panels into a `(rows, depth)` matrix.
fn matrix(Linear { encoding, rows, depth }: Linear, panels: Expr) -> Result<Expr> {
    let count = rows.div_ceil(PANEL);
    // De-interleaves panels, whose rows alternate every `unit` elements, into row-major order.
    fn by_rows(panels: Expr, count: usize, unit: usize) -> Expr {
        let rows = panels.reshape([count, INFER, PANEL, unit]).swap_axes(1, 2);
        rows.cast(DType::F32).reshape([count * PANEL, INFER])
    }
    let values = match encoding {
        Encoding::F32 | Encoding::F16 => by_rows(panels, count, 1),
        Encoding::BF16 => by_rows(panels, count, 2).slice(1, ..depth),
        Encoding::I8 => {
            let [scales, codes] = by_rows(panels, count, 4).split(1, [4, depth]);
            let blocks = (codes - codes::OFFSET).reshape([INFER, GROUP]).matmul(unrotation()?);
            blocks.reshape([INFER, depth]) * from_f32(scales).unsqueeze(1)
        }
        _ => {
            let layout = encoding.blocks().expect("all other encodings have blocks");
            let blocks = depth / layout.len;
            of_blocks(layout, panels.reshape([count, blocks, INFER]), [count, blocks])?
        }
    };
    Ok(values.reshape([count * PANEL, depth]).slice(0, ..rows))
}

/// Returns the matrix that undoes the Hadamard rotation of an `I8` block.
fn unrotation() -> Result<Blob> {
    let row = |index: usize| {
        let mut row = std::array::from_fn(|at| f32::from(at == index));
        codes::hadamard(&mut row);
        row.into_iter().zip(codes::SIGNS).map(|(value, sign)| value * sign)
    };
    Blob::from_vec([GROUP, GROUP], (0..GROUP).flat_map(row).collect())
}

/// Dequantises the weights of each block, and returns them one block after another.
fn of_blocks<'a>(
    layout: &Blocks,
    panels: Expr<'a>,
    [count, blocks]: [usize; 2],
) -> Result<Expr<'a>> {
    let all = count * PANEL * blocks;
    let [words, halves] = panels.split(2, [4 * layout.words() * PANEL, 2 * layout.halves * PANEL]);
    let by_blocks = |part: Expr<'a>, unit: usize| {
        let part = part.reshape([count, blocks, INFER, PANEL, unit]).move_axis(3, 1);
        part.reshape([all, INFER]).cast(DType::F32)
    };
    let (words, halves) = (by_blocks(words, 4), by_blocks(halves, 2));
    let float = |index: usize| {
        from_f16(halves.clone().slice(1, 2 * index..2 * index + 2).unsqueeze(1)).unsqueeze(2)
    };
    let parts = [halves.clone(), words];
    let bytes =
        if layout.first_half == 0 { concat(1, parts) } else { concat(1, parts.into_iter().rev()) };
    let field = |field: Field, len: usize| {
        let starts = (0..len).map(|index| field.bit(index));
        let places = Blob::from_vec([len], starts.clone().map(|bit| bit as u32 / 8).collect())?;
        let shifts =
            Blob::from_vec([len], starts.map(|bit| 0.5f32.powi(bit as i32 % 8)).collect())?;
        Ok::<_, crate::base::Error>(bits(
            &(bytes.clone().take(1, places) * shifts),
            0,
            field.width as i32,
        ))
    };
    let subs = layout.len / layout.sub_len;
    let integers = |list: Integers, len: usize| -> Result<Expr<'a>> {
        let raw = field(list.low, len)? + field(list.high, len)? * (1 << list.low.width);
        Ok(if list.flip > 0 { signed(raw) } else { raw - list.zero }.reshape([all, subs, INFER]))
    };
    let mut codes = integers(layout.codes, layout.len)?;
    if let Some(levels) = layout.levels {
        codes = Expr::from(Blob::from_vec([16], levels.map(f32::from).into())?).take(0, codes);
    }
    let scaled = match layout.scales {
        Some(scales) => codes * (float(0) * integers(scales, subs)?),
        None => codes * float(0),
    };
    Ok(match layout.floor {
        Floor::Zero => scaled,
        Floor::OfBlock => scaled + float(1),
        Floor::OfSubBlock(floors) => scaled - float(1) * integers(floors, subs)?,
    })
}

fn bits<'a>(whole: &Expr<'a>, lowest: i32, count: i32) -> Expr<'a> {
    let above = |bit: i32| (whole * 0.5f64.powi(bit)).floor();
    above(lowest) - above(lowest + count) * 2f64.powi(count)
}

fn signed(bytes: Expr) -> Expr {
    &bytes - bits(&bytes, 7, 1) * 256
}

/// Decodes finite `f16` values from the two bytes along the last axis.
fn from_f16(bytes: Expr) -> Expr {
    let whole = bytes.clone().index(2, 0) + bytes.index(2, 1) * 256;
    let exponent = bits(&whole, 10, 5);
    let significand = bits(&whole, 0, 10) + exponent.clone().minimum(1) * 1024;
    let (exponent, sign) = (exponent.maximum(1), 1 - bits(&whole, 15, 1) * 2);
    (0..5).fold(significand * sign * 0.5f64.powi(25), |value, bit| {
        value * bits(&exponent, bit, 1).gt(0).select(2f64.powi(1 << bit), 1)
    })
}

/// Decodes finite, non-negative `f32` values from the four bytes along the last axis.
fn from_f32(bytes: Expr) -> Expr {
    let [low, middle, high, top] = [0, 1, 2, 3].map(|at| bytes.clone().index(1, at));
    let exponent = top * 2 + bits(&high, 7, 1);
    let upper = bits(&high, 0, 7) + exponent.clone().minimum(1) * 128;
    let (significand, exponent) = (low + middle * 256 + upper * 65536, exponent.maximum(1));
    let scaled = (0..7).fold(significand * 0.5f64.powi(24), |value, bit| {
        value * bits(&exponent, bit, 1).gt(0).select(2f64.powi(1 << bit), 1)
    });
    scaled * bits(&exponent, 7, 1).gt(0).select(4, 0.5f64.powi(126))
}
