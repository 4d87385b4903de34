//! Learning rate schedules.

use std::{f64::consts::PI, fmt};

use super::settings::not_negative;
use crate::Result;

pub struct Schedule {
    /// Maps the number of completed steps to the base learning rate, to which the warm-up and the cosine decay are
    /// applied.
    pub rate: Box<dyn Fn(u64) -> f64 + Send + Sync>,
    pub warm_up: u64,
    /// The step at which the cosine decay ends, and the final learning rate.
    pub end: Option<(u64, f64)>,
}

impl Schedule {
    pub fn constant(rate: f64) -> Result<Schedule> {
        not_negative("the learning rate", rate).map(|rate| Schedule {
            rate: Box::new(move |_| rate),
            warm_up: 0,
            end: None,
        })
    }

    pub fn rate_after(&self, steps: u64) -> Result<f64> {
        let rate = not_negative(
            format_args!("the schedule's learning rate after {steps} steps"),
            (self.rate)(steps),
        )?;
        Ok(match self.end {
            _ if steps < self.warm_up => rate * (steps + 1) as f64 / self.warm_up as f64,
            Some((end, last)) if steps >= end => last,
            Some((end, last)) => {
                let progress = (steps - self.warm_up) as f64 / (end - self.warm_up) as f64;
                last + (rate - last) * (1.0 + libm::cos(PI * progress)) / 2.0
            }
            None => rate,
        })
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Schedule")
            .field("warm_up", &self.warm_up)
            .field("end", &self.end)
            .finish_non_exhaustive()
    }
}
