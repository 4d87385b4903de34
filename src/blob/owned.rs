//! `Blob`, the array type that owns its elements.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{View, ViewMut, launch};
use crate::{
    base::{DType, Element, Layout, Relayout, Result, Scalar, Shape},
    context::{Session, with_session},
    memory::{Recipe, Storage},
};

/// A dense array that owns its elements, like a PyTorch tensor or a NumPy array. It has a shape, a dtype that is known
/// at run time, and a transpose flag.
///
/// A blob is not tied to a device. It is copied to a device when a thread on that device first reads it, so threads on
/// different devices can share it through `&` or `Arc`. `clone` copies the elements, and panics where [`Blob::to_blob`]
/// would return an error.
///
/// ```
/// # use blobmath::*;
/// let m = Blob::from_vec([2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// assert_eq!(m.t().shape(), [3, 2]);
/// assert_eq!(m.slice(1, 1..)?.to_vec::<f32>()?, [2.0, 3.0, 5.0, 6.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Blob {
    pub(super) storage: Storage,
    dtype: DType,
    /// The logical layout, with the transpose flag applied.
    layout: Layout,
    /// The stored layout. `Some` while the transpose flag is set.
    untransposed: Option<Box<Layout>>,
}

impl Blob {
    /// Creates a blob of zeros, like `torch.zeros`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::zeros([2], DType::I32)?.as_slice::<i32>()?, [0, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` if the rank is above 32 or the size overflows, and `OutOfMemory`.
    #[track_caller]
    pub fn zeros(shape: impl Into<Shape>, dtype: DType) -> Result<Blob> {
        let shape = shape.into();
        with_session("zeros", |session| {
            if session.transfers.device.is_some() {
                return Blob::filled(session, shape, dtype, Scalar::Int(0));
            }
            let layout = Layout::dense(shape)?;
            Ok(Blob::holding(
                Storage::zeros(dtype, layout.len(), &session.transfers)?,
                dtype,
                layout,
            ))
        })
    }

    /// Creates a blob that is meant to be overwritten, like `torch.empty`, except that it reads as zeros. Its memory is
    /// allocated on first use, and is cleared only if that use is a read or a partial write.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut y = Blob::empty([2], DType::F64)?;
    /// sqrt([4.0, 9.0], &mut y)?;
    /// assert_eq!(y.as_slice::<f64>()?, [2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` if the rank is above 32 or the size overflows.
    pub fn empty(shape: impl Into<Shape>, dtype: DType) -> Result<Blob> {
        let blank =
            |layout: Layout| Ok(Blob::holding(Storage::blank(dtype, layout.len())?, dtype, layout));
        Layout::dense(shape.into()).and_then(blank).map_err(|error| error.during("empty"))
    }

    /// Creates a blob with `value` in every element, like `torch.full`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::full([2, 3], 0.5f32)?.dtype(), DType::F32);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Blob::zeros`].
    #[track_caller]
    pub fn full<T: Element>(shape: impl Into<Shape>, value: T) -> Result<Blob> {
        let shape = shape.into();
        with_session("full", |session| Blob::filled(session, shape, T::DTYPE, value.to_scalar()))
    }

    fn filled(session: &Session, shape: Shape, dtype: DType, value: Scalar) -> Result<Blob> {
        let mut blob = Blob::unwritten(shape, dtype)?;
        launch::fill(session, value, &mut blob.view_mut())?;
        Ok(blob)
    }

    /// Creates a blob from a vector of elements in row-major order. It takes over the vector's memory, so nothing is
    /// copied.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` unless the shape has as many elements as the vector.
    pub fn from_vec<T: Element>(shape: impl Into<Shape>, data: Vec<T>) -> Result<Blob> {
        let layout =
            Layout::over(shape.into(), data.len()).map_err(|error| error.during("from_vec"))?;
        Ok(Blob::holding(Storage::from_vec(data)?, T::DTYPE, layout))
    }

    /// Creates a blob whose memory is not allocated until a kernel overwrites it.
    pub(crate) fn unwritten(shape: Shape, dtype: DType) -> Result<Blob> {
        let layout = Layout::dense(shape)?;
        Ok(Blob::holding(Storage::new(dtype, layout.len())?, dtype, layout))
    }

    #[inline(always)]
    pub(crate) fn unwritten_vector(
        len: usize,
        dtype: DType,
        arena: Option<&std::sync::Arc<crate::memory::Arena>>,
    ) -> Result<Blob> {
        let storage = match arena {
            Some(arena) => Storage::in_arena(dtype, len, arena)?,
            None => Storage::new(dtype, len)?,
        };
        Ok(Blob::holding(storage, dtype, Layout::vector(len)))
    }

    #[inline]
    pub(super) fn holding(storage: Storage, dtype: DType, layout: Layout) -> Blob {
        Blob { storage, dtype, layout, untransposed: None }
    }

    /// Converts the blob to a vector in logical row-major order. A blob from [`Blob::from_vec`] returns its original
    /// allocation.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::full([2], 7u8)?.into_vec::<u8>()?, [7, 7]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `DType` unless the elements are `T`s.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>> {
        self.view().require_element::<T>().map_err(|error| error.during("into_vec"))?;
        let own = if self.layout.is_dense() { self.storage.take_vec() } else { None };
        own.map_or_else(|| self.to_vec(), Ok)
    }

    /// Returns the elements as a mutable slice of host memory.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut x = Blob::zeros([2], DType::F32)?;
    /// x.as_mut_slice::<f32>()?[1] = 5.0;
    /// assert_eq!(x.as_slice::<f32>()?, [0.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `DType` unless the elements are `T`s, and `Shape` if the transpose flag puts them out of row-major order.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut().into_mut_slice("as_mut_slice")
    }

    /// Returns whether the transpose flag is set.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert!(!Blob::zeros([2, 3], DType::F32)?.is_transposed());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn is_transposed(&self) -> bool {
        self.untransposed.is_some()
    }

    /// Sets or clears the transpose flag, without moving any element.
    ///
    /// While the flag is set, the blob is a matrix: all axes after the first are flattened into one, and the result is
    /// transposed. Clearing the flag restores the stored shape. For rank 0 and 1, this method does nothing.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// m.set_transposed(true);
    /// assert_eq!(m.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn set_transposed(&mut self, transposed: bool) {
        self.storage.stamp = 0;
        if !transposed {
            self.untransposed.take().into_iter().for_each(|stored| self.layout = *stored);
        } else if !self.is_transposed() && self.layout.shape().len() >= 2 {
            let logical = self.layout.transposed().expect("dense strides express any shape");
            self.untransposed = Some(Box::new(std::mem::replace(&mut self.layout, logical)));
        }
    }

    /// Changes the blob to any new shape, like NumPy's `ndarray.resize`. The allocation is reused if it is large
    /// enough.
    ///
    /// Elements keep their stored order, new elements are zero, and the transpose flag is cleared. So the elements keep
    /// their indices only if nothing but axis 0 changes.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// m.resize([3, 3])?;
    /// assert_eq!(m.as_slice::<i32>()?, [1, 2, 3, 4, 5, 6, 0, 0, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Blob::zeros`].
    pub fn resize(&mut self, shape: impl Into<Shape>) -> Result<()> {
        let shape = shape.into();
        with_session("resize", |session| {
            let layout = Layout::dense(shape)?;
            self.storage.resize(layout.len(), &session.transfers)?;
            (self.layout, self.untransposed) = (layout, None);
            Ok(())
        })
    }

    /// Allows matrix products to cache a packed copy of the blob. Use it for weights that are read far more often than
    /// they are written.
    ///
    /// On the CPU, this applies when the blob or its transpose is the right operand. Each row of such a product is
    /// bit-identical whatever other rows are in the batch.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut weights = Blob::full([64, 1], 0.5)?;
    /// weights.keep_packed(true);
    /// assert_eq!(dot(&[1.0; 64], &weights).item()?, 32.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn keep_packed(&mut self, keep: bool) {
        self.storage.keep_packed(keep);
    }

    /// Copies the blob to the calling thread's device now, rather than on first use.
    ///
    /// ```
    /// # use blobmath::*;
    /// let batch = Blob::from_vec([4], vec![0f32; 4])?;
    /// batch.prefetch()?;
    /// let uploaded = current::stats()?.bytes_uploaded;
    /// asum(&batch)?;
    /// assert_eq!(current::stats()?.bytes_uploaded, uploaded);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `OutOfMemory`, and `Device` if the copy fails.
    pub fn prefetch(&self) -> Result<()> {
        let held = self.view().frozen(false).map_or(self, |frozen| &frozen.matrix.panels);
        with_session("prefetch", |session| held.view().input(session).map(drop))
    }

    /// Makes the next read on the host wait only for the work that is queued so far. A loop can then log the loss of an
    /// earlier step while a GPU runs later steps. On the CPU, this does nothing.
    pub(crate) fn prepare_download(&self) -> Result<()> {
        with_session("prepare_download", |session| {
            session
                .transfers
                .device
                .iter()
                .try_for_each(|memory| self.storage.prepare_download(&**memory))
        })
    }

    /// Frees the blob's device memory, and keeps only the copy on the host.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut x = Blob::full([], 3.0)?;
    /// x.evict()?;
    /// assert_eq!(x.item()?, 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `OutOfMemory`, and `Device` if the copy fails.
    pub fn evict(&mut self) -> Result<()> {
        with_session("evict", |session| self.storage.evict(&session.transfers))
    }

    /// Gives the blobs a common stamp, so that [`Blob::shares_stamp`] is true for any two of them until either is
    /// written.
    pub(crate) fn stamp<'b>(blobs: impl IntoIterator<Item = &'b mut Blob>) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let stamp = NEXT.fetch_add(1, Ordering::Relaxed);
        blobs.into_iter().for_each(|blob| blob.storage.stamp = stamp);
    }

    pub(crate) fn shares_stamp(&self, other: &Blob) -> bool {
        self.storage.stamp != 0 && self.storage.stamp == other.storage.stamp
    }

    /// Returns a read-only view of the whole blob.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.view().index(1, 0)?.to_vec::<i32>()?, [1, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn view(&self) -> View<'_> {
        let is_flattened =
            self.untransposed.as_ref().is_some_and(|stored| stored.shape().len() > 2);
        View { is_flattened, ..View::stored(&self.storage, self.dtype, &self.layout) }
    }

    /// Returns a mutable view of the whole blob.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// zero(&mut m.view_mut().index(1, 0)?)?;
    /// assert_eq!(m.as_slice::<i32>()?, [0, 2, 3, 0, 5, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::stored(&mut self.storage, self.dtype, &self.layout)
    }

    /// Equivalent to `view().through(relayout, start)`.
    #[inline(always)]
    pub(crate) fn through<'a>(
        &'a self,
        relayout: &'a Relayout,
        start: impl Fn(u32) -> usize,
    ) -> View<'a> {
        View { layout: relayout.shifted(&self.layout, start), ..self.view() }
    }

    /// Equivalent to `view_mut().through(relayout)`.
    #[inline(always)]
    pub(crate) fn through_mut<'a>(&'a mut self, relayout: &'a Relayout) -> ViewMut<'a> {
        let layout = relayout.apply_to_output(&self.layout);
        ViewMut { layout, ..ViewMut::stored(&mut self.storage, self.dtype, &self.layout) }
    }

    /// Replaces the layout with another dense layout of the same number of elements. The transpose flag must be clear.
    #[inline]
    pub(crate) fn set_layout(&mut self, layout: &Layout) {
        assert!(layout.is_dense() && layout.offset() == 0 && layout.len() == self.storage.len());
        self.layout.clone_from(layout);
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }
}

impl Clone for Blob {
    /// Copies the elements in their stored order, and keeps the transpose flag and the `keep_packed` setting.
    fn clone(&self) -> Blob {
        let stored = self.untransposed.as_deref().unwrap_or(&self.layout);
        let view = View::stored(&self.storage, self.dtype, stored);
        let copy = match view.frozen(false) {
            Some(frozen) => Blob::from_frozen(frozen.clone(), self.dtype),
            None => view.to_blob(),
        };
        let mut copy = copy.unwrap_or_else(|error| panic!("cannot clone a blob: {error}"));
        copy.set_transposed(self.is_transposed());
        copy.keep_packed(self.storage.packed().is_some());
        copy
    }
}

/// Support for the parameters of `nn`.
impl Blob {
    /// Creates a blob whose elements `recipe` generates on the first read. If the blob is overwritten first, they are
    /// never generated.
    pub(crate) fn deferred(shape: Shape, dtype: DType, recipe: Recipe) -> Result<Blob> {
        let layout = Layout::dense(shape)?;
        Ok(Blob::holding(Storage::deferred(dtype, layout.len(), recipe)?, dtype, layout))
    }

    /// Returns a deferred blob with the same recipe in `dtype`. Returns `None` unless this is an untransposed `f32`
    /// blob whose elements are still deferred.
    pub(crate) fn deferred_cast(&self, dtype: DType) -> Option<Blob> {
        let recipe = self
            .storage
            .unused_recipe()
            .filter(|_| self.dtype == DType::F32 && !self.is_transposed())?;
        Blob::deferred(self.shape().clone(), dtype, recipe.clone()).ok()
    }

    /// Replaces this blob with `new`, and keeps this blob's [`Blob::keep_packed`] setting.
    pub(crate) fn replace_with(&mut self, mut new: Blob) {
        new.keep_packed(self.view().is_kept_packed());
        *self = new;
    }

    /// Records the blob's name in a model. If the known name ends in `name`, it came from an enclosing model, and is
    /// kept.
    pub(crate) fn note_name(&self, name: &str) {
        let mut known = self.storage.name();
        if !known.ends_with(&format!(".{name}")) {
            name.clone_into(&mut known);
        }
    }
}
