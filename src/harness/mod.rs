//! The differential test harness: runs the same call on two kernel tables and compares their outputs.

mod operand;

use std::{fmt::Display, ops::RangeInclusive};

use operand::{Dice, Operand};
pub use operand::{Placement, Values};

use crate::{
    base::{Convert, DType, Result, Scalar, Shape, ensure, error, with_element},
    blob::{Blob, View, ViewMut},
    context::{Context, Device},
};

/// Lengths just below, at and just above the widths of vectors, tiles and blocks.
pub const BORDERS: [usize; 27] = [
    1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 129, 255, 257,
    511, 513, 1025,
];

/// The maximum number of failures that the final error lists.
const LISTED: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    /// Equal values. Any NaN equals any other, and -0 equals 0.
    Exact,
    /// Equal within a few rounding errors, relative to the larger of the result's magnitude and 1.
    Close,
}

pub struct Harness {
    pub dice: Dice,
    device: Device,
    /// The context of the table under test, then the context of `reference`.
    contexts: [Context; 2],
    /// `[part, parts]`: only the cases with `number % parts == part` run.
    part: [usize; 2],
    drawn: usize,
    cases: usize,
    failures: Vec<String>,
}

impl Harness {
    pub fn new(device: &Device, part: [usize; 2]) -> Result<Harness> {
        let open = |device| Context::builder(device).seed(0x0123_4567_89ab_cdef).build();
        let contexts = [open(device.clone())?, open("reference".parse()?)?];
        Ok(Harness {
            dice: Dice(1),
            device: device.clone(),
            contexts,
            part,
            drawn: 0,
            cases: 0,
            failures: Vec::new(),
        })
    }

    /// Returns `count` random shapes with sizes from `BORDERS`, a few shapes large enough to use several threads, and
    /// an empty shape.
    pub fn shapes(&mut self, count: usize, ranks: RangeInclusive<usize>) -> Vec<Shape> {
        let small = (0..count).map(|_| self.dice.shape(ranks.clone(), &BORDERS));
        small.chain([[3000, 10], [130, 259], [2, 9001], [0, 4]].map(Shape::from)).collect()
    }

    pub fn input(&mut self, shape: impl Into<Shape>, dtype: DType, values: Values) -> Operand {
        self.placed_anyhow(shape.into(), dtype, values, 7)
    }

    pub fn output(&mut self, shape: impl Into<Shape>, dtype: DType, values: Values) -> Operand {
        self.placed_anyhow(shape.into(), dtype, values, 6)
    }

    pub fn placed(
        &mut self,
        shape: impl Into<Shape>,
        dtype: DType,
        values: Values,
        placement: Placement,
    ) -> Operand {
        Operand::new(&mut self.dice, shape.into(), dtype, values, placement)
    }

    fn placed_anyhow(
        &mut self,
        shape: Shape,
        dtype: DType,
        values: Values,
        choices: usize,
    ) -> Operand {
        use Placement::*;
        let axis = self.dice.below(shape.len().max(1));
        let placement = self.dice.pick(
            &[Dense, Dense, Dense, Transposed, Padded, Scrambled(axis), Repeated(axis)][..choices],
        );
        self.placed(shape, dtype, values, placement)
    }

    pub fn case<const I: usize, const O: usize>(
        &mut self,
        name: impl Display,
        wanted: Match,
        inputs: [&Operand; I],
        outputs: [&Operand; O],
        call: impl Fn(&[View; I], &mut [ViewMut; O]) -> Result<()>,
    ) {
        self.run(&name, wanted, &inputs, &outputs, &|inputs, outputs| {
            call(
                inputs.try_into().expect("one view for each input"),
                outputs.try_into().expect("one view for each output"),
            )
        });
    }

    fn run(
        &mut self,
        name: &dyn Display,
        wanted: Match,
        inputs: &[&Operand],
        outputs: &[&Operand],
        call: Call,
    ) {
        self.drawn += 1;
        if self.drawn % self.part[1] != self.part[0] {
            return;
        }
        let [tested, reference] = &mut self.contexts;
        let mut outcome = || {
            let mut copies = || {
                reference.run(|| {
                    outputs.iter().map(|output| output.blob.to_blob()).collect::<Result<Vec<_>>>()
                })
            };
            let (mut got, mut expected) = (copies()?, copies()?);
            let outcomes = [(&mut *reference, &mut expected), (&mut *tested, &mut got)].map(
                |(context, copies)| {
                    let inputs =
                        inputs.iter().map(|input| input.view()).collect::<Result<Vec<_>>>()?;
                    let places =
                        outputs.iter().zip(copies).map(|(output, copy)| output.place_in(copy));
                    context.run(|| call(&inputs, &mut places.collect::<Result<Vec<_>>>()?))
                },
            );
            outcomes.into_iter().collect::<Result<()>>()?;
            tested.run(|| {
                got.iter()
                    .zip(&expected)
                    .try_for_each(|(got, expected)| compare(wanted, got, expected))
            })
        };
        self.cases += 1;
        if let Err(error) = outcome() {
            let operands: Vec<String> =
                inputs.iter().chain(outputs).map(ToString::to_string).collect();
            self.failures.push(format!("{name} on [{}]: {error}", operands.join("; ")));
        }
    }

    pub fn verdict(self) -> Result<usize> {
        let Harness { device, cases, failures, .. } = self;
        let (failed, listed) =
            (failures.len(), failures[..failures.len().min(LISTED)].join("\n  "));
        ensure!(
            failed == 0,
            Device,
            "conformance: {device} fails {failed} of {cases} cases, among them:\n  {listed}"
        );
        Ok(cases)
    }
}

type Call<'a> = &'a dyn Fn(&[View], &mut [ViewMut]) -> Result<()>;

/// Compares the whole blobs, so that a write outside the output view is detected too.
fn compare(wanted: Match, got: &Blob, expected: &Blob) -> Result<()> {
    let tolerance = match (wanted, got.dtype()) {
        (Match::Close, DType::F16) => 1e-3,
        (Match::Close, DType::BF16) => 8e-3,
        (Match::Close, DType::F32) => 4e-6,
        (Match::Close, DType::F64) => 1e-14,
        _ => 0.0,
    };
    let agree = |x: Scalar, y: Scalar| match (x, y) {
        (Scalar::Float(x), Scalar::Float(y)) if y.is_finite() => {
            (x - y).abs() <= tolerance * y.abs().max(1.0)
        }
        _ => x == y || x.to_f64().is_nan() && y.to_f64().is_nan(),
    };
    let mut pairs = scalars(got)?.into_iter().zip(scalars(expected)?).enumerate();
    pairs.find(|&(_, (x, y))| !agree(x, y)).map_or(Ok(()), |(index, (x, y))| {
        Err(error!(
            Device,
            "element {index} of the output's buffer is {x}, but reference gives {y}"
        ))
    })
}

fn scalars(blob: &Blob) -> Result<Vec<Scalar>> {
    with_element!(blob.dtype(), T => Ok(blob.as_slice::<T>()?.iter().map(|element| element.to_scalar()).collect()))
}
