//! Exact matrix products and convolutions of 8-bit integers.

use super::{
    first, one,
    windows::{Patches, is_image, sized},
};
use crate::{
    base::{DType, Result, Shape, Window},
    expr::{Expr, Slide, assign, graph::Definition},
    harness::{BORDERS, Harness, Match, Values},
    memory::Few,
    table::{Images, Primitive, Programs, Spec, Traits, exactly, require},
};

/// Multiplies `I8` matrices of shapes `(batch.., m, k)` and `(batch.., k, n)` into `I32`s, which wrap on overflow. `k`
/// is not 0. It may have an epilogue, like a [`Matmul`](crate::kernels::op::Matmul).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct IntMatmul;

/// A dot product of 8-bit integers is exact in `f32` up to this length.
const MAX_EXACT_K: usize = 1024;

impl Primitive for IntMatmul {
    fn name(&self) -> &'static str {
        "int_matmul"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 2, programs: Programs::Epilogue, ..Traits::OWN_DTYPE }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [a, b] = exactly(inputs)?;
        let shape = Shape::product(&a.shape, &b.shape)?;
        require!(
            a.dtype == DType::I8 && a.shape[a.shape.len() - 1] > 0,
            a.shape[..a.shape.len() - 2] == b.shape[..b.shape.len() - 2]
        );
        Ok([Spec { shape, dtype: DType::I32 }].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        Some(2.0 * inputs[0].len() as f64 * *inputs[1].shape.last()? as f64)
    }
}

impl Definition for IntMatmul {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let [a, b] = first(inputs).map(|factor| factor.cast(DType::F32));
        let k = a.0.shape[a.0.shape.len() - 1];
        let parts = (0..k).step_by(MAX_EXACT_K).map(|first| {
            let part = first..k.min(first + MAX_EXACT_K);
            a.clone().slice(-1, part.clone()).matmul(b.clone().slice(-2, part)).cast(DType::I32)
        });
        one(parts.reduce(|sum, part| sum + part).expect("k is not 0"))
    }
}

/// Convolves `I8` images into `I32`s, which wrap on overflow. It has one group, and may have an epilogue.
///
/// The inputs are the images, whose number of channels is a multiple of 4, the weights, and a single element that is
/// the padding value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct IntConvolve {
    /// The sliding window, whose size equals the weights' last two axes.
    pub window: Window,
    /// The output's height and width.
    pub size: [usize; 2],
}

impl Primitive for IntConvolve {
    fn name(&self) -> &'static str {
        "int_conv"
    }

    fn traits(&self) -> Traits {
        Traits { shared: 3, images: Images::Writes, ..IntMatmul.traits() }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Few<Spec>> {
        let [x, weights, fill] = exactly(inputs)?;
        require!(is_image(x) && x.shape.len() == weights.shape.len() && x.dtype == DType::I8);
        let [outputs, channels, height, width] = weights.shape.as_image()[..] else {
            unreachable!("an image has rank 4")
        };
        require!(
            channels == x.shape[1] && channels.is_multiple_of(4) && channels > 0 && fill.len() == 1,
            self.window.is_valid() && [height, width] == self.window.size.map(|taps| taps as usize),
        );
        Ok([Spec { dtype: DType::I32, ..sized(x, [x.shape[0], outputs], self.size) }].into())
    }

    fn flops(&self, inputs: &[Spec]) -> Option<f64> {
        let k = inputs[1].len().checked_div(inputs[1].shape[0])?;
        Some(2.0 * self.infer(inputs).ok()?[0].len() as f64 * k as f64)
    }
}

impl Definition for IntConvolve {
    fn decompose<'a>(&self, inputs: &[Expr<'a>]) -> Result<Few<Expr<'a>>> {
        let ([x, weights, fill], shape) =
            (first(inputs), Expr::call(*self, first::<3>(inputs)).extents()?);
        let size = [shape[0], weights.0.shape[1..].iter().product(), shape[2..].iter().product()];
        let patches = Patches::new(self.window, &x.0.shape, &shape)?.of(x, fill.reshape([]))?;
        one(weights.flatten(1).int_matmul(patches.reshape(size)).reshape(shape))
    }
}

pub(super) fn cases(harness: &mut Harness) {
    for _ in 0..24 {
        let dice = &mut harness.dice;
        let [channels, outputs] = [dice.pick(&[1, 3, 4, 20, 64, 140]), dice.pick(&[1, 16, 17, 70])];
        let image = [1 + dice.below(2), channels, 5 + dice.below(3), 5 + dice.below(9)];
        let mut pair = |choices: &[usize]| [(); 2].map(|()| dice.pick(choices));
        let [size, stride, dilation, padding] =
            [&[1, 3][..], &[1, 2], &[1, 2], &[0, 1]].map(&mut pair);
        let slide = Slide::new().stride(stride).dilation(dilation).padding(padding);
        let shapes = [&image[..], &[outputs, channels, size[0], size[1]], &[], &[outputs, 1, 1]];
        let [x, w, fill, bias] =
            shapes.map(|shape| harness.input(shape, DType::I8, Values::Whole(-128, 128)));
        let blank = |shape| Expr::from(0.0).broadcast(shape);
        let shape =
            blank(shapes[0]).conv(blank(shapes[1]), slide).shape().expect("the window fits");
        let [sums, scaled] =
            [DType::I32, DType::F32].map(|dtype| harness.output(&shape, dtype, Values::SMALL));
        harness.case("int_conv", Match::Exact, [&x, &w, &fill], [&sums], |[x, w, fill], [y]| {
            assign(y, x.int_conv(w, fill, slide))
        });
        let inputs = [&x, &w, &fill, &bias];
        harness.case(
            "int_conv and a tail",
            Match::Exact,
            inputs,
            [&scaled],
            |[x, w, fill, bias], [y]| {
                assign(
                    y,
                    (x.int_conv(w, fill, slide) + bias.cast(DType::I32)).cast(DType::F32) * 0.5,
                )
            },
        );
    }
    for index in 0..30 {
        let [m, n] = [(); 2].map(|()| harness.dice.pick(&BORDERS[..23]));
        let k = if index < 3 { 2500 } else { harness.dice.pick(&BORDERS) };
        let batch = harness.dice.pick(&[1, 1, 2]);
        let [a, b] = [[batch, m, k], [1, k, n]].map(|shape| {
            let (dtype, values) = harness.dice.pick(&[
                (DType::I8, Values::Whole(-128, 128)),
                (DType::I8, Values::Whole(-128, -126)),
                (DType::U8, Values::Whole(0, 256)),
            ]);
            harness.input(shape, dtype, values)
        });
        let c = harness.output([batch, m, n], DType::I32, Values::SMALL);
        harness.case("int_matmul", Match::Exact, [&a, &b], [&c], |[a, b], [c]| {
            assign(c, Expr::from(a.clone()).int_matmul(b))
        });
    }
}
