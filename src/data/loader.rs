//! The data loader, which decides which examples go into each batch.

use std::{
    fmt,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use super::{Batches, Dataset};
use crate::{Blob, Context, DType, Device, Result, base::ensure, current, sample_permutation};

/// Splits a [`Dataset`] into batches, like PyTorch's `DataLoader`.
///
/// Batches are numbered from 0, and the numbering continues across epochs. A batch depends only on the seed and its
/// number, so a loader has no state to save. To resume, ask for the [`batches`](Loader::batches) from the number where
/// you stopped.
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

/// The settings that determine which examples a batch contains.
#[derive(Clone, Copy, Debug)]
struct Order {
    len: usize,
    batch_size: usize,
    drops_last: bool,
    seed: Option<u64>,
    rank: usize,
    ranks: usize,
}

/// Loads batches by their numbers, and caches the permutation of the latest epoch.
pub struct Reader<D> {
    dataset: Arc<D>,
    order: Order,
    shuffled: Option<(u64, Blob)>,
}

impl<D: Dataset> Loader<D> {
    /// Creates a loader that reads the dataset in order, and prefetches two batches. The last batch of an epoch may be
    /// smaller than `batch_size`.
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

    /// Shuffles the examples. Each epoch has its own random order, which `seed` determines.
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

    /// Drops the last batch of each epoch if it is incomplete, like PyTorch's `drop_last=True`. It is an error if that
    /// leaves no batch.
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
            "drop_last: the dataset has {len} examples, fewer than one batch of {batch_size}"
        );
        self.order.drops_last = true;
        Ok(self)
    }

    /// Splits each batch among `ranks` processes, and yields only the part for `rank`.
    ///
    /// All ranks take the same number of steps. Together they see the same examples as a single process would, and no
    /// example is repeated. The parts differ in size by at most 1, and may be empty, so weight each rank's mean by its
    /// fraction of [`Loader::batch_len`].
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

    /// Sets how many batches a background thread loads ahead, on its own CPU context. With 0, each batch is loaded on
    /// demand in the caller's context, which suits data that is already on a GPU.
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

    /// Returns the number of batches in an epoch, which is the same on every rank.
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

    /// Returns the number of examples in batch `number`, summed over all ranks.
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

    /// Returns the batches of one epoch. Epochs count from 0.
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

    /// Returns the batches whose numbers are in `numbers`. The range may span several epochs.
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

    /// Returns the range of the epoch's order that batch `number` covers, before sharding.
    fn places(&self, number: u64) -> Range<usize> {
        let start = (number % self.batches_per_epoch()) as usize * self.batch_size;
        start..self.len.min(start.saturating_add(self.batch_size))
    }
}

impl<D: Dataset> Reader<D> {
    /// Loads this rank's part of batch `number`, and restores the thread's random generator afterwards.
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
        // Each rank's part of each batch gets its own range of 2²⁰ generator counters. The key is the inverted seed, so
        // the random numbers differ from those of the shuffles, and of a context with the same seed.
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
