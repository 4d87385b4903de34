//! Timers that the speed census and the comparison with the peers share.

use std::{
    hint::black_box,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

/// Runs the work the given number of times, and returns the total time.
pub type Timer<'a> = Box<dyn FnMut(u32) -> Duration + 'a>;

/// Returns a timer that runs `work` on each share in its own thread, and reports the slowest thread's time.
pub fn in_parallel<'a, S: Send + 'a>(
    mut shares: Vec<S>,
    work: impl Fn(&mut S) + Sync + 'a,
) -> Timer<'a> {
    Box::new(move |times| {
        let (work, ready) = (&work, &Barrier::new(shares.len()));
        let timed = move |share: &mut S| {
            ready.wait();
            let start = Instant::now();
            (0..times).for_each(|_| work(black_box(&mut *share)));
            start.elapsed()
        };
        let (own, others) = shares.split_first_mut().expect("the thread count is at least 1");
        thread::scope(|scope| {
            let others: Vec<_> =
                others.iter_mut().map(|share| scope.spawn(move || timed(share))).collect();
            others.into_iter().fold(timed(own), |longest, other| {
                longest.max(other.join().expect("the work does not panic"))
            })
        })
    })
}

/// Returns a timer that copies `bytes` bytes, split among threads that do not synchronise while they copy.
pub fn copy(threads: usize, bytes: usize) -> Timer<'static> {
    let shares = vec![[vec![1u8; bytes / threads], vec![2u8; bytes / threads]]; threads];
    in_parallel(shares, |[from, to]| to.copy_from_slice(from))
}
