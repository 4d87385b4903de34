//! Reads and changes the state of the calling thread's context: its device, random generator, precision and statistics.
//!
//! These functions fail only if the context cannot be opened or accessed, or if its device fails.
//!
//! ```
//! # use blobmath::*;
//! let (mut first, mut again) = ([0.0; 4], [0.0; 4]);
//! let checkpoint = current::rng_state()?;
//! sample_uniform(0, 1, &mut first)?;
//! current::set_rng_state(checkpoint)?;
//! sample_uniform(0, 1, &mut again)?;
//! assert_eq!(first, again);
//! assert_eq!(current::stats()?.kernel_calls, 2);
//! # Ok::<(), Error>(())
//! ```

use std::sync::Arc;

use super::{
    Context, Device, Session, Stats,
    caller::{Caller, enter_label, enter_precision},
    with_session,
};
use crate::{
    base::{Precision, Result},
    memory::Cache,
};

/// The device that operations run on.
///
/// ```
/// # use blobmath::*;
/// Context::new("reference".parse()?)?.pin()?;
/// assert_eq!(current::device()?.to_string(), "reference");
/// # Ok::<(), Error>(())
/// ```
pub fn device() -> Result<Device> {
    with_session("device", |session| Ok(session.device.clone()))
}

/// Runs `work` on one CPU thread in full precision, whatever the context's device, but within its memory limit.
#[cfg_attr(not(feature = "onnx"), expect(dead_code))]
pub(crate) fn on_host<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut host = Context(Some(with_session("on_host", Session::take_serial_host)?));
    let result = host.run(|| with_precision(Precision::F32, work));
    with_session("on_host", |session| {
        session.serial_host.set(host.0);
        Ok(())
    })?;
    result
}

/// The context's buffer cache.
pub(crate) fn cache() -> Result<Arc<Cache>> {
    with_session("cache", |session| Ok(session.transfers.cache.clone()))
}

/// The context's thread budget.
pub(crate) fn threads() -> Result<usize> {
    with_session("threads", |session| Ok(session.threads))
}

/// Whether the device computes in host memory, so that reading a result needs no synchronisation.
pub(crate) fn is_on_host() -> Result<bool> {
    with_session("is_on_host", |session| Ok(session.transfers.device.is_none()))
}

/// Describes the current device like [`Device::describe`], but with this context's thread budget.
///
/// ```
/// # use blobmath::*;
/// println!("computing on {}", current::describe()?);
/// # Ok::<(), Error>(())
/// ```
pub fn describe() -> Result<String> {
    with_session("describe", |session| Ok(session.describe()))
}

/// Restarts the random number generator from `seed`, like `torch.manual_seed`.
///
/// ```
/// # use blobmath::*;
/// let draw = || {
///     let mut noise = [0.0; 3];
///     current::seed(7)?;
///     sample_gaussian(0, 1, &mut noise).map(|()| noise)
/// };
/// assert_eq!(draw()?, draw()?);
/// # Ok::<(), Error>(())
/// ```
pub fn seed(seed: u64) -> Result<()> {
    set_rng_state([seed, 0])
}

/// Returns the generator's seed and position, to save in a checkpoint, like `torch.get_rng_state`.
///
/// ```
/// # use blobmath::*;
/// current::seed(7)?;
/// sample_uniform(0, 1, &mut [0.0; 100])?;
/// assert_eq!(current::rng_state()?, [7, 1]);
/// # Ok::<(), Error>(())
/// ```
pub fn rng_state() -> Result<[u64; 2]> {
    with_session("rng_state", |session| Ok(session.generator.get()))
}

/// Restores a generator state that [`rng_state`] returned, like `torch.set_rng_state`.
///
/// ```
/// # use blobmath::*;
/// current::set_rng_state([7, 120])?;
/// assert_eq!(current::rng_state()?, [7, 120]);
/// # Ok::<(), Error>(())
/// ```
pub fn set_rng_state(state: [u64; 2]) -> Result<()> {
    with_session("set_rng_state", |session| {
        session.generator.set(state);
        Ok(())
    })
}

/// Waits until the device has finished all queued work, like `torch.cuda.synchronize`.
///
/// ```
/// # use blobmath::*;
/// let (mut x, start) = (Blob::full([1000], 1f32)?, std::time::Instant::now());
/// scale(2, &mut x)?;
/// current::synchronize()?; // otherwise a GPU may still be working
/// println!("{:?}", start.elapsed());
/// # Ok::<(), Error>(())
/// ```
pub fn synchronize() -> Result<()> {
    with_session("synchronize", Session::synchronize)
}

/// Returns the context's statistics since it was built or since [`reset_stats`].
///
/// ```
/// # use blobmath::*;
/// scale(2, &mut [1.0])?;
/// assert_eq!(current::stats()?.kernel_calls, 1);
/// # Ok::<(), Error>(())
/// ```
pub fn stats() -> Result<Stats> {
    with_session("stats", |session| Ok(session.stats()))
}

/// Resets the counters, the peak memory and the profile, for example after a warm-up.
///
/// ```
/// # use blobmath::*;
/// scale(2, &mut [1.0])?;
/// current::reset_stats()?;
/// assert_eq!(current::stats()?.kernel_calls, 0);
/// # Ok::<(), Error>(())
/// ```
pub fn reset_stats() -> Result<()> {
    with_session("reset_stats", |session| {
        session.reset_stats();
        Ok(())
    })
}

/// Makes the profile show `label` instead of source lines, for the functions that `work` calls and the expressions that
/// it builds, like `torch.profiler.record_function`. If labels are nested, the innermost one applies. This function
/// cannot fail.
///
/// ```
/// # use blobmath::*;
/// Context::builder(Device::cpu()).profile(true).build()?.pin()?;
/// let x = Blob::full([4, 4], 1f32)?;
/// current::label("attention", || x.matmul(&x).softmax(-1)).eval()?;
/// assert!(current::stats()?.to_string().contains("attention"));
/// # Ok::<(), Error>(())
/// ```
pub fn label<R>(label: &'static str, work: impl FnOnce() -> R) -> R {
    let _scope = enter_label(label);
    work()
}

/// Sets the precision of the functions that `work` calls, and of the expressions that it builds or evaluates.
///
/// An expression keeps the precision that it was built under, and so does its gradient. You can therefore use this to
/// exempt part of a model from the [context's precision](crate::ContextBuilder::precision). If calls are nested, the
/// innermost one applies.
///
/// ```
/// # use blobmath::*;
/// Context::builder(Device::cpu()).precision(Precision::Bf16).build()?.pin()?;
/// let (x, identity) = (Blob::full([32, 32], 1.001f32)?, eye([32, 32], DType::F32));
/// let exact = current::with_precision(Precision::F32, || x.matmul(identity));
/// assert_eq!(exact.eval()?.as_slice::<f32>()?, [1.001; 1024]);
/// # Ok::<(), Error>(())
/// ```
pub fn with_precision<R>(precision: Precision, work: impl FnOnce() -> R) -> R {
    let _scope = enter_precision(precision);
    work()
}

/// Whether the device's matrix products are faster when their operands are stored as bf16 rather than `f32`.
pub(crate) fn has_bf16_products() -> Result<bool> {
    with_session("has_bf16_products", |session| Ok(session.fusion.narrow_factors))
}

/// Makes errors and the profile report `work` as one operation called `name`, at the caller's line. For an operation
/// that returns an expression, use [`compose`](crate::compose).
#[track_caller]
pub(crate) fn operation<T>(name: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let caller = Caller::here();
    let _scope = caller.enter(name);
    work().map_err(|error| error.of_call(Caller::operation(name), caller.location))
}

/// Returns the generator's state, for the caller to sample from once, and advances the generator.
pub(crate) fn next_rng_state() -> Result<[u64; 2]> {
    with_session("rng_state", |session| Ok(session.next_draw()))
}
