//! Epilogues: the element-wise operations that are fused into a matrix product or a convolution.
//!
//! An epilogue usually starts with plain arithmetic, such as a bias, a batch norm or a residual connection, followed by
//! a ReLU or a clamp. Kernels apply that *prefix* while the sums are still in registers. The *rest* runs as a program
//! over a block of sums while the block is in the cache.

use arrayvec::ArrayVec;

use super::{
    eval::{Compiled, Machine},
    memory::{Grid, GridMut, convert},
    simd::{Isa, Real, vectorize_plainly},
};
use crate::{
    base::{DType, Result},
    memory::List,
    table::{Arg, Op, Program, Step},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Activation<T> {
    Identity,
    Relu,
    /// Neither bound is NaN.
    Clamp([T; 2]),
}

/// How a prefix combines the sums with one of its operands.
#[derive(Clone, Copy, PartialEq)]
pub enum Combine {
    Add,
    Subtract,
    Multiply,
}

/// Enough for a bias, a batch norm and a residual connection.
const MOST_OPERANDS: usize = 5;

/// The operands of a prefix for one block of sums. Each has the block's size and dense rows.
pub type Operands<'a> = ArrayVec<(Combine, Grid<'a>), MOST_OPERANDS>;

pub struct Epilogue {
    isa: Isa,
    /// The indices of the inputs that the prefix reads, in order.
    operands: ArrayVec<(Combine, usize), MOST_OPERANDS>,
    activation: Activation<f64>,
    /// The program for the rest, with the indices of the inputs that it reads.
    rest: Option<(Compiled, List<usize>)>,
}

impl Epilogue {
    /// Splits `program` into a prefix and the rest, and reserves the scratch for the rest. A kernel that can apply a
    /// prefix passes the dtype of its sums as `sums`. `input` returns any block of an input, oriented like the sums.
    pub fn new<'g>(
        isa: Isa,
        program: Option<Program>,
        sums: Option<DType>,
        input: impl Fn(usize) -> Grid<'g>,
    ) -> Result<Epilogue> {
        let mut epilogue = Epilogue {
            isa,
            operands: ArrayVec::new(),
            activation: Activation::Identity,
            rest: None,
        };
        let Some(program @ Program { steps, scalars, .. }) = program else { return Ok(epilogue) };
        let (mut taken, mut value) = (0, Arg::Product);
        while let [step, later @ ..] = &steps[taken..]
            && Some(step.dtype()) == sums
            && epilogue.activation == Activation::Identity
            && later.iter().all(|it| !it.args().contains(&value))
        {
            let mut combine = |operands: &[(Combine, u16)]| {
                let suits = |&(_, at): &(Combine, u16)| {
                    let grid = input(at.into());
                    grid.dtype() == step.dtype() && grid.has_dense_rows() && grid.start().is_some()
                };
                let fits = operands.len() <= epilogue.operands.remaining_capacity()
                    && operands.iter().all(suits);
                if fits {
                    epilogue.operands.extend(operands.iter().map(|&(how, at)| (how, at.into())));
                }
                fits
            };
            let is_taken = match (step.op(), step.args()) {
                (Op::Add, &[x, Arg::Input(y)] | &[Arg::Input(y), x]) if x == value => {
                    combine(&[(Combine::Add, y)])
                }
                (Op::Sub, &[x, Arg::Input(y)]) if x == value => combine(&[(Combine::Subtract, y)]),
                (Op::Mul, &[x, Arg::Input(y)] | &[Arg::Input(y), x]) if x == value => {
                    combine(&[(Combine::Multiply, y)])
                }
                (
                    Op::MulAdd,
                    &[x, Arg::Input(y), Arg::Input(z)] | &[Arg::Input(y), x, Arg::Input(z)],
                ) if x == value => combine(&[(Combine::Multiply, y), (Combine::Add, z)]),
                (Op::Relu, &[x]) if x == value => {
                    epilogue.activation = Activation::Relu;
                    true
                }
                (Op::Clamp, &[x, Arg::Scalar(low), Arg::Scalar(high)]) if x == value => {
                    let bounds =
                        [low, high].map(|at| scalars[usize::from(at)].cast(step.dtype()).to_f64());
                    let are_numbers = !bounds.iter().any(|bound| bound.is_nan());
                    if are_numbers {
                        epilogue.activation = Activation::Clamp(bounds);
                    }
                    are_numbers
                }
                _ => false,
            };
            if !is_taken {
                break;
            }
            (taken, value) = (taken + 1, Arg::Step(taken as u16));
        }
        epilogue.rest = (taken < steps.len()).then(|| compile_rest(isa, program, taken));
        epilogue.rest.iter().try_for_each(|(rest, _)| rest.reserve())?;
        Ok(epilogue)
    }

    /// The prefix's operands for one block of sums. `part` returns that block of each input.
    pub fn operands<'g>(&self, part: impl Fn(usize) -> Grid<'g>) -> Operands<'g> {
        self.operands.iter().map(|&(how, at)| (how, part(at))).collect()
    }

    pub fn prefix<'g>(&self, operands: &'g Operands<'g>) -> Prefix<'g> {
        Prefix { operands, corner: [0; 2], activation: self.activation }
    }

    /// An interpreter for the rest. Each thread needs its own.
    pub fn rest(&self) -> Rest<'_> {
        Rest {
            isa: self.isa,
            machine: self.rest.as_ref().map(|(rest, inputs)| (Machine::new(rest), &inputs[..])),
        }
    }
}

/// The program without its first `taken` steps, and without the inputs that only the dropped steps read.
fn compile_rest(isa: Isa, program: Program, taken: usize) -> (Compiled, List<usize>) {
    if taken == 0 {
        return (Compiled::new(isa, &program), (0..program.inputs.len()).collect());
    }
    let rest = Program { steps: &program.steps[taken..], ..program };
    let numbers: List<usize> =
        (0..rest.inputs.len()).filter(|&at| rest.uses(Arg::Input(at as u16))).collect();
    let renumbered = |arg| match arg {
        Arg::Step(at) => at.checked_sub(taken as u16).map_or(Arg::Product, Arg::Step),
        Arg::Input(at) => Arg::Input(numbers.partition_point(|&it| it < at.into()) as u16),
        other => other,
    };
    let steps: List<Step> = rest.steps.iter().map(|it| it.with_args(renumbered)).collect();
    let inputs: List<_> = numbers
        .iter()
        .map(|&at| &rest.inputs[at])
        .map(|it| it.picked(0, 0, 1, it.shape()[0]))
        .collect();
    (Compiled::new(isa, &Program { steps: &steps, inputs: &inputs, ..rest }), numbers)
}

/// What is left of an epilogue after its prefix.
pub struct Rest<'a> {
    isa: Isa,
    machine: Option<(Machine<'a>, &'a [usize])>,
}

impl Rest<'_> {
    /// Sets `output` from `sums`. If `sums` is `None`, the sums are already in `output`.
    /// `part` gives the same block of each input.
    #[inline]
    pub fn run<'g>(
        &mut self,
        part: impl Fn(usize) -> Grid<'g>,
        sums: Option<Grid>,
        output: GridMut,
    ) {
        match (&mut self.machine, sums) {
            (Some((machine, inputs)), _) => {
                machine.run(inputs.iter().map(|&at| part(at)), sums, &mut [output])
            }
            (None, Some(sums)) => convert(self.isa, sums, output),
            (None, None) => {}
        }
    }
}

/// The prefix of an epilogue, for some sums of one block. `T` is the type of the clamp's bounds.
#[derive(Clone, Copy)]
pub struct Prefix<'a, T = f64> {
    operands: &'a [(Combine, Grid<'a>)],
    /// The row and the column, within the operands, that belong to the first sum.
    corner: [usize; 2],
    pub activation: Activation<T>,
}

impl<'a, T> Prefix<'a, T> {
    pub const NONE: Self =
        Prefix { operands: &[], corner: [0; 2], activation: Activation::Identity };

    /// The same prefix for the sums from this row and column on.
    #[inline(always)]
    pub fn at(self, [row, column]: [usize; 2]) -> Self {
        Prefix { corner: [self.corner[0] + row, self.corner[1] + column], ..self }
    }

    /// Each operand's address at this row and column, and its row stride. [`Prefix::checked`] verifies the operands'
    /// bounds.
    #[inline(always)]
    pub fn operands_at(
        &self,
        [row, column]: [usize; 2],
    ) -> impl Iterator<Item = (Combine, (*const T, isize))> {
        let [row, column] = [self.corner[0] + row, self.corner[1] + column];
        self.operands.iter().map(move |&(how, grid)| {
            let (start, stride) = (grid.address().cast_const().cast::<T>(), grid.strides()[0]);
            (how, (start.wrapping_offset(row as isize * stride).wrapping_add(column), stride))
        })
    }

    #[inline(always)]
    pub fn has_operands(&self) -> bool {
        !self.operands.is_empty()
    }
}

impl<'a> Prefix<'a> {
    /// This prefix if `is_last`, and otherwise none. Only the last K block of a product applies the prefix.
    #[inline]
    pub fn only_if(&self, is_last: bool) -> &Self {
        if is_last { self } else { &Prefix::NONE }
    }

    /// Converts the prefix for use in a micro-kernel. Panics unless the operands have dense rows of `T` and cover sums
    /// of this size.
    #[inline]
    pub fn checked<T: Real>(&self, size: [usize; 2]) -> Prefix<'a, T> {
        for (_, grid) in self.operands {
            assert!(
                (0..2).all(|it| self.corner[it] + size[it] <= grid.size()[it])
                    && grid.has_rows_of::<T>()
            );
        }
        let activation = match self.activation {
            Activation::Identity => Activation::Identity,
            Activation::Relu => Activation::Relu,
            Activation::Clamp(bounds) => Activation::Clamp(bounds.map(T::of)),
        };
        Prefix { operands: self.operands, corner: self.corner, activation }
    }

    /// Applies the prefix to sums in memory, for a kernel that could not apply it in registers.
    #[inline]
    pub fn apply<T: Real>(&self, isa: Isa, sums: GridMut) {
        if self.has_operands() || self.activation != Activation::Identity {
            self.apply_by_rows::<T>(isa, sums);
        }
    }

    fn apply_by_rows<T: Real>(&self, isa: Isa, mut sums: GridMut) {
        let (zero, activation) = (T::default(), self.checked::<T>(sums.size()).activation);
        vectorize_plainly!(
            isa,
            for row in 0..sums.size()[0] {
                let sums = sums.row::<T>(row);
                for (how, operand) in self.operands {
                    let pairs = sums
                        .iter_mut()
                        .zip(&operand.row::<T>(self.corner[0] + row)[self.corner[1]..]);
                    match how {
                        Combine::Add => pairs.for_each(|(x, &y)| *x += y),
                        Combine::Subtract => pairs.for_each(|(x, &y)| *x -= y),
                        Combine::Multiply => pairs.for_each(|(x, &y)| *x *= y),
                    }
                }
                match activation {
                    Activation::Identity => {}
                    Activation::Relu => {
                        sums.iter_mut().for_each(|x| *x = if *x < zero { zero } else { *x })
                    }
                    Activation::Clamp([low, high]) => {
                        for x in sums {
                            let raised = if *x <= low { low } else { *x };
                            *x = if raised >= high { high } else { raised };
                        }
                    }
                }
            }
        )
    }
}
