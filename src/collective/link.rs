//! A private MPI communicator, and the broadcast and all-gather of raw bytes over it.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    mem,
    rc::{Rc, Weak},
    sync::OnceLock,
    thread::{self, ThreadId},
};

use mpi::{
    Threading,
    environment::{self, Universe},
    ffi,
    topology::SimpleCommunicator,
    traits::*,
};

use crate::base::{Result, ensure};

/// The maximum size of one message in bytes. MPI's counts are 32-bit, and a message of this size stays in the CPU
/// caches.
pub const PIECE: usize = 4 << 20;

pub struct Place {
    pub rank: usize,
    pub size: usize,
}

pub struct Link {
    pub communicator: SimpleCommunicator,
    pub place: Place,
    pub place_on_host: Place,
    /// The first rank that is known to have dropped its team.
    pub leaver: Cell<Option<usize>>,
    /// Set if this crate initialised MPI. It is the last field, so that it is dropped last.
    _universe: Option<Rc<Universe>>,
}

thread_local!(static UNIVERSE: RefCell<Weak<Universe>> = const { RefCell::new(Weak::new()) });

impl Link {
    pub fn world() -> Result<Link> {
        if let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) {
            let universe = Rc::new(universe);
            UNIVERSE.set(Rc::downgrade(&universe));
            return Link::of(&universe.world());
        }
        Link::of(&SimpleCommunicator::world())
    }

    pub fn of(theirs: &impl Communicator) -> Result<Link> {
        require_running()?;
        require_thread()?;
        ensure!(
            !theirs.test_inter(),
            Argument,
            "the communicator is an inter-communicator: merge it into an intra-communicator first"
        );
        let communicator = theirs.duplicate();
        // The bindings ignore MPI's status codes, so an inherited error handler that returns would hide failures.
        // SAFETY: the communicator is alive, and the handler is a predefined one.
        unsafe { ffi::MPI_Comm_set_errhandler(communicator.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL) };
        let place =
            |of: &SimpleCommunicator| Place { rank: of.rank() as usize, size: of.size() as usize };
        Ok(Link {
            place: place(&communicator),
            place_on_host: place(&communicator.split_shared(0)),
            communicator,
            leaver: Cell::new(None),
            _universe: UNIVERSE.try_with(|universe| universe.borrow().upgrade()).ok().flatten(),
        })
    }

    pub fn broadcast(&self, root: usize, bytes: &mut [u8]) {
        let root = self.communicator.process_at_rank(root as i32);
        bytes.chunks_mut(PIECE).for_each(|piece| root.broadcast_into(piece));
    }

    /// Gathers each rank's `own` into `all`, which must have room for the bytes of all ranks.
    pub fn all_gather(&self, own: &[u8], all: &mut [u8]) {
        if own.len() <= PIECE && i32::try_from(all.len()).is_ok() {
            return self.communicator.all_gather_into(own, all);
        }
        for (rank, part) in all.chunks_mut(own.len()).enumerate() {
            if rank == self.place.rank {
                part.copy_from_slice(own);
            }
            self.broadcast(rank, part);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Freeing a communicator after the application has finalised MPI would abort the process.
        if environment::is_finalized() {
            mem::forget(mem::replace(&mut self.communicator, SimpleCommunicator::world()));
        }
    }
}

pub fn require_running() -> Result<()> {
    ensure!(environment::is_initialized(), Device, "MPI has not been started");
    ensure!(
        !environment::is_finalized(),
        Device,
        "MPI has ended, and cannot start again: keep one `Team` alive"
    );
    Ok(())
}

fn require_thread() -> Result<()> {
    static USER: OnceLock<ThreadId> = OnceLock::new();
    let (this, mut is_main) = (thread::current().id(), 0);
    // SAFETY: MPI is running, and allows any thread to call this function.
    unsafe { ffi::MPI_Is_thread_main(&mut is_main) };
    let may_call = match environment::threading_support() {
        Threading::Single | Threading::Funneled => is_main != 0,
        // MPI allows any thread, but only one at a time. The only way to guarantee that is to always use the same
        // thread.
        Threading::Serialized => *USER.get_or_init(|| this) == this,
        Threading::Multiple => true,
    };
    ensure!(
        may_call,
        Device,
        "MPI is restricted to another thread: to use it from several threads, initialise it yourself with `Threading::Multiple`"
    );
    Ok(())
}
