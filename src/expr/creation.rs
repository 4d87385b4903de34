//! Constructors for arrays that are defined by a few numbers. They take no memory until they are stored.

use super::{
    Expr, Many, Pad,
    compose::{compose, position_dtype, positions},
    graph::Definition,
    methods::listed,
    op::{Eye, Triangle},
};
use crate::{
    base::{DType, Element, Result, Shape, ensure},
    context::current,
    memory::List,
};

/// Returns a `[rows, columns]` matrix with ones on its main diagonal and zeros elsewhere, like `torch.eye`.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(eye([2, 3], DType::I32).eval()?.to_vec::<i32>()?, [1, 0, 0, 0, 1, 0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn eye(size: [usize; 2], dtype: DType) -> Expr<'static> {
    compose("eye", [], |[]| Ok(Expr::call(Eye { size, dtype }, [])))
}

/// Returns `count` evenly spaced floats from `start` to `stop` inclusive, like `torch.linspace`. They are computed in
/// `f64`.
///
/// ```
/// # use blobmath::*;
/// assert_eq!(linspace(0f32, 1.0, 3).eval()?.to_vec::<f32>()?, [0.0, 0.5, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn linspace<T: Element>(start: T, stop: T, count: usize) -> Expr<'static> {
    let ends = [start, stop].map(|end| end.to_scalar().to_f64());
    compose("linspace", [], |[]| spaced(ends, count, T::DTYPE))
}

fn spaced([start, stop]: [f64; 2], count: usize, dtype: DType) -> Result<Expr<'static>> {
    dtype.require_float("start")?;
    ensure!(
        (stop - start).is_finite(),
        Argument,
        "start and stop are {start:?} and {stop:?}, but must be a finite distance apart"
    );
    let (index, last) = (
        positions(count)?.cast(position_dtype(count)).cast(DType::F64),
        count.saturating_sub(1).max(1) as f64,
    );
    Ok(index.clone().ge(last).select(stop, index * ((stop - start) / last) + start).cast(dtype))
}

/// Builds coordinate grids from an array or a `Vec` of vectors, like NumPy's `meshgrid`.
///
/// The first vector runs along axis 1, the second along axis 0, and each further vector `i` along axis `i`. So `[x, y]`
/// gives grids with a row for each `y` and a column for each `x`.
///
/// ```
/// # use blobmath::*;
/// let [x, y] = meshgrid([&[1, 2, 3][..], &[10, 20]]);
/// assert_eq!((x + y).eval()?.to_vec::<i32>()?, [11, 12, 13, 21, 22, 23]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn meshgrid<'e, M: Many<Item: Into<Expr<'e>>>>(vectors: M) -> M::Of<Expr<'e>> {
    let vectors = listed(vectors);
    match current::operation("meshgrid", || grid(&vectors)) {
        Ok(grids) => M::collect(grids.into_iter()),
        Err(error) => M::collect(std::iter::repeat_n(Expr::failed(error), vectors.len())),
    }
}

fn grid<'e>(vectors: &[Expr<'e>]) -> Result<List<Expr<'e>>> {
    let axis_of = |index: usize| if vectors.len() > 1 && index < 2 { 1 - index } else { index };
    let ones = Shape::of(vectors.iter().map(|_| 1));
    ones.require_rank()?;
    let mut shape = ones.clone();
    for (index, vector) in vectors.iter().enumerate() {
        let own = vector.extents()?;
        ensure!(own.len() == 1, Shape, "array {index} is {own}, but must be a vector");
        shape.0[axis_of(index)] = own[0];
    }
    let spread = |(index, vector): (usize, &Expr<'e>)| {
        let axis = axis_of(index);
        vector.clone().reshape(ones.with_extent(axis, shape[axis])).broadcast(&shape)
    };
    Ok(vectors.iter().enumerate().map(spread).collect())
}

/// Constructors that copy another array's shape and dtype, and triangular and diagonal matrices.
impl<'a> Expr<'a> {
    /// Returns zeros with this array's shape and dtype, like `torch.zeros_like`. This array's elements are not
    /// computed.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[5u8, 6]).zeros_like().eval()?.to_vec::<u8>()?, [0, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn zeros_like(self) -> Self {
        compose("zeros_like", [self], |[x]| Ok(x.full_like(0)))
    }

    /// Returns ones with this array's shape and dtype, like `torch.ones_like`. This array's elements are not computed.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[5u8, 6]).ones_like().eval()?.to_vec::<u8>()?, [1, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn ones_like(self) -> Self {
        compose("ones_like", [self], |[x]| Ok(x.full_like(1)))
    }

    /// Returns `value` broadcast to this array's shape, in its dtype, like `torch.full_like`. This array's elements are
    /// not computed.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[5u8, 6]).full_like(9).eval()?.to_vec::<u8>()?, [9, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn full_like(self, value: impl Into<Expr<'a>>) -> Self {
        compose("full_like", [self, value.into()], |[x, value]| {
            Ok(value.held_as(x.own_dtype()).broadcast(&x.0.shape))
        })
    }

    /// Keeps the lower triangle of each matrix in the last two axes and zeroes the rest, like `torch.tril`.
    ///
    /// The elements on or below diagonal `offset` are kept. A positive offset is above the main diagonal.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.tril(0).eval()?.to_vec::<i32>()?, [1, 0, 0, 4, 5, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn tril(self, offset: isize) -> Self {
        compose("tril", [self], |[x]| x.triangle(offset, false))
    }

    /// Keeps the upper triangle of each matrix, like `torch.triu`: the elements on or above diagonal `offset`. See
    /// [`Expr::tril`].
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.triu(1).eval()?.to_vec::<i32>()?, [0, 2, 3, 0, 0, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn triu(self, offset: isize) -> Self {
        compose("triu", [self], |[x]| x.triangle(offset, true))
    }

    /// Turns each vector along the last axis into a square matrix that has the vector on a diagonal and zeros
    /// elsewhere, like `torch.diag_embed`. A positive offset is above the main diagonal.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2]).reshape([2, 1]).diag_embed(-1).to_vec::<i32>()?, [0, 0, 1, 0, 0, 0, 2, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn diag_embed(self, offset: isize) -> Self {
        compose("diag_embed", [self], |[x]| {
            let (shape, more) = (x.extents()?, offset.unsigned_abs());
            let side = shape[shape.axis(-1)?].saturating_add(more);
            Shape::from([side, side]).count()?;
            let columns = x.fixed().pad(
                -1,
                if offset > 0 { [more, 0] } else { [0, more] },
                Pad::Constant(0.0),
            );
            let at = positions(side)?.cast(position_dtype(2 * side));
            Ok((at.clone().unsqueeze(1) + offset as i64)
                .eq(at)
                .select(columns.clone().unsqueeze(-2), columns.zeros_like().unsqueeze(-2)))
        })
    }

    /// Applies [`Expr::diag_embed`] to a vector, or [`Expr::diagonal`] to a matrix, like `diag` in NumPy and PyTorch.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2]).diag(0).to_vec::<i32>()?, [1, 0, 0, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn diag(self, offset: isize) -> Self {
        compose("diag", [self], |[x]| {
            let shape = x.extents()?;
            ensure!(
                (1..=2).contains(&shape.len()),
                Shape,
                "x is {shape}, but must be a vector or a matrix"
            );
            Ok(if shape.len() == 1 { x.diag_embed(offset) } else { x.diagonal(offset) })
        })
    }

    fn triangle(self, offset: isize, keeps_upper: bool) -> Result<Self> {
        let shape = self.extents()?;
        let [rows, columns] = [shape.axis(-2)?, shape.axis(-1)?].map(|axis| shape[axis] as isize);
        let triangle = Triangle { offset: offset.clamp(-rows, columns), keeps_upper };
        // The kernel's overhead for each matrix equals the decomposition's time for 256 elements, so decompose a large
        // batch of small matrices.
        if rows.saturating_mul(columns) < 256 && shape.count()? > 2048 {
            return Ok(triangle.decompose(&[self])?[0].clone());
        }
        Ok(Expr::call(triangle, [self]))
    }
}
