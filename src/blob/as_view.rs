//! The traits that let operations accept blobs, views, slices and vectors alike.

use std::sync::Arc;

use super::{Blob, View, ViewMut};
use crate::base::Element;

/// Anything that an operation can read: a blob, a view, or an `ndarray` array or view with any strides. A slice, an
/// array or a `Vec` is read as a vector.
pub trait AsView {
    /// Returns a read-only view of all the elements.
    ///
    /// ```
    /// # use blobmath::*;
    /// assert_eq!(vec![1.0, 2.0].as_view().shape(), [2]);
    /// ```
    fn as_view(&self) -> View<'_>;
}

/// Anything that an operation can write to.
pub trait AsViewMut: AsView {
    /// Returns a mutable view of all the elements.
    ///
    /// ```
    /// # use blobmath::*;
    /// let mut data = [1, 2, 3];
    /// zero(&mut data.as_view_mut().step(0, 2)?)?;
    /// assert_eq!(data, [0, 2, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    fn as_view_mut(&mut self) -> ViewMut<'_>;
}

macro_rules! readable {
    ($([$($generics:tt)*] $type:ty: |$this:ident| $view:expr;)*) => {$(
        impl<$($generics)*> AsView for $type {
            #[inline]
            fn as_view(&self) -> View<'_> {
                let $this = self;
                $view
            }
        }
    )*};
}

macro_rules! writable {
    ($([$($generics:tt)*] $type:ty: |$this:ident| $view:expr;)*) => {$(
        impl<$($generics)*> AsViewMut for $type {
            #[inline]
            fn as_view_mut(&mut self) -> ViewMut<'_> {
                let $this = self;
                $view
            }
        }
    )*};
}

readable! {
    [] Blob: |blob| blob.view();
    [] Arc<Blob>: |blob| blob.view();
    [] View<'_>: |view| view.reborrow();
    [] ViewMut<'_>: |view| view.view();
    [T: Element] [T]: |data| View::vector(data);
    [T: Element] Vec<T>: |data| View::vector(data);
    [T: Element, const N: usize] [T; N]: |data| View::vector(data);
    [V: AsView + ?Sized] &V: |inner| V::as_view(inner);
    [V: AsView + ?Sized] &mut V: |inner| V::as_view(inner);
}

writable! {
    [] Blob: |blob| blob.view_mut();
    [] ViewMut<'_>: |view| view.reborrow();
    [T: Element] [T]: |data| ViewMut::vector(data);
    [T: Element] Vec<T>: |data| ViewMut::vector(data);
    [T: Element, const N: usize] [T; N]: |data| ViewMut::vector(data);
    [V: AsViewMut + ?Sized] &mut V: |inner| V::as_view_mut(inner);
}
