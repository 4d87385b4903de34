//! Collective operations between processes over MPI, like `torch.distributed`. Needs the feature `mpi`.
//!
//! ```
//! # use blobmath::*;
//! let team = collective::Team::world()?; // the processes that `mpiexec` started, or just this one
//! let mut gradient = Blob::full([3], team.rank() as f32)?;
//! team.all_reduce(Reducer::Mean, &mut gradient)?;
//! assert_eq!(gradient.as_slice::<f32>()?, [(team.size() - 1) as f32 / 2.0; 3]);
//! # Ok::<(), Error>(())
//! ```
//!
//! Every rank must make the same calls in the same order, on operands of the same shapes and dtypes. Strides and
//! devices may differ between ranks. Data on a GPU is staged through the host.
//!
//! # Errors
//!
//! Each call starts with the ranks comparing their arguments. If the calls differ, if a rank has a bad argument or is
//! out of memory, or if a rank has dropped its [`Team`], every rank gets an error and nothing is written. The error's
//! kind is `Shape`, `DType` or `Argument` if the calls differ, and `Device` if a rank has left. If a process dies or
//! the network fails, MPI aborts the whole job.

mod agreement;
mod link;
mod message;
mod reduction;

use std::{fmt, slice};

use agreement::Request;
use link::Link;
use message::Message;
/// The version of the `mpi` crate whose communicators [`Team::of`] takes.
pub use mpi;
use mpi::topology::Communicator;
use reduction::Reduction;

use crate::{
    base::{DType, Reducer, Result, Shape, ensure},
    blob::{AsView, AsViewMut, Blob, View, ViewMut},
};

/// A group of processes that compute together, like PyTorch's `ProcessGroup`. It stays on the thread that created it.
///
/// Creating and dropping a team are collective operations too: they wait for the other ranks.
pub struct Team(Link);

impl Team {
    /// Creates a team of all processes in the job. If MPI is not yet initialised, this initialises it, and MPI is then
    /// finalised when the last team is dropped.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// println!("{team:?}");
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Device` if MPI has been finalised, since it cannot be initialised again, or if this thread may not call MPI.
    pub fn world() -> Result<Team> {
        Link::world().map(Team).map_err(|error| error.during("world"))
    }

    /// Creates a team from one of the application's communicators. The team uses a duplicate, so the application's own
    /// messages are not disturbed.
    ///
    /// ```
    /// # use blobmath::{collective::{Team, mpi}, *};
    /// let universe = mpi::initialize().unwrap();
    /// let team = Team::of(&universe.world())?;
    /// assert!(team.rank() < team.size());
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Team::world`], and `Argument` for an inter-communicator.
    pub fn of(communicator: &impl Communicator) -> Result<Team> {
        Link::of(communicator).map(Team).map_err(|error| error.during("Team::of"))
    }

    /// This process's rank, counting from 0, like `torch.distributed.get_rank`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// if team.rank() == 0 {
    ///     println!("only one process reports");
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rank(&self) -> usize {
        self.0.place.rank
    }

    /// The number of processes, like `torch.distributed.get_world_size`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// assert!(team.rank() < team.size());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn size(&self) -> usize {
        self.0.place.size
    }

    /// This process's rank among the processes on its host, like `LOCAL_RANK` under `torchrun`. Use it to pick a GPU.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// let gpu: Device = format!("cuda:{}", team.local_rank()).parse()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn local_rank(&self) -> usize {
        self.0.place_on_host.rank
    }

    /// The number of the team's processes on this host, which share its cores.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// let threads = (64 / team.local_size()).max(1);
    /// Context::builder(Device::cpu()).threads(threads).build()?.pin()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn local_size(&self) -> usize {
        self.0.place_on_host.size
    }

    /// Replaces each element with its `Sum`, `Mean`, `Max` or `Min` over all ranks, like
    /// `torch.distributed.all_reduce`.
    ///
    /// 16-bit floats are added in `f32` and rounded once. Integers wrap at their own width, and do not support `Mean`.
    /// Bools support only `Max` and `Min`. NaN propagates.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// let mut count = [1];
    /// team.all_reduce(Reducer::Sum, &mut count)?;
    /// assert_eq!(count, [team.size() as i32]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [the module](self#errors).
    pub fn all_reduce(&self, reducer: Reducer, blob: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
        self.reduce(reducer, slice::from_mut(&mut blob.as_view_mut()))
            .map_err(|error| error.during("all_reduce"))
    }

    /// Applies [`Team::all_reduce`] to each blob in a list, such as a model's gradients. Small blobs are bucketed into
    /// messages of a few MiB.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// let mut gradients = [Blob::full([784, 256], 1f32)?, Blob::full([256], 1f32)?];
    /// team.all_reduce_many(Reducer::Sum, &mut gradients)?;
    /// assert_eq!(asum(&gradients[1])?, team.size() as f64);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [the module](self#errors).
    pub fn all_reduce_many(
        &self,
        reducer: Reducer,
        blobs: impl IntoIterator<Item = impl AsViewMut>,
    ) -> Result<()> {
        let mut blobs = Vec::from_iter(blobs);
        let mut views = Vec::from_iter(blobs.iter_mut().map(AsViewMut::as_view_mut));
        self.reduce(reducer, &mut views).map_err(|error| error.during("all_reduce_many"))
    }

    /// Copies `blob` from rank `root` to every other rank, like `torch.distributed.broadcast`.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// let mut seed = [team.rank() as u64 + 7];
    /// team.broadcast(0, &mut seed)?;
    /// assert_eq!(seed, [7]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [the module](self#errors).
    pub fn broadcast(&self, root: usize, blob: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
        self.spread(root, blob.as_view_mut()).map_err(|error| error.during("broadcast"))
    }

    /// Gathers `own` from every rank, so that `all[r]` holds the `own` of rank `r`, like
    /// `torch.distributed.all_gather_into_tensor`.
    ///
    /// The shape of `all` must be the number of ranks followed by the shape of `own`, or must
    /// [agree](crate#rules-that-hold-everywhere) with that shape.
    ///
    /// ```
    /// # use blobmath::*;
    /// let team = collective::Team::world()?;
    /// let mut ranks = vec![0; team.size()];
    /// team.all_gather([team.rank() as i32], &mut ranks)?;
    /// assert_eq!(ranks[team.size() - 1] + 1, team.size() as i32);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [the module](self#errors).
    pub fn all_gather(&self, own: impl AsView, all: &mut (impl AsViewMut + ?Sized)) -> Result<()> {
        self.gather(own.as_view(), all.as_view_mut()).map_err(|error| error.during("all_gather"))
    }

    fn reduce(&self, reducer: Reducer, views: &mut [ViewMut]) -> Result<()> {
        let request = Request::new(format!("a {reducer:?}"), views.iter().map(ViewMut::view));
        let prepared = Reduction::new(reducer, views, self.size()).and_then(|reduction| {
            Ok((Message::all(views, |dtype| reduction.dtype_in_transit(dtype))?, reduction))
        });
        let (mut messages, mut reduction) = request.settle(&self.0, prepared)?;
        for message in &mut messages {
            reduction.run(&self.0, message)?;
        }
        messages.into_iter().try_for_each(Message::deliver)
    }

    fn spread(&self, root: usize, view: ViewMut) -> Result<()> {
        let request = Request::new(format!("a broadcast from {root}"), [view.view()]);
        let prepare = || {
            ensure!(
                root < self.size(),
                Argument,
                "the root is {root}, but there are {} ranks",
                self.size()
            );
            Message::of(view)
        };
        let mut message = request.settle(&self.0, prepare())?;
        self.0.broadcast(root, message.bytes()?);
        message.deliver()
    }

    fn gather(&self, own: View, all: ViewMut) -> Result<()> {
        let request = Request::new("a gathering".into(), [own.reborrow()]);
        let spare = &mut None;
        let prepare = move || {
            let spare = spare;
            let stacked = Shape::of([self.size()].into_iter().chain(own.shape().iter().copied()));
            DType::require_same(("own", own.dtype()), ("all", all.dtype()))?;
            Shape::require_agreement(
                ("`own` stacked over all ranks", &stacked),
                ("all", all.shape()),
            )?;
            let dense = if own.layout().is_dense() {
                own
            } else {
                Blob::view(spare.insert(own.to_blob()?))
            };
            Ok((dense.into_bytes()?, Message::of(all)?))
        };
        let (own, mut message) = request.settle(&self.0, prepare())?;
        self.0.all_gather(own, message.bytes()?);
        message.deliver()
    }
}

impl Drop for Team {
    /// Tells the other ranks, so that any that are waiting in a call get an error instead of hanging.
    fn drop(&mut self) {
        agreement::leave(&self.0);
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Team(rank {} of {})", self.rank(), self.size())
    }
}
