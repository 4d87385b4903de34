//! Advice to the operating system about memory pages (`madvise`, `malloc_trim`). Outside Linux, these functions do
//! nothing.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[cfg(target_os = "linux")]
use rustix::mm::{Advice, madvise};

/// Trimming walks the whole heap, so it waits until this many bytes have been freed.
const TRIM_BYTES: usize = 4 << 20;

/// Requests transparent huge pages, because a large operand spans more small pages than the TLB can hold.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn ask_for_huge_pages(memory: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if let pages @ [_, ..] = whole_pages(memory, 2 << 20) {
        // SAFETY: the range is exactly the slice `pages`, and this advice changes no contents.
        let _ = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxHugepage) };
    }
}

/// Pre-faults new memory in one system call, which is faster than a page fault for each page. Linux kernels before 5.14
/// refuse the call.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn populate(memory: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if let pages @ [_, ..] = whole_pages(memory, rustix::param::page_size()) {
        // SAFETY: the range is exactly the slice `pages`, and this advice changes no contents.
        let _ =
            unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxPopulateWrite) };
    }
}

/// Returns the pages of `memory`, which is about to be freed, to the operating system. The allocator would otherwise
/// keep the pages of a buffer under 32 MiB resident, for the thread that allocated it.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn discard(memory: &mut [u8]) {
    #[cfg(target_os = "linux")]
    if let pages @ [_, ..] = whole_pages(memory, rustix::param::page_size()) {
        // SAFETY: these whole pages are borrowed exclusively. The advice leaves them mapped, and
        // may change their contents, for which any bytes are valid.
        let _ = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxDontNeed) };
    }
}

/// Records that `freed` bytes of small allocations have been freed for good. Once the total reaches [`TRIM_BYTES`],
/// glibc is asked to release the free pages of its heap. By itself it releases only the pages at the heap's end.
pub fn trim_heap_after(freed: usize) {
    static FREED: AtomicUsize = AtomicUsize::new(0);
    if FREED.fetch_add(freed, Relaxed) + freed >= TRIM_BYTES {
        FREED.store(0, Relaxed);
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        {
            // SAFETY: this is glibc's signature. Any thread may call it, with any argument.
            unsafe extern "C" {
                safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
            }
            malloc_trim(0);
        }
    }
}

#[cfg(target_os = "linux")]
fn whole_pages(memory: &mut [u8], page: usize) -> &mut [u8] {
    let skipped = (memory.as_ptr().addr().wrapping_neg() % page).min(memory.len());
    let len = (memory.len() - skipped) / page * page;
    &mut memory[skipped..][..len]
}
