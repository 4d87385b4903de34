//! Medians, quantiles, histograms and covariances.

use crate::{
    base::{Axes, Bounds, DType, Dims, Order, Precision, Result, Shape, Side, ensure, keepdims},
    blob::Blob,
    context::current,
    expr::{Expr, compose},
};

/// Quantiles, histograms and covariances. `median` and `quantile` remove the reduced [`Axes`] from the shape, unless
/// you wrap the axes in [`keepdims`].
impl<'a> Expr<'a> {
    /// Returns the median along `axes`, or NaN if any element is NaN. For an even count it returns the lower of the two
    /// middle elements, as `torch.median` does. For their mean, as in NumPy, use `quantile(axes, 0.5)`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[7, 1, 3, 9]).median(0).to_vec::<i32>()?, [3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn median(self, axes: impl Into<Axes>) -> Self {
        let axes = axes.into();
        compose("median", [self], |[x]| {
            let (sorted, len, result) = sorted_rows(x, &axes)?;
            Ok(unless_nan(&sorted, len, sorted.clone().slice(1, (len - 1) / 2..=(len - 1) / 2))
                .reshape(result))
        })
    }

    /// Returns the `q`-quantile along `axes` with linear interpolation, as `torch.quantile` does. The result is NaN if
    /// any element is NaN.
    ///
    /// `q` is a number from 0 to 1, or an array of such numbers, whose axes then come first in the result. `q` is
    /// evaluated immediately, and gets no gradient.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[4.0, 0.0, 2.0]);
    /// assert_eq!(x.quantile(0, &[0.25, 1.0]).to_vec::<f64>()?, [1.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn quantile(self, axes: impl Into<Axes>, q: impl Into<Expr<'a>>) -> Self {
        let axes = axes.into();
        compose("quantile", [self, q.into()], |[x, q]| {
            let (dtype, leading) = (x.own_dtype(), q.extents()?);
            dtype.require_float("the operand")?;
            let (sorted, len, result) = sorted_rows(x, &axes)?;
            let shares = match q.0.constant {
                Some(share) if leading.is_empty() => vec![share.to_f64()],
                _ => q.cast(DType::F64).to_vec::<f64>()?,
            };
            for share in &shares {
                ensure!(
                    (0.0..=1.0).contains(share),
                    Argument,
                    "q is {share}, but must be from 0 to 1"
                );
            }
            let ranks = Vec::from_iter(shares.iter().map(|share| share * (len - 1) as f64));
            let ranks = Expr::from(Blob::from_vec([ranks.len()], ranks)?);
            let at = |ranks| {
                Result::Ok(sorted.clone().gather(1, Bounds::Clip, ranks)?.cast(dtype.compute()))
            };
            let (low, high) = (at(ranks.clone().floor())?, at(ranks.clone().ceil())?);
            let weight = (&ranks - ranks.clone().floor()).cast(dtype.compute());
            // Interpolate in two ways, which both have the gradient of a weighted mean. `low + gap * weight` is exact
            // when the two elements are equal. `apart` cannot overflow, so it is used where the gap is not finite.
            let gap = &high - &low;
            let apart = low.clone().mul_or_zero(1 - &weight) + high.mul_or_zero(weight.clone());
            let values = gap.clone().is_finite().select(low + gap * weight, apart).cast(dtype);
            Ok(unless_nan(&sorted, len, values)
                .t()
                .reshape(Shape::of(leading.iter().chain(result.iter()).copied())))
        })
    }

    /// Counts the elements in each bin, as `torch.histogram` does with explicit bin edges. The counts are `i64`.
    ///
    /// `edges` is an ascending vector with one more element than there are bins. Each bin includes its lower edge, and
    /// the last bin also includes its upper edge. NaN and elements outside the edges are not counted.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Expr::from(&[0.0f32, 0.5, 1.0, 7.0]);
    /// assert_eq!(x.histogram(linspace(0f32, 1.0, 3)).to_vec::<i64>()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn histogram(self, edges: impl Into<Expr<'a>>) -> Self {
        compose("histogram", [self, edges.into()], |[x, edges]| {
            let shape = edges.extents()?;
            ensure!(
                shape.len() == 1 && shape[0] >= 2,
                Shape,
                "the edges are {shape}, but must be a vector of 2 or more elements"
            );
            let (x, bins) = (x.flatten(0), shape[0] - 1);
            let ascends = edges.clone().slice(0, 1..).ge(edges.clone().slice(0, ..bins));
            // Slot 0 counts what lies below the bins, and the last slot what lies above.
            let slots = edges.clone().searchsorted(&x, Side::Right);
            let slots = x.eq(edges.index(0, bins)).select(bins, slots);
            Ok(counts(slots, bins + 2)
                .slice(0, 1..=bins)
                .provided(ascends, "the edges must ascend"))
        })
    }

    /// Counts how often each of 0, 1, 2, ... appears in an integer array, as `torch.bincount` does. The counts are
    /// `i64`.
    ///
    /// The result has an entry for every value up to the largest element, and at least `min_len` entries. The largest
    /// element is evaluated immediately. For weighted counts, use [`Expr::scatter_add`].
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[2, 0, 2]).bincount(0)?.to_vec::<i64>()?, [1, 0, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Expr::eval`], and `Argument` for a negative element.
    #[track_caller]
    pub fn bincount(self, min_len: usize) -> Result<Self> {
        current::operation("bincount", || {
            let (count, dtype) = (self.extents()?.count()?, self.own_dtype());
            ensure!(
                dtype.is_integer(),
                DType,
                "the operand is {dtype}, but must have an integer dtype"
            );
            let labels = self.fixed().flatten(0).materialize()?;
            let mut len = min_len;
            if count > 0 {
                let (least, greatest) =
                    (labels.clone().min(0).item()?, labels.clone().max(0).item()?);
                ensure!(least >= 0.0, Argument, "an element is {least}, but none may be negative");
                len = len.max((greatest as usize).saturating_add(1));
            }
            Ok(counts(labels, len))
        })
    }

    /// Computes the covariance matrix, like a batched `torch.cov`. Shape `(.., variables, observations)` gives
    /// `(.., variables, variables)`, and a vector gives its variance. `correction` means the same as in [`Expr::var`].
    /// Its default is 1 in both NumPy and PyTorch.
    ///
    /// ```
    /// # use blobmath::*;
    /// let x = Blob::from_vec([2, 2], vec![0.0, 2.0, 4.0, 0.0])?;
    /// assert_eq!(x.cov(1).to_vec::<f64>()?, [2.0, -4.0, -4.0, 8.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn cov(self, correction: impl Into<f64>) -> Self {
        let correction = correction.into();
        compose("cov", [self], |[x]| {
            let (shape, dtype) = (x.extents()?, x.own_dtype());
            let (variance, last) = (x.clone().var(-1, correction), shape.axis(-1)?);
            if variance.extents()?.is_empty() {
                return Ok(variance);
            }
            // Subtract the first observation, so that a large mean costs no precision.
            let x = x.cast(dtype.compute());
            let x = if shape[last] > 0 { &x - x.clone().slice(-1, ..1).detach() } else { x };
            let centred = &x - x.clone().mean(keepdims(-1));
            let sums = current::with_precision(Precision::F32, || {
                centred.clone().matmul(centred.swap_axes(-1, -2))
            });
            Ok((sums / (shape[last] as f64 - correction).max(0.0)).cast(dtype))
        })
    }
}

/// Gathers and sorts the elements that each result of a reduction over `axes` depends on. Returns a matrix with one
/// sorted row for each result, the length of a row, and the shape of the results.
fn sorted_rows<'a>(x: Expr<'a>, axes: &Axes) -> Result<(Expr<'a>, usize, Shape)> {
    let shape = x.extents()?;
    let (set, result) = axes.reducing(&shape)?;
    let len = set.count_in(&shape);
    ensure!(len > 0, Shape, "x is {shape}, but the reduced axes must not be empty");
    let order: Dims<usize> =
        (0..shape.len()).filter(|&axis| !set.contains(axis)).chain(set.iter()).collect();
    let rows = x.fixed().permute(&order).reshape([result.count()?, len]);
    Ok((rows.sort(1, Order::Ascending), len, result))
}

/// Replaces the `values` of each row that holds a NaN by NaN. Sorting has put any NaN at the end of its row.
fn unless_nan<'a>(sorted: &Expr<'a>, len: usize, values: Expr<'a>) -> Expr<'a> {
    let last = sorted.clone().slice(1, len - 1..);
    if last.own_dtype().is_float() { last.clone().is_nan().select(last, values) } else { values }
}

fn counts(labels: Expr, len: usize) -> Expr {
    Expr::from(0).cast(DType::I64).broadcast([len]).scatter_add(0, labels, 1)
}
