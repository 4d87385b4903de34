//! The accessors that `Blob`, `View` and `ViewMut` share: the shape, the dtype and the elements.

use super::{AsView, Blob, View, ViewMut, launch};
use crate::{
    base::{DType, Element, Result, Scalar, Shape, ensure, error},
    context::with_session,
};

macro_rules! readers {
    ($($type:ty),*) => {$(
        impl $type {
            /// Returns the logical shape, with any transpose applied.
            ///
            /// ```
            /// # use blobmath::*;
            /// assert_eq!(Blob::zeros([2, 3], DType::F32)?.t().shape(), [3, 2]);
            /// # Ok::<(), Error>(())
            /// ```
            #[inline]
            pub fn shape(&self) -> &Shape {
                self.layout().shape()
            }

            /// Returns the type of the elements.
            ///
            /// ```
            /// # use blobmath::*;
            /// assert_eq!([1u8, 2].as_view().dtype(), DType::U8);
            /// ```
            #[inline]
            pub fn dtype(&self) -> DType {
                self.as_view().dtype
            }

            /// Returns the number of elements, like PyTorch's `numel`.
            ///
            /// ```
            /// # use blobmath::*;
            /// assert_eq!(Blob::zeros([2, 3], DType::F32)?.len(), 6);
            /// # Ok::<(), Error>(())
            /// ```
            #[inline]
            pub fn len(&self) -> usize {
                self.layout().len()
            }

            /// Returns whether there are no elements.
            ///
            /// ```
            /// # use blobmath::*;
            /// assert!(Blob::zeros([2, 0], DType::F32)?.is_empty());
            /// # Ok::<(), Error>(())
            /// ```
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Returns the elements as a slice of host memory. They are downloaded first if only a device has them.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.as_slice::<i32>()?[3], 4);
            /// assert!(m.t().as_slice::<i32>().is_err());
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `DType` unless the elements are `T`s, and `Shape` unless they are contiguous and in row-major order.
            pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
                self.as_view().into_slice("as_slice")
            }

            /// Copies the elements into a vector, in logical row-major order.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.t().to_vec::<i32>()?, [1, 4, 2, 5, 3, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `DType` unless the elements are `T`s, and `OutOfMemory`.
            #[track_caller]
            pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
                self.as_view().into_vec()
            }

            /// Returns the value of a one-element array of any dtype as an `f64`, like PyTorch's `item`.
            ///
            /// ```
            /// # use blobmath::*;
            /// assert_eq!(Blob::full([1, 1], 7u8)?.item()?, 7.0);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Shape` unless there is exactly one element. `DType` for a 64-bit integer that an `f64` cannot hold
            /// exactly: use `item_as` for such values.
            pub fn item(&self) -> Result<f64> {
                let value = self.as_view().into_item("item")?;
                let float = value.to_f64();
                if let Some(whole) = value.to_whole().filter(|_| self.dtype().is_integer()) {
                    ensure!(
                        float as i128 == whole,
                        DType,
                        "item: an f64 cannot hold {whole} exactly: use `item_as::<{}>`",
                        self.dtype()
                    );
                }
                Ok(float)
            }

            /// Returns the value of a one-element array in its own type.
            ///
            /// ```
            /// # use blobmath::*;
            /// assert_eq!(Blob::full([], u64::MAX)?.item_as::<u64>()?, u64::MAX);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `Shape` unless there is exactly one element, and `DType` unless that element is a `T`.
            pub fn item_as<T: Element>(&self) -> Result<T> {
                self.as_view().require_element::<T>().map_err(|error| error.during("item_as"))?;
                self.as_view().into_item("item_as").map(T::from_scalar)
            }

            /// Copies the elements into a new contiguous, row-major blob.
            ///
            /// ```
            /// # use blobmath::*;
            /// let m = Blob::from_vec([2, 3], vec![1, 2, 3, 4, 5, 6])?;
            /// assert_eq!(m.t().to_blob()?.as_slice::<i32>()?, [1, 4, 2, 5, 3, 6]);
            /// # Ok::<(), Error>(())
            /// ```
            ///
            /// # Errors
            ///
            /// `OutOfMemory`.
            #[track_caller]
            pub fn to_blob(&self) -> Result<Blob> {
                with_session("to_blob", |session| self.as_view().copied(session))
            }
        }
    )*};
}

readers!(Blob, View<'_>, ViewMut<'_>);

impl<'a> View<'a> {
    pub(super) fn require_element<T: Element>(&self) -> Result<()> {
        ensure!(
            self.dtype == T::DTYPE,
            DType,
            "the elements are {}, not {}: use `cast`",
            self.dtype,
            T::DTYPE
        );
        Ok(())
    }

    fn into_item(self, name: &'static str) -> Result<Scalar> {
        ensure!(
            self.len() == 1,
            Shape,
            "{name}: the shape is {}, but must have one element",
            self.shape()
        );
        self.into_readable(name)?.get(0)
    }

    fn require_slice<T: Element>(&self) -> Result<()> {
        self.require_element::<T>()?;
        let (shape, strides) = (self.shape(), self.layout.strides());
        ensure!(
            self.layout.is_dense(),
            Shape,
            "{shape} with strides {strides:?} is not contiguous and row-major: use `to_vec`"
        );
        Ok(())
    }

    pub(super) fn into_slice<T: Element>(self, name: &'static str) -> Result<&'a [T]> {
        self.require_slice::<T>().map_err(|error| error.during(name))?;
        Ok(self.into_readable(name)?.into_slice().expect("the dtype and the layout were checked"))
    }

    #[track_caller]
    fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        self.require_element::<T>().map_err(|error| error.during("to_vec"))?;
        let len = self.len();
        let refused = |()| {
            error!(
                OutOfMemory,
                "to_vec: the system refused to allocate {len} elements of {}",
                T::DTYPE
            )
        };
        let mut data = bytemuck::allocation::try_zeroed_vec(len).map_err(refused)?;
        if self.layout.is_dense() {
            data.copy_from_slice(self.into_slice("to_vec")?);
        } else {
            let mut target = ViewMut::from_slice(self.shape(), &mut data)?;
            with_session("to_vec", |session| launch::copy(session, &self, &mut target))?;
        }
        Ok(data)
    }
}

impl<'a> ViewMut<'a> {
    pub(crate) fn into_mut_slice<T: Element>(self, name: &'static str) -> Result<&'a mut [T]> {
        self.view().require_slice::<T>().map_err(|error| error.during(name))?;
        Ok(self.into_host(name)?.into_mut_slice().expect("the dtype and the layout were checked"))
    }
}
