//! Operations whose elements depend on their positions: triangles, identity matrices and one-hot rows.
//!
//! Their kernels run only when they are results. Otherwise they are decomposed, so that they fuse with their readers.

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

/// Zeroes one side of a diagonal in each matrix of its one input, like `torch.triu` or `torch.tril`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Triangle {
    /// The last diagonal that is kept. 0 is the main diagonal, and positive offsets are above it.
    pub offset: isize,
    /// True to keep the upper triangle, and false to keep the lower one.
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

/// Creates a matrix with ones on its main diagonal, like `torch.eye`. It has no input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Eye {
    /// The numbers of rows and columns.
    pub size: [usize; 2],
    /// The output's dtype, which may be any dtype.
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

/// Turns each label of its one input into a row with a 1 at that position, like `torch.nn.functional.one_hot`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct OneHot {
    /// The length of a row. All labels are less than this.
    pub classes: usize,
    /// The output's dtype, which may be any dtype.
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

/// Returns the column in which diagonal `offset` crosses each row, and the index of each column.
fn diagonal_and_columns(shape: &Shape, offset: isize) -> Result<[Expr<'static>; 2]> {
    let &[rows, columns] = shape.last_chunk().expect("the shape has at least two axes");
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
