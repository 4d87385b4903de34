//! Interoperation with `ndarray`: its arrays can be operands, and blobs convert to and from its arrays.

use std::{marker::PhantomData, ptr::NonNull};

use ndarray::{
    Array, ArrayBase, ArrayD, ArrayRef, ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Data,
    DataMut, Dimension, IxDyn, ShapeBuilder,
};

use super::{AsView, AsViewMut, Blob, View, ViewMut, view::Origin};
use crate::base::{Element, Layout, LayoutRef, MAX_RANK, Result, Shape};

/// Returns the origin and the layout for an `ndarray` array. `first` points to the element at index 0, and the array is
/// borrowed in the same way as `S`.
fn borrow<T, S>(
    first: *const T,
    shape: &[usize],
    strides: &[isize],
) -> (Origin<S>, LayoutRef<'static>) {
    let layout = Layout::foreign(shape, strides);
    let lowest = NonNull::new(first.wrapping_sub(layout.offset()).cast_mut());
    let origin = match shape.len() {
        ..=MAX_RANK => Origin::Lent(lowest.expect("an element has an address").cast(), PhantomData),
        rank => Origin::TooDeep(rank),
    };
    (origin, layout.into())
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for View<'a> {
    fn from(array: ArrayView<'a, T, D>) -> Self {
        let (origin, layout) = borrow(array.as_ptr(), array.shape(), array.strides());
        View { origin, dtype: T::DTYPE, layout, is_flattened: false }
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for ViewMut<'a> {
    fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
        let (origin, layout) = borrow(array.as_mut_ptr(), array.shape(), array.strides());
        ViewMut { origin, dtype: T::DTYPE, layout, is_flattened: false }
    }
}

impl<T: Element, D: Dimension> AsView for ArrayRef<T, D> {
    fn as_view(&self) -> View<'_> {
        self.view().into()
    }
}

impl<T: Element, D: Dimension> AsViewMut for ArrayRef<T, D> {
    fn as_view_mut(&mut self) -> ViewMut<'_> {
        self.view_mut().into()
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> AsView for ArrayBase<S, D, T> {
    fn as_view(&self) -> View<'_> {
        self.view().into()
    }
}

/// An array with shared elements is copied first, as it is for any write (copy-on-write).
impl<T: Element, S: DataMut<Elem = T>, D: Dimension> AsViewMut for ArrayBase<S, D, T> {
    fn as_view_mut(&mut self) -> ViewMut<'_> {
        self.view_mut().into()
    }
}

const FITS: &str = "a blob holds as many elements as its shape has";

/// These methods need the `ndarray` feature, which is on by default.
impl Blob {
    /// Converts an `ndarray` array to a blob. It takes over the array's memory if the array is row-major or is a
    /// column-major matrix. A column-major matrix sets the transpose flag. Any other layout is copied.
    ///
    /// ```
    /// # use blobmath::*;
    /// let blob = Blob::from_array(ndarray::array![[1, 2, 3], [4, 5, 6]].reversed_axes())?;
    /// assert!(blob.shape() == [3, 2] && blob.is_transposed());
    /// assert_eq!(blob.into_array::<i32>()?[[2, 0]], 3);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `Shape` if the rank is above 32, and `OutOfMemory`.
    pub fn from_array<T: Element, D: Dimension>(array: Array<T, D>) -> Result<Blob> {
        let is_flagged =
            !array.is_standard_layout() && array.ndim() == 2 && array.t().is_standard_layout();
        let stored = if is_flagged { array.reversed_axes() } else { array };
        let (shape, len) = (Shape::from(stored.shape()), stored.len());
        shape.count().map_err(|error| error.during("from_array"))?;
        let elements = if stored.is_standard_layout() {
            // An array that was sliced in place still owns what was cut off.
            let (mut all, first) = stored.into_raw_vec_and_offset();
            all.drain(..first.unwrap_or(0));
            all.truncate(len);
            all
        } else {
            stored.as_view().to_vec()?
        };
        let mut blob = Blob::from_vec(shape, elements)?;
        blob.set_transposed(is_flagged);
        Ok(blob)
    }

    /// Converts the blob to an `ndarray` array, which is column-major if the transpose flag is set. Memory that came
    /// from a `Vec` or an array is moved. Memory that this library allocated is copied.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(Blob::full([2, 3], 1u8)?.into_array::<u8>()?.sum(), 6);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `DType` unless the elements are `T`s, and `OutOfMemory`.
    pub fn into_array<T: Element>(mut self) -> Result<ArrayD<T>> {
        let shape = self.array_shape::<T>("into_array")?;
        self.set_transposed(false);
        Ok(Array::from_shape_vec(shape, self.into_vec()?).expect(FITS))
    }

    /// Borrows the elements in host memory as an `ndarray` view with the blob's logical shape.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut blob = Blob::zeros([2, 3], DType::F32)?;
    /// blob.as_array_mut::<f32>()?[[1, 2]] = 7.0;
    /// assert_eq!(blob.as_array::<f32>()?.sum(), 7.0);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `DType` unless the elements are `T`s.
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        let shape = self.array_shape::<T>("as_array")?;
        let stored = if self.is_transposed() { self.t() } else { self.view() };
        Ok(ArrayView::from_shape(shape, stored.into_slice("as_array")?).expect(FITS))
    }

    /// Like [`Blob::as_array`], with mutable access.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut blob = Blob::zeros([2], DType::I32)?;
    /// blob.as_array_mut::<i32>()?.fill(4);
    /// assert_eq!(blob.as_slice::<i32>()?, [4, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// `DType` unless the elements are `T`s.
    pub fn as_array_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = self.array_shape::<T>("as_array_mut")?;
        let stored = if self.is_transposed() { self.view_mut().t()? } else { self.view_mut() };
        Ok(ArrayViewMut::from_shape(shape, stored.into_mut_slice("as_array_mut")?).expect(FITS))
    }

    fn array_shape<T: Element>(&self, name: &str) -> Result<ndarray::Shape<IxDyn>> {
        self.view().require_element::<T>().map_err(|error| error.during(name))?;
        Ok(IxDyn(self.shape()).set_f(self.is_transposed()))
    }
}
