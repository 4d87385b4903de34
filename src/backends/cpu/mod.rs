//! The `cpu` kernel table: multi-threaded kernels whose SIMD level is chosen at run time.
//!
//! Every kernel has the same outline. It regroups its operands' axes into a stack of matrices (`memory`), cuts the
//! output into blocks that threads share (`threads`), and copies any strided or 16-bit data into contiguous scratch.

mod attention;
mod epilogue;
mod eval;
#[cfg(feature = "fft")]
mod fourier;
mod images;
mod index;
#[cfg(feature = "linalg")]
mod linalg;
mod math;
mod matmul;
mod memory;
mod quantized;
mod random;
mod reduce;
mod rotary;
mod rows;
mod scan;
mod simd;
mod sort;
mod threads;

use std::sync::Arc;

use simd::Isa;
use threads::Workers;

use super::shared::kernels;
use crate::{
    base::Result,
    memory::Cache,
    table::{Call, Eval, FastPath, Fusion, Kernels, Op, Query, Setup},
};

pub(crate) struct Cpu {
    isa: Isa,
    threads: usize,
    workers: Arc<Workers>,
    cache: Arc<Cache>,
}

impl Cpu {
    pub fn open(setup: &Setup) -> Result<Cpu> {
        let (threads, cache) = (setup.threads(), setup.cache.clone());
        Ok(Cpu { isa: Isa::from_environment()?, threads, workers: Arc::default(), cache })
    }
}

kernels! { Cpu:
    Eval => |cpu, _, call| Eval::with(call, |it| eval::eval(cpu, it), |it| eval::eval_all(cpu, it)),
    Matmul => |cpu, op, call| matmul::matmul(cpu, op.of(call)),
    Reduce => |cpu, op, call| op.with(call, |it| reduce::reduce(cpu, it)),
    IntMatmul => matmul::int_matmul,
    Linear => quantized::linear,
    Dequantize => quantized::dequantize,
    Softmax => rows::softmax,
    SoftmaxBackward => rows::softmax_backward,
    Norm => rows::norm,
    NormBackward => rows::norm_backward,
    CrossEntropy => rows::cross_entropy,
    SoftmaxGrad => rows::softmax_grad,
    SumSquares => reduce::sum_squares,
    Attention => attention::forward,
    AttentionBackward => attention::backward,
    PagedAttention => attention::paged::attend,
    WritePages => attention::paged::write,
    Rotary => rotary::rotate,
    Convolve => images::convolve,
    QuantizedConvolve => images::convolve_quantized,
    IntConvolve => images::int_conv,
    MaxPool => images::max_pool,
    MaxPoolBackward => images::max_pool_backward,
    Interpolate => images::interpolate,
    AdaptivePool => images::adaptive_pool,
    Gather.axis_first => index::gather,
    Scatter.axis_first => index::scatter,
    TakeAlong.axis_last => index::take_along,
    ScatterAlong.axis_last => index::scatter_along,
    SliceScatter => index::slice_scatter,
    Triangle => index::triangle,
    Eye => index::eye,
    OneHot => index::one_hot,
    Scan.axis_last => scan::scan,
    Sort.axis_last => sort::sort,
    ArgSort.axis_last => sort::argsort,
    TopK.axis_last => sort::top_k,
    SortByKey => sort::by_key,
    Search => sort::search,
    Random => random::random,
    #[cfg(feature = "linalg")]
    Linalg => linalg::run,
    #[cfg(feature = "fft")]
    Fourier => fourier::run,
}

impl Kernels for Cpu {
    fn describe(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        let (simd, units) = (self.isa.name(), self.isa.dot_units.names());
        format!("{}, {simd}, {units}{} thread{plural}", processor_name(), self.threads)
    }

    fn fusion(&self) -> Fusion {
        Fusion { narrow_factors: self.isa.dot_units.has_fast_bf16(), ..Fusion::ALL }
    }

    fn fast_path(&self) -> Option<Box<dyn FastPath>> {
        Some(Box::new(self.isa))
    }

    fn supports(&self, query: Query) -> bool {
        query.has_host_kernel || Cpu::has_kernel(query) || query.operation.is::<Op>()
    }

    fn run(&self, call: Call) -> Result<()> {
        memory::reserve_conversion()?;
        self.dispatch(call, |call| call.operation.run_on_host(call))
    }
}

fn processor_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
}
