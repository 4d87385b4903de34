//! Convolution, pooling and resizing on the CPU.
//!
//! The convolution and max-pooling kernels read dense channels-last images, which is the layout that the planner
//! leaves. An image in another layout is copied first (`dense`). A `Method` computes the sums for one block of pixels
//! and output channels, and `sweep` divides the blocks among the threads and runs the epilogue. A transposed
//! convolution is a plain convolution for each of its `phases`. The method and the order of each sum depend only on the
//! shapes of one image.
//!
//! A *tap* is one position within the window. Seen as a matrix product, a convolution has a row for each output pixel
//! and a column for each output channel, and its K is the taps times the input channels of a group.

mod channelwise;
mod dense;
mod depthwise_weights;
mod exact;
mod few_outputs;
mod packing;
mod patches;
mod phases;
mod points;
mod pool_gradient;
mod redo;
mod resize;
mod sweep;
mod weight_sums;
mod weights;
mod windows;
mod winograd;

use std::ops::Range;

use channelwise::Channelwise;
use dense::{CHANNELS_LAST, Dense, write_dense};
pub use exact::int_conv;
use half::bf16;
pub use resize::{adaptive_pool, interpolate};
use sweep::{Method, sweep};
use weights::{Packed, Taps};

use super::{
    Cpu,
    matmul::{Arithmetic, narrow::RoundedImages, tile},
    memory::permuted_mut,
    quantized::encoded,
    simd::{Real, with_real},
};
use crate::{
    base::{Convolution, DType, Encoding, MIN_LOW_PRECISION_DEPTH, Precision, Result, Track},
    expr::op::{Convolve, MaxPool, MaxPoolBackward, QuantizedConvolve},
    table::{Call, Input, Output, Program},
};

/// With more outputs than this in a group, gathering bf16 im2col patches costs little, and the dense micro-kernels
/// prefetch the weights better.
const MOST_INDIRECT_OUTPUTS: usize = 48;

/// A dense image with its channels last, and a window that slides over it.
#[derive(Clone, Copy)]
struct Sliding<'a, T> {
    image: &'a [T],
    /// Whether the image is channels-first (NCHW) instead. Only `windows` reads that layout.
    is_planar: bool,
    /// The number of channels in one element of `image`. It is more than 1 if the elements are words of bf16 or int8.
    packing: usize,
    /// The scale of each image, if the images have been quantised to int8.
    scales: &'a [f32],
    /// For an exact int8 convolution, the word with which the image is padded. The sums are then `i32`s.
    exact_padding: Option<T>,
    arithmetic: Arithmetic,
    /// Whether this arithmetic has indirect micro-kernels, which read the im2col patches in place.
    has_indirect_tiles: bool,
    channels: usize,
    outputs: usize,
    groups: usize,
    tracks: [Track; 2],
}

impl<T> Sliding<'_, T> {
    /// The image is left empty, for the caller to fill in.
    fn new(
        arithmetic: Arithmetic,
        [channels, outputs, groups]: [usize; 3],
        tracks: [Track; 2],
    ) -> Self {
        let (image, scales, exact_padding) = (&[], &[], None);
        Sliding {
            image,
            is_planar: false,
            packing: 1,
            scales,
            exact_padding,
            arithmetic,
            has_indirect_tiles: !arithmetic.is_narrow(),
            channels,
            outputs,
            groups,
            tracks,
        }
    }

    /// The elements of one pixel.
    fn pixel_len(&self) -> usize {
        self.channels / self.packing
    }

    /// The elements of one row of an image.
    fn row_len(&self) -> usize {
        self.tracks[1].extent * self.pixel_len()
    }

    fn images(&self) -> usize {
        self.image.len() / (self.tracks[0].extent * self.row_len())
    }

    /// The number of output pixels for one image.
    fn pixels(&self) -> usize {
        self.tracks[0].positions * self.tracks[1].positions
    }

    fn taps(&self) -> usize {
        self.tracks[0].taps * self.tracks[1].taps
    }

    /// The K of the convolution as a matrix product: the taps times the input channels of one group.
    fn k(&self) -> usize {
        self.taps() * (self.channels / self.groups)
    }

    /// Whether the depthwise kernel applies. With too few channels to fill a vector, neighbouring pixels must share
    /// vectors, which needs stride 1. With a larger stride, the convolution runs as an ordinary grouped one.
    fn is_depthwise(&self) -> bool {
        self.groups == self.channels
            && self.groups == self.outputs
            && (self.channels >= 4 || self.tracks[1].stride == 1)
    }

    /// Cuts a range of the batch's output pixels into runs within one row. Each run is its image, its row and its
    /// columns.
    #[inline(always)]
    fn runs(
        &self,
        pixels: Range<usize>,
    ) -> impl Iterator<Item = (usize, usize, Range<usize>)> + Clone + use<T> {
        let [height, width] = self.tracks.map(|track| track.positions);
        let (line, mut left) = (pixels.start / width, pixels.len());
        let [mut image, mut row, mut column] = [line / height, line % height, pixels.start % width];
        std::iter::from_fn(move || {
            let len = left.min(width - column);
            let run = (len > 0).then_some((image, row, column..column + len));
            [image, row] = if row + 1 < height { [image, row + 1] } else { [image + 1, 0] };
            (left, column) = (left - len, 0);
            run
        })
    }

    /// The offset of the input row that tap row `tap` reads for output row `row`, or `None` if it lies in the padding.
    #[inline(always)]
    fn row_start(&self, image: usize, row: usize, tap: usize) -> Option<usize> {
        let rows = self.tracks[0];
        let under = usize::try_from(rows.under(row, tap)).ok().filter(|&it| it < rows.extent)?;
        Some((image * rows.extent + under) * self.row_len())
    }
}

pub fn convolve(cpu: &Cpu, op: &Convolve, call: Call) -> Result<()> {
    let (precision, epilogue, (operands, mut output)) =
        (call.precision, call.epilogue(), call.operands());
    with_real!(operands[0].dtype(), T => convolve_as::<T>(cpu, *op, precision, operands, epilogue, &mut output))
}

fn convolve_as<T: Real>(
    cpu: &Cpu,
    Convolve { form, window, groups, .. }: Convolve,
    precision: Precision,
    [a, b]: &[Input; 2],
    epilogue: Option<Program>,
    output: &mut Output,
) -> Result<()> {
    let [x, w, y] = form.roles([a, b, output]).map(Input::shape);
    let (channels, outputs) =
        (a.shape()[1], if form == Convolution::Transposed { x[1] } else { y[1] });
    let group @ [group_outputs, group_channels, taps] =
        [outputs / groups, channels / groups, w[2] * w[3]];
    // If no patches need to be gathered, bf16 is faster even for small groups.
    let gains_in_place = tile::takes_indirect_pairs(cpu.isa)
        && form != Convolution::Weights
        && Encoding::BF16.suits_convolution(group_channels)
        && group_outputs > few_outputs::MOST_OUTPUTS
        && taps > 1
        && group_channels.saturating_mul(taps) >= MIN_LOW_PRECISION_DEPTH;
    let arithmetic = match Encoding::BF16.pays_in_convolution(group) || gains_in_place {
        true => Arithmetic::of(cpu.isa, precision, [a.dtype(), b.dtype()]),
        false => Arithmetic::Floats,
    };
    let tracks = window.tracks(x, y);
    let blank = Sliding::<T>::new(arithmetic, [channels, outputs, groups], tracks);
    blank.over(cpu, a, form, &mut |sliding| match form {
        Convolution::Forward => {
            sweep(cpu, &sliding, &Method::choose(cpu, &sliding, Taps::all(b))?, epilogue, output)
        }
        Convolution::Transposed => phases::transposed(cpu, sliding, b, epilogue, output),
        Convolution::Weights => {
            weight_sums::run(cpu, &sliding, Dense::of(cpu, b, CHANNELS_LAST)?.values(), output)
        }
    })
}

pub fn convolve_quantized(cpu: &Cpu, op: &QuantizedConvolve, call: Call) -> Result<()> {
    let (precision, epilogue, ([x, panels], mut output)) =
        (call.precision, call.epilogue(), call.operands());
    let (weights, tracks) =
        (encoded(&op.weights, panels), op.convolve.window.tracks(x.shape(), output.shape()));
    let arithmetic = Arithmetic::of_encoded(cpu.isa, precision, x.dtype(), weights.encoding);
    let blank = Sliding::<f32>::new(arithmetic, [x.shape()[1], op.weights.rows, 1], tracks);
    blank.over(cpu, x, Convolution::Forward, &mut |sliding| {
        sweep(
            cpu,
            &sliding,
            &Method::Patches(Packed::of_encoded(cpu, &sliding, weights)?),
            epilogue,
            &mut output,
        )
    })
}

impl<T: Real> Sliding<'_, T> {
    fn sum_dtype(&self) -> DType {
        if self.exact_padding.is_some() { DType::I32 } else { T::DTYPE }
    }

    /// Calls `work` with `image` in the layout that the kernels need. For bf16 and int8, the image is rounded once if
    /// the window has several taps. Otherwise the micro-kernels round each patch.
    fn over(
        self,
        cpu: &Cpu,
        image: &Input,
        form: Convolution,
        work: &mut dyn FnMut(Sliding<T>) -> Result<()>,
    ) -> Result<()> {
        self.arithmetic.reserve()?;
        let packing = self.arithmetic.values_in_word();
        // An RGB image comes channels-first, and interleaving its few channels would take as long as the convolution.
        if let Some(image) = image.as_slice::<T>()
            && let planar = (Sliding { image, is_planar: true, ..self })
            && (2..points::LANES).contains(&self.channels)
            && (self.groups, form == Convolution::Transposed) == (1, false)
            && windows::suits(&planar)
        {
            return work(planar);
        }
        // The weight gradient sums over pixels, so it has no use for words of neighbouring channels.
        let packs = form != Convolution::Weights
            && (self.taps() > 1 || image.dtype() == DType::BF16)
            && (self.channels / self.groups).is_multiple_of(packing);
        match self.arithmetic {
            Arithmetic::Bf16 if packs => {
                let pairs = Dense::<bf16>::of(cpu, image, CHANNELS_LAST)?;
                let has_indirect_tiles = tile::takes_indirect_pairs(cpu.isa)
                    && self.outputs / self.groups <= MOST_INDIRECT_OUTPUTS;
                let image = bytemuck::cast_slice(pairs.values());
                work(Sliding { image, packing, has_indirect_tiles, ..self })
            }
            Arithmetic::Int8 if packs => {
                let floats = Dense::<f32>::of(cpu, image, CHANNELS_LAST)?;
                let bytes = RoundedImages::new(cpu, floats.values(), image.shape()[0])?;
                let (image, scales) = (bytemuck::cast_slice(bytes.words()), &bytes.scales[..]);
                work(Sliding { image, packing, scales, ..self })
            }
            _ => {
                work(Sliding { image: Dense::<T>::of(cpu, image, CHANNELS_LAST)?.values(), ..self })
            }
        }
    }
}

pub fn max_pool(cpu: &Cpu, &MaxPool { window, .. }: &MaxPool, call: Call) -> Result<()> {
    let (epilogue, ([input], ref mut output)) = (call.epilogue(), call.operands());
    let tracks = window.tracks(input.shape(), output.shape());
    with_real!(input.dtype(), T => {
        let image = Dense::<T>::of(cpu, input, CHANNELS_LAST)?;
        let sliding = each_channel(image.values(), input, tracks);
        sweep(cpu, &sliding, &Method::Channelwise(Channelwise::new(cpu, &sliding, None)?), epilogue, output)
    })
}

pub fn max_pool_backward(cpu: &Cpu, op: &MaxPoolBackward, call: Call) -> Result<()> {
    let (window, ([dy, x], ref mut output)) = (op.pool.window, call.operands());
    let tracks = window.tracks(x.shape(), dy.shape());
    with_real!(x.dtype(), T => {
        let (image, dy) = (Dense::<T>::of(cpu, x, CHANNELS_LAST)?, Dense::<T>::of(cpu, dy, CHANNELS_LAST)?);
        let sliding = each_channel(image.values(), x, tracks);
        write_dense(cpu, &mut permuted_mut(output, CHANNELS_LAST), &|dx: &mut [T]| {
            let cost = dy.values().len().saturating_mul(sliding.taps());
            cpu.for_each_item(dx.chunks_mut(dx.len() / sliding.images()), cost, |image, dx| {
                pool_gradient::route(cpu.isa, &sliding, image, dy.values(), dx)
            })
        })
    })
}

fn each_channel<'a, T>(image: &'a [T], like: &Input, tracks: [Track; 2]) -> Sliding<'a, T> {
    Sliding { image, ..Sliding::new(Arithmetic::Floats, [like.shape()[1]; 3], tracks) }
}
