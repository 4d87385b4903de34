//! The tuned table: SIMD chosen at run time, and threads.
//!
//! Every kernel has the same outline. It regroups its operands' axes into a stack of matrices
//! (`memory`), cuts the output into blocks that threads share (`threads`), and brings whatever is
//! strided or narrow into dense scratch.

mod attention;
mod eval;
mod images;
mod index;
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

use crate::{
    base::Result,
    kernels::{
        ClassLoss, Eval, Fused, FusedOp, Fusion, Gather, Kernels, Matmul, Normalize, Random,
        Reduce, Routine, RoutineCall, Scatter, Setup, ShortWay, Softmax, Sort,
    },
    memory::Cache,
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

macro_rules! entries {
    ($($entry:ident($Call:ident) = $kernel:path;)*) => {$(
        fn $entry(&self, call: $Call<'_>) -> Result<()> {
            memory::reserve_conversion()?;
            $kernel(self, call)
        }
    )*};
}

impl Kernels for Cpu {
    fn describe(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        format!("{}, {}, {} thread{plural}", processor_name(), self.isa.name(), self.threads)
    }

    fn fusion(&self) -> Fusion {
        Fusion::ALL
    }

    fn short_way(&self) -> Option<Box<dyn ShortWay>> {
        Some(Box::new(self.isa))
    }

    fn offers(&self, _: FusedOp) -> bool {
        true
    }

    entries! {
        eval(Eval) = eval::eval;
        reduce(Reduce) = reduce::reduce;
        matmul(Matmul) = matmul::matmul;
        softmax(Softmax) = rows::softmax;
        normalize(Normalize) = rows::normalize;
        loss(ClassLoss) = rows::loss;
        random(Random) = random::random;
        gather(Gather) = index::gather;
        scatter(Scatter) = index::scatter;
        sort(Sort) = sort::sort;
        fused(Fused) = fused;
    }
}

fn fused(cpu: &Cpu, call: Fused) -> Result<()> {
    match call {
        Fused::EvalAll { mut passes } => eval::eval_all(cpu, &mut passes),
        Fused::RmsNorm { eps, source, output } => rows::rms_norm(cpu, eps, source, output),
        Fused::SoftmaxBackward { axis, log, values, source, output } => {
            rows::softmax_backward(cpu, (axis, log), &values, source, output)
        }
        Fused::NormBackward { eps, centres, values, source, output } => {
            rows::norm_backward(cpu, rows::Norm { eps, centres }, &values, source, output)
        }
        Fused::Scan { reducer, source, output } => scan::scan(cpu, reducer, source.input(), output),
        Fused::Sort { order, input, output } => sort::sort_lines(cpu, order, &input, output),
        Fused::ScatterMax { bounds, index, source, output } => {
            index::scatter_max(cpu, bounds, &index, &source, output)
        }
        Fused::Convolve { form, window, groups, factors, epilogue, mut output } => {
            images::convolve(cpu, (form, window, groups), &factors, epilogue, &mut output)
        }
        Fused::MaxPool { window, input, epilogue, mut output } => {
            images::max_pool(cpu, window, &input, epilogue, &mut output)
        }
        Fused::MaxPoolBackward { window, input, upstream, mut output } => {
            images::max_pool_backward(cpu, window, [&input, &upstream], &mut output)
        }
        Fused::Attention { of, output } => attention::forward(cpu, &of, output),
        Fused::AttentionBackward { of, forward, upstream, output } => {
            attention::backward(cpu, &of, [&forward, &upstream], output)
        }
        Fused::Rotary { pairs, input, turns, output } => {
            rotary::rotate(cpu, pairs, &input, &turns, output)
        }
        Fused::MixedMatmul { call } => matmul::matmul(cpu, call),
        Fused::Quantized { call } => quantized::run(cpu, call),
        Fused::SumSquares { squares, call } => reduce::sum_squares(cpu, squares, call),
        Fused::Routine { call } => routine(cpu, call),
    }
}

fn routine(cpu: &Cpu, RoutineCall { routine, operands, output }: RoutineCall) -> Result<()> {
    let x = &operands[0];
    match routine {
        Routine::ArgSort(order) => sort::argsort(cpu, order, x, output),
        Routine::Extremes(reducer) => scan::scan(cpu, reducer, Some(x), output),
        Routine::Search(side) => sort::search(cpu, side, x, &operands[1], output),
        Routine::TakeAlong(bounds) => index::take_along(cpu, bounds, x, &operands[1], output),
        Routine::ScatterAlong(combine) => {
            index::scatter_along(cpu, combine, [x, &operands[1], &operands[2]], output)
        }
        Routine::Triangle { offset, keeps_upper } => {
            index::triangle(cpu, (offset, keeps_upper), x, output)
        }
        Routine::Eye => index::eye(cpu, output),
        Routine::OneHot(_) => index::one_hot(cpu, x, output),
        Routine::Resize(_) | Routine::Bins { .. } => images::resize(cpu, routine, x, output),
    }
}

fn processor_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
}
