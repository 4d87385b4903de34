//! The thread-local slot that holds each thread's context.

use std::{
    cell::{Cell, RefCell},
    mem,
    panic::Location,
};

use super::{ContextBuilder, Session};
use crate::base::{Error, Result, cores, ensure, error};

struct Slot {
    /// Borrowed for the duration of each operation.
    session: RefCell<Option<Box<Session>>>,
    /// The number of `Context::run` calls in progress.
    loans: Cell<usize>,
}

thread_local! {
    static SLOT: Slot = const { Slot { session: RefCell::new(None), loans: Cell::new(0) } };
}

/// Runs the operation called `name` on the calling thread's context, and puts that name in its errors.
#[inline(always)]
#[track_caller]
pub(crate) fn with_session<R>(
    name: &'static str,
    operation: impl FnOnce(&Session) -> Result<R>,
) -> Result<R> {
    let location = Location::caller();
    let outcome = with_slot(|_, held| {
        match held {
            Some(session) => session,
            None => open_default(held)?,
        }
        .perform(name, location, operation)
    });
    outcome.map_err(|error| error.during(name))
}

#[cold]
fn open_default(held: &mut Option<Box<Session>>) -> Result<&Session> {
    *held = ContextBuilder::from_environment()?.build()?.0;
    Ok(held.as_deref().expect("a new context has a session"))
}

#[inline(always)]
fn with_slot<R>(work: impl FnOnce(&Slot, &mut Option<Box<Session>>) -> Result<R>) -> Result<R> {
    let outcome = SLOT.try_with(|slot| {
        let mut held = slot
            .session
            .try_borrow_mut()
            .map_err(|_| unreachable_context("is busy: a kernel cannot call an operation"))?;
        work(slot, &mut held)
    });
    outcome.unwrap_or_else(|_| {
        Err(unreachable_context("has been destroyed, as the thread is exiting"))
    })
}

#[cold]
fn unreachable_context(reason: &str) -> Error {
    error!(Device, "this thread's context {reason}")
}

pub(super) fn pin(mut session: Option<Box<Session>>) -> Result<()> {
    // Drop the old context only after the slot is released, since dropping its kernel table may call operations.
    with_slot(|slot, held| {
        ensure!(
            slot.loans.get() == 0,
            Argument,
            "a context cannot be pinned inside `Context::run`"
        );
        if let Some(ids) = session.as_ref().and_then(|session| session.cores.as_ref()) {
            cores::bind(ids)?;
        }
        mem::swap(held, &mut session);
        Ok(())
    })
}

/// A guard that swaps a session with the thread's own, and swaps them back when it is dropped.
pub(super) struct Loan<'a>(&'a mut Option<Box<Session>>);

impl<'a> Loan<'a> {
    /// Returns `None` if the slot cannot be accessed. Each operation then returns an error that gives the reason.
    pub fn new(session: &'a mut Option<Box<Session>>) -> Option<Loan<'a>> {
        trade(session, 1).ok().map(|()| Loan(session))
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let _ = trade(self.0, -1);
    }
}

fn trade(session: &mut Option<Box<Session>>, more_loans: isize) -> Result<()> {
    with_slot(|slot, held| {
        mem::swap(held, session);
        slot.loans.update(|loans| loans.wrapping_add_signed(more_loans));
        Ok(())
    })
}
