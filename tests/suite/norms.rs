//! The norms over channels, and running statistics.

use blobmath::{DType::*, ErrorKind, nn::*, optim::Optimizer, *};

use crate::common::*;

#[test]
fn the_gradient_of_an_rms_norms_first_output() {
    for_floats(|dtype| {
        let x = blob([3], dtype, [1, 2, 4]);
        assert_close(
            x.rms_norm(0.0).index(0, 0).grad(&x).eval()?,
            [0.35997, -0.036, -0.07199],
            1e-5,
        );
        Ok(())
    });
}

#[test]
fn both_are_layer_norms_over_other_axes() {
    on_every_device(|| {
        for (dtype, tolerance) in [(F64, 1e-12), (F32, 1e-4), (F16, 2e-3), (BF16, 2e-2)] {
            let x = (&noise([3, 6, 2, 5], dtype) + 20).eval()?;
            let groups = x.expr().reshape([3, 2, 30]).layer_norm(0.01).eval()?;
            assert_close(x.group_norm(2, 0.01).eval()?, values(groups), tolerance);
            let channels = x.expr().swap_axes(0, 1).flatten(1).layer_norm(0.01).eval()?;
            assert_close(x.batch_norm(0.01).swap_axes(0, 1).eval()?, values(channels), tolerance);
        }
        assert_error(noise([3, 6], F32).group_norm(4, 0.1).eval(), ErrorKind::Shape, &["4 groups"]);
        Ok(())
    });
}

fn statistics(norm: &BatchNorm) -> Vec<f64> {
    [&norm.running_mean, &norm.running_var, &norm.num_batches_tracked].map(values).concat()
}

#[test]
fn each_use_in_a_step_moves_the_statistics_once() {
    on_every_device(|| {
        let (mut norm, x, y) =
            (BatchNorm::new(1)?, blob([2, 1], F32, [6, 10]), blob([2, 1], F32, [0, 4]));
        norm.momentum = 0.5;
        let mut sgd = Optimizer::adam(&norm, 0.1)?;
        norm.forward(&x).eval()?;
        sgd.backward(&norm, norm.forward(&x).sum(..))?;
        sgd.backward(&norm, y.recompute(|y| norm.forward(y)).sum(..))?;
        assert_eq!(statistics(&norm), [0.0, 1.0, 0.0]);
        sgd.update(&mut norm)?;
        assert_eq!(statistics(&norm), [3.0, 6.25, 2.0]);
        sgd.step(&mut norm, |norm| (norm.forward(&y) * norm.forward(&y)).sum(..))?;
        assert_eq!(statistics(&norm), [2.25, 7.5625, 4.0]);

        norm.set_training(false);
        sgd.step(&mut norm, |norm| norm.forward(&x).sum(..))?;
        assert_eq!(statistics(&norm), [2.25, 7.5625, 4.0]);
        let expected = ((&x - 2.25) / 2.75 * &norm.weight + &norm.bias).eval()?;
        assert_close(norm.forward(&x).eval()?, values(expected), 1e-5);
        assert!(sgd.named().iter().all(|(name, _)| !name.contains("running")));
        Ok(())
    });
}

#[test]
fn for_inference_it_takes_no_pass_of_its_own() {
    let (x, layer, mut norm) = (
        noise([4, 8, 20, 20], F32),
        Conv::new(8, 8, [3, 3], Slide::new()).unwrap(),
        BatchNorm::new(8).unwrap(),
    );
    norm.set_training(false);
    let mut context = Context::builder(Device::cpu()).profile(true).build().unwrap();
    let report = context
        .run(|| norm.forward(layer.forward(&x)).relu().eval().and_then(|_| current::stats()));
    let report = report.unwrap().to_string();
    assert!(report.contains("conv") && !report.contains("18,18"), "{report}");
}
