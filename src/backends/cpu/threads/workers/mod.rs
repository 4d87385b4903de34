//! Shares one call's tasks with helper threads.
//!
//! A fork-join into a sleeping pool costs tens of microseconds, more than many whole calls. So the
//! caller offers its tasks, starts on them itself, and waits only for those that a helper has
//! claimed. Helpers are jobs of one private rayon pool that linger for the next call, then leave.

mod board;
#[cfg(all(test, feature = "_loom"))]
mod loom_tests;

use std::{
    hint, process,
    sync::{
        Arc, OnceLock,
        atomic::{self, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use board::{Board, TaskFn};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::base::{cores, lock};

/// Long enough to bridge the small serial calls between two large ones in a training step.
const LINGER: Duration = Duration::from_micros(200);

/// An idle helper polls for tasks this many times between checks of the clock and of the number of busy threads.
const SPINS: usize = 128;

/// The number of callers and helpers at work in the whole process. Helpers are started only while there are spare
/// cores.
static BUSY: AtomicUsize = AtomicUsize::new(0);

/// Counts one thread as [`BUSY`].
struct Busy(());

impl Busy {
    fn new() -> Busy {
        BUSY.fetch_add(1, Relaxed);
        Busy(())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        BUSY.fetch_sub(1, Relaxed);
    }
}

/// The state that one kernel table shares with its helper threads.
#[derive(Default)]
pub struct Workers {
    board: Board,
    helpers: AtomicUsize,
}

impl Workers {
    /// Runs `task` for each index below `count`, on at most `threads` threads.
    pub fn run(self: &Arc<Self>, threads: usize, count: u32, task: TaskFn) {
        let mut _caller = None;
        self.board.share(count, task, || {
            _caller = Some(Busy::new());
            self.recruit(threads.min(count as usize).saturating_sub(1));
        });
    }

    fn recruit(self: &Arc<Self>, wanted: usize) {
        while self.helpers.load(Relaxed) < wanted
            && BUSY.load(Relaxed) < cores::count()
            && let Some(pool) = pool()
        {
            self.helpers.fetch_add(1, Relaxed);
            let (workers, busy, callers_core) = (self.clone(), Busy::new(), cores::current());
            pool.spawn(move || {
                // In a virtual machine, Linux often wakes a thread on the core of the thread that woke it.
                cores::leave(callers_core);
                workers.linger();
                workers.helpers.fetch_sub(1, Relaxed);
                drop(busy);
            });
        }
    }

    fn linger(&self) {
        let has_a_core = || BUSY.load(Relaxed) <= cores::count();
        let mut idle_since = Instant::now();
        while has_a_core() && idle_since.elapsed() < LINGER {
            for _ in 0..SPINS {
                if self.board.help() {
                    idle_since = Instant::now();
                    break;
                }
                hint::spin_loop();
            }
        }
    }
}

/// Returns the thread pool, or `None` if it cannot start or this process is the child of a fork, where the pool's
/// threads are gone.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<(u32, Option<ThreadPool>)> = OnceLock::new();
    let (creator, pool) = POOL.get_or_init(|| {
        let builder = ThreadPoolBuilder::new()
            .num_threads(cores::count().max(2) - 1)
            .thread_name(|index| format!("blobmath-{index}"))
            .start_handler(|_| cores::unbind());
        (process::id(), builder.build().ok())
    });
    pool.as_ref().filter(|_| *creator == process::id())
}

#[cfg(test)]
mod tests {
    use std::{
        panic::{self, AssertUnwindSafe},
        sync::atomic::Ordering::SeqCst,
    };

    use super::*;

    #[test]
    fn each_task_runs_once() {
        let workers = Arc::<Workers>::default();
        for count in (0..3000).map(|round| round % 17) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            workers.run(4, count, &|index| {
                // A nested call runs inline.
                workers.run(4, 2, &|_| _ = runs[index].fetch_add(1, Relaxed));
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 2));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_after_all_tasks_have_left() {
        let workers = Arc::<Workers>::default();
        for failing in [0, 7] {
            let inside = AtomicUsize::new(0);
            let task = |index| {
                if index == failing {
                    panic::resume_unwind(Box::new(index));
                }
                inside.fetch_add(1, SeqCst);
                thread::sleep(Duration::from_millis(2));
                inside.fetch_sub(1, SeqCst);
            };
            let payload =
                panic::catch_unwind(AssertUnwindSafe(|| workers.run(2, 8, &task))).unwrap_err();
            assert_eq!(payload.downcast_ref(), Some(&failing));
            assert_eq!(inside.load(SeqCst), 0);
            let mut is_free = false;
            workers.board.share(0, &|_| (), || is_free = true);
            assert!(is_free);
        }
    }
}
