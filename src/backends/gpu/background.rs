//! Background threads that compile kernels while the caller continues.

use std::{
    cell::RefCell,
    mem,
    sync::LazyLock,
    thread::{self, JoinHandle},
};

use super::process::{delay_exit, refuse_after_fork};

/// The stack size of a typical main thread, since compilers recurse deeply.
const STACK_BYTES: usize = 8 << 20;
/// The maximum number of background threads for each calling thread.
static MOST_AT_ONCE: LazyLock<usize> = LazyLock::new(|| {
    thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 4)
});

/// The background threads that one thread has started. That thread joins them when it ends, and `exit` does so before
/// it destroys any library's statics.
struct CompilerThreads(Vec<JoinHandle<()>>);

thread_local!(static STARTED: RefCell<CompilerThreads> = const { RefCell::new(CompilerThreads(Vec::new())) });

/// Runs the closure that `prepare` returns on a new thread. Returns false if no thread can be started at the moment.
pub fn start<Compile: FnOnce() + Send + 'static>(prepare: impl FnOnce() -> Compile) -> bool {
    let start = |started: &RefCell<CompilerThreads>| {
        let threads = &mut started.borrow_mut().0;
        threads.retain(|thread| !thread.is_finished());
        let job = (threads.len() < *MOST_AT_ONCE).then(prepare)?;
        let guarded = move || delay_exit().map_or((), |_delay| job());
        threads.push(
            thread::Builder::new()
                .name("blobmath compiler".into())
                .stack_size(STACK_BYTES)
                .spawn(guarded)
                .ok()?,
        );
        Some(())
    };
    STARTED.try_with(start).ok().flatten().is_some()
}

impl Drop for CompilerThreads {
    fn drop(&mut self) {
        let threads = mem::take(&mut self.0);
        // Do not join on Windows: it runs this destructor under the loader lock, which a thread needs in order to exit.
        if cfg!(unix) && refuse_after_fork().is_ok() {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        } else {
            mem::forget(threads);
        }
    }
}
