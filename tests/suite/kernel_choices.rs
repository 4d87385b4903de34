//! The CPU picks among several kernels by an operation's shape. Each must give what `reference` gives.
//!
//! The operands are small whole numbers, so every order of summation is exact, in bf16 too.

use blobmath::{DType::*, *};

use crate::common::*;

fn whole(shape: impl Into<Shape>) -> Blob {
    (&noise(shape, F32) * 2).round().clamp(-2, 2).eval().unwrap()
}

fn assert_as_reference(name: &str, results: impl Fn() -> Result<Vec<Blob>>) {
    let all = || Ok(Vec::from_iter(results()?.iter().map(values)));
    let expected = on(&"reference".parse().unwrap(), 1, all);
    assert!(expected.iter().all(|it| it.iter().any(|&value| value != 0.0)), "{name}");
    for (threads, precision) in [(1, Precision::F32), (3, Precision::F32), (2, Precision::Bf16)] {
        let got = on(&Device::cpu(), threads, || current::with_precision(precision, all));
        for (index, (got, expected)) in got.iter().zip(&expected).enumerate() {
            assert!(
                got == expected,
                "{name}: result {index} on {threads} threads in {precision:?}"
            );
        }
    }
}

#[test]
fn each_kind_of_convolution_is_exact_with_its_epilogues_and_gradients() {
    let slide = |stride: usize, padding: usize| Slide::new().stride(stride).padding(padding);
    for (name, image, weights, slide) in [
        ("a picture in planes", [2, 3, 21, 38], [20, 3, 3, 3], slide(2, 1)),
        ("patches of a picture", [2, 3, 16, 24], [70, 3, 4, 4], slide(4, 0)),
        ("a stride", [2, 32, 13, 11], [18, 32, 3, 3], slide(2, 1)),
        ("a stride past the window", [1, 50, 11, 14], [16, 50, 1, 2], slide(3, 0)),
        ("several slabs", [1, 70, 5, 6], [65, 70, 3, 3], slide(1, 1)),
        ("a wide dilation", [1, 6, 30, 9], [5, 6, 3, 2], slide(1, 12).dilation(12)),
        ("long rows", [2, 4, 1, 1300], [9, 4, 1, 7], slide(1, 0).padding([0, 3])),
        ("Winograd's, with many squares", [3, 16, 14, 13], [16, 16, 3, 3], slide(1, 1)),
        ("narrow groups", [2, 24, 9, 10], [24, 8, 3, 3], slide(2, 1).groups(3)),
        ("wide groups", [1, 32, 6, 7], [140, 16, 2, 2], slide(1, 1).groups(2)),
        ("few outputs", [2, 32, 9, 12], [3, 32, 3, 3], slide(1, 1)),
        ("few outputs, dilated", [1, 16, 9, 12], [1, 16, 2, 3], slide(2, 2).dilation(2)),
        ("few inputs", [1, 1, 1, 200], [32, 1, 1, 17], slide(1, 0).stride([1, 4])),
        ("depthwise", [2, 36, 9, 23], [36, 1, 3, 3], slide(1, 1).groups(36)),
        ("depthwise with a stride", [2, 8, 12, 31], [8, 1, 5, 5], slide(2, 2).groups(8)),
        ("depthwise, dilated", [1, 17, 7, 9], [17, 1, 3, 3], slide(1, 8).dilation(8).groups(17)),
        ("a blur", [2, 3, 6, 40], [3, 1, 3, 5], slide(1, 2).groups(3)),
        ("a blur with a stride", [1, 3, 9, 20], [3, 1, 3, 3], slide(2, 1).groups(3)),
        ("one channel", [2, 1, 2, 90], [1, 1, 2, 9], slide(1, 4).dilation([1, 2])),
    ] {
        let (x, w, bias) = (whole(image), whole(weights), whole([weights[0], 1, 1]));
        let bias = (&bias * 2 + 1).eval().unwrap();
        let mean = (&bias * 3 - 1).eval().unwrap();
        let dy = whole(x.conv(&w, slide).shape().unwrap());
        assert_as_reference(name, || {
            // A pooling leaves the channels last, as a layer before would.
            let (last, shortcut) = (x.max_pool([1, 1]), dy.max_pool([1, 1]));
            let loss = (last.clone().conv(&w, slide) * &dy).sum(..);
            let epilogues = [
                (x.conv(&w, slide) + &bias).relu(),
                (last.clone().conv(&w, slide) + &bias + shortcut).clamp(-3, 7),
                // A batch norm. Its scales are odd numbers, so swapping any two steps would change the result.
                ((last.clone().conv(&w, slide) + &bias - &mean) * &bias + &mean + &dy).relu(),
                (last.conv(&w, slide) + &bias).abs() * &bias,
            ];
            let pooled =
                epilogues.map(|it| it.max_pool(Pool::new([1, 3]).stride(1).padding([0, 1])));
            eval_all(Vec::from_iter(pooled.into_iter().chain([loss.grad(&x), loss.grad(&w)])))
        });
    }
}

#[test]
fn each_kind_of_product_applies_a_bias_a_shortcut_and_an_activation() {
    for [m, n, k] in
        [[1, 70, 40], [3, 33, 600], [13, 130, 20], [40, 64, 600], [310, 21, 300], [5, 9, 9000]]
    {
        let (a, mut b, bias, shortcut) = (whole([m, k]), whole([k, n]), whole([n]), whole([m, n]));
        for is_packed in [false, true] {
            b.keep_packed(is_packed);
            assert_as_reference(&format!("{m} x {n} x {k}"), || {
                eval_all(vec![
                    (dot(&a, &b) + &bias + &shortcut).relu(),
                    (&shortcut + dot(&a, &b)).clamp(-3, 7) * &bias,
                    (&shortcut * (dot(&a, &b) - &bias) + &bias + &shortcut - &bias) * &bias,
                    &bias - dot(&a, &b),
                    (dot(&a, &b) + &bias).cast(BF16),
                ])
            });
        }
    }
}

#[test]
fn an_activation_in_registers_keeps_nan() {
    let (a, b) = (filled([7, 1], F32, 1), blob([1, 3], F32, [NAN, -1.0, 9.0]));
    assert_expr((dot(&a, &b) + filled([3], F32, 0)).relu(), [NAN, 0.0, 9.0].repeat(7));
    assert_expr(dot(&a, &b).clamp(0, 6), [NAN, 0.0, 6.0].repeat(7));
    assert_expr(dot(&a, &b).clamp(0, NAN), [NAN; 21]);
}

#[test]
fn strided_operands_are_gathered_and_multiplied() {
    let (x, w) = (whole([40, 9, 20]), whole([20, 17]));
    let picks = blob([11], I64, [3, 19, 0, 7, 7, 2, 18, 5, 1, 4, 12]);
    assert_as_reference("strided", || {
        eval_all(vec![x.expr().slice(1, 2..4).matmul(&w), x.expr().move_axis(2, 0).take(0, &picks)])
    });
}

#[test]
fn layers_of_many_sizes_share_their_memory() {
    let x = whole([64, 200]);
    let widths = [200, 190, 150, 120, 100, 180, 130, 160, 110, 170, 1];
    let layers =
        Vec::from_iter(widths.windows(2).map(|pair| (&noise(pair, F32) / 8).eval().unwrap()));
    let run = || layers.iter().fold(x.expr(), |x, w| x.matmul(w).tanh()).eval();
    let expected = on(&"reference".parse().unwrap(), 1, run);
    on(&Device::cpu(), 1, || {
        assert_close(run()?, values(&expected), 1e-4);
        let largest_layer = 64 * 190 * 4;
        assert!(current::stats()?.bytes_cached < 3 * largest_layer);
        Ok(())
    });
}
