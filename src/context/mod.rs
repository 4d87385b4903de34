//! Devices, and the per-thread context that operations run in.

mod builder;
mod caller;
pub mod current;
mod device;
mod profile;
mod profiled;
mod registry;
mod session;
mod slot;
mod stats;

use std::fmt;

pub use builder::ContextBuilder;
pub(crate) use caller::Caller;
pub use device::Device;
pub(crate) use registry::Table;
pub use registry::{open, register};
pub(crate) use session::Session;
pub(crate) use slot::with_session;
pub use stats::Stats;

use crate::base::Result;

/// The environment that operations run in: a device's kernel table, a thread budget, a random number generator and a
/// buffer cache.
///
/// Every operation runs in the context of the thread that calls it. A thread that has not pinned a context gets its own
/// default one: the CPU with all its cores, unless `BLOBMATH_DEVICE` or `BLOBMATH_THREADS` says otherwise.
///
/// ```
/// # use blobmath::*;
/// let mut context = Context::builder(Device::cpu()).threads(1).seed(7).build()?;
/// let mut noise = [0.0f32; 4];
/// context.run(|| sample_gaussian(0, 1, &mut noise))?;
/// # Ok::<(), Error>(())
/// ```
pub struct Context(Option<Box<Session>>);

impl Context {
    /// Creates a context on `device` with the default settings.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(Context::new("auto".parse()?).is_ok());
    /// assert_eq!(Context::new("cuda:99".parse()?).unwrap_err().kind(), ErrorKind::Device);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Device` if the device cannot be opened.
    pub fn new(device: Device) -> Result<Context> {
        Context::builder(device).build()
    }

    /// Returns a builder for a context on `device` with custom settings.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::builder(Device::cpu()).threads(2).seed(7).build()?.pin()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn builder(device: Device) -> ContextBuilder {
        ContextBuilder::new(device)
    }

    /// Makes this the calling thread's context from now on.
    ///
    /// ```
    /// # use blobmath::*;
    /// Context::new(Device::cpu())?.pin()?;
    /// assert_eq!(current::device()?, Device::cpu());
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Argument` inside [`Context::run`], or if the thread cannot be bound to the context's cores.
    pub fn pin(self) -> Result<()> {
        slot::pin(self.0).map_err(|error| error.during("pin"))
    }

    /// Makes this the calling thread's context while `work` runs.
    ///
    /// Calls nest, and a panic restores the outer context. The context does not follow futures,
    /// threads or rayon jobs that `work` starts: pin those threads instead.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut oracle = Context::new("reference".parse()?)?;
    /// assert_eq!(oracle.run(|| vv_dot([1.0, 2.0], [3.0, 4.0]))?, 11.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let _loan = slot::Loan::new(&mut self.0);
        work()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|session| write!(f, "Context({})", session.device))
    }
}
