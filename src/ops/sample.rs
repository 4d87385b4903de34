//! Random sampling, with the context's random number generator.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use half::{bf16, f16};

use crate::{
    base::{DType, Result, Scalar, Shape, ensure},
    blob::{AsViewMut, Blob, ViewMut, launch},
    context::{Device, Session, with_session},
    expr::{
        Arguments, assign_to,
        op::{Distribution, Random},
    },
    memory::Access,
    table::Spec,
};

/// Fills the float array `a` with uniform samples in `low..high`, as `Tensor.uniform_` does. `high` is excluded.
///
/// The bounds are first rounded to the dtype. If they are then equal, every element gets that value. As with every
/// sampler, an element depends only on the seed, the generator's position and the element's row-major index. Each call
/// advances the generator's position.
///
/// ```
/// # use blobmath::*;
/// let mut a = [0.0f32; 100];
/// sample_uniform(-1, 1, &mut a)?;
/// assert!(a.iter().all(|x| (-1.0..1.0).contains(x)));
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_uniform(
    low: impl Into<f64>,
    high: impl Into<f64>,
    a: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let bounds = [low.into(), high.into()];
    sample("sample_uniform", a.as_view_mut(), &|dtype, _| uniform(bounds, dtype))
}

/// Fills the float array `a` with samples from a normal distribution, as `Tensor.normal_` does.
///
/// ```
/// # use blobmath::*;
/// let mut a = Blob::zeros([10_000], DType::F32)?;
/// sample_gaussian(5, 0.1, &mut a)?;
/// assert!((asum(&a)? - 5.0).abs() < 0.01);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_gaussian(
    mean: impl Into<f64>,
    std: impl Into<f64>,
    a: &mut (impl AsViewMut + ?Sized),
) -> Result<()> {
    let (mean, std) = (mean.into(), std.into());
    sample("sample_gaussian", a.as_view_mut(), &|dtype, _| {
        dtype.require_float("a")?;
        let is_valid =
            std >= 0.0 && [mean, std].iter().all(|&x| rounded(x, dtype.compute()).is_finite());
        ensure!(
            is_valid,
            Argument,
            "mean is {mean:?} and std is {std:?}, but both must be finite, and std 0 or more"
        );
        Ok(Distribution::Gaussian {
            mean: rounded(mean, dtype.compute()),
            std: rounded(std, dtype.compute()),
        })
    })
}

/// Sets each element of `a` to 1 with probability `p` and to 0 otherwise, as `Tensor.bernoulli_` does. It takes any
/// dtype.
///
/// ```
/// # use blobmath::*;
/// let mut keep = [false; 8];
/// sample_bernoulli(1, &mut keep)?;
/// assert_eq!(keep, [true; 8]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_bernoulli(p: impl Into<f64>, a: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    let p = p.into();
    sample("sample_bernoulli", a.as_view_mut(), &|_, _| {
        ensure!((0.0..=1.0).contains(&p), Argument, "p is {p}, but must be in [0, 1]");
        Ok(Distribution::Bernoulli { threshold: (p * (1u64 << 32) as f64).round() as u64 })
    })
}

/// Fills the integer array `a` with a random permutation of `0..len`, as `torch.randperm` does. `len` is the number of
/// elements in `a`.
///
/// ```
/// # use blobmath::*;
/// let mut order = [0u8; 4];
/// sample_permutation(&mut order)?;
/// order.sort();
/// assert_eq!(order, [0, 1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn sample_permutation(a: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
    sample("sample_permutation", a.as_view_mut(), &|dtype, len| {
        let fits =
            dtype.is_integer() && Scalar::UInt(len.saturating_sub(1) as u64).beside(dtype).is_ok();
        ensure!(fits, DType, "a is {dtype}, but must be an integer dtype that holds 0..{len}");
        Ok(Distribution::Permutation)
    })
}

/// Constructors of random blobs. They create `f32` blobs, as layers do. For another dtype, create the blob first and
/// fill it with a sampler.
impl Blob {
    /// Creates an `f32` blob and fills it by [`sample_uniform`], like `torch.rand` with bounds.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(Blob::uniform([8, 8], 2, 3)?.min(..).item()? >= 2.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn uniform(
        shape: impl Into<Shape>,
        low: impl Into<f64>,
        high: impl Into<f64>,
    ) -> Result<Blob> {
        let mut blob = Blob::empty(shape, DType::F32)?;
        sample_uniform(low, high, &mut blob).map(|()| blob)
    }

    /// Creates an `f32` blob and fills it by [`sample_gaussian`], like `torch.randn` with a mean and a standard
    /// deviation.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!((Blob::gaussian([100, 100], 0, 0.5)?.std(.., 0).item()? - 0.5).abs() < 0.05);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn gaussian(
        shape: impl Into<Shape>,
        mean: impl Into<f64>,
        std: impl Into<f64>,
    ) -> Result<Blob> {
        let mut blob = Blob::empty(shape, DType::F32)?;
        sample_gaussian(mean, std, &mut blob).map(|()| blob)
    }
}

/// Implements a sampler. `check` receives the output's dtype and length, validates the arguments, and returns the
/// distribution.
#[track_caller]
fn sample(
    name: &'static str,
    mut a: ViewMut,
    check: &dyn Fn(DType, usize) -> Result<Distribution>,
) -> Result<()> {
    with_session(name, |session| {
        let distribution = check(a.dtype(), a.len())?;
        draw(session, distribution, &mut a)?;
        session.next_draw();
        Ok(())
    })
}

/// Fills `a` with samples. It does not advance the generator, since the rest of the call may still fail.
pub(super) fn draw(session: &Session, distribution: Distribution, a: &mut ViewMut) -> Result<()> {
    let [seed, position] = session.generator.get();
    let output = Spec { shape: a.shape().clone(), dtype: a.dtype() };
    launch::run(
        session,
        &Random { distribution, seed, position, output },
        [],
        &mut [(a.reborrow(), Access::Overwrite)],
    )
}

pub(super) fn uniform(bounds: [f64; 2], dtype: DType) -> Result<Distribution> {
    dtype.require_float("a")?;
    let [low, high] = bounds.map(|bound| rounded(bound, dtype));
    ensure!(
        low.is_finite() && high.is_finite() && bounds[0] <= bounds[1],
        Argument,
        "the bounds are {bounds:?}, but low must not exceed high, and both must be finite as {dtype}"
    );
    let span = |scale: f64| rounded(high / scale - low / scale, dtype.compute());
    let scale = if span(1.0).is_finite() { 1.0 } else { 2.0 };
    let last = if low == high { high } else { predecessor(high, dtype) };
    Ok(Distribution::Uniform { low: low / scale, span: span(scale), scale, last })
}

fn rounded(x: f64, dtype: DType) -> f64 {
    Scalar::Float(x).cast(dtype).to_f64()
}

/// The next value of `dtype` below the finite `x`.
fn predecessor(x: f64, dtype: DType) -> f64 {
    let next_down = |bits: u16| if x > 0.0 { bits - 1 } else { (bits | 0x8000) + 1 };
    match dtype {
        DType::F16 => f16::from_bits(next_down(f16::from_f64(x).to_bits())).into(),
        DType::BF16 => bf16::from_bits(next_down(bf16::from_f64(x).to_bits())).into(),
        DType::F32 => (x as f32).next_down().into(),
        _ => x.next_down(),
    }
}

/// Initial weights for layers. On the CPU, large weights are sampled only when something first reads them, and get the
/// same bits as if they had been sampled immediately. So loading a model spends no time or memory on its initial
/// weights.
impl Blob {
    #[track_caller]
    pub(crate) fn uniform_later(shape: Shape, bound: f64) -> Result<Blob> {
        sample_lazily("sample_uniform", shape, || uniform([-bound, bound], DType::F32))
    }

    #[track_caller]
    pub(crate) fn standard_normal_later(shape: Shape) -> Result<Blob> {
        sample_lazily("sample_gaussian", shape, || {
            Ok(Distribution::Gaussian { mean: 0.0, std: 1.0 })
        })
    }
}

#[track_caller]
fn sample_lazily(
    name: &'static str,
    shape: Shape,
    distribution: impl FnOnce() -> Result<Distribution>,
) -> Result<Blob> {
    /// The element counts for which sampling is deferred. A smaller blob is faster to sample than to defer. A larger
    /// blob is unlikely to fit in memory, and that error is best reported immediately.
    const DEFERRED: std::ops::Range<u64> = 1 << 14..1 << 32;
    let mut blob = Blob::empty(&shape, DType::F32)?;
    with_session(name, |session| {
        let (distribution, len) = (distribution()?, blob.len());
        let fits = len.saturating_mul(size_of::<f32>()) <= session.transfers.cache.available();
        if session.device != Device::cpu() || !DEFERRED.contains(&(len as u64)) || !fits {
            draw(session, distribution, &mut blob.view_mut())?;
            session.next_draw();
            return Ok(blob);
        }
        let generator = session.next_draw();
        let recipe = move |dtype: DType, bytes: &mut [u8]| {
            let spare = Session::spare()?;
            spare.generator.set(generator);
            let mut all = match dtype {
                DType::F16 => ViewMut::from_slice([len], cast_slice_mut::<u8, f16>(bytes)),
                DType::BF16 => ViewMut::from_slice([len], cast_slice_mut::<u8, bf16>(bytes)),
                DType::F64 => ViewMut::from_slice([len], cast_slice_mut::<u8, f64>(bytes)),
                _ => ViewMut::from_slice([len], cast_slice_mut::<u8, f32>(bytes)),
            }?;
            if dtype == DType::F32 {
                return draw(&spare, distribution, &mut all);
            }
            let mut drawn = Blob::unwritten([len].into(), DType::F32)?;
            draw(&spare, distribution, &mut drawn.view_mut())?;
            assign_to(&spare, all, &drawn.cast(dtype), Arguments::NONE)
        };
        Blob::deferred(shape, DType::F32, Arc::new(recipe))
    })
}
