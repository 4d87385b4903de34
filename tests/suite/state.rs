//! Plans that write state beside their results, and slices whose starts are arguments of a plan.

use blobmath::{DType::*, nn::*, *};

use crate::common::*;

#[test]
fn results_see_the_old_destinations_or_the_new() {
    on_every_device(|| {
        let (mut a, mut b) = (blob([3], F32, [1, 2, 3]), blob([2], F32, [10, 20]));
        let [old, new, cache] = update_and_eval([&mut a, &mut b], |[a, b]| {
            let (next, appended) =
                (a.clone().flip(0) * 2, b.slice_scatter(0, 1, a.clone().sum(keepdims(0))));
            ([a, next.clone() + 1, appended.clone()], [next + appended.clone().sum(..), appended])
        })?;
        assert_values(old, [1, 2, 3]);
        assert_values(new, [7, 5, 3]);
        assert_values(cache, [10, 6]);
        assert_values(&a, [22, 20, 18]);
        assert_values(&b, [10, 6]);

        // The old value has another reader, so this is not in place.
        let [total] =
            update_and_eval([&mut a], |[a]| ([a.clone().sum(..)], [a.slice_scatter(0, 0, &b)]))?;
        assert_values(total, [60]);
        update(&mut a, |a| a.clone().slice_scatter(0, 1, a.slice(0, ..2)))?;
        assert_values(&a, [10, 10, 6]);
        Ok(())
    });
}

#[test]
fn an_error_after_an_append_leaves_the_cache_as_it_was() {
    on_every_device(|| {
        let (mut cache, mut lent) = (m(F32), [1f32, 2.0]);
        let outcome =
            update_and_eval([&mut cache.view_mut(), &mut lent.as_view_mut()], |[cache, lent]| {
                let cache = cache.slice_scatter(1, 1, Expr::from(9).broadcast([2, 2]));
                let lent = lent.slice_scatter(0, 0, Expr::from(9).unsqueeze(0));
                ([cache.clone().take(0, lent.clone())], [cache, lent])
            });
        assert_error(outcome, ErrorKind::Index, &["index[0] is 9"]);
        assert_values(&cache, 1..=6);
        assert_eq!(lent, [1.0, 2.0]);
        Ok(())
    });
}

#[test]
fn slice_scatter_checks_its_operands_and_has_gradients() {
    on_every_device(|| {
        let (x, row) = (m(F64), noise([1, 3], F64));
        assert_error(x.slice_scatter(0, 2, &row).eval(), ErrorKind::Index, &["slice_scatter"]);
        assert_error(x.slice_scatter(0, usize::MAX, &row).eval(), ErrorKind::Index, &[]);
        assert_error(x.slice_scatter(1, 0, &row).eval(), ErrorKind::Shape, &["(2,3)", "(1,3)"]);
        assert_error(x.slice_scatter(0, 0, m(F32)).eval(), ErrorKind::DType, &[]);
        assert_expr(x.slice_scatter(0, 2, row.expr().slice(0, ..0)), 1..=6);
        check_grad([&x, &row], |[x, row]| x.slice_scatter(0, 1, row).sin().prod(..))
    });
}

#[test]
fn each_decoded_token_replays_one_plan_and_copies_no_cache() {
    on_present_devices(|| {
        let [q, k, v] = [4, 2, 2].map(|heads| noise([heads, 12, 8], F32));
        let expected = q.attention(&k, &v, Attend::new().causal()).eval()?;
        let [mut keys, mut values] = [(); 2].map(|()| filled([2, 4096, 8], F32, NAN));
        for at in 0..12 {
            current::reset_stats()?;
            let live = current::stats()?.bytes_live;
            let token = |it: &'_ Blob| it.expr().slice(1, at..=at).eval();
            let [q, k, v] = [token(&q)?, token(&k)?, token(&v)?];
            let [y] = update_and_eval([&mut keys, &mut values], |[keys, values]| {
                let caches = [keys.slice_scatter(1, at, &k), values.slice_scatter(1, at, &v)];
                let [keys, values] = caches.clone().map(|it| it.slice(1, ..=at));
                ([q.attention(keys, values, Attend::new().causal())], caches)
            })?;
            let stats = current::stats()?;
            assert_close(y, crate::common::values(expected.slice(1, at..=at)?), 1e-5);
            if at > 0 && current::device()?.to_string() != "reference" {
                assert!(stats.plans == 0 && stats.bytes_peak < live + 20_000, "{stats}");
            }
        }
        Ok(())
    });
}

#[test]
fn attention_to_a_slice_of_a_cache_has_gradients() {
    on_every_device(|| {
        let [q, k, v] = [2, 5, 5].map(|len| noise([len, 3], F64));
        let loss = |k, v| q.attention(k, v, Attend::new().causal()).sin().sum(..);
        let sliced = loss(k.expr().slice(0, 1..4), v.expr().slice(0, 1..4));
        let viewed = loss(k.slice(0, 1..4)?.expr(), v.slice(0, 1..4)?.expr());
        for x in [&q, &k, &v] {
            assert_close(sliced.grad(x).eval()?, values(viewed.grad(x).eval()?), 1e-12);
        }
        Ok(())
    });
}

#[test]
fn slices_at_other_starts_share_a_plan() {
    on_every_device(|| {
        let (data, narrow) =
            (range(0, 240, 1, 1).reshape([40, 6]).cast(F32).eval()?, noise([40, 6], BF16));
        let mut plans = Vec::new();
        for start in [3, 0, 35, 17] {
            let (rows, columns) = (start..start + 5, start % 4..start % 4 + 3);
            let results = eval_all([
                data.expr().slice(0, rows.clone()).slice(1, columns.clone()).flip(..).sum(0),
                (&data * 2).slice(0, rows.clone()).step(0, -2).cumsum(0),
                data.expr().slice(0, ..1).matmul(narrow.cast(F32).slice(0, rows.clone()).t()),
                range(0, 40, 1, 1).slice(0, rows.clone()).cast(F32).softmax(0).argmax(0) + start,
            ]);
            plans.push(current::stats()?.plans);
            let (results, part) = (results?, data.slice(0, rows.clone())?);
            let sums = columns.rev().map(|column| 5 * column + 30 * start + 60);
            assert_values(&results[0], sums.map(|it| it as f64));
            assert_eq!(values(&results[1]), values((part.step(0, -2)? * 2).cumsum(0).eval()?));
            let product = dot(data.slice(0, ..1)?, narrow.slice(0, rows)?.cast(F32).t());
            assert_close(&results[2], values(product.eval()?), 1e-4);
            assert_values(&results[3], [4.0 + start as f64]);
            plans.push(current::stats()?.plans);
        }
        // The second start is 0, which as a scalar is a part of the key.
        assert_eq!(plans[3], plans[7]);
        Ok(())
    });
}

#[test]
fn a_destination_that_reads_a_moving_slice_of_itself_sees_the_old_one() {
    on_every_device(|| {
        for start in 0..3 {
            let mut x = blob([4], I32, 0..4);
            update(&mut x, |x| {
                concat(0, [x.clone().slice(0, start..start + 2) * 10, x.slice(0, ..2)])
            })?;
            assert_values(&x, [10 * start as i32, 10 * start as i32 + 10, 0, 1]);
        }
        Ok(())
    });
}

#[test]
fn a_step_by_hand_stores_the_running_statistics_or_is_refused() -> Result<()> {
    let (mut norm, x) = (BatchNorm::new(1)?, blob([2, 1], F32, [1, 5]));
    let loss = norm.forward(&x).square().mean(..);
    let outcome = (loss.clone() * 2).grad(&norm.weight).eval();
    assert_error(outcome, ErrorKind::Argument, &["running statistics", "`Optimizer`", file!()]);

    let mean = Tracked::in_loss(&loss)?.next(&norm.running_mean, &norm.running_mean).unwrap();
    let [gradient, mean] = eval_all([(loss * 2).grad(&norm.weight), mean])?;
    assert_close(gradient, [4], 1e-4);
    assert_close(mean, [0.3], 1e-6);

    norm.set_training(false);
    assert_expr(norm.forward(&x).sum(..).grad(&norm.bias), [2]);
    Ok(())
}
