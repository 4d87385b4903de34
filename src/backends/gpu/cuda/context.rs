//! Initialises the CUDA driver, checks the status of its calls, and manages the CUDA context that they run in.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    marker::PhantomData,
    ptr,
    sync::{LazyLock, OnceLock},
};

use super::{
    api::{DriverApi, RawContext, SUCCESS, Status, Unusable},
    libraries::{self, Version},
};
use crate::{
    backends::gpu::process::refuse_after_fork,
    base::{Result, error},
};

const OUT_OF_MEMORY: Status = 2;
/// The statuses that mean the library is the toolkit's stub, or that there is no device.
const NO_HARDWARE: [Status; 2] = [34, 100];
/// The sticky errors, after which `cuda.h` says that the process must restart to use CUDA again.
const STICKY: [Status; 13] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// The first sticky failure.
static LOSS: OnceLock<String> = OnceLock::new();

pub struct LoadedDriver {
    api: DriverApi,
    pub version: Version,
    pub devices: usize,
}

pub struct InitFailure {
    pub reason: String,
    /// Whether a GPU may become usable once the problem is fixed.
    pub may_have_gpu: bool,
}

pub static DRIVER: LazyLock<Result<LoadedDriver, InitFailure>> = LazyLock::new(|| {
    let fault = |reason, may_have_gpu| InitFailure { reason, may_have_gpu };
    refuse_after_fork().map_err(|error| fault(error.to_string(), false))?;
    let api = libraries::driver().map_err(|why| {
        let reason = format!("install NVIDIA's driver for CUDA 12 or later ({why})");
        fault(reason, matches!(why, Unusable::Lacks(_)))
    })?;
    let (mut version, mut devices) = (0, 0);
    // SAFETY: these take only plain numbers.
    let statuses = unsafe {
        [
            (api.cuInit)(0),
            (api.cuDriverGetVersion)(&mut version),
            (api.cuDeviceGetCount)(&mut devices),
        ]
    };
    if let Some(status) = statuses.into_iter().find(|&status| status != SUCCESS) {
        let name = name_of(&api, status);
        let reason =
            format!("CUDA failed to initialise ({name}): check that `nvidia-smi` shows a GPU");
        return Err(fault(reason, !NO_HARDWARE.contains(&status)));
    }
    let version = Version(version / 1000, version % 1000 / 10);
    match version.majors().next() {
        Some(_) => Ok(LoadedDriver { api, version, devices: devices as usize }),
        None => {
            Err(fault(format!("the driver is for CUDA {version}: update it to 12 or later"), true))
        }
    }
});

pub fn driver() -> Result<&'static LoadedDriver> {
    DRIVER.as_ref().map_err(|init_failure| error!(Device, "{}", init_failure.reason))
}

/// Calls a driver function and checks its status. The caller's safety comment states why the arguments are valid.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::backends::gpu::cuda::context::checked(stringify!($function), |api| {
            (api.$function)($($argument),*)
        })
    };
}
pub(super) use call;

pub fn checked(function: &str, call: impl FnOnce(&DriverApi) -> Status) -> Result<()> {
    let api = &driver()?.api;
    match call(api) {
        SUCCESS => Ok(()),
        status => failure(api, function, status),
    }
}

#[cold]
fn failure(api: &DriverApi, function: &str, status: Status) -> Result<()> {
    let what = format!("{function} failed with {}", name_of(api, status));
    if status == OUT_OF_MEMORY {
        Err(error!(
            OutOfMemory,
            "the device is out of memory: drop or `evict` some blobs, or use smaller ones"
        ))
    } else if STICKY.contains(&status) {
        LOSS.get_or_init(|| what);
        refuse_after_loss()
    } else {
        Err(error!(Device, "{what}"))
    }
}

fn name_of(api: &DriverApi, status: Status) -> String {
    let mut name = ptr::null();
    // SAFETY: on success the name is a static C string.
    unsafe {
        match (api.cuGetErrorName)(status, &mut name) {
            SUCCESS => CStr::from_ptr(name).to_string_lossy().into(),
            _ => format!("error {status}"),
        }
    }
}

fn refuse_after_loss() -> Result<()> {
    LOSS.get().map_or(Ok(()), |what| {
        Err(error!(Device, "the GPU is lost until the program starts again: {what}"))
    })
}

/// A device's primary context, which is never released.
#[derive(Clone, Copy)]
pub struct Context(RawContext);

/// A guard that makes our context current on this thread. Dropping it restores the context that was current before.
pub struct Entered(PhantomData<*const ()>);

impl Context {
    pub fn of(device: i32) -> Result<Context> {
        let mut context = RawContext::default();
        // SAFETY: the driver checks the device.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }.map(|()| Context(context))
    }

    /// Makes this context current. Every entry point and destructor starts with this, since the thread may be new, or
    /// may have another device current.
    pub fn enter(self) -> Result<Entered> {
        refuse_after_fork().and_then(|()| refuse_after_loss())?;
        // SAFETY: the context is retained for the life of the process.
        unsafe { call!(cuCtxPushCurrent_v2(self.0)) }.map(|()| Entered(PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this thread has pushed a context.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut RawContext::default())) };
    }
}
