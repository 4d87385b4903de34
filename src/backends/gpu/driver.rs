//! What the table asks of CUDA or OpenCL. Any thread may use or drop any of these objects.

use std::{any::Any, sync::Arc};

use crate::{
    backends::blas_layout::BlasLayout,
    base::{DType, Error, Precision, Result, error},
};

/// The threads in a group, for every kernel.
pub const THREADS: usize = 256;

/// Some versions of cuBLAS give wrong results beyond this, which is the most that a grid's depth holds.
pub const MAX_BATCH: usize = 65_535;

#[derive(Clone)]
pub struct DeviceProperties {
    pub name: String,
    /// What else people may need to know of it.
    pub remarks: Vec<String>,
    /// In bytes, as is the next.
    pub memory: usize,
    pub largest_allocation: usize,
    pub has_f64: bool,
    /// Whether [`Stream::multiply`] ever does.
    pub has_blas: bool,
    /// Whether plain products take factors of bf16.
    pub has_bf16: bool,
    /// The most that a kernel's arguments may take.
    pub argument_bytes: usize,
    /// Whether a kernel may declare its buffers as an array in front of its words, and so index them.
    pub has_pointers_in_structs: bool,
    /// The source that fits the kernels to this driver's language.
    pub prelude: &'static str,
}

/// Device memory or a compiled kernel, of the driver's own type.
pub type Object = dyn Any + Send + Sync;

/// One device.
pub trait Driver: Send + Sync {
    fn properties(&self) -> &DeviceProperties;

    /// At least one byte, with any contents. Exhausted memory is an `OutOfMemory` error.
    fn allocate(&self, bytes: usize) -> Result<Box<Object>>;

    /// Compiles a source whose kernel is called `run`.
    fn compile(&self, source: &str) -> Result<Arc<Object>>;

    /// The kernel for a source, if it is on the disk and so needs no compiling.
    fn load_stored(&self, _source: &dyn Fn() -> String) -> Option<Arc<Object>> {
        None
    }

    fn stream(&self) -> Result<Arc<dyn Stream>>;
}

/// Work that runs in order. Only `download` and `synchronize` must wait for it.
pub trait Stream: Any + Send + Sync {
    fn clear(&self, memory: &Object, bytes: usize) -> Result<()>;

    /// Is done with `bytes` when it returns.
    fn upload(&self, bytes: &[u8], to: &Object) -> Result<()>;

    fn download(&self, from: &Object, bytes: &mut [u8]) -> Result<()>;

    /// The kernel takes a pointer for each buffer, then the words as one argument.
    fn launch(
        &self,
        kernel: Arc<Object>,
        groups: u32,
        buffers: &[&Object],
        words: &[u64],
    ) -> Result<()>;

    /// Has the vendor's library do all of these or none, and tells which. An empty list only starts the library.
    fn multiply(&self, _: &[Gemm]) -> Result<bool> {
        Ok(false)
    }

    /// Records an event, which is reached when all that this stream has been given so far is done.
    fn record(&self) -> Result<Box<Object>>;

    /// Holds later work back until an event of any of this device's streams is reached.
    fn wait_for(&self, event: &Object) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// Whether it wants the next two calls, which are those of a [`GraphCapture`](crate::kernels::GraphCapture).
    fn gathers_plans(&self) -> bool {
        false
    }

    fn begin_plan(&self) {}

    fn end_plan(&self) -> Result<()> {
        Ok(())
    }
}

/// `c = alpha a b + beta c` for a batch of column-major matrices, as BLAS takes it.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub struct Gemm<'a> {
    /// `[m, n, k]`
    pub size: [i32; 3],
    pub batch: i32,
    pub alpha: f64,
    pub beta: f64,
    pub precision: Precision,
    /// `a`, `b`, and `c`, which is not transposed.
    pub matrices: [Matrix<'a>; 3],
}

/// Distances are in elements.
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
