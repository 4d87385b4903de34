//! Tracks which workers have lost their device.

use std::sync::{Mutex, PoisonError};

pub struct Health {
    workers: usize,
    losses: Mutex<Vec<String>>,
}

impl Health {
    pub fn new(workers: usize) -> Health {
        Health { workers, losses: Mutex::default() }
    }

    /// Records that a worker has lost its device, and returns whether any worker still has one. Each worker calls this
    /// at most once.
    pub fn record_loss(&self, cause: String) -> bool {
        let mut losses = self.losses.lock().unwrap_or_else(PoisonError::into_inner);
        losses.push(cause);
        losses.len() < self.workers
    }

    pub fn first_loss(&self) -> Option<String> {
        self.losses.lock().unwrap_or_else(PoisonError::into_inner).first().cloned()
    }
}
