//! Weight initialisation, as in `torch.nn.init`.
//!
//! A weight has the shape `(outputs, inputs, ..)`. Its fan-in is the product of the sizes of all axes but the first,
//! and its fan-out is the product of all but the second. The usual `gain` is 1 for a linear layer, √2 before a ReLU,
//! and 5/3 before tanh. To fill a weight with a constant, use [`assign`]. To sample from a given distribution, use
//! [`sample_uniform`] or [`sample_gaussian`].

use std::f64::consts::SQRT_2;

use crate::{
    Blob, DType, Result, assign, base::ensure, current, dot, sample_gaussian, sample_uniform,
    update,
};

/// Chooses whether Kaiming initialisation divides the variance by the fan-in or by the fan-out, like PyTorch's `mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fan {
    /// The fan-in, which preserves the magnitude of the activations in the forward pass.
    In,
    /// The fan-out, which preserves the magnitude of the gradients in the backward pass.
    Out,
}

/// Fills `weight` from a uniform distribution with variance `2 gain² / (fan-in + fan-out)`, like PyTorch's
/// `xavier_uniform_`.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut w = Blob::zeros([64, 36], DType::F32)?;
/// init::xavier_uniform(1.0, &mut w)?;
/// assert!(w.abs().max(..).item()? <= 0.245);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn xavier_uniform(gain: f64, weight: &mut Blob) -> Result<()> {
    current::operation("xavier_uniform", || uniform(deviation(gain, None, weight)?, weight))
}

/// Fills `weight` from a normal distribution with variance `2 gain² / (fan-in + fan-out)`, like PyTorch's
/// `xavier_normal_`.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut w = Blob::zeros([64, 36], DType::F32)?;
/// init::xavier_normal(1.0, &mut w)?;
/// assert!((w.var(.., 0).item()? - 0.02).abs() < 0.005);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn xavier_normal(gain: f64, weight: &mut Blob) -> Result<()> {
    current::operation("xavier_normal", || {
        sample_gaussian(0, deviation(gain, None, weight)?, weight)
    })
}

/// Fills `weight` from a uniform distribution with variance `2 / fan`, like PyTorch's `kaiming_uniform_` for a ReLU.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut w = Blob::zeros([64, 36], DType::F32)?;
/// init::kaiming_uniform(init::Fan::In, &mut w)?;
/// assert!(w.abs().max(..).item()? <= 0.409);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn kaiming_uniform(fan: Fan, weight: &mut Blob) -> Result<()> {
    current::operation("kaiming_uniform", || uniform(deviation(SQRT_2, Some(fan), weight)?, weight))
}

/// Fills `weight` from a normal distribution with variance `2 / fan`, like PyTorch's `kaiming_normal_` for a ReLU.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut w = Blob::zeros([64, 36], DType::F32)?;
/// init::kaiming_normal(init::Fan::Out, &mut w)?;
/// assert!((w.var(.., 0).item()? - 2.0 / 64.0).abs() < 0.008);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn kaiming_normal(fan: Fan, weight: &mut Blob) -> Result<()> {
    current::operation("kaiming_normal", || {
        sample_gaussian(0, deviation(SQRT_2, Some(fan), weight)?, weight)
    })
}

/// Fills `weight` from a truncated normal distribution, like PyTorch's `trunc_normal_`. Values outside `bounds` are
/// resampled. As in PyTorch, the bounds are absolute values, not multiples of `std`. At least 1% of the distribution
/// must lie between them.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut w = Blob::zeros([64, 36], DType::F32)?;
/// init::trunc_normal(0.0, 0.02, [-0.04, 0.04], &mut w)?;
/// assert!(w.abs().max(..).item()? <= 0.04);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn trunc_normal(mean: f64, std: f64, bounds: [f64; 2], weight: &mut Blob) -> Result<()> {
    current::operation("trunc_normal", || {
        weight.dtype().require_float("the weight")?;
        let [below, above] = bounds.map(|bound| libm::erf((bound - mean) / std / SQRT_2) / 2.0);
        ensure!(
            std > 0.0 && above - below >= 0.01,
            Argument,
            "the bounds are {bounds:?}, but must contain at least 1% of a normal distribution with mean {mean} and std {std}"
        );
        let (mut kept, mut fresh) =
            (Blob::full(weight.shape(), f64::NAN)?, Blob::empty(weight.shape(), DType::F64)?);
        while kept.is_nan().any(..).item_as()? {
            sample_gaussian(mean, std, &mut fresh)?;
            update(&mut kept, |kept| {
                (kept.clone().is_nan() & fresh.ge(bounds[0]) & fresh.le(bounds[1]))
                    .select(&fresh, kept)
            })?;
        }
        let dtype = weight.dtype();
        assign(weight, kept.cast(dtype))
    })
}

/// Fills `weight` with a random orthogonal matrix times `gain`, like PyTorch's `orthogonal_`. The rows are orthonormal,
/// or the columns if there are fewer columns than rows. A weight above rank 2 is treated as a matrix with one row for
/// each output.
///
/// ```
/// # use blobmath::{nn::*, *};
/// let mut w = Blob::zeros([64, 36], DType::F32)?;
/// init::orthogonal(1.0, &mut w)?;
/// assert!((w.t().matmul(&w) - eye([36, 36], DType::F32)).abs().max(..).item()? < 1e-5);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn orthogonal(gain: f64, weight: &mut Blob) -> Result<()> {
    current::operation("orthogonal", || {
        deviation(gain, None, weight)?;
        let (shape, dtype) = (weight.shape().clone(), weight.dtype());
        let [rows, columns] = [shape[0], shape[1..].iter().product()];
        let mut basis = Blob::empty([rows.min(columns), rows.max(columns)], DType::F64)?;
        sample_gaussian(0, 1, &mut basis)?;
        // Gram-Schmidt, with two projections per row. The second removes the components along earlier rows that
        // rounding left behind.
        for row in 0..rows.min(columns) {
            let earlier = basis.slice(0, ..row)?;
            let rest = (0..2).fold(basis.index(0, row)?.expr(), |rest, _| {
                &rest - dot(dot(&earlier, &rest), &earlier)
            });
            let unit = (&rest / rest.clone().norm(.., 2)).eval()?;
            assign(&mut basis.view_mut().index(0, row)?, &unit)?;
        }
        let matrix = if rows > columns { basis.t() } else { basis.view() };
        assign(weight, (matrix.expr().reshape(shape) * gain).cast(dtype))
    })
}

/// Returns `gain / sqrt(fan)`. If `fan` is `None`, it uses the mean of the fan-in and the fan-out.
fn deviation(gain: f64, fan: Option<Fan>, weight: &Blob) -> Result<f64> {
    let shape = weight.shape();
    weight.dtype().require_float("the weight")?;
    ensure!(shape.len() >= 2, Shape, "the weight is {shape}, but must be (outputs, inputs, ..)");
    ensure!(
        gain >= 0.0 && gain.is_finite(),
        Argument,
        "the gain is {gain}, but must be finite and not negative"
    );
    let [fan_out, fan_in] = [0, 1]
        .map(|axis| shape[2..].iter().fold(shape[axis] as f64, |fan, &extent| fan * extent as f64));
    let fan = match fan {
        Some(Fan::In) => fan_in,
        Some(Fan::Out) => fan_out,
        None => (fan_in + fan_out) / 2.0,
    };
    Ok(gain / fan.max(1.0).sqrt())
}

fn uniform(deviation: f64, weight: &mut Blob) -> Result<()> {
    let bound = deviation * 3f64.sqrt();
    sample_uniform(-bound, bound, weight)
}
