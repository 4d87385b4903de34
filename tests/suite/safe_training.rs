//! Training never destroys a model: not by a NaN, a failed step, a checkpoint or a 16-bit dtype.

use blobmath::{DType::*, ErrorKind::Argument, nn::*, optim::Optimizer, *};

use crate::{common::*, models::all_bits};

struct Net {
    first: Linear,
    norm: BatchNorm,
    last: Linear,
}
parameters!(Net { first, norm, last });

impl Net {
    fn loss<'a>(&'a self, x: &'a Blob) -> Expr<'a> {
        self.last.forward(self.norm.forward(self.first.forward(x)).tanh()).square().mean(..)
    }
}

struct Run {
    net: Net,
    optimizer: Optimizer,
}
parameters!(Run { net, optimizer });

type SetUp = fn(&Net) -> Result<Optimizer>;

impl Run {
    fn new(dtype: DType, set_up: SetUp) -> Result<Run> {
        current::seed(3)?;
        let mut net =
            Net { first: Linear::new(3, 4)?, norm: BatchNorm::new(4)?, last: Linear::new(4, 2)? };
        net.set_dtype(dtype)?;
        Ok(Run { optimizer: set_up(&net)?, net })
    }

    fn step(&mut self, x: &Blob) -> Result<()> {
        self.optimizer.step(&mut self.net, |net| net.loss(x)).map(drop)
    }

    #[cfg(feature = "io")]
    fn backward(&mut self, x: &Blob) -> Result<()> {
        self.optimizer.backward(&self.net, self.net.loss(x)).map(drop)
    }
}

const ADAM: SetUp = |net| Optimizer::adam(net, 0.1);

fn spoilt(batch: &Blob, value: f64) -> Result<Blob> {
    let mut bad = batch.clone();
    assign(&mut bad.slice_mut(0, 1..2)?.slice(1, ..1)?, value).map(|()| bad)
}

#[test]
fn a_run_with_bad_batches_has_the_bits_of_one_without_them() {
    let set_ups: [(DType, SetUp); 3] = [
        (F32, ADAM),
        (BF16, |net| Optimizer::adamw(net, 0.1)?.warm_up(3).cosine(9, 0.0)?.clip_norm(0.1)),
        (F64, |net| {
            Optimizer::sgd(net, 0.1)?.momentum(0.9)?.weight_decay(0.1)?.warm_up(6).clip_norm(1.0)
        }),
    ];
    on_every_device(|| {
        for (dtype, set_up) in set_ups {
            let (mut clean, mut run, x) =
                (Run::new(dtype, set_up)?, Run::new(dtype, set_up)?, noise([5, 3], dtype));
            let bad = [spoilt(&x, NAN)?, spoilt(&x, INF)?];
            let before = current::stats()?.bytes_downloaded;
            for in_a_row in [1, 0, 4, 0, 0, 2, 4, 1] {
                (0..in_a_row).try_for_each(|turn| run.step(&bad[turn % 2]))?;
                [&mut run, &mut clean].into_iter().try_for_each(|it| it.step(&x))?;
            }
            run.step(&bad[0])?;
            assert_eq!(current::stats()?.bytes_downloaded, before);
            assert!(all_bits(&run) == all_bits(&clean), "{dtype}");
            assert_eq!((run.optimizer.steps()?, run.optimizer.skipped_steps()?), (8, 13));
            assert_eq!(run.optimizer.rate()?, clean.optimizer.rate()?);
        }
        Ok(())
    });
}

#[test]
fn five_skipped_updates_in_a_row_are_an_error_that_names_the_first_parameter_at_fault() {
    on_every_device(|| {
        let mut model = [1.0; 3].map(|value| filled([2], F32, value));
        let mut sgd = Optimizer::sgd(&model, 0.5)?;
        let mut step = |slopes: [f64; 3]| {
            sgd.step(&mut model, |[a, b, c]| {
                (a * slopes[0] + b * slopes[1] + c * slopes[2]).sum(..)
            })
        };
        step([1.0, INF, NAN])?;
        (0..if !GPUS.contains(&current::device()?) { 3 } else { 7 })
            .try_for_each(|_| step([NAN; 3]).map(drop))?;
        assert_error(step([NAN; 3]), Argument, &["in a row", "gradient of 1", file!()]);
        (0..6).try_for_each(|_| step([1.0; 3]).map(drop))?;
        assert_expr(stack(0, &model), [-2; 6]);
        Ok(())
    });
}

#[test]
fn finite_gradients_of_any_size_make_a_step() {
    on_every_device(|| {
        for (dtype, size) in [(F32, 1e20), (F32, 8e37), (F64, 1e200), (F64, 4e307)] {
            let slopes = blob([2], dtype, [3.0 * size, 4.0 * size]);
            let mut w = filled([2], dtype, 0);
            Optimizer::sgd(&w, 1.0)?
                .clip_norm(1.0)?
                .step(&mut w, |w| (w.expr() * &slopes).sum(..))?;
            assert_close(&w, [-0.6, -0.8], 1e-5);

            let mut adam = Optimizer::adam(&w, 0.1)?;
            adam.step(&mut w, |w| (w.expr() * &slopes).sum(..))?;
            assert_close(&w, [-0.7, -0.9], 1e-5);
            assert!(adam.named().iter().all(|(_, it)| values(it).iter().all(|it| it.is_finite())));
        }
        let mut w = filled([], F32, 1);
        Optimizer::adam(&w, 0.1)?.eps(0.0)?.step(&mut w, |w| w.expr() * 0.0)?;
        assert_values(&w, [1]);
        Ok(())
    });
}

#[test]
#[cfg(feature = "io")]
fn zero_grad_and_load_drop_what_waits_and_save_refuses_it() {
    on_every_device(|| {
        let (mut clean, mut run) = (Run::new(F32, ADAM)?, Run::new(F32, ADAM)?);
        let ([x, other], file) = (
            [(); 2].map(|()| noise([5, 3], F32)),
            tempfile::NamedTempFile::new().unwrap().into_temp_path(),
        );
        run.save(&file)?;
        run.backward(&other)?;
        assert_error(run.save(&file), Argument, &["`update` or `zero_grad`"]);
        assert_error(run.load_from(clean.net.named()), Argument, &["missing"]);
        assert_eq!(run.optimizer.gradients().count(), 6);
        run.load(&file)?;
        run.step(&x)?;
        run.backward(&other)?;
        run.optimizer.zero_grad();
        run.step(&x)?;
        (0..2).try_for_each(|_| clean.step(&x))?;
        assert!(all_bits(&run) == all_bits(&clean));
        Ok(())
    });
}

#[test]
fn a_failed_step_leaves_the_gradients_and_the_generator_as_they_were() {
    on_every_device(|| {
        let (mut w, dropout) = (filled([4], F32, 1), Dropout::new(0.5)?);
        let mut sgd = Optimizer::sgd(&w, 1.0)?.momentum(0.5)?;
        let before = current::rng_state()?;
        assert!(sgd.step(&mut w, |w| dropout.forward(w.expr()).cross_entropy(0, 9)).is_err());

        // With a state of the wrong shape, `backward` succeeds and `update` fails.
        *sgd.named_mut()[1].1 = filled([3], F32, 0);
        assert_error(
            sgd.step(&mut w, |w| dropout.forward(w.expr()).sum(..)),
            Argument,
            &["changed"],
        );
        assert_eq!(sgd.gradients().count(), 0);
        sgd.backward(&w, w.sum(..))?;
        assert!(sgd.step(&mut w, |w| w.sum(..)).is_err());
        assert_values(sgd.gradients().next().unwrap().1, [1; 4]);
        assert_eq!(current::rng_state()?, before);
        Ok(())
    });
}

#[test]
fn narrow_weights_with_f32_inputs_get_f32_gradients() {
    on_every_device(|| {
        for dtype in [F16, BF16] {
            let mut model = (Linear::new(2, 1)?, Embedding::new(3, 2)?);
            model.0.set_dtype(dtype).and(model.1.set_dtype(dtype))?;
            let (layer, table, x) = (&model.0, &model.1, [1.001e-8f32, 1e6]);
            let mut sgd = Optimizer::sgd(layer, 0.1)?;
            sgd.backward(layer, (layer.forward(&x) + layer.forward(&x)).sum(..) * 1.001)?;
            let gradients =
                Vec::from_iter(sgd.gradients().flat_map(|(_, it)| it.to_vec::<f32>().unwrap()));
            assert_eq!(gradients, [x[0], x[1], 1.0].map(|it| it * 1.001 * 2.0));

            let mut sgd = Optimizer::sgd(table, 0.1)?;
            sgd.backward(table, (table.forward(&[2, 2]).cast(F32) * &x).sum(..))?;
            assert_eq!(
                sgd.gradients().next().unwrap().1.to_vec::<f32>()?[4..],
                x.map(|it| it * 2.0)
            );
            assert_eq!(layer.forward(&x).grad(&layer.weight).eval()?.dtype(), dtype);
        }
        Ok(())
    });
}

#[test]
fn set_rate_replaces_the_schedule() -> Result<()> {
    let mut w = filled([], F64, 0);
    let mut sgd = Optimizer::sgd(&w, 1.0)?.warm_up(3).cosine(10, 0.5)?;
    sgd.set_rate(0.25)?;
    (0..12).try_for_each(|_| sgd.step(&mut w, |w| w.expr() * 1).map(drop))?;
    assert_eq!((w.item()?, sgd.rate()?), (-3.0, 0.25));
    Ok(())
}

#[test]
fn running_statistics_stay_f32_beside_16_bit_weights() {
    on_present_devices(|| {
        for (dtype, pair, statistics) in
            [(BF16, [9, 11], [10.0, 2.0]), (F16, [-2000, 2000], [0.0, 8e6])]
        {
            let (mut norm, x) = (BatchNorm::new(1)?, blob([2, 1], dtype, pair));
            norm.set_dtype(dtype)?;
            let mut sgd = Optimizer::sgd(&norm, 0.0)?;
            (0..100)
                .try_for_each(|_| sgd.step(&mut norm, |norm| norm.forward(&x).sum(..)).map(drop))?;
            assert_close(&norm.running_mean, [statistics[0]], 1e-3);
            assert_close(&norm.running_var, [statistics[1]], statistics[1] * 1e-4);
            norm.set_training(false);
            let y = norm.forward(&x).eval()?;
            assert_eq!((y.dtype(), norm.running_var.dtype()), (dtype, F32));
            assert_close(y, [-1.0, 1.0].map(|it| it / 2f64.sqrt()), 5e-3);
        }
        Ok(())
    });
}

#[test]
fn running_statistics_follow_the_calls_even_when_frozen() {
    on_every_device(|| {
        let [x, y] = [[6, 10], [0, 4]].map(|pair| blob([2, 1], F32, pair));
        let mut norm = BatchNorm::new(1)?;
        norm.momentum = 0.5;
        let mut sgd = Optimizer::sgd(&norm, 0.1)?.freeze(|_, _| true)?;
        sgd.step(&mut norm, |norm| {
            let (first, second) = (norm.forward(&x), norm.forward(&y));
            (second + first).sum(..)
        })?;
        assert_expr(concat(0, [&norm.running_mean, &norm.running_var]), [3.0, 6.25]);

        // No `f32` holds this variance, though the gradients would be finite.
        sgd.step(&mut norm, |norm| norm.forward(blob([2, 1], F32, [-3e25, 3e25])).sum(..))?;
        assert_expr(concat(0, [&norm.running_mean, &norm.running_var]), [1.5, 6.25]);
        assert_error(sgd.freeze(|name, _| name == "running_mean"), Argument, &["no parameter"]);
        for momentum in [NAN, -0.1, 1.5] {
            norm.momentum = momentum;
            assert_error(norm.forward(&x).eval(), Argument, &["momentum", file!()]);
        }
        Ok(())
    });
}

#[test]
fn a_batch_norm_loads_without_its_count() -> Result<()> {
    let (mut saved, mut norm) = (BatchNorm::new(2)?, BatchNorm::new(2)?);
    assign(&mut saved.running_mean, 7)?;
    norm.load_from(saved.named().into_iter().take(4))?;
    assert_values(&norm.running_mean, [7, 7]);
    assert_error(
        norm.load_from(saved.named().into_iter().take(3)),
        Argument,
        &["running_var is missing"],
    );
    Ok(())
}

#[test]
fn a_value_that_a_dtype_cannot_hold_is_refused() {
    on_every_device(|| {
        for (from, value, to) in
            [(F32, 1e5, F16), (BF16, -1e5, F16), (F64, 1e39, F32), (F32, 3.4e38, BF16)]
        {
            let mut large = [filled([2], from, 1), filled([2], from, value)];
            let mut model = [(); 2].map(|()| filled([2], to, 0));
            assert_error(model.load_from(large.named()), Argument, &["1 has a value too large"]);
            assert_error(large.set_dtype(to), Argument, &["set_dtype", "1 has a value too large"]);
            assert!(large[0].dtype() == from && values(&model[0]) == [0.0; 2]);
        }
        let mut mask = filled([2], F16, 0);
        mask.load_from(blob([2], F32, [-INF, 65519.0]).named())?;
        assert_values(mask, [-INF, 65504.0]);
        Ok(())
    });
}
