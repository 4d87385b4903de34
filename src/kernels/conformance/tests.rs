//! Corrupts each call that the conformance cases make, and expects the contract checks to reject it.

use std::{
    collections::BTreeMap,
    slice,
    sync::{Arc, Mutex},
};

use crate::{
    base::{DType, Result, lock},
    context::{Device, open, register},
    table::{Call, Checked, Input, Kernels, Output, Outputs, Programs},
};

/// For each operation, the number of corrupted calls that were rejected and the number that were accepted.
type Tally = Arc<Mutex<BTreeMap<&'static str, [usize; 2]>>>;

struct Breaker {
    cpu: Checked,
    tally: Tally,
}

impl Breaker {
    fn expect_refusal(&self, call: Call) {
        let is_accepted = self.cpu.check(&call).is_ok();
        lock(&self.tally).entry(call.name()).or_default()[usize::from(is_accepted)] += 1;
    }
}

impl Kernels for Breaker {
    fn base(&self) -> Option<&dyn Kernels> {
        Some(&self.cpu)
    }

    fn run(&self, mut call: Call) -> Result<()> {
        let Call { operation, inputs, passes, in_place, precision, .. } = call;
        let try_with = |inputs: &[Input], passes, outputs: &mut [Output]| {
            self.expect_refusal(Call {
                operation,
                inputs,
                passes,
                in_place,
                precision,
                outputs: Outputs::new(outputs),
            })
        };
        let (shape, is_float) = (call.output().shape().clone(), call.output().dtype().is_float());
        let mut other = [0u8; 5];
        let other = Output::over(&mut other, &[1, 1, 1, 1, 1, 1, 5])?;

        // Try an extra input, and then an output of a rank that no case uses.
        let more = Vec::from_iter(inputs.iter().chain([&*other]).map(Input::reborrow));
        try_with(&more, passes, &mut Vec::from_iter(call.outputs()));
        let mut swapped = [0u8; 5];
        let mut outputs = Vec::from_iter(call.outputs());
        if in_place == 0 || operation.traits().needs_floats {
            outputs[0] = Output::over(&mut swapped, &[1, 1, 1, 1, 1, 1, 5])?;
            try_with(inputs, passes, &mut outputs);
        }
        drop(outputs);
        // Try an output that is too short, and then an output of the wrong dtype.
        if let Some(axis) = shape.iter().position(|&extent| extent > 1).filter(|_| in_place == 0) {
            let mut output = call.output();
            try_with(
                inputs,
                passes,
                slice::from_mut(&mut output.picked_mut(axis, 0, 1, shape[axis] - 1)),
            );
        }
        if in_place == 0 && call.outputs.len() == 1 {
            let (dtype, mut words) =
                (if is_float { DType::I32 } else { DType::F32 }, vec![0u32; shape.count()?]);
            let output = Output::over_bytes(bytemuck::cast_slice_mut(&mut words), dtype, &shape)?;
            try_with(inputs, passes, &mut [output]);
        }
        // Try a missing input or program.
        if let [_, others @ ..] = inputs {
            try_with(&others[..others.len().min(1)], passes, &mut Vec::from_iter(call.outputs()));
        } else if operation.traits().programs != Programs::None {
            try_with(inputs, &[], &mut Vec::from_iter(call.outputs()));
        }
        self.cpu.run(call)
    }
}

#[test]
fn the_checks_of_every_operation_refuse_a_broken_call() -> Result<()> {
    let tally = Tally::default();
    let shared = tally.clone();
    let device = register("breaker", move |setup| {
        Ok(Breaker { cpu: Checked::new(open(&Device::cpu(), setup)?), tally: shared.clone() })
    })?;
    super::conformance(&device)?;
    let tally = lock(&tally);
    assert!(tally.values().all(|&[refused, accepted]| refused > 0 && accepted == 0), "{tally:?}");
    // The cases reach 39 of the CPU's kernels. The softmax, norm and triangle kernels each have two names, and the
    // convolution kernel has three.
    assert_eq!(tally.len(), 44, "{:?}", tally.keys());
    Ok(())
}
