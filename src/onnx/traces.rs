//! Caches the traced expressions of recent runs, so that a run with the same input shapes need not build them again.

use std::sync::{
    Arc, Mutex, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use self_cell::self_cell;

use super::{execute, graph::Program};
use crate::{Blob, Expr, Result, Traced, current, eval_all};

const MAX_TRACES: usize = 8;

self_cell!(
    /// The expressions borrow the weights.
    struct Trace {
        owner: Arc<Program>,
        #[covariant]
        dependent: Traced,
    }
);

#[derive(Default)]
pub struct Traces {
    /// Each trace with the indices of its outputs. The most recently used is last.
    latest: Mutex<Vec<(Vec<usize>, Arc<Trace>)>>,
    /// Set once a run has read a value on the host or sampled random numbers, because its expressions then depend on
    /// more than shapes.
    is_untraceable: AtomicBool,
}

impl Traces {
    pub fn run<'a>(
        &self,
        program: &'a Arc<Program>,
        inputs: Vec<Expr<'a>>,
        outputs: Vec<usize>,
    ) -> Result<Vec<Blob>> {
        if !self.is_untraceable.load(Relaxed)
            && let Some(trace) = self.find_or_make(program, &inputs, &outputs)?
        {
            return trace.borrow_dependent().eval(&inputs);
        }
        let results = eval_all(execute::outputs(program, inputs, &outputs, false)?)?;
        // The untraced run succeeded, so the tracing did not fail because of bad input.
        self.is_untraceable.store(true, Relaxed);
        Ok(results)
    }

    fn find_or_make(
        &self,
        program: &Arc<Program>,
        inputs: &[Expr],
        outputs: &[usize],
    ) -> Result<Option<Arc<Trace>>> {
        let lock = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let mut latest = lock();
        if let Some(at) = latest
            .iter()
            .position(|(own, it)| own == outputs && it.borrow_dependent().accepts(inputs))
        {
            latest[at..].rotate_left(1);
            return Ok(latest.last().map(|(_, trace)| trace.clone()));
        }
        drop(latest);

        let generator = current::rng_state()?;
        let made = Trace::try_new(program.clone(), |program| {
            Traced::new(inputs.to_vec(), |inputs| execute::outputs(program, inputs, outputs, false))
        });
        if current::rng_state()? != generator {
            return current::set_rng_state(generator).map(|()| None);
        }
        let Ok(trace) = made.map(Arc::new) else { return Ok(None) };
        let mut latest = lock();
        if latest.len() == MAX_TRACES {
            latest.remove(0);
        }
        latest.push((outputs.into(), trace.clone()));
        Ok(Some(trace))
    }
}
