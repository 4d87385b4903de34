//! The CUDA driver, NVRTC and cuBLAS, loaded at run time.
//!
//! These use cudarc's raw bindings. Its safe types keep one event for all readers of a buffer, and
//! do not bind the context when they are dropped.
#![allow(unsafe_code)]

mod blas;
mod event;
mod libraries;
mod nvrtc;
mod staging;
mod stream;

use std::{
    ffi::CStr,
    ptr,
    sync::{Arc, LazyLock},
};

use cudarc::driver::sys::{CUdevice_attribute::*, *};

use super::{
    Gpu,
    driver::{DeviceProperties, Driver, Object, Stream},
    refuse_after_fork,
};
use crate::{
    base::{Result, ensure, error},
    kernels::Setup,
};

/// Calls the driver. The caller states why the arguments are valid.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::backends::gpu::cuda::check(stringify!($function), $function($($argument),*))
    };
}
use call;

fn check(function: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(error!(
            OutOfMemory,
            "the device has no room: drop or `evict` some blobs, or use smaller ones"
        )),
        _ => Err(error!(Device, "{function} failed with {status:?}")),
    }
}

/// The number of devices, or why there is none.
static COUNT: LazyLock<Result<usize, String>> = LazyLock::new(|| {
    refuse_after_fork().map_err(|error| error.to_string())?;
    libraries::load()?;
    let mut count = 0;
    // SAFETY: the libraries have these functions, and `count` takes the answer.
    let started = unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count))) };
    started.map_err(|error| format!("{error}: check that `nvidia-smi` shows a GPU"))?;
    Ok(count as usize)
});

pub fn open(setup: &Setup) -> Result<Gpu> {
    Gpu::open("cuda", setup, connect)
}

pub fn count() -> usize {
    *COUNT.as_ref().unwrap_or(&0)
}

fn connect(ordinal: usize) -> Result<Box<dyn Driver>> {
    let count = *COUNT.as_ref().map_err(|why| error!(Device, "{why}"))?;
    ensure!(ordinal < count, Device, "CUDA has {count} devices, which count from 0");
    let (mut device, mut context, mut name, mut memory, [mut major, mut minor]) =
        (0, ptr::null_mut(), [0u8; 256], 0, [0; 2]);
    // SAFETY: each pointer is to a variable of the type that the call fills.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory, device))?;
        call!(cuDeviceGetAttribute(
            &mut major,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            device
        ))?;
        call!(cuDeviceGetAttribute(
            &mut minor,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            device
        ))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
    }
    let architecture = format!("sm_{major}{minor}");
    let name = format!(
        "{}, {architecture}",
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy()
    );
    let properties = DeviceProperties {
        name,
        memory,
        has_f64: true,
        has_blas: true,
        prelude: include_str!("../source/cuda.cl"),
    };
    Ok(Box::new(Cuda { properties, context: Context(Handle(context)), architecture }))
}

/// Something of the driver's, which it lets any thread use.
struct Handle<T>(*mut T);

// SAFETY: the driver's functions are thread-safe, and a handle is never dereferenced here.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

/// A device's primary context, which is never released.
struct Context(Handle<CUctx_st>);

impl Context {
    /// Every entry and every drop starts with this: the thread may be new, or on another device.
    fn bind(&self) -> Result<()> {
        refuse_after_fork()?;
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxSetCurrent(self.0.0)) }
    }

    fn share(&self) -> Context {
        Context(Handle(self.0.0))
    }
}

struct Cuda {
    properties: DeviceProperties,
    context: Context,
    architecture: String,
}

struct Allocation {
    context: Context,
    address: CUdeviceptr,
}

struct Module {
    context: Context,
    module: Handle<CUmod_st>,
    function: Handle<CUfunc_st>,
}

impl Driver for Cuda {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn allocate(&self, bytes: usize) -> Result<Box<Object>> {
        self.context.bind()?;
        let mut address = 0;
        // SAFETY: `address` takes the answer.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes))? };
        Ok(Box::new(Allocation { context: self.context.share(), address }))
    }

    fn compile(&self, source: &str) -> Result<Arc<Object>> {
        let (cubin, mut loaded) = (nvrtc::compile(source, &self.architecture)?, ptr::null_mut());
        self.context.bind()?;
        // SAFETY: the image is a whole cubin, and the pointers take the answers.
        unsafe {
            call!(cuModuleLoadData(&mut loaded, cubin.as_ptr().cast()))?;
            let mut module = Module {
                context: self.context.share(),
                module: Handle(loaded),
                function: Handle(ptr::null_mut()),
            };
            call!(cuModuleGetFunction(&mut module.function.0, loaded, c"run".as_ptr()))?;
            Ok(Arc::new(module))
        }
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(stream::CudaStream::new(self.context.share())?))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, whose users have finished.
        let _ = self.context.bind().and_then(|()| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this owns the module, and waits for any launch of it.
        let _ = self.context.bind().and_then(|()| unsafe {
            call!(cuCtxSynchronize())?;
            call!(cuModuleUnload(self.module.0))
        });
    }
}
