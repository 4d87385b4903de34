//! Benchmarks of operators that are composed of other operations.

use anyhow::Result;
use blobmath::{DType::*, *};

use crate::{noise, row::Bench};

type Operator = for<'a> fn(&'a Blob, &'a Blob) -> Expr<'a>;

/// The operators: a name, the shapes of its one or two operands, and the function.
const OPERATORS: &[(&str, &[&[usize]], Operator)] = &[
    ("conv3d", &[&[2, 16, 16, 32, 32], &[16, 16, 3, 3, 3]], |x, y| {
        x.conv(y, Slide::new().padding(1))
    }),
    ("conv_transpose3d", &[&[2, 32, 8, 16, 16], &[32, 16, 2, 2, 2]], |x, y| {
        x.conv_transpose(y, Slide::new().stride(2))
    }),
    ("max_pool3d", &[&[2, 16, 16, 32, 32]], |x, _| x.max_pool([2, 2, 2])),
    ("pooling_indices", &[&[8, 16, 56, 56]], |x, _| x.max_pool_with_indices([2, 2])[1].clone()),
    ("trilinear", &[&[1, 8, 16, 32, 32]], |x, _| x.interpolate_by(2.0, Resize::Bilinear)),
    ("bicubic", &[&[4, 3, 128, 128]], |x, _| x.interpolate([224, 224], Resize::Bicubic)),
    ("antialias", &[&[1, 3, 720, 1280]], |x, _| {
        x.interpolate([224, 224], Resize::BilinearAntialias)
    }),
    ("grid_sample", &[&[4, 16, 64, 64], &[4, 64, 64, 2]], |x, y| {
        x.grid_sample(y, Resize::Bilinear, Pad::Constant(0.0))
    }),
    ("unfold", &[&[4, 16, 56, 56]], |x, _| x.unfold([3, 3], Slide::new().padding(1))),
    ("fold", &[&[4, 144, 3136]], |x, _| x.fold([56, 56], [3, 3], Slide::new().padding(1))),
    ("pixel_shuffle", &[&[4, 64, 64, 64]], |x, _| x.pixel_shuffle(2)),
    ("mish", &[&[256, 1024]], |x, _| x.mish()),
    ("lgamma", &[&[256, 1024]], |x, _| (x + 2).lgamma()),
    ("erfinv", &[&[256, 1024]], |x, _| (x * 0.99).erfinv()),
    ("logcumsumexp", &[&[256, 1024]], |x, _| x.logcumsumexp(1)),
    ("median", &[&[256, 1024]], |x, _| x.median(1)),
    ("histogram", &[&[256, 1024]], |x, _| x.histogram(linspace(-1f32, 1.0, 65))),
    ("ctc_loss", &[&[200, 16, 32], &[16, 30]], |x, y| {
        x.ctc_loss(&[200; 16], Transcripts::new((y * 15 + 17).cast(I64), &[30; 16])).grad(x)
    }),
];

pub fn rows(bench: &Bench) -> Result<()> {
    for &(name, shapes, operator) in OPERATORS {
        let Some(row) = bench.row(format!("operator: {name} {}", Shape::from(shapes[0]))) else {
            continue;
        };
        let (x, y) = (noise(shapes[0], F32)?, noise(shapes[shapes.len() - 1], F32)?);
        row.ours(x.clone(), |result| operator(&x, &y).eval().map(|new| *result = new))
            .python(&format!("operator_{name}"), &[&x, &y])?
            .within(1e-3)
            .run_for(7)?;
    }
    Ok(())
}
