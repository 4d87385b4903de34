//! Kernel launches and GEMMs as values, which can be deferred and compared.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    hash::{Hash, Hasher},
    ptr,
    sync::Arc,
};

use super::{
    api::{RawFunction, RawStream},
    blas::{Blas, BlasGemm},
    context::call,
    objects::Module,
};
use crate::{
    backends::gpu::driver::THREADS,
    base::{Result, ensure},
};

#[derive(PartialEq)]
pub enum Work {
    Launch {
        kernel: LoadedKernel,
        groups: u32,
        arguments: Box<[u64]>,
    },
    /// A GEMM whose configuration cuBLAS has accepted before.
    Gemm(BlasGemm),
}

pub struct LoadedKernel(pub Arc<Module>);

impl PartialEq for LoadedKernel {
    fn eq(&self, other: &LoadedKernel) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Work {
    pub fn issue(&self, stream: RawStream, blas: Option<&Blas>) -> Result<()> {
        match self {
            Work::Launch { kernel, groups, arguments } => {
                launch(stream, kernel.0.function, *groups, arguments)
            }
            Work::Gemm(product) => {
                let is_accepted = blas.map_or(Ok(false), |blas| blas.multiply(product))?;
                ensure!(
                    is_accepted,
                    Device,
                    "cuBLAS rejected a matrix product that it had accepted before"
                );
                Ok(())
            }
        }
    }

    /// Hashes the structure of the work: everything except the addresses and scalars, which a graph update can change.
    pub fn hash_structure(&self, hasher: &mut impl Hasher) {
        match self {
            Work::Launch { kernel, groups, .. } => (kernel.0.function, groups).hash(hasher),
            Work::Gemm(product) => product.config.hash(hasher),
        }
    }
}

/// Launches a kernel. Pointers and words are all 8 bytes, so there is no padding between the arguments.
pub fn launch(
    stream: RawStream,
    kernel: RawFunction,
    groups: u32,
    arguments: &[u64],
) -> Result<()> {
    let (mut size, tag) = (size_of_val(arguments), ptr::without_provenance_mut);
    // `CU_LAUNCH_PARAM_BUFFER_POINTER`, `_BUFFER_SIZE` and `_END`.
    let mut extra: [*mut c_void; 5] =
        [tag(1), arguments.as_ptr().cast_mut().cast(), tag(2), (&raw mut size).cast(), tag(0)];
    let (threads, extra) = (THREADS as u32, extra.as_mut_ptr());
    // SAFETY: these are the arguments of `source/entry.cl`, which the call only copies, and the front
    // end has checked that the axes in the words stay within the buffers.
    unsafe {
        call!(cuLaunchKernel(
            kernel,
            groups,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream,
            ptr::null_mut(),
            extra
        ))
    }
}
