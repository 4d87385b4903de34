//! The steps that read the panels of a quantised matrix. `Quantized` is their public face.

use crate::{
    base::{DType, Encoding, Result, Shape, ensure},
    expr::{
        Expr, compose,
        op::{Dequantize, Linear},
    },
};

impl<'a> Expr<'a> {
    /// `x` times the transpose of the matrix of so many rows, of which these are the panels.
    pub(crate) fn applied_to(self, encoding: Encoding, rows: usize, x: Self) -> Result<Self> {
        let dtype = x.extents().map(|_| x.own_dtype())?;
        ensure!(
            dtype.compute() == DType::F32,
            DType,
            "x is {dtype}, but must be f32, f16 or bf16: use `cast`"
        );
        let keeping = |it: Self, dtype| if it.own_dtype() == dtype { it } else { it.cast(dtype) };
        Ok(keeping(Expr::call(Linear { encoding, rows }, [keeping(x, DType::F32), self]), dtype))
    }

    /// The row of each id, along a new last axis.
    pub(crate) fn dequantized(self, encoding: Encoding, rows: usize, ids: Self) -> Self {
        compose("dequantize", [self, ids], |[panels, ids]| {
            let (picks, matrix) = (ids.extents()?, Linear { encoding, rows });
            let terms = matrix.terms(&panels.0.shape)?;
            let taken = Expr::call(Dequantize(matrix), [panels, ids.into_indices()?.flatten(0)]);
            Ok(taken.reshape(Shape::of(picks.iter().copied().chain([terms]))))
        })
    }
}
