//! The iterator over batches, and the thread that loads them ahead.

use std::{
    fmt,
    ops::Range,
    panic,
    sync::mpsc::{Receiver, sync_channel},
    thread::{self, JoinHandle},
};

use super::{Dataset, loader::Reader};
use crate::{Context, Device, Result, base::error};

/// The most batches that wait, whatever was asked for.
const MAX_PREFETCH: usize = 1 << 12;

/// Some batches of a [`Loader`](super::Loader). An error takes the place of its batch, and later ones still come.
/// Dropping it ends its thread.
#[must_use]
pub struct Batches<D: Dataset>(Source<D>);

#[expect(clippy::large_enum_variant, reason = "there is one for each epoch")]
enum Source<D: Dataset> {
    Here(Reader<D>, Range<u64>),
    Thread(Receiver<Result<D::Batch>>, JoinHandle<()>),
    /// With the error that is still to be given, if the thread could not start.
    Done(Option<crate::Error>),
}

impl<D: Dataset> Batches<D> {
    pub(super) fn new(mut reader: Reader<D>, numbers: Range<u64>, prefetch: usize) -> Self {
        // The thread holds one more while it waits to send it.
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

    /// Waits for the thread, which stops at its next batch.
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
