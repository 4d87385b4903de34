//! Reductions. A long reduction is split into segments, whose partial results are then reduced in turn.

use smallvec::smallvec;

use super::{
    Gpu,
    axes::{Axes, Axis, Operand, Operands},
    catalogue::REDUCE,
    code::{self, Code},
    launch::Launch,
    teams::Teams,
};
use crate::{
    base::{DType, Reducer, Result},
    expr::op::SumSquares,
    table::ReduceCall,
};

/// This many work-groups keep a large device busy. It is a constant rather than a device query, so that the bits of a
/// result depend only on the shape.
const ENOUGH_GROUPS: usize = 2048;

/// A scale so large that no sum of values divided by it can overflow.
const UNIT: f64 = 2.0 * (1u64 << 63) as f64;

pub fn reduce(gpu: &Gpu, squares: Option<SumSquares>, call: ReduceCall) -> Result<()> {
    let ReduceCall { reducer, program, shape, axes, output } = call;
    let operands = Operand::all(&output, program.inputs)?;
    Fold { squares, ..Fold::new(reducer, program.dtype()) }.run(
        gpu,
        &Code::of(&program)?,
        &operands,
        shape,
        axes,
    )
}

#[derive(Clone, Copy)]
pub struct Fold {
    reducer: Reducer,
    /// Present for a sum of squares.
    squares: Option<SumSquares>,
    /// The compute dtype of the values being reduced.
    dtype: DType,
    /// If the operand holds the partial results of segments, the number of original values behind each result.
    joined: Option<usize>,
}

impl Fold {
    pub fn new(reducer: Reducer, dtype: DType) -> Fold {
        Fold { reducer, squares: None, dtype: dtype.compute(), joined: None }
    }

    /// Reduces the values of `code` along `axes`, into the first operand.
    pub fn run(
        self,
        gpu: &Gpu,
        code: &Code,
        operands: &[Operand],
        shape: &[usize],
        axes: &[usize],
    ) -> Result<()> {
        let varying_axes =
            |&index: &usize| operands[index].strides.iter().filter(|&&stride| stride != 0).count();
        let leader = (1..operands.len()).max_by_key(varying_axes).unwrap_or(0);
        let [kept, reduced] = [false, true].map(|is_reduced| {
            let chosen = (0..shape.len()).filter(|axis| axes.contains(axis) == is_reduced);
            Axes::following(operands, leader, shape, chosen)
        });
        let along = reduced.distance(leader) <= kept.distance(leader);
        self.pass(gpu, code, operands, [kept, reduced], along)
    }

    fn pass(
        self,
        gpu: &Gpu,
        code: &Code,
        operands: &[Operand],
        [kept, mut reduced]: [Axes; 2],
        along: bool,
    ) -> Result<()> {
        let count = self.joined.unwrap_or(reduced.count());
        let columns = reduced.pop(operands.len());
        let quads = reduced.count() * columns.extent.div_ceil(4);
        let teams = Teams::new(kept.count(), quads, along);
        let is_busy = teams.groups().saturating_mul(quads / (64 * teams.span)) >= ENOUGH_GROUPS;
        let segment = teams.span * if is_busy || teams.groups() >= ENOUGH_GROUPS { 64 } else { 8 };
        let segments = quads.div_ceil(segment).max(1);
        let mut sets = [kept, reduced, columns.into()];
        let (divisor, unit) = match self.squares {
            Some(squares) => (squares.divisor, SumSquares::rescaling(self.dtype)),
            None => (count as f64, UNIT),
        };
        let launch = |operands: &[Operand], sets: &[Axes]| {
            teams
                .set(Launch::new(&REDUCE, operands, sets).program(code, 0).quads())
                .constant("REDUCER", self.reducer as u64)
                .constant("FOLDED", self.dtype as u64)
                .constant("JOINS_SEGMENTS", self.joined.is_some())
                .value("IDENTITY", self.identity())
                .constant("SUMS_SQUARES", self.squares.is_some())
                .constant("TAKES_ROOT", self.squares.is_some_and(|it| it.takes_root))
                .value("LEAST_SUM", code::float(SumSquares::least_sum(self.dtype), self.dtype))
                .value("DIVISOR", code::float(divisor, self.dtype))
                .value("UNIT", code::float(unit, self.dtype))
                .value("PER_UNIT", code::float(1.0 / unit, self.dtype))
                .count("SEGMENTS", segments)
                .count("SEGMENT_QUADS", segment)
                .run(gpu, teams.groups() * segments)
        };
        if segments == 1 {
            return launch(operands, &sets);
        }

        // A segment's partial result may consist of two or three numbers: see `source/reduce.cl`.
        let dtype = if self.reducer.gives_position() { DType::U64 } else { self.dtype };
        let is_pair = self.reducer.gives_position() || self.reducer == Reducer::Mean;
        let width = if self.squares.is_some() { 3 } else { 1 + usize::from(is_pair) };
        let scratch = gpu.scratch((teams.items * segments).saturating_mul(width), dtype)?;
        let totals = Operand::dense(&scratch, dtype, &[]);
        let (mut items, mut stride) = (sets[0].clone(), (segments * width) as isize);
        for (now, next) in sets[0].0.iter_mut().zip(&mut items.0).rev() {
            next.strides = smallvec![now.strides[0], stride];
            now.strides[0] = stride;
            stride *= now.extent as isize;
        }
        let mut into_totals = Operands::from(operands);
        into_totals[0] = totals.clone();
        launch(&into_totals, &sets)?;
        let each = Axis { extent: segments, strides: smallvec![0, width as isize] };
        let operands = [operands[0].clone(), totals];
        Fold { joined: Some(count), ..self }.pass(
            gpu,
            &Code::copy(dtype),
            &operands,
            [items, each.into()],
            true,
        )
    }

    fn identity(self) -> u64 {
        let identity = match self.reducer {
            Reducer::Prod => 1.0,
            Reducer::Max if self.dtype != DType::Bool => f64::NEG_INFINITY,
            Reducer::Min => f64::INFINITY,
            _ => 0.0,
        };
        code::float(identity, self.dtype)
    }
}
