//! Carries an error out of tasks that run on several threads.

use std::sync::Mutex;

use crate::base::{Error, Result, lock};

/// Keeps the error with the lowest position, so that the reported error does not depend on thread timing.
#[derive(Default)]
pub struct FirstError(Mutex<Option<(usize, Error)>>);

impl FirstError {
    pub fn note(&self, position: usize, result: Result<()>) {
        if let Err(error) = result {
            let mut first = lock(&self.0);
            if first.as_ref().is_none_or(|(earliest, _)| position < *earliest) {
                *first = Some((position, error));
            }
        }
    }

    /// The error with its position, if a task has failed.
    pub fn finish(&self) -> Result<(), (usize, Error)> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}
