//! Which examples make each batch.

use std::{
    fmt,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use super::{Batches, Dataset};
use crate::{Blob, Context, DType, Device, Result, base::ensure, current, sample_permutation};

/// Cuts a [`Dataset`] into batches.
///
/// Batches are numbered from 0, on through the epochs. Each follows from the seed and its number alone. So a loader has
/// no state to save: to resume, ask for the [`batches`](Loader::batches) from where you stopped.
///
/// ```
/// # use blobmath::{data::*, *};
/// # let x = range(0, 10, 1, 1).eval()?;
/// let loader = Loader::new([x], 4)?.shuffle(7);
/// let [[resumed], [again]] = [loader.batches(4..).next().unwrap()?, loader.epoch(1).nth(1).unwrap()?];
/// assert_eq!(resumed.to_vec::<i32>()?, again.to_vec::<i32>()?);
/// # Ok::<(), Error>(())
/// ```
pub struct Loader<D> {
    dataset: Arc<D>,
    order: Order,
    prefetch: usize,
}

/// All that decides the examples of a batch.
#[derive(Clone, Copy, Debug)]
struct Order {
    len: usize,
    batch_size: usize,
    drops_last: bool,
    seed: Option<u64>,
    rank: usize,
    ranks: usize,
}

/// Loads batches by their numbers, and keeps the order of the latest epoch.
pub struct Reader<D> {
    dataset: Arc<D>,
    order: Order,
    shuffled: Option<(u64, Blob)>,
}

impl<D: Dataset> Loader<D> {
    /// In the order of the dataset. The last batch of an epoch may be smaller. Two batches are loaded ahead.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 4)?.epoch(0).count(), 3);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new(dataset: D, batch_size: usize) -> Result<Loader<D>> {
        let len = dataset.len();
        ensure!(len > 0, Argument, "Loader::new: the dataset has no examples");
        ensure!(
            batch_size > 0,
            Argument,
            "Loader::new: the batch size is 0, but must be 1 or more"
        );
        let order = Order { len, batch_size, drops_last: false, seed: None, rank: 0, ranks: 1 };
        Ok(Loader { dataset: Arc::new(dataset), order, prefetch: 2 })
    }

    /// Each epoch has a random order of its own, which follows from this seed.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// let [all] = Loader::new([x], 10)?.shuffle(0).epoch(0).next().unwrap()?;
    /// assert_eq!(all.sum(..).item()?, 45.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.order.seed = Some(seed);
        self
    }

    /// Leaves out the last batch of an epoch if it is smaller. It is an error if no batch is left.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 4)?.drop_last()?.epoch(0).count(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn drop_last(mut self) -> Result<Self> {
        let Order { len, batch_size, .. } = self.order;
        ensure!(
            len >= batch_size,
            Argument,
            "drop_last: {len} examples make no batch of {batch_size}"
        );
        self.order.drops_last = true;
        Ok(self)
    }

    /// Gives this rank's part of each batch. So all ranks take the same number of steps, on the examples that one process
    /// would have, and none is repeated. Parts differ in size by at most 1, and may be empty: weigh each rank's mean by its
    /// share of [`Loader::batch_len`].
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// let [own] = Loader::new([x], 4)?.shard(1, 2)?.epoch(0).next().unwrap()?;
    /// assert_eq!(own.to_vec::<i32>()?, [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shard(mut self, rank: usize, ranks: usize) -> Result<Self> {
        ensure!(rank < ranks, Argument, "shard: the rank is {rank}, but must be below {ranks}");
        (self.order.rank, self.order.ranks) = (rank, ranks);
        Ok(self)
    }

    /// How many batches a thread loads ahead, on a CPU context of its own. With 0, each is loaded when you ask for it, on
    /// your context, which suits data that is on a GPU already.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 5)?.prefetch(0).epoch(0).count(), 2);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn prefetch(self, batches: usize) -> Self {
        Loader { prefetch: batches, ..self }
    }

    /// The same on each rank.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 4)?.batches_per_epoch(), 3);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batches_per_epoch(&self) -> u64 {
        self.order.batches_per_epoch()
    }

    /// The examples in the batch of this number, over all ranks.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 4)?.batch_len(2), 2);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batch_len(&self, number: u64) -> usize {
        self.order.places(number).len()
    }

    /// The batches of one epoch, of which the first is 0.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 4)?.epoch(5).count(), 3);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn epoch(&self, epoch: u64) -> Batches<D> {
        let [first, end] =
            [epoch, epoch.saturating_add(1)].map(|it| it.saturating_mul(self.batches_per_epoch()));
        self.batches(first..end)
    }

    /// The batches with these numbers, which go on from one epoch into the next.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Loader::new([x], 4)?.batches(2..100).count(), 98);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batches(&self, numbers: impl RangeBounds<u64>) -> Batches<D> {
        let first = match numbers.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match numbers.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        Batches::new(
            Reader { dataset: self.dataset.clone(), order: self.order, shuffled: None },
            first..end,
            self.prefetch,
        )
    }
}

impl Order {
    fn batches_per_epoch(&self) -> u64 {
        (if self.drops_last {
            self.len / self.batch_size
        } else {
            self.len.div_ceil(self.batch_size)
        }) as u64
    }

    /// Where a whole batch lies in the order of its epoch.
    fn places(&self, number: u64) -> Range<usize> {
        let start = (number % self.batches_per_epoch()) as usize * self.batch_size;
        start..self.len.min(start.saturating_add(self.batch_size))
    }
}

impl<D: Dataset> Reader<D> {
    /// Leaves the thread's generator as it was.
    pub fn read(&mut self, number: u64) -> Result<D::Batch> {
        let (Order { seed, rank, ranks, .. }, whole) = (self.order, self.order.places(number));
        let border = |rank: usize| {
            whole.start + (whole.len() as u128 * rank as u128 / ranks as u128) as usize
        };
        let (own, epoch) =
            (border(rank)..border(rank + 1), number / self.order.batches_per_epoch());
        let positions: Vec<usize> = match seed {
            Some(seed) => self.order_of(seed, epoch)?[own].iter().map(|&at| at as usize).collect(),
            None => own.collect(),
        };
        // Each part of each batch has room for 2²⁰ draws, under another key than the orders and a context of the same seed.
        let part = number.wrapping_mul(ranks as u64).wrapping_add(rank as u64);
        let earlier = current::rng_state()?;
        current::set_rng_state([!seed.unwrap_or(0), part << 20])?;
        let batch = self.dataset.batch(&positions);
        current::set_rng_state(earlier)?;
        batch.map_err(|error| error.during(format_args!("batch {number}")))
    }

    fn order_of(&mut self, seed: u64, epoch: u64) -> Result<&[i64]> {
        let (_, order) = match self.shuffled.take().filter(|(known, _)| *known == epoch) {
            Some(known) => self.shuffled.insert(known),
            None => {
                let mut order = Blob::empty([self.order.len], DType::I64)?;
                Context::builder(Device::cpu()).threads(1).build()?.run(|| {
                    current::set_rng_state([seed, epoch])?;
                    sample_permutation(&mut order)
                })?;
                self.shuffled.insert((epoch, order))
            }
        };
        order.as_slice()
    }
}

impl<D> fmt::Debug for Loader<D> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Loader")
            .field("order", &self.order)
            .field("prefetch", &self.prefetch)
            .finish_non_exhaustive()
    }
}
