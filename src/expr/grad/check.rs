//! Checks gradients against finite differences.

use crate::{
    base::{DType, Error, ErrorKind, Result, ensure},
    blob::{AsView, Blob},
    context::current,
    expr::{Expr, Tracked, compose::positions, eval_all},
};

/// The relative step. It is near the cube root of `f64`'s epsilon, where a central difference is most accurate.
const STEP: f64 = 4e-6;
const RELATIVE: f64 = 1e-5;
const ABSOLUTE: f64 = 1e-7;

/// Checks the gradients of `loss` against central finite differences, like `torch.autograd.gradcheck`.
///
/// Every element of every input is checked. The error names the first element whose gradient differs by more than a
/// relative 10⁻⁵, plus 10⁻⁷ times the larger of 1 and the loss's magnitude.
///
/// `loss` receives the inputs as `f64`, and is evaluated twice for each element, always with the same random numbers.
/// Keep the inputs small, and away from points where the loss is not differentiable.
///
/// ```
/// # use blobmath::*;
/// let x = Blob::from_vec([2], vec![0.5f32, 2.0])?;
/// check_grad([&x], |[x]| x.clone().exp().with_grad([&x], |dy| [dy * x.clone().exp()]).sum(..))?;
/// let wrong = check_grad([&x], |[x]| x.clone().exp().with_grad([&x], |dy| [dy]).sum(..));
/// assert!(wrong.unwrap_err().to_string().contains("element 0 of input 0"));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn check_grad<'e, const N: usize>(
    inputs: [&(impl AsView + ?Sized); N],
    mut loss: impl FnMut([Expr<'e>; N]) -> Expr<'e>,
) -> Result<()> {
    let mut check = || {
        let copies = eval_all(inputs.map(|input| Expr::from(input).cast(DType::F64)))?;
        let (points, random) = (copies.map(Expr::from), current::rng_state()?);
        let mut at = |points: [Expr<'e>; N]| current::set_rng_state(random).map(|()| loss(points));
        let value = at(points.clone())?;
        // Mark any running statistics as found. This is not a training step, so they are deliberately left unchanged.
        Tracked::in_loss(&value)?;
        let gradients = eval_all(points.each_ref().map(|point| value.grad(point)))?;
        let noise = ABSOLUTE * value.item()?.abs().max(1.0);
        for (input, gradient) in gradients.iter().enumerate() {
            let (point, shape) = (&points[input], gradient.shape());
            let values = Blob::to_vec::<f64>(&point.clone().eval()?)?;
            for (element, &found) in gradient.to_vec::<f64>()?.iter().enumerate() {
                let step = STEP * values[element].abs().max(1.0);
                let is_moved = positions(values.len())?.reshape(shape).eq(element);
                let mut moved = |by: f64| {
                    let mut points = points.clone();
                    points[input] = is_moved.clone().select(point + by, point).eval()?.into();
                    at(points)?.item()
                };
                let numerical = (moved(step)? - moved(-step)?) / (2.0 * step);
                ensure!(
                    (found - numerical).abs() <= RELATIVE * numerical.abs() + noise,
                    Argument,
                    "element {element} of input {input} has the gradient {found}, but the finite difference is {numerical}"
                );
            }
        }
        Ok(())
    };
    let caller = std::panic::Location::caller();
    check().map_err(|error: Error| {
        let context = match error.kind() {
            ErrorKind::DType => {
                "check_grad casts its inputs to f64, so every layer and operation of the loss must take f64"
            }
            _ => "check_grad",
        };
        error.during(context).at(caller)
    })
}
