//! The data loader.

use std::{panic, sync::mpsc, thread};

use blobmath::{data::*, *};

use crate::common::*;

/// Each batch is its positions, and a random number.
fn loader(len: usize) -> Loader<impl Dataset<Batch = (Vec<usize>, Vec<f64>)>> {
    let dataset =
        from_fn(len, |positions| Ok((positions.to_vec(), values(Blob::uniform([1], 0, 1)?))));
    Loader::new(dataset, 4).unwrap().shuffle(3)
}

fn all<D: Dataset>(batches: Batches<D>) -> Vec<D::Batch> {
    batches.map(Result::unwrap).collect()
}

#[test]
fn batches_follow_from_the_seed_and_their_number() {
    let whole = all(loader(10).batches(..9));
    let orders = Vec::from_iter(
        whole.chunks(3).map(|epoch| Vec::from_iter(epoch.iter().flat_map(|it| it.0.clone()))),
    );
    assert!(orders[0] != orders[1] && orders[1] != orders[2] && whole[0].1 != whole[1].1);
    for mut order in orders {
        order.sort();
        assert!(order.into_iter().eq(0..10));
    }
    assert_eq!(all(loader(10).batches(4..=8)), whole[4..]);
    assert_ne!(all(loader(10).shuffle(4).epoch(0)), whole[..3]);
    let generator = current::rng_state().unwrap();
    assert_eq!(all(loader(10).prefetch(0).epoch(1)), whole[3..6]);
    assert_eq!(current::rng_state().unwrap(), generator);
    assert!(all(loader(10).drop_last().unwrap().batches(..5)).iter().all(|it| it.0.len() == 4));
}

#[test]
fn ranks_divide_each_batch_among_them() {
    let shards = [0, 1, 2].map(|rank| all(loader(10).shard(rank, 3).unwrap().epoch(2)));
    for (number, whole) in all(loader(10).epoch(2)).into_iter().enumerate() {
        assert_eq!(Vec::from_iter(shards.iter().flat_map(|own| own[number].0.clone())), whole.0);
        assert_eq!(loader(10).batch_len(number as u64), whole.0.len());
        assert_ne!(shards[0][number].1, shards[1][number].1);
    }
    assert!(loader(10).shard(3, 3).is_err() && loader(3).drop_last().is_err());
}

#[test]
fn a_thread_loads_ahead_and_ends_with_its_iterator() {
    let (sender, loaded) = mpsc::channel();
    let dataset = from_fn(100, move |positions| {
        Ok(sender.send((positions[0], thread::current().id())).is_ok())
    });
    let batches = Loader::new(dataset, 1).unwrap().prefetch(3).epoch(0);
    assert!(
        (0..3).all(|at| loaded.recv().is_ok_and(|it| it.0 == at && it.1 != thread::current().id()))
    );
    drop(batches);
    assert_eq!(loaded.iter().count(), 0);
}

#[test]
fn faults_of_a_dataset_reach_the_loop() {
    let uneven = Loader::new([m(DType::F32), w(3, DType::I32)], 1).unwrap();
    assert_error(
        uneven.epoch(0).nth(1).unwrap(),
        ErrorKind::Shape,
        &["batch 1", "blob 1", "2 rows"],
    );
    let panicking = Loader::new(from_fn(3, |positions| Ok([7][positions[0]])), 1).unwrap();
    assert!(panic::catch_unwind(panic::AssertUnwindSafe(|| panicking.epoch(0).count())).is_err());
    assert!(
        Loader::new([filled([0], DType::F32, 0)], 1).is_err()
            && Loader::new([m(DType::F32)], 0).is_err()
    );
}
