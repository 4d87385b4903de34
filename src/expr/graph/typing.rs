//! Dtypes. Scalars, and what is made of scalars alone, take theirs from their users.

use super::kind::Operation;
use crate::{
    base::{Combine, DType, Result, ensure},
    kernels::{Op, Routine},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Typing {
    Fixed(DType),
    /// Takes the dtype that is asked of it, or else this one.
    Loose(DType),
}

use Typing::*;

impl Typing {
    #[inline]
    pub fn dtype(self) -> DType {
        let (Fixed(dtype) | Loose(dtype)) = self;
        dtype
    }

    /// Only an array of floats has a gradient.
    pub fn carries_gradients(self) -> bool {
        matches!(self, Fixed(dtype) if dtype.is_float())
    }

    pub fn when_asked(self, dtype: DType) -> DType {
        if let Fixed(own) = self { own } else { dtype }
    }

    #[inline]
    pub fn unify(self, other: Typing) -> Result<Typing> {
        Ok(match (self, other) {
            (Fixed(a), Fixed(b)) => {
                ensure!(
                    a == b,
                    DType,
                    "the operands are {a} and {b}, but must have one dtype: use `cast`"
                );
                self
            }
            (Fixed(_), Loose(_))
            | (Loose(DType::F64), Loose(_))
            | (Loose(_), Loose(DType::Bool)) => self,
            _ => other,
        })
    }
}

impl Operation {
    /// What operands of these typings have in common, then the typing of the result.
    #[inline(always)]
    pub fn infer(self, args: &[Typing]) -> Result<[Typing; 2]> {
        let alike = match (self, args) {
            (Operation::Map(Op::Select), [condition, branches @ ..]) => {
                let dtype = condition.when_asked(DType::Bool);
                ensure!(dtype == DType::Bool, DType, "the condition is {dtype}, but must be bool");
                branches
            }
            (Operation::SoftmaxGrad(_) | Operation::CrossEntropy(_), _) => &args[..1],
            (Operation::Gather(..) | Operation::Mark(_), _) => &args[..1],
            (Operation::Attention(_) | Operation::AttentionBackward(_), _) => &args[..1],
            (Operation::Rotary(_) | Operation::Linear(_), _) => &args[..1],
            (Operation::Dequantize(..), _) => &[Fixed(DType::F32)],
            (Operation::Grad, _) => &args[1..],
            (Operation::Scatter(..) | Operation::Routine(Routine::ScatterAlong(_), _), _) => {
                &args[..2]
            }
            (Operation::Routine(..), _) => &args[..1],
            _ => args,
        };
        let operands = match alike[1..].iter().copied().try_fold(alike[0], Typing::unify)? {
            Loose(_) if self.needs_floats() => Loose(DType::F64),
            Fixed(dtype) => self.check(dtype).map(|()| Fixed(dtype))?,
            loose => loose,
        };
        let result = match (self, operands) {
            (Operation::Map(op), _) if op.is_test() || matches!(op, Op::Cast(_)) => {
                Fixed(op.result_dtype(operands.dtype()))
            }
            (Operation::Reduce(reducer, _), Loose(dtype)) if !reducer.gives_position() => {
                Loose(reducer.result_dtype(dtype))
            }
            (Operation::Reduce(reducer, _), _) => Fixed(reducer.result_dtype(operands.dtype())),
            (Operation::TopK(_) | Operation::CheckIndices(_), _) => Fixed(DType::I64),
            (Operation::Routine(Routine::ArgSort(_) | Routine::Search(_), _), _) => {
                Fixed(DType::I64)
            }
            (Operation::Routine(Routine::OneHot(dtype), _) | Operation::Unrounded(dtype), _) => {
                Fixed(dtype)
            }
            _ => operands,
        };
        Ok([operands, result])
    }

    /// Checks that it takes operands of `dtype`.
    #[inline(always)]
    pub fn check(self, dtype: DType) -> Result<()> {
        match self {
            Operation::Map(op) => op.check(dtype),
            _ if self.needs_floats() => dtype.require_float("the operand"),
            Operation::Scatter(Combine::Add, ..)
            | Operation::Routine(Routine::ScatterAlong(Combine::Add), _) => Op::Add.check(dtype),
            _ => Ok(()),
        }
    }
}
