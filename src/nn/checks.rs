//! Input checks and error reporting that the layers share.

use crate::{Blob, DType, Expr, Result, Shape, base::ensure, compose, memory::List};

/// Casts a 16-bit parameter to `f32` if that is the dtype of the layer's input. The planner then reads it without a copy.
pub fn widened(parameter: &Blob, input: DType) -> Expr<'_> {
    let own = parameter.dtype();
    if own != input && own.compute() == input { parameter.cast(input) } else { parameter.expr() }
}

pub fn require_width(x: &Expr, width: usize) -> Result<()> {
    let shape = x.shape()?;
    ensure!(
        shape.last() == Some(&width),
        Shape,
        "x is {shape}, but the size of its last axis must be {width}"
    );
    Ok(())
}

/// Reshapes a vector with one element per channel so that it broadcasts over an input of shape `x`.
pub fn per_channel<'a>(vector: Expr<'a>, x: &Shape) -> Result<Expr<'a>> {
    let channels = vector.shape()?.iter().product();
    ensure!(
        x.get(1) == Some(&channels),
        Shape,
        "x is {x}, but its number of channels (axis 1) must be {channels}"
    );
    Ok(vector.reshape(shape_of((1..x.len()).map(|axis| if axis == 1 { channels } else { 1 }))))
}

pub fn shape_of(extents: impl Iterator<Item = usize>) -> Shape {
    extents.collect::<List<_>>()[..].into()
}

/// Like [`compose`], for the layer that owns `weight`. If the model has named the layer, an error starts with that
/// name.
#[track_caller]
#[inline]
pub fn in_layer<'a, const N: usize>(
    name: &'static str,
    weight: &Blob,
    args: [Expr<'a>; N],
    rule: impl FnOnce([Expr<'a>; N]) -> Result<Expr<'a>>,
) -> Expr<'a> {
    let (is_earlier_error, y) = (args.iter().any(Expr::is_error), compose(name, args, rule));
    if y.is_error() && !is_earlier_error { named_after(weight, y) } else { y }
}

#[cold]
fn named_after<'a>(weight: &Blob, error: Expr<'a>) -> Expr<'a> {
    match weight.view().parameter_name().as_ref().and_then(|name| name.rsplit_once('.')) {
        Some((layer, _)) => error.failed_in(layer),
        None => error,
    }
}
