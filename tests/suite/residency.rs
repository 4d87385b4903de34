//! Where a blob's copies are, and what moves when.

use std::{
    sync::{Arc, Barrier, mpsc},
    thread,
};

use blobmath::{DType::*, ErrorKind, *};

use crate::common::*;

/// The bytes that `work` uploads and downloads.
fn moved(work: impl FnOnce() -> Result<()>) -> Result<[u64; 2]> {
    let before = current::stats()?;
    work()?;
    let after = current::stats()?;
    Ok([
        after.bytes_uploaded - before.bytes_uploaded,
        after.bytes_downloaded - before.bytes_downloaded,
    ])
}

fn ones(len: usize) -> Result<Blob> {
    Blob::from_vec([len], vec![1f32; len])
}

fn in_gpu_contexts(body: impl Fn() -> Result<()>) {
    on_gpus(|device| on(device, 1, &body));
}

#[test]
fn a_read_adds_a_copy_and_a_write_drops_the_others() {
    in_gpu_contexts(|| {
        let (x, mut y) = (ones(100)?, ones(100)?);
        assert_eq!(moved(|| exp(&x, &mut y))?, [400, 0], "what is overwritten is not sent");
        assert_eq!(moved(|| copy(&x, &mut y).and(axpy(2, &x, &mut y)))?, [0, 0]);
        assert_eq!(moved(|| x.as_slice::<f32>().map(drop))?, [0, 0]);
        assert_eq!(moved(|| y.as_slice::<f32>().and(y.as_slice::<f32>()).map(drop))?, [0, 400]);
        assert_eq!(moved(|| y.as_mut_slice::<f32>().map(|y| y[0] = 7.0))?, [0, 0]);
        assert_eq!(moved(|| zero(&mut y.slice_mut(0, 2..)?))?, [400, 0], "a part needs the rest");
        assert_eq!(y.as_slice::<f32>()?[..3], [7.0, 3.0, 0.0]);
        Ok(())
    });
}

#[test]
fn prefetch_and_evict_move_a_blob_now() {
    in_gpu_contexts(|| {
        let mut x = ones(1000)?;
        assert_eq!(moved(|| x.prefetch())?, [4000, 0]);
        assert_eq!(moved(|| scale(2, &mut x))?, [0, 0]);
        let on_the_device = current::stats()?.bytes_live;
        assert_eq!(moved(|| x.evict())?, [0, 4000]);
        assert_eq!((on_the_device >= 4000, current::stats()?.bytes_live), (true, 0));
        assert_eq!(x.as_slice::<f32>()?, [2.0; 1000]);
        Ok(())
    });
}

#[test]
fn borrowed_memory_is_staged_for_each_call() {
    in_gpu_contexts(|| {
        let (row, mut rows) = ([1f32, 2.0], [10f32; 6]);
        assert_eq!(moved(|| mv_add_row(1, 1, row, &mut rows))?, [8 + 24, 24]);
        assert_eq!(rows, [11.0, 12.0, 11.0, 12.0, 11.0, 12.0]);
        Ok(())
    });
}

#[test]
fn indices_are_checked_where_they_are() {
    in_gpu_contexts(|| {
        let (table, mut out) = (filled([300], F32, 1), filled([200], F32, 0));
        let (on_host, on_device) =
            (Blob::from_vec([200], vec![7u8; 200])?, range(0, 200, 1, 1).eval()?);
        assert_eq!(moved(|| take(Bounds::Check, &on_host, &table, &mut out))?, [200, 0]);
        assert_eq!(moved(|| take(Bounds::Wrap, &on_device, &table, &mut out))?, [0, 0]);
        assert_eq!(moved(|| take(Bounds::Check, &on_device, &table, &mut out))?, [0, 1]);
        assert_eq!(
            moved(|| add_take_grad_sorted(&on_device, &on_device, &table, &mut out))?,
            [0, 3]
        );
        Ok(())
    });
}

#[test]
fn exhausted_memory_loses_no_contents() {
    on_gpus(|device| {
        let mut context = Context::builder(device.clone()).memory_limit(100_000).build().unwrap();
        context.run(|| {
            let (mut kept, large) = (filled([4000], F32, 3), ones(30_000).unwrap());
            let add_large =
                |kept: &mut Blob| update(kept, |kept| kept + large.slice(0, ..4000).unwrap());
            assert_refused(
                &mut kept,
                add_large,
                ErrorKind::OutOfMemory,
                &["120000 bytes", "100000"],
            );
            assert_eq!(large.as_slice::<f32>().unwrap(), [1.0; 30_000]);
        });
    });
}

#[test]
fn one_blob_is_read_at_once_on_the_cpu_and_by_two_gpu_threads() {
    on_gpus(|gpu| {
        for origin in [&Device::cpu(), gpu].repeat(5) {
            let shared = Arc::new(on(origin, 1, || range(0.0, 50_000.0, 1.0, 1).eval()));
            let start = Arc::new(Barrier::new(3));
            let readers = [Device::cpu(), gpu.clone(), gpu.clone()].map(|device| {
                let (shared, start) = (shared.clone(), start.clone());
                thread::spawn(move || {
                    on(&device, 1, || {
                        start.wait();
                        shared.expr().reduce_all(Reducer::Sum).item()
                    })
                })
            });
            drop(shared);
            assert_eq!(readers.map(|reader| reader.join().unwrap()), [1_249_975_000.0; 3]);
        }
    });
}

#[test]
fn streams_wait_for_each_others_writes_and_reads() {
    on_gpus(|device| {
        let [mut first, mut second] = [(); 2].map(|()| Context::new(device.clone()).unwrap());
        let slowly = |x: &mut Blob| (0..10).try_for_each(|_| update(x, |x| x + 1));
        let mut x = ones(200_000).unwrap();
        first.run(|| slowly(&mut x)).unwrap();
        let seen = second.run(|| slowly(&mut x).and_then(|()| x.to_blob())).unwrap();
        first.run(|| zero(&mut x)).unwrap();
        drop((first, second));
        assert_values(seen, vec![21; 200_000]);
        assert_values(x, vec![0; 200_000]);
    });
}

#[test]
fn a_buffer_that_another_thread_drops_is_reused_after_its_reads() {
    on_gpus(|device| {
        let (send, receive) = mpsc::sync_channel::<Blob>(0);
        thread::scope(|scope| {
            scope.spawn(move || {
                on(device, 1, || {
                    (0..20).try_for_each(|value| {
                        Blob::full([100_000], value).map(|blob| send.send(blob).unwrap())
                    })
                })
            });
            let sums = on(device, 1, || {
                receive
                    .iter()
                    .map(|blob| blob.expr().reduce_all(Reducer::Sum).eval())
                    .collect::<Result<Vec<_>>>()
            });
            assert_values(
                sums.iter().flat_map(values).collect::<Vec<_>>(),
                (0..20).map(|value| value * 100_000),
            );
        });
    });
}

#[test]
#[cfg(feature = "io")]
fn saving_a_view_downloads_under_the_callers_context() {
    in_gpu_contexts(|| {
        let (x, folder) = (m(F32), tempfile::tempdir().unwrap());
        assert_eq!(moved(|| io::save_npy(folder.path().join("x"), x.t()))?, [0, 24]);
        Ok(())
    });
}
