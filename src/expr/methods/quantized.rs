//! The steps that read the panels of a quantised matrix. `Quantized` is their public face.

use crate::{
    base::{DType, Encoding, Result, Shape, ensure},
    expr::{Expr, compose, graph::Operation},
};

impl<'a> Expr<'a> {
    /// `x` times the transpose of the matrix of so many rows, of which these are the panels.
    pub(crate) fn applied_to(self, encoding: Encoding, rows: usize, x: Self) -> Result<Self> {
        let (shape, dtype, terms) = (x.extents()?, x.own_dtype(), self.terms(encoding));
        ensure!(
            shape.last() == Some(&terms),
            Shape,
            "x is {shape}, but its last extent must be {terms}"
        );
        ensure!(
            dtype.compute() == DType::F32,
            DType,
            "x is {dtype}, but must be f32, f16 or bf16: use `cast`"
        );
        let shape = shape.with_extent(shape.len() - 1, rows);
        let keeping = |it: Self, dtype| if it.own_dtype() == dtype { it } else { it.cast(dtype) };
        Ok(keeping(
            Expr::node(Operation::Linear(encoding), [keeping(x, DType::F32), self], shape),
            dtype,
        ))
    }

    /// The row of each id, along a new last axis.
    pub(crate) fn dequantized(self, encoding: Encoding, rows: usize, ids: Self) -> Self {
        compose("dequantize", [self, ids], |[panels, ids]| {
            let (picks, terms) = (ids.extents()?, panels.terms(encoding));
            let (operation, index) =
                (Operation::Dequantize(encoding, rows), ids.into_indices()?.flatten(0));
            let taken = Expr::node(operation, [panels, index], [picks.count()?, terms].into());
            Ok(taken.reshape(Shape::of(picks.iter().copied().chain([terms]))))
        })
    }

    fn terms(&self, encoding: Encoding) -> usize {
        self.0.shape[1] * encoding.block_len()
    }
}
