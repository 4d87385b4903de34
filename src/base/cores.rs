//! Which cores the process may use, and binding threads to them.

use std::{sync::LazyLock, thread};

use super::Result;

struct ProcessCores {
    /// Empty if the operating system does not report the core ids.
    ids: Vec<usize>,
    count: usize,
}

static PROCESS: LazyLock<ProcessCores> = LazyLock::new(|| {
    let ids = system::process_cores();
    // The standard library knows about container quotas, but it reads the calling thread's affinity mask, and that
    // thread may be pinned. So ask from a new thread that has the process's mask.
    let ask = || {
        let _ = system::bind(&ids);
        thread::available_parallelism().ok().map(usize::from)
    };
    let answer =
        thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, ask).ok()?.join().ok()?);
    ProcessCores { count: answer.unwrap_or(1), ids }
});

/// How many threads of this process can run at once.
pub fn count() -> usize {
    PROCESS.count
}

/// Binds the calling thread to these cores.
pub fn bind(ids: &[usize]) -> Result<()> {
    // The main thread's affinity mask is also the process's mask, so record it before it is restricted.
    LazyLock::force(&PROCESS);
    system::bind(ids)
}

/// Resets the calling thread's affinity to all of the process's cores, in case a pinned thread spawned it.
pub fn unbind() {
    // Failure costs speed only.
    let _ = system::bind(&PROCESS.ids);
}

/// The core that the calling thread is running on, if the operating system reports it.
pub fn current() -> Option<usize> {
    system::current()
}

/// If the calling thread is on `core`, binds it to all of the process's other cores.
pub fn leave(core: Option<usize>) {
    if core.is_some() && current() == core {
        let others: Vec<usize> =
            PROCESS.ids.iter().copied().filter(|&id| Some(id) != core).collect();
        let _ = system::bind(&others);
    }
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    use crate::base::{Result, ensure, error};

    pub fn process_cores() -> Vec<usize> {
        let mask = sched_getaffinity(Some(rustix::process::getpid())).unwrap_or_default();
        (0..CpuSet::MAX_CPU).filter(|&id| mask.is_set(id)).collect()
    }

    pub fn current() -> Option<usize> {
        Some(rustix::thread::sched_getcpu())
    }

    pub fn bind(ids: &[usize]) -> Result<()> {
        let refused =
            || error!(Argument, "the cores are {ids:?}, but this process may not use them all");
        let mut wanted = CpuSet::new();
        for &id in ids {
            ensure!(id < CpuSet::MAX_CPU, Argument, "there is no core {id}");
            wanted.set(id);
        }
        let before = sched_getaffinity(None).map_err(|_| refused())?;
        sched_setaffinity(None, &wanted).map_err(|_| refused())?;
        // The kernel silently ignores cores that do not exist.
        if sched_getaffinity(None).ok() != Some(wanted) {
            let _ = sched_setaffinity(None, &before);
            return Err(refused());
        }
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use crate::base::{Result, error};

    pub fn process_cores() -> Vec<usize> {
        Vec::new()
    }

    pub fn current() -> Option<usize> {
        None
    }

    pub fn bind(_: &[usize]) -> Result<()> {
        Err(error!(Unsupported, "threads can be bound to cores on Linux only"))
    }
}
