//! Unfreezing, learning-rate schedules, weight averaging, sparse embeddings, and user-defined update rules and
//! gradients.

use blobmath::{DType::*, nn::*, optim::*, *};

use crate::{common::*, models::all_bits};

#[test]
fn an_unfrozen_parameter_starts_at_its_own_first_step() {
    on_every_device(|| {
        let mut model = [filled([], F64, 1), filled([], F64, 1)];
        let mut adam = Optimizer::adam(&model, 0.1)?.eps(0.0)?.freeze(|name, _| name == "1")?;
        for step in 0..6 {
            if step == 5 {
                assert_error(
                    adam.unfreeze(|name, _| name == "2"),
                    ErrorKind::Argument,
                    &["no parameter"],
                );
                adam.unfreeze(|_, _| true)?;
            }
            adam.step(&mut model, |[a, b]| a.expr() * 3 + b.square())?;
        }
        assert_close(stack(0, model).eval()?, [0.4, 0.9], 1e-12);
        Ok(())
    });
}

#[test]
fn a_skipped_update_is_no_missed_step() {
    on_every_device(|| {
        let train = |factors: &[f64]| {
            let mut model = [filled([], F64, 1), filled([], F64, 1)];
            let mut adam = Optimizer::adam(&model, 0.1)?.allow_unused(|name, _| name == "1")?;
            for &factor in factors {
                adam.step(&mut model, |[a, _]| a.square() * factor)?;
            }
            adam.step(&mut model, |[a, b]| a.square() * b)?;
            assert_error(
                adam.step(&mut model, |[_, b]| b.square()),
                ErrorKind::Argument,
                &["0, which is not frozen"],
            );
            Ok::<_, Error>([all_bits(&model), all_bits(&adam)])
        };
        assert_eq!(train(&[1.0, NAN, 2.0])?, train(&[1.0, 2.0])?);
        Ok(())
    });
}

#[test]
fn ranks_list_the_same_gradients_whichever_parameters_they_have_used() {
    on_every_device(|| {
        let mut model = [0, 1, 2].map(|_| filled([], F64, 1));
        let mut sgd = Optimizer::sgd(&model, 1.0)?.weight_decay(0.5)?.allow_unused(|_, _| true)?;
        sgd.backward(&model, &model[1] * 2)?;
        assert_eq!(sgd.gradients_mut().count(), 3);
        for (gradient, of_other_rank) in sgd.gradients_mut().zip([4, 8, 0]) {
            update(gradient, |own| own + of_other_rank)?;
        }
        sgd.update(&mut model)?;
        assert_expr(stack(0, model), [-3.5, -9.5, 1.0]);
        Ok(())
    });
}

#[test]
fn a_rule_of_ones_own_gets_the_step_and_the_scheduled_rate() {
    on_every_device(|| {
        let mut w = filled([2], F64, 0);
        let own = Optimizer::with_rule(&w, 1.0, ["sum"], |update, [sum]| {
            *sum = &*sum + update.gradient;
            update.weight + &*sum * update.step * update.rate
        })?;
        let mut own = own.schedule(|steps| [1.0, 10.0, 100.0, -1.0][steps as usize]);
        for factor in [1.0, NAN, 1.0, 1.0] {
            own.step(&mut w, |w| w.sum(..) * factor)?;
        }
        assert_eq!(own.steps()?, 3);
        assert_values(&w, [1 + 40 + 900; 2]);
        Ok(())
    });
    on(&Device::cpu(), 1, || {
        let mut w = filled([], F64, 1);
        let mut sgd = Optimizer::sgd(&w, 1.0)?.schedule(|_| NAN);
        assert_refused(
            &mut w,
            |w| sgd.step(w, |w| w.square()),
            ErrorKind::Argument,
            &["schedule's learning rate after 0 steps"],
        );
        assert!(Optimizer::with_rule(&w, 1.0, ["a", "a"], |update, _| update.weight).is_err());
        let mut muon = Optimizer::muon(&w, 0.1)?;
        assert_refused(&mut w, |w| muon.step(w, |w| w.square()), ErrorKind::Shape, &["muon_for"]);
        Ok(())
    });
}

#[test]
fn gradients_from_outside_add_up_and_have_a_norm() {
    on_every_device(|| {
        let mut model = [filled([], F32, 0), filled([], F32, 0)];
        let mut sgd = Optimizer::sgd(&model, 1.0)?.clip_norm(2.5)?;
        assert_error(sgd.gradient_norm(), ErrorKind::Argument, &["no gradient"]);
        sgd.add_gradients([("0", filled([], F64, 2))])?;
        assert_error(sgd.update(&mut model), ErrorKind::Argument, &["1 has no gradient"]);
        assert_error(
            sgd.add_gradients([("0", &model[0]), ("2", &model[0])]),
            ErrorKind::Argument,
            &["\"2\""],
        );
        assert_error(sgd.add_gradients([("1", [1f32; 2])]), ErrorKind::Shape, &["(2,)"]);
        sgd.backward(&model, &model[0] + &model[1] * 4)?;
        assert_eq!(sgd.gradient_norm()?, 5.0);
        sgd.update(&mut model)?;
        assert!((sgd.gradient_norm()? - 5.0).abs() < 1e-6);
        assert_close(stack(0, model).eval()?, [-1.5, -2.0], 1e-5);
        Ok(())
    });
}

#[test]
fn sparse_descent_agrees_with_dense_over_micro_batches_clipping_and_bad_batches() {
    on_every_device(|| {
        for dtype in [F64, BF16] {
            let first = noise([9, 3], dtype);
            let train = |is_sparse: bool| {
                let mut table = first.clone();
                let sgd = Optimizer::sgd(&table, 0.5)?.clip_norm(1.0)?;
                let mut sgd = if is_sparse { sgd.sparse(|_, _| true)? } else { sgd };
                for factor in [1.0, NAN, 2.0] {
                    let rows = |ids: &'static [i32]| {
                        table.take(0, ids).cast(dtype.compute()).sin().sum(..)
                    };
                    sgd.backward(&table, rows(&[4, 1, 4]) + rows(&[8]) * factor)?;
                    sgd.backward(&table, rows(&[1, 0]) + rows(&[]))?;
                    sgd.update(&mut table)?;
                }
                assert_eq!(sgd.skipped_steps()?, 1);
                Ok::<_, Error>(table)
            };
            assert_close(
                train(true)?,
                values(train(false)?),
                if dtype == F64 { 1e-14 } else { 0.01 },
            );
        }
        Ok(())
    });
}

#[test]
fn a_sparse_step_costs_only_its_rows_and_refuses_other_uses() {
    on(&Device::cpu(), 1, || {
        let mut table = Embedding::new(100_000, 8)?.padding_idx(0)?;
        let mut adam = Optimizer::adam(&table, 0.1)?.sparse(|_, _| true)?;
        current::reset_stats()?;
        adam.step(&mut table, |table| table.forward(&[0, 7]).sum(..))?;
        let stats = current::stats()?;
        assert!(stats.bytes_peak - stats.bytes_live < 1 << 16, "{stats}");
        assert_values(table.weight.index(0, 0)?, [0; 8]);

        let tied =
            adam.step(&mut table, |table| table.forward(&[7]).matmul(table.weight.t()).sum(..));
        assert_error(tied, ErrorKind::Argument, &["weight", "sparse"]);
        adam.backward(&table, table.forward(&[7]).sum(..))?;
        assert_eq!(adam.gradients_mut().count(), 0);
        assert_error(adam.update(&mut table), ErrorKind::Argument, &["gradients_mut"]);
        Ok(())
    });
}

#[test]
fn an_average_keeps_small_changes_copies_statistics_and_resumes() {
    on_every_device(|| {
        let mut norm = BatchNorm::new(1)?;
        norm.set_dtype(BF16)?;
        let mut average = Average::exponential(&norm, 0.999)?;
        for step in 0..=100 {
            average.update(&norm)?;
            assign(&mut norm.weight, 2)?;
            assign(&mut norm.running_mean, step)?;
            let earlier = std::mem::replace(&mut average, Average::exponential(&norm, 0.999)?);
            average.load_from(earlier.named())?;
        }
        average.copy_to(&mut norm)?;
        assert_close(&norm.weight, [2.0 - 0.999f64.powi(100)], 0.005);
        assert_values(&norm.running_mean, [99]);
        assert_error(average.update(&BatchNorm::new(2)?), ErrorKind::Shape, &["weight is (2,)"]);
        Ok(())
    });
}
