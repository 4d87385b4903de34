//! The interface that the GPU kernel table needs from CUDA or OpenCL. Any thread may use or drop any of these objects.

use std::{any::Any, sync::Arc};

use crate::{
    backends::blas_layout::BlasLayout,
    base::{DType, Error, Precision, Result, error},
};

/// The number of threads in a work-group (a CUDA block), for every kernel.
pub const THREADS: usize = 256;

/// The largest batch for one GEMM call. Some versions of cuBLAS give wrong results above this, which is the limit of a
/// grid's z dimension.
pub const MAX_BATCH: usize = 65_535;

#[derive(Clone)]
pub struct DeviceProperties {
    pub name: String,
    /// Further details to show in the device's description.
    pub remarks: Vec<String>,
    /// The total memory in bytes. `largest_allocation` is in bytes too.
    pub memory: usize,
    pub largest_allocation: usize,
    pub has_f64: bool,
    /// Whether the driver has a BLAS library. Without one, [`Stream::multiply`] always returns false.
    pub has_blas: bool,
    /// Whether plain matrix products accept bf16 operands.
    pub has_bf16: bool,
    /// The maximum total size of a kernel's arguments.
    pub argument_bytes: usize,
    /// Whether a kernel's argument struct may hold an array of buffer pointers before its words, so that the kernel can
    /// index its buffers.
    pub has_pointers_in_structs: bool,
    /// The source code that adapts the shared kernels to this driver's language.
    pub prelude: &'static str,
}

/// A type-erased driver object, such as device memory or a compiled kernel.
pub type Object = dyn Any + Send + Sync;

/// A connection to one device.
pub trait Driver: Send + Sync {
    fn properties(&self) -> &DeviceProperties;

    /// Allocates uninitialised memory. `bytes` must be at least 1. Exhausted memory is an `OutOfMemory` error.
    fn allocate(&self, bytes: usize) -> Result<Box<Object>>;

    /// Compiles source code whose entry point is called `run`.
    fn compile(&self, source: &str) -> Result<Arc<Object>>;

    /// Loads the kernel for a source from the disk cache, if it is there, without compiling.
    fn load_stored(&self, _source: &dyn Fn() -> String) -> Option<Arc<Object>> {
        None
    }

    fn stream(&self) -> Result<Arc<dyn Stream>>;
}

/// An in-order queue of work. Only `download` and `synchronize` have to wait for the work to finish.
pub trait Stream: Any + Send + Sync {
    fn clear(&self, memory: &Object, bytes: usize) -> Result<()>;

    /// Copies `bytes` to the device. The caller may reuse `bytes` as soon as this returns.
    fn upload(&self, bytes: &[u8], to: &Object) -> Result<()>;

    fn download(&self, from: &Object, bytes: &mut [u8]) -> Result<()>;

    /// Launches `groups` work-groups. The kernel takes a pointer for each buffer, followed by all the words as one
    /// argument.
    fn launch(
        &self,
        kernel: Arc<Object>,
        groups: u32,
        buffers: &[&Object],
        words: &[u64],
    ) -> Result<()>;

    /// Runs either all of the GEMMs or none with the vendor's library, and returns whether it ran them. An empty list
    /// only initialises the library.
    fn multiply(&self, _: &[Gemm]) -> Result<bool> {
        Ok(false)
    }

    /// Records an event that completes when all work enqueued on this stream so far has finished.
    fn record(&self) -> Result<Box<Object>>;

    /// Makes later work on this stream wait for an event, which may come from any stream of the device.
    fn wait_for(&self, event: &Object) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// Whether the stream needs `begin_plan` and `end_plan`, which implement
    /// [`GraphCapture`](crate::table::GraphCapture).
    fn gathers_plans(&self) -> bool {
        false
    }

    fn begin_plan(&self) {}

    fn end_plan(&self) -> Result<()> {
        Ok(())
    }
}

/// A BLAS-style GEMM: `c = alpha a b + beta c` for a batch of column-major matrices.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct Gemm<'a> {
    /// `[m, n, k]`
    pub size: [i32; 3],
    pub batch: i32,
    pub alpha: f64,
    pub beta: f64,
    pub precision: Precision,
    /// `a`, `b` and `c`. `c` is never transposed.
    pub matrices: [Matrix<'a>; 3],
}

/// One matrix of a GEMM. The offset and the strides are in elements.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct Matrix<'a> {
    pub memory: &'a Object,
    pub dtype: DType,
    pub offset: usize,
    pub layout: BlasLayout,
    pub batch_stride: i64,
}

pub fn own<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(foreign)
}

pub fn foreign() -> Error {
    error!(Device, "an operand belongs to another device")
}
