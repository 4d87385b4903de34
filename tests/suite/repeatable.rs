//! Results are bit-identical at any thread count and memory address and, with `keep_packed`, in any batch.

use blobmath::{DType::*, Reducer::*, *};

use crate::common::*;

/// Runs each operation of the kernel table at a size that is large enough to be split among threads.
fn large_results(dtype: DType) -> Result<Vec<Blob>> {
    let (x, y, tall) =
        (noise([301, 530], dtype), noise([530, 211], dtype), noise([70_001, 3], dtype));
    let (mut grad, mut table, mut keys) = (x.clone(), noise([7, 530], dtype), tall.clone());
    let labels = (noise([301], F32).expr().abs() * 7).cast(I32).eval()?;
    let loss = cross_entropy(Loss::default().smoothing(0.1), &x, &labels, &mut grad)?;
    add_take_grad(Bounds::Check, &labels, &x, &mut table)?;
    let (mut order, mut gaussian) = (Blob::zeros([70_001, 3], U32)?, tall.clone());
    sample_permutation(&mut order)?;
    sample_gaussian(0, 1, &mut gaussian)?;
    sort_by_key(Order::Ascending, &mut keys, &mut order)?;
    let expressions = [
        dot(&x, &y).gelu(),
        dot(y.t(), x.t()),
        dot(&x, y.view().index(1, 0)?),
        dot(x.view().index(1, 0)?, &x),
        dot(tall.t(), &tall),
        dot(x.reshape([7, 43, 530])?, y.slice(1, ..9)?),
        x.expr().exp().reduce(Sum, &[0]),
        x.expr().reduce(Mean, &[1]),
        tall.expr().reduce(Sum, &[0]),
        tall.expr().square().reduce_all(Sum),
        x.expr().softmax(0),
        x.expr().layer_norm(1e-5),
        (x.t() * 30).tanh(),
    ];
    let values = expressions.into_iter().map(Expr::eval).collect::<Result<Vec<_>>>()?;
    Ok(values.into_iter().chain([loss, grad, table, keys, order, gaussian]).collect())
}

#[test]
fn any_thread_count_gives_the_same_bits() {
    for dtype in [F32, F64, BF16] {
        let [alone, others @ ..] =
            [1, 2, 7].map(|threads| on(&Device::cpu(), threads, || large_results(dtype)));
        for shared in others {
            for (index, (alone, shared)) in alone.iter().zip(shared).enumerate() {
                assert!(bits(alone) == bits(shared), "result {index} of {dtype}");
            }
        }
    }
}

#[test]
fn any_address_gives_the_same_bits() {
    on_present_devices(|| {
        let x = noise([37, 101], F32);
        let results_at = |offset: usize| {
            let mut buffer = Blob::zeros([offset + x.len()], F32)?;
            copy(&x, &mut buffer.slice_mut(0, offset..)?)?;
            let x = buffer.slice(0, offset..)?.reshape(x.shape())?.expr();
            let values = [x.clone().reduce_all(Sum), dot(x.clone(), x.clone().t()), x.softmax(1)];
            values.into_iter().map(|value| value.eval().map(bits)).collect::<Result<Vec<_>>>()
        };
        let aligned = results_at(0)?;
        [1, 3, 8]
            .into_iter()
            .try_for_each(|offset| results_at(offset).map(|moved| assert!(moved == aligned)))
    });
}

#[test]
fn with_packed_weights_a_row_does_not_depend_on_its_batch() {
    on(&Device::cpu(), 2, || {
        let (x, mut w) = (noise([70, 333], F32), noise([333, 333], F32));
        w.keep_packed(true);
        for w in [w.view(), w.t()] {
            let whole = dot(&x, &w).eval()?;
            for rows in [0..1, 69..70, 3..5, 10..17, 1..40] {
                let part = dot(x.slice(0, rows.clone())?, &w).eval()?;
                assert!(bits(part) == bits(whole.slice(0, rows)?));
            }
        }
        Ok(())
    });
}

#[test]
fn a_write_drops_the_packed_copy() {
    on_present_devices(|| {
        let (x, mut w) = (filled([8, 2], F32, 1), m(F32));
        w.keep_packed(true);
        assert_expr(dot(&x, &w), [5, 7, 9].repeat(8));
        scale(2, &mut w)?;
        assert_expr(dot(&x, &w), [10, 14, 18].repeat(8));
        w.as_mut_slice::<f32>()?[0] = 0.0;
        assert_expr(dot(&x, &w), [8, 14, 18].repeat(8));
        Ok(())
    });
}
