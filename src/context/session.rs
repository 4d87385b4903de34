use std::{
    any::Any,
    cell::{Cell, OnceCell, RefCell},
    panic::Location,
    sync::Arc,
};

use super::{
    Caller, ContextBuilder, Device, Stats, caller::scoped_precision, profile::Profiler,
    profiled::ProfiledKernels, registry,
};
use crate::{
    base::{Precision, Result},
    memory::{Cache, Transfers},
    table::{Call, Checked, FastPath, Fusion, GraphCapture, Kernels, Opcodes, Query, Setup},
};

/// The internal state of a context, which operations use to run their kernels.
pub(crate) struct Session {
    pub device: Device,
    pub fusion: Fusion,
    pub opcodes: Opcodes,
    /// The planner's cache. It is type-erased because the planner is in a higher layer.
    pub plans: RefCell<Option<Box<dyn Any + Send>>>,
    pub plans_made: Cell<u64>,
    /// Whether a NaN in the value of an expression is an error.
    pub checks_nan: bool,
    pub transfers: Transfers,
    /// The random number generator's seed and position.
    pub generator: Cell<[u64; 2]>,
    pub(super) cores: Option<Vec<usize>>,
    precision: Precision,
    table: Box<dyn Kernels>,
    fast_path: Option<Box<dyn FastPath>>,
    pub graph_capture: Option<Arc<dyn GraphCapture>>,
    kernel_calls: Cell<u64>,
    profiler: Option<Profiler>,
    /// The thread budget.
    pub(super) threads: usize,
    host: OnceCell<Box<Session>>,
    /// See [`Session::take_serial_host`].
    pub(super) serial_host: Cell<Option<Box<Session>>>,
}

impl Session {
    /// Opens a single-threaded CPU session, for work that is needed while the thread's own context is busy.
    pub fn spare() -> Result<Session> {
        ContextBuilder::new(Device::cpu()).threads(1).seed(0).open()
    }

    pub(super) fn new(
        device: Device,
        mut table: Box<dyn Kernels>,
        cache: Arc<Cache>,
        seed: u64,
        cores: Option<Vec<usize>>,
        precision: Precision,
        profile: bool,
    ) -> Session {
        let profiler = profile.then(Profiler::default);
        let fast_path = table.fast_path().filter(|_| !profile);
        let graph_capture = table.graph_capture().filter(|_| !profile);
        if let Some(profiler) = &profiler {
            table = Box::new(ProfiledKernels { table, profiler: profiler.clone() });
        }
        if cfg!(debug_assertions) {
            table = Box::new(Checked::new(table));
        }
        Session {
            device,
            fusion: table.fusion(),
            opcodes: Opcodes::of(&*table),
            plans: RefCell::default(),
            plans_made: Cell::new(0),
            checks_nan: false,
            transfers: Transfers::new(cache, table.memory()),
            generator: Cell::new([seed, 0]),
            cores,
            precision,
            fast_path,
            graph_capture,
            table,
            kernel_calls: Cell::new(0),
            profiler,
            threads: 1,
            host: OnceCell::new(),
            serial_host: Cell::new(None),
        }
    }

    /// The CPU session for operations that fall back to the host. It shares this session's thread budget, memory limit
    /// and profile, and its calls and downloads count in this session's stats.
    pub fn host(&self) -> Result<&Session> {
        if let Some(host) = self.host.get() {
            return Ok(host);
        }
        let host = self.open_host(self.threads, self.profiler.clone())?;
        Ok(self.host.get_or_init(|| host))
    }

    /// Takes a single-threaded CPU session that shares only this session's memory limit. The caller puts it back in
    /// `serial_host` after use.
    pub(super) fn take_serial_host(&self) -> Result<Box<Session>> {
        self.serial_host.take().map_or_else(|| self.open_host(1, None), Ok)
    }

    fn open_host(&self, threads: usize, profiler: Option<Profiler>) -> Result<Box<Session>> {
        let (device, cache) = (Device::cpu(), self.transfers.cache.clone());
        let setup = Setup { ordinal: 0, threads, cache };
        let mut table = registry::open_for_front_end(&device, &setup)?;
        if let Some(profiler) = profiler {
            table = Box::new(ProfiledKernels { table, profiler });
        }
        Ok(Box::new(Session::new(device, table, setup.cache, 0, None, Precision::F32, false)))
    }

    /// The precision set by an enclosing `with_precision`, or else the context's own precision.
    #[inline]
    pub fn precision(&self) -> Precision {
        scoped_precision().unwrap_or(self.precision)
    }

    #[inline]
    pub fn supports(&self, query: Query) -> bool {
        self.table.supports(query)
    }

    #[inline(always)]
    pub fn run(&self, call: Call) -> Result<()> {
        self.kernel_calls.update(|calls| calls + 1);
        self.table.run(call)
    }

    #[inline]
    pub fn has_fast_path(&self) -> bool {
        self.fast_path.is_some()
    }

    /// Returns the table's fast path, if it has one, and counts one kernel call.
    #[inline]
    pub fn launch_short(&self) -> Option<&(dyn FastPath + 'static)> {
        self.fast_path.as_deref().inspect(|_| self.kernel_calls.update(|calls| calls + 1))
    }

    /// Returns the generator's state, and advances the generator.
    pub fn next_draw(&self) -> [u64; 2] {
        let [seed, position] = self.generator.get();
        self.generator.replace([seed, position.wrapping_add(1)])
    }

    pub(super) fn describe(&self) -> String {
        self.table.describe()
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.table.synchronize()
    }

    #[inline(always)]
    pub(super) fn perform<R>(
        &self,
        name: &'static str,
        location: &'static Location<'static>,
        operation: impl FnOnce(&Session) -> Result<R>,
    ) -> Result<R> {
        if let Some(profiler) = &self.profiler {
            profiler.begin(Caller::operation(name), Caller::at(location));
        }
        operation(self)
    }

    /// Makes the profile attribute the next kernels to `caller` instead of the operation's own source line.
    #[inline]
    pub fn attribute(&self, caller: impl FnOnce() -> Caller) {
        if let Some(profiler) = &self.profiler {
            profiler.attribute(caller());
        }
    }

    pub(super) fn reset_stats(&self) {
        let Transfers { cache, uploaded, downloaded, downloaded_async, .. } = &self.transfers;
        for count in [&self.kernel_calls, &self.plans_made, uploaded, downloaded, downloaded_async]
        {
            count.set(0);
        }
        self.host.get().inspect(|host| host.reset_stats());
        cache.reset_usage();
        self.profiler.iter().for_each(Profiler::reset);
    }

    pub(super) fn stats(&self) -> Stats {
        let usage = self.transfers.cache.usage();
        let with_host = |count: fn(&Session) -> u64| {
            count(self) + self.host.get().map_or(0, |host| count(host))
        };
        Stats {
            kernel_calls: with_host(|it| it.kernel_calls.get()),
            plans: self.plans_made.get(),
            allocations: usage.allocations,
            bytes_live: usage.live as u64,
            bytes_peak: usage.peak as u64,
            bytes_cached: usage.cached as u64,
            bytes_uploaded: self.transfers.uploaded.get(),
            bytes_downloaded: with_host(|it| it.transfers.downloaded.get()),
            bytes_downloaded_async: self.transfers.downloaded_async.get(),
            profile: self.profiler.as_ref().map(Profiler::profile).unwrap_or_default(),
        }
    }
}
