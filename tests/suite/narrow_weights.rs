//! Matrix products of `f32` inputs with 16-bit weights.

use blobmath::{DType::*, kernels::*, nn::Parameters, *};

use crate::{common::*, fusion::cost};

#[test]
fn a_cast_of_either_factor_folds_into_the_product() -> Result<()> {
    for dtype in [F16, BF16] {
        let (x, w, mut y) = (noise([5, 40], F32), noise([70, 40], dtype), noise([5, 70], F32));
        let expected = values(dot(&x, w.cast(F32).eval()?.t()).eval()?);
        for weights in [w.cast(F32).t(), w.t().cast(F32), w.cast(F32).unsqueeze(0).index(0, 0).t()]
        {
            assert_eq!(cost(|| assign(&mut y, dot(&x, weights.clone()))), (1, 0));
            assert_close(&y, expected.clone(), 1e-5);
        }
        let mut turned = y.view_mut().t()?;
        assert_eq!(cost(|| assign(&mut turned, dot(w.cast(F32), x.t()))), (1, 0));
        assert_close(&y, expected, 1e-5);
    }
    Ok(())
}

#[test]
fn what_is_rounded_on_its_way_stays_rounded_and_the_rest_does_not() {
    on_every_device(|| {
        let (x, fine) = (filled([1, 1], F32, 1), filled([1, 1], F32, 1.001));
        assert_expr(dot(&x, fine.cast(BF16).cast(F32)), [1]);
        let one = filled([1, 1], BF16, 1);
        let sum = (&one + 0.001953125).cast(F32);
        assert_expr(dot(&x, sum.clone()), values(sum.eval()?));
        assert_expr(dot(&fine, one.cast(F32)), [1.001f32]);
        assert_expr(dot(&x, Expr::from(3).cast(BF16).cast(F32).reshape([1, 1])), [3]);
        Ok(())
    });
}

#[test]
fn a_table_that_does_not_support_it_never_meets_two_dtypes() -> Result<()> {
    struct Plain(Box<dyn Kernels>);
    impl Kernels for Plain {
        fn base(&self) -> Option<&dyn Kernels> {
            Some(&*self.0)
        }
        fn supports(&self, _: Query) -> bool {
            false
        }
        fn run(&self, call: Call) -> Result<()> {
            if let (Some(op::Matmul { .. }), [a, b]) = (call.operation(), call.inputs()) {
                assert_eq!(a.dtype(), b.dtype());
            }
            assert_ne!(call.name(), "linear");
            self.0.run(call)
        }
    }
    let device =
        crate::common::register("one-dtype", |setup| Ok(Plain(open(&Device::cpu(), setup)?)))?;
    for device in PRESENT.iter().chain([&device]) {
        on(device, 1, || {
            let (x, w) = (filled([4, 32], F32, 127), filled([3, 32], BF16, 2));
            assert_expr(dot(&x, w.cast(F32).t()), [8128; 12]);
            assert_expr(Quantized::new(&w, Encoding::Q4_0)?.linear(&x), [8128; 12]);
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn a_kept_copy_has_16_bits_and_gives_a_row_the_same_bits_in_any_batch() {
    on(&Device::cpu(), 2, || {
        for (dtype, of_x) in [(F16, F32), (BF16, F32), (BF16, BF16), (F64, F64)] {
            let (x, mut w) = (noise([300, 700], of_x), noise([500, 700], dtype));
            w.keep_packed(true);
            let before = current::stats()?.bytes_live;
            let product = |rows: View| dot(rows, w.cast(of_x).t()).eval();
            drop(product(x.slice(0, ..1)?)?);
            let copy =
                (current::stats()?.bytes_live - before) as f64 / (w.len() * dtype.size()) as f64;
            assert!(dtype == F64 || (1.0..1.2).contains(&copy), "{copy} of {dtype}");
            let whole = product(x.view())?;
            for rows in [0..1, 299..300, 3..5, 5..8, 8..12, 10..17, 1..40] {
                assert!(bits(product(x.slice(0, rows.clone())?)?) == bits(whole.slice(0, rows)?));
            }
        }
        Ok(())
    });
}

#[test]
fn a_linear_layer_takes_f32s_and_has_gradients_in_each_dtype() {
    on_every_device(|| {
        let (mut layer, x) = (nn::Linear::new(3, 2)?, filled([1, 3], F32, 1.001));
        (layer.weight, layer.bias) = (m(BF16), Some(filled([2], BF16, 1)));
        assert_close(layer.forward(&x).eval()?, [7.006, 16.015], 1e-5);
        let loss = layer.forward(&x).sum(..);
        let [dx, dw] = eval_all([loss.grad(&x), loss.grad(&layer.weight)])?;
        assert_eq!((values(&dx), dx.dtype(), dw.dtype()), (vec![5.0, 7.0, 9.0], F32, BF16));
        Ok(())
    });
}

#[test]
fn an_attention_layer_with_16_bit_weights_takes_f32_inputs() {
    on_every_device(|| {
        let (mut layer, x) = (nn::MultiheadAttention::new(8, 2)?, noise([3, 8], F32));
        layer.set_dtype(BF16)?;
        let both = |layer: &nn::MultiheadAttention| {
            eval_all([layer.forward(&x, Attend::new()), layer.cross(&x, &x, Attend::new())])
        };
        let with_bf16 = both(&layer)?;
        layer.set_dtype(F32)?;
        for (got, expected) in with_bf16.iter().zip(both(&layer)?) {
            assert_eq!(got.dtype(), F32);
            assert_close(got, values(expected), 1e-6);
        }
        Ok(())
    });
}
