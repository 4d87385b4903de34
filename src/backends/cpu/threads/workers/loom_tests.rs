//! Model checks of the hand-off between a caller and its helper threads, under each interleaving that loom can make.

#[expect(clippy::duplicate_mod, reason = "this copy is compiled against loom's atomics")]
#[path = "board.rs"]
mod board;

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{Mutex, MutexGuard},
};

use board::Board;
use loom::{
    hint,
    sync::{Arc, atomic},
    thread,
};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// A counter whose every use loom checks for a race.
#[derive(Default)]
struct Plain(loom::cell::UnsafeCell<usize>);

// SAFETY: loom runs one thread at a time, and fails the test before two uses could race.
#[allow(unsafe_code)]
unsafe impl Sync for Plain {}

impl Plain {
    #[allow(unsafe_code)]
    fn add(&self, more: usize) -> usize {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|count| unsafe { count.replace(*count + more) } + more)
    }
}

/// Each helper looks for tasks so often while `caller` runs.
fn with_helpers(looks: &'static [usize], preemptions: usize, caller: fn(&Board)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let board = Arc::new(Board::default());
        let helpers = Vec::from_iter(looks.iter().map(|&looks| {
            let board = board.clone();
            thread::spawn(move || (0..looks).for_each(|_| _ = board.help()))
        }));
        caller(&board);
        helpers.into_iter().for_each(|helper| helper.join().unwrap());
    });
}

fn each_runs_once<const COUNT: usize>(board: &Board) {
    let runs = [(); COUNT].map(|()| Plain::default());
    board.share(COUNT as u32, &|index| _ = runs[index].add(1), || ());
    assert_eq!(runs.map(|runs| runs.add(0)), [1; COUNT]);
}

#[test]
fn two_helpers_and_the_caller_run_each_task_once() {
    with_helpers(&[1, 1], 3, each_runs_once::<3>);
}

#[test]
fn a_helper_that_lingers_never_mixes_two_calls() {
    with_helpers(&[2], 4, |board| {
        each_runs_once::<2>(board);
        each_runs_once::<2>(board);
    });
}

#[test]
fn a_nested_call_runs_inline() {
    with_helpers(&[2], 4, |board| board.share(2, &|_| each_runs_once::<2>(board), || ()));
}

#[test]
fn after_a_panic_no_task_is_running_and_the_board_is_free() {
    with_helpers(&[2], 3, |board| {
        let runs = Plain::default();
        let task =
            |index| if index == 0 { panic::resume_unwind(Box::new(())) } else { _ = runs.add(1) };
        assert!(panic::catch_unwind(AssertUnwindSafe(|| board.share(2, &task, || ()))).is_err());
        assert!(runs.add(0) <= 1);
        each_runs_once::<1>(board);
    });
}
