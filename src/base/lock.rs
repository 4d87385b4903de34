use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: what our mutexes guard is whole between any two statements, and one thread's
/// panic must not fail the others.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
