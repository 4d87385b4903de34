#![allow(unsafe_code)]

use std::{
    fmt,
    marker::PhantomData,
    ops::{BitOr, Deref},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use bytemuck::Pod;

use super::{Spec, example::example};
use crate::{
    base::{
        Convert, DType, Element, Layout, LayoutRef, Relayout, Result, Scalar, Shape, error,
        with_element,
    },
    memory::{DeviceBuffer, PackedCopies},
};

/// Where an operand's elements are.
#[derive(Clone)]
pub(crate) enum Place {
    /// The start of the host buffer, which the layout's offset is relative to.
    Host(NonNull<u8>),
    Device(Arc<dyn DeviceBuffer>),
    /// No memory: the value of each element is its own position.
    Positions,
}

/// An operand that a kernel reads. Its data is up to date in the kernel table's memory.
// Not `Clone`: an `Output` derefs to an `Input`, so a clone could be read while the output is being written.
pub struct Input<'a> {
    place: Place,
    dtype: DType,
    layout: LayoutRef<'a>,
    packed: Option<&'a PackedCopies>,
}

// SAFETY: an `Input` is a shared borrow of `Sync` elements.
unsafe impl Send for Input<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Input<'_> {}

/// An operand that a kernel writes. It overlaps no other operand, and no two of its indices refer to the same element.
/// It derefs to an [`Input`] for reading.
#[derive(Debug)]
pub struct Output<'a>(Input<'a>, PhantomData<&'a mut ()>);

impl<'a> Input<'a> {
    /// # Safety
    ///
    /// For a host place, `layout` must reach only aligned, valid elements of `dtype`, which nothing
    /// writes during `'a`.
    #[inline]
    pub(crate) unsafe fn new(place: Place, dtype: DType, layout: LayoutRef<'a>) -> Input<'a> {
        Input { place, dtype, layout, packed: None }
    }

    #[inline]
    pub(crate) fn with_packed(self, packed: Option<&'a PackedCopies>) -> Input<'a> {
        Input { packed, ..self }
    }

    /// The packed copies of the operand's blob, if `keep_packed` is set on that blob.
    pub(crate) fn packed(&self) -> Option<&'a PackedCopies> {
        self.packed
    }

    /// The logical shape.
    ///
    #[doc = example!(eval: "assert_eq!(program.inputs[0].shape(), [2]);")]
    #[inline]
    pub fn shape(&self) -> &Shape {
        self.layout.shape()
    }

    /// The stride of each axis, in elements, like PyTorch's `Tensor.stride()`. A stride may be zero or negative.
    ///
    #[doc = example!(eval: "assert_eq!(program.inputs[0].strides(), [1]);")]
    #[inline]
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// The offset of the first element in [`Input::device_buffer`], in elements, like PyTorch's `storage_offset()`.
    ///
    #[doc = example!(eval: "assert_eq!(program.inputs[0].offset(), 0);")]
    pub fn offset(&self) -> usize {
        self.layout.offset()
    }

    /// The type of the elements.
    ///
    #[doc = example!(eval: "assert_eq!(program.inputs[0].dtype(), DType::F64);")]
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    ///
    #[doc = example!(eval: "assert_eq!(call.output().len(), 2);")]
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    ///
    #[doc = example!(eval: "assert!(!call.output().is_empty());")]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether this is the counter of a `range`: an `I64` operand without memory. The value of an element is the offset
    /// plus the sum of each index times its stride. Only programs have counters as inputs.
    ///
    #[doc = example!(eval: "assert!(!program.inputs[0].is_counter());")]
    pub fn is_counter(&self) -> bool {
        matches!(self.place, Place::Positions)
    }

    /// The device buffer, for a kernel table that has its own [`Memory`](crate::kernels::Memory).
    ///
    #[doc = example!(eval: "assert!(call.output().device_buffer().is_none());")]
    pub fn device_buffer(&self) -> Option<&dyn DeviceBuffer> {
        match &self.place {
            Place::Device(buffer) => Some(&**buffer),
            _ => None,
        }
    }

    /// Like [`Input::as_slice`], but returns the bytes for any dtype.
    pub(crate) fn as_bytes(&self) -> Option<&[u8]> {
        with_element!(self.dtype, T => self.as_slice::<T>().map(bytemuck::cast_slice))
    }

    /// Returns the elements as a slice, if they are on the host, have type `T`, and are contiguous in row-major order.
    ///
    #[doc = example!(eval: "assert_eq!(program.inputs[0].as_slice(), Some(&[1.0, 2.0][..]));")]
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        self.dense_start::<T>().map(|start| {
            // SAFETY: a dense layout reaches exactly these elements, which `self` borrows.
            unsafe { slice::from_raw_parts(start.as_ptr(), self.len()) }
        })
    }

    /// Like [`Input::as_slice`], but the slice lives as long as the borrow of the elements.
    pub(crate) fn into_slice<T: Element>(self) -> Option<&'a [T]> {
        // SAFETY: as in `as_slice`. No `Output` gives up its `Input` by value.
        self.dense_start::<T>()
            .map(|start| unsafe { slice::from_raw_parts(start.as_ptr(), self.len()) })
    }

    /// Returns the element at `index` in row-major order.
    ///
    #[doc = example!(eval: "assert_eq!(program.inputs[0].get(1)?, Scalar::Float(2.0));")]
    ///
    /// # Errors
    ///
    /// `Index` if `index` is out of range, and `Device` if the elements are not on the host.
    pub fn get(&self, index: usize) -> Result<Scalar> {
        if self.is_counter() {
            return Ok(Scalar::Int(self.position(index)? as i64));
        }
        let element = self.address(index)?;
        // SAFETY: the layout reaches this element, which has this dtype.
        Ok(with_element!(self.dtype, T => unsafe { element.cast::<T>().read() }.to_scalar()))
    }

    /// Copies the elements to `bytes`, in row-major order.
    pub(crate) fn pack(&self, bytes: &mut [u8]) -> Result<()> {
        let run = self.bytes_per_run();
        for (index, to) in
            (0..self.len()).step_by(run / self.dtype.size()).zip(bytes.chunks_exact_mut(run))
        {
            // SAFETY: a run is either one element or the whole of a dense layout.
            to.copy_from_slice(unsafe {
                slice::from_raw_parts(self.address(index)?.as_ptr(), run)
            });
        }
        Ok(())
    }

    fn bytes_per_run(&self) -> usize {
        self.dtype.size() * if self.layout.is_dense() { self.len().max(1) } else { 1 }
    }

    /// Visits the elements in row-major order.
    #[inline]
    pub(crate) fn try_for_each(&self, mut visit: impl FnMut(Scalar) -> Result<()>) -> Result<()> {
        with_element!(self.dtype, T => if let Some(elements) = self.as_slice::<T>() {
            return elements.iter().try_for_each(|element| visit(element.to_scalar()));
        });
        (0..self.len()).try_for_each(|index| visit(self.get(index)?))
    }

    /// Whether this is a vector of `T`s on the host that is sorted in non-decreasing order.
    pub(crate) fn plainly_ascends<T: Element + PartialOrd>(&self) -> bool {
        let (Ok(first), &[step]) = (self.address(0), self.strides()) else { return false };
        // SAFETY: the layout reaches these elements.
        let element = |at: isize| unsafe { first.cast::<T>().offset(at * step).read() };
        self.dtype == T::DTYPE && (0..self.len() as isize).map(element).is_sorted()
    }

    /// Whether these are integers on the host that all lie in `0..n`.
    pub(crate) fn is_plainly_below(&self, n: usize) -> bool {
        // An index is in range if neither it nor `last - index` is negative. So it is enough to OR all these values
        // together and test the sign bit.
        macro_rules! by {
            ($T:ty) => {{
                let last = (n as i128 - 1).min(<$T>::MAX.into()) as $T;
                self.union_of(|at: $T| at | last.wrapping_sub(at)).is_some_and(|bits| bits >= 0)
            }};
        }
        match self.dtype.size() {
            _ if !self.dtype.is_integer() => false,
            1 => by!(i8),
            2 => by!(i16),
            4 => by!(i32),
            _ => by!(i64),
        }
    }

    /// The bitwise OR of `bits(element)` over all elements, which are read as `T`s in memory order. Returns `None`
    /// unless they are on the host.
    #[inline(always)]
    fn union_of<T: Pod + BitOr<Output = T>>(&self, bits: impl Fn(T) -> T) -> Option<T> {
        assert!(size_of::<T>() == self.dtype.size());
        let (start, mut union) = (self.host_start()?.cast::<T>(), T::zeroed());
        self.layout.for_each_run(&mut |first, len, step| {
            // SAFETY: the layout reaches these elements, which `self` borrows.
            let element = |at: usize| unsafe { start.add(first).offset(at as isize * step).read() };
            union = match step {
                // A core reads memory faster from several streams at once, so read the four quarters side by side.
                1 => (0..len % 4).map(|at| element(len - 1 - at)).fold(
                    (0..len / 4).fold(union, |union, at| {
                        let of = |part: usize| {
                            // SAFETY: as above.
                            bits(unsafe { start.add(first + part * (len / 4) + at).read() })
                        };
                        union | of(0) | of(1) | of(2) | of(3)
                    }),
                    |union, element| union | bits(element),
                ),
                _ => (0..len).fold(union, |union, at| union | bits(element(at))),
            };
        });
        Some(union)
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The start of the host buffer, which the layout's offset is relative to.
    #[inline]
    pub(crate) fn host_start(&self) -> Option<NonNull<u8>> {
        match self.place {
            Place::Host(start) => Some(start),
            _ => None,
        }
    }

    /// A view of the same elements with each group of axes merged into one axis, if the strides allow it.
    #[inline]
    pub(crate) fn grouped<'g>(
        &self,
        groups: impl ExactSizeIterator<Item = &'g [u8]>,
    ) -> Option<Input<'_>> {
        let layout = LayoutRef::from(self.layout.grouped(groups)?);
        Some(Input { place: self.place.clone(), layout, ..*self })
    }

    #[inline(always)]
    pub(crate) fn reborrow(&self) -> Input<'_> {
        Input { place: self.place.clone(), layout: self.layout.reborrow(), ..*self }
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec { shape: self.shape().clone(), dtype: self.dtype }
    }

    pub(crate) fn swapped(&self, a: usize, b: usize) -> Input<'_> {
        Input { place: self.place.clone(), layout: self.layout.swapped(a, b).into(), ..*self }
    }

    /// A view of `len` elements along `axis`, from `start` and `step` apart. They must all be within the axis.
    pub(crate) fn picked(&self, axis: usize, start: usize, step: usize, len: usize) -> Input<'_> {
        assert!(len > 0 && start + (len - 1) * step < self.shape()[axis]);
        let layout = self.layout.picked(axis, start, step as isize, len).into();
        Input { place: self.place.clone(), layout, ..*self }
    }

    #[inline]
    fn dense_start<T: Element>(&self) -> Option<NonNull<T>> {
        let start =
            self.host_start().filter(|_| self.dtype == T::DTYPE && self.layout.is_dense())?;
        // SAFETY: the offset points to the first element, or is 0 if there are no elements.
        Some(unsafe { start.cast().add(self.layout.offset()) })
    }

    fn position(&self, index: usize) -> Result<usize> {
        self.layout.position(index).ok_or_else(|| {
            error!(Index, "index {index} is out of range for an operand of shape {}", self.shape())
        })
    }

    fn address(&self, index: usize) -> Result<NonNull<u8>> {
        let start =
            self.host_start().ok_or_else(|| error!(Device, "the operand is not on the host"))?;
        let position = self.position(index)?;
        // SAFETY: the layout reaches this position, so it lies within the buffer.
        Ok(unsafe { start.add(position * self.dtype.size()) })
    }
}

impl<'a> Output<'a> {
    /// # Safety
    ///
    /// The requirements of [`Input::new`] apply. In addition, nothing else may use the elements during `'a`, and
    /// `layout` must reach each element only once.
    #[inline]
    pub(crate) unsafe fn new(place: Place, dtype: DType, layout: LayoutRef<'a>) -> Output<'a> {
        Output(Input { place, dtype, layout, packed: None }, PhantomData)
    }

    /// Returns the elements as a mutable slice, if they are on the host, have type `T`, and are contiguous in row-major
    /// order.
    ///
    #[doc = example!(eval: "assert_eq!(call.output().as_mut_slice(), Some(&mut [10.0, 20.0][..]));")]
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Option<&mut [T]> {
        self.reborrow().into_mut_slice()
    }

    /// Sets the element at `index` in row-major order. The value is converted as `cast` would convert it.
    ///
    #[doc = example!(eval: "call.output().set(0, Scalar::Int(7))?; assert_eq!(call.output().get(0)?, Scalar::Float(7.0));")]
    ///
    /// # Errors
    ///
    /// As for [`Input::get`].
    pub fn set(&mut self, index: usize, value: Scalar) -> Result<()> {
        let element = self.address(index)?;
        // SAFETY: the layout reaches this element, which has this dtype and no other user.
        with_element!(self.dtype, T => unsafe { element.cast::<T>().write(T::from_scalar(value)) });
        Ok(())
    }

    /// Copies `bytes` into the elements in row-major order: the inverse of [`Input::pack`].
    pub(crate) fn unpack(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.dtype.make_valid(bytes);
        let run = self.bytes_per_run();
        for (index, from) in
            (0..self.len()).step_by(run / self.dtype.size()).zip(bytes.chunks_exact(run))
        {
            // SAFETY: a run is either one element or the whole of a dense layout, and it has no other user.
            unsafe { slice::from_raw_parts_mut(self.address(index)?.as_ptr(), run) }
                .copy_from_slice(from);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> Output<'_> {
        let layout = self.0.layout.reborrow();
        Output(Input { place: self.0.place.clone(), layout, ..self.0 }, PhantomData)
    }

    #[inline]
    pub(crate) fn into_mut_slice<T: Element>(self) -> Option<&'a mut [T]> {
        // SAFETY: a dense layout reaches exactly these elements, which have no other user.
        self.dense_start::<T>()
            .map(|start| unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len()) })
    }

    pub(crate) fn swapped(self, a: usize, b: usize) -> Output<'a> {
        Output(Input { layout: self.layout.swapped(a, b).into(), ..self.0 }, PhantomData)
    }

    /// The mutable version of [`Input::grouped`].
    #[inline]
    pub(crate) fn grouped_mut<'g>(
        &mut self,
        groups: impl ExactSizeIterator<Item = &'g [u8]>,
    ) -> Option<Output<'_>> {
        self.0.grouped(groups).map(|input| Output(input, PhantomData))
    }
}

impl<'a> Output<'a> {
    /// Wraps all of `values`, a kernel's own scratch memory, as a row-major output.
    pub(crate) fn over<T: Element>(values: &'a mut [T], shape: &[usize]) -> Result<Output<'a>> {
        let layout = Layout::over(shape.into(), values.len())?.into();
        // SAFETY: the layout reaches each of these elements once, and they are borrowed for `'a`.
        Ok(unsafe { Output::new(Place::Host(NonNull::from(values).cast()), T::DTYPE, layout) })
    }

    /// Like `over`, for any dtype. `bytes` must be aligned for `dtype`, and its contents are first made valid for it.
    pub(crate) fn over_bytes(
        bytes: &'a mut [u8],
        dtype: DType,
        shape: &[usize],
    ) -> Result<Output<'a>> {
        dtype.make_valid(bytes);
        with_element!(dtype, T => Output::over(bytemuck::checked::cast_slice_mut::<_, T>(bytes), shape))
    }

    /// # Safety
    ///
    /// Windows that are in use at the same time must not overlap, and `self` must not be read while any is in use.
    pub(crate) unsafe fn window<'w>(&'w self, relayout: &'w Relayout) -> Output<'w> {
        let layout = relayout.apply_to_output(&self.0.layout);
        Output(Input { place: self.0.place.clone(), layout, ..self.0 }, PhantomData)
    }

    /// The mutable version of [`Input::picked`]. `step` must be at least 1.
    pub(crate) fn picked_mut(
        &mut self,
        axis: usize,
        start: usize,
        step: usize,
        len: usize,
    ) -> Output<'_> {
        assert!(step > 0);
        Output(self.0.picked(axis, start, step, len), PhantomData)
    }
}

impl<'a> Deref for Output<'a> {
    type Target = Input<'a>;

    #[inline]
    fn deref(&self) -> &Input<'a> {
        &self.0
    }
}

/// Exclusive access to the outputs of a call. Unlike a `&mut [Output]`, it does not allow swapping or replacing them.
pub(crate) struct Outputs<'a>(&'a [Output<'a>]);

impl<'a> Outputs<'a> {
    #[inline(always)]
    pub fn new(outputs: &'a mut [Output]) -> Outputs<'a> {
        Outputs(outputs)
    }

    #[inline(always)]
    pub fn reborrow(&mut self) -> Outputs<'_> {
        Outputs(self.0)
    }

    /// Consumes `self` and yields each output once, so each has exclusive access to its elements.
    #[inline(always)]
    pub fn into_iter(self) -> impl ExactSizeIterator<Item = Output<'a>> {
        self.0.iter().map(|output| Output(output.0.reborrow(), PhantomData))
    }

    /// The shape of the first output.
    #[inline(always)]
    pub fn shape(&self) -> &'a Shape {
        self.0[0].shape()
    }

    #[inline(always)]
    pub fn first(self) -> Output<'a> {
        self.into_iter().next().expect("a call has an output")
    }
}

impl<'a> Deref for Outputs<'a> {
    type Target = [Output<'a>];

    #[inline(always)]
    fn deref(&self) -> &[Output<'a>] {
        self.0
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} with strides {:?}", self.dtype, self.shape(), self.strides())
    }
}
