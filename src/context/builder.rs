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

/// More than this cannot help, and would only overflow the arithmetic that splits work.
const MAX_THREADS: usize = 4096;

/// The settings of a [`Context`] that is yet to be built.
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

    /// The settings of a thread that pinned nothing.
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

    /// How many threads one call may use, the caller included. By default there is one for each
    /// core. Results do not depend on it.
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

    /// Seeds the generator, which otherwise seeds itself from the system.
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

    /// [`Context::pin`] also binds the thread to these cores, and their number becomes the default
    /// thread budget. Helper threads are shared, and not bound to them. Linux only.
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

    /// The bytes that this context may have allocated at once, its cache included. The header of a
    /// file that it opens must also fit.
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

    /// Lets products, convolutions and attention round their `f32` factors, forward and backward. No model
    /// code changes, and weights, norms, losses and optimisers stay `f32`.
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

    /// Has [`Stats`](crate::Stats) list the calls, the time, and the GFLOP/s or GB/s of each operation.
    /// On a GPU, each operation then waits for its kernels.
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

    /// Makes it an error for an expression to give a NaN. The error names the first operation, forward or
    /// backward, that made it. Each evaluation then runs twice, so this is for debugging.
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

    /// Opens the device.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(Context::builder(Device::cpu()).build().is_ok());
    /// assert!(Context::builder(Device::cpu()).threads(0).build().is_err());
    /// ```
    ///
    /// # Errors
    ///
    /// `Argument` for no threads or no cores, and `Device` if it cannot be opened.
    pub fn build(self) -> Result<Context> {
        let device = self.device.clone();
        let explain = |error: Error| match error.kind() {
            ErrorKind::Device => {
                error!(Device, "opening {device}: {error}; {}", Device::those_present())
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
        // The standard library draws its hash keys from the system.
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
