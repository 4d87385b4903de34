//! Launches convolutions, poolings, attention, rotations and quantised products.

use super::Replay;
use crate::{
    base::{Encoding, Pairs, Result, Scoring},
    blob::ViewMut,
    expr::{graph::Operation, plan::calls::Call},
    kernels::{Arg, Attended, Fused, Op, Program, QuantizedCall, Reading},
    memory::Access,
};

impl Replay<'_, '_> {
    pub(super) fn launch_window(
        &self,
        operation: Operation,
        call: &Call,
        program: Program,
        output: &mut ViewMut,
    ) -> Result<()> {
        let epilogue = as_epilogue(program);
        let (first, second) = (self.input(call.operands[0])?, || self.input(call.operands[1]));
        let second = (call.operands.len() > 1).then(second).transpose()?;
        output.write(self.session, call.outputs[0].1, |output| {
            self.session.launch().fused(match (operation, second) {
                (Operation::Convolve(form, window, groups), Some(second)) => {
                    let (groups, factors) = (groups as usize, [first, second]);
                    Fused::Convolve { form, window, groups, factors, epilogue, output }
                }
                (Operation::MaxPoolBackward(window), Some(input)) => {
                    Fused::MaxPoolBackward { window, input, upstream: first, output }
                }
                (Operation::MaxPool(window), _) => {
                    Fused::MaxPool { window, input: first, epilogue, output }
                }
                _ => unreachable!("no other operation has a window"),
            })
        })
    }

    pub(super) fn launch_linear(
        &self,
        encoding: Encoding,
        call: &Call,
        program: Program,
        output: &mut ViewMut,
    ) -> Result<()> {
        let (x, panels) = (self.input(call.operands[0])?, self.input(call.operands[1])?);
        let reading = Reading::Product { x, epilogue: as_epilogue(program) };
        output.write(self.session, call.outputs[0].1, |output| {
            let rows = output.shape()[output.shape().len() - 1];
            let call = QuantizedCall { encoding, panels, rows, reading, output };
            self.session.launch().fused(Fused::Quantized { call })
        })
    }

    pub(super) fn attention(
        &self,
        scoring: Scoring,
        call: &Call,
        mut output: ViewMut,
    ) -> Result<()> {
        let (operands, input) = (&call.operands, |at: usize| self.input(call.operands[at]));
        let (queries, keys, values) = (input(0)?, input(1)?, input(2)?);
        let scores = queries.shape().with_extent(3, keys.shape()[2]);
        let mask = match operands.len() {
            4 | 6 => Some(
                self.view(operands[operands.len() - 1])
                    .broadcast(scores)?
                    .into_input(self.session)?,
            ),
            _ => None,
        };
        let of = Attended { scoring, queries, keys, values, mask };
        let backward = if operands.len() > 4 { Some((input(3)?, input(4)?)) } else { None };
        output.write(self.session, Access::Overwrite, |output| {
            self.session.launch().fused(match backward {
                Some((forward, upstream)) => {
                    Fused::AttentionBackward { of, forward, upstream, output }
                }
                None => Fused::Attention { of, output },
            })
        })
    }

    pub(super) fn rotary(&self, pairs: Pairs, call: &Call, mut output: ViewMut) -> Result<()> {
        let input = |at: usize| self.input(call.operands[at]);
        let (input, turns) = (input(0)?, [input(1)?, input(2)?]);
        output.write(self.session, Access::Overwrite, |output| {
            self.session.launch().fused(Fused::Rotary { pairs, input, turns, output })
        })
    }
}

fn as_epilogue(program: Program) -> Option<Program> {
    let only_copies =
        matches!(program.steps, [it] if it.op() == Op::Copy && it.args() == [Arg::Product]);
    (!only_copies).then_some(program)
}
