//! Operations whose output shape depends on the data, and which are therefore evaluated eagerly.

use crate::{
    base::{Bounds, DType, Dims, Layout, Order, Result, Shape, ensure, error},
    blob::Blob,
    context::Caller,
    context::current,
    expr::{Expr, assign::eval_all, concat},
};

/// The results of [`Expr::unique_all`]. Every field except `values` is `i64`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct elements, in ascending order.
    pub values: Blob,
    /// The row-major index at which each distinct value first appears in the input.
    pub indices: Blob,
    /// For each input element, its index in `values`. This has the shape of the input.
    pub inverse: Blob,
    /// How often each distinct value appears in the input.
    pub counts: Blob,
}

/// Operations whose output shape depends on the data. Each one evaluates a mask or counts immediately, so it can fail
/// as [`Expr::eval`] does. On a GPU it waits for the device.
impl<'a> Expr<'a> {
    /// Returns the indices of the nonzero elements in row-major order, as `torch.nonzero` does. The result is `i64`,
    /// with shape `(count, rank)`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.gt(4).nonzero()?.to_vec::<i64>()?, [1, 1, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn nonzero(self) -> Result<Blob> {
        current::operation("nonzero", || {
            let shape = self.extents()?;
            indices_of(self.truth().eval_as("nonzero")?.as_slice()?, &shape)
        })
    }

    /// Selects the elements or slices where the bool `mask` is true, as NumPy's `x[mask]` does. The mask has the shape
    /// of the leading axes of `self`, and the result merges those axes into one. Only the mask is evaluated
    /// immediately, so gradients still reach `self`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.clone().masked_select(m.gt(4))?.to_vec::<i32>()?, [5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn masked_select(self, mask: impl Into<Expr<'a>>) -> Result<Self> {
        let mask = mask.into();
        current::operation("masked_select", || self.compress(mask))
    }

    /// Repeats slice `i` along `axis` `counts[i]` times, as `torch.repeat_interleave` does with a vector of counts.
    /// Only the counts are evaluated immediately, so gradients still reach `self`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[7, 8, 9]).repeat_each(0, &[2, 0, 1])?.to_vec::<i32>()?, [7, 7, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn repeat_each(self, axis: isize, counts: impl Into<Expr<'a>>) -> Result<Self> {
        let counts = counts.into();
        current::operation("repeat_each", || self.repeated(axis, counts))
    }

    /// Returns the distinct elements as an ascending vector, as `numpy.unique` does. All NaNs count as one value, and
    /// so do -0 and 0.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[3, 1, 3]).unique()?.to_vec::<i32>()?, [1, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn unique(self) -> Result<Blob> {
        current::operation("unique", || {
            let sorted = self.flatten(0).sort(0, Order::Ascending).eval_as("unique")?;
            sorted.expr().compress(starts_of_runs(sorted.expr())?)?.eval_as("unique")
        })
    }

    /// Like [`Expr::unique`], but also returns where and how often each value appears, as `numpy.unique_all` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let Unique { inverse, counts, .. } = Expr::from(&[3, 1, 3]).unique_all()?;
    /// assert_eq!((inverse.to_vec::<i64>()?, counts.to_vec::<i64>()?), (vec![1, 0, 1], vec![1, 2]));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn unique_all(self) -> Result<Unique> {
        current::operation("unique_all", || {
            let (shape, flat) = (self.extents()?, self.flatten(0));
            let order = flat.clone().argsort(0, Order::Ascending);
            let sorted = flat.gather(0, Bounds::Clip, order.clone())?;
            let [is_first, sorted, order] =
                eval_all([starts_of_runs(sorted.clone())?, sorted, order])?;
            let firsts = flat_indices_of(is_first.as_slice()?)?;
            let len = Expr::from(order.len()).cast(DType::I64).reshape([1]);
            let [values, indices, inverse, counts] = eval_all([
                sorted.take(0, &firsts),
                order.take(0, &firsts),
                order.scatter(0, &order, is_first.cumsum(0) - 1).reshape(shape),
                concat(0, [firsts.expr(), len]).diff(0),
            ])?;
            Ok(Unique { values, indices, inverse, counts })
        })
    }

    fn compress(self, mask: Self) -> Result<Self> {
        let (shape, leading, dtype) = (self.extents()?, mask.extents()?, mask.own_dtype());
        ensure!(dtype == DType::Bool, DType, "the mask is {dtype}, but must be bool");
        ensure!(
            shape.starts_with(&leading),
            Shape,
            "the array is {shape} and the mask is {leading}, but the mask must have the shape of the array's leading axes"
        );
        let name = Caller::operation("masked_select");
        let kept = flat_indices_of(mask.eval_as(name)?.as_slice()?)?;
        let rows = Shape::from(&shape[leading.len()..]).with_axis(0, leading.count()?);
        self.reshape(rows).gather(0, Bounds::Clip, kept.into())
    }

    fn repeated(self, axis: isize, counts: Self) -> Result<Self> {
        let (shape, given, dtype) = (self.extents()?, counts.extents()?, counts.own_dtype());
        let axis = shape.axis(axis)?;
        ensure!(dtype.is_integer(), DType, "the counts are {dtype}, but must be integers");
        ensure!(
            given == [shape[axis]],
            Shape,
            "the counts are {given}, but axis {axis} of {shape} needs one count for each slice"
        );
        let counts = counts.cast(DType::I64).eval_as("repeat_each")?;
        let add = |total: i64, &count: &i64| total.checked_add(count).filter(|_| count >= 0);
        let total = counts.as_slice::<i64>()?.iter().try_fold(0, add);
        let total =
            total.ok_or_else(|| error!(Argument, "a count is negative, or their sum overflows"))?;
        let mut sources = Blob::unwritten([total as usize].into(), DType::I64)?;
        let mut rest = sources.as_mut_slice::<i64>()?;
        for (source, &count) in (0..).zip(counts.as_slice::<i64>()?) {
            // Most counts are small, and the exit branch of a `count`-long loop would be mispredicted. So write four
            // entries, and let the next slices overwrite the extra ones.
            match rest.first_chunk_mut::<4>().filter(|_| count <= 4) {
                Some(four) => *four = [source; 4],
                None => rest[..count as usize].fill(source),
            }
            rest = &mut rest[count as usize..];
        }
        self.gather(axis, Bounds::Clip, sources.into())
    }
}

/// Whether each element of a sorted vector differs from the one before.
fn starts_of_runs(sorted: Expr) -> Result<Expr> {
    let Some(last) = sorted.extents()?[0].checked_sub(1) else { return Ok(sorted.truth()) };
    let earlier = sorted.clone().slice(0, ..last);
    let differs = sorted.slice(0, 1..).ne(&earlier) & !earlier.is_nan();
    Ok(concat(0, [Expr::from(true).reshape([1]), differs]))
}

/// The indices at which `mask` is true, as a vector.
fn flat_indices_of(mask: &[bool]) -> Result<Blob> {
    let mut indices = indices_of(mask, &[mask.len()].into())?;
    indices.set_layout(&Layout::vector(indices.len()));
    Ok(indices)
}

fn indices_of(mask: &[bool], shape: &Shape) -> Result<Blob> {
    let (count, rank) = (count_true(mask), shape.len());
    let mut blob = Blob::unwritten([count, rank].into(), DType::I64)?;
    let Some((&width, outer)) = shape.split_last().filter(|_| count > 0) else { return Ok(blob) };
    let (mut rest, mut index) = (blob.as_mut_slice::<i64>()?, Dims::from_elem(0, outer.len()));
    for row in mask.chunks(width) {
        let own = rest
            .split_off_mut(..count_true(row) * rank)
            .expect("the blob has a row for every true element");
        for (axis, &at) in index.iter().enumerate() {
            own.iter_mut().skip(axis).step_by(rank).for_each(|to| *to = at as i64);
        }
        // Write every column index, but advance only where the mask is true. A branch here would be mispredicted.
        let mut next = rank - 1;
        for (column, &holds) in (0..).zip(row) {
            let Some(to) = own.get_mut(next) else { break };
            *to = column;
            next += rank * usize::from(holds);
        }
        for (at, &extent) in index.iter_mut().zip(outer).rev() {
            *at = if *at + 1 < extent { *at + 1 } else { 0 };
            if *at > 0 {
                break;
            }
        }
    }
    Ok(blob)
}

/// Counts the true elements. Each chunk is summed in `u8`, so that one SIMD instruction adds sixteen or more elements.
fn count_true(mask: &[bool]) -> usize {
    let in_a_byte = |part: &[bool]| part.iter().map(|&holds| u8::from(holds)).sum::<u8>();
    mask.chunks(192).map(|part| usize::from(in_a_byte(part))).sum()
}
