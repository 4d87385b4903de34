//! Lists of axes, as reductions and other operations take them.

use std::ops::RangeFull;

use super::{Dims, Result, Shape, ensure, shape::dims_from};

/// One axis, a list of axes, or `..` for all axes, like PyTorch's `dim` argument. A negative axis counts from the end.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::zeros([2, 3, 4], DType::F32)?;
/// assert_eq!(x.sum(-1).shape()?, [2, 3]);
/// assert_eq!(x.sum([0, 2]).shape()?, [3]);
/// assert_eq!(x.sum(..).shape()?, []);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Axes {
    /// `None` means all axes.
    listed: Option<Dims<isize>>,
    keeps: bool,
}

/// Makes a reduction keep the reduced axes with size 1, so that its result broadcasts against its input. This is
/// NumPy's `keepdims=True`.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([2, 2], vec![1.0, 3.0, 2.0, 6.0])?;
/// assert_eq!((&x - x.mean(keepdims(1))).eval()?.to_vec::<f64>()?, [-1.0, 1.0, -2.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
pub fn keepdims(axes: impl Into<Axes>) -> Axes {
    Axes { keeps: true, ..axes.into() }
}

impl Axes {
    pub(crate) fn is_all(&self) -> bool {
        self.listed.is_none()
    }

    pub(crate) fn of(&self, shape: &Shape) -> Result<AxisSet> {
        let Some(listed) = &self.listed else { return Ok(AxisSet::of(0..shape.len())) };
        let mut set = AxisSet::default();
        for &axis in listed {
            let axis = shape.axis(axis)?;
            ensure!(
                !set.contains(axis),
                Shape,
                "the axes are {listed:?}, which names an axis of {shape} twice"
            );
            set.0 |= AxisSet::of([axis]).0;
        }
        Ok(set)
    }

    /// Resolves the axes against `shape`. Returns them with the shape that results from reducing along them.
    pub(crate) fn reducing(&self, shape: &Shape) -> Result<(AxisSet, Shape)> {
        let set = self.of(shape)?;
        Ok((set, if self.keeps { set.collapse(shape) } else { set.remove_from(shape) }))
    }
}

#[cfg(feature = "fft")]
impl Axes {
    /// The axes of `shape` in the order in which they were listed.
    pub(crate) fn in_order(&self, shape: &Shape) -> Result<Dims<usize>> {
        let set = self.of(shape)?;
        self.listed.as_ref().map_or_else(
            || Ok(set.iter().collect()),
            |listed| listed.iter().map(|&axis| shape.axis(axis)).collect(),
        )
    }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Axes {
        Axes { listed: None, keeps: false }
    }
}

impl From<&[isize]> for Axes {
    fn from(axes: &[isize]) -> Axes {
        Axes { listed: Some(dims_from(axes)), keeps: false }
    }
}

impl From<isize> for Axes {
    fn from(axis: isize) -> Axes {
        [axis].into()
    }
}

impl<const N: usize> From<[isize; N]> for Axes {
    fn from(axes: [isize; N]) -> Axes {
        axes[..].into()
    }
}

impl From<Vec<isize>> for Axes {
    fn from(axes: Vec<isize>) -> Axes {
        axes[..].into()
    }
}

/// A bit set of axes. It cannot hold an axis beyond the maximum rank: a foreign array that has more axes is refused
/// when it is bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct AxisSet(u32);

impl AxisSet {
    pub fn of(axes: impl IntoIterator<Item = usize>) -> AxisSet {
        AxisSet(axes.into_iter().fold(0, |set, axis| set | 1u32.unbounded_shl(axis as u32)))
    }

    pub fn contains(self, axis: usize) -> bool {
        self.0.unbounded_shr(axis as u32) & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        let sets = std::iter::successors(Some(self.0), |set| Some(set & set.wrapping_sub(1)));
        sets.take_while(|&set| set != 0).map(|set| set.trailing_zeros() as usize)
    }

    /// Returns `shape` with size 1 on each axis in the set.
    pub fn collapse(self, shape: &[usize]) -> Shape {
        Shape::of((0..shape.len()).map(|axis| if self.contains(axis) { 1 } else { shape[axis] }))
    }

    pub fn remove_from(self, shape: &[usize]) -> Shape {
        Shape::of((0..shape.len()).filter(|&axis| !self.contains(axis)).map(|axis| shape[axis]))
    }

    /// The product of the sizes that `shape` has on the axes in the set.
    pub fn count_in(self, shape: &[usize]) -> usize {
        self.iter().map(|axis| shape[axis]).product()
    }
}
