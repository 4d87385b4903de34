//! Caches the results of shape arithmetic, keyed by the shapes that they depend on.

use std::sync::{Arc, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use crate::Blob;

/// The whole cache is cleared when a model's results exceed this many bytes.
const MAX_BYTES: usize = 16 << 20;
/// The approximate overhead of an entry in bytes, apart from its elements and its key.
const ENTRY_BYTES: usize = 400;

/// A node's index, and then the length and the elements of each shape.
pub type Key = Vec<i64>;

#[derive(Default)]
pub struct ShapeCache(RwLock<Entries>);

#[derive(Default)]
struct Entries {
    results: FxHashMap<Key, Arc<[Arc<Blob>]>>,
    bytes: usize,
}

impl ShapeCache {
    pub fn get(&self, key: &[i64]) -> Option<Arc<[Arc<Blob>]>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).results.get(key).cloned()
    }

    pub fn insert(&self, key: Key, results: Arc<[Arc<Blob>]>) {
        let elements = results.iter().map(|blob| blob.len() * blob.dtype().size() + ENTRY_BYTES);
        let bytes = size_of_val(&key[..]) + elements.sum::<usize>();
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if entries.bytes + bytes > MAX_BYTES {
            *entries = Entries::default();
        }
        entries.bytes += bytes;
        entries.results.insert(key, results);
    }
}
