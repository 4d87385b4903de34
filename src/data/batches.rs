//! The iterator over batches, and the thread that prefetches them.

use std::{
    fmt,
    ops::Range,
    panic,
    sync::mpsc::{Receiver, sync_channel},
    thread::{self, JoinHandle},
};

use super::{Dataset, loader::Reader};
use crate::{Context, Device, Result, base::error};

/// The upper limit on the number of prefetched batches. WebAssembly has no threads, so there the caller loads each batch.
const MAX_PREFETCH: usize = if cfg!(target_family = "wasm") { 0 } else { 1 << 12 };

/// An iterator over batches of a [`Loader`](super::Loader). If a batch fails to load, the iterator yields the error and
/// continues with the next batch. Dropping the iterator stops its prefetch thread.
#[must_use]
pub struct Batches<D: Dataset>(Source<D>);

#[expect(clippy::large_enum_variant, reason = "there is one for each epoch")]
enum Source<D: Dataset> {
    Here(Reader<D>, Range<u64>),
    Thread(Receiver<Result<D::Batch>>, JoinHandle<()>),
    /// The iteration is over. If the thread could not start, this holds the error that is still to be yielded.
    Done(Option<crate::Error>),
}

impl<D: Dataset> Batches<D> {
    pub(super) fn new(mut reader: Reader<D>, numbers: Range<u64>, prefetch: usize) -> Self {
        // The channel's capacity is one less than `prefetch`, because the thread holds one more batch while it waits to
        // send.
        let Some(waiting) = prefetch.min(MAX_PREFETCH).checked_sub(1) else {
            return Batches(Source::Here(reader, numbers));
        };
        let (sender, receiver) = sync_channel(waiting);
        let load =
            move || match Context::builder(Device::cpu()).threads(1).build().and_then(Context::pin)
            {
                Ok(()) => {
                    _ = numbers.into_iter().try_for_each(|number| sender.send(reader.read(number)))
                }
                Err(error) => _ = sender.send(Err(error)),
            };
        Batches(match thread::Builder::new().name("blobmath loader".into()).spawn(load) {
            Ok(thread) => Source::Thread(receiver, thread),
            Err(why) => Source::Done(Some(error!(
                Device,
                "the loader's thread cannot start: {why}; use `prefetch(0)`"
            ))),
        })
    }

    /// Joins the thread, which stops when it next tries to send a batch.
    fn finish(&mut self) -> thread::Result<()> {
        let Source::Thread(receiver, thread) = std::mem::replace(&mut self.0, Source::Done(None))
        else {
            return Ok(());
        };
        drop(receiver);
        thread.join()
    }
}

impl<D: Dataset> Iterator for Batches<D> {
    type Item = Result<D::Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = match &mut self.0 {
            Source::Here(reader, numbers) => {
                return numbers.next().map(|number| reader.read(number));
            }
            Source::Thread(receiver, _) => receiver.recv().ok(),
            Source::Done(error) => return error.take().map(Err),
        };
        // A dataset's panic must not look like the end of the epoch.
        if batch.is_none()
            && let Err(payload) = self.finish()
        {
            panic::resume_unwind(payload);
        }
        batch
    }
}

impl<D: Dataset> Drop for Batches<D> {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl<D: Dataset> fmt::Debug for Batches<D> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Batches").finish_non_exhaustive()
    }
}
