//! Protects the GPU drivers against `fork`, and against the process exiting during a compilation.
#![allow(unsafe_code)]

use std::{
    mem,
    sync::{
        Once, RwLock, RwLockReadGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::base::{Result, ensure};

static IS_FORKED: AtomicBool = AtomicBool::new(false);
static RUNNING: RwLock<()> = RwLock::new(());

/// Returns an error in a forked child. A driver's threads do not survive a fork, so a call would hang or fail
/// obscurely.
pub fn refuse_after_fork() -> Result<()> {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            IS_FORKED.store(true, Relaxed);
        }
        static WATCHING: Once = Once::new();
        // SAFETY: the handler only sets a flag, which is allowed between a fork and an exec.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
    ensure!(
        !IS_FORKED.load(Relaxed),
        Device,
        "this process was forked from one that had used a GPU: start a new program instead"
    );
    Ok(())
}

/// Returns a guard that blocks `exit`, which would otherwise destroy a compiler's statics while it runs. Returns `None`
/// if the process is already exiting.
pub fn delay_exit() -> Option<RwLockReadGuard<'static, ()>> {
    extern "C" fn at_exit() {
        if refuse_after_fork().is_ok() {
            mem::forget(RUNNING.write());
        }
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the handler does not unwind.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    RUNNING.try_read().ok()
}
