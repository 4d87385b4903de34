//! Binds views as a kernel's operands, and transfers their data to the memory where the kernel runs if necessary.
#![allow(unsafe_code)]

use std::{ops::Deref, ptr::NonNull, slice, sync::Arc};

use super::{View, ViewMut, view::Origin};
use crate::{
    base::{DType, Element, Layout, LayoutRef, Result, rank_too_high},
    context::{Session, with_session},
    memory::{Access, DeviceBuffer, HostBuffer, List, Memory, Storage, Transfers},
    table::{Input, Output, Place},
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
        // SAFETY: the layout's offset is the position of its first element, or 0 if it has no elements.
        Some(unsafe { buffer.cast().add(layout.offset()) })
    }
}

impl<'a> View<'a> {
    /// Binds this view as an input in the memory of the session's device.
    #[inline(always)]
    pub(crate) fn input(&self, session: &Session) -> Result<Input<'_>> {
        self.reborrow().into_input(session)
    }

    #[inline(always)]
    pub(crate) fn into_input(self, session: &Session) -> Result<Input<'a>> {
        match &session.transfers.device {
            None => self.into_host(&session.transfers),
            Some(memory) => {
                // The non-inlined call gets the address of a copy of the view, so that the host path can keep `self` in
                // registers.
                let View { origin, dtype, layout, is_flattened } = self;
                let input = View { origin, dtype, layout, is_flattened }
                    .on_device(&**memory, &session.transfers)?;
                Ok(input)
            }
        }
    }

    /// Returns the elements if they are `T`s, contiguous and row-major, and the host's copy is up to date.
    #[inline(always)]
    pub(crate) fn host_slice<T: Element>(&self) -> Option<&[T]> {
        let start = self.origin.dense_host_start::<T>(self.dtype, &self.layout)?;
        // SAFETY: a dense layout reaches exactly these elements, which `self` borrows.
        Some(unsafe { slice::from_raw_parts(start.as_ptr(), self.layout.len()) })
    }

    /// Binds this view as an input in host memory.
    #[inline(always)]
    pub(crate) fn into_host(self, transfers: &Transfers) -> Result<Input<'a>> {
        self.into_host_by(|storage| storage.on_host(transfers))
    }

    /// Like [`View::into_host`], for use outside an operation. It needs a context only if it must download.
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
    fn on_device(self, memory: &dyn Memory, transfers: &Transfers) -> Result<Input<'a>> {
        let (buffer, layout) = match self.origin {
            Origin::Stored(storage) => (storage.on_device(memory, transfers)?, self.layout),
            Origin::Counter | Origin::TooDeep(_) => return self.into_host(transfers),
            Origin::Lent(..) => {
                // Upload only the distinct elements of a broadcast view.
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

/// A write that has begun, but has not been committed yet.
struct Write {
    place: Place,
    staging: Option<Box<Staging>>,
}

/// The buffers for a device's write to the caller's own memory. The kernel writes a device buffer, which is copied back
/// before the call returns.
struct Staging {
    buffer: Arc<dyn DeviceBuffer>,
    layout: Layout,
    bytes: HostBuffer,
}

impl<'a> ViewMut<'a> {
    /// Calls `kernel` with this view as an output in the memory of the session's device. If the kernel succeeds, all
    /// other copies become stale. For an empty view, the kernel is not called.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        session: &Session,
        access: Access,
        kernel: impl FnOnce(&mut Output) -> Result<()>,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let write = &mut self.begin_write(&session.transfers, access)?;
        // SAFETY: `write` was begun for this view, and `&mut self` has sole access to the elements.
        kernel(&mut unsafe { self.output(write) })?;
        self.end_write(&session.transfers, write)
    }

    /// Like [`ViewMut::write`], for several views. All views are bound before any is written.
    #[inline(always)]
    pub(crate) fn write_all(
        session: &Session,
        views: &mut [(ViewMut, Access)],
        mut kernel: impl FnMut(&mut [Output]) -> Result<()>,
    ) -> Result<()> {
        match views {
            [(view, access)] => view.write(
                session,
                *access,
                #[inline(always)]
                |it| kernel(slice::from_mut(it)),
            ),
            _ => ViewMut::write_several(session, views, &mut kernel),
        }
    }

    fn write_several(
        session: &Session,
        views: &mut [(ViewMut, Access)],
        kernel: &mut dyn FnMut(&mut [Output]) -> Result<()>,
    ) -> Result<()> {
        if views.iter().all(|(view, _)| view.is_empty()) {
            return Ok(());
        }
        let mut writes = List::with_capacity(views.len());
        for (view, access) in views.iter_mut() {
            writes.push(view.begin_write(&session.transfers, *access)?);
        }
        // SAFETY: each write was begun for its own view, and mutable views have no element in common.
        let outputs = views.iter().zip(&*writes).map(|(it, write)| unsafe { it.0.output(write) });
        kernel(&mut outputs.collect::<List<_>>())?;
        views
            .iter_mut()
            .zip(writes.iter_mut())
            .try_for_each(|(it, write)| it.0.end_write(&session.transfers, write))
    }

    /// Does the preparation that can fail, such as allocating and transferring, before a kernel writes.
    #[inline(always)]
    fn begin_write(&mut self, transfers: &Transfers, access: Access) -> Result<Write> {
        let place = match (&mut self.origin, transfers.device.as_deref()) {
            (Origin::Stored(storage), memory) => {
                let access =
                    if self.layout.len() == storage.len() { access } else { Access::Update };
                match memory {
                    None => Place::Host(storage.for_host_write(access, transfers)?),
                    Some(memory) => {
                        Place::Device(storage.for_device_write(access, memory, transfers)?)
                    }
                }
            }
            (Origin::Lent(start, _), None) => Place::Host(*start),
            (Origin::Lent(..), Some(memory)) => return self.stage(memory, transfers, access),
            (Origin::Counter, _) => unreachable!("a counter is never mutable"),
            (Origin::TooDeep(rank), _) => return Err(rank_too_high(*rank)),
        };
        Ok(Write { place, staging: None })
    }

    /// # Safety
    ///
    /// `write` must have been begun for this view, and nothing else may use its elements meanwhile.
    #[inline(always)]
    unsafe fn output<'w>(&'w self, write: &'w Write) -> Output<'w> {
        let layout = write.staging.as_ref().map_or(&*self.layout, |staging| &staging.layout);
        // SAFETY: a mutable view's layout reaches only its origin, each element once. A staged
        // place is not the host.
        unsafe { Output::new(write.place.clone(), self.dtype, layout.into()) }
    }

    #[inline(always)]
    fn end_write(&mut self, transfers: &Transfers, write: &mut Write) -> Result<()> {
        if let Origin::Stored(storage) = &mut self.origin {
            storage.commit(transfers.device.as_deref().map(Memory::id));
        }
        write.staging.take().map_or(Ok(()), |staging| self.unstage(transfers, *staging))
    }

    /// Like [`View::host_slice`], with mutable access. All other copies become stale.
    #[inline(always)]
    pub(crate) fn host_slice<T: Element>(&mut self) -> Option<&mut [T]> {
        let start = self.origin.dense_host_start::<T>(self.dtype, &self.layout)?;
        if let Origin::Stored(storage) = &mut self.origin {
            storage.commit(None);
        }
        // SAFETY: a dense layout reaches exactly these elements, and `&mut self` has sole access.
        Some(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.layout.len()) })
    }

    #[cold]
    fn stage(&self, memory: &dyn Memory, transfers: &Transfers, access: Access) -> Result<Write> {
        let len = self.dtype.size_of(self.len())?;
        let buffer = memory.allocate(len)?;
        if access == Access::Update {
            self.view().upload(memory, &*buffer, transfers)?;
        }
        let bytes = HostBuffer::scratch::<u8>(&transfers.cache, len)?;
        let (place, layout) = (Place::Device(buffer.clone()), Layout::dense(self.shape().clone())?);
        Ok(Write { place, staging: Some(Box::new(Staging { buffer, layout, bytes })) })
    }

    #[cold]
    fn unstage(&mut self, transfers: &Transfers, mut staging: Staging) -> Result<()> {
        let bytes = staging.bytes.as_mut_slice(self.dtype.size_of(self.len())?);
        transfers.download(&*staging.buffer, self.dtype, bytes)?;
        self.reborrow().into_host("download")?.unpack(bytes)
    }

    /// Binds this view as an output in host memory. The host's copy becomes the only up-to-date copy.
    pub(super) fn into_host(mut self, name: &'static str) -> Result<Output<'a>> {
        let start =
            self.view().into_readable(name)?.host_start().expect("a counter is never mutable");
        if let Origin::Stored(storage) = &mut self.origin {
            storage.commit(None);
        }
        // SAFETY: as in `write`. The access is exclusive for all of `'a`, because this method consumes `self`.
        Ok(unsafe { Output::new(Place::Host(start), self.dtype, self.layout) })
    }
}
