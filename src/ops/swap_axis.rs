//! `SwapAxis`, a layer in the style of MXNet that copies an array with two axes swapped.

use std::{fmt, str::FromStr};

use super::elementwise::{A, Formula, OLD};
use crate::{
    base::{DType, Error, Result, Shape, ensure, error},
    blob::{AsView, AsViewMut, View, ViewMut},
    context::with_session,
    table::Op,
};

/// A layer that copies its input with two axes swapped, like MXNet's `SwapAxis`. It takes any rank and dtype.
///
/// Its text form, for parsing and printing, is `dim1=0, dim2=2`. A missing key defaults to 0.
///
/// ```
/// # use blobmath::*;
/// let layer: SwapAxis = "dim2=-1".parse()?;
/// let x = Blob::from_vec([2, 1, 2], vec![1, 2, 3, 4])?;
/// let mut y = Blob::zeros(layer.infer_shape(x.shape())?, x.dtype())?;
/// layer.forward(WriteMode::Overwrite, &x, &mut y)?;
/// assert_eq!(y.as_slice::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SwapAxis {
    dim1: isize,
    dim2: isize,
}

/// How a layer writes its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WriteMode {
    /// Checks the operands, and writes nothing.
    Skip,
    /// Replaces the contents of the output.
    Overwrite,
    /// Adds to the contents of the output.
    Add,
}

impl SwapAxis {
    /// Creates a layer that swaps axes `dim1` and `dim2`. A negative axis counts from the end. If the axes are equal,
    /// the layer only copies.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(SwapAxis::new(0, -1).to_string(), "dim1=0, dim2=-1");
    /// ```
    pub fn new(dim1: isize, dim2: isize) -> Self {
        SwapAxis { dim1, dim2 }
    }

    /// The shape of the output for an input of this shape.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(SwapAxis::new(0, 2).infer_shape(&[2, 3, 4])?, [4, 3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn infer_shape(&self, input: &[usize]) -> Result<Shape> {
        let mut shape = Shape::from(input);
        let (a, b) = shape
            .count()
            .and_then(|_| self.axes(&shape))
            .map_err(|error| error.during("SwapAxis"))?;
        if a != b {
            shape.0.swap(a, b);
        }
        Ok(shape)
    }

    /// Writes `x`, with the axes exchanged, to `y`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (x, mut y) = (View::from_slice([2, 2], &[1, 2, 3, 4])?, [0; 4]);
    /// SwapAxis::new(0, 1).forward(WriteMode::Overwrite, x, &mut y)?;
    /// assert_eq!(y, [1, 3, 2, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn forward(
        &self,
        mode: WriteMode,
        x: impl AsView,
        y: &mut (impl AsViewMut + ?Sized),
    ) -> Result<()> {
        self.exchange(
            "SwapAxis::forward",
            mode,
            ("x, swapped,", x.as_view()),
            ("y", y.as_view_mut()),
        )
    }

    /// Computes the input's gradient `dx` from the output's gradient `dy`, by swapping the same two axes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (dy, mut dx) = (View::from_slice([2, 2], &[1, 2, 3, 4])?, [10; 4]);
    /// SwapAxis::new(0, 1).backward(WriteMode::Add, dy, &mut dx)?;
    /// assert_eq!(dx, [11, 13, 12, 14]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn backward(
        &self,
        mode: WriteMode,
        dy: impl AsView,
        dx: &mut (impl AsViewMut + ?Sized),
    ) -> Result<()> {
        self.exchange(
            "SwapAxis::backward",
            mode,
            ("dy, swapped,", dy.as_view()),
            ("dx", dx.as_view_mut()),
        )
    }

    fn axes(&self, shape: &Shape) -> Result<(usize, usize)> {
        // A scalar counts as a vector here, so that equal axes copy at every rank.
        if shape.is_empty() && [self.dim1, self.dim2].iter().all(|axis| (-1..=0).contains(axis)) {
            return Ok((0, 0));
        }
        Ok((shape.axis(self.dim1)?, shape.axis(self.dim2)?))
    }

    #[track_caller]
    fn exchange(
        &self,
        name: &'static str,
        mode: WriteMode,
        (from_name, from): (&str, View),
        (to_name, to): (&str, ViewMut),
    ) -> Result<()> {
        with_session(name, |session| {
            let (a, b) = self.axes(from.shape())?;
            let from = if a == b { from } else { from.swap_axes(a as isize, b as isize)? };
            Shape::require_agreement((from_name, from.shape()), (to_name, to.shape()))?;
            DType::require_same((from_name, from.dtype()), (to_name, to.dtype()))?;
            let formula = match mode {
                WriteMode::Skip => return Ok(()),
                WriteMode::Overwrite => Formula(Op::Copy, &[A], &[]),
                WriteMode::Add => Formula(Op::Add, &[A, OLD], &[]),
            };
            formula.run_loosely(session, &[from], &mut { to })
        })
    }
}

impl FromStr for SwapAxis {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut axes = [None; 2];
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let malformed = || {
                error!(
                    Argument,
                    "SwapAxis: {setting:?} must be a key, `=` and a whole number, as in \"dim1=0, dim2=2\""
                )
            };
            let (key, value) = setting.split_once('=').ok_or_else(malformed)?;
            let key = key.trim();
            let slot = ["dim1", "dim2"].iter().position(|&known| known == key);
            let slot = slot.ok_or_else(|| {
                error!(Argument, "SwapAxis: the key is {key:?}, but must be dim1 or dim2")
            })?;
            let earlier = axes[slot].replace(value.trim().parse().map_err(|_| malformed())?);
            ensure!(earlier.is_none(), Argument, "SwapAxis: {text:?} gives {key} twice");
        }
        Ok(SwapAxis::new(axes[0].unwrap_or(0), axes[1].unwrap_or(0)))
    }
}

impl fmt::Display for SwapAxis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "dim1={}, dim2={}", self.dim1, self.dim2)
    }
}
