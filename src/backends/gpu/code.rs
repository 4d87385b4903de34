//! Encodes an element-wise program as the bytecode that `source/program.cl` runs.

use smallvec::SmallVec;

use crate::{
    base::{DType, Result, Scalar, ensure, error},
    table::{Arg, EvalPass, Op, Program, Step},
};

pub const MAX_STEPS: usize = 32;
pub const MAX_INPUTS: usize = 12;
/// The slot that holds the matrix product in an epilogue. The slots are, in order: the output, the inputs, the product,
/// the steps' results, and the scalars.
pub const PRODUCT: usize = 1 + MAX_INPUTS;
pub const FIRST_RESULT: usize = PRODUCT + 1;
const FIRST_SCALAR: usize = FIRST_RESULT + MAX_STEPS;

#[derive(Clone, Default)]
pub struct Code {
    pub steps: SmallVec<[u64; 16]>,
    pub scalars: SmallVec<[u64; 16]>,
    /// A bit mask of the operands that the program reads.
    pub reads: u64,
    pub uses_f64: bool,
    /// The number of outputs after the first. They occupy the first input slots.
    more_outputs: usize,
}

impl Code {
    pub fn of(program: &Program) -> Result<Code> {
        let mut code = Code::default();
        code.append(program, 0).map(|()| code)
    }

    pub fn of_pass(pass: &EvalPass) -> Result<Code> {
        let mut code = Code { more_outputs: pass.outputs.len() - 1, ..Code::default() };
        code.append(&pass.program, 0).map(|()| code)
    }

    /// Encodes steps without checking the limits, so the caller must know that they fit.
    pub fn from_steps(steps: &[Step], scalars: &[Scalar], product: usize) -> Code {
        let mut code = Code::default();
        code.push(steps, scalars, product);
        code
    }

    /// A program that copies its only input.
    pub fn copy(dtype: DType) -> Code {
        Code::from_steps(&[Step::new(Op::Copy, dtype, &[Arg::Input(0)])], &[], 0)
    }

    /// Appends a program, whose `Arg::Product` reads the slot `product`.
    pub fn append(&mut self, program: &Program, product: usize) -> Result<()> {
        ensure!(
            self.steps.len() + program.steps.len() <= MAX_STEPS
                && self.more_outputs + program.inputs.len() <= MAX_INPUTS,
            Unsupported,
            "the program is larger than this table's `Fusion` allows"
        );
        let lacked = program.steps.iter().map(Step::op).find(|op| op.has_decomposition());
        lacked.map_or(Ok(()), |op| {
            Err(error!(Unsupported, "this device has no opcode `{}`", op.name()))
        })?;
        self.push(program.steps, program.scalars, product);
        Ok(())
    }

    fn push(&mut self, steps: &[Step], scalars: &[Scalar], product: usize) {
        let first_result = FIRST_RESULT + self.steps.len();
        for step in steps {
            let mut bytes = [0; 8];
            for (position, &arg) in step.args().iter().enumerate() {
                let slot = match arg {
                    Arg::Output(index) => usize::from(index),
                    Arg::Input(index) => 1 + self.more_outputs + usize::from(index),
                    Arg::Product => product,
                    Arg::Step(index) => first_result + usize::from(index),
                    Arg::Scalar(index) => {
                        let dtype = step.dtype_of_arg(position);
                        self.scalars.push(value(scalars[usize::from(index)], dtype));
                        FIRST_SCALAR + self.scalars.len() - 1
                    }
                };
                self.reads |= if slot < FIRST_RESULT { 1 << slot } else { 0 };
                // Unused arguments repeat the last real argument, so that none refers to an uninitialised slot.
                bytes[position..4].fill(slot as u8);
            }
            let opcode = Op::ALL.iter().position(|&op| op == step.op()).unwrap_or(Op::ALL.len());
            let target = step.op().result_dtype(step.dtype());
            bytes[4..7].copy_from_slice(&[opcode as u8, step.dtype() as u8, target as u8]);
            self.uses_f64 |= [step.dtype(), target].contains(&DType::F64);
            self.steps.push(u64::from_le_bytes(bytes));
        }
    }
}

/// Encodes a scalar as the 64-bit word that the kernels use for a value of `dtype`.
pub fn value(scalar: Scalar, dtype: DType) -> u64 {
    match scalar.cast(dtype.compute()) {
        Scalar::Bool(x) => x.into(),
        Scalar::Int(x) => x as u64,
        Scalar::UInt(x) => x,
        Scalar::Float(x) if dtype == DType::F64 => x.to_bits(),
        Scalar::Float(x) => (x as f32).to_bits().into(),
    }
}

pub fn float(x: f64, dtype: DType) -> u64 {
    value(Scalar::Float(x), dtype)
}
