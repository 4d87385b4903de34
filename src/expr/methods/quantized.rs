//! Products of integers, and the steps that read a packed matrix. `Quantized` and prepared weights hold those.

use crate::{
    base::{Bounds, DType, Result, Shape, ensure, keepdims},
    blob::{Frozen, PackedMatrix},
    context::{Caller, current::with_precision},
    expr::{
        Expr, compose,
        compose::positions,
        graph::{Builder, Kind, Link, Operation, Typing},
        op::{Convolve, Dequantize, IntMatmul, Linear, QuantizedConvolve},
    },
    table::Op,
};

impl<'a> Expr<'a> {
    /// The exact matrix product of `i8` or `u8` operands, as `i32`s that wrap. Leading axes broadcast.
    ///
    /// ```
    /// # use blobmath::*;
    /// let (a, b) = (Blob::full([2, 3], 255u8)?, Blob::full([3, 1], -128i8)?);
    /// assert_eq!(a.expr().int_matmul(&b).eval()?.to_vec::<i32>()?, [-97_920; 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn int_matmul(self, other: impl Into<Expr<'a>>) -> Self {
        compose("int_matmul", [self, other.into()], |[a, b]| {
            let shape = Shape::product(&a.extents()?, &b.extents()?)?;
            let (batch, terms) = (&shape[..shape.len() - 2], a.0.shape[a.0.shape.len() - 1]);
            let is_unsigned = [&a, &b].map(|it| it.own_dtype() == DType::U8);
            let signed = |name: &str, factor: Self| {
                let (dtype, own) = (factor.own_dtype(), factor.extents()?);
                let shape = Shape::of(batch.iter().chain(&own[own.len() - 2..]).copied());
                ensure!(
                    matches!(dtype, DType::I8 | DType::U8),
                    DType,
                    "{name} is {dtype}, but must be i8 or u8: use `cast`"
                );
                Ok(match dtype {
                    DType::U8 => (factor.cast(DType::I16) - 128).cast(DType::I8).broadcast(shape),
                    _ => factor.broadcast(shape),
                })
            };
            let (a, b) = (signed("a", a)?, signed("b", b)?);
            if terms == 0 {
                return Ok(Expr::from(0).cast(DType::I32).broadcast(shape));
            }
            // An unsigned factor has been lowered by 128, which the sums of the other one make up for.
            let sums = |factor: &Self, axis| factor.clone().sum(keepdims(axis)).cast(DType::I32);
            let mut product = Expr::call(IntMatmul, [a.clone(), b.clone()]);
            if is_unsigned[0] {
                product = product + sums(&b, -2) * 128;
            }
            if is_unsigned[1] {
                let lowered = if is_unsigned[0] { (terms as i32).wrapping_mul(128) } else { 0 };
                product = product + (sums(&a, -1) + lowered) * 128;
            }
            Ok(product)
        })
    }

    /// `self` times the transpose of the matrix.
    pub(crate) fn times_packed(self, matrix: &'a PackedMatrix) -> Result<Self> {
        self.through_f32(|x| Expr::call(operation(matrix), [x, matrix.panels.expr()]))
    }

    /// The matrix's row for each of these ids, along a new last axis.
    pub(crate) fn rows_of_packed(self, matrix: &'a PackedMatrix) -> Result<Self> {
        let shape = Shape::of(self.extents()?.iter().copied().chain([matrix.shape[1]]));
        let args = [matrix.panels.expr(), self.into_indices()?.flatten(0)];
        Ok(Expr::call(Dequantize(operation(matrix)), args).reshape(shape))
    }

    /// The convolution with these weights, by their packed form if they have been prepared.
    pub(super) fn convolved(self, weights: Self, convolve: Convolve) -> Result<Self> {
        let frozen = frozen(&weights.0, false).filter(|_| convolve.groups == 1);
        match frozen.filter(|_| self.0.result == weights.0.result) {
            Some(frozen) => in_precision_of(frozen, || {
                let (weights, panels) = (operation(&frozen.matrix), frozen.matrix.panels.expr());
                let panels = panels.unsqueeze(2).unsqueeze(3);
                self.through_f32(|x| {
                    Expr::call(QuantizedConvolve { convolve, weights }, [x, panels])
                })
            }),
            None => Ok(Expr::call(convolve, [self, weights])),
        }
    }

    /// Rows of this table, if it has been prepared.
    pub(super) fn prepared_rows(&self, ids: &Self) -> Option<Result<Self>> {
        let frozen = frozen(&self.0, false).filter(|frozen| frozen.shape.len() == 2)?;
        let (matrix, count) = (&frozen.matrix, frozen.shape[0]);
        let rows = || match ids.extents()?.count()? / 2 > count {
            // Decoding a row takes several times as long as copying it, so a small table is decoded once.
            true => positions(count)?.rows_of_packed(matrix)?.gather(0, Bounds::Check, ids.clone()),
            false => ids.clone().rows_of_packed(matrix),
        };
        Some(rows().map(|rows| rows.with_dtype(self.own_dtype())))
    }

    /// Runs a step that takes and gives `f32`s, and keeps this dtype.
    fn through_f32(self, step: impl FnOnce(Self) -> Self) -> Result<Self> {
        let dtype = self.extents().map(|_| self.own_dtype())?;
        ensure!(
            dtype.compute() == DType::F32,
            DType,
            "x is {dtype}, but must be f32, f16 or bf16: use `cast`"
        );
        Ok(step(self.with_dtype(DType::F32)).with_dtype(dtype))
    }

    pub(crate) fn with_dtype(self, dtype: DType) -> Self {
        if self.0.result == Typing::Fixed(dtype) { self } else { self.cast(dtype) }
    }
}

/// The matrix product, by the packed form of `b` if that is the transpose of prepared weights.
#[inline]
pub fn product<'a>(builder: Builder, [a, b]: [Link<'a>; 2]) -> Result<Link<'a>> {
    let fits = |frozen: &&Frozen| {
        a.result == b.result && a.shape.last() == Some(&frozen.matrix.shape[1]) && !a.is_flattened
    };
    match frozen(&b, true).filter(fits) {
        Some(frozen) => {
            let _scope = builder.0.enter("matmul");
            in_precision_of(frozen, || Expr(a).times_packed(&frozen.matrix)).map(|it| it.0)
        }
        None => builder.dot([a, b]),
    }
}

fn operation(matrix: &PackedMatrix) -> Linear {
    Linear { encoding: matrix.encoding, rows: matrix.shape[0], terms: matrix.shape[1] }
}

/// The prepared weights that `link` is all of, perhaps widened to `f32`. They may be asked for `is_transposed`.
#[inline]
fn frozen<'a>(mut link: &Link<'a>, mut is_transposed: bool) -> Option<&'a Frozen> {
    loop {
        match &link.kind {
            Kind::View(view) => return view.frozen(is_transposed),
            Kind::Apply(Operation::Swap(a, b)) if link.shape.len() == 2 && a != b => {
                is_transposed = !is_transposed
            }
            Kind::Apply(Operation::Map(Op::Cast(DType::F32))) => {}
            _ => return None,
        }
        link = link.arg(0);
    }
}

/// Builds a step in the precision that the weights were prepared in, unless `with_precision` names another.
fn in_precision_of<R>(frozen: &Frozen, build: impl FnOnce() -> R) -> R {
    match Caller::here().precision.or(frozen.precision) {
        Some(precision) => with_precision(precision, build),
        None => build(),
    }
}
