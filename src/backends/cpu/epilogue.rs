//! The element-wise work that follows a product or a convolution.
//!
//! It mostly starts by adding a bias or a shortcut, and then applying a ReLU or a clamp. Kernels apply that *prefix* to sums
//! that are still in their registers. The rest runs as a program over a block of sums while that is in the cache.

use std::ops::Range;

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
    Clamp([T; 2]),
}

pub struct Epilogue {
    isa: Isa,
    /// The numbers of the inputs that the prefix adds, in order.
    addends: ArrayVec<usize, 2>,
    activation: Activation<f64>,
    /// With the numbers of the inputs that it reads.
    rest: Option<(Compiled, List<usize>)>,
}

impl Epilogue {
    /// Reserves the scratch for the rest. A kernel that applies a prefix gives the dtype of its `sums`. `input` gives any
    /// block of an input, as it will lie beside the sums.
    pub fn new<'g>(
        isa: Isa,
        program: Option<Program>,
        sums: Option<DType>,
        input: impl Fn(usize) -> Grid<'g>,
    ) -> Result<Epilogue> {
        let mut epilogue = Epilogue {
            isa,
            addends: ArrayVec::new(),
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
            let can_add = |at: u16| {
                let grid = input(at.into());
                grid.dtype() == step.dtype() && grid.has_dense_rows() && grid.start().is_some()
            };
            match (step.op(), step.args()) {
                (Op::Add, &[x, Arg::Input(at)] | &[Arg::Input(at), x])
                    if x == value && !epilogue.addends.is_full() && can_add(at) =>
                {
                    epilogue.addends.push(at.into())
                }
                (Op::Relu, &[x]) if x == value => epilogue.activation = Activation::Relu,
                (Op::Clamp, &[x, Arg::Scalar(low), Arg::Scalar(high)]) if x == value => {
                    epilogue.activation = Activation::Clamp(
                        [low, high].map(|at| scalars[usize::from(at)].cast(step.dtype()).to_f64()),
                    )
                }
                _ => break,
            }
            (taken, value) = (taken + 1, Arg::Step(taken as u16));
        }
        epilogue.rest = (taken < steps.len()).then(|| compile_rest(isa, program, taken));
        epilogue.rest.iter().try_for_each(|(rest, _)| rest.reserve())?;
        Ok(epilogue)
    }

    /// For the block of sums whose inputs `part` gives.
    pub fn prefix<'g>(&self, part: impl Fn(usize) -> Grid<'g>) -> Prefix<'g> {
        Prefix {
            addends: [0, 1].map(|at| self.addends.get(at).map(|&input| part(input))),
            activation: self.activation,
        }
    }

    /// Each thread needs its own.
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

/// The prefix of an epilogue, for one block of sums.
#[derive(Clone, Copy)]
pub struct Prefix<'a> {
    /// Each has the size of the sums and dense rows.
    addends: [Option<Grid<'a>>; 2],
    activation: Activation<f64>,
}

impl Prefix<'_> {
    pub const NONE: Prefix<'static> =
        Prefix { addends: [None; 2], activation: Activation::Identity };

    /// Only the last slab of a product gets the prefix.
    #[inline]
    pub fn only_if(&self, is_last: bool) -> &Self {
        if is_last { self } else { &Prefix::NONE }
    }

    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Prefix { addends: self.addends.map(|it| it.map(|it| it.rows(rows.clone()))), ..*self }
    }

    #[inline]
    pub fn columns(&self, columns: Range<usize>) -> Self {
        Prefix { addends: self.addends.map(|it| it.map(|it| it.columns(columns.clone()))), ..*self }
    }

    /// Panics unless the addends are `T`s of this size.
    #[inline]
    pub fn raw<T: Real>(&self, size: [usize; 2]) -> RawPrefix<T> {
        let mut raw = RawPrefix::NONE;
        for grid in self.addends.iter().flatten() {
            assert!(grid.size() == size && grid.has_rows_of::<T>());
            raw.addends[raw.count] = (grid.address().cast_const().cast(), grid.strides()[0]);
            raw.count += 1;
        }
        raw.activation = match self.activation {
            Activation::Identity => Activation::Identity,
            Activation::Relu => Activation::Relu,
            Activation::Clamp(bounds) => Activation::Clamp(bounds.map(T::of)),
        };
        raw
    }

    /// For a kernel that has stored its sums without it.
    #[inline]
    pub fn apply<T: Real>(&self, isa: Isa, sums: GridMut) {
        if self.addends[0].is_some() || self.activation != Activation::Identity {
            self.apply_by_rows::<T>(isa, sums);
        }
    }

    fn apply_by_rows<T: Real>(&self, isa: Isa, mut sums: GridMut) {
        let (zero, activation) = (T::default(), self.raw::<T>(sums.size()).activation);
        vectorize_plainly!(
            isa,
            for row in 0..sums.size()[0] {
                let sums = sums.row::<T>(row);
                for addend in self.addends.iter().flatten() {
                    sums.iter_mut()
                        .zip(addend.row::<T>(row))
                        .for_each(|(sum, &addend)| *sum += addend);
                }
                match activation {
                    Activation::Identity => {}
                    Activation::Relu => {
                        sums.iter_mut().for_each(|x| *x = if *x < zero { zero } else { *x })
                    }
                    Activation::Clamp([low, high]) => {
                        for x in sums {
                            let is_nan = |x: T| x.partial_cmp(&x).is_none();
                            let raised = if (*x > low) | is_nan(*x) { *x } else { low };
                            *x = if (raised < high) | is_nan(raised) { raised } else { high };
                        }
                    }
                }
            }
        )
    }
}

/// A prefix as an inner loop takes it.
#[derive(Clone, Copy)]
pub struct RawPrefix<T> {
    /// The start and the row stride of each.
    addends: [(*const T, isize); 2],
    count: usize,
    pub activation: Activation<T>,
}

impl<T> RawPrefix<T> {
    pub const NONE: Self = RawPrefix {
        addends: [(std::ptr::null(), 0); 2],
        count: 0,
        activation: Activation::Identity,
    };

    /// Whether an addend has more than one row, unlike a bias.
    #[inline(always)]
    pub fn has_shortcut(&self) -> bool {
        self.addends[0].1 | self.addends[1].1 != 0
    }

    /// The start of each addend at this row and column, and its row stride.
    #[inline(always)]
    pub fn addends_at(&self, [row, column]: [usize; 2]) -> impl Iterator<Item = (*const T, isize)> {
        self.addends.iter().take(self.count).map(move |&(start, stride)| {
            (start.wrapping_offset(row as isize * stride).wrapping_add(column), stride)
        })
    }

    /// The same prefix for the sums from this row and column on.
    #[inline(always)]
    pub fn at(mut self, [row, column]: [usize; 2]) -> Self {
        self.addends.iter_mut().for_each(|(start, stride)| {
            *start = start.wrapping_offset(row as isize * *stride).wrapping_add(column)
        });
        self
    }
}
