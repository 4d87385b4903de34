//! A context's plans, by the keys of their traces.

use std::mem;

use rustc_hash::FxHashMap;

use super::{calls::Plan, trace::Visited};
use crate::context::Session;

/// The most that one generation holds.
const MAX_PLANS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Cache {
    pub plans: Plans,
    pub visited: Visited,
}

/// When the young generation is full it becomes the old one, and what was not used since is dropped.
#[derive(Default)]
pub struct Plans {
    young: Generation,
    old: Generation,
}

#[derive(Default)]
struct Generation {
    positions: FxHashMap<Box<[u64]>, usize>,
    /// Empty where a plan has moved to the young generation.
    plans: Vec<Option<Plan>>,
    bytes: usize,
}

#[inline]
pub fn with<R>(session: &Session, work: impl FnOnce(&mut Cache) -> R) -> R {
    let mut held = session.plans.borrow_mut();
    let cache = held.get_or_insert_with(|| Box::new(Cache::default()));
    work(cache.downcast_mut().expect("only this module fills it"))
}

impl Plans {
    #[inline]
    pub fn get(&mut self, key: &[u64]) -> Option<&Plan> {
        if let Some(&position) = self.young.positions.get(key) {
            return self.young.plans[position].as_ref();
        }
        let plan = self.old.plans[self.old.positions.remove(key)?].take()?;
        self.insert(key, plan)
    }

    /// `None` for a plan that is too large to keep.
    pub fn insert(&mut self, key: &[u64], plan: Plan) -> Option<&Plan> {
        let bytes = size_of_val(key) + plan.bytes();
        if bytes > MAX_BYTES {
            return None;
        }
        if self.young.plans.len() == MAX_PLANS || self.young.bytes + bytes > MAX_BYTES {
            self.old = mem::take(&mut self.young);
        }
        let young = &mut self.young;
        young.positions.insert(key.into(), young.plans.len());
        young.plans.push(Some(plan));
        young.bytes += bytes;
        young.plans.last()?.as_ref()
    }
}
