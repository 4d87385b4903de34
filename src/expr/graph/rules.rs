//! Shape checks and shape inference for the planner's built-in operations.

use super::{
    builder::Builder,
    kind::{Mark, Operation},
    node::Link,
    typing::Typing,
};
use crate::{
    base::{AxisSet, Reducer, Result, Shape, ensure, error},
    table::Op,
};

impl Builder {
    #[inline]
    pub fn map<'a, const N: usize>(self, op: Op, args: [Link<'a>; N]) -> Result<Link<'a>> {
        check_transposes(&args)?;
        let mut shape = args[0].shape.clone();
        for other in args[1..].iter().map(|arg| &arg.shape) {
            let mut pairs = shape.iter().rev().zip(other.iter().rev());
            if other.len() > shape.len() || pairs.any(|(own, other)| own != other && *other != 1) {
                shape = Shape::broadcast(&shape, other).ok_or_else(|| mismatch(&args))?;
                shape.count()?;
            }
        }
        self.apply(Operation::Map(op), args, shape)
    }

    pub fn pow<'a>(self, [x, y]: [Link<'a>; 2]) -> Result<Link<'a>> {
        match (x.result, y.constant) {
            (Typing::Fixed(dtype), Some(power)) if dtype.is_float() && power.to_f64() == 2.0 => {
                self.map(Op::Square, [x])
            }
            _ if matches!(x.result.unify(y.result)?, Typing::Fixed(it) if it.is_integer()) => {
                match (x.result, y.constant.and_then(|power| power.to_whole())) {
                    (Typing::Fixed(_), Some(power @ 1..)) => self.by_squaring(x, power),
                    _ => self.map(Op::IntegerPow, [x, y]),
                }
            }
            _ => self.map(Op::Pow, [x, y]),
        }
    }

    fn by_squaring(self, x: Link<'_>, power: i128) -> Result<Link<'_>> {
        (0..power.ilog2()).rev().try_fold(x.clone(), |so_far, bit| {
            let square = self.map(Op::Square, [so_far])?;
            if power >> bit & 1 == 1 { self.map(Op::Mul, [square, x.clone()]) } else { Ok(square) }
        })
    }

    pub fn transpose(self, x: Link<'_>) -> Result<Link<'_>> {
        if x.shape.len() < 2 {
            return Ok(x);
        }
        let matrix = x.shape.as_matrix().into();
        let (is_flattened, turned) =
            (x.shape.len() > 2, self.swap(self.reshape(x, matrix)?, 0, 1)?);
        let shape = turned.shape.clone();
        if is_flattened {
            self.apply(Operation::Mark(Mark::Flattened), [turned], shape)
        } else {
            Ok(turned)
        }
    }

    pub fn swap(self, x: Link<'_>, a: isize, b: isize) -> Result<Link<'_>> {
        let (a, b, mut shape) = (x.shape.axis(a)?, x.shape.axis(b)?, x.shape.clone());
        shape.0.swap(a, b);
        if a == b { Ok(x) } else { self.apply(Operation::Swap(a as u8, b as u8), [x], shape) }
    }

    pub fn reshape(self, x: Link<'_>, shape: Shape) -> Result<Link<'_>> {
        let shape = shape.inferred_from(&x.shape)?;
        if x.shape == shape {
            return Ok(x);
        }
        let (had, has) = (x.shape.count()?, shape.count()?);
        ensure!(had == has, Shape, "{} has {had} elements, but {shape} has {has}", x.shape);
        self.apply(Operation::Reshape, [x], shape)
    }

    /// Builds a reduction. `result` is the output shape, in which the reduced axes are omitted or have size 1. An
    /// argmax or argmin over several axes returns row-major positions across them, and may keep only one other axis.
    pub fn reduce<'a>(
        self,
        mut x: Link<'a>,
        reducer: Reducer,
        (mut set, result): (AxisSet, Shape),
    ) -> Result<Link<'a>> {
        let (shape, count) = (x.shape.clone(), set.count_in(&x.shape));
        ensure!(
            count > 0 || !reducer.needs_an_element(),
            Shape,
            "{shape} is empty along an axis that {reducer:?} reduces"
        );

        if reducer.gives_position() && set.iter().count() != 1 {
            // Move the kept axis, if any, to the front, and flatten the other axes into one.
            let kept = (0..shape.len()).find(|&axis| !set.contains(axis));
            for axis in (0..kept.unwrap_or(0) as isize).rev() {
                x = self.swap(x, axis, axis + 1)?;
            }
            (x, set) = (self.reshape(x, [result.count()?, count].into())?, AxisSet::of([1]));
        }
        self.apply(Operation::Reduce(reducer, set), [x], result)
    }

    pub fn dot<'a>(self, factors: [Link<'a>; 2]) -> Result<Link<'a>> {
        check_transposes(&factors)?;
        let [mut a, mut b] = factors;
        let (left, right) = (&a.shape, &b.shape);
        let (Some(&k), Some(&rows)) = (left.last(), right.get(right.len().saturating_sub(2)))
        else {
            return Err(error!(
                Shape,
                "a is {left} and b is {right}, but each must have rank 1 or more"
            ));
        };
        ensure!(
            k == rows,
            Shape,
            "a is {left} and b is {right}, but a's columns must equal b's rows"
        );
        let (is_row, is_column) = (left.len() == 1, right.len() == 1);
        if is_row {
            a = self.reshape(a, [1, k].into())?;
        }
        if is_column {
            b = self.reshape(b, [k, 1].into())?;
        }
        let mut shape = Shape::product(&a.shape, &b.shape)?;
        if is_row {
            shape.0.remove(shape.len() - 2);
        }
        if is_column {
            shape.0.pop();
        }
        self.apply(Operation::Dot, [a, b], shape)
    }
}

#[inline]
fn check_transposes(args: &[Link]) -> Result<()> {
    match args.iter().any(|arg| arg.is_flattened) {
        true => args.iter().try_for_each(|arg| arg.shape.require_no_batch()),
        false => Ok(()),
    }
}

#[cold]
fn mismatch(args: &[Link]) -> crate::base::Error {
    let shapes: Vec<String> = args.iter().map(|arg| arg.shape.to_string()).collect();
    error!(Shape, "the operands are {}, but must broadcast together", shapes.join(" and "))
}
