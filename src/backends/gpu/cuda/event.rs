#![allow(unsafe_code)]

use super::{
    api::{RawEvent, RawStream},
    context::call,
};
use crate::base::Result;

const DISABLE_TIMING: u32 = 2;

/// A CUDA event, which marks a point in a stream. The CUDA context must be entered whenever it is used or dropped.
pub struct Event(RawEvent);

impl Event {
    pub fn after(stream: RawStream) -> Result<Event> {
        let mut created = RawEvent::default();
        // SAFETY: the stream is alive.
        unsafe {
            call!(cuEventCreate(&mut created, DISABLE_TIMING))?;
            let event = Event(created);
            call!(cuEventRecord(created, stream)).map(|()| event)
        }
    }

    /// Makes all work that is later enqueued on `stream` wait for this event.
    pub fn hold_back(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the event and the stream are alive, and the wait remains valid after the event is destroyed.
        unsafe { call!(cuStreamWaitEvent(stream, self.0, 0)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        let _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
    }
}
