//! Volumes, patches and resampling, against plain loops and against each other.

use blobmath::*;

use crate::common::*;

/// PyTorch's results for resizing `[0, 8, 2, 4, 16]` to other lengths.
const RESIZED: [(Resize, usize, &[f64]); 5] = [
    (Resize::NearestExact, 3, &[0.0, 2.0, 16.0]),
    (Resize::Bicubic, 7, &[-0.62974, 5.27114, 7.20408, 2.0, 1.89796, 9.24781, 16.94461]),
    (Resize::BicubicCorners, 4, &[0.0, 6.88889, 1.7037, 16.0]),
    (Resize::BilinearAntialias, 2, &[3.90909, 7.54545]),
    (Resize::BicubicAntialias, 3, &[3.44615, 3.52558, 10.89231]),
];
const SCALED: [f64; 3] = [1.71429, 4.14286, 4.85714];

#[track_caller]
fn assert_near<'a>(got: Expr<'a>, wanted: Expr<'a>) {
    assert_eq!(got.shape().unwrap(), wanted.shape().unwrap());
    assert_close(got.eval().unwrap(), values(wanted.eval().unwrap()), 1e-5);
}

/// `(n, channels, positions.., taps..)`
fn windows_of(x: Expr, [taps, stride]: [[usize; 3]; 2]) -> Expr {
    (0..3).fold(x, |x, axis| x.windows(2 + axis as isize, taps[axis], stride[axis]))
}

#[test]
fn a_convolution_of_a_volume_is_the_sum_over_its_windows() {
    for_floats(|dtype| {
        let x = noise([2, 4, 6, 4, 5], dtype);
        for groups in [1, 2] {
            let (w, slide) = (
                noise([6, 4 / groups, 3, 2, 3], dtype),
                Slide::new().stride([2, 1, 2]).padding(1).groups(groups),
            );
            let patches =
                windows_of(x.pad([2, 3, 4], [1, 1], Pad::Constant(0.0)), [[3, 2, 3], [2, 1, 2]]);
            let operands = [
                patches.reshape([2, groups, 4 / groups, 45, 18]),
                w.expr().reshape([groups, 6 / groups, 4 / groups, 18]),
            ];
            let y = x.conv(&w, slide);
            assert_near(y.clone(), einsum("ngcpt,goct->ngop", operands).reshape([2, 6, 3, 5, 3]));
            let dy = noise(y.shape()?, dtype);
            assert_near(
                dy.conv_transpose(&w, slide.output_padding([1, 0, 0])),
                (y * &dy).sum(..).grad(&x),
            );
        }
        let mut layer = nn::Conv::new(4, 2, [3, 3, 3], Slide::new().same())?;
        nn::Parameters::set_dtype(&mut layer, dtype)?;
        let before = layer.forward(&x).eval()?;
        nn::Parameters::prepare(&mut layer, Precision::F32)?;
        assert_eq!(before.shape(), [2, 2, 6, 4, 5]);
        assert_near(layer.forward(&x), before.expr());
        assert_error(
            x.conv(&x, Slide::new().stride([1, 2])).eval(),
            ErrorKind::Argument,
            &["stride has values for 2 axes", "has 3"],
        );
        Ok(())
    });
}

#[test]
fn poolings_of_a_volume_reduce_its_windows() {
    for_floats(|dtype| {
        let (x, pool) = (noise([2, 3, 6, 4, 6], dtype), Pool::new([3, 2, 2]).stride([2, 1, 2]));
        let windows = windows_of(x.expr(), [[3, 2, 2], [2, 1, 2]]).flatten(5);
        assert_near(x.avg_pool(pool.clone()), windows.clone().mean(-1));
        assert_near(x.max_pool(pool.clone()), windows.max(-1));
        assert_near(x.adaptive_avg_pool([3, 2, 2]), x.avg_pool([2, 2, 3]));
        for [maxima, indices] in [
            x.max_pool_with_indices(pool.padding(1).dilation(2).ceil()),
            x.adaptive_max_pool_with_indices([4, 3, 5]),
        ] {
            assert_near(x.flatten(2).take_along_axis(2, indices.flatten(2)), maxima.flatten(2));
        }
        let ties = filled([1, 1, 2, 4], dtype, f64::NEG_INFINITY);
        assert_expr(
            ties.max_pool_with_indices(Pool::new([2, 2]).padding(1))[1].clone(),
            [0, 1, 3, 4, 5, 7],
        );
        Ok(())
    });
}

#[test]
fn windows_of_any_size_and_step_are_slices() {
    on_every_device(|| {
        for (size, step) in
            [(0, 1), (1, 1), (3, 2), (9, 4), (12, 4), (20, 1), (9, 11), (9, 30), (40, usize::MAX)]
        {
            let starts = (0..=40 - size).step_by(step);
            assert_expr(
                range(0, 40, 1, 1).windows(0, size, step),
                starts.flat_map(|start| start..start + size).map(|it| it as f64),
            );
        }
        Ok(())
    });
}

#[test]
fn unfold_gives_the_patches_of_a_convolution_and_fold_is_its_gradient() {
    for_floats(|dtype| {
        let x = noise([2, 3, 7, 23], dtype);
        for (size, slide) in [
            ([3, 2], Slide::new().padding(1)),
            ([2, 10], Slide::new().stride([3, 4])),
            ([2, 9], Slide::new().dilation(2).padding([0, 3])),
        ] {
            let (w, patches) = (noise([4, 3, size[0], size[1]], dtype), x.unfold(size, slide));
            assert_near(w.flatten(1).matmul(&patches), x.conv(&w, slide).flatten(2));
            let dy = noise(patches.shape()?, dtype);
            assert_near(dy.fold([7, 23], size, slide), (patches * &dy).sum(..).grad(&x));
        }
        let x = noise([2, 18, 2, 3], dtype);
        assert_near(x.pixel_shuffle(3).pixel_unshuffle(3), x.expr());
        Ok(())
    });
}

#[test]
fn resizing_has_the_values_of_pytorch() {
    for_floats(|dtype| {
        let x = blob([1, 1, 1, 5], dtype, [0, 8, 2, 4, 16]);
        for (how, size, wanted) in RESIZED {
            assert_close(x.interpolate([1, size], how).eval()?, wanted.iter().copied(), 1e-4);
        }
        assert_close(
            x.expr().index(2, 0).interpolate_by(0.7, Resize::Bilinear).eval()?,
            SCALED,
            1e-4,
        );
        let volume = noise([1, 2, 3, 4, 5], dtype);
        let planes = volume.expr().index(0, 0).interpolate([7, 3], Resize::Bilinear);
        assert_near(volume.interpolate([3, 7, 3], Resize::Bilinear), planes.unsqueeze(0));
        Ok(())
    });
}

#[test]
fn sampling_on_a_regular_grid_is_resizing() {
    for_floats(|dtype| {
        let x = noise([2, 3, 4, 5], dtype);
        let grid = stack(-1, meshgrid([8, 6].map(|count| linspace(-1.0, 1.0, count))))
            .broadcast([2, 6, 8, 2]);
        for how in [Resize::NearestCorners, Resize::BilinearCorners, Resize::BicubicCorners] {
            assert_near(x.grid_sample(&grid, how, Pad::Edge), x.interpolate([6, 8], how));
        }
        let (line, points) = (
            blob([1, 1, 3], dtype, [1, 2, 4]),
            blob([1, 4, 1], dtype, [-1.5, 2.0, 1e30, f64::NAN]),
        );
        for (outside, wanted) in [
            (Pad::Constant(0.0), [0.5, 0.0]),
            (Pad::Edge, [1.0, 4.0]),
            (Pad::Reflect, [1.5, 2.0]),
            (Pad::Wrap, [2.5, 1.0]),
        ] {
            let got = values(line.grid_sample(&points, Resize::BilinearCorners, outside).eval()?);
            assert!(
                got[..2] == wanted && got[2].is_finite() && got[3].is_nan(),
                "{outside:?}: {got:?}"
            );
        }
        Ok(())
    });
}
