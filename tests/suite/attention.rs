//! Attention and rotary embeddings.

use blobmath::{DType::*, ErrorKind, nn::*, *};

use crate::common::*;

#[test]
fn the_last_query_sees_the_last_key() {
    on_every_device(|| {
        for dtype in FLOATS {
            let (keys, values) = (filled([3, 4], dtype, 1), blob([3, 1], dtype, [3, 6, 12]));
            let attended = |queries| {
                filled([queries, 4], dtype, 2)
                    .attention(&keys, &values, Attend::new().causal())
                    .eval()
            };
            assert_close(attended(2)?, [4.5, 7.0], 1e-6);
            assert_close(attended(5)?, [0.0, 0.0, 3.0, 4.5, 7.0], 1e-6);
        }
        Ok(())
    });
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_finite_gradients() {
    for_floats(|dtype| {
        let [q, k, v] = [(); 3].map(|()| noise([2, 3], dtype));
        let seen = Blob::from_vec([2, 1], vec![false, true])?;
        for mask in [seen.expr(), seen.select(0, -INF).cast(dtype)] {
            let y = q.attention(&k, &v, Attend::new().mask(mask));
            let loss = y.clone().sum(..);
            assert_expr(stack(0, [y, loss.grad(&q)]).index(1, 0), [0; 6]);
            assert_expr(stack(0, [&q, &k, &v].map(|it| loss.grad(it))).is_finite().all(..), [1]);
        }
        Ok(())
    });
}

#[test]
fn a_huge_bias_on_all_keys_leaves_the_weights_summing_to_one() {
    for_floats(|dtype| {
        let (q, v) = (filled([1, 2], dtype, 0), noise([4, 2], dtype));
        assert_expr(q.attention(&v, &v, Attend::new().mask(-1e30)).sum(..).grad(&v), [0.25; 8]);
        Ok(())
    });
}

#[test]
fn it_is_the_softmax_of_the_scores_at_any_rank_and_from_a_cache() {
    for_floats(|dtype| {
        let (q, cache) = (noise([2, 3, 4, 5, 8], dtype), noise([3, 40, 2, 2, 8], dtype));
        let [k, v] = [0, 1].map(|part| cache.expr().slice(1, ..11).index(2, part).swap_axes(1, 2));
        let weights =
            (q.matmul(k.clone().repeat(1, 2).swap_axes(-1, -2)) / 8f64.sqrt()).softmax(-1);
        let expected = weights.matmul(v.clone().repeat(1, 2)).eval()?;
        assert_close(q.attention(&k, &v, Attend::new()).eval()?, values(expected), 1e-6);
        assert_expr(
            q.attention(k.slice(2, ..0), v.slice(2, ..0), Attend::new()).abs().max(..),
            [0],
        );
        Ok(())
    });
}

#[test]
fn memory_is_linear_in_the_length() {
    let peak = |device: &Device, len: usize| {
        on(device, 2, || {
            let x = noise([len, 4], F32);
            x.attention(&x, &x, Attend::new().causal()).sum(..).grad(&x).eval()?;
            Ok(current::stats()?.bytes_peak)
        })
    };
    for device in GPUS.iter().chain([&Device::cpu()]) {
        assert!(peak(device, 1500) < 40 * 1500 * 4 * 4, "{device}");
    }
}

#[test]
fn the_bits_do_not_follow_the_threads() {
    let on_threads = |threads| {
        on(&Device::cpu(), threads, || {
            let (layer, x) = (MultiheadAttention::new(48, 3)?, noise([2, 410, 48], F32));
            let y = layer.forward(&x, Attend::new().causal());
            Ok(eval_all([y.clone().square().sum(..).grad(&x), y])?.map(bits))
        })
    };
    assert!(on_threads(1) == on_threads(2) && on_threads(1) == on_threads(5));
}

#[test]
fn crossing_with_itself_is_attending_to_itself() {
    on_every_device(|| {
        let (mut layer, x) = (MultiheadAttention::new(6, 2)?, noise([2, 5, 6], F32));
        layer.in_proj_bias = Some(noise([18], F32));
        let own = layer.forward(&x, Attend::new()).eval()?;
        assert_close(layer.cross(&x, &x, Attend::new()).eval()?, values(own), 1e-6);
        Ok(())
    });
}

#[test]
fn bad_operands_are_named() {
    let [q, k] = [[4, 5, 8], [3, 6, 8]].map(|shape| Blob::zeros(shape, F32).unwrap());
    let shape = |value: Expr, part: &str| assert_error(value.eval(), ErrorKind::Shape, &[part]);
    shape(q.attention(&k, &k, Attend::new()), "must divide the number of query heads");
    shape(q.attention(&q, &k, Attend::new()), "the same heads and positions");
    shape(q.attention(q.expr().swap_axes(-1, -2), &q, Attend::new()), "the same width");
    shape(
        q.attention(&q, &q, Attend::new().mask(&[true; 6])),
        "must broadcast to the shape of the scores",
    );
    shape(q.expr().swap_axes(-1, -2).rotary(Pairs::Halves, 1), "must be even");
    let vast = Expr::from(1).cast(F32).broadcast([1, 1 << (usize::BITS - 4)]);
    shape(vast.clone().attention(&vast, vast.clone().slice(1, ..1), Attend::new()), "too large");
    shape(q.rotary(Pairs::Halves, &[1.0; 8]), "the angles are");
    assert_error(
        q.attention(&q, &q, Attend::new().mask(&[1u8])).eval(),
        ErrorKind::DType,
        &["bool or f32"],
    );
    assert_error(
        q.attention(&q, &q, Attend::new().scale(NAN)).eval(),
        ErrorKind::Argument,
        &["NaN"],
    );
}

#[test]
fn rotations_pair_halves_or_neighbours_and_scores_see_only_distances() {
    for_floats(|dtype| {
        let (x, angles) = (blob([4], dtype, 1..=4), [std::f64::consts::FRAC_PI_2, 0.0]);
        assert_close(x.rotary(Pairs::Halves, &angles).eval()?, [-3, 2, 1, 4], 1e-6);
        assert_close(x.rotary(Pairs::Neighbours, &angles).eval()?, [-2, 1, 3, 4], 1e-6);
        let (rotary, x) = (Rotary::new(8, 100.0, Pairs::Halves)?, noise([2, 5, 8], dtype));
        let scores = |first| {
            rotary.forward(&x, first).matmul(rotary.forward(&x, first).swap_axes(-1, -2)).eval()
        };
        assert_close(scores(3)?, values(scores(7)?), 1e-5);
        Ok(())
    });
}

#[test]
fn both_passes_round_huge_scores_alike() {
    on_every_device(|| {
        for queries in 1..6 {
            let ([q, k], v) = ([queries, 8].map(|rows| noise([rows, 64], F32)), noise([8, 1], F32));
            let y = (&q * 5000).attention(&k * 5000, &v, Attend::new());
            assert_close(y.sum(..).grad(&v).sum(..).eval()?, [queries as f64], 1e-5);
        }
        Ok(())
    });
}
