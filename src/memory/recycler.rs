//! A free-list allocator for the temporary data that a call builds and drops, so that a warm call makes no heap
//! allocations.
//!
//! Each thread keeps two short lists of free blocks for each size class, and uses them without a lock. Further lists go
//! to the thread's [`Overflow`], which counts towards the process's budget and can be evicted.
#![allow(unsafe_code)]

use std::{
    alloc::Layout,
    cell::{Cell, RefCell},
    mem,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    sync::{Arc, Mutex},
};

use allocator_api2::{
    alloc::{AllocError, Allocator, Global},
    vec::Vec,
};

use super::{Account, Budget, Evicted, Store};
use crate::base::lock;

/// The most bytes in one free list. A larger block goes to the overflow as a list of its own.
const LIST_BYTES: usize = 64 << 10;
/// The most bytes that an overflow keeps of each size class. This is also the largest block that is recycled.
const KEPT_BYTES: usize = 4 << 20;
/// The size classes are multiples of `STEP` up to [`SMALL`], and powers of two above that.
const STEP: usize = 32;
const SMALL: usize = 256;
const CLASSES: usize = SMALL / STEP + (KEPT_BYTES / SMALL).ilog2() as usize;
const ALIGNMENT: usize = 16;

/// An allocator that keeps freed blocks for reuse by the thread that frees them.
#[derive(Clone, Copy)]
pub(crate) struct Recycler;

/// Each free block starts with the address of the next.
type Next = Option<NonNull<u8>>;

/// A linked list that owns free blocks of one size class.
struct FreeList {
    first: Cell<Next>,
    bytes: Cell<usize>,
    class: usize,
}

// SAFETY: a list is the only owner of its blocks, which any thread may give back to `Global`.
unsafe impl Send for FreeList {}

struct FreeLists {
    current: [FreeList; CLASSES],
    /// For each class, a list that is either full or empty. It avoids taking a lock each time `current` alternates
    /// around being full or empty.
    spare: [FreeList; CLASSES],
    overflow: RefCell<Option<Arc<Mutex<Overflow>>>>,
}

/// One thread's full lists. Another thread locks it only to evict them.
struct Overflow {
    lists: [Vec<FreeList>; CLASSES],
    last_use: u64,
    account: Account,
}

thread_local! {
    static FREE: FreeLists = const {
        FreeLists { current: empty_lists(), spare: empty_lists(), overflow: RefCell::new(None) }
    };
}

const fn empty_lists() -> [FreeList; CLASSES] {
    let mut lists = [const { FreeList::new(0) }; CLASSES];
    let mut class = 0;
    while class < CLASSES {
        lists[class].class = class;
        class += 1;
    }
    lists
}

/// Frees the calling thread's cached blocks, if the thread has cached enough to have an overflow.
pub(super) fn release() {
    let _ = FREE.try_with(|free| {
        // The overflow is dropped last, because dropping it trims the heap.
        if let Some(_overflow) = free.overflow.take() {
            for list in free.current.iter().chain(&free.spare) {
                FreeList::new(list.class).swap(list);
            }
        }
    });
}

/// The size class that serves `wanted`, and the layout of that class's blocks. `None` if such blocks are not recycled.
#[inline(always)]
fn class_of(wanted: Layout) -> Option<(usize, Layout)> {
    let (class, size) = match wanted.size() {
        _ if wanted.align() > ALIGNMENT => return None,
        size @ 1..=SMALL => ((size - 1) / STEP, size.next_multiple_of(STEP)),
        size @ 1..=KEPT_BYTES => {
            let size = size.next_power_of_two();
            (SMALL / STEP - 1 + (size / SMALL).ilog2() as usize, size)
        }
        _ => return None,
    };
    Some((class, Layout::from_size_align(size, ALIGNMENT).ok()?))
}

impl FreeList {
    const fn new(class: usize) -> FreeList {
        FreeList { first: Cell::new(None), bytes: Cell::new(0), class }
    }

    /// Takes the first block off the list. `size` is the block size of the list's class.
    #[inline(always)]
    fn pop(&self, size: usize) -> Next {
        let block = self.first.get()?;
        // SAFETY: the list owns this block, whose start `push` has set.
        self.first.set(unsafe { block.cast::<Next>().read() });
        self.bytes.set(self.bytes.get() - size);
        Some(block)
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which `Global` must have allocated with the layout of this list's class.
    #[inline(always)]
    unsafe fn push(&self, block: NonNull<u8>, size: usize) {
        // SAFETY: the list owns the block from here on, and a block of any class has room for an address.
        unsafe { block.cast::<Next>().write(self.first.replace(Some(block))) };
        self.bytes.set(self.bytes.get() + size);
    }

    /// Exchanges the blocks of two lists of one class.
    fn swap(&self, other: &FreeList) {
        self.first.swap(&other.first);
        self.bytes.swap(&other.bytes);
    }
}

impl Drop for FreeList {
    fn drop(&mut self) {
        let size = match self.class.checked_sub(SMALL / STEP - 1) {
            Some(doublings) => SMALL << doublings,
            None => (self.class + 1) * STEP,
        };
        let layout = Layout::from_size_align(size, ALIGNMENT).expect("a class has a layout");
        while let Some(block) = self.pop(size) {
            // SAFETY: the list owned the block, and this is the layout of its class.
            unsafe { Global.deallocate(block, layout) };
        }
    }
}

impl FreeLists {
    /// Replaces the empty current list of a class, and takes a block from it.
    #[cold]
    fn refill(&self, class: usize, size: usize) -> Next {
        let current = &self.current[class];
        current.swap(&self.spare[class]);
        if current.first.get().is_none() {
            let full = lock(self.overflow.borrow().as_ref()?).take(class)?;
            current.swap(&full);
        }
        current.pop(size)
    }

    /// Keeps a block that the current list of its class has no room for.
    ///
    /// # Safety
    ///
    /// As for [`FreeList::push`].
    #[cold]
    unsafe fn spill(&self, class: usize, block: NonNull<u8>, size: usize) {
        let (current, full) = (&self.current[class], FreeList::new(class));
        full.swap(&self.spare[class]);
        current.swap(&self.spare[class]);
        // SAFETY: the caller gives up a block of this class, and both lists belong to that class.
        unsafe { if size > LIST_BYTES { &full } else { current }.push(block, size) };
        if full.first.get().is_some() {
            let overflow = self.overflow.borrow_mut().get_or_insert_with(Overflow::new).clone();
            let is_overdrawn = lock(&overflow).put(full);
            if is_overdrawn {
                Budget::of_bookkeeping().settle(overflow);
            }
        }
    }
}

impl Overflow {
    fn new() -> Arc<Mutex<Overflow>> {
        let account = Account::new(Budget::of_bookkeeping().clone());
        Arc::new(Mutex::new(Overflow { lists: Default::default(), last_use: 0, account }))
    }

    fn take(&mut self, class: usize) -> Option<FreeList> {
        self.lists[class].pop().inspect(|list| self.account.held -= list.bytes.get())
    }

    /// Keeps or frees a full list, and returns whether the account is overdrawn.
    fn put(&mut self, list: FreeList) -> bool {
        let (lists, bytes) = (&mut self.lists[list.class], list.bytes.get());
        // All full lists of a class are equally long.
        if (lists.len() + 1) * bytes <= KEPT_BYTES {
            lists.push(list);
            self.account.held += bytes;
        }
        self.last_use = self.account.now();
        self.account.is_overdrawn()
    }
}

impl Store for Overflow {
    fn account(&mut self, _: &Budget) -> &mut Account {
        &mut self.account
    }

    fn last_use(&self, _: &Budget) -> Option<u64> {
        (self.account.held > 0).then_some(self.last_use)
    }

    fn evict(&mut self, _: &Budget) -> Evicted {
        self.account.held = 0;
        Box::new(mem::take(&mut self.lists))
    }
}

// SAFETY: each block comes from `Global`, has the layout of its class, and has one owner at a time.
unsafe impl Allocator for Recycler {
    #[inline(always)]
    fn allocate(&self, wanted: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let Some((class, layout)) = class_of(wanted) else { return Global.allocate(wanted) };
        let size = layout.size();
        match FREE
            .try_with(|free| free.current[class].pop(size).or_else(|| free.refill(class, size)))
        {
            Ok(Some(block)) => Ok(NonNull::slice_from_raw_parts(block, size)),
            _ => Global.allocate(layout),
        }
    }

    #[inline(always)]
    unsafe fn deallocate(&self, block: NonNull<u8>, given: Layout) {
        let class = class_of(given);
        let keep = |(class, layout): (usize, Layout)| {
            let keep_in = |free: &FreeLists| {
                let (list, size) = (&free.current[class], layout.size());
                // SAFETY: the caller gives the block up, and `allocate` got it in this class's layout.
                unsafe {
                    match list.bytes.get() + size <= LIST_BYTES {
                        true => list.push(block, size),
                        false => free.spill(class, block, size),
                    }
                }
            };
            FREE.try_with(keep_in).is_ok()
        };
        if !class.is_some_and(keep) {
            // SAFETY: `allocate` asked `Global` for this layout.
            unsafe { Global.deallocate(block, class.map_or(given, |class| class.1)) };
        }
    }
}

/// A vector that allocates from the [`Recycler`].
pub(crate) struct List<T>(Vec<T, Recycler>);

impl<T> List<T> {
    #[inline]
    pub fn new() -> Self {
        List(Vec::new_in(Recycler))
    }

    #[inline]
    pub fn with_capacity(capacity: usize) -> Self {
        List(Vec::with_capacity_in(capacity, Recycler))
    }

    #[inline]
    pub fn repeat(item: T, len: usize) -> Self
    where
        T: Clone,
    {
        std::iter::repeat_n(item, len).collect()
    }
}

impl<T> Deref for List<T> {
    type Target = Vec<T, Recycler>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> DerefMut for List<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<T> FromIterator<T> for List<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items = items.into_iter();
        let mut list = List::with_capacity(items.size_hint().0);
        items.for_each(|item| list.push(item));
        list
    }
}

impl<T> IntoIterator for List<T> {
    type Item = T;
    type IntoIter = allocator_api2::vec::IntoIter<T, Recycler>;

    #[inline]
    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for List<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
