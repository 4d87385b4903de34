//! Process-wide limits on the memory that caches keep for reuse.
//!
//! Each cache (a [`Store`]) has a quota, and touches no shared state while it stays within that quota. A store that has
//! exceeded its quota calls [`Budget::settle`]. That call first gives it unassigned bytes, then quota that other stores
//! do not use, and finally evicts the least recently used items of any store.

use std::{
    env,
    sync::{
        Arc, LazyLock, Mutex, TryLockError, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use super::pages;
use crate::base::{Result, error, lock};

/// The default limit on the cached host buffers of all contexts.
const DEFAULT_CACHED_BYTES: usize = 512 << 20;
/// The limit on the cached plans of all contexts and the recycled lists of all threads.
const BOOKKEEPING_BYTES: usize = 128 << 20;
/// A quota grows by at least `limit / GRANTS` bytes at a time, so that a store rarely has to call [`Budget::settle`].
const GRANTS: usize = 1024;

/// The item that a store has evicted. It is dropped after all locks are released, because dropping it may free lists
/// into another store.
pub(crate) type Evicted = Box<dyn Send>;

/// A cache that keeps memory for reuse, and can give that memory up at any time, on any thread.
pub(crate) trait Store: Send {
    fn account(&mut self, budget: &Budget) -> &mut Account;
    /// When the item that [`Store::evict`] would remove was last used, as a timestamp from [`Account::now`].
    fn last_use(&self, budget: &Budget) -> Option<u64>;
    /// Removes the least recently used item, and subtracts it from [`Account::held`].
    fn evict(&mut self, budget: &Budget) -> Evicted;
}

pub(crate) struct Budget {
    limit: usize,
    /// Whether the user has set the limit. If so, no allowance may exceed it.
    is_strict: bool,
    /// Whether its stores hold many small allocations, which stay resident after they are freed.
    has_small_items: bool,
    /// The sum of all quotas. It grows only under the lock of `members`.
    assigned: AtomicUsize,
    /// Counts the calls of [`Budget::settle`].
    clock: AtomicU64,
    members: Mutex<Vec<Weak<Mutex<dyn Store>>>>,
}

/// One store's share of a budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    /// The bytes in the store.
    pub held: usize,
    /// The extra bytes that the store may hold without counting towards the budget.
    pub allowance: usize,
    quota: usize,
    is_member: bool,
}

impl Budget {
    fn new(limit: usize) -> Budget {
        Budget {
            limit,
            is_strict: false,
            has_small_items: false,
            assigned: AtomicUsize::new(0),
            clock: AtomicU64::new(0),
            members: Mutex::default(),
        }
    }

    /// The budget of cached host buffers.
    pub fn of_host() -> Result<Arc<Budget>> {
        static HOST: LazyLock<Result<Arc<Budget>, String>> = LazyLock::new(|| {
            let variable = env::var_os("BLOBMATH_CACHE_MIB").unwrap_or_default();
            Ok(Arc::new(match variable.to_string_lossy().trim() {
                "" => Budget::new(DEFAULT_CACHED_BYTES),
                text => {
                    let limit = text.parse::<usize>().map_err(|_| text)?.saturating_mul(1 << 20);
                    Budget { is_strict: true, ..Budget::new(limit) }
                }
            }))
        });
        HOST.clone().map_err(|text| {
            error!(Argument, "BLOBMATH_CACHE_MIB is {text:?}, but must be a whole number from 0 up")
        })
    }

    /// The budget of the cached buffers on a device that has `memory` bytes.
    #[cfg(any(feature = "cuda", feature = "opencl"))]
    pub fn of_device(memory: usize) -> Arc<Budget> {
        Arc::new(Budget::new((memory / 4).max(DEFAULT_CACHED_BYTES)))
    }

    /// The budget of plans and recycled lists.
    pub fn of_bookkeeping() -> &'static Arc<Budget> {
        static BOOKKEEPING: LazyLock<Arc<Budget>> = LazyLock::new(|| {
            Arc::new(Budget { has_small_items: true, ..Budget::new(BOOKKEEPING_BYTES) })
        });
        &BOOKKEEPING
    }

    /// Brings a store that has exceeded its quota back within it. The caller must not hold the store's lock.
    #[cold]
    pub fn settle(&self, store: Arc<Mutex<dyn Store>>) {
        // These two are declared first so that they are dropped after the locks.
        let (mut evicted, others): (Vec<Evicted>, Vec<_>);
        let mut members = lock(&self.members);
        let mut own = lock(&store);
        self.clock.fetch_add(1, Relaxed);
        let account = own.account(self);
        if !account.is_overdrawn() {
            return;
        }
        if !std::mem::replace(&mut account.is_member, true) {
            members.retain(|member| member.strong_count() > 0);
            members.push(Arc::downgrade(&store));
        }
        let grant = self.limit / GRANTS;
        account.raise_quota(grant);
        if !account.is_overdrawn() {
            return;
        }

        others = members
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|it| !Arc::ptr_eq(it, &store))
            .collect();
        // Skip any store that is locked: it is in use, and its owner may be waiting for a device.
        let mut stores = Vec::from_iter(others.iter().filter_map(|other| match other.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }));
        for other in &mut stores {
            if own.account(self).is_overdrawn() {
                other.account(self).return_unused_quota();
                own.account(self).raise_quota(grant);
            }
        }

        // Nothing is evicted from other small stores, so that one context with ever-changing shapes does not keep
        // emptying the other contexts' caches. Together the spared stores hold at most a quarter of the limit.
        let spared = self.limit / (4 * members.len()).max(32);
        let mut freed = 0;
        evicted = Vec::new();
        while own.account(self).is_overdrawn() {
            let candidates = stores.iter_mut().filter_map(|other| {
                let is_large = other.account(self).charged() > spared;
                Some((other.last_use(self).filter(|_| is_large)?, other))
            });
            let own_use = own.last_use(self).filter(|_| own.account(self).charged() > spared);
            let oldest = candidates.min_by_key(|(last_use, _)| *last_use);
            match oldest.filter(|(last_use, _)| own_use.is_none_or(|own| *last_use <= own)) {
                Some((_, other)) => {
                    let before = other.account(self).held;
                    evicted.push(other.evict(self));
                    freed += before - other.account(self).held;
                    other.account(self).return_unused_quota();
                    own.account(self).raise_quota(grant);
                }
                None if own.last_use(self).is_some() => evicted.push(own.evict(self)),
                None => break,
            }
        }
        drop((stores, own, members));
        drop(evicted);
        if self.has_small_items {
            pages::trim_heap_after(freed);
        }
    }
}

impl Account {
    pub fn new(budget: Arc<Budget>) -> Account {
        Account { budget, held: 0, allowance: 0, quota: 0, is_member: false }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// The most bytes that the store can hold.
    pub fn limit(&self) -> usize {
        self.budget.limit.saturating_add(self.allowed())
    }

    #[inline]
    fn allowed(&self) -> usize {
        if self.budget.is_strict { 0 } else { self.allowance }
    }

    /// The bytes that count towards the budget.
    #[inline]
    fn charged(&self) -> usize {
        self.held.saturating_sub(self.allowed())
    }

    /// A timestamp for [`Store::last_use`].
    #[inline]
    pub fn now(&self) -> u64 {
        self.budget.clock.load(Relaxed)
    }

    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.held > self.quota && self.charged() > self.quota
    }

    /// Takes unassigned bytes from the budget until the quota exceeds the charged bytes by `spare`, or until none are
    /// left.
    fn raise_quota(&mut self, spare: usize) {
        let Budget { limit, assigned, .. } = &*self.budget;
        let wanted = self.charged().saturating_add(spare).saturating_sub(self.quota);
        let granted = wanted.min(limit - assigned.load(Relaxed));
        assigned.fetch_add(granted, Relaxed);
        self.quota += granted;
    }

    pub fn return_unused_quota(&mut self) {
        let unused = self.quota.saturating_sub(self.charged());
        self.budget.assigned.fetch_sub(unused, Relaxed);
        self.quota -= unused;
    }
}

/// A store declares its account as its last field, so the store's contents have been freed before this runs.
impl Drop for Account {
    fn drop(&mut self) {
        self.budget.assigned.fetch_sub(self.quota, Relaxed);
        if self.budget.has_small_items {
            pages::trim_heap_after(self.held);
        }
    }
}
