//! The allocator of these tests. It counts, and with `GUARD` set to `end` or `start` it puts that
//! side of each allocation against a page that faults.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

thread_local! {
    pub static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    /// Any larger allocation on this thread fails.
    pub static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) };
    /// The bytes that this thread has allocated less those that it has freed, now and at their peak.
    static BALANCE: Cell<[isize; 2]> = const { Cell::new([0; 2]) };
}

/// The result of `work`, and the most bytes that it held at once on this thread.
#[cfg(feature = "io")]
pub fn peak_during<R>(work: impl FnOnce() -> R) -> (R, usize) {
    BALANCE.set([0; 2]);
    (work(), BALANCE.get()[1] as usize)
}

fn change_balance(bytes: isize) {
    BALANCE.with(|it| it.update(|[now, peak]| [now + bytes, peak.max(now + bytes)]));
}

/// A size in the kernel's status of this process, such as `VmRSS`.
#[cfg(target_os = "linux")]
pub fn status_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
}

/// The bytes that all threads hold.
pub static HELD: AtomicUsize = AtomicUsize::new(0);

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

impl Watching {
    fn allocate(layout: Layout, plainly: impl FnOnce() -> *mut u8) -> *mut u8 {
        if layout.size() > LARGEST.get() {
            return std::ptr::null_mut();
        }
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        #[cfg(target_os = "linux")]
        let plainly = || guarded::side().map_or_else(plainly, |side| guarded::map(side, layout));
        let start = plainly();
        let bytes = if start.is_null() { 0 } else { layout.size() };
        HELD.fetch_add(bytes, Relaxed);
        change_balance(bytes as isize);
        start
    }
}

// SAFETY: each allocation is the system's or a mapping of its own, and goes back the way it came.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises hold for the system too.
        Watching::allocate(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above, and a new mapping holds zeros.
        Watching::allocate(layout, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        change_balance(-(layout.size() as isize));
        #[cfg(target_os = "linux")]
        if guarded::side().is_some() {
            // SAFETY: the side never changes, so `map` made it.
            return unsafe { guarded::unmap(start, layout) };
        }
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[cfg(target_os = "linux")]
mod guarded {
    use std::{alloc::Layout, ptr, sync::OnceLock};

    use libc::*;

    #[derive(Clone, Copy, PartialEq)]
    pub enum Side {
        Start,
        End,
    }

    pub fn side() -> Option<Side> {
        static SIDE: OnceLock<Option<Side>> = OnceLock::new();
        // SAFETY: no test sets a variable. `std::env` would allocate.
        let first_letter = || unsafe { getenv(c"GUARD".as_ptr()).cast::<u8>().as_ref().copied() };
        *SIDE.get_or_init(|| {
            first_letter().map(|it| if it == b's' { Side::Start } else { Side::End })
        })
    }

    /// The size of a page, and of the whole pages that `layout` needs.
    fn sizes(layout: Layout) -> (usize, usize) {
        // SAFETY: `sysconf` only reads a system setting.
        let page = unsafe { sysconf(_SC_PAGESIZE) } as usize;
        (page, layout.pad_to_align().size().next_multiple_of(page))
    }

    pub fn map(side: Side, layout: Layout) -> *mut u8 {
        let (page, len) = sizes(layout);
        // SAFETY: the mapping is new, and all that is opened and returned lies within it.
        unsafe {
            let whole = mmap(
                ptr::null_mut(),
                len + 2 * page,
                PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS,
                -1,
                0,
            );
            if whole == MAP_FAILED || mprotect(whole.add(page), len, PROT_READ | PROT_WRITE) != 0 {
                return ptr::null_mut();
            }
            let slack = if side == Side::End { len - layout.pad_to_align().size() } else { 0 };
            whole.add(page + slack).cast()
        }
    }

    /// # Safety
    ///
    /// [`map`] must have given `start` for `layout`.
    pub unsafe fn unmap(start: *mut u8, layout: Layout) {
        let (page, len) = sizes(layout);
        // SAFETY: this is the whole mapping.
        unsafe { munmap(start.sub(start.addr() % page + page).cast(), len + 2 * page) };
    }
}
