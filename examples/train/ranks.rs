//! Data-parallel training over MPI: each process (rank) takes a part of every batch. Without the feature `mpi`, there
//! is a single rank.

use std::{num::NonZeroUsize, thread};

#[cfg(feature = "mpi")]
use blobmath::collective::Team;
use blobmath::{AsViewMut, Blob, Device, Reducer, Result, scale};
use blobmath_examples::Fallible;

pub struct Ranks(Option<Team>);

impl Ranks {
    /// Joins all the processes that the launcher, such as `mpiexec`, has started.
    pub fn of_the_job() -> Fallible<Ranks> {
        #[cfg(feature = "mpi")]
        return Ok(Ranks(Some(Team::world()?)));
        #[cfg(not(feature = "mpi"))]
        require_one_process(|name| std::env::var(name).ok()).map(|()| Ranks(None))
    }

    #[cfg(test)]
    pub fn alone() -> Ranks {
        Ranks(None)
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, Team::rank)
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, Team::size)
    }

    /// Returns this rank's share of its host's cores.
    pub fn threads(&self) -> usize {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        (cores / self.0.as_ref().map_or(1, Team::local_size)).max(1)
    }

    /// Returns this rank's device. The ranks of a host are assigned round-robin to the devices of the same kind as
    /// `first`, starting at `first`.
    pub fn device(&self, first: &Device) -> Device {
        let (name, turn) = (first.to_string(), self.0.as_ref().map_or(0, Team::local_rank));
        let Some(colon) = name.find(':').filter(|_| turn > 0) else { return first.clone() };
        let mut alike = Device::all();
        alike.retain(|device| device.to_string().starts_with(&name[..=colon]));
        let start = alike.iter().position(|device| device == first);
        start.map_or(first, |start| &alike[(start + turn) % alike.len()]).clone()
    }

    /// Replaces each mean over this rank's examples by the mean over all ranks' examples. `weight` is this rank's
    /// fraction of the examples.
    pub fn average<'a>(
        &self,
        weight: f64,
        means: impl Iterator<Item = &'a mut Blob>,
    ) -> Result<()> {
        let Some(team) = self.0.as_ref().filter(|team| team.size() > 1) else { return Ok(()) };
        let mut means = Vec::from_iter(means);
        means.iter_mut().try_for_each(|mean| scale(weight, mean))?;
        team.all_reduce_many(Reducer::Sum, means)
    }

    /// Broadcasts `values` from rank 0 to all ranks.
    pub fn follow_the_first(&self, values: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |team| team.broadcast(0, values))
    }
}

/// Fails if several processes were launched. Without MPI, each would train alone and overwrite the others' checkpoint.
#[cfg(any(test, not(feature = "mpi")))]
pub fn require_one_process(variable: impl Fn(&str) -> Option<String>) -> Fallible<()> {
    // MPICH's `mpiexec`, Open MPI's `mpiexec` and Slurm's `srun` set these. `SLURM_NTASKS` is not
    // among them, because `sbatch` sets it for a script that runs only once.
    for name in ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"] {
        if let Some(size @ 2u64..) = variable(name).and_then(|size| size.parse().ok()) {
            return Err(format!(
                "{name} says that {size} processes were launched, but this build has no MPI: \
                 build it with `--features mpi`, or launch one process"
            )
            .into());
        }
    }
    Ok(())
}

/// An uninhabited stand-in for `collective::Team`, so that the code above compiles with and without MPI.
#[cfg(not(feature = "mpi"))]
enum Team {}

#[cfg(not(feature = "mpi"))]
#[rustfmt::skip]
impl Team {
    fn rank(&self) -> usize { match *self {} }
    fn size(&self) -> usize { match *self {} }
    fn local_rank(&self) -> usize { match *self {} }
    fn local_size(&self) -> usize { match *self {} }
    fn all_reduce_many(&self, _: Reducer, _: Vec<&mut Blob>) -> Result<()> { match *self {} }
    fn broadcast(&self, _: usize, _: &mut (impl AsViewMut + ?Sized)) -> Result<()> { match *self {} }
}
