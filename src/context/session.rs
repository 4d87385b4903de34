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
    table::{Call, Checked, Fusion, GraphCapture, Kernels, Opcodes, Query, Setup, ShortWay},
};

/// The inside of a context, as an operation sees it.
pub(crate) struct Session {
    pub device: Device,
    pub fusion: Fusion,
    pub opcodes: Opcodes,
    /// The cache of the planner, whose type this layer does not know.
    pub plans: RefCell<Option<Box<dyn Any + Send>>>,
    pub plans_made: Cell<u64>,
    /// Whether a NaN in the value of an expression is an error.
    pub checks_nan: bool,
    pub transfers: Transfers,
    /// The seed, then the position.
    pub generator: Cell<[u64; 2]>,
    pub(super) cores: Option<Vec<usize>>,
    precision: Precision,
    table: Box<dyn Kernels>,
    short_way: Option<Box<dyn ShortWay>>,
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
    /// One thread of the CPU, for work that comes up while the thread's own context is busy.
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
        let short_way = table.short_way().filter(|_| !profile);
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
            short_way,
            graph_capture,
            table,
            kernel_calls: Cell::new(0),
            profiler,
            threads: 1,
            host: OnceCell::new(),
            serial_host: Cell::new(None),
        }
    }

    /// The CPU, for the operations that this session's table leaves to it. It shares the thread budget, the
    /// memory limit and the profile, and its calls and downloads count in this session's stats.
    pub fn host(&self) -> Result<&Session> {
        if let Some(host) = self.host.get() {
            return Ok(host);
        }
        let host = self.open_host(self.threads, self.profiler.clone())?;
        Ok(self.host.get_or_init(|| host))
    }

    /// One thread of the CPU, which shares only the memory limit. The caller puts it back in `serial_host` after use.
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

    /// The precision of `with_precision`, or outside it the context's own.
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
    pub fn has_short_way(&self) -> bool {
        self.short_way.is_some()
    }

    /// The short way, if there is one, for one call.
    #[inline]
    pub fn launch_short(&self) -> Option<&(dyn ShortWay + 'static)> {
        self.short_way.as_deref().inspect(|_| self.kernel_calls.update(|calls| calls + 1))
    }

    /// Gives the generator's state, and moves it on.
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

    /// Has the profile put the next kernels down to another line than the operation's own.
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
