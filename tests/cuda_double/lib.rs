//! A stand-in for libcuda and cuBLAS, which `tests/suite/cuda/mod.rs` builds and the crate loads.
//!
//! It aborts on a call outside a context of ours, a dead handle, a range outside its allocation, an empty
//! grid, arguments whose size is not the kernel's, memory that a stream touches before it has waited for
//! another's write, and what a capture forbids. It proves nothing about kernels, warps or speed.
//!
//! | variable | sets |
//! |---|---|
//! | `DOUBLE_DRIVER`, `DOUBLE_CAPABILITY` | the driver's version, as 12040; the first device's capability, as 90 |
//! | `DOUBLE_FAULT` | a file: while it holds a number, launches and waits fail with that status |
//! | `DOUBLE_FAILS_CHECKS` | the bits of the checks that the self-test reports as failed |
//! | `DOUBLE_SPOILS_CAPTURES` | that each capture fails as it ends |
//! | `DOUBLE_SKIPS_PRODUCTS` | that products are checked, but not computed |
#![allow(non_snake_case)]

mod cublas;
mod graphs;
mod images;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    env,
    ffi::{CStr, c_char},
    fs,
    mem::ManuallyDrop,
    ptr,
    sync::{Arc, Mutex, MutexGuard},
};

const INVALID_VALUE: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
const MEMORY: usize = 256 << 20;
/// The context that each thread starts with, as if the application used CUDA too.
const APPLICATIONS: usize = 99;

/// Work that a stream runs at once or, if it is captured, at each launch of its graph.
type Work = Arc<dyn Fn(&mut Driver) + Send + Sync>;

enum Object {
    /// Device memory, with the stream that last wrote it and the time of that write.
    Memory(Vec<u8>, (usize, u64)),
    Pinned(Vec<u8>),
    /// A stream, with the time up to which it has waited for each other stream.
    Stream(BTreeMap<usize, u64>),
    /// An event, with its stream and the time at which it was recorded.
    Event(usize, u64),
    /// A module, with the size of its kernel's arguments.
    Module(usize),
    Blas {
        stream: usize,
        math_mode: u32,
        has_workspace: bool,
    },
    /// A graph, either captured or instantiated.
    Graph(Vec<Work>),
}

struct Driver {
    /// The live objects by handle. The handle of memory is its address.
    objects: BTreeMap<usize, Object>,
    clock: u64,
    /// The work captured so far on each stream.
    captures: BTreeMap<usize, Vec<Work>>,
}

static DRIVER: Mutex<Driver> =
    Mutex::new(Driver { objects: BTreeMap::new(), clock: 0, captures: BTreeMap::new() });

thread_local! {
    /// The number of contexts pushed above the application's. It has no destructor, since contexts are dropped as their
    /// threads end.
    static PUSHED: Cell<usize> = const { Cell::new(0) };
    static CALLS: ManuallyDrop<RefCell<BTreeMap<&'static str, u64>>> = const { ManuallyDrop::new(RefCell::new(BTreeMap::new())) };
}

fn setting(name: &str, default: i32) -> i32 {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn fault() -> Option<i32> {
    fs::read_to_string(env::var_os("DOUBLE_FAULT")?).ok()?.parse().ok()
}

/// For the tests: how often this thread has called a function.
#[unsafe(no_mangle)]
unsafe extern "C" fn double_calls(name: *const c_char) -> u64 {
    // SAFETY: the caller gives a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap();
    CALLS.with(|calls| calls.borrow().get(name).copied().unwrap_or(0))
}

fn driver() -> MutexGuard<'static, Driver> {
    assert!(PUSHED.get() > 0, "the call goes to the application's context");
    let mut driver = DRIVER.lock().unwrap();
    driver.clock += 1;
    driver
}

impl Driver {
    fn create(&mut self, object: Object) -> usize {
        let handle = match &object {
            Object::Memory(bytes, _) | Object::Pinned(bytes) => bytes.as_ptr() as usize,
            _ => self.clock as usize,
        };
        self.objects.insert(handle, object);
        handle
    }

    fn get(&mut self, handle: usize) -> &mut Object {
        self.objects.get_mut(&handle).expect("the handle is dead")
    }

    fn destroy(&mut self, handle: usize) {
        self.objects.remove(&handle).expect("the handle is dead");
    }

    /// Checks that `stream` is a stream and is not being captured, for a call that a capture forbids.
    fn idle(&mut self, stream: usize) -> &mut Driver {
        assert!(matches!(self.get(stream), Object::Stream(_)), "not a stream");
        assert!(!self.captures.contains_key(&stream), "the stream is being captured");
        self
    }

    fn give(&mut self, stream: usize, work: impl Fn(&mut Driver) + Send + Sync + 'static) {
        match self.captures.get_mut(&stream) {
            Some(captured) => captured.push(Arc::new(work)),
            None => work(self),
        }
    }

    /// Device memory, for a stream to read or write.
    fn memory(&mut self, stream: usize, address: usize, len: usize, writes: bool) -> &mut [u8] {
        let Object::Stream(waited) = self.idle(stream).get(stream) else { unreachable!() };
        let (waited, now) = (waited.clone(), self.clock);
        let Some((start, Object::Memory(bytes, written))) =
            self.objects.range_mut(..=address).next_back()
        else {
            panic!("not device memory")
        };
        assert!(
            written.0 == 0 || written.0 == stream || waited.get(&written.0) > Some(&written.1),
            "streams race"
        );
        *written = if writes { (stream, now) } else { *written };
        &mut bytes[address - start..][..len]
    }

    fn pinned(&mut self, address: usize, len: usize) -> &mut [u8] {
        let Some((start, Object::Pinned(bytes))) = self.objects.range_mut(..=address).next_back()
        else {
            panic!("not pinned memory")
        };
        &mut bytes[address - start..][..len]
    }
}

/// Defines C functions that return success unless they return early. A panic in one aborts.
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            crate::CALLS.with(|calls| *calls.borrow_mut().entry(stringify!($name)).or_default() += 1);
            $body;
            0
        }
    )*};
}
use export;

unsafe extern "C" {
    safe fn atexit(report: extern "C" fn()) -> i32;
}

/// Compiled kernels are kept for the life of the process.
extern "C" fn report() {
    let driver = DRIVER.lock().unwrap();
    let alive = driver.objects.values().filter(|object| !matches!(object, Object::Module(_)));
    eprintln!("the double ends with {} objects alive", alive.count());
}

export! {
    fn cuInit(flags: u32) { assert_eq!((flags, atexit(report)), (0, 0)) }
    // NVRTC asks for the driver's private functions to cache its output, and does without them.
    fn cuGetExportTable(table: &mut usize, _: usize) { if *table == 0 { return INVALID_VALUE } }
    fn cuDriverGetVersion(version: &mut i32) { *version = setting("DOUBLE_DRIVER", 13_990) }
    fn cuGetErrorName(status: i32, name: &mut *const c_char) {
        *name = if status == 700 { c"CUDA_ERROR_ILLEGAL_ADDRESS".as_ptr() } else { ptr::null() };
        if name.is_null() { return INVALID_VALUE }
    }
    fn cuDeviceGetCount(count: &mut i32) { *count = 2 }
    fn cuDeviceGet(device: &mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: &mut [u8; 12], _: i32, _: i32) { *name = *b"Test Double\0" }
    fn cuDeviceTotalMem_v2(bytes: &mut usize, _: i32) { *bytes = MEMORY }
    // Device 1 is older than any that NVRTC knows.
    fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) {
        let capability = if device == 0 { setting("DOUBLE_CAPABILITY", 90) } else { 10 };
        *value = match attribute { 75 => capability / 10, 76 => capability % 10, _ => return INVALID_VALUE }
    }
    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) { *context = 1 + device as usize }
    fn cuCtxPushCurrent_v2(context: usize) { assert!(context == 1 || context == 2); PUSHED.set(PUSHED.get() + 1) }
    fn cuCtxPopCurrent_v2(_: &mut usize) { PUSHED.set(PUSHED.get().checked_sub(1).expect("that is the application's")) }
    fn cuCtxGetCurrent(context: &mut usize) { *context = if PUSHED.get() == 0 { APPLICATIONS } else { 1 } }
    fn cuCtxSynchronize() { assert!(driver().captures.is_empty(), "a stream is being captured") }

    fn cuMemAlloc_v2(address: &mut usize, len: usize) {
        let mut driver = driver();
        let bytes = |object: &Object| if let Object::Memory(bytes, _) = object { bytes.len() } else { 0 };
        assert!(len > 0);
        if len > MEMORY - driver.objects.values().map(bytes).sum::<usize>() { return OUT_OF_MEMORY }
        *address = driver.create(Object::Memory(vec![0xab; len], (0, 0)))
    }
    fn cuMemFree_v2(address: usize) { driver().destroy(address) }
    fn cuMemHostAlloc(address: &mut usize, len: usize, _: u32) { *address = driver().create(Object::Pinned(vec![0; len])) }
    fn cuMemFreeHost(address: usize) { driver().destroy(address) }
    fn cuMemsetD8Async(address: usize, value: u8, len: usize, stream: usize) {
        driver().memory(stream, address, len, true).fill(value)
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let bytes = driver().pinned(from, len).to_vec();
        driver().memory(stream, to, len, true).copy_from_slice(&bytes)
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let bytes = driver().memory(stream, from, len, false).to_vec();
        driver().pinned(to, len).copy_from_slice(&bytes)
    }

    fn cuStreamCreate(stream: &mut usize, _: u32) { *stream = driver().create(Object::Stream(BTreeMap::new())) }
    fn cuStreamDestroy_v2(stream: usize) { driver().destroy(stream) }
    fn cuStreamSynchronize(stream: usize) {
        if let Some(status) = fault() { return status }
        driver().idle(stream);
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, _: u32) {
        let mut driver = driver();
        let &mut Object::Event(other, time) = driver.get(event) else { panic!("not an event") };
        let Object::Stream(waited) = driver.idle(stream).get(stream) else { unreachable!() };
        waited.insert(other, time);
    }
    fn cuEventCreate(event: &mut usize, _: u32) { *event = driver().create(Object::Event(0, 0)) }
    fn cuEventRecord(event: usize, stream: usize) {
        let mut driver = driver();
        *driver.idle(stream).get(event) = Object::Event(stream, driver.clock)
    }
    fn cuEventSynchronize(event: usize) { driver().get(event); }
    fn cuEventDestroy_v2(event: usize) { driver().destroy(event) }

    fn cuModuleLoadData(module: &mut usize, image: *const u8) {
        // SAFETY: the caller gives a cubin or PTX.
        *module = driver().create(Object::Module(unsafe { images::argument_size(image) }))
    }
    fn cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) {
        // SAFETY: the caller gives a C string.
        assert_eq!(unsafe { CStr::from_ptr(name) }, c"run");
        *function = module
    }
    fn cuModuleUnload(module: usize) { driver().destroy(module) }
    fn cuLaunchKernel(
        function: usize, groups: u32, y: u32, z: u32, threads: u32, _: u32, _: u32, _: u32, stream: usize,
        pointers: usize, extra: &[usize; 5]
    ) {
        let (mut driver, &[1, arguments, 2, size, 0]) = (driver(), extra) else { panic!("bad `extra`") };
        if let Some(status) = fault() { return status }
        assert!(groups > 0 && (y, z, threads, pointers) == (1, 1, 256, 0));
        // SAFETY: these point to the arguments, which start with a buffer, and to their size.
        let [first_buffer, size] = [arguments, size].map(|address| unsafe { *ptr::with_exposed_provenance(address) });
        assert!(matches!(*driver.get(function), Object::Module(wanted) if wanted == size), "wrong size of arguments");
        // Only the self-test has one buffer and one word.
        if size == 16 {
            let failures = setting("DOUBLE_FAILS_CHECKS", 0).to_le_bytes().repeat(256);
            driver.memory(stream, first_buffer, failures.len(), true).copy_from_slice(&failures);
        }
        driver.give(stream, move |driver| {
            driver.get(function);
            driver.memory(stream, first_buffer, 1, false);
        })
    }
}
