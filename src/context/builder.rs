//! Configures and opens a context.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use super::{Context, Device, Session, registry};
use crate::{
    base::{Error, ErrorKind, Precision, Result, cores, ensure, error},
    memory::Cache,
    table::Setup,
};

/// More threads than this cannot help, and could overflow the arithmetic that splits work.
const MAX_THREADS: usize = 4096;

/// Configures a [`Context`] before it is built.
#[derive(Clone, Debug)]
#[must_use]
pub struct ContextBuilder {
    device: Device,
    threads: Option<usize>,
    seed: Option<u64>,
    cores: Option<Vec<usize>>,
    memory_limit: usize,
    precision: Precision,
    profile: bool,
    checks_nan: bool,
}

impl ContextBuilder {
    pub(super) fn new(device: Device) -> Self {
        ContextBuilder {
            device,
            threads: None,
            seed: None,
            cores: None,
            memory_limit: usize::MAX,
            precision: Precision::F32,
            profile: false,
            checks_nan: false,
        }
    }

    /// The default settings for a thread that has not pinned a context, taken from environment variables.
    pub(super) fn from_environment() -> Result<Self> {
        let variable = |name| {
            Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|it| !it.is_empty())
        };
        let device = variable("BLOBMATH_DEVICE").map_or(Ok(Device::cpu()), |text| text.parse());
        let builder = ContextBuilder::new(device.map_err(|error| error.during("BLOBMATH_DEVICE"))?);
        let Some(text) = variable("BLOBMATH_THREADS") else { return Ok(builder) };
        let threads = text.parse().ok().filter(|&threads| threads > 0);
        let refusal = || {
            error!(Argument, "BLOBMATH_THREADS is {text:?}, but must be a whole number from 1 up")
        };
        Ok(builder.threads(threads.ok_or_else(refusal)?))
    }

    /// Sets how many threads one call may use, including the caller, like `torch.set_num_threads`. The default is one
    /// for each core. Results do not depend on the thread count.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).threads(1).build()?.pin()?;
    /// assert!(current::describe()?.ends_with("1 thread"));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn threads(self, threads: usize) -> Self {
        ContextBuilder { threads: Some(threads), ..self }
    }

    /// Seeds the random number generator, like `torch.manual_seed`. By default the seed comes from the operating
    /// system.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).seed(7).build()?.pin()?;
    /// assert_eq!(current::rng_state()?, [7, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn seed(self, seed: u64) -> Self {
        ContextBuilder { seed: Some(seed), ..self }
    }

    /// Makes [`Context::pin`] also bind the thread to these cores, whose number becomes the default thread budget.
    /// Helper threads are shared between contexts, and are not bound. Linux only.
    ///
    /// ```
    /// # use blobmath::*;
    /// let context = Context::builder(Device::cpu()).cores(&[0, 1]).build()?;
    /// if let Err(error) = context.pin() {
    ///     eprintln!("the thread stays unbound: {error}");
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn cores(self, cores: &[usize]) -> Self {
        ContextBuilder { cores: Some(cores.into()), ..self }
    }

    /// Limits the bytes that this context may have allocated at once, including its buffer cache. The header of any
    /// file that it opens must also fit within the limit.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).memory_limit(1000).build()?.pin()?;
    /// assert_eq!(Blob::zeros([1000], DType::F32).unwrap_err().kind(), ErrorKind::OutOfMemory);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn memory_limit(self, bytes: usize) -> Self {
        ContextBuilder { memory_limit: bytes, ..self }
    }

    /// Lets matrix products, convolutions and attention round their `f32` operands, in both the forward and the
    /// backward pass, much like `torch.set_float32_matmul_precision`. Model code needs no changes, and weights, norms,
    /// losses and optimisers stay in `f32`.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).precision(Precision::Bf16).build()?.pin()?;
    /// let x = Blob::full([64, 64], 0.1f32)?;
    /// assert!((x.matmul(&x).mean(..).item()? - 0.64).abs() < 0.005);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn precision(self, precision: Precision) -> Self {
        ContextBuilder { precision, ..self }
    }

    /// Turns on profiling: [`Stats`](crate::Stats) then lists the call count, the time, and the GFLOP/s or GB/s of each
    /// operation. On a GPU, each operation then waits for its kernels to finish.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).profile(true).build()?.pin()?;
    /// scale(2, &mut [1.0; 100])?;
    /// assert!(current::stats()?.to_string().contains("scale"));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn profile(self, on: bool) -> Self {
        ContextBuilder { profile: on, ..self }
    }

    /// Makes it an error for an expression to produce a NaN, much like `torch.autograd.detect_anomaly`. The error names
    /// the first operation, forward or backward, that produced the NaN. Each evaluation then runs twice, so use this
    /// only for debugging.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).detect_nan(true).build()?.pin()?;
    /// let error = (Expr::from(&[-1.0]).sqrt() * 2).eval().unwrap_err();
    /// assert!(error.to_string().contains("sqrt made a NaN"));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn detect_nan(self, on: bool) -> Self {
        ContextBuilder { checks_nan: on, ..self }
    }

    /// Opens the device and builds the context.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(Context::builder(Device::cpu()).build().is_ok());
    /// assert!(Context::builder(Device::cpu()).threads(0).build().is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// `Argument` if the thread count is 0 or the list of cores is empty, and `Device` if the device cannot be opened.
    pub fn build(self) -> Result<Context> {
        let device = self.device.clone();
        let explain = |error: Error| match error.kind() {
            ErrorKind::Device => {
                error!(Device, "opening {device}: {error}; {}", Device::list_present())
            }
            _ => error.during(format_args!("opening {device}")),
        };
        Ok(Context(Some(Box::new(self.open().map_err(explain)?))))
    }

    pub(super) fn open(self) -> Result<Session> {
        ensure!(
            self.cores.as_ref().is_none_or(|cores| !cores.is_empty()),
            Argument,
            "the list of cores is empty"
        );
        let threads =
            self.threads.or(self.cores.as_ref().map(Vec::len)).unwrap_or_else(cores::count);
        ensure!(threads > 0, Argument, "the thread budget is 0, but must be 1 or more");
        let cache = Arc::new(Cache::new(self.memory_limit)?);
        let setup = Setup { ordinal: 0, threads: threads.min(MAX_THREADS), cache };
        let table = registry::open_for_front_end(&self.device, &setup)?;
        // The standard library seeds its hash keys from the operating system.
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let mut session = Session::new(
            self.device,
            table,
            setup.cache,
            seed,
            self.cores,
            self.precision,
            self.profile,
        );
        (session.checks_nan, session.threads) = (self.checks_nan, setup.threads);
        Ok(session)
    }
}
