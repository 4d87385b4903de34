//! Finding values among sorted ones.

use crate::{
    base::{Bounds, Order, Result, Side, ensure},
    expr::{
        Expr,
        compose::compose,
        graph::{Definition, Typing},
        op::Search,
    },
};

/// Searching.
impl<'a> Expr<'a> {
    /// For each of `values`, the `i64` position at which it would go into this ascending vector. NaN
    /// is the greatest.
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

    /// Whether each element equals one of `candidates`, which may have any shape.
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
    ensure!(shape.len() == 1, Shape, "the sorted array is {shape}, but must be a vector");
    let dtype = sorted.0.result.unify(values.0.result)?.dtype();
    // Scalars are compared as numbers, which their operand's dtype need not hold.
    if shape[0] == 0 || [&sorted, &values].iter().any(|it| matches!(it.0.result, Typing::Loose(_)))
    {
        return Ok(Search { side }.decompose(&[sorted, values])?[0].clone());
    }
    let args = [sorted, values]
        .map(|it| if dtype == dtype.compute() { it } else { it.cast(dtype.compute()) });
    Ok(Expr::call(Search { side }, args))
}
