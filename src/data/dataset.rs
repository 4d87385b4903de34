//! The `Dataset` trait, which a loader reads its examples from.

use crate::{Blob, Bounds, Result, View, base::ensure, take};

/// A collection of examples with random access, like PyTorch's map-style `Dataset`. An array of blobs is a dataset: a
/// batch takes the same rows from each blob, as in PyTorch's `TensorDataset`. [`from_fn`] makes a dataset from a
/// closure.
///
/// ```
/// # use blobmath::{data::*, *};
/// # let x = range(0, 10, 1, 1).eval()?;
/// assert_eq!([x].batch(&[7, 2])?[0].to_vec::<i32>()?, [7, 2]);
/// # Ok::<(), Error>(())
/// ```
#[expect(clippy::len_without_is_empty, reason = "a loader refuses an empty one")]
pub trait Dataset: Send + Sync + 'static {
    /// The type of one batch, usually an array of blobs.
    type Batch: Send + 'static;

    /// Returns the number of examples.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert_eq!(Dataset::len(&[x]), 10);
    /// # Ok::<(), Error>(())
    /// ```
    fn len(&self) -> usize;

    /// Returns the examples at `positions` as one batch. A loader seeds the thread's random generator for each batch,
    /// so random augmentation is reproducible too.
    ///
    /// ```
    /// # use blobmath::{data::*, *};
    /// # let x = range(0, 10, 1, 1).eval()?;
    /// assert!([x].batch(&[10]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    fn batch(&self, positions: &[usize]) -> Result<Self::Batch>;
}

impl<const N: usize> Dataset for [Blob; N] {
    type Batch = [Blob; N];

    fn len(&self) -> usize {
        self.first().and_then(|blob| blob.shape().first().copied()).unwrap_or(0)
    }

    fn batch(&self, positions: &[usize]) -> Result<[Blob; N]> {
        let len = Dataset::len(self);
        ensure!(
            positions.iter().all(|&at| at < len),
            Index,
            "a position is out of range: the dataset has {len} examples"
        );
        let positions = Vec::from_iter(positions.iter().map(|&at| at as i64));
        let rows_of = |(index, all): (usize, &Blob)| {
            let shape = all.shape();
            ensure!(
                shape.first() == Some(&len),
                Shape,
                "blob {index} of the dataset is {shape}, but the first has {len} rows"
            );
            let mut rows = Blob::empty([&[positions.len()], &shape[1..]].concat(), all.dtype())?;
            // The positions are already checked. `Clip` avoids a second check, which would make the host wait for a
            // GPU.
            take(Bounds::Clip, View::from_slice([positions.len()], &positions)?, all, &mut rows)
                .map(|()| rows)
        };
        let batch = self.iter().enumerate().map(rows_of).collect::<Result<Vec<_>>>()?;
        Ok(batch.try_into().expect("the batch has one entry for each blob"))
    }
}

/// Creates a dataset of `len` examples. The closure builds a batch from the positions of its examples.
///
/// ```
/// # use blobmath::{data::*, *};
/// let squares = from_fn(100, |positions| Ok(Vec::from_iter(positions.iter().map(|at| at * at))));
/// assert_eq!(Loader::new(squares, 3)?.epoch(0).next().unwrap()?, [0, 1, 4]);
/// # Ok::<(), Error>(())
/// ```
pub fn from_fn<B: Send + 'static>(
    len: usize,
    batch: impl Fn(&[usize]) -> Result<B> + Send + Sync + 'static,
) -> impl Dataset<Batch = B> {
    FromFn(len, batch)
}

struct FromFn<F>(usize, F);

impl<B: Send + 'static, F: Fn(&[usize]) -> Result<B> + Send + Sync + 'static> Dataset
    for FromFn<F>
{
    type Batch = B;

    fn len(&self) -> usize {
        self.0
    }

    fn batch(&self, positions: &[usize]) -> Result<B> {
        self.1(positions)
    }
}
