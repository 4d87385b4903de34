//! Stages transfers through pinned host memory, so that the device can copy asynchronously.
#![allow(unsafe_code)]

use std::ptr;

use super::{api::RawStream, context::call, event::Event, objects::Allocation};
use crate::base::Result;

const SLOTS: usize = 4;
const SLOT_BYTES: usize = 2 << 20;

/// A ring buffer of pinned slots. Transfers fill the slots in order, and wait only when they wrap around to a slot that
/// the device may still be using. The stream that owns the ring outlives it, and enters the CUDA context on its behalf.
pub struct Staging {
    stream: RawStream,
    memory: *mut u8,
    /// For each slot, the event after which the slot is free again.
    releases: [Option<Event>; SLOTS],
    slot: usize,
    used: usize,
}

// SAFETY: `Staging` owns its memory, which any thread may use.
unsafe impl Send for Staging {}

impl Staging {
    pub fn new(stream: RawStream) -> Result<Staging> {
        let mut memory = ptr::null_mut();
        // SAFETY: `memory` is a valid place for the returned pointer.
        unsafe { call!(cuMemHostAlloc(&mut memory, SLOTS * SLOT_BYTES, 0))? };
        Ok(Staging { stream, memory, releases: Default::default(), slot: 0, used: 0 })
    }

    /// Enqueues a copy of `bytes` to the device. `to` must be large enough to hold them.
    pub fn upload(&mut self, bytes: &[u8], to: &Allocation) -> Result<()> {
        for (address, piece) in (to.address..).step_by(SLOT_BYTES).zip(bytes.chunks(SLOT_BYTES)) {
            let room = self.claim(piece.len())?;
            // SAFETY: the claimed memory is not reused until the stream has finished this copy.
            unsafe {
                room.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                call!(cuMemcpyHtoDAsync_v2(address, room, piece.len(), self.stream))?;
            }
        }
        Ok(())
    }

    /// Fills `bytes` from `from`, which must be at least as large. The device transfers each piece while the host
    /// copies out the previous piece.
    pub fn download(&mut self, from: &Allocation, bytes: &mut [u8]) -> Result<()> {
        let finish = |(piece, room, arrival): (&mut [u8], *mut u8, Event)| {
            // SAFETY: the piece has arrived in this pinned memory, and the ring has not yet wrapped around to it.
            arrival
                .wait()
                .map(|()| unsafe { room.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) })
        };
        let mut under_way = None;
        for (address, piece) in
            (from.address..).step_by(SLOT_BYTES).zip(bytes.chunks_mut(SLOT_BYTES))
        {
            let room = self.claim(piece.len())?;
            // SAFETY: the claimed memory is not reused until the stream has finished this copy.
            unsafe { call!(cuMemcpyDtoHAsync_v2(room, address, piece.len(), self.stream))? };
            under_way.replace((piece, room, Event::after(self.stream)?)).map_or(Ok(()), finish)?;
        }
        under_way.map_or(Ok(()), finish)
    }

    /// Claims `bytes` of pinned memory that no earlier transfer is still using. `bytes` must fit in one slot.
    fn claim(&mut self, bytes: usize) -> Result<*mut u8> {
        if self.used + bytes > SLOT_BYTES {
            let next = (self.slot + 1) % SLOTS;
            self.releases[self.slot] = Some(Event::after(self.stream)?);
            self.releases[next].as_ref().map_or(Ok(()), Event::wait)?;
            (self.slot, self.used) = (next, 0);
        }
        let room = self.memory.wrapping_add(self.slot * SLOT_BYTES + self.used);
        self.used += bytes.next_multiple_of(256);
        Ok(room)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, and its stream has finished.
        let _ = unsafe { call!(cuMemFreeHost(self.memory)) };
    }
}
