//! `Quantized`. `gguf.rs` checks its bits against the `gguf` package.

use blobmath::{
    DType::*,
    Encoding::{Q4_0, Q4_K, Q6_K, Q8_0},
    *,
};

use crate::{common::*, fusion::cost};

const BLOCKS: [Encoding; 6] = [Q8_0, Q4_0, Q4_K, Q6_K, Encoding::Q5_0, Encoding::Q5_K];

/// The relative error of Gaussian weights that the manual states for each of [`ENCODINGS`].
const STATED: [f64; 9] = [0.0, 3e-4, 2e-3, 0.0056, 0.088, 0.073, 0.0185, 0.044, 0.037];

fn relative_error(got: Expr, exact: Expr) -> Result<f64> {
    ((got - &exact).square().sum(..) / exact.square().sum(..)).sqrt().item()
}

#[test]
fn each_encoding_is_as_near_as_its_bits_allow() -> Result<()> {
    let w = gaussian([37, 1024], 0.02)?.expr().cast(F32).eval()?;
    for (encoding, most) in ENCODINGS.into_iter().zip(STATED) {
        let quantized = Quantized::new(&w, encoding)?;
        let error = relative_error(quantized.dequantize(), w.expr())?;
        assert!(error <= most, "{encoding}: {error}");
        let bytes = quantized.to_bytes()?;
        assert!(Quantized::from_bytes([37, 1024], encoding, &bytes)?.to_bytes()? == bytes);
        assert!(Quantized::new(w.t().to_blob()?.t(), encoding)?.to_bytes()? == bytes);
    }
    Ok(())
}

fn gaussian(shape: [usize; 2], deviation: f64) -> Result<Blob> {
    current::seed(1)?;
    (Blob::gaussian(shape, 0, 1)?.cast(F64) * deviation).eval()
}

#[test]
fn weights_of_any_magnitude_are_within_the_stated_error_or_refused() -> Result<()> {
    // The range of standard deviations that the manual says each encoding supports.
    let ranges = [
        [1e-36, 1e37],
        [1e-4, 1e4],
        [1e-36, 1e37],
        [1e-4, 1e6],
        [1e-5, 1e4],
        [1e-4, 1e5],
        [1e-4, 1e7],
        [1e-4, 1e5],
        [1e-4, 1e5],
    ];
    let near = (-24..=27).map(|thirds| 10f64.powf(f64::from(thirds) / 3.0));
    let far = [1e-300, 1e-50, 1e-43, 1e-40, 1e-20, 1e-12, 1e12, 1e19, 1e30, 1e39];
    for deviation in near.chain(far).chain(ranges.into_iter().flatten()) {
        let w = gaussian([24, 512], deviation)?;
        for ((encoding, most), [low, high]) in ENCODINGS.into_iter().zip(STATED).zip(ranges) {
            match Quantized::new(&w, encoding) {
                Ok(it) => {
                    let error =
                        relative_error(it.dequantize().cast(F64) / deviation, &w / deviation)?;
                    assert!(error <= most.max(6e-8), "{encoding} at {deviation}: {error}");
                }
                refused => {
                    assert!(!(low..=high).contains(&deviation), "{deviation}: {refused:?}");
                    let cause = if deviation < 1.0 { "too small" } else { "too large" };
                    assert_error(refused, ErrorKind::Argument, &[cause, &encoding.to_string()]);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn dead_and_tiny_rows_beside_ordinary_ones_are_quantised() -> Result<()> {
    // The first rows fill more than the band that is converted at once.
    let mut factors = vec![1.0; 400];
    factors[..300].fill(1e-20);
    factors[300..304].copy_from_slice(&[0.0, 5e-4, 1e-6, 1e-300]);
    let w = (&gaussian([400, 256], 0.02)? * Blob::from_vec([400, 1], factors)?).cast(F32).eval()?;
    for (encoding, most) in ENCODINGS.into_iter().zip(STATED) {
        let error = relative_error(Quantized::new(&w, encoding)?.dequantize(), w.expr())?;
        assert!(error <= most, "{encoding}: {error}");
    }
    let row = relative_error(Quantized::new(&w, Q6_K)?.take(&[301]), w.slice(0, 301..302)?.expr())?;
    assert!(row < 0.02, "{row}");
    Ok(())
}

#[test]
fn small_weights_with_outliers_are_judged_by_their_error_at_an_ordinary_size() -> Result<()> {
    let w = gaussian([16, 512], 1.0)?;
    let w = (&w * &w * &w).cast(F32).eval()?;
    for (encoding, stated, divisor) in [(Q8_0, 0.0056, 1 << 13), (Q4_K, 0.073, 1 << 16)] {
        let [ordinary, error] = [1, divisor].map(|divisor| {
            let w = (&w / divisor).eval().unwrap();
            relative_error(Quantized::new(&w, encoding).unwrap().dequantize(), w.expr()).unwrap()
        });
        assert!(ordinary > stated && error < 1.05 * ordinary, "{encoding}: {ordinary} {error}");
    }
    Ok(())
}

#[test]
fn a_product_is_that_of_the_dequantised_weights_but_for_rounding() {
    on_every_device(|| {
        let (w, x) = (noise([19, 512], F32), noise([2, 3, 512], F32));
        for encoding in ENCODINGS {
            let w = Quantized::new(&w, encoding)?;
            let error = relative_error(w.linear(&x), dot(&x, w.dequantize().t()))?;
            assert!(
                error < if BLOCKS.contains(&encoding) { 6e-3 } else { 1e-6 },
                "{encoding}: {error}"
            );
        }
        let w = Quantized::new(&w, Q8_0)?;
        assert_eq!(w.linear(x.cast(BF16)).eval()?.dtype(), BF16);
        assert_eq!(w.linear(x.slice(1, ..0)?).eval()?.shape(), [2, 0, 19]);
        assert_eq!(w.take(&[0; 0]).eval()?.shape(), [0, 512]);
        Ok(())
    });
}

#[test]
fn a_tail_runs_in_the_products_kernel() -> Result<()> {
    let (x, bias, mut y) = (noise([2, 5, 64], F32), noise([40], F32), noise([2, 5, 40], F32));
    let w = Quantized::new(noise([40, 64], F32), Encoding::BF16)?;
    assert_eq!(cost(|| update(&mut y, |y| (w.linear(&x) + &bias).silu() + y)), (1, 0));
    Ok(())
}

#[test]
fn a_row_depends_on_neither_its_batch_nor_the_threads() {
    for encoding in ENCODINGS {
        let (w, x) =
            (Quantized::new(noise([210, 768], F32), encoding).unwrap(), noise([131, 768], F32));
        let whole = on(&Device::cpu(), 1, || w.linear(&x).eval());
        for (threads, rows) in [
            (3, 0..131),
            (2, 130..131),
            (1, 3..5),
            (5, 7..10),
            (2, 20..27),
            (1, 1..70),
            (1, 2..120),
        ] {
            let part = on(&Device::cpu(), threads, || w.linear(x.slice(0, rows.clone())?).eval());
            assert!(bits(part) == bits(whole.slice(0, rows).unwrap()), "{encoding}");
        }
    }
    on_gpus(|device| {
        on(device, 1, || {
            let (w, x) = (Quantized::new(noise([20, 768], F32), Q4_K)?, noise([11, 768], F32));
            let whole = w.linear(&x).eval()?;
            assert!(bits(w.linear(x.slice(0, 9..10)?).eval()?) == bits(whole.slice(0, 9..10)?));
            Ok(())
        })
    });
}

#[test]
fn large_values_do_not_overflow_the_sums() {
    on_every_device(|| {
        for encoding in BLOCKS {
            for [weight, element] in [[4000.0, 4000.0], [-4000.0, 4000.0], [1.0, -4000.0]] {
                let w = Quantized::new(filled([2, 256], F32, weight), encoding)?;
                let product = w.linear(filled([256], F32, element)) / (256.0 * weight * element);
                assert_close(product.eval()?, [1, 1], 2e-3);
            }
        }
        // Our quantiser never writes the code -128, but other programs may.
        let lowest = [&f16::ONE.to_le_bytes()[..], &[0x80; 32]].concat();
        assert_expr(
            Quantized::from_bytes([1, 32], Q8_0, &lowest)?.linear(&[-127f32; 32]),
            [128 * 127 * 32],
        );
        Ok(())
    });
}

#[test]
fn long_rows_do_not_drift() -> Result<()> {
    let len = 1 << 21;
    for encoding in [Q4_0, Encoding::BF16] {
        let w = Quantized::new(filled([1, len], F32, 1), encoding)?;
        for rows in [1, 7] {
            assert_close(
                (w.linear(filled([rows, len], F32, 0.1)) / len).eval()?,
                vec![0.1; rows],
                5e-7,
            );
        }
    }
    Ok(())
}

#[test]
fn zeros_and_tiny_values_give_zeros() {
    on_every_device(|| {
        for (encoding, value) in
            BLOCKS.into_iter().flat_map(|it| [0.0, 1e-38, -1e-38, 1e-45].map(|value| (it, value)))
        {
            let (tiny, ones) = (filled([1, 256], F32, value), filled([1, 256], F32, 1));
            let both = Quantized::new(concat(0, [tiny.expr(), ones.expr()]).eval()?, encoding)?;
            assert_expr(both.take(&[0]), [0; 256]);
            assert_expr(both.linear(&ones).slice(1, ..1), [0]);
            assert_eq!(Quantized::new(&tiny, encoding).is_ok(), value == 0.0);
            assert_expr(Quantized::new(&ones, encoding)?.linear(&tiny), [0]);
        }
        Ok(())
    });
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_row() {
    on_every_device(|| {
        for (encoding, bad) in
            BLOCKS.into_iter().zip([f32::NAN, f32::INFINITY, f32::NAN, f32::NEG_INFINITY])
        {
            let mut x = filled([2, 256], F32, 0);
            x.as_mut_slice()?[300] = bad;
            assert_expr(
                Quantized::new(noise([1, 256], F32), encoding)?.linear(&x),
                [0.0, f64::NAN],
            );
        }
        Ok(())
    });
}

#[test]
fn gradients_reach_the_input() {
    on_every_device(|| {
        let (w, x, dy) = (
            Quantized::new(noise([21, 256], F32), Q4_K)?,
            noise([2, 3, 256], F32),
            noise([21], F32),
        );
        let expected = (dot(&x, w.dequantize().t()) * &dy).sum(..).grad(&x).eval()?;
        assert_close((w.linear(&x) * &dy).sum(..).grad(&x).eval()?, values(expected), 1e-5);
        Ok(())
    });
}

#[test]
fn a_gradient_dequantises_a_band_at_a_time() {
    on(&Device::cpu(), 2, || {
        let (w, x) = (
            Quantized::new(filled([1, 1024], F32, 0.5).broadcast([25_000, 1024])?, Q4_0)?,
            noise([1024], F32),
        );
        current::reset_stats()?;
        assert_expr(w.linear(&x).sum(..).grad(&x), [12_500; 1024]);
        assert!(
            current::stats()?.bytes_peak < (w.byte_len() + (20 << 20)) as _,
            "{:?}",
            current::stats()?
        );
        Ok(())
    });
}

#[test]
fn a_low_rank_addition_learns_over_frozen_weights() -> Result<()> {
    struct Addition {
        down: nn::Linear,
        up: nn::Linear,
    }
    parameters!(Addition { down, up });
    let (frozen, x) = (Quantized::new(noise([8, 32], F32), Q4_0)?, noise([64, 32], F32));
    let wanted =
        frozen.linear(&x + dot(dot(&x, noise([32, 2], F32)), noise([2, 32], F32)) / 4).eval()?;
    let mut model =
        Addition { down: nn::Linear::without_bias(32, 2)?, up: nn::Linear::without_bias(2, 32)? };
    let mut adam = optim::Optimizer::adam(&model, 0.02)?;
    let mut step = || {
        adam.step(&mut model, |it| {
            (frozen.linear(&x + it.up.forward(it.down.forward(&x))) - &wanted).square().mean(..)
        })
    };
    let losses = (0..300).map(|_| step()?.item()).collect::<Result<Vec<_>>>()?;
    assert!(losses[299] < losses[0] / 100.0, "{losses:?}");
    Ok(())
}

#[test]
fn bad_weights_and_inputs_are_named() -> Result<()> {
    use ErrorKind::{Argument, Shape};
    for encoding in ENCODINGS {
        for bad in [f64::NAN, f64::INFINITY, -1e300] {
            let mut w = noise([300, 256], F64);
            w.as_mut_slice()?[290 * 256 + 77] = bad;
            assert_error(Quantized::new(&w, encoding), Argument, &["row 290", "not finite"]);
        }
        let large = Quantized::new(filled([1, 256], F32, 1e30), encoding);
        assert_eq!(large.is_ok(), [Encoding::F32, Encoding::BF16].contains(&encoding));
        let len = Quantized::new(noise([1, 256], F32), encoding)?.byte_len();
        assert_error(
            Quantized::from_bytes([1, 256], encoding, &vec![0xff; len]),
            Argument,
            &["row 0"],
        );
        assert_error(Quantized::from_bytes([2, 256], encoding, &vec![0; len]), Shape, &["bytes"]);
        assert_error(
            Quantized::from_bytes([usize::MAX, 256], encoding, &[]),
            Shape,
            &["overflows"],
        );
    }
    assert_error(Quantized::new(noise([2, 576], F32), Q4_K), Shape, &["576", "256", "Q4_K"]);
    for shape in [&[32][..], &[0, 32], &[2, 0], &[1, 1, 32]] {
        assert_error(Quantized::new(noise(shape, F32), Q8_0), Shape, &["must be a matrix"]);
    }
    assert_error(Quantized::new(filled([1, 32], I8, 1), Q8_0), ErrorKind::DType, &["i8"]);

    let w = Quantized::new(noise([3, 32], F32), Q8_0)?;
    assert_error(
        w.linear(noise([2, 33], F32)).eval(),
        Shape,
        &["Quantized::linear", "(2,33)", "32", file!()],
    );
    assert_error(w.linear(noise([32], F64)).eval(), ErrorKind::DType, &["f64", "cast"]);
    on_every_device(|| {
        // A padding row cannot be looked up.
        [3, -1].into_iter().for_each(|id| assert!(w.take(&[id]).eval().is_err()));
        Ok(())
    });
    Ok(())
}
