//! The CUDA back end. The driver, NVRTC and cuBLAS are all loaded at run time.
#![allow(unsafe_code)]

mod api;
mod blas;
mod context;
mod disk;
mod event;
mod graphs;
mod libraries;
mod nvrtc;
mod objects;
mod search;
mod staging;
mod stream;
mod work;

use std::{ffi::CStr, sync::Arc};

use blas::BlasLibrary;
use context::{Context, DRIVER, call};
use libraries::Version;
use nvrtc::Compiler;
use objects::{Allocation, Module};
use stream::CudaStream;

use super::{
    Gpu,
    driver::{DeviceProperties, Driver, Object, Stream},
    setting,
};
use crate::{
    base::{Result, ensure},
    table::Setup,
};

/// The attributes that hold a device's major and minor compute capability.
const CAPABILITY: [i32; 2] = [75, 76];

pub fn open(setup: &Setup) -> Result<Gpu> {
    Gpu::open("cuda", setup, connect)
}

pub fn count() -> usize {
    DRIVER.as_ref().map_or(0, |driver| driver.devices)
}

/// Whether the machine appears to have an NVIDIA GPU, even if it cannot be used at the moment.
pub fn has_gpu() -> bool {
    DRIVER
        .as_ref()
        .map_or_else(|init_failure| init_failure.may_have_gpu, |driver| driver.devices > 0)
}

struct Cuda {
    properties: DeviceProperties,
    context: Context,
    compiler: Compiler,
    blas: Arc<BlasLibrary>,
    uses_graphs: bool,
}

fn connect(ordinal: usize) -> Result<Arc<dyn Driver>> {
    let (version, devices) = context::driver().map(|driver| (driver.version, driver.devices))?;
    ensure!(ordinal < devices, Device, "CUDA has {devices} devices, numbered from 0");
    let (mut device, mut name, mut memory, [mut major, mut minor]) = (0, [0u8; 256], 0, [0; 2]);
    // SAFETY: the name buffer is at least as long as the length passed, and the driver checks the other arguments.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory, device))?;
        call!(cuDeviceGetAttribute(&mut major, CAPABILITY[0], device))?;
        call!(cuDeviceGetAttribute(&mut minor, CAPABILITY[1], device))?;
    }
    let capability = 10 * major + minor;
    let compiler = Compiler::choose(version, capability)?;
    let (blas, blas_major, blas_path) = libraries::blas(version, capability)?;
    let takes_large_arguments = version >= Version(12, 1)
        && compiler.version >= Version(12, 1)
        && compiler.capability() >= 70;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    Ok(Arc::new(Cuda {
        properties: DeviceProperties {
            name: format!("{name}, sm_{capability}"),
            remarks: vec![
                format!("driver for CUDA {version}"),
                compiler.to_string(),
                format!("cuBLAS {blas_major}"),
                format!("from {} and {}", compiler.path.display(), blas_path.display()),
            ],
            memory,
            largest_allocation: usize::MAX,
            has_f64: true,
            has_blas: true,
            has_bf16: capability >= 80,
            argument_bytes: if takes_large_arguments { 32_764 } else { 4096 },
            has_pointers_in_structs: true,
            prelude: include_str!("../source/cuda.cl"),
        },
        uses_graphs: setting("BLOBMATH_CUDA_GRAPHS", [("on", true), ("off", false)])?
            .unwrap_or(false),
        context: Context::of(device)?,
        compiler,
        blas: Arc::new(BlasLibrary::new(blas)),
    }))
}

impl Driver for Cuda {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn allocate(&self, bytes: usize) -> Result<Box<Object>> {
        Ok(Box::new(Allocation::new(self.context, bytes)?))
    }

    fn compile(&self, source: &str) -> Result<Arc<Object>> {
        Ok(Arc::new(Module::load(self.context, &self.compiler.compile(source)?)?))
    }

    fn load_stored(&self, source: &dyn Fn() -> String) -> Option<Arc<Object>> {
        Some(Arc::new(Module::load(self.context, &self.compiler.stored(&source())?).ok()?))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(CudaStream::new(self.context, self.blas.clone(), self.uses_graphs)?))
    }
}
