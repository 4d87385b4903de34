//! One table for every GPU, over a thin driver.
//!
//! The kernels in `source/` are written in the common part of CUDA C and OpenCL C. A file here for
//! each family turns a descriptor into a `Launch`, and `modules` finds or compiles its kernel.

mod attention;
mod axes;
mod catalogue;
mod code;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod driver;
mod eval;
mod index;
mod launch;
mod matmul;
mod memory;
mod modules;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
mod quantized;
mod random;
mod reduce;
mod rows;
mod sort;
mod source;
mod teams;
mod windows;

use std::{
    collections::HashMap,
    process,
    sync::{Arc, LazyLock, Mutex},
};

use driver::Driver;
use memory::Queue;
use modules::Modules;

use crate::{
    base::{Result, ensure, lock},
    kernels::{
        ClassLoss, Eval, Fused, FusedOp, Fusion, Gather, Kernels, Matmul, Memory, MemoryId,
        Normalize, Op, Random, Reduce, Scatter, Setup, Softmax, Sort,
    },
};

pub(crate) struct Gpu {
    queue: Arc<Queue>,
}

/// What all contexts on one device share, for the life of the process.
struct Hardware {
    driver: Box<dyn Driver>,
    memory: MemoryId,
    modules: Modules,
}

impl Hardware {
    fn new(driver: Box<dyn Driver>) -> Result<Arc<Hardware>> {
        Ok(Arc::new(Hardware { driver, memory: MemoryId::unique(), modules: Modules::new()? }))
    }
}

impl Gpu {
    /// `connect` is called once for each device of the driver called `name`.
    fn open(
        name: &'static str,
        setup: &Setup,
        connect: fn(usize) -> Result<Box<dyn Driver>>,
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

impl Kernels for Gpu {
    fn describe(&self) -> String {
        let properties = self.queue.hardware.driver.properties();
        format!("{}, {:.1} GiB", properties.name, properties.memory as f64 / f64::from(1 << 30))
    }

    fn memory(&self) -> Option<Arc<dyn Memory>> {
        Some(self.queue.clone())
    }

    fn fusion(&self) -> Fusion {
        // A product puts its own scaling in front of an epilogue.
        Fusion::ALL.programs(code::MAX_STEPS - 1, code::MAX_INPUTS)
    }

    fn offers(&self, op: FusedOp) -> bool {
        use Op::*;
        // The other opcodes would slow the compilation of every general module.
        let opcodes = [Log2, Log10, Copysign, Fmod, BitAnd, BitOr, BitXor, Shl, Shr];
        let calls = [
            FusedOp::EvalAll,
            FusedOp::RmsNorm,
            FusedOp::SoftmaxBackward,
            FusedOp::NormBackward,
            FusedOp::Convolve,
            FusedOp::MaxPool,
            FusedOp::Attention,
            FusedOp::MixedMatmul,
            FusedOp::Quantized,
        ];
        calls.contains(&op) || opcodes.map(FusedOp::Op).contains(&op)
    }

    fn synchronize(&self) -> Result<()> {
        refuse_after_fork()?;
        self.queue.stream.synchronize()
    }

    fn eval(&self, call: Eval<'_>) -> Result<()> {
        eval::eval(self, call)
    }

    fn reduce(&self, call: Reduce<'_>) -> Result<()> {
        reduce::reduce(self, call)
    }

    fn matmul(&self, call: Matmul<'_>) -> Result<()> {
        matmul::matmul(self, call)
    }

    fn softmax(&self, call: Softmax<'_>) -> Result<()> {
        rows::softmax(self, call)
    }

    fn normalize(&self, call: Normalize<'_>) -> Result<()> {
        rows::normalize(self, call)
    }

    fn loss(&self, call: ClassLoss<'_>) -> Result<()> {
        rows::loss(self, call)
    }

    fn random(&self, call: Random<'_>) -> Result<()> {
        random::random(self, call)
    }

    fn gather(&self, call: Gather<'_>) -> Result<()> {
        index::gather(self, call)
    }

    fn scatter(&self, call: Scatter<'_>) -> Result<()> {
        index::scatter(self, call)
    }

    fn sort(&self, call: Sort<'_>) -> Result<()> {
        sort::sort(self, call)
    }

    fn fused(&self, call: Fused<'_>) -> Result<()> {
        match call {
            Fused::EvalAll { passes } => eval::eval_all(self, &passes),
            Fused::Convolve { form, window, groups, factors, epilogue, output } => {
                windows::convolve(self, (form, window, groups), &factors, epilogue, &output)
            }
            Fused::MaxPool { window, input, epilogue, output } => {
                windows::max_pool(self, window, &input, None, epilogue, &output)
            }
            Fused::MaxPoolBackward { window, input, upstream, output } => {
                windows::max_pool(self, window, &input, Some(&upstream), None, &output)
            }
            Fused::Attention { of, output } => attention::forward(self, &of, &output),
            Fused::AttentionBackward { of, forward, upstream, output } => {
                attention::backward(self, &of, [&forward, &upstream], &output)
            }
            Fused::MixedMatmul { call } => matmul::matmul(self, call),
            Fused::Quantized { call } => quantized::run(self, &call),
            _ => rows::fused(self, &call),
        }
    }
}

/// A driver's threads do not survive a fork, so a call in the child would hang or fail obscurely.
fn refuse_after_fork() -> Result<()> {
    static FIRST_USER: LazyLock<u32> = LazyLock::new(process::id);
    ensure!(
        *FIRST_USER == process::id(),
        Device,
        "this process was forked from one that had used a GPU: start a new program instead"
    );
    Ok(())
}

#[cfg(all(test, feature = "opencl"))]
mod tests;
