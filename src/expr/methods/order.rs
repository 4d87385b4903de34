//! Sorts, `top_k` and cumulative operations (scans) along an axis.

use crate::{
    base::{DType, Order, Reducer, Result},
    expr::{
        Expr,
        compose::compose,
        op::{ArgSort, Scan, Sort, TopK, scan_in_pairs},
    },
};

macro_rules! scans {
    ($($(#[$doc:meta])* $name:ident: $reducer:ident => $result:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// ```
        /// # use blobmath::*;
        #[doc = concat!("let y = Expr::from(&[2.0, 1.0, 3.0]).", stringify!($name), "(0);")]
        #[doc = concat!("assert_eq!(y.eval()?.to_vec::<f64>()?, ", $result, ");")]
        /// # Ok::<(), Error>(())
        /// ```
        #[track_caller]
        pub fn $name(self, axis: isize) -> Self {
            compose(stringify!($name), [self], |[x]| scan(x, Reducer::$reducer, axis))
        }
    )*};
}

/// Sorts and cumulative operations. Sorts are stable in both directions. NaN sorts as the largest value, and -0 equals 0.
impl Expr<'_> {
    /// Sorts the values along `axis`, as `torch.sort` does. For the indices, use [`Expr::argsort`].
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[2, 3, 1]).sort(0, Order::Ascending).eval()?.to_vec::<i32>()?, [1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn sort(self, axis: isize, order: Order) -> Self {
        compose("sort", [self], |[x]| {
            Ok(Expr::call(Sort { order, axis: x.0.shape.axis(axis)? }, [x]))
        })
    }

    /// Returns the `i64` indices that sort the values along `axis`, as `torch.argsort` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[2, 3, 1]).argsort(0, Order::Ascending).eval()?.to_vec::<i64>()?, [2, 0, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn argsort(self, axis: isize, order: Order) -> Self {
        compose("argsort", [self], |[x]| {
            Ok(Expr::call(ArgSort { order, axis: x.0.shape.axis(axis)? }, [x.fixed()]))
        })
    }

    /// Returns the `k` largest elements along `axis` in descending order, and their `i64` indices, as `torch.topk`
    /// does. Pass both to [`eval_all`](crate::eval_all) to compute them together.
    ///
    /// ```
    /// # use blobmath::*;
    /// let [values, positions] = eval_all(Expr::from(&[5, 9, 1, 9]).top_k(0, 2))?;
    /// assert_eq!((values.to_vec::<i32>()?, positions.to_vec::<i64>()?), (vec![9, 9], vec![1, 3]));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn top_k(self, axis: isize, k: usize) -> [Self; 2] {
        compose("top_k", [self], |[x]| Ok(Expr::call(TopK { k, axis: x.0.shape.axis(axis)? }, [x])))
            .outputs()
    }

    scans! {
        /// Computes the cumulative sum along `axis`, as `torch.cumsum` does. The dtype is the same as for
        /// [`Expr::sum`].
        cumsum: Sum => "[2.0, 3.0, 6.0]";
        /// Computes the cumulative product along `axis`, as `torch.cumprod` does. The dtype is the same as for
        /// [`Expr::prod`].
        cumprod: Prod => "[2.0, 2.0, 6.0]";
        /// Computes the cumulative maximum along `axis`: the values of `torch.cummax`. After a NaN, every result is
        /// NaN.
        cummax: Max => "[2.0, 2.0, 3.0]";
        /// Computes the cumulative minimum along `axis`: the values of `torch.cummin`. After a NaN, every result is
        /// NaN.
        cummin: Min => "[2.0, 1.0, 1.0]";
    }

    /// Computes `log(cumsum(exp(x)))` along `axis` without overflow, as `torch.logcumsumexp` does.
    ///
    /// ```
    /// # use blobmath::*;
    /// let y = Expr::from(&[1000.0, 1000.0]).logcumsumexp(0);
    /// assert_eq!(y.to_vec::<f64>()?, [1000.0, 1000.0 + 2f64.ln()]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn logcumsumexp(self, axis: isize) -> Self {
        compose("logcumsumexp", [self], |[x]| {
            let axis = x.0.shape.axis(axis)?;
            x.own_dtype().require_float("the operand")?;
            scan_in_pairs([x.fixed()], axis, &|[a], [b]| [a.logaddexp(b)]).map(|[sums]| sums)
        })
    }

    /// Computes the differences `x[i + 1] - x[i]` along `axis`, as `torch.diff` does. For bools, the result is true
    /// where neighbours differ.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Expr::from(&[1, 4, 9]).diff(0).eval()?.to_vec::<i32>()?, [3, 5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn diff(self, axis: isize) -> Self {
        compose("diff", [self], |[x]| {
            let extent = x.0.shape[x.0.shape.axis(axis)?];
            let later = x.clone().slice(axis, extent.min(1)..);
            let earlier = x.slice(axis, ..extent.saturating_sub(1));
            Ok(if later.own_dtype() == DType::Bool { later.ne(earlier) } else { later - earlier })
        })
    }
}

fn scan(x: Expr, reducer: Reducer, axis: isize) -> Result<Expr> {
    let (axis, dtype) = (x.0.shape.axis(axis)?, reducer.result_dtype(x.own_dtype()));
    let x = if dtype == x.own_dtype() { x.fixed() } else { x.cast(dtype) };
    Ok(Expr::call(Scan { reducer, axis }, [x]))
}
