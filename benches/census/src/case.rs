//! A benchmark case: an operation with a dtype, a layout, a size and a kind of data, all sampled from a seed.

use std::fmt;

use blobmath::DType;
use fastrand::Rng;

use crate::operations::Operation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Dense,
    /// The last two axes are swapped in memory.
    Transposed,
    /// Every other element along this axis.
    Stepped(usize),
    /// The second operand has size 1 along this axis.
    Broadcast(usize),
    /// The last axis has a size from 2 to 7.
    Short,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Tiny,
    Cached,
    Large,
}

impl Size {
    pub fn name(self) -> &'static str {
        ["tiny", "in cache", "beyond it"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Random,
    Sorted,
    Constant,
    Subnormal,
}

/// The meaning of a case's `dims`.
#[derive(Clone, Copy, PartialEq)]
pub enum Geometry {
    /// The array's shape. The fields are its lowest and highest rank.
    Array(usize, usize),
    /// `[m, k, n]`
    Product,
    /// `[batch, m, k, n]`
    Products,
    /// `[images, channels, height, width]`, or `[batch, heads, length, width]`, with heavy work on each element.
    Images,
}

pub struct Case<'a> {
    pub operation: &'a Operation,
    pub dtype: DType,
    pub layout: Layout,
    pub size: Size,
    pub data: Data,
    pub dims: Vec<usize>,
    pub axis: usize,
    /// A small parameter for the operation, from 1 to 10 and at most the size of `axis`.
    pub k: usize,
    pub seed: u64,
}

impl<'a> Case<'a> {
    /// Generates case `number`. The operations are taken round-robin, so that all are covered. Everything else is
    /// sampled.
    pub fn draw(operations: &'a [Operation], seed: u64, number: u64) -> Case<'a> {
        let operation = &operations[number as usize % operations.len()];
        let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(number).u64(..));
        let dtype = operation.dtypes[rng.usize(..operation.dtypes.len())];
        let size = [Size::Tiny, Size::Cached, Size::Large][rng.usize(..3)];
        let kinds = [Data::Random, Data::Sorted, Data::Constant, Data::Subnormal];
        let data = kinds[rng.usize(..if dtype.is_float() { 4 } else { 3 })];
        let rank = match operation.geometry {
            Geometry::Array(least, most) => rng.usize(least..=most),
            Geometry::Product => 3,
            Geometry::Products | Geometry::Images => 4,
        };
        let mut layouts = vec![Layout::Dense, Layout::Stepped(rng.usize(..rank))];
        if rank > 1 {
            layouts.extend([Layout::Transposed, Layout::Short]);
            layouts.extend(operation.broadcasts().then(|| Layout::Broadcast(rng.usize(..rank))));
        }
        let layout = layouts[rng.usize(..layouts.len())];
        let dims = draw_dims(&mut rng, operation, (dtype, size, layout), rank);
        let axis = rng.usize(..rank);
        let k = rng.usize(1..=dims[axis].min(10));
        Case { operation, dtype, layout, size, data, dims, axis, k, seed: rng.u64(..) }
    }

    /// Returns the size of `axis`.
    pub fn n(&self) -> usize {
        self.dims[self.axis]
    }
}

/// Samples an element count log-uniformly, and splits it at random among the axes.
fn draw_dims(
    rng: &mut Rng,
    operation: &Operation,
    case: (DType, Size, Layout),
    rank: usize,
) -> Vec<usize> {
    let (dtype, size, layout) = case;
    let width = f64::from(dtype.size().ilog2());
    // The range of the element count, as base-2 logarithms. For matrix products it counts multiply-adds instead, and
    // the loop below keeps each matrix within 2²² elements.
    let [low, high] = match (operation.geometry, size) {
        (Geometry::Array(..), Size::Tiny) => [4.0, 8.0],
        (Geometry::Array(..), Size::Cached) => [15.0 - width, 20.0 - width],
        (Geometry::Array(..), Size::Large) => [24.0 - width, 24.5 - width],
        (_, Size::Tiny) => [6.0, 10.0],
        (Geometry::Images, Size::Cached) => [13.0, 17.0],
        (Geometry::Images, Size::Large) => [20.0, 22.0],
        (_, Size::Cached) => [17.0, 23.0],
        (_, Size::Large) => [25.0, 28.0],
    };
    let mut bits = low + rng.f64() * (high - low)
        - if size == Size::Tiny { 0.0 } else { operation.growth.log2() };
    let short = (layout == Layout::Short).then(|| rng.usize(2..=7));
    bits -= short.map_or(0.0, |extent| (extent as f64).log2());
    loop {
        let weights: Vec<f64> =
            (usize::from(short.is_some())..rank).map(|_| 0.15 + rng.f64()).collect();
        let extent =
            |weight: &f64| (bits * weight / weights.iter().sum::<f64>()).exp2().max(2.0) as usize;
        let mut dims: Vec<usize> = weights.iter().map(extent).chain(short).collect();
        // In real programs, about half of all shapes have round sizes.
        if rng.bool() {
            dims.iter_mut().filter(|it| **it > 32).for_each(|it| *it = (*it + 8) / 16 * 16);
        }
        let multiply_adds: usize = dims.iter().product();
        let is_product = matches!(operation.geometry, Geometry::Product | Geometry::Products);
        if !is_product || dims[rank - 3..].iter().all(|extent| multiply_adds / extent <= 1 << 22) {
            return dims;
        }
        bits -= 0.1;
    }
}

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let dims: Vec<_> = self.dims.iter().map(usize::to_string).collect();
        let kinds = format!("{:?} {:?}", self.layout, self.data).to_lowercase();
        write!(f, "{} {} {} {kinds}", self.operation.name, self.dtype, dims.join("x"))?;
        if self.operation.takes_an_axis() {
            write!(f, ", axis {}", self.axis)?;
        }
        write!(f, ", {}", self.size.name())
    }
}
