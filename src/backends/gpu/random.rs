//! Random sampling with the Philox generator.

use super::{
    Gpu,
    axes::{Axes, Operand},
    catalogue::RANDOM,
    code::float,
    launch::Launch,
    sort::Entries,
    source::DistributionKind,
};
use crate::{
    base::{DType, Result},
    expr::op::{Distribution, Random},
    table::Call,
};

pub fn random(
    gpu: &Gpu,
    &Random { distribution, seed, position, .. }: &Random,
    call: Call,
) -> Result<()> {
    let ([], output) = call.operands();
    let (shape, dtype, len) = (output.shape(), output.dtype(), output.len());
    let floats = |parameters: [f64; 4]| parameters.map(|x| float(x, dtype));
    let (kind, parameters) = match distribution {
        Distribution::Uniform { low, span, scale, last } => {
            (DistributionKind::Uniform, floats([low, span, scale, last]))
        }
        Distribution::Gaussian { mean, std } => {
            (DistributionKind::Gaussian, floats([mean, std, 0.0, 0.0]))
        }
        Distribution::Bernoulli { threshold } => {
            (DistributionKind::Bernoulli, [threshold, float(1.0, dtype), 0, 0])
        }
        Distribution::Permutation => (DistributionKind::Permutation, [0; 4]),
    };
    let draws_pairs = kind == DistributionKind::Permutation
        || kind != DistributionKind::Bernoulli && dtype == DType::F64;
    let draws = if draws_pairs { 2 } else { 4 };
    let draw = |output: Operand| {
        let operands = [output];
        let sets = [Axes::of(&operands, shape, 0..shape.len())];
        let mut launch = Launch::new(&RANDOM, &operands, &sets);
        launch.real(dtype).constant("DISTRIBUTION", kind as u64).constant("DRAWS", draws as u64);
        for (name, value) in ["FIRST", "SECOND", "THIRD", "FOURTH"].into_iter().zip(parameters) {
            launch.value(name, value);
        }
        launch
            .value("SEED", seed)
            .value("POSITION", position)
            .count("ITEMS", len)
            .run_threads(gpu, len.div_ceil(draws))
    };
    if kind != DistributionKind::Permutation {
        return draw(Operand::of(&output)?);
    }
    let mut entries = Entries::new(gpu, 1, len)?;
    draw(entries.operand())?;
    entries.sort()?;
    let operands = [Operand::of(&output)?, entries.operand()];
    entries.pick(&operands, [Axes::default(), Axes::of(&operands, shape, 0..shape.len())])
}
