//! The optimisers, against their textbook rules on plain numbers.

use blobmath::{DType::*, nn::*, optim::Optimizer, *};

use crate::{
    common::*,
    heap::ALLOCATIONS,
    models::{Model, all_bits},
};

type SetUp = fn(&Blob) -> Result<Optimizer>;

/// Computes the new weight from the old weight, its gradient, two state values and the step number.
type Textbook = fn(f64, f64, &mut [f64; 2], i32) -> f64;

fn adam(w: f64, g: f64, [m, v]: &mut [f64; 2], step: i32, [first, second, eps]: [f64; 3]) -> f64 {
    (*m, *v) = (first * *m + (1.0 - first) * g, second * *v + (1.0 - second) * g * g);
    w - 0.1 * (*m / (1.0 - first.powi(step))) / ((*v / (1.0 - second.powi(step))).sqrt() + eps)
}

#[test]
fn each_method_follows_its_rule() {
    const USUAL: [f64; 3] = [0.9, 0.999, 1e-8];
    let cases: [(SetUp, Textbook); 7] = [
        (|w| Optimizer::sgd(w, 0.1), |w, g, _, _| w - 0.1 * g),
        (
            |w| Optimizer::sgd(w, 0.1)?.momentum(0.9)?.weight_decay(0.2),
            |w, g, [v, _], _| {
                *v = 0.9 * *v + g + 0.2 * w;
                w - 0.1 * *v
            },
        ),
        (
            |w| Optimizer::sgd(w, 0.1)?.nesterov(0.9),
            |w, g, [v, _], _| {
                *v = 0.9 * *v + g;
                w - 0.1 * (g + 0.9 * *v)
            },
        ),
        (|w| Optimizer::adam(w, 0.1), |w, g, state, step| adam(w, g, state, step, USUAL)),
        (
            |w| Optimizer::adam(w, 0.1)?.weight_decay(0.2)?.betas(0.5, 0.7)?.eps(0.3),
            |w, g, state, step| adam(w, g + 0.2 * w, state, step, [0.5, 0.7, 0.3]),
        ),
        (|w| Optimizer::adamw(w, 0.1), |w, g, state, step| adam(w * 0.999, g, state, step, USUAL)),
        (
            |w| Optimizer::sgd(w, 0.4)?.warm_up(2).cosine(5, 0.0),
            |w, g, _, step| w - [0.2, 0.4, 0.4, 0.3, 0.1, 0.0][step as usize - 1] * g,
        ),
    ];
    on_every_device(|| {
        for (set_up, textbook) in cases {
            let mut w = blob([2], F64, [1.0, -2.0]);
            let (mut optimizer, mut plain) = (set_up(&w)?, [1.0, -2.0].map(|w| (w, [0.0; 2])));
            for step in 1..=6 {
                optimizer.step(&mut w, |w| w.sin().sum(..))?;
                plain.iter_mut().for_each(|(w, state)| *w = textbook(*w, w.cos(), state, step));
                assert_close(&w, plain.map(|(w, _)| w), 1e-12);
            }
        }
        Ok(())
    });
}

#[test]
fn adam_adds_eps_after_its_corrections_and_does_not_divide_zero_by_zero() {
    for_floats(|dtype| {
        let mut w = filled([], dtype, 1);
        Optimizer::adam(&w, 0.1)?.step(&mut w, |w| w.expr() * 0.0)?;
        assert_values(&w, [1]);
        if dtype.size() >= 4 {
            Optimizer::adam(&w, 0.1)?.step(&mut w, |w| w.expr() * 1e-8)?;
            assert_close(&w, [0.95], 1e-6);
        }
        Ok(())
    });
}

#[test]
fn steps_too_small_for_sixteen_bits_add_up_and_a_value_set_from_outside_holds() {
    on_every_device(|| {
        let mut w = filled([2], BF16, 1);
        let mut sgd = Optimizer::sgd(&w, 1.0 / 4096.0)?.momentum(1e-9)?;
        (0..256).try_for_each(|_| sgd.step(&mut w, |w| w.sum(..)).map(drop))?;
        assert_values(&w, [0.9375; 2]);
        assert!(sgd.named()[1..].iter().all(|(_, state)| state.dtype() == F32));
        assign(&mut w, 8)?;
        sgd.step(&mut w, |w| w.sum(..))?;
        assert_values(&w, [8; 2]);
        Ok(())
    });
}

#[test]
fn groups_have_their_own_rate_and_decay() -> Result<()> {
    let mut model = [1.0; 4].map(|value| filled([], F64, value));
    let mut sgd = Optimizer::sgd(&model, 0.5)?
        .weight_decay_for(|name, _| name == "1", 0.0)?
        .weight_decay(1.0)?
        .rate_factor_for(|name, _| name == "2", 0.25)?
        .freeze(|name, _| name == "3")?;
    sgd.step(&mut model, |model| stack(0, model.iter()).sum(..))?;
    assert_expr(stack(0, &model), [0.0, 0.5, 0.75, 1.0]);
    assert_error(
        sgd.freeze(|name, _| name == "4"),
        ErrorKind::Argument,
        &["no parameter", file!()],
    );
    Ok(())
}

#[test]
fn micro_batches_add_up_and_are_clipped_together_without_a_wait() {
    on_every_device(|| {
        let mut model = vec![filled([2], F32, 0), filled([], F64, 0)];
        let (mut sgd, before) = (Optimizer::sgd(&model, 1.0)?.clip_norm(1.5)?, current::stats()?);
        for share in [0.25, 0.75] {
            sgd.backward(&model, (model[0].sum(..).cast(F64) * 2 + &model[1]) * share)?;
        }
        sgd.update(&mut model)?;
        assert_eq!(current::stats()?.bytes_downloaded, before.bytes_downloaded);
        assert_close(&model[0], [-1.0; 2], 1e-6);
        assert_close(&model[1], [-0.5], 1e-6);
        Ok(())
    });
}

#[test]
fn a_step_that_fails_changes_nothing_and_names_its_cause() -> Result<()> {
    let mut model = Linear::new(2, 3)?;
    let mut adam = Optimizer::adam(&model, 0.1)?;
    let (before, argument) = ((all_bits(&model), all_bits(&adam)), ErrorKind::Argument);
    assert_error(
        adam.step(&mut model, |it| it.weight.sum(..)),
        argument,
        &["bias", "not frozen", file!()],
    );
    assert_error(
        adam.step(&mut model, |it| it.forward(&[1f32; 2])),
        ErrorKind::Shape,
        &["one element"],
    );
    assert!(adam.step(&mut model, |it| it.forward(&[1f32; 2]).cross_entropy(0, 3)).is_err());
    assert_error(adam.update(&mut model), argument, &["no gradient"]);
    assert_error(
        adam.step(&mut Linear::new(3, 3)?, |it| it.weight.sum(..)),
        argument,
        &["weight is f32 (3,3)"],
    );
    assert_error(adam.step(&mut model.weight, |it| it.sum(..)), argument, &["1 parameters"]);
    assert!((all_bits(&model), all_bits(&adam)) == before);
    assert_error(Optimizer::sgd(&model, f64::NAN), argument, &["sgd", "the learning rate"]);
    assert_error(adam.momentum(0.9), argument, &["for SGD"]);
    Ok(())
}

struct Run {
    model: Model,
    adamw: Optimizer,
}
parameters!(Run { model, adamw });

impl Run {
    fn new(dtype: DType) -> Result<Run> {
        let mut model = Model::new(40)?;
        model.set_dtype(dtype)?;
        let adamw = Optimizer::adamw(&model, 0.02)?.warm_up(3).cosine(30, 0.0)?.clip_norm(1.0)?;
        Ok(Run { model, adamw })
    }

    fn train(&mut self, rows: usize, steps: usize) -> Result<f64> {
        let ids = range(0, rows as i32 * 8, 1, 1).remainder(7).reshape([rows, 8]).eval()?;
        (0..steps)
            .try_fold(0.0, |_, _| self.adamw.step(&mut self.model, |it| it.loss(&ids))?.item())
    }
}

#[test]
#[cfg(feature = "io")]
fn a_model_learns_and_resumes_to_the_bit() {
    on_every_device(|| {
        for dtype in [F32, BF16] {
            let (file, mut run) =
                (tempfile::NamedTempFile::new().unwrap().into_temp_path(), Run::new(dtype)?);
            let first = run.train(2, 2)?;
            run.save(&file)?;
            let (mut resumed, random) = (Run::new(dtype)?, current::rng_state()?);
            assert!(run.train(2, 20)? < first / 20.0);
            resumed.load(&file)?;
            current::set_rng_state(random)?;
            resumed.train(2, 20)?;
            assert!(all_bits(&resumed) == all_bits(&run) && resumed.adamw.steps()? == 22);
        }
        Ok(())
    });
}

#[test]
fn training_has_the_same_bits_at_any_thread_count_and_allocates_nothing_once_warm() {
    let bits_with = |threads| {
        on(&Device::cpu(), threads, || {
            current::seed(1)?;
            let mut run = Run::new(F32)?;
            run.train(64, 2)?;
            run.train(64, 2)?;
            let (warm, heap) = (current::stats()?, ALLOCATIONS.get());
            run.train(64, 3)?;
            // Waking a worker that sleeps takes a few bytes.
            assert!(threads > 1 || ALLOCATIONS.get() == heap);
            let stats = current::stats()?;
            assert_eq!((stats.plans, stats.allocations), (warm.plans, warm.allocations));
            Ok(all_bits(&run))
        })
    };
    assert!(bits_with(1) == bits_with(2) && bits_with(1) == bits_with(5));
}

#[test]
fn moments_without_a_gradient_reach_0_and_are_never_subnormal() {
    let set_ups: [SetUp; 3] = [
        |w| Optimizer::adam(w, 0.1)?.betas(0.9, 0.95),
        |w| Optimizer::adam(w, 0.1)?.betas(0.3, 0.8),
        |w| Optimizer::sgd(w, 0.1)?.momentum(0.9),
    ];
    for set_up in set_ups {
        on(&Device::cpu(), 1, || {
            let mut w = blob([3], F32, [1.0, -2.0, 1e-3]);
            let mut optimizer = set_up(&w)?;
            let moments = |optimizer: &Optimizer| {
                let state = optimizer.named().into_iter().filter(|(_, it)| it.dtype() == F32);
                state.flat_map(|(_, it)| values(it)).collect::<Vec<_>>()
            };
            for step in 0..1800 {
                optimizer.step(&mut w, |w| (w.square() * f64::from(step == 0)).sum(..))?;
                assert!(
                    !moments(&optimizer).iter().any(|&it| (it as f32).is_subnormal()),
                    "{step}"
                );
                assert!(step > 20 || moments(&optimizer).iter().all(|&it| it != 0.0));
            }
            assert!(moments(&optimizer).iter().all(|&it| it == 0.0));
            Ok(())
        });
    }
}
