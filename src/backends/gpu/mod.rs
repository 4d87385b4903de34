//! The GPU back end: one kernel table for every GPU, on top of a thin driver for CUDA or OpenCL.
//!
//! The kernels in `source/` are written in the common subset of CUDA C and OpenCL C. Each family of operations has a
//! file here that turns a call into a `Launch`, and `modules` finds or compiles the kernel for it.
//!
//! The code uses OpenCL's terms: a *work-group* is a CUDA block, and *local memory* is CUDA's shared memory. A *quad*
//! is four consecutive elements that one thread handles. A *team* is the part of a work-group that cooperates on one
//! row or one reduction result.

mod attention;
mod axes;
mod background;
mod catalogue;
mod code;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod driver;
mod eval;
mod few_queries;
mod index;
mod launch;
mod matmul;
mod memory;
mod modules;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
mod paged;
mod process;
mod quantized;
mod random;
mod reduce;
mod rows;
mod select;
mod self_test;
mod sort;
mod source;
mod teams;
mod vendor;
mod via_gemm;
mod windows;

use std::{
    collections::HashMap,
    env,
    sync::{Arc, LazyLock, Mutex, Weak},
};

use driver::Driver;
use memory::Queue;
use modules::Modules;
use process::refuse_after_fork;

use super::shared::kernels;
use crate::{
    base::{Combine, Encoding, ErrorKind, Result, error, lock},
    memory::{Budget, Cache, Memory, MemoryId},
    table::{Call, Eval, Fusion, GraphCapture, Kernels, Matmul, Op, Query, Setup},
};

pub(crate) struct Gpu {
    queue: Arc<Queue>,
}

/// The state that all contexts on one device share, for the life of the process.
struct Hardware {
    driver: Arc<dyn Driver>,
    memory: MemoryId,
    modules: Modules,
    /// The setting of `BLOBMATH_VIA_GEMM`, if any.
    via_gemm: Option<bool>,
    /// The buffer caches of the device's contexts.
    caches: Mutex<Vec<Weak<Cache>>>,
    /// Limits the total device memory in those caches.
    budget: Arc<Budget>,
}

impl Hardware {
    fn new(driver: Arc<dyn Driver>) -> Result<Arc<Hardware>> {
        let (memory, caches) = (MemoryId::unique(), Mutex::default());
        let budget = Budget::of_device(driver.properties().memory);
        let via_gemm = setting("BLOBMATH_VIA_GEMM", [("always", true), ("never", false)])?;
        let modules = Modules::new()?;
        self_test::run(&*driver)?;
        Ok(Arc::new(Hardware { driver, memory, modules, via_gemm, caches, budget }))
    }

    /// Frees the device memory that any context has cached.
    fn trim_caches(&self) {
        let caches = Vec::from_iter(lock(&self.caches).iter().filter_map(Weak::upgrade));
        caches.iter().for_each(|cache| cache.free_in(self.memory));
    }

    /// Runs a driver call that needs device memory. If it runs out of memory, frees the caches and retries once.
    fn retry_on_oom<R>(&self, work: impl Fn() -> Result<R>) -> Result<R> {
        match work() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => self.trim_caches(),
            outcome => return outcome,
        }
        work()
    }
}

impl Gpu {
    /// Opens a device of the driver called `name`. `connect` is called only once for each device.
    fn open(
        name: &'static str,
        setup: &Setup,
        connect: fn(usize) -> Result<Arc<dyn Driver>>,
    ) -> Result<Gpu> {
        type Connected = HashMap<(&'static str, usize), Arc<Hardware>>;
        static CONNECTED: LazyLock<Mutex<Connected>> = LazyLock::new(Mutex::default);
        refuse_after_fork()?;
        let (mut connected, key) = (lock(&CONNECTED), (name, setup.ordinal()));
        let hardware = match connected.get(&key) {
            Some(hardware) => hardware.clone(),
            None => Hardware::new(connect(setup.ordinal())?)?,
        };
        connected.insert(key, hardware.clone());
        Ok(Gpu { queue: Queue::new(hardware, setup)? })
    }
}

kernels! { Gpu:
    Eval => |gpu, _, call| Eval::with(call, |it| eval::eval(gpu, it), |it| eval::eval_all(gpu, it)),
    Matmul => |gpu, op, call| matmul::matmul(gpu, op.of(call)),
    Reduce => |gpu, op, call| op.with(call, |it| reduce::reduce(gpu, None, it)),
    SumSquares => |gpu, op, call| op.sum().with(call, |it| reduce::reduce(gpu, Some(*op), it)),
    Linear if |it| it.encoding != Encoding::I8 => quantized::linear,
    Dequantize if |it| it.0.encoding != Encoding::I8 => quantized::dequantize,
    Softmax => rows::softmax,
    SoftmaxBackward => rows::softmax_backward,
    Norm => rows::norm,
    NormBackward => rows::norm_backward,
    CrossEntropy => rows::cross_entropy,
    SoftmaxGrad => rows::softmax_grad,
    Attention => attention::forward,
    AttentionBackward => attention::backward,
    PagedAttention => paged::attend,
    WritePages => paged::write,
    Convolve => windows::convolve,
    MaxPool => |gpu, op, call| windows::max_pool(gpu, op.window, call),
    MaxPoolBackward => |gpu, op, call| windows::max_pool(gpu, op.pool.window, call),
    Gather.axis_first => index::gather,
    Scatter.axis_first if |it| it.combine != Combine::Max => index::scatter,
    SliceScatter => index::slice_scatter,
    TopK.axis_last => sort::top_k,
    SortByKey => sort::by_key,
    Random => random::random,
}

impl Kernels for Gpu {
    fn describe(&self) -> String {
        let properties = self.queue.hardware.driver.properties();
        let memory = format!("{:.1} GiB", properties.memory as f64 / f64::from(1 << 30));
        [&[properties.name.clone(), memory], &properties.remarks[..]].concat().join(", ")
    }

    fn memory(&self) -> Option<Arc<dyn Memory>> {
        Some(self.queue.clone())
    }

    fn fusion(&self) -> Fusion {
        // Reserve one step, because a matrix product puts its own scaling step before the epilogue.
        Fusion::ALL.programs(code::MAX_STEPS - 1, code::MAX_INPUTS)
    }

    fn supports(&self, query: Query) -> bool {
        match query.operation::<Op>() {
            // Supporting the decomposable opcodes would slow down the compilation of every general module.
            Some(op) => !op.has_decomposition(),
            None if query.operation.is::<Matmul>() => matmul::takes_dtypes(query),
            None => Gpu::has_kernel(query),
        }
    }

    fn synchronize(&self) -> Result<()> {
        refuse_after_fork()?;
        self.queue.stream.synchronize()
    }

    fn graph_capture(&self) -> Option<Arc<dyn GraphCapture>> {
        self.queue.stream.gathers_plans().then(|| self.queue.clone() as _)
    }

    fn run(&self, call: Call) -> Result<()> {
        self.dispatch(call, |call| Err(call.unsupported()))
    }
}

/// Parses an environment variable that has two choices. Returns `None` if it is unset or empty.
fn setting<T>(variable: &str, choices: [(&str, T); 2]) -> Result<Option<T>> {
    let (value, [first, second]) =
        (env::var_os(variable).unwrap_or_default(), [choices[0].0, choices[1].0]);
    let text = value.to_string_lossy();
    match choices.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
        None if !text.trim().is_empty() => {
            Err(error!(Device, "{variable} is {value:?}, but must be {first} or {second}"))
        }
        choice => Ok(choice.map(|(_, chosen)| chosen)),
    }
}

#[cfg(all(test, feature = "opencl"))]
mod tests;
