//! Reference kernels for softmax, layer norm and cross-entropy, which work on one line of elements at a time.

use super::{Reference, collect, floats, reduce::sum};
use crate::{
    base::{Result, Scalar},
    expr::op::{CrossEntropy, Norm, Softmax, SoftmaxGrad, Targets},
    table::{Call, Output},
};

pub fn softmax(_: &Reference, &Softmax { axis, log }: &Softmax, call: Call) -> Result<()> {
    map_lines(call, axis, |_, line| {
        log_softmax(line);
        if !log {
            line.iter_mut().for_each(|x| *x = x.exp());
        }
    })
}

pub fn layer_norm(_: &Reference, &Norm { eps, .. }: &Norm, call: Call) -> Result<()> {
    let last = call.outputs.shape().len() - 1;
    map_lines(call, last, |_, line| {
        // After division by `unit`, no square overflows or underflows. `unit` is a power of two, so the division is
        // exact.
        let largest = line.iter().fold(eps.sqrt(), |most, x| most.max(x.abs()));
        let unit = largest.log2().clamp(-1000.0, 1000.0).floor().exp2();
        line.iter_mut().for_each(|x| *x /= unit);
        // The second pass removes the rounding error of the first mean.
        for _ in 0..2 {
            let mean = sum(line.iter().copied()) / line.len() as f64;
            line.iter_mut().for_each(|x| *x -= mean);
        }
        let variance = sum(line.iter().map(|x| x * x)) / line.len() as f64;
        let deviation = variance.sqrt().hypot(eps.sqrt() / unit);
        line.iter_mut().filter(|x| **x != 0.0 || eps == 0.0).for_each(|x| *x /= deviation);
    })
}

pub fn softmax_grad(_: &Reference, _: &SoftmaxGrad, call: Call) -> Result<()> {
    let targets = Targets::of(&call).expect("a loss call has targets");
    let classes = classes(&targets)?;
    map_lines(call, 1, |row, line| subtract_target(&targets, classes[row], line))
}

pub fn cross_entropy(_: &Reference, _: &CrossEntropy, call: Call) -> Result<()> {
    let targets = Targets::of(&call).expect("a loss call has targets");
    let (logits, mut outputs) = (&call.inputs[0], call.outputs.into_iter());
    let (mut loss, grad) = (outputs.next().expect("a call has an output"), outputs.next());
    let classes = classes(&targets)?;
    let counted = classes.iter().flatten().count().max(1) as f64;
    let mut values = floats(logits)?;
    let mut losses = collect(classes.len(), |_| Ok(0.0))?;
    visit_lines(&mut values, logits.shape(), 1, |row, line| {
        log_softmax(line);
        if let Some(class) = classes[row] {
            let weighted = line.iter().enumerate().map(|(k, &x)| (target(&targets, class, k), x));
            losses[row] = -sum(weighted.filter(|&(t, _)| t != 0.0).map(|(t, x)| t * x));
        }
        for (k, x) in line.iter_mut().enumerate() {
            let difference = |class| match target(&targets, class, k) {
                target if k == class && target > 0.5 => x.exp_m1() + (1.0 - target),
                target => x.exp() - target,
            };
            *x = classes[row].map_or(0.0, difference) / counted;
        }
    })?;
    loss.set(0, Scalar::Float(sum(losses.into_iter().map(|loss| loss / counted))))?;
    grad.map_or(Ok(()), |grad| store(&values, grad))
}

fn log_softmax(line: &mut [f64]) {
    let max = line.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    // The first maximum contributes exactly 1. It is left out of the sum, where it would swamp small terms, and `ln_1p`
    // adds it back.
    let first = line.iter().position(|&x| x - max == 0.0);
    let others = line.iter().enumerate().filter(|&(k, _)| Some(k) != first);
    let log_total = sum(others.map(|(_, x)| (x - max).exp())).ln_1p();
    line.iter_mut().for_each(|x| *x = *x - max - log_total);
}

fn classes(targets: &Targets) -> Result<Vec<Option<usize>>> {
    collect(targets.labels().len(), |row| Ok(targets.class_of(targets.labels().get(row)?)))
}

fn target(targets: &Targets, class: usize, k: usize) -> f64 {
    let (at_class, elsewhere) = targets.weights();
    if k == class { at_class } else { elsewhere }
}

fn subtract_target(targets: &Targets, class: Option<usize>, line: &mut [f64]) {
    for (k, x) in line.iter_mut().enumerate() {
        *x = class.map_or(0.0, |class| *x - target(targets, class, k));
    }
}

fn map_lines(call: Call, axis: usize, map: impl FnMut(usize, &mut [f64])) -> Result<()> {
    let (source, ([], output)) = (call.source(), call.operands());
    let mut values = floats(source.unwrap_or(&output))?;
    visit_lines(&mut values, output.shape(), axis, map)?;
    store(&values, output)
}

/// Visits each line along `axis`, numbered in the row-major order of the other axes.
fn visit_lines(
    values: &mut [f64],
    shape: &[usize],
    axis: usize,
    mut visit: impl FnMut(usize, &mut [f64]),
) -> Result<()> {
    let (len, stride) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    for row in 0..values.len().checked_div(len).unwrap_or(0) {
        let position = |k| (row / stride * len + k) * stride + row % stride;
        let mut line = collect(len, |k| Ok(values[position(k)]))?;
        visit(row, &mut line);
        line.iter().enumerate().for_each(|(k, &x)| values[position(k)] = x);
    }
    Ok(())
}

fn store(values: &[f64], mut output: Output) -> Result<()> {
    values.iter().enumerate().try_for_each(|(index, &x)| output.set(index, Scalar::Float(x)))
}
