//! Holds gradients to finite differences.

use crate::{
    base::{DType, Result, ensure},
    blob::{AsView, Blob},
    context::current,
    expr::{Expr, Tracked, compose::positions, eval_all},
};

/// Near the cube root of `f64`'s precision, where a central difference is most accurate.
const STEP: f64 = 4e-6;
const RELATIVE: f64 = 1e-5;
const ABSOLUTE: f64 = 1e-7;

/// Checks the gradient of `loss` for each element of each input against a central difference, and
/// names the first that differs by more than one part in 10⁵, plus 10⁻⁷ of the loss or of 1.
///
/// `loss` gets the inputs as `f64`, and is evaluated twice for each element, always with the same
/// random numbers. Keep the inputs small, and away from kinks.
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
        // This is no step of training, so running statistics are meant to stay.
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
                let slope = (moved(step)? - moved(-step)?) / (2.0 * step);
                ensure!(
                    (found - slope).abs() <= RELATIVE * slope.abs() + noise,
                    Argument,
                    "element {element} of input {input} has the gradient {found}, but the slope is {slope}"
                );
            }
        }
        Ok(())
    };
    let caller = std::panic::Location::caller();
    check().map_err(|error: crate::base::Error| error.during("check_grad").at(caller))
}
