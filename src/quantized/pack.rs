//! Repacks encoded rows from the file layout into the panels that the matmul kernels read.

use std::{ops::Range, sync::Mutex, thread};

use super::encode;
use crate::{
    base::{Encoding, Error, PANEL, Result, error, lock},
    context::{Context, Device, current},
};

/// The approximate number of weights in a band, which is the group of rows that is converted at once.
const BAND_WEIGHTS: usize = 1 << 16;

/// The minimum number of bytes per thread that makes starting a thread worthwhile.
const THREAD_BYTES: usize = 1 << 20;

/// More threads would not help: reading is at least a quarter of the time for a band, and only one thread reads at a
/// time.
const MAX_THREADS: usize = 4;

/// A callback that writes the encoded bytes of a range of rows. It is called for each band in order, in a
/// single-threaded CPU context.
pub type Fill<'a> = &'a mut (dyn FnMut(Range<usize>, &mut [u8]) -> Result<()> + Send);

/// Packs the whole matrix into `panels`. Threads take turns to get a band from `fill`, and then check and pack their
/// bands in parallel. If several bands fail, the earliest band's error is returned.
pub fn all([rows, k]: [usize; 2], encoding: Encoding, fill: Fill, panels: &mut [u8]) -> Result<()> {
    let (row_bytes, panel_bytes) = (encoding.row_bytes(k), encoding.panel_bytes(k));
    let height = BAND_WEIGHTS.div_ceil(k).next_multiple_of(PANEL);
    let threads = current::threads()?.min(panels.len() / THREAD_BYTES).min(MAX_THREADS);
    let bands = (0..).step_by(height).zip(panels.chunks_mut(height / PANEL * panel_bytes));
    let (source, failures) =
        (Mutex::new((Some(bands), fill)), Mutex::new(Vec::<(usize, Error)>::new()));

    let work = |first: &mut usize| {
        let mut band =
            bytemuck::allocation::try_zeroed_vec(height.min(rows) * row_bytes).map_err(|()| {
                error!(OutOfMemory, "the system refused to allocate a buffer for the rows")
            })?;
        loop {
            let mut source = lock(&source);
            let Some((row, panels)) = source.0.as_mut().and_then(Iterator::next) else {
                return Ok(());
            };
            *first = row;
            let band = &mut band[..height.min(rows - row) * row_bytes];
            (source.1)(row..rows.min(row + height), band)?;
            drop(source);
            if let Some(bad) =
                band.chunks(row_bytes).position(|it| !encode::is_finite(encoding, it))
            {
                let row = row + bad;
                return Err(error!(
                    Argument,
                    "row {row} has a weight that is not finite, or too large for {encoding}"
                ));
            }
            for (rows, panel) in band.chunks(PANEL * row_bytes).zip(panels.chunks_mut(panel_bytes))
            {
                encoding.interleave(rows, row_bytes, panel);
            }
        }
    };
    let run = || {
        let (mut first, context) = (0, Context::builder(Device::cpu()).threads(1).build());
        if let Err(error) = context.and_then(|mut context| context.run(|| work(&mut first))) {
            lock(&source).0 = None;
            lock(&failures).push((first, error));
        }
    };
    thread::scope(|scope| {
        // If a thread cannot be spawned, the other threads do its work.
        (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, run)));
        run();
    });
    let failure = lock(&failures).drain(..).min_by_key(|it| it.0);
    failure.map_or(Ok(()), |(_, error)| Err(error))
}
