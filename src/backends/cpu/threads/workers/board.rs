//! The lock-free hand-off: how a caller's tasks reach helper threads, and how the caller learns that they are done.
//!
//! The atomics come from the parent module, so that `loom_tests.rs` can substitute loom's atomics.
#![allow(unsafe_code)]

use std::{
    any::Any,
    mem::ManuallyDrop,
    panic::{self, AssertUnwindSafe},
    sync::Mutex,
};

use super::{
    atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*},
    hint, lock, thread,
};

pub type TaskFn<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
pub struct Board {
    offer: OwnLine<Offer>,
    finished_by_helpers: OwnLine<AtomicUsize>,
    in_use: AtomicBool,
    helper_panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
struct Offer {
    /// The range of unclaimed tasks, with its start in the high 32 bits and its end in the low 32 bits.
    unclaimed: AtomicU64,
    /// Points to the caller's [`TaskFn`]. Only a thread that has claimed a task may follow the pointer.
    task: AtomicPtr<()>,
}

/// Gives a value its own cache line, so that a thread spinning on it is not disturbed by writes to other fields. False
/// sharing would move the line between cores each time.
#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

impl Board {
    /// Runs `task` for each index below `count`, and calls `announce` once helpers can claim the tasks. If the board is
    /// already in use, as in a nested call, the caller runs all tasks itself and does not call `announce`.
    pub fn share(&self, count: u32, task: TaskFn, announce: impl FnOnce()) {
        if self.in_use.swap(true, Acquire) {
            return (0..count as usize).for_each(task);
        }
        self.offer.0.task.store((&raw const task).cast_mut().cast(), Relaxed);
        self.offer.0.unclaimed.store(count.into(), Release);

        let round = Round { board: self, count: count.into() };
        announce();
        // The caller takes tasks from the front and helpers from the back, so from call to call the same data tends to
        // stay in the same core's cache.
        while let Some((index, _)) = self.claim(|word| word + (1 << 32)) {
            task(index);
        }
        if let Some(payload) = ManuallyDrop::new(round).close() {
            panic::resume_unwind(payload);
        }
    }

    /// Runs the tasks that are on offer, and returns whether there were any.
    #[inline]
    pub fn help(&self) -> bool {
        let mut finished = 0;
        while let Some((_, end)) = self.claim(|word| word - 1) {
            // SAFETY: the claim acquired the caller's store of this pointer, and the caller keeps
            // the task alive until `finished_by_helpers` counts this claim.
            let task = unsafe { *self.offer.0.task.load(Relaxed).cast::<TaskFn>() };
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| task(end - 1))) {
                *lock(&self.helper_panic) = Some(payload);
            }
            finished += 1;
        }
        if finished > 0 {
            self.finished_by_helpers.0.fetch_add(finished, Release);
        }
        finished > 0
    }

    /// Claims a task at one end of the unclaimed range, and returns the range as it was before the claim.
    fn claim(&self, shrink: impl Fn(u64) -> u64) -> Option<(usize, usize)> {
        let halves = |word: u64| ((word >> 32) as usize, word as u32 as usize);
        let take = |word| (halves(word).0 < halves(word).1).then(|| shrink(word));
        self.offer.0.unclaimed.fetch_update(Acquire, Relaxed, take).ok().map(halves)
    }
}

/// A guard that withdraws the unclaimed tasks and waits for the claimed ones, even if the caller unwinds.
struct Round<'a> {
    board: &'a Board,
    count: u64,
}

impl Round<'_> {
    /// Ends the round, and returns the payload of a helper's panic if there was one.
    fn close(&self) -> Option<Box<dyn Any + Send>> {
        let board = self.board;
        let claimed = self.count - u64::from(board.offer.0.unclaimed.swap(0, Relaxed) as u32);
        // Spin rather than wait through rayon, which steals jobs: a stolen job would run under the caller's context.
        let mut spins = 0u32;
        while board.finished_by_helpers.0.load(Acquire) < claimed as usize {
            spins = spins.saturating_add(1);
            if spins < 2000 { hint::spin_loop() } else { thread::yield_now() }
        }
        board.finished_by_helpers.0.store(0, Relaxed);
        let payload = lock(&board.helper_panic).take();
        board.in_use.store(false, Release);
        payload
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
