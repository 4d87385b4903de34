//! Bindings for the functions that we use from the CUDA driver, NVRTC and cuBLAS, as declared in `cuda.h`, `nvrtc.h`
//! and `cublas_api.h` of CUDA 12 and 13. Enums are plain integers here, since later versions add values.
#![allow(unsafe_code, non_snake_case)]

use std::{
    ffi::{c_char, c_void},
    mem,
    path::Path,
};

use libloading::Library;

pub type Status = i32;
pub const SUCCESS: Status = 0;

/// An address in device memory.
pub type Address = u64;

macro_rules! handles {
    ($($Handle:ident)*) => {$(
        /// An opaque pointer that only its library dereferences. Any thread may use it.
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $Handle(usize);
    )*};
}

handles!(RawContext RawStream RawEvent RawModule RawFunction RawGraph RawExecutable RawProgram RawBlas);

/// The reason why a library cannot be used.
pub enum Unusable {
    Missing(libloading::Error),
    Lacks(&'static str),
}

/// Preloads a library that another library will load by name. Failure is ignored, since the other library reports it.
pub fn keep_loaded(file: &Path) {
    // SAFETY: NVIDIA's libraries are safe to load.
    mem::forget(unsafe { Library::new(file) });
}

macro_rules! libraries {
    ($($Api:ident { $($function:ident($($Argument:ty),*);)* })*) => {$(
        pub struct $Api {
            $(pub $function: unsafe extern "C" fn($($Argument),*) -> Status,)*
        }

        impl $Api {
            /// Loads the library and looks up its functions. The library is never unloaded.
            pub fn load(file: &Path) -> Result<$Api, Unusable> {
                // SAFETY: NVIDIA's libraries are safe to load, and each function has its declared type.
                unsafe {
                    let library = Library::new(file).map_err(Unusable::Missing)?;
                    let api = $Api {$(
                        $function: *library
                            .get(stringify!($function))
                            .map_err(|_| Unusable::Lacks(stringify!($function)))?,
                    )*};
                    mem::forget(library);
                    Ok(api)
                }
            }
        }
    )*};
}

libraries! {
    DriverApi {
        cuInit(u32);
        cuDriverGetVersion(&mut i32);
        cuGetErrorName(Status, &mut *const c_char);
        cuDeviceGetCount(&mut i32);
        cuDeviceGet(&mut i32, i32);
        cuDeviceGetName(*mut u8, i32, i32);
        cuDeviceTotalMem_v2(&mut usize, i32);
        cuDeviceGetAttribute(&mut i32, i32, i32);
        cuDevicePrimaryCtxRetain(&mut RawContext, i32);
        cuCtxPushCurrent_v2(RawContext);
        cuCtxPopCurrent_v2(&mut RawContext);
        cuCtxSynchronize();
        cuMemAlloc_v2(&mut Address, usize);
        cuMemFree_v2(Address);
        cuMemHostAlloc(&mut *mut u8, usize, u32);
        cuMemFreeHost(*mut u8);
        cuMemsetD8Async(Address, u8, usize, RawStream);
        cuMemcpyHtoDAsync_v2(Address, *const u8, usize, RawStream);
        cuMemcpyDtoHAsync_v2(*mut u8, Address, usize, RawStream);
        cuModuleLoadData(&mut RawModule, *const u8);
        cuModuleGetFunction(&mut RawFunction, RawModule, *const c_char);
        cuModuleUnload(RawModule);
        cuLaunchKernel(
            RawFunction, u32, u32, u32, u32, u32, u32, u32, RawStream, *mut *mut c_void, *mut *mut c_void
        );
        cuStreamCreate(&mut RawStream, u32);
        cuStreamDestroy_v2(RawStream);
        cuStreamSynchronize(RawStream);
        cuStreamWaitEvent(RawStream, RawEvent, u32);
        cuEventCreate(&mut RawEvent, u32);
        cuEventRecord(RawEvent, RawStream);
        cuEventSynchronize(RawEvent);
        cuEventDestroy_v2(RawEvent);
        cuStreamBeginCapture_v2(RawStream, i32);
        cuStreamEndCapture(RawStream, &mut RawGraph);
        cuGraphDestroy(RawGraph);
        cuGraphInstantiateWithFlags(&mut RawExecutable, RawGraph, u64);
        // The last argument is space for the result info: an enum and two pointers.
        cuGraphExecUpdate_v2(RawExecutable, RawGraph, &mut [usize; 3]);
        cuGraphLaunch(RawExecutable, RawStream);
        cuGraphExecDestroy(RawExecutable);
    }

    NvrtcApi {
        nvrtcVersion(&mut i32, &mut i32);
        nvrtcGetNumSupportedArchs(&mut i32);
        nvrtcGetSupportedArchs(*mut i32);
        nvrtcCreateProgram(
            &mut RawProgram, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char
        );
        nvrtcCompileProgram(RawProgram, i32, *const *const c_char);
        nvrtcDestroyProgram(&mut RawProgram);
        nvrtcGetCUBINSize(RawProgram, &mut usize);
        nvrtcGetCUBIN(RawProgram, *mut u8);
        nvrtcGetPTXSize(RawProgram, &mut usize);
        nvrtcGetPTX(RawProgram, *mut u8);
        nvrtcGetProgramLogSize(RawProgram, &mut usize);
        nvrtcGetProgramLog(RawProgram, *mut u8);
    }

    BlasApi {
        cublasCreate_v2(&mut RawBlas);
        cublasDestroy_v2(RawBlas);
        cublasSetStream_v2(RawBlas, RawStream);
        cublasSetMathMode(RawBlas, i32);
        cublasSetWorkspace_v2(RawBlas, Address, usize);
        // The arguments start with two transpose flags, m, n, k and alpha. Each matrix is passed as its address, type
        // and leading dimension.
        cublasGemmEx(
            RawBlas, i32, i32, i32, i32, i32, *const c_void,
            Address, i32, i32,
            Address, i32, i32, *const c_void,
            Address, i32, i32, i32, i32
        );
        cublasGemmStridedBatchedEx(
            RawBlas, i32, i32, i32, i32, i32, *const c_void,
            Address, i32, i32, i64,
            Address, i32, i32, i64, *const c_void,
            Address, i32, i32, i64, i32, i32, i32
        );
    }
}
