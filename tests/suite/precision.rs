//! `Precision::Bf16`, the `I8` encoding, exact products of bytes, and training in 16 bits.

use blobmath::{DType::*, current::with_precision, nn::*, optim::Optimizer, *};

use crate::common::*;

pub fn relative_error<'a>(got: impl Into<Expr<'a>>, exact: impl Into<Expr<'a>>) -> f64 {
    let [got, exact] = [got.into(), exact.into()].map(|it| it.cast(F64));
    ((got - &exact).square().sum(..) / exact.square().sum(..)).sqrt().item().unwrap()
}

fn in_bf16<R>(threads: usize, body: impl FnOnce() -> Result<R>) -> R {
    let context = Context::builder(Device::cpu()).threads(threads).precision(Precision::Bf16);
    context.build().unwrap().run(body).unwrap()
}

/// Whether this processor multiplies in bf16.
pub fn has_bf16() -> bool {
    let (x, ones) = (filled([32, 32], F32, 1.001), filled([32, 32], F32, 1));
    in_bf16(1, || x.matmul(&ones).max(..).item()) == 32.0
}

/// Rounds an operand as a bf16 matrix product would.
fn seen(factor: &Blob) -> Blob {
    factor.cast(if has_bf16() { BF16 } else { F32 }).cast(F32).eval().unwrap()
}

#[test]
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn amds_processors_use_their_bf16_instruction() {
    let is_amd = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("AuthenticAMD");
    if is_amd && std::env::var_os("BLOBMATH_SIMD").is_none() {
        assert_eq!(has_bf16(), is_x86_feature_detected!("avx512bf16"));
    }
}

#[test]
fn a_product_in_bf16_is_that_of_its_rounded_factors() -> Result<()> {
    let sizes = [[12, 12, 16], [13, 70, 33], [129, 65, 577], [300, 600, 95], [20, 17, 40_001]];
    for (index, [m, n, k]) in sizes.repeat(4).into_iter().enumerate() {
        let operand = |[rows, columns]: [usize; 2], bit: usize| {
            let turns = (index / sizes.len()) & bit > 0;
            let mut blob = noise(if turns { [columns, rows] } else { [rows, columns] }, F32);
            blob.set_transposed(turns);
            blob
        };
        let (a, mut b, bias) = (operand([m, k], 1), operand([k, n], 2), noise([n], F32));
        let exact = (seen(&a).matmul(seen(&b)) * 0.5 + &bias).relu().eval()?;
        for keeps in [false, true] {
            b.keep_packed(keeps);
            let [alone, shared] =
                [1, 3].map(|it| in_bf16(it, || (a.matmul(&b) * 0.5 + &bias).relu().eval()));
            assert!(relative_error(&alone, &exact) < 1e-5, "{m} x {n} x {k}");
            assert!(bits(alone) == bits(shared));
        }
        let mut c = filled([m, n], F32, 3);
        in_bf16(2, || gemm(2, 0.5, &a, &b, &mut c));
        assert!(relative_error(&c, seen(&a).matmul(seen(&b)) * 2 + 1.5) < 1e-5);
    }
    Ok(())
}

#[test]
fn a_row_by_kept_weights_depends_on_neither_its_batch_nor_the_threads() -> Result<()> {
    let (mut w, x) = (noise([210, 1401], F32), noise([140, 1401], F32));
    w.keep_packed(true);
    let (pairs, bytes) =
        (Quantized::new(&w, Encoding::BF16)?, Quantized::new(w.slice(1, ..1376)?, Encoding::I8)?);
    let products = |x: View| {
        eval_all([
            x.matmul(w.t()),
            pairs.linear(x.clone()),
            bytes.linear(x.clone().slice(1, ..1376)?),
        ])
    };
    let whole = in_bf16(1, || products(x.view()));
    for (threads, rows) in [(3, 0..140), (2, 139..140), (1, 3..5), (5, 7..14), (2, 1..100)] {
        let parts = in_bf16(threads, || products(x.slice(0, rows.clone())?));
        for (part, whole) in parts.iter().zip(&whole) {
            assert!(bits(part) == bits(whole.slice(0, rows.clone())?), "{rows:?}");
        }
    }
    Ok(())
}

#[test]
fn a_convolution_in_bf16_and_its_gradients_are_those_of_the_rounded_factors() -> Result<()> {
    let slide = Slide::new;
    let layers: [(&[usize], &[usize], _); 8] = [
        (&[1, 48, 9, 23], &[54, 16, 3, 3], slide().groups(3).padding(1)),
        (&[2, 32, 9, 10], &[48, 32, 3, 3], slide().padding(1)),
        (&[1, 80, 6, 7], &[300, 80, 3, 3], slide().stride(2).padding(1)),
        (&[3, 18, 8, 8], &[22, 18, 3, 2], slide().dilation(2)),
        (&[2, 600, 5, 5], &[50, 600, 1, 1], slide()),
        (&[2, 48, 7, 7], &[64, 48, 1, 1], slide().stride(2)),
        (&[1, 32, 40, 40], &[32, 16, 2, 2], slide().groups(2)),
        (&[2, 16, 50], &[24, 16, 5], slide().stride(3).padding(2)),
    ];
    for (image, weights, slide) in layers {
        let (x, w) = (noise(image, F32), noise(weights, F32));
        let dy = noise(x.conv(&w, slide).shape()?, F32);
        let all = |x: &Blob, w: &Blob, dy: &Blob| {
            let y = x.conv(w, slide);
            let loss = (&y * dy).sum(..);
            eval_all([y, loss.grad(x), loss.grad(w)])
        };
        let [alone, shared] = [1, 3].map(|threads| in_bf16(threads, || all(&x, &w, &dy)));
        let exact = all(&seen(&x), &seen(&w), &seen(&dy))?;
        for ((alone, shared), exact) in alone.iter().zip(shared).zip(exact) {
            assert!(relative_error(alone, &exact) < 1e-5, "{image:?} by {weights:?}");
            assert!(bits(alone) == bits(shared));
        }
    }
    Ok(())
}

#[test]
fn attention_in_bf16_is_near_and_hides_what_is_masked() -> Result<()> {
    for [queries, keys, width] in [[13, 33, 16], [100, 301, 40], [400, 200, 64]] {
        let [q, mut k, mut v, dy] =
            [queries, keys, keys, queries].map(|len| noise([2, len, width], F32));
        let is_seen = range(0, keys as i64, 1, 1).ne(5).eval()?;
        let all = |k: &Blob, v: &Blob| {
            let y = (&q * 4).attention(k, v, Attend::new().causal().mask(&is_seen));
            let loss = (&y * &dy).sum(..);
            eval_all([y, loss.grad(&q), loss.grad(k), loss.grad(v)])
        };
        let (exact, rounded) = (all(&k, &v)?, in_bf16(1, || all(&k, &v)));
        assign(&mut k.slice_mut(1, 5..6)?, NAN).and(assign(&mut v.slice_mut(1, 5..6)?, INF))?;
        for ((rounded, exact), spoilt) in rounded.iter().zip(exact).zip(in_bf16(3, || all(&k, &v)))
        {
            let error = relative_error(rounded, &exact);
            assert!(error < 0.01 && (error > 1e-4) == has_bf16(), "{error}");
            assert!(values(rounded) == values(spoilt));
        }
    }
    Ok(())
}

#[test]
fn a_part_can_opt_out_with_its_gradient_and_other_operations_are_never_rounded() -> Result<()> {
    let (x, w) = (noise([40, 64], F32), noise([64, 48], F32));
    let both = |y: Expr| eval_all([y.clone(), y.square().sum(..).grad(&w)]).map(|it| it.map(bits));
    let exact = both(x.tanh().matmul(&w))?;
    in_bf16(1, || {
        // These expressions differ only in precision, and their plans must not be mixed up.
        for _ in 0..2 {
            assert!((both(x.tanh().matmul(&w))? != exact) == has_bf16());
            assert!(both(with_precision(Precision::F32, || x.tanh().matmul(&w)))? == exact);
            let built_outside = x.tanh().matmul(&w);
            assert!(with_precision(Precision::F32, || both(built_outside))? == exact);
            assert!(both(with_precision(Precision::Tf32, || x.tanh().matmul(&w)))? == exact);
        }
        Ok(())
    });
    let (image, wide) = (noise([2, 1, 24, 24], F32), noise([40, 40], F64));
    let others =
        || eval_all([image.exp().avg_pool([6, 6]), x.exp().softmax(1), wide.exp().matmul(&wide)]);
    assert!(in_bf16(1, others).map(bits) == others()?.map(bits));
    Ok(())
}

#[test]
fn what_only_products_read_is_stored_as_bf16() -> Result<()> {
    let (x, w) = (noise([1024, 1024], F32), noise([1024, 16], F32));
    let peak =
        |value: Expr| in_bf16(1, || value.eval().and_then(|_| current::stats())).bytes_peak >> 20;
    let hidden = x.tanh();
    assert_eq!(peak(hidden.clone().matmul(&w)), if has_bf16() { 2 } else { 4 });
    assert_eq!(peak(hidden.clone().matmul(&w) + hidden.softmax(1).slice(1, ..16)) / 4, 2);
    Ok(())
}

#[test]
fn i8_is_within_two_percent_even_beside_outliers() {
    on_every_device(|| {
        for [m, n, k] in [[1, 1, 32], [7, 70, 96], [20, 33, 2400]] {
            let (mut x, w) = (Blob::gaussian([m, k], 0.5, 1)?, Blob::gaussian([n + 20, k], 0, 1)?);
            scale(30, &mut x.slice_mut(1, 3..4)?)?;
            let packed = Quantized::new(&w, Encoding::I8)?;
            assert!(relative_error(packed.dequantize(), &w) < 0.0095);
            for size in [1e-30, 1.0, 1e30] {
                let error = relative_error(packed.linear(&x * size) / size, x.matmul(w.t()));
                assert!(error < 0.02, "{m} x {n} x {k} at {size}: {error}");
            }
            let again = Quantized::from_bytes(packed.shape(), Encoding::I8, &packed.to_bytes()?)?;
            assert!(bits(again.linear(&x).eval()?) == bits(packed.linear(&x).eval()?));
        }
        let (packed, mut x) =
            (Quantized::new(noise([3, 64], F32), Encoding::I8)?, filled([3, 64], F32, 0));
        x.as_mut_slice()?[70] = f32::NAN;
        assert_expr(packed.linear(&x), [0.0, 0.0, 0.0, NAN, NAN, NAN, 0.0, 0.0, 0.0]);
        assert_error(Quantized::new(noise([3, 40], F32), Encoding::I8), ErrorKind::Shape, &["I8"]);
        assert_error(
            Quantized::new(filled([1, 32], F32, INF), Encoding::I8),
            ErrorKind::Argument,
            &["row 0"],
        );
        Ok(())
    });
}

#[test]
#[cfg(feature = "io")]
fn gguf_refuses_i8_by_name() -> Result<()> {
    let (folder, matrix) =
        (tempfile::tempdir().unwrap(), Quantized::new(noise([3, 64], F32), Encoding::I8)?);
    let saved = io::GgufWriter::new().quantized("w", &matrix).save(folder.path().join("w.gguf"));
    assert_error(saved, ErrorKind::Unsupported, &["no I8 encoding"]);
    Ok(())
}

#[test]
fn bytes_convolve_and_multiply_exactly_by_kept_weights() {
    on_every_device(|| {
        let bytes = |shape: &[usize]| (noise(shape, F32).expr() * 128).floor().cast(I8).eval();
        let (x, mut w, mut b) =
            (bytes(&[2, 132, 5, 6])?, bytes(&[70, 132, 3, 3])?, bytes(&[1980, 70])?);
        let padded = [2, 3]
            .into_iter()
            .fold(x.cast(F64), |x, axis| x.pad(axis, [1, 1], Pad::Constant(-7.0)));
        let rows = x.expr().reshape([2, 2, INFER]);
        let expected =
            [padded.conv(w.cast(F64), Slide::new()), rows.clone().cast(F64).matmul(b.cast(F64))];
        let expected = eval_all(expected.map(|it| it.round() * 0.5))?.map(values);
        for keeps in [false, true, true] {
            [&mut w, &mut b].into_iter().for_each(|it| it.keep_packed(keeps));
            let ours = [x.int_conv(&w, -7, Slide::new().padding(1)), rows.clone().int_matmul(&b)];
            for (ours, expected) in ours.into_iter().zip(&expected) {
                assert_expr(ours.cast(F32) * 0.5, expected.iter().copied());
            }
        }
        assert_error(
            x.cast(U8).int_conv(&w, 0, Slide::new()).eval(),
            ErrorKind::DType,
            &["x is u8"],
        );
        assert_error(
            x.int_conv(&w, 0, Slide::new().groups(2)).eval(),
            ErrorKind::Shape,
            &["`groups` must be 1"],
        );
        assert_error(x.int_conv(&w, &x, Slide::new()).eval(), ErrorKind::Shape, &["int_conv"]);
        Ok(())
    });
}

#[test]
fn products_of_bytes_are_exact() {
    on_every_device(|| {
        let bytes = |shape: [usize; 3], dtype| {
            (noise(shape, F32).expr() * 128 + if dtype == U8 { 128 } else { 0 })
                .floor()
                .cast(dtype)
                .eval()
        };
        for (left, right) in [(I8, I8), (U8, I8), (I8, U8), (U8, U8)] {
            let (a, b) = (bytes([2, 7, 1300], left)?, bytes([1, 1300, 19], right)?);
            assert_expr(a.expr().int_matmul(&b), values(a.cast(F64).matmul(b.cast(F64)).eval()?));
        }
        let (row, column) = (filled([1, 40_000], U8, 255), filled([40_000, 1], U8, 255));
        assert_expr(row.expr().int_matmul(&column), [(255 * 255 * 40_000u32).cast_signed()]);
        assert_expr(filled([2, 0], I8, 0).expr().int_matmul(filled([0, 1], I8, 0)), [0, 0]);
        assert_error(row.cast(I32).int_matmul(&column).eval(), ErrorKind::DType, &["a is i32"]);
        assert_error(row.expr().int_matmul(&row).eval(), ErrorKind::Shape, &["int_matmul"]);
        Ok(())
    });
}

#[test]
fn norms_with_f32_parameters_take_16_bit_inputs() {
    on_present_devices(|| {
        let (layer, rms, group, batch) =
            (LayerNorm::new(4)?, RmsNorm::new(4)?, GroupNorm::new(2, 4)?, BatchNorm::new(4)?);
        for dtype in [F16, BF16] {
            let x = noise([6, 4], dtype);
            let [narrow, wide] = [x.expr(), x.cast(F32)].map(|x| {
                [layer.forward(&x), rms.forward(&x), group.forward(&x), batch.forward(&x)]
            });
            for (narrow, wide) in narrow.into_iter().zip(wide) {
                assert_eq!(narrow.dtype()?, dtype);
                assert_expr(narrow, values(wide.cast(dtype).eval()?));
            }
        }
        Ok(())
    });
}

#[test]
fn f16_training_scales_its_loss() {
    on_present_devices(|| {
        // The gradient of the product is 1e-8, which is 0 as an `f16`.
        let (x, mut w) = (filled([1, 1], F16, 1), filled([1, 1], F16, 1));
        let mut sgd = Optimizer::sgd(&w, 1e-3)?;
        sgd.backward(&w, x.matmul(&w).cast(F32).sum(..) * 1e-8)?;
        assert_close((sgd.gradients().next().unwrap().1 * 1e8).eval()?, [1], 0.01);
        sgd.zero_grad();

        // This loss overflows until the loss scale has come down. That takes more skipped steps than would otherwise
        // raise an error.
        for _ in 0..20 {
            sgd.step(&mut w, |w| x.matmul(&**w).cast(F32).sum(..) * 2e4)?;
        }
        assert!(sgd.skipped_steps()? >= 9 && sgd.steps()? > 0 && w.item()? < -18.0);
        let mut resumed = Optimizer::sgd(&w, 1e-3)?;
        resumed.load_from(sgd.named())?;
        resumed.step(&mut w, |w| x.matmul(&**w).cast(F32).sum(..) * 2e4)?;
        assert_eq!(resumed.skipped_steps()?, 0);
        resumed.load_from(sgd.named().into_iter().filter(|(name, _)| name != "log2_loss_scale"))?;

        let failure = (0..40).find_map(|_| sgd.step(&mut w, |w| (&**w * NAN).sum(..)).err());
        assert!(failure.unwrap().to_string().contains("in a row"));
        Ok(())
    });
}

#[test]
fn a_16_bit_parameter_that_is_set_between_updates_wins_over_its_master_copy() {
    on_present_devices(|| {
        let mut w = filled([3], BF16, 1);
        let mut sgd = Optimizer::sgd(&w, 1.0 / 1024.0)?;
        let mut four_steps =
            |w: &mut Blob| (0..4).try_for_each(|_| sgd.step(w, |w| w.sum(..)).map(drop));
        four_steps(&mut w)?;
        assert_values(&w, [1.0 - 1.0 / 256.0; 3]);
        w.as_mut_slice()?[1] = bf16::from_f32(0.5);
        four_steps(&mut w)?;
        assert_values(&w, [1.0 - 1.0 / 128.0, 0.5 - 1.0 / 256.0, 1.0 - 1.0 / 128.0]);
        Ok(())
    });
}
