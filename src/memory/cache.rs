//! The caching allocator of one context, for host and device buffers.

use std::{
    any::Any,
    collections::VecDeque,
    mem, ptr,
    sync::{Arc, Mutex, Weak},
};

use super::{Account, Budget, Evicted, MemoryId, Store, pages};
use crate::base::{ErrorKind, Result, ensure, lock};

/// Host buffers are aligned to a cache line, so that no vector load from an aligned row straddles two lines.
pub(super) const ALIGNMENT: usize = 64;
const MAX_CACHED_BLOCKS: usize = 1024;

/// One allocation of initialised memory, on the host or on a device.
#[derive(Default)]
pub(crate) struct Block {
    pub capacity: usize,
    pub contents: Contents,
}

pub(crate) enum Contents {
    /// Host memory, with extra bytes so that its start can be aligned.
    Host(Vec<u8>),
    /// An allocation of the back end's own type.
    #[cfg_attr(not(any(feature = "cuda", feature = "opencl")), expect(dead_code))]
    Device(MemoryId, Box<dyn Any + Send + Sync>),
}

impl Default for Contents {
    fn default() -> Self {
        Contents::Host(Vec::new())
    }
}

impl Block {
    fn identity(&self) -> usize {
        match &self.contents {
            Contents::Host(bytes) => bytes.as_ptr().addr(),
            Contents::Device(_, allocation) => ptr::from_ref(&**allocation).addr(),
        }
    }

    fn memory(&self) -> Option<MemoryId> {
        if let Contents::Device(memory, _) = self.contents { Some(memory) } else { None }
    }
}

/// A block that no context will request again soon. Dropping it returns its pages to the operating system.
struct Discarded(Block);

impl Drop for Discarded {
    fn drop(&mut self) {
        if let Contents::Host(bytes) = &mut self.0.contents {
            pages::discard(bytes);
        }
    }
}

/// The caching allocator of one context. It counts the blocks in use, and keeps returned blocks for later requests,
/// within the budgets that it shares with all other contexts.
pub(crate) struct Cache {
    limit: usize,
    state: Arc<Mutex<State>>,
}

struct State {
    /// The cached blocks, least recently returned first, each with the time of its return.
    free: VecDeque<(Block, u64)>,
    usage: Usage,
    is_closed: bool,
    policy: DevicePolicy,
    host: Account,
    device: Option<Account>,
}

/// The rules for caching a device's blocks.
#[derive(Clone, Copy)]
pub(crate) struct DevicePolicy {
    /// The size of the device's largest allocation, in bytes.
    pub largest_block: usize,
    /// Whether the same requests should get the same blocks, in whatever order the blocks were returned. CUDA graphs
    /// benefit when addresses repeat.
    pub repeats_choices: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub allocations: u64,
    pub live: usize,
    /// The most bytes that have been live at once.
    pub peak: usize,
    /// The most bytes that have been live at once since the last [`Allowance::begin_step`]. A reset of the statistics
    /// by the user does not affect it.
    peak_of_step: usize,
    pub cached: usize,
}

impl Usage {
    fn grow(&mut self, bytes: usize) {
        self.live += bytes;
        self.peak = self.peak.max(self.live);
        self.peak_of_step = self.peak_of_step.max(self.live);
    }
}

impl Cache {
    pub fn new(limit: usize) -> Result<Cache> {
        let state = State {
            free: VecDeque::new(),
            usage: Usage::default(),
            is_closed: false,
            policy: DevicePolicy { largest_block: usize::MAX, repeats_choices: false },
            host: Account::new(Budget::of_host()?),
            device: None,
        };
        Ok(Cache { limit, state: Arc::new(Mutex::new(state)) })
    }

    /// The bytes that can still be allocated under the memory limit.
    pub fn available(&self) -> usize {
        self.limit - self.usage().live
    }

    pub fn has_limit(&self) -> bool {
        self.limit < usize::MAX
    }

    pub fn usage(&self) -> Usage {
        lock(&self.state).usage
    }

    /// Restarts the count of allocations and the measurement of the peak.
    pub fn reset_usage(&self) {
        let usage = &mut lock(&self.state).usage;
        (usage.allocations, usage.peak) = (0, usage.live);
    }

    /// Sets the rules for caching the device's blocks. All contexts on the device share `budget`.
    #[cfg(any(feature = "cuda", feature = "opencl"))]
    pub fn set_policy(&self, policy: DevicePolicy, budget: &Arc<Budget>) {
        let mut state = lock(&self.state);
        state.policy = policy;
        state.device.get_or_insert_with(|| Account::new(budget.clone()));
    }

    /// Frees all cached blocks that lie in `memory`.
    #[cfg(any(feature = "cuda", feature = "opencl"))]
    pub fn free_in(&self, memory: MemoryId) {
        let mut state = lock(&self.state);
        while let Some(at) = state.free.iter().rposition(|(it, _)| it.memory() == Some(memory)) {
            state.remove(at);
        }
    }

    /// Frees all cached blocks. Blocks that are returned afterwards are freed at once.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        while let Some(block) = state.remove(0) {
            drop(Discarded(block));
        }
        state.host.return_unused_quota();
        state.device.iter_mut().for_each(Account::return_unused_quota);
    }

    /// Returns a block of at least `bytes` bytes in `memory` (host memory if `None`), and whether it is newly
    /// allocated. If no cached block fits, `allocate` is called with the capacity of the new block.
    pub fn take(
        &self,
        memory: Option<MemoryId>,
        bytes: usize,
        allocate: impl Fn(usize) -> Result<Contents>,
    ) -> Result<(Block, bool)> {
        let mut state = lock(&self.state);
        let class =
            size_class(bytes).min(memory.map_or(usize::MAX, |_| state.policy.largest_block));
        let fits = |(block, _): &(Block, u64)| {
            (bytes..=class).contains(&block.capacity) && block.memory() == memory
        };
        let found = match memory.is_some() && state.policy.repeats_choices {
            true => (0..state.free.len())
                .filter(|&at| fits(&state.free[at]))
                .min_by_key(|&at| state.free[at].0.identity()),
            false => state.free.iter().rposition(fits),
        };
        if let Some(block) = found.and_then(|at| state.remove(at)) {
            state.usage.grow(block.capacity);
            return Ok((block, false));
        }

        let (limit, live) = (self.limit, state.usage.live);
        let capacity = class.min(limit - live).max(bytes);
        state.shrink_to((limit - live).saturating_sub(capacity));
        ensure!(
            capacity <= limit - live,
            OutOfMemory,
            "{bytes} bytes are needed and {live} are in use, but the context's memory limit is {limit}"
        );
        let contents = allocate(capacity).or_else(|error| {
            ensure!(error.kind() == ErrorKind::OutOfMemory, Device, "{error}");
            state.shrink_to(0);
            allocate(capacity)
                .map_err(|error| error.during(format_args!("{bytes} bytes are needed")))
        })?;
        state.usage.allocations += 1;
        state.usage.grow(capacity);
        Ok((Block { capacity, contents }, true))
    }

    pub fn give_back(&self, block: Block) {
        let mut state = lock(&self.state);
        state.usage.live -= block.capacity;
        if state.is_closed {
            drop(state);
            return drop(Discarded(block));
        }
        let account = state.account_of(&block);
        if block.capacity > account.limit() {
            return;
        }
        account.held += block.capacity;
        let (now, overdrawn) =
            (account.now(), account.is_overdrawn().then(|| account.budget().clone()));
        state.usage.cached += block.capacity;
        state.free.push_back((block, now));
        if state.free.len() > MAX_CACHED_BLOCKS {
            state.remove(0);
        }
        drop(state);
        if let Some(budget) = overdrawn {
            budget.settle(self.state.clone());
        }
    }
}

/// Lets a context keep the buffers of one training step cached beyond the budget, until this value is dropped. A step
/// that exceeds the budget would otherwise spend half its time in page faults.
#[derive(Debug, Default)]
pub(crate) struct Allowance {
    cache: Weak<Cache>,
    bytes: usize,
}

impl Allowance {
    /// Starts measuring a step on the context that owns `cache`. Returns the bytes that are currently in use.
    pub fn begin_step(&mut self, cache: &Arc<Cache>) -> usize {
        if !ptr::eq(self.cache.as_ptr(), &**cache) {
            *self = Allowance { cache: Arc::downgrade(cache), bytes: 0 };
        }
        let usage = &mut lock(&cache.state).usage;
        usage.peak_of_step = usage.live;
        usage.live
    }

    /// Grows the allowance to cover the step's peak usage, less the bytes that were in use `before` the step.
    pub fn end_step(&mut self, before: usize) {
        let Some(cache) = &self.cache.upgrade() else { return };
        let needed = cache.usage().peak_of_step.saturating_sub(before);
        // A block serves only requests near its own size, so the blocks of a step add up to more than its peak.
        self.resize(cache, self.bytes.max(needed + needed / 4));
    }

    fn resize(&mut self, cache: &Cache, bytes: usize) {
        let mut state = lock(&cache.state);
        let account = state.account_in(false);
        account.allowance = account.allowance - mem::replace(&mut self.bytes, bytes) + bytes;
        let overdrawn = account.is_overdrawn().then(|| account.budget().clone());
        drop(state);
        overdrawn.into_iter().for_each(|budget| budget.settle(cache.state.clone()));
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.cache.upgrade().into_iter().for_each(|cache| self.resize(&cache, 0));
    }
}

impl State {
    fn account_of(&mut self, block: &Block) -> &mut Account {
        self.account_in(block.memory().is_none())
    }

    fn account_in(&mut self, is_host: bool) -> &mut Account {
        self.device.as_mut().filter(|_| !is_host).unwrap_or(&mut self.host)
    }

    fn is_host(&self, budget: &Budget) -> bool {
        ptr::eq(budget, &**self.host.budget())
    }

    /// The position of the least recently returned block that counts towards this budget.
    fn oldest(&self, budget: &Budget) -> Option<usize> {
        self.free.iter().position(|(block, _)| block.memory().is_none() == self.is_host(budget))
    }

    fn shrink_to(&mut self, bytes: usize) {
        while self.usage.cached > bytes {
            self.remove(0);
        }
    }

    fn remove(&mut self, index: usize) -> Option<Block> {
        let (block, _) = self.free.remove(index)?;
        self.usage.cached -= block.capacity;
        self.account_of(&block).held -= block.capacity;
        Some(block)
    }
}

impl Store for State {
    fn account(&mut self, budget: &Budget) -> &mut Account {
        self.account_in(self.is_host(budget))
    }

    fn last_use(&self, budget: &Budget) -> Option<u64> {
        self.oldest(budget).map(|at| self.free[at].1)
    }

    fn evict(&mut self, budget: &Budget) -> Evicted {
        Box::new(self.oldest(budget).and_then(|at| self.remove(at)).map(Discarded))
    }
}

/// Rounds a size up by at most an eighth, so that shapes which differ only a little can reuse the same blocks.
fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(ALIGNMENT))
}
