//! Integer matrix products, and the operations that read the packed matrix of a `Quantized` or of prepared weights.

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
    /// Multiplies `i8` or `u8` matrices exactly, giving `i32` sums that wrap on overflow. The batch axes broadcast.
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
            let (batch, k) = (&shape[..shape.len() - 2], a.0.shape[a.0.shape.len() - 1]);
            let is_unsigned = [&a, &b].map(|it| it.own_dtype() == DType::U8);
            let signed = |name: &str, operand: Self| {
                let (dtype, own) = (operand.own_dtype(), operand.extents()?);
                let shape = Shape::of(batch.iter().chain(&own[own.len() - 2..]).copied());
                ensure!(
                    matches!(dtype, DType::I8 | DType::U8),
                    DType,
                    "{name} is {dtype}, but must be i8 or u8: use `cast`"
                );
                Ok(match dtype {
                    DType::U8 => (operand.cast(DType::I16) - 128).cast(DType::I8).broadcast(shape),
                    _ => operand.broadcast(shape),
                })
            };
            let (a, b) = (signed("a", a)?, signed("b", b)?);
            if k == 0 {
                return Ok(Expr::from(0).cast(DType::I32).broadcast(shape));
            }
            // 128 was subtracted from each `u8` operand to make it signed. Correct for that by adding 128 times the
            // other operand's sums over K.
            let sums = |operand: &Self, axis| operand.clone().sum(keepdims(axis)).cast(DType::I32);
            let mut product = Expr::call(IntMatmul, [a.clone(), b.clone()]);
            if is_unsigned[0] {
                product = product + sums(&b, -2) * 128;
            }
            if is_unsigned[1] {
                let lowered = if is_unsigned[0] { (k as i32).wrapping_mul(128) } else { 0 };
                product = product + (sums(&a, -1) + lowered) * 128;
            }
            Ok(product)
        })
    }

    /// Multiplies `self` by the transpose of the packed matrix.
    pub(crate) fn times_packed(self, matrix: &'a PackedMatrix) -> Result<Self> {
        self.through_f32(|x| Expr::call(operation(matrix), [x, matrix.panels.expr()]))
    }

    /// Looks up the packed matrix's row for each id in `self`. The rows lie along a new last axis.
    pub(crate) fn rows_of_packed(self, matrix: &'a PackedMatrix) -> Result<Self> {
        let shape = Shape::of(self.extents()?.iter().copied().chain([matrix.shape[1]]));
        let args = [matrix.panels.expr(), self.into_indices()?.flatten(0)];
        Ok(Expr::call(Dequantize(operation(matrix)), args).reshape(shape))
    }

    /// Convolves `self` with `weights`, and uses their packed copy if they have been prepared.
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

    /// Looks up `ids` in this embedding table if it is a prepared weight. Otherwise returns `None`.
    pub(super) fn prepared_rows(&self, ids: &Self) -> Option<Result<Self>> {
        let frozen = frozen(&self.0, false).filter(|frozen| frozen.shape.len() == 2)?;
        let (matrix, count) = (&frozen.matrix, frozen.shape[0]);
        let rows = || match ids.extents()?.count()? / 2 > count {
            // Decoding a row takes several times as long as copying it. So with far more ids than rows, decode the
            // whole table once and gather from that.
            true => positions(count)?.rows_of_packed(matrix)?.gather(0, Bounds::Check, ids.clone()),
            false => ids.clone().rows_of_packed(matrix),
        };
        Some(rows().map(|rows| rows.with_dtype(self.own_dtype())))
    }

    /// Casts `self` to `f32`, applies `step`, and casts the result back to the original dtype.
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

/// Builds the matrix product of `a` and `b`. If `b` is the transpose of prepared weights, it uses their packed copy.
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
    Linear { encoding: matrix.encoding, rows: matrix.shape[0], depth: matrix.shape[1] }
}

/// Returns the prepared weights if `link` is the whole of them, possibly cast to `f32`. With `is_transposed`, `link`
/// must be their transpose instead.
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
