//! Collective operations among processes, over MPI. Needs the feature `mpi`.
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
//! Every rank makes the same calls in the same order, on operands of the same shapes and dtypes.
//! Their strides and devices may differ. What is on a GPU goes by way of the host.
//!
//! # Errors
//!
//! Each call first has the ranks compare what they were asked. If they differ, if one has a bad
//! argument or no memory, or if one has dropped its [`Team`], all get an error and nothing is
//! written. Where the ranks differ, its kind is `Shape`, `DType` or `Argument`, and where one has
//! left, `Device`. If a process dies or the network fails, MPI ends the whole job.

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

/// Some processes that compute together. It stays on the thread that made it.
///
/// Making it and dropping it are collective too: they wait for the other ranks.
pub struct Team(Link);

impl Team {
    /// All processes of the job. It starts MPI if nobody has, and then the last such team ends it.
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
    /// `Device` once MPI has ended, since it cannot start again, and on a thread that may not use it.
    pub fn world() -> Result<Team> {
        Link::world().map(Team).map_err(|error| error.during("world"))
    }

    /// The processes of a communicator that the application has. Its own messages are not disturbed.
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

    /// This process's number, from 0.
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

    /// The number of processes.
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

    /// This process's number among those on its host, by which it can pick a GPU.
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

    /// The number of processes that share this host's cores.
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

    /// Sets each element to the `Sum`, `Mean`, `Max` or `Min` of that element on all ranks.
    ///
    /// 16-bit floats add in `f32` and round once. Integers wrap at their own width, and have no
    /// `Mean`; bools have only `Max` and `Min`. NaN propagates.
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

    /// [`Team::all_reduce`] on each of a list, such as a model's gradients. The small ones travel
    /// together, in messages of some MiB.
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

    /// Gives every rank the elements of the rank `root`.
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

    /// `all[r]` becomes the `own` of rank `r`. The shape of `all` is the size followed by that of
    /// `own`, or [agrees](crate#rules-that-hold-everywhere) with that.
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
                ("the stack of each rank's own", &stacked),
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
    /// Ranks that still wait in a call get an error, rather than waiting for ever.
    fn drop(&mut self) {
        agreement::leave(&self.0);
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Team(rank {} of {})", self.rank(), self.size())
    }
}
