//! Dtype inference. Scalars, and values made only of scalars, adopt the dtype of their consumers.

use super::{kind::Operation, node::Link};
use crate::{
    base::{DType, Reducer, Result, ensure},
    table::Op,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Typing {
    Fixed(DType),
    /// Adopts the dtype that its consumer asks for, and defaults to this one.
    Loose(DType),
}

use Typing::*;

impl Typing {
    #[inline]
    pub fn dtype(self) -> DType {
        let (Fixed(dtype) | Loose(dtype)) = self;
        dtype
    }

    /// Whether a value of this type has a gradient. Only float arrays do.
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

    /// Returns the common typing of `args`.
    #[inline(always)]
    pub fn of_all(args: &[Link], needs_floats: bool) -> Result<Typing> {
        match args.iter().try_fold(Loose(DType::Bool), |all, arg| all.unify(arg.result))? {
            Loose(_) if needs_floats => Ok(Loose(DType::F64)),
            Fixed(dtype) if needs_floats => {
                dtype.require_float("the operand").map(|()| Fixed(dtype))
            }
            typing => Ok(typing),
        }
    }
}

impl Operation {
    /// Returns the common typing of the operands, and the typing of the result.
    #[inline(always)]
    pub fn infer(self, args: &[Link]) -> Result<[Typing; 2]> {
        let alike = match (self, args) {
            (Operation::Map(Op::Select), [condition, branches @ ..]) => {
                let dtype = condition.result.when_asked(DType::Bool);
                ensure!(dtype == DType::Bool, DType, "the condition is {dtype}, but must be bool");
                branches
            }
            (Operation::Output(index), [call]) => {
                let outputs = &call.applied().expect("only a call has outputs").outputs;
                return Ok([call.result, Fixed(outputs[index as usize].dtype)]);
            }
            (Operation::Mark(_), _) => &args[..1],
            (Operation::Grad, _) => &args[1..],
            _ => args,
        };
        let operands = match Typing::of_all(alike, false)? {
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
            (Operation::Unrounded(dtype), _) => Fixed(dtype),
            _ => operands,
        };
        Ok([operands, result])
    }

    #[inline]
    fn needs_floats(self) -> bool {
        match self {
            Operation::Map(op) => op.needs_floats(),
            _ => matches!(self, Operation::Dot | Operation::Reduce(Reducer::Mean, _)),
        }
    }

    /// Checks that the operation accepts operands of `dtype`.
    #[inline(always)]
    pub fn check(self, dtype: DType) -> Result<()> {
        match self {
            Operation::Map(op) => op.check(dtype),
            _ if self.needs_floats() => dtype.require_float("the operand"),
            _ => Ok(()),
        }
    }
}
