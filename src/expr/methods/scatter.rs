//! Advanced indexing and reducing scatters, built from the basic gathers and scatters in `index`.

use super::listed;
use crate::{
    base::{Bounds, DType, Order, Reducer, Result, Shape, Side, ensure, error},
    expr::{
        Expr,
        compose::{compose, positions},
        concat,
        op::scan_in_pairs,
    },
    memory::List,
};

/// Indexing by several arrays or by a mask, and scatters that reduce.
impl<'a> Expr<'a> {
    /// Indexes each of the leading axes with its own index array, as `x[i, j]` does in NumPy and PyTorch. The index
    /// arrays broadcast together, and their shape replaces the indexed axes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 7, 1, 1).reshape([2, 3]);
    /// assert_eq!(m.take_at([&[0, 1], &[2, 0]]).to_vec::<i32>()?, [3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn take_at(self, indices: impl IntoIterator<Item: Into<Expr<'a>>>) -> Self {
        let indices = listed(indices);
        compose("take_at", [self], |[x]| {
            let [rows, picks] = as_rows(x, indices)?;
            rows.gather(0, Bounds::Clip, picks)
        })
    }

    /// Returns a copy of `self` after `x[i, j] = values`, as `Tensor.index_put` does. `values` broadcasts to the shape
    /// that [`Expr::take_at`] would return. If several values go to one element, the last one wins.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = range(1, 5, 1, 1).reshape([2, 2]);
    /// assert_eq!(m.scatter_at([&[0, 1], &[1, 0]], 0).to_vec::<i32>()?, [1, 0, 0, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_at(
        self,
        indices: impl IntoIterator<Item: Into<Expr<'a>>>,
        values: impl Into<Expr<'a>>,
    ) -> Self {
        let indices = listed(indices);
        compose("scatter_at", [self, values.into()], |[x, values]| {
            scatter_at(x, indices, values, |x, index, values| x.scatter(0, index, values))
        })
    }

    /// Like [`Expr::scatter_at`], but adds the values to the existing elements, as `Tensor.index_put` does with
    /// `accumulate=True`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let confusion = Blob::zeros([2, 2], DType::I32)?;
    /// let (labels, predictions) = (&[0, 1, 1], &[0, 0, 0]);
    /// assert_eq!(confusion.scatter_add_at([labels, predictions], 1).to_vec::<i32>()?, [1, 0, 2, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_add_at(
        self,
        indices: impl IntoIterator<Item: Into<Expr<'a>>>,
        values: impl Into<Expr<'a>>,
    ) -> Self {
        let indices = listed(indices);
        compose("scatter_add_at", [self, values.into()], |[x, values]| {
            scatter_at(x, indices, values, |x, index, values| x.scatter_add(0, index, values))
        })
    }

    /// Returns a copy of `self` in which the elements of `source` fill the positions where `mask` is true, as
    /// `Tensor.masked_scatter` does. Both are taken in row-major order. The mask and `self` broadcast together.
    /// `source` needs at least as many elements as the mask selects.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[1, 2, 3]);
    /// assert_eq!(x.masked_scatter(&[true, false, true], &[8, 9]).to_vec::<i32>()?, [8, 2, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn masked_scatter(self, mask: impl Into<Expr<'a>>, source: impl Into<Expr<'a>>) -> Self {
        compose("masked_scatter", [self, mask.into(), source.into()], |[x, mask, source]| {
            let shape = mask.clone().select(&x, &x).extents()?;
            let (mask, source) = (mask.broadcast(&shape).flatten(0), source.flatten(0));
            let len = source.extents()?[0];
            let source =
                if len == 0 { source.sum(0).cast(x.own_dtype()).unsqueeze(0) } else { source };
            let values = source.gather(0, Bounds::Clip, mask.clone().cumsum(0) - 1)?;
            let fits = mask.clone().sum(0).le(len);
            let mask = mask.provided(fits, "the source has fewer elements than the mask selects");
            Ok(mask.reshape(&shape).select(values.reshape(&shape), x))
        })
    }

    /// Like [`Expr::scatter`], but reduces all the values that go to one element, as `torch.scatter_reduce` does. The
    /// reducer is `Sum`, `Mean`, `Prod`, `Max` or `Min`. With `include_self`, the existing element takes part in the
    /// reduction. An element that receives no value stays unchanged.
    ///
    /// The mean of integers is rounded down, as in PyTorch.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (nodes, messages) = (Blob::zeros([3], DType::F64)?, &[1.0, 3.0, 5.0]);
    /// let means = nodes.scatter_reduce(0, &[0, 0, 2], messages, Reducer::Mean, false);
    /// assert_eq!(means.to_vec::<f64>()?, [2.0, 0.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn scatter_reduce(
        self,
        axis: isize,
        index: impl Into<Expr<'a>>,
        values: impl Into<Expr<'a>>,
        reducer: Reducer,
        include_self: bool,
    ) -> Self {
        compose("scatter_reduce", [self, index.into(), values.into()], |[x, index, values]| {
            // This checks the operands as a plain scatter would.
            let dtype = x.clone().scatter(axis, &index, &values).dtype()?;
            let (x, values) = (x.held_as(dtype), values.held_as(dtype));
            scatter_reduce([x, index, values], axis, reducer, include_self)
        })
    }

    /// Looks up rows of the embedding table `self` and reduces each bag of rows, as `F.embedding_bag` does, with any
    /// reducer that [`Expr::scatter_reduce`] takes. The result has shape `(bags, width)`. Bag `i` is the part of the vector
    /// `index` from `offsets[i]` up to the next offset. An empty bag gives zeros.
    ///
    /// If all bags have the same length, use [`Expr::take`] and a reduction.
    ///
    /// ```
    /// # use blobmath::*;
    /// let table = Blob::from_vec([3, 1], vec![1.0, 2.0, 4.0])?;
    /// let bags = table.embedding_bag(&[0, 2, 1], &[0, 2], Reducer::Mean);
    /// assert_eq!(bags.to_vec::<f64>()?, [2.5, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn embedding_bag(
        self,
        index: impl Into<Expr<'a>>,
        offsets: impl Into<Expr<'a>>,
        reducer: Reducer,
    ) -> Self {
        compose("embedding_bag", [self, index.into(), offsets.into()], |[table, index, offsets]| {
            let (shapes, dtype) =
                ([&table, &index, &offsets].map(|it| &it.0.shape), table.own_dtype());
            let [&[_, width], &[len], &[bags]] = shapes.map(|it| &it[..]) else {
                let [table, index, offsets] = shapes;
                return Err(error!(
                    Shape,
                    "the table is {table}, the index {index} and the offsets {offsets}, but they must be a matrix and two vectors"
                ));
            };
            let offsets = offsets.checked_below(len + 1)?;
            let starts_at_zero = offsets.clone().slice(0, ..bags.min(1)).eq(0);
            let is_ordered = concat(0, [starts_at_zero, offsets.clone().diff(0).ge(0)]);
            let offsets =
                offsets.provided(is_ordered, "the offsets must start at 0, and must not decrease");
            let bag = offsets.searchsorted(positions(len)?, Side::Right) - 1;
            let zeros = Expr::from(0).cast(dtype).broadcast([bags, width]);
            Ok(zeros.scatter_reduce(
                0,
                bag.unsqueeze(1),
                table.take(0, index),
                reducer,
                reducer == Reducer::Sum,
            ))
        })
    }
}

/// Merges the indexed axes of `x` into one. Returns the reshaped array, and the bounds-checked indices into the merged
/// axis.
fn as_rows<'a>(x: Expr<'a>, indices: List<Expr<'a>>) -> Result<[Expr<'a>; 2]> {
    let (shape, count) = (x.extents()?, indices.len());
    ensure!(
        (1..=shape.len()).contains(&count),
        Shape,
        "there are {count} index arrays, but {shape} takes from 1 to {}",
        shape.len()
    );
    let mut picks = Expr::from(0);
    for (index, &extent) in indices.into_iter().zip(shape.iter()) {
        picks = picks * extent + index.checked_below(extent)?;
    }
    let rows = Shape::from(&shape[count..]).with_axis(0, shape[..count].iter().product());
    Ok([x.reshape(rows), picks])
}

fn scatter_at<'a>(
    x: Expr<'a>,
    indices: List<Expr<'a>>,
    values: Expr<'a>,
    scatter: fn(Expr<'a>, Expr<'a>, Expr<'a>) -> Expr<'a>,
) -> Result<Expr<'a>> {
    let shape = x.extents()?;
    let [rows, picks] = as_rows(x, indices)?;
    let (table, listed) = (rows.extents()?, picks.extents()?);
    let count = listed.count()?;
    let values = values.broadcast(Shape::of(listed.iter().chain(&table[1..]).copied()));
    let column = Shape::of(table.iter().map(|_| 1)).with_extent(0, count);
    Ok(scatter(rows, picks.reshape(column), values.reshape(table.with_extent(0, count)))
        .reshape(shape))
}

fn scatter_reduce<'a>(
    [x, index, values]: [Expr<'a>; 3],
    axis: isize,
    reducer: Reducer,
    include_self: bool,
) -> Result<Expr<'a>> {
    let (shape, picks, dtype) = (x.extents()?, index.extents()?, x.own_dtype());
    let along = shape.axis(axis)?;
    let without_own =
        |start| if include_self { x.clone() } else { x.clone().scatter(axis, &index, start) };
    // Reverses the sort order of any dtype without overflow, so that a minimum can be computed as a maximum.
    let reversed = |it: Expr<'a>| if dtype.is_float() { -it } else { !it };
    Ok(match reducer {
        Reducer::Sum => without_own(Expr::from(0)).scatter_add(axis, &index, values),
        Reducer::Mean => {
            let sums = without_own(Expr::from(0)).scatter_add(axis, &index, values);
            let counts = Expr::from(i64::from(include_self))
                .cast(DType::I64)
                .broadcast(picks.with_extent(along, shape[along]));
            let counts = counts.scatter_add(axis, &index, 1).maximum(1);
            match dtype.is_float() {
                true => (sums.cast(dtype.compute()) / counts.cast(dtype.compute())).cast(dtype),
                false => {
                    sums.cast(dtype.widest()).floor_divide(counts.cast(dtype.widest())).cast(dtype)
                }
            }
        }
        Reducer::Prod => {
            // After sorting by index, the values for one element are adjacent. Scatter their running products: the last
            // one wins, and it is the full product.
            let selected = shape.with_extent(along, picks[along]);
            let order = index.clone().argsort(axis, Order::Ascending);
            let sorted = |it: Expr<'a>| it.gather_along(along, Bounds::Clip, order.clone());
            let places = sorted(index.clone().checked_below(shape[along])?)?;
            let parts = [places.clone().broadcast(&selected), sorted(values.broadcast(&selected))?];
            let [_, products] =
                scan_in_pairs(parts, along, &|[place, product], [next, factor]| {
                    [next.clone(), place.eq(next).select(product * &factor, factor)]
                })?;
            without_own(Expr::from(1)) * x.clone().ones_like().scatter(axis, places, products)
        }
        Reducer::Max | Reducer::Min => {
            let turned = |it| if reducer == Reducer::Min { reversed(it) } else { it };
            // Without `include_self`, each target element needs a neutral starting value. An integer starts as one of
            // the values that go to it, which avoids needing the dtype's lowest value. A float starts as an infinity,
            // which takes none of the gradient.
            let start = if dtype.is_float() {
                turned(Expr::from(f64::NEG_INFINITY))
            } else {
                values.clone()
            };
            turned(turned(without_own(start)).scatter_max(axis, &index, turned(values)))
        }
        _ => {
            return Err(error!(
                Argument,
                "the reducer is {reducer:?}, but must give a value, not a position"
            ));
        }
    })
}
