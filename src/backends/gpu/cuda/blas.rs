//! Products by cuBLAS, with TF32 and sums in reduced precision off.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use cudarc::{
    cublas::sys::{
        cublasComputeType_t::*, cublasOperation_t::*, cublasStatus_t::*, cudaDataType_t::*, *,
    },
    driver::sys::CUstream_st,
};

use super::{Allocation, Handle};
use crate::{
    backends::gpu::driver::{Gemm, Matrix, own},
    base::{DType, Result, error},
};

/// Some versions of cuBLAS give wrong results beyond this, which is the most that a grid's depth holds.
const MAX_BATCH: i32 = 65_535;

/// Its stream outlives it, and keeps the context bound.
pub struct Blas(Handle<cublasContext>);

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        CUBLAS_STATUS_SUCCESS => Ok(()),
        CUBLAS_STATUS_ALLOC_FAILED => {
            Err(error!(OutOfMemory, "cuBLAS has no room: drop or `evict` some blobs"))
        }
        _ => Err(error!(Device, "cuBLAS failed with {status:?}")),
    }
}

impl Blas {
    pub fn new(stream: &Handle<CUstream_st>) -> Result<Blas> {
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` takes the answer, and the driver's streams are the runtime's too.
        unsafe {
            check(cublasCreate_v2(&mut handle))?;
            let blas = Blas(Handle(handle));
            check(cublasSetStream_v2(handle, stream.0.cast()))?;
            check(cublasSetMathMode(
                handle,
                cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
            ))?;
            Ok(blas)
        }
    }

    /// False where cuBLAS declines, as it does `bf16` on older GPUs.
    pub fn multiply(&self, gemm: &Gemm) -> Result<bool> {
        let Gemm { size: [m, n, k], batch, alpha, beta, matrices: [ref a, ref b, ref c] } = *gemm;
        if batch > MAX_BATCH || ![a.dtype, a.dtype.compute()].contains(&c.dtype) {
            return Ok(false);
        }
        let (wide, narrow) = ([alpha, beta], [alpha as f32, beta as f32]);
        let (compute, [alpha, beta]): (_, [*const c_void; 2]) = match a.dtype {
            DType::F64 => (CUBLAS_COMPUTE_64F, wide.each_ref().map(|x| ptr::from_ref(x).cast())),
            _ => (CUBLAS_COMPUTE_32F, narrow.each_ref().map(|x| ptr::from_ref(x).cast())),
        };
        let operation =
            |matrix: &Matrix| if matrix.layout.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let algorithm = cublasGemmAlgo_t::CUBLAS_GEMM_DFALT;
        #[rustfmt::skip]
        // SAFETY: the matrices lie within their allocations, and the scalars have the compute type.
        let status = unsafe {
            // The batched call is known to choose slow kernels for a single long sum.
            if batch == 1 {
                cublasGemmEx(
                    self.0.0, operation(a), operation(b), m, n, k, alpha,
                    start(a)?, data_type(a), a.layout.leading, start(b)?, data_type(b), b.layout.leading, beta,
                    start(c)?, data_type(c), c.layout.leading, compute, algorithm,
                )
            } else {
                cublasGemmStridedBatchedEx(
                    self.0.0, operation(a), operation(b), m, n, k, alpha,
                    start(a)?, data_type(a), a.layout.leading, a.batch_stride,
                    start(b)?, data_type(b), b.layout.leading, b.batch_stride, beta,
                    start(c)?, data_type(c), c.layout.leading, c.batch_stride, batch, compute, algorithm,
                )
            }
        };
        match status {
            CUBLAS_STATUS_NOT_SUPPORTED | CUBLAS_STATUS_ARCH_MISMATCH => Ok(false),
            _ => check(status).map(|()| true),
        }
    }
}

fn start(matrix: &Matrix) -> Result<*mut c_void> {
    let address = own::<Allocation>(matrix.memory)?.address as usize;
    Ok(ptr::without_provenance_mut(address + matrix.offset * matrix.dtype.size()))
}

fn data_type(matrix: &Matrix) -> cudaDataType_t {
    match matrix.dtype {
        DType::F16 => CUDA_R_16F,
        DType::BF16 => CUDA_R_16BF,
        DType::F64 => CUDA_R_64F,
        _ => CUDA_R_32F,
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this owns the handle.
        unsafe { cublasDestroy_v2(self.0.0) };
    }
}
