//! Binary search in sorted arrays: `searchsorted` and `isin`.

use crate::{
    base::{Bounds, Order, Result, Side, ensure},
    expr::{
        Expr,
        compose::compose,
        graph::Typing,
        op::{Search, bisect},
    },
};

/// Searching.
impl<'a> Expr<'a> {
    /// Finds the `i64` index at which each of `values` would be inserted into the ascending vector `self`, as
    /// `torch.searchsorted` does. NaN counts as the largest value. If `self` has leading axes, each of its rows is
    /// searched for the matching row of `values`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 3, 3, 7]).searchsorted(&[3, 9], Side::Left).eval()?.to_vec::<i64>()?, [1, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn searchsorted(self, values: impl Into<Expr<'a>>, side: Side) -> Self {
        compose("searchsorted", [self, values.into()], |[sorted, values]| {
            search(sorted, values, side)
        })
    }

    /// Tests whether each element equals any element of `candidates`, as `torch.isin` does. `candidates` may have any
    /// shape.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 2, 3]).isin(&[3, 1]).eval()?.to_vec::<bool>()?, [true, false, true]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn isin(self, candidates: impl Into<Expr<'a>>) -> Self {
        compose("isin", [self, candidates.into()], |[x, candidates]| {
            x.0.result.unify(candidates.0.result)?;
            match candidates.0.shape.count()? {
                0 => return Ok(Expr::from(false).fixed().broadcast(&x.0.shape)),
                1 => return Ok(x.eq(candidates.reshape([]))),
                _ => {}
            }
            let sorted = candidates.flatten(0).sort(0, Order::Ascending);
            let places = search(sorted.clone(), x.clone(), Side::Left)?;
            Ok(sorted.gather(0, Bounds::Clip, places)?.eq(x))
        })
    }
}

fn search<'a>(sorted: Expr<'a>, values: Expr<'a>, side: Side) -> Result<Expr<'a>> {
    let shape = sorted.extents()?;
    let (last, given) = (shape.axis(-1)?, values.extents()?);
    ensure!(
        last == 0 || given.len() == shape.len() && given[..last] == shape[..last],
        Shape,
        "the sorted array is {shape} and the values are {given}, but they may differ only along the last axis"
    );
    let dtype = sorted.0.result.unify(values.0.result)?.dtype();
    // A bare scalar also goes to `bisect`: it is compared by value, and may not fit the other operand's dtype.
    if last > 0
        || shape[0] == 0
        || [&sorted, &values].iter().any(|it| matches!(it.0.result, Typing::Loose(_)))
    {
        return bisect(sorted, values, side);
    }
    let args = [sorted, values]
        .map(|it| if dtype == dtype.compute() { it } else { it.cast(dtype.compute()) });
    Ok(Expr::call(Search { side }, args))
}
