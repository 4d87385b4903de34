//! Backpropagation through time. The gradient of a scan is a scan in the other direction, whose state is the gradient
//! of the forward state.
//!
//! Its body is the backward graph of one step. If that graph needs a value that the forward loop can save, it reads a
//! row of the saved output instead of recomputing the value.

use super::{Input, Loop, OpenLoop, Steps, totals::Totals};
use crate::{
    base::{Result, ensure},
    expr::{
        Expr,
        grad::{Backward, Ids, filled, pull_back, rebuild},
        graph::{Argument, Kind, Link},
    },
    memory::List,
};

pub fn reverse_loop<'a>(Loop { body, steps }: &Loop, at: &mut Backward<'_, 'a>) -> Result<()> {
    let (count, reversed) = match *steps {
        Steps::Forward(count) => (count, Steps::Reversed(count)),
        Steps::Reversed(count) => (count, Steps::Forward(count)),
        Steps::While => unreachable!("no gradient passes through a while loop"),
    };
    let (mut open, mut seeds, mut stored) = (OpenLoop::new(), List::new(), Ids::new());
    for (index, result) in body.results.iter().enumerate() {
        let is_carry = index < body.carries;
        if !is_carry {
            stored.insert(result.address(), index);
        }
        let seed = match result.result.carries_gradients() {
            true if is_carry => Some(open.carry(at.upstream(index))),
            true => at.upstream_if_any(index).map(|dy| open.row(dy)),
            false => None,
        };
        seeds.extend(seed.map(|seed| (Expr(result.clone()), seed)));
    }
    let has_history =
        body.placeholders[..body.carries].iter().all(|it| stored.get(it.address()).is_some());
    ensure!(has_history, Shape, "a value of the state has too many axes to be stacked");

    let is_wanted = |&index: &usize| {
        body.placeholders[index].result.carries_gradients()
            && (index < body.carries || at.wants(index))
    };
    let wanted: List<usize> = (0..body.inputs.len()).filter(is_wanted).collect();
    let targets: List<_> =
        wanted.iter().map(|&index| Expr(body.placeholders[index].clone())).collect();
    let of_step = pull_back(&seeds, &targets, &mut List::new())?;
    let zeros = |target: &Expr| filled(0, target.own_dtype(), &target.0.shape);
    let of_step = of_step
        .into_iter()
        .zip(targets.iter())
        .map(|(it, target)| it.unwrap_or_else(|| zeros(target)).0);

    let inputs: List<_> = at.all_inputs().collect();
    let is_given = |node: &Link| {
        matches!(node.kind, Kind::Argument(..)) || stored.get(node.address()).is_some()
    };
    let gradients =
        rebuild(of_step, is_given, |node| match (&node.kind, stored.get(node.address())) {
            (&Kind::Argument(id, Argument::View(index)), _)
                if id == body.id && index >= body.carries =>
            {
                match body.inputs[index] {
                    Input::Row => open.row(inputs[index].clone()).0,
                    _ => inputs[index].0.clone(),
                }
            }
            (_, Some(output)) => open.row(at.output(output)).0,
            _ => node.clone(),
        })?;

    let mut totals = Totals::new(open, count);
    for (&input, gradient) in wanted.iter().zip(gradients) {
        match body.inputs[input] {
            Input::Carry => totals.carry(input, Expr(gradient)),
            Input::Row => totals.stack(input, &gradient),
            Input::Constant | Input::Weights => totals.sum(input, &gradient),
        }
    }
    totals.close(reversed)?.into_iter().for_each(|(input, part)| at.give(input, part));
    Ok(())
}
