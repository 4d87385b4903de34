//! [`Shape`], and the rules for broadcasting and comparing shapes.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::Deref,
};

use smallvec::SmallVec;

use super::{Error, Result, ensure, error};

pub(crate) const MAX_RANK: usize = 32;
const INLINE_RANK: usize = 6;

/// One value per axis. Up to `INLINE_RANK` values are stored inline, so common ranks do not allocate.
pub(crate) type Dims<T> = SmallVec<[T; INLINE_RANK]>;

/// Like `Dims::from_slice`, but avoids a call to `memcpy`.
#[inline]
pub(crate) fn dims_from<T: Copy + Default>(values: &[T]) -> Dims<T> {
    if values.len() > INLINE_RANK {
        return Dims::from_slice(values);
    }
    let inline = std::array::from_fn(|axis| values.get(axis).copied().unwrap_or_default());
    Dims::from_buf_and_len(inline, values.len())
}

/// The size of each axis, like `torch.Size`. It prints as `(2,3)`, `(5,)`, or `()` for a scalar.
///
/// ```
/// # use blobmath::Shape;
/// let shape = Shape::from([2, 3]);
/// assert_eq!((shape[1], shape.len(), shape.to_string()), (3, 2, "(2,3)".into()));
/// ```
#[derive(Eq)]
pub struct Shape(pub(crate) Dims<usize>);

impl Shape {
    /// Checks an operand of an operation that also has the `t()` of an array above rank 2. That `t()` has flattened a
    /// batch into one matrix, so it is an error if this operand is a batch.
    pub(crate) fn require_no_batch(&self) -> Result<()> {
        ensure!(
            self.len() <= 2,
            Shape,
            "one operand is a batch of {self}, but the other is the `t()` of an array above rank 2, which \
             flattens it into one matrix: to transpose each matrix of a batch, use `swap_axes(-1, -2)`"
        );
        Ok(())
    }

    /// Returns the sizes as an array, or a `Shape` error if the rank is not `N`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let [rows, columns] = Shape::from([2, 3]).dims()?;
    /// assert_eq!((rows, columns), (2, 3));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self[..].try_into().map_err(|_| error!(Shape, "dims: {self} does not have rank {N}"))
    }

    /// The number of elements. Fails if the rank is too high or the count overflows.
    #[inline]
    pub(crate) fn count(&self) -> Result<usize> {
        self.require_rank()?;
        self.count_at_any_rank().ok_or_else(|| error!(Shape, "the size of {self} overflows"))
    }

    #[inline]
    pub(super) fn count_at_any_rank(&self) -> Option<usize> {
        // Zeros count as ones here, so that the product of any subset of the axes cannot overflow either.
        let bound = self.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent.max(1)));
        let bound = bound.filter(|&count| count <= isize::MAX as usize)?;
        Some(if self.contains(&0) { 0 } else { bound })
    }

    /// Checks the rank. Only a foreign array's shape can exceed the limit without [`Shape::count`] having rejected it.
    #[inline]
    pub(crate) fn require_rank(&self) -> Result<()> {
        if self.len() > MAX_RANK { Err(rank_too_high(self.len())) } else { Ok(()) }
    }

    /// Turns the rank-3 shape of a 1-D signal into an image shape with height 1. Other ranks are unchanged.
    pub(crate) fn as_image(&self) -> Shape {
        if let [n, channels, len] = self[..] { [n, channels, 1, len].into() } else { self.clone() }
    }

    /// The height and the width of [`Shape::as_image`].
    pub(crate) fn image_size(&self) -> [usize; 2] {
        [if self.len() == 3 { 1 } else { self[2] }, self[self.len() - 1]]
    }

    /// Flattens the shape to a matrix: the first axis by all other axes. The rank must be 1 or more.
    pub(crate) fn as_matrix(&self) -> [usize; 2] {
        [self[0], self[1..].iter().product()]
    }

    pub(crate) fn without_ones(&self) -> Shape {
        Shape::of(self.iter().copied().filter(|&extent| extent != 1))
    }

    pub(crate) fn without_axis(&self, axis: usize) -> Shape {
        Shape::of(self[..axis].iter().chain(&self[axis + 1..]).copied())
    }

    pub(crate) fn of(extents: impl IntoIterator<Item = usize>) -> Shape {
        Shape(extents.into_iter().collect())
    }

    /// The shape that both broadcast to, by NumPy's rule.
    pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Shape> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut shape = Shape::from(long);
        for (extent, &other) in shape.0.iter_mut().rev().zip(short.iter().rev()) {
            if *extent == 1 {
                *extent = other;
            } else if other != 1 && other != *extent {
                return None;
            }
        }
        Some(shape)
    }

    /// The result shape of a batched matmul, whose leading axes broadcast.
    pub(crate) fn product(a: &Shape, b: &Shape) -> Result<Shape> {
        let (Some((a_batch, &[m, k])), Some((b_batch, &[rows, n]))) =
            (a.split_last_chunk(), b.split_last_chunk())
        else {
            return Err(error!(Shape, "a is {a} and b is {b}, but each must have rank 2 or more"));
        };
        ensure!(k == rows, Shape, "a is {a} and b is {b}, but a's columns must equal b's rows");
        let batch = Shape::broadcast(a_batch, b_batch);
        let mut shape = batch.ok_or_else(|| {
            error!(Shape, "a is {a} and b is {b}, but their leading axes must broadcast")
        })?;
        shape.0.extend([m, n]);
        shape.count()?;
        Ok(shape)
    }

    /// Whether one shape can be made from the other by merging neighbouring axes. Axes of size 1 are ignored.
    #[inline]
    pub(crate) fn agrees_with(&self, other: &Shape) -> bool {
        self == other || {
            let (a, b) = (self.without_ones(), other.without_ones());
            merges_into(&a, &b) || merges_into(&b, &a)
        }
    }

    /// Checks that the shapes of two named operands agree, as [`Shape::agrees_with`] defines it.
    #[inline]
    pub(crate) fn require_agreement(a: (&str, &Shape), b: (&str, &Shape)) -> Result<()> {
        let ((a, first), (b, second)) = (a, b);
        if first.agrees_with(second) {
            return Ok(());
        }
        let same_count = first.count().ok() == second.count().ok();
        let hint = if same_count { ": use `reshape`" } else { "" };
        Err(error!(
            Shape,
            "{a} is {first} and {b} is {second}, but one must be the other with neighbouring axes merged{hint}"
        ))
    }
}

#[cold]
pub(crate) fn rank_too_high(rank: usize) -> Error {
    error!(Shape, "the rank is {rank}, but the limit is {MAX_RANK}")
}

fn merges_into(fine: &[usize], coarse: &[usize]) -> bool {
    // Bit i of `reached` is set if the coarse axes so far can be made from exactly the first i fine axes. Several bits
    // can be set, because a run of axes that contains a 0 may end anywhere.
    let mut reached = 1u64;
    for &wanted in coarse {
        let starts = std::mem::take(&mut reached);
        for start in (0..fine.len()).filter(|start| starts.unbounded_shr(*start as u32) & 1 == 1) {
            let mut product = 1usize;
            for (axis, &extent) in fine.iter().enumerate().skip(start) {
                product = product.saturating_mul(extent);
                reached |= u64::from(product == wanted).unbounded_shl(axis as u32 + 1);
            }
        }
    }
    reached.unbounded_shr(fine.len() as u32) & 1 == 1
}

impl Clone for Shape {
    #[inline]
    fn clone(&self) -> Self {
        // `SmallVec::clone` goes element by element.
        Shape::from(&self[..])
    }
}

impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Shape) -> bool {
        // Comparing the slices directly would call `memcmp`.
        self.len() == other.len() && self.iter().zip(other.iter()).all(|(a, b)| a == b)
    }
}

impl Hash for Shape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let extents: Vec<String> = self.iter().map(usize::to_string).collect();
        f.pad(&format!("({}{})", extents.join(","), if self.len() == 1 { "," } else { "" }))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> PartialEq<[usize; N]> for Shape {
    #[inline]
    fn eq(&self, other: &[usize; N]) -> bool {
        self.len() == N && (0..N).all(|axis| self[axis] == other[axis])
    }
}

impl<const N: usize> PartialEq<[usize; N]> for &Shape {
    #[inline]
    fn eq(&self, other: &[usize; N]) -> bool {
        **self == *other
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    #[inline]
    fn from(extents: [usize; N]) -> Self {
        Shape::from(&extents[..])
    }
}

impl From<&[usize]> for Shape {
    #[inline]
    fn from(extents: &[usize]) -> Self {
        Shape(dims_from(extents))
    }
}

impl From<Vec<usize>> for Shape {
    fn from(extents: Vec<usize>) -> Self {
        Shape::from(&extents[..])
    }
}

impl From<&Shape> for Shape {
    #[inline]
    fn from(shape: &Shape) -> Self {
        shape.clone()
    }
}
