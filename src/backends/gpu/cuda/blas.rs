//! Matrix products with cuBLAS. Operands are rounded only if the precision allows it, and accumulation never uses
//! reduced precision.
#![allow(unsafe_code)]

use std::{env, ffi::c_void, ptr, sync::Arc};

use super::{
    api::{Address, BlasApi, RawBlas, RawStream, SUCCESS, Status},
    context::Context,
    objects::Allocation,
};
use crate::{
    backends::gpu::driver::{Gemm, Matrix, own},
    base::{DType, Precision, Result, error},
};

const NOT_INITIALIZED: Status = 1;
const ALLOC_FAILED: Status = 3;
/// The statuses that mean the GPU or the library does not support this kind of GEMM, such as `bf16` on older ones.
const DECLINED: [Status; 2] = [8, 15];
const DISALLOW_REDUCED_PRECISION_REDUCTION: i32 = 16;
const COMPUTE_32F: i32 = 68;
const COMPUTE_32F_PEDANTIC: i32 = 69;
const COMPUTE_64F: i32 = 70;
const COMPUTE_32F_FAST_16BF: i32 = 75;
const COMPUTE_32F_FAST_TF32: i32 = 77;
const DEFAULT_ALGORITHM: i32 = -1;
/// The workspace size that the cuBLAS manual recommends for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;

pub struct BlasLibrary {
    api: BlasApi,
    compute_type_of_f32: i32,
}

impl BlasLibrary {
    pub fn new(api: BlasApi) -> BlasLibrary {
        // Only the value 0 has a documented meaning. Other values can force TF32 on, which the pedantic compute type
        // prevents.
        let may_force_tf32 = env::var_os("NVIDIA_TF32_OVERRIDE").is_some_and(|value| value != "0");
        let compute_type_of_f32 = if may_force_tf32 { COMPUTE_32F_PEDANTIC } else { COMPUTE_32F };
        BlasLibrary { api, compute_type_of_f32 }
    }
}

/// An owned version of [`Gemm`], with raw device addresses instead of borrows.
#[derive(Clone, PartialEq)]
pub struct BlasGemm {
    pub config: GemmConfig,
    addresses: [Address; 3],
    /// The bits of `alpha` and `beta`.
    scalars: [u64; 2],
}

/// Everything that affects which kernels cuBLAS chooses for a GEMM.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    size: [i32; 3],
    batch: i32,
    precision: Precision,
    matrices: [MatrixConfig; 3],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MatrixConfig {
    dtype: DType,
    is_transposed: bool,
    leading: i32,
    batch_stride: i64,
    misalignment: u8,
}

impl BlasGemm {
    /// Returns `None` for a combination of dtypes that cuBLAS does not support.
    pub fn of(gemm: &Gemm) -> Result<Option<BlasGemm>> {
        let [a, b, c] = &gemm.matrices;
        let offset = |matrix: &Matrix| (matrix.offset * matrix.dtype.size()) as Address;
        let start =
            |matrix: &Matrix| own(matrix.memory).map(|it: &Allocation| it.address + offset(matrix));
        let matrices = gemm.matrices.each_ref().map(|matrix| MatrixConfig {
            dtype: matrix.dtype,
            is_transposed: matrix.layout.is_transposed,
            leading: matrix.layout.leading,
            batch_stride: matrix.batch_stride,
            // Allocations start at multiples of 256.
            misalignment: offset(matrix) as u8,
        });
        let product = BlasGemm {
            config: GemmConfig {
                size: gemm.size,
                batch: gemm.batch,
                precision: gemm.precision,
                matrices,
            },
            addresses: [start(a)?, start(b)?, start(c)?],
            scalars: [gemm.alpha, gemm.beta].map(f64::to_bits),
        };
        Ok([a.dtype, a.dtype.compute()].contains(&c.dtype).then_some(product))
    }
}

/// A cuBLAS handle. The stream that owns it outlives it, and enters the CUDA context on its behalf.
pub struct Blas {
    library: Arc<BlasLibrary>,
    raw: RawBlas,
    _workspace: Option<Allocation>,
}

fn check(status: Status) -> Result<()> {
    match status {
        SUCCESS => Ok(()),
        ALLOC_FAILED => {
            Err(error!(OutOfMemory, "cuBLAS is out of memory: drop or `evict` some blobs"))
        }
        _ => Err(error!(Device, "cuBLAS failed with status {status}")),
    }
}

impl Blas {
    /// Creates a handle. If `is_captured` is set, it gets its own workspace, or else cuBLAS would put allocations into
    /// each captured graph.
    pub fn new(
        library: &Arc<BlasLibrary>,
        context: Context,
        stream: RawStream,
        is_captured: bool,
    ) -> Result<Blas> {
        let workspace =
            is_captured.then(|| Allocation::new(context, WORKSPACE_BYTES)).transpose()?;
        let (api, mut raw) = (&library.api, RawBlas::default());
        let address = workspace.as_ref().map(|workspace| workspace.address);
        // SAFETY: driver API streams are also valid in the runtime API, and the workspace outlives the handle.
        unsafe {
            // The context is known to work, so if cuBLAS fails to initialise in it, the cause is a lack of memory.
            let status = (api.cublasCreate_v2)(&mut raw);
            check(if status == NOT_INITIALIZED { ALLOC_FAILED } else { status })?;
            let blas = Blas { library: library.clone(), raw, _workspace: workspace };
            check((api.cublasSetMathMode)(raw, DISALLOW_REDUCED_PRECISION_REDUCTION))?;
            // Setting the stream resets the workspace.
            check((api.cublasSetStream_v2)(raw, stream))?;
            if let Some(address) = address {
                check((api.cublasSetWorkspace_v2)(raw, address, WORKSPACE_BYTES))?;
            }
            Ok(blas)
        }
    }

    /// Enqueues the GEMM. Returns false if cuBLAS does not support it.
    pub fn multiply(&self, product: &BlasGemm) -> Result<bool> {
        let GemmConfig { size: [m, n, k], batch, precision, matrices: [a, b, c] } = product.config;
        let (api, [at_a, at_b, at_c]) = (&self.library.api, product.addresses);
        let wide = product.scalars.map(f64::from_bits);
        let narrow = wide.map(|x| x as f32);
        let [alpha, beta]: [*const c_void; 2] = match a.dtype {
            DType::F64 => wide.each_ref().map(|x| ptr::from_ref(x).cast()),
            _ => narrow.each_ref().map(|x| ptr::from_ref(x).cast()),
        };
        let compute = match a.dtype {
            DType::F64 => COMPUTE_64F,
            DType::F32 if precision.allows_bf16() => COMPUTE_32F_FAST_16BF,
            DType::F32 if precision == Precision::Tf32 => COMPUTE_32F_FAST_TF32,
            DType::F32 => self.library.compute_type_of_f32,
            _ => COMPUTE_32F,
        };
        #[rustfmt::skip]
        // SAFETY: the matrices lie within their allocations, and the scalars have the compute type.
        let status = unsafe {
            // The batched function is known to choose slow kernels for a single product with a large K.
            if batch == 1 {
                (api.cublasGemmEx)(
                    self.raw, a.is_transposed.into(), b.is_transposed.into(), m, n, k, alpha,
                    at_a, a.data_type(), a.leading,
                    at_b, b.data_type(), b.leading, beta,
                    at_c, c.data_type(), c.leading, compute, DEFAULT_ALGORITHM,
                )
            } else {
                (api.cublasGemmStridedBatchedEx)(
                    self.raw, a.is_transposed.into(), b.is_transposed.into(), m, n, k, alpha,
                    at_a, a.data_type(), a.leading, a.batch_stride,
                    at_b, b.data_type(), b.leading, b.batch_stride, beta,
                    at_c, c.data_type(), c.leading, c.batch_stride, batch, compute, DEFAULT_ALGORITHM,
                )
            }
        };
        if DECLINED.contains(&status) { Ok(false) } else { check(status).map(|()| true) }
    }
}

impl MatrixConfig {
    /// The dtype as a `cudaDataType`.
    fn data_type(self) -> i32 {
        match self.dtype {
            DType::F64 => 1,
            DType::F16 => 2,
            DType::BF16 => 14,
            _ => 0,
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this owns the handle.
        unsafe { (self.library.api.cublasDestroy_v2)(self.raw) };
    }
}
