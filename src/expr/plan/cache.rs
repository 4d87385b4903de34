//! The plan cache of a context, keyed by the traces of the expressions.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use rustc_hash::FxHashMap;

use super::{calls::Plan, trace::Visited};
use crate::{
    base::lock,
    context::Session,
    memory::{Account, Budget, Evicted, Store},
};

/// The most plans, and the most bytes, in one generation.
const MAX_PLANS: usize = 1024;
const MAX_BYTES: usize = 32 << 20;

/// The cache counts towards the process's memory budget, so another thread may evict its plans between evaluations.
pub struct Cache {
    pub plans: Plans,
    pub visited: Visited,
    last_use: u64,
    account: Account,
}

/// Two generations of plans. When the young generation is full, it replaces the old one, whose plans are dropped. Using
/// a plan of the old generation moves it back to the young one.
#[derive(Default)]
pub struct Plans {
    young: Generation,
    old: Generation,
}

#[derive(Default)]
struct Generation {
    positions: FxHashMap<Box<[u64]>, usize>,
    /// An entry is `None` if its plan has moved to the young generation.
    plans: Vec<Option<Arc<Plan>>>,
    bytes: usize,
}

#[inline]
pub fn with<R>(session: &Session, work: impl FnOnce(&mut Cache) -> R) -> R {
    let mut held = session.plans.borrow_mut();
    let shared = held.get_or_insert_with(|| Box::new(Arc::new(Mutex::new(Cache::new()))));
    let shared: &Arc<Mutex<Cache>> = shared.downcast_ref().expect("only this module fills it");
    let mut cache = lock(shared);
    let result = work(&mut cache);
    cache.last_use = cache.account.now();
    cache.account.held = cache.bytes();
    if cache.account.is_overdrawn() {
        drop(cache);
        Budget::of_bookkeeping().settle(shared.clone());
    }
    result
}

impl Cache {
    fn new() -> Cache {
        let account = Account::new(Budget::of_bookkeeping().clone());
        Cache { plans: Plans::default(), visited: Visited::default(), last_use: 0, account }
    }

    #[inline]
    fn bytes(&self) -> usize {
        let Plans { young, old } = &self.plans;
        young.bytes + old.bytes + self.visited.capacity() * size_of::<[usize; 2]>()
    }
}

impl Store for Cache {
    fn account(&mut self, _: &Budget) -> &mut Account {
        &mut self.account
    }

    fn last_use(&self, _: &Budget) -> Option<u64> {
        (self.account.held > 0).then_some(self.last_use)
    }

    /// Drops the old generation, and makes the young one old.
    fn evict(&mut self, _: &Budget) -> Evicted {
        let Plans { young, old } = &mut self.plans;
        let evicted = (mem::replace(old, mem::take(young)), mem::take(&mut self.visited));
        self.account.held = self.bytes();
        Box::new(evicted)
    }
}

impl Plans {
    #[inline]
    pub fn get(&mut self, key: &[u64]) -> Option<Arc<Plan>> {
        if let Some(&position) = self.young.positions.get(key) {
            return self.young.plans[position].clone();
        }
        let plan = self.old.plans[self.old.positions.remove(key)?].take()?;
        self.insert(key, plan.clone());
        Some(plan)
    }

    /// Adds a plan to the young generation, unless it is too large to cache.
    pub fn insert(&mut self, key: &[u64], plan: Arc<Plan>) {
        let bytes = size_of_val(key) + plan.bytes();
        if bytes > MAX_BYTES {
            return;
        }
        if self.young.plans.len() == MAX_PLANS || self.young.bytes + bytes > MAX_BYTES {
            self.old = mem::take(&mut self.young);
        }
        let young = &mut self.young;
        young.positions.insert(key.into(), young.plans.len());
        young.plans.push(Some(plan));
        young.bytes += bytes;
    }
}
