//! `View` and `ViewMut`: borrowed, strided arrays, and the methods that derive one view from another.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::RangeBounds, ptr::NonNull};

use crate::{
    base::{DType, Element, Layout, LayoutRef, Relayout, Result, Shape},
    memory::{Storage, prefetch_value},
};

/// A borrowed, strided view of a blob or of the caller's memory, like a view in NumPy or PyTorch.
///
/// The methods that derive one view from another never copy. A negative axis counts from the end, and an axis out of
/// range is a `Shape` error.
///
/// ```
/// # use blobmath::*;
/// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
/// assert_eq!(m.clone().step(-1, -2)?.to_vec::<i32>()?, [3, 1, 6, 4]);
/// assert_eq!(m.index(1, 0)?.broadcast([2, 2])?.to_vec::<i32>()?, [1, 4, 1, 4]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct View<'a> {
    pub(super) origin: Origin<&'a Storage>,
    pub(super) dtype: DType,
    /// Invariant: the layout addresses only elements of `origin`.
    pub(super) layout: LayoutRef<'a>,
    /// Whether the view comes from calling `t` on an array above rank 2, which flattens all axes after the first.
    pub(crate) is_flattened: bool,
}

/// A [`View`] that operations can write through.
///
/// ```
/// # use blobmath::*;
/// let mut data = [1.0, 2.0, 3.0, 4.0];
/// scale(10, &mut ViewMut::from_slice([2, 2], &mut data)?.index(1, 0)?)?;
/// assert_eq!(data, [10.0, 2.0, 30.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct ViewMut<'a> {
    pub(super) origin: Origin<&'a mut Storage>,
    pub(super) dtype: DType,
    /// Invariant: the layout addresses only elements of `origin`, and none of them twice.
    pub(super) layout: LayoutRef<'a>,
    /// Whether the view comes from calling `t` on an array above rank 2, which flattens all axes after the first.
    pub(crate) is_flattened: bool,
}

/// The memory that a layout's offsets are relative to. `S` is a reference to a `Storage`, and gives all variants its
/// lifetime.
#[derive(Clone, Copy)]
pub(super) enum Origin<S> {
    Stored(S),
    /// The caller's own memory.
    Lent(NonNull<u8>, PhantomData<S>),
    /// No memory: each element's value is its own position.
    Counter,
    /// An `ndarray` array whose rank, held here, is over the limit. Creating a view cannot fail, so the error is
    /// reported when the view is used.
    #[cfg_attr(not(feature = "ndarray"), expect(dead_code))]
    TooDeep(usize),
}

// SAFETY: `Lent` stands for `Element`s that are borrowed in the same way as `S`.
unsafe impl<S: Send> Send for Origin<S> {}
// SAFETY: as for `Send`.
unsafe impl<S: Sync> Sync for Origin<S> {}

impl Origin<&mut Storage> {
    #[inline]
    fn reborrow(&mut self) -> Origin<&mut Storage> {
        match self {
            Origin::Stored(storage) => Origin::Stored(storage),
            Origin::Lent(start, _) => Origin::Lent(*start, PhantomData),
            Origin::Counter => Origin::Counter,
            Origin::TooDeep(rank) => Origin::TooDeep(*rank),
        }
    }
}

impl<'a> View<'a> {
    /// Views `data` as an array of shape `shape`, in row-major order.
    ///
    /// ```
    /// # use blobmath::*;
    /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(m.shape(), [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` unless the shape has as many elements as the slice.
    pub fn from_slice<T: Element>(shape: impl Into<Shape>, data: &'a [T]) -> Result<Self> {
        let layout =
            Layout::over(shape.into(), data.len()).map_err(|error| error.during("from_slice"))?;
        Ok(View { layout: LayoutRef::from(layout), ..View::vector(data) })
    }

    /// Broadcasts the view to `shape`, like NumPy's `broadcast_to`.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!([1, 2].as_view().broadcast([2, 2])?.to_vec::<i32>()?, [1, 2, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` if the view cannot be broadcast to `shape`.
    pub fn broadcast(self, shape: impl Into<Shape>) -> Result<Self> {
        self.derive("broadcast", |layout| layout.broadcast(&shape.into()))
    }

    #[inline]
    pub(super) fn vector<T: Element>(data: &'a [T]) -> Self {
        let origin = Origin::Lent(NonNull::from(data).cast(), PhantomData);
        View {
            origin,
            dtype: T::DTYPE,
            layout: LayoutRef::from(Layout::vector(data.len())),
            is_flattened: false,
        }
    }

    #[inline]
    pub(super) fn stored(storage: &'a Storage, dtype: DType, layout: &'a Layout) -> Self {
        View {
            origin: Origin::Stored(storage),
            dtype,
            layout: LayoutRef::from(layout),
            is_flattened: false,
        }
    }

    /// Returns a view of `0..len` as `i64`s that uses no memory. It is valid only as an input of a program.
    pub(crate) fn counter(len: usize) -> Result<Self> {
        Ok(View {
            origin: Origin::Counter,
            dtype: DType::I64,
            layout: LayoutRef::from(Layout::dense([len].into())?),
            is_flattened: false,
        })
    }

    #[inline]
    pub(crate) fn is_counter(&self) -> bool {
        matches!(self.origin, Origin::Counter)
    }

    /// Prefetches the view's layout and `Storage` into the CPU's cache, but not its elements.
    #[inline]
    pub(crate) fn prefetch_description(&self) {
        prefetch_value::<Layout>(&self.layout);
        if let Origin::Stored(storage) = self.origin {
            prefetch_value(storage);
        }
    }

    /// Returns an id for the viewed storage, and the position in it that the layout is relative to. All borrowed slices
    /// share id 0, and their position is their address, counted in elements.
    pub(crate) fn space(&self) -> Option<(usize, usize)> {
        match self.origin {
            Origin::Stored(storage) => Some((std::ptr::from_ref(storage).addr(), 0)),
            Origin::Lent(start, _) => Some((0, start.addr().get() / self.dtype.size())),
            Origin::Counter | Origin::TooDeep(_) => None,
        }
    }

    #[inline]
    pub(crate) fn reborrow(&self) -> View<'_> {
        View { layout: self.layout.reborrow(), ..*self }
    }

    /// Applies [`Layout::picked`] to the view.
    pub(crate) fn picked(self, axis: usize, start: usize, step: isize, len: usize) -> View<'a> {
        View { layout: self.layout.picked(axis, start, step, len).into(), ..self }
    }

    pub(crate) fn diagonal_of_last_axes(self) -> View<'a> {
        View { layout: self.layout.diagonal().into(), ..self }
    }

    /// Undoes a broadcast.
    pub(super) fn without_repeats(&self) -> View<'a> {
        View { layout: self.layout.without_repeats().into(), ..*self }
    }

    /// Reshapes without copying. Returns `None` if the strides cannot express `shape`.
    #[inline]
    pub(crate) fn try_reshape(&self, shape: &Shape) -> Option<View<'a>> {
        Some(View { layout: self.layout.try_reshape(shape)?.into(), ..*self })
    }

    /// Returns the parameter name of the viewed blob, if a model has named it.
    #[cold]
    pub(crate) fn parameter_name(&self) -> Option<String> {
        let Origin::Stored(storage) = self.origin else { return None };
        Some(storage.name().clone()).filter(|name| !name.is_empty())
    }

    pub(crate) fn is_kept_packed(&self) -> bool {
        matches!(self.origin, Origin::Stored(storage) if storage.packed().is_some())
    }

    #[inline(always)]
    pub(crate) fn through(self, relayout: &'a Relayout, start: impl Fn(u32) -> usize) -> View<'a> {
        let layout = match &self.layout {
            LayoutRef::Borrowed(layout) => relayout.shifted(layout, start),
            owned => Layout::clone(&relayout.shifted(owned, start)).into(),
        };
        View { layout, ..self }
    }
}

impl<'a> ViewMut<'a> {
    /// Views `data` as an array of shape `shape`, in row-major order.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut data = [0; 4];
    /// repmat_col([1, 2], &mut ViewMut::from_slice([2, 2], &mut data)?)?;
    /// assert_eq!(data, [1, 1, 2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` unless the shape has as many elements as the slice.
    pub fn from_slice<T: Element>(shape: impl Into<Shape>, data: &'a mut [T]) -> Result<Self> {
        let layout =
            Layout::over(shape.into(), data.len()).map_err(|error| error.during("from_slice"))?;
        Ok(ViewMut { layout: LayoutRef::from(layout), ..ViewMut::vector(data) })
    }

    #[inline]
    pub(super) fn vector<T: Element>(data: &'a mut [T]) -> Self {
        let layout = LayoutRef::from(Layout::vector(data.len()));
        ViewMut {
            origin: Origin::Lent(NonNull::from(data).cast(), PhantomData),
            dtype: T::DTYPE,
            layout,
            is_flattened: false,
        }
    }

    #[inline]
    pub(super) fn stored(storage: &'a mut Storage, dtype: DType, layout: &'a Layout) -> Self {
        ViewMut {
            origin: Origin::Stored(storage),
            dtype,
            layout: LayoutRef::from(layout),
            is_flattened: false,
        }
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        let origin = match &self.origin {
            Origin::Stored(storage) => Origin::Stored(&**storage),
            Origin::Lent(start, _) => Origin::Lent(*start, PhantomData),
            Origin::Counter => Origin::Counter,
            Origin::TooDeep(rank) => Origin::TooDeep(*rank),
        };
        View {
            origin,
            dtype: self.dtype,
            layout: self.layout.reborrow(),
            is_flattened: self.is_flattened,
        }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut {
            origin: self.origin.reborrow(),
            dtype: self.dtype,
            layout: self.layout.reborrow(),
            is_flattened: self.is_flattened,
        }
    }

    /// Returns the elements as a mutable slice of host memory.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut x = Blob::zeros([2, 2], DType::F32)?;
    /// x.slice_mut(0, 1..)?.as_mut_slice::<f32>()?.fill(5.0);
    /// assert_eq!(x.as_slice::<f32>()?, [0.0, 0.0, 5.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `DType` unless the elements are `T`s, and `Shape` unless they are contiguous and in row-major order.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.reborrow().into_mut_slice("as_mut_slice")
    }

    #[inline(always)]
    pub(crate) fn through<'b>(&'b mut self, relayout: &'b Relayout) -> ViewMut<'b> {
        let layout = relayout.apply_to_output(&self.layout);
        ViewMut { origin: self.origin.reborrow(), dtype: self.dtype, layout, is_flattened: false }
    }

    /// Reshapes without copying. Returns `None` if the strides cannot express `shape`.
    #[inline]
    pub(crate) fn try_reshape(&mut self, shape: &Shape) -> Option<ViewMut<'_>> {
        if self.layout.shape() == shape {
            return Some(self.reborrow());
        }
        let layout = LayoutRef::from(self.layout.try_reshape(shape)?);
        Some(ViewMut { layout, ..self.reborrow() })
    }
}

macro_rules! layout_methods {
    ($($View:ident)*) => {$(
        impl $View<'_> {
            /// Transposes a matrix. Views of rank 0 and 1 are unchanged.
            ///
            /// Above rank 2, all axes after the first are flattened into one before transposing. To transpose each
            /// matrix of a batch, use `swap_axes(-1, -2)` instead. To catch that mistake, operations other than `gemm`
            /// reject a flattened transpose if another operand is above rank 2.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.t()?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Shape` if the rank is above 2 and the strides cannot express the flattened matrix.
            pub fn t(self) -> Result<Self> {
                let is_flattened = self.shape().len() > 2;
                Ok($View { is_flattened, ..self.derive("t", Layout::transposed)? })
            }

            /// Swaps two axes, like NumPy's `swapaxes` or PyTorch's `transpose`.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.swap_axes(0, -1)?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            pub fn swap_axes(self, a: isize, b: isize) -> Result<Self> {
                self.derive("swap_axes", |layout| Ok(layout.swapped(layout.shape().axis(a)?, layout.shape().axis(b)?)))
            }

            /// Reorders the axes, like PyTorch's `permute`. Axis `i` of the result is axis `axes[i]` of this view.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.permute(&[1, 0])?.to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            pub fn permute(self, axes: &[usize]) -> Result<Self> {
                self.derive("permute", |layout| layout.permute(axes))
            }

            /// Changes the shape and keeps the elements' row-major order, like PyTorch's `view`. The size of one axis
            /// may be [`INFER`](crate::INFER).
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.reshape([3, 2])?.index(0, 1)?.to_vec::<i32>()?, [3, 4]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Shape` if the numbers of elements differ, or if the strides cannot express the new shape.
            pub fn reshape(self, shape: impl Into<Shape>) -> Result<Self> {
                self.derive("reshape", |layout| layout.reshape(shape.into()))
            }

            /// Selects a range along one axis, like `x[start:end]` in NumPy.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.slice(1, 1..)?.to_vec::<i32>()?, [2, 3, 5, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Index` if the range is reversed or reaches past the end.
            pub fn slice(self, axis: isize, range: impl RangeBounds<usize>) -> Result<Self> {
                self.derive("slice", |layout| layout.slice(axis, range))
            }

            /// Selects every `step`th element along an axis, like `x[::step]` in NumPy. A negative step runs backwards
            /// from the end.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.step(1, -2)?.to_vec::<i32>()?, [3, 1, 6, 4]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Argument` if the step is 0.
            pub fn step(self, axis: isize, step: isize) -> Result<Self> {
                self.derive("step", |layout| layout.step(axis, step))
            }

            /// Selects one position along an axis and removes that axis, like PyTorch's `select`.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = View::from_slice([2, 3], &[1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.index(0, 1)?.to_vec::<i32>()?, [4, 5, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Index` if `index` is past the end of the axis.
            pub fn index(self, axis: isize, index: usize) -> Result<Self> {
                self.derive("index", |layout| layout.index(axis, index))
            }

            #[inline]
            pub(crate) fn layout(&self) -> &Layout {
                &self.layout
            }

            fn derive(self, name: &str, derive: impl FnOnce(&Layout) -> Result<Layout>) -> Result<Self> {
                let layout = derive(&self.layout).map_err(|error| error.during(name))?;
                Ok($View { layout: LayoutRef::from(layout), is_flattened: false, ..self })
            }
        }
    )*};
}

layout_methods!(View ViewMut);
