//! From a view to a kernel's operand: makes it current in the memory where the kernel runs.
#![allow(unsafe_code)]

use std::{ops::Deref, ptr::NonNull, slice};

use super::{View, ViewMut, view::Origin};
use crate::{
    base::{DType, Element, Layout, LayoutRef, Result, rank_too_high},
    context::{Session, with_session},
    kernels::{Input, Output, Place},
    memory::{Access, DeviceBuffer, HostBuffer, Memory, Storage, Transfers},
};

impl<S: Deref<Target = Storage>> Origin<S> {
    #[inline(always)]
    fn dense_host_start<T: Element>(&self, dtype: DType, layout: &Layout) -> Option<NonNull<T>> {
        let buffer = match self {
            _ if dtype != T::DTYPE || !layout.is_dense() => return None,
            Origin::Stored(storage) => storage.current_host()?,
            Origin::Lent(start, _) => *start,
            Origin::Counter | Origin::TooDeep(_) => return None,
        };
        // SAFETY: the offset is that of the first element, or 0 where there is none.
        Some(unsafe { buffer.cast().add(layout.offset()) })
    }
}

impl<'a> View<'a> {
    /// This view in the memory of the session's device.
    #[inline(always)]
    pub(crate) fn input(&self, session: &Session) -> Result<Input<'_>> {
        match &session.transfers.device {
            None => self.reborrow().into_host(&session.transfers),
            Some(memory) => self.on_device(&**memory, &session.transfers),
        }
    }

    /// The elements, if they are `T`s that the host holds now, row-major and without gaps.
    #[inline(always)]
    pub(crate) fn host_slice<T: Element>(&self) -> Option<&[T]> {
        let start = self.origin.dense_host_start::<T>(self.dtype, &self.layout)?;
        // SAFETY: a dense layout reaches exactly these elements, which `self` borrows.
        Some(unsafe { slice::from_raw_parts(start.as_ptr(), self.layout.len()) })
    }

    /// This view in the host's memory.
    #[inline(always)]
    pub(crate) fn into_host(self, transfers: &Transfers) -> Result<Input<'a>> {
        self.into_host_by(|storage| storage.on_host(transfers))
    }

    /// As [`View::into_host`], from outside an operation. It needs a context only to download.
    pub(super) fn into_readable(self, name: &'static str) -> Result<Input<'a>> {
        let download =
            |storage: &Storage| with_session(name, |session| storage.on_host(&session.transfers));
        self.into_host_by(|storage| storage.current_host().map_or_else(|| download(storage), Ok))
    }

    #[inline(always)]
    fn into_host_by(
        self,
        fetch: impl FnOnce(&Storage) -> Result<NonNull<u8>>,
    ) -> Result<Input<'a>> {
        let (place, packed) = match self.origin {
            Origin::Stored(storage) => (Place::Host(fetch(storage)?), storage.packed()),
            Origin::Lent(start, _) => (Place::Host(start), None),
            Origin::Counter => (Place::Positions, None),
            Origin::TooDeep(rank) => return Err(rank_too_high(rank)),
        };
        // SAFETY: a view's layout reaches only its origin, which it borrows for `'a`, and a current
        // copy does not change while its storage is borrowed.
        Ok(unsafe { Input::new(place, self.dtype, self.layout) }.with_packed(packed))
    }

    #[inline(never)]
    fn on_device(&self, memory: &dyn Memory, transfers: &Transfers) -> Result<Input<'_>> {
        let (buffer, layout) = match self.origin {
            Origin::Stored(storage) => {
                (storage.on_device(memory, transfers)?, self.layout.reborrow())
            }
            Origin::Counter | Origin::TooDeep(_) => return self.reborrow().into_host(transfers),
            Origin::Lent(..) => {
                // What a broadcast repeats is sent once.
                let distinct = self.without_repeats();
                let buffer = memory.allocate(self.dtype.size_of(distinct.len())?)?;
                distinct.upload(memory, &*buffer, transfers)?;
                (
                    buffer,
                    LayoutRef::from(
                        Layout::dense(distinct.shape().clone())?.broadcast(self.shape())?,
                    ),
                )
            }
        };
        // SAFETY: the place is not the host.
        Ok(unsafe { Input::new(Place::Device(buffer), self.dtype, layout) })
    }

    fn upload(
        &self,
        memory: &dyn Memory,
        to: &dyn DeviceBuffer,
        transfers: &Transfers,
    ) -> Result<()> {
        let len = self.dtype.size_of(self.len())?;
        let mut staging = HostBuffer::scratch::<u8>(&transfers.cache, len)?;
        let bytes = staging.as_mut_slice(len);
        self.reborrow().into_host(transfers)?.pack(bytes)?;
        transfers.upload(memory, bytes, to)
    }
}

impl<'a> ViewMut<'a> {
    /// Hands this view to `kernel` in the memory of the session's device. If that succeeds, the
    /// other copies become stale. An empty view is left alone, and the kernel is not called.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        session: &Session,
        access: Access,
        kernel: impl FnOnce(Output) -> Result<()>,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let (transfers, layout) = (&session.transfers, self.layout.reborrow());
        let memory = transfers.device.as_deref();
        let (place, layout) = match (&mut self.origin, memory) {
            (Origin::Stored(storage), _) => {
                let access = if layout.len() == storage.len() { access } else { Access::Update };
                let place = match memory {
                    None => Place::Host(storage.for_host_write(access, transfers)?),
                    Some(memory) => {
                        Place::Device(storage.for_device_write(access, memory, transfers)?)
                    }
                };
                (place, layout)
            }
            (Origin::Lent(start, _), None) => (Place::Host(*start), layout),
            (Origin::Lent(..), Some(memory)) => {
                return self.write_staged(memory, transfers, access, Box::new(kernel));
            }
            (Origin::Counter, _) => unreachable!("a counter is never mutable"),
            (Origin::TooDeep(rank), _) => return Err(rank_too_high(*rank)),
        };
        // SAFETY: a mutable view's layout reaches only its origin, each element once, and `&mut self`
        // has sole access to that.
        kernel(unsafe { Output::new(place, self.dtype, layout) })?;
        if let Origin::Stored(storage) = &mut self.origin {
            storage.commit(memory.map(Memory::id));
        }
        Ok(())
    }

    /// As [`View::host_slice`]. The other copies become stale.
    #[inline(always)]
    pub(crate) fn host_slice<T: Element>(&mut self) -> Option<&mut [T]> {
        let start = self.origin.dense_host_start::<T>(self.dtype, &self.layout)?;
        if let Origin::Stored(storage) = &mut self.origin {
            storage.commit(None);
        }
        // SAFETY: a dense layout reaches exactly these elements, and `&mut self` has sole access.
        Some(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.layout.len()) })
    }

    /// The caller's memory goes to the device if need be, and comes back before this returns.
    #[cold]
    fn write_staged(
        &mut self,
        memory: &dyn Memory,
        transfers: &Transfers,
        access: Access,
        kernel: Box<dyn FnOnce(Output) -> Result<()> + '_>,
    ) -> Result<()> {
        let len = self.dtype.size_of(self.len())?;
        let buffer = memory.allocate(len)?;
        if access == Access::Update {
            self.view().upload(memory, &*buffer, transfers)?;
        }
        let mut staging = HostBuffer::scratch::<u8>(&transfers.cache, len)?;
        let layout = LayoutRef::from(Layout::dense(self.shape().clone())?);
        // SAFETY: the place is not the host.
        kernel(unsafe { Output::new(Place::Device(buffer.clone()), self.dtype, layout) })?;
        transfers.download(&*buffer, self.dtype, staging.as_mut_slice(len))?;
        self.reborrow().into_host("download")?.unpack(staging.as_mut_slice(len))
    }

    /// This view in the host's memory, which becomes the only current copy.
    pub(super) fn into_host(mut self, name: &'static str) -> Result<Output<'a>> {
        let start =
            self.view().into_readable(name)?.host_start().expect("a counter is never mutable");
        if let Origin::Stored(storage) = &mut self.origin {
            storage.commit(None);
        }
        // SAFETY: as in `write`, for `'a`, as this takes `self`.
        Ok(unsafe { Output::new(Place::Host(start), self.dtype, self.layout) })
    }
}
