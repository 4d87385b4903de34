//! Arrays that follow from the positions of their elements.
//!
//! They have kernels only as results. Otherwise they are decomposed, and so fuse with what reads them.

use super::{first, one};
use crate::{
    base::{Bounds, DType, Result, Shape},
    expr::{
        Expr, assign,
        compose::{position_dtype, positions},
        eye,
        graph::Definition,
    },
    harness::{Harness, Match, Values},
    memory::Few,
    table::{Indices, Primitive, Spec, Traits, exactly},
};

/// Its one input, a stack of matrices, with zeros on one side of a diagonal.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Triangle {
    /// The last diagonal that is kept, counted to the right of the main one.
    pub offset: isize,
    /// Whether the upper side is kept, or the lower.
    pub keeps_upper: bool,
}

impl Primitive for Triangle {
    fn name(&self) -> &'static str {
        if self.keeps_upper { "triu" } else { "tril" }
    }

    fn traits(&self) -> Traits {
        Traits { prefers_to_fuse: true, ..Traits::MOVES }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x] = exactly(inputs)?;
        x.shape.axis(-2)?;
        Ok([x.clone()].into())
    }
}

impl Definition for Triangle {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [x] = first(inputs);
        let [diagonal, columns] = diagonal_and_columns(&x.0.shape, self.offset)?;
        one(if self.keeps_upper { columns.ge(diagonal) } else { columns.le(diagonal) }
            .select(x, false))
    }
}

/// A matrix with ones on its diagonal. It has no input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Eye {
    /// The rows and the columns.
    pub size: [usize; 2],
    /// Any dtype.
    pub dtype: DType,
}

impl Primitive for Eye {
    fn name(&self) -> &'static str {
        "eye"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 0, prefers_to_fuse: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [] = exactly(inputs)?;
        Ok([Spec { shape: self.size.into(), dtype: self.dtype }].into())
    }
}

impl Definition for Eye {
    fn decompose<'a>(&self, _: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [diagonal, columns] = diagonal_and_columns(&self.size.into(), 0)?;
        one(columns.eq(diagonal).cast(self.dtype))
    }
}

/// For each label of its one input, a row with a 1 at that position.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct OneHot {
    /// The length of a row. All labels are below it.
    pub classes: usize,
    /// Any dtype.
    pub dtype: DType,
}

impl Primitive for OneHot {
    fn name(&self) -> &'static str {
        "one_hot"
    }

    fn traits(&self) -> Traits {
        Traits { prefers_to_fuse: true, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [labels] = exactly(inputs)?;
        let shape = labels.shape.with_axis(labels.shape.len(), self.classes);
        Ok([Spec { shape, dtype: self.dtype }].into())
    }

    fn indices(&self, _: &Shape) -> Option<Indices> {
        Some(Indices::below(self.classes, Bounds::Check))
    }
}

impl Definition for OneHot {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([labels], narrow) = (first(inputs), position_dtype(self.classes));
        let labels = labels.checked_below(self.classes)?.cast(narrow).unsqueeze(-1);
        one(labels.eq(positions(self.classes)?.cast(narrow)).cast(self.dtype))
    }
}

/// For each row the column of a diagonal, and the number of each column.
fn diagonal_and_columns(shape: &Shape, offset: isize) -> Result<[Expr<'static>; 2]> {
    let &[rows, columns] = shape.last_chunk().expect("it has matrices");
    let dtype = position_dtype(rows.max(columns));
    Ok([positions(rows)?.cast(dtype).unsqueeze(1) + offset as i64, positions(columns)?.cast(dtype)])
}

pub(super) fn cases(harness: &mut Harness) {
    for shape in harness.shapes(60, 1..=4) {
        let dtype = harness.dice.pick(&DType::ALL);
        let (&classes, leading) = shape.split_last().expect("there is an axis");
        let labels = harness.input(leading, DType::I32, Values::Whole(0, classes as i64));
        let y = harness.output(&shape, dtype, Values::SMALL);
        harness.case("one_hot", Match::Exact, [&labels], [&y], |[labels], [y]| {
            assign(y, labels.one_hot(classes, dtype))
        });
        let Some(&rows) = leading.last() else { continue };
        harness
            .case("eye", Match::Exact, [], [&y], |[], [y]| assign(y, eye([rows, classes], dtype)));
        let x = harness.input(&shape, dtype, Values::Special);
        let offset = harness.dice.pick(&[0, 0, 1, -2, 40, isize::MIN, isize::MAX]);
        let (name, keep) = harness.dice.pick::<(_, fn(Expr, isize) -> Expr)>(&[
            ("tril", |x, offset| x.tril(offset)),
            ("triu", |x, offset| x.triu(offset)),
        ]);
        harness.case(name, Match::Exact, [&x], [&y], |[x], [y]| assign(y, keep(x.into(), offset)));
    }
}
