//! Runs a loop by planning its body once, and replaying that plan for each step.
//!
//! The state is double-buffered. Each step's kernels write directly into their rows of the stacked outputs.

use super::{Planned, Results, Roots, planned, replay::replay};
use crate::{
    base::{Layout, Relayout, Result, Scalar},
    blob::{Blob, View, ViewMut, launch},
    context::Session,
    expr::{
        graph::{Arguments, Keeper},
        loops::{Body, Input, Loop, Steps},
        nan,
    },
    memory::{Access, List},
};

/// A matrix product reads an operand of up to this many elements faster in place than packed.
const MAX_UNPACKED: usize = 1 << 13;

pub fn run(
    session: &Session,
    Loop { body, steps }: &Loop,
    inputs: &[View],
    outputs: &mut [(ViewMut, Access)],
) -> Result<()> {
    let new_state = || {
        inputs[..body.carries]
            .iter()
            .map(|it| Blob::unwritten_vector(it.len(), it.dtype(), None))
            .collect::<Result<List<_>>>()
    };
    let (mut state, mut next, unwritten) = (new_state()?, new_state()?, new_state()?);
    for (blob, first) in state.iter_mut().zip(inputs) {
        launch::copy(session, first, &mut blob.view_mut().reshape(first.shape())?)?;
    }
    let copies = copies(session, body, *steps, inputs)?;
    let inputs = copies
        .iter()
        .zip(inputs)
        .map(|(copy, view)| copy.as_ref().map_or(view.reborrow(), Blob::view));
    let inputs: List<_> = inputs.map(with_plain_strides).collect();

    let (finals, stacked) = outputs.split_at_mut(body.carries);
    let (mut results, mut stacks) = (List::from_iter(&body.results[..body.carries]), List::new());
    for (result, (output, _)) in
        body.results[body.carries..].iter().zip(stacked).filter(|(_, it)| !it.0.is_empty())
    {
        let (len, width) = (output.len(), output.len() / output.shape()[0]);
        results.push(result);
        stacks.push((output.reborrow().reshape([len])?, width));
    }
    let relayouts =
        body.inputs.iter().zip(inputs.iter()).map(|(input, view)| for_one_step(*input, view));
    let relayouts: List<_> = relayouts.collect();
    let step_inputs = StepInputs { carries: body.carries, inputs: &inputs, relayouts: &relayouts };
    let (keeper, like) = (&Keeper::new(), step_inputs.at(0, &unwritten));
    let (roots, arguments) =
        (Roots { results: &results, order: &[] }, Arguments { id: body.id, views: &like });
    let Planned { trace, plan, .. } =
        planned(session, keeper, roots, arguments, &[], Results::Given)?;

    for done in 0.. {
        let step = match *steps {
            Steps::Forward(count) if done < count => done,
            Steps::Reversed(count) if done < count => count - 1 - done,
            Steps::While
                if state[0].view().into_host(&session.transfers)?.get(0)? == Scalar::Bool(true) =>
            {
                done
            }
            _ => break,
        };
        let (views, mut written) =
            (step_inputs.at(step, &state), List::with_capacity(results.len()));
        for blob in next.iter_mut() {
            written.push(blob.view_mut());
        }
        for (stack, width) in stacks.iter_mut() {
            written.push(stack.reborrow().slice(0, step * *width..(step + 1) * *width)?);
        }
        let outcome = match session.checks_nan {
            true => nan::find(session, &results, Arguments { id: body.id, views: &views }, &[]),
            false => Ok(None),
        };
        outcome
            .and_then(|found| {
                found.filter(|it| !it.is_in_operand).map_or(Ok(()), |it| Err(it.error))
            })
            .and_then(|()| replay(session, &plan, &trace, &views, &mut written))
            .map_err(|error| error.during(format_args!("step {step} of the loop")))?;
        drop((views, written));
        std::mem::swap(&mut state, &mut next);
    }
    let mut wanted = finals.iter_mut().zip(state.iter()).filter(|(output, _)| !output.0.is_empty());
    wanted.try_for_each(|((output, _), blob)| {
        launch::copy(session, &blob.view().reshape(output.shape())?, output)
    })
}

/// The inputs of a loop, each with the change of layout that gives the view for one step.
struct StepInputs<'v> {
    carries: usize,
    inputs: &'v [View<'v>],
    relayouts: &'v [Relayout],
}

impl StepInputs<'_> {
    /// Returns the views for step number `step`. Each blob of `state` is a flat vector.
    fn at<'s>(&'s self, step: usize, state: &'s [Blob]) -> List<View<'s>> {
        let all = state
            .iter()
            .map(Blob::view)
            .chain(self.inputs[self.carries..].iter().map(View::reborrow));
        all.zip(self.relayouts).map(|(view, relayout)| view.through(relayout, |_| step)).collect()
    }
}

fn for_one_step(input: Input, view: &View) -> Relayout {
    let (own, shape) = (Relayout::identity(view.layout()), view.shape());
    match input {
        Input::Carry => Relayout::identity(&Layout::vector(view.len())).reshaped(shape),
        Input::Row => own.sliding(0, 0, 1, 1).reshaped(&shape.without_axis(0)),
        Input::Constant | Input::Weights => Some(own),
    }
    .expect("strides can express these shapes")
}

/// Makes dense copies of the inputs that gain from it. The CPU then packs a weight once rather than in each step. And
/// the strides of a row, which are part of the plan's key, then do not depend on the number of steps.
fn copies(
    session: &Session,
    body: &Body,
    steps: Steps,
    inputs: &[View],
) -> Result<List<Option<Blob>>> {
    let packs = session.transfers.device.is_none()
        && !matches!(steps, Steps::Forward(1) | Steps::Reversed(1));
    let copy = |(input, view): (&Input, &View)| match input {
        Input::Weights if packs && !view.is_kept_packed() => {
            let mut copy = view.copied(session)?;
            copy.keep_packed(copy.len() > MAX_UNPACKED);
            Ok(Some(copy))
        }
        Input::Row if !view.layout().is_dense() && view.layout().strides()[0] != 0 => {
            view.copied(session).map(Some)
        }
        _ => Ok(None),
    };
    body.inputs.iter().zip(inputs).map(copy).collect()
}

/// Normalises the strides of a dense view. An axis of size 1 may have any stride, which could otherwise change the
/// plan's key from one sequence length to the next.
fn with_plain_strides(view: View) -> View {
    let flat = view.try_reshape(&[view.len()].into()).filter(|_| view.layout().is_dense());
    flat.and_then(|flat| flat.try_reshape(view.shape())).unwrap_or(view)
}
