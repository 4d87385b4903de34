//! Times several contenders in interleaved rounds.

use std::time::{Duration, Instant};

use anyhow::Result;

const ROUNDS: usize = 5;

/// A contender is timed only once if one call takes this many times as long as ours, and also longer than 20 samples
/// should.
const HOPELESS: f64 = 4.0;

/// Runs the work the given number of times, and returns the total time in seconds.
pub type Timer<'a> = Box<dyn FnMut(u32) -> Result<f64> + 'a>;

pub fn of<'a>(mut work: impl FnMut() -> Result<()> + 'a) -> Timer<'a> {
    Box::new(move |times| {
        let start = Instant::now();
        (0..times).try_for_each(|_| work())?;
        Ok(start.elapsed().as_secs_f64())
    })
}

/// Returns a timer that copies `bytes` bytes, split among threads that do not synchronise while they copy.
pub fn copy(threads: usize, bytes: usize) -> Timer<'static> {
    let mut timer = blobmath_benches::copy(threads, bytes);
    Box::new(move |times| Ok(timer(times).as_secs_f64()))
}

/// Returns each timer's median time per call, in seconds. The first timer must be ours.
pub fn medians(mut timers: Vec<Timer>, sample: Duration) -> Result<Vec<f64>> {
    let sample = sample.as_secs_f64();
    let mut counts = Vec::new();
    let mut samples: Vec<Vec<f64>> = Vec::new();
    for timer in &mut timers {
        let (mut count, mut seconds) = (1, timer(1)?);
        while seconds < sample / 2.0 {
            count *= 4;
            seconds = timer(count)?;
        }
        let each = seconds / f64::from(count);
        counts.push((sample / each).ceil() as u32);
        samples.push(vec![each]);
    }
    let limit = (HOPELESS * samples[0][0]).max(20.0 * sample);
    for _ in 0..ROUNDS {
        for ((timer, samples), &count) in timers.iter_mut().zip(&mut samples).zip(&counts) {
            if samples[0] < limit {
                // An untimed run wakes the contender's threads and brings its data back into the caches.
                if samples[0] < 2.0 * sample {
                    timer(count.div_ceil(2))?;
                }
                samples.push(timer(count)? / f64::from(count));
            }
        }
    }
    let median = |mut samples: Vec<f64>| {
        let skipped = usize::from(samples.len() > 1);
        let middle = (samples.len() - skipped) / 2;
        *samples[skipped..].select_nth_unstable_by(middle, f64::total_cmp).1
    };
    Ok(samples.into_iter().map(median).collect())
}
