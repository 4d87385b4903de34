//! The tuned table: SIMD chosen at run time, and threads.
//!
//! Every kernel has the same outline. It regroups its operands' axes into a stack of matrices
//! (`memory`), cuts the output into blocks that threads share (`threads`), and brings whatever is
//! strided or narrow into dense scratch.

mod eval;
mod index;
mod math;
mod matmul;
mod memory;
mod random;
mod reduce;
mod rows;
mod simd;
mod sort;
mod threads;

use std::sync::Arc;

use simd::Isa;
use threads::Workers;

use crate::{
    base::Result,
    kernels::{
        ClassLoss, Eval, Fusion, Gather, Kernels, Matmul, Normalize, Random, Reduce, Scatter,
        Setup, ShortWay, Softmax, Sort,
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

    fn eval(&self, mut call: Eval<'_>) -> Result<()> {
        eval::eval(self, &call.program, &mut call.output);
        Ok(())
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
}

fn processor_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
}
