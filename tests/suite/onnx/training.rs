//! An imported model has parameters and gradients.

use blobmath::{
    nn::{Module, Parameters},
    optim::Optimizer,
};

use super::*;
use crate::common::*;

#[test]
fn training_lowers_the_loss_and_later_runs_use_the_new_weights() {
    on_present_devices(|| {
        let (mut model, images) = (Model::open(CLASSIFIER)?, noise([4, 3, 8, 8], DType::F32));
        let loss = |model: &Model| {
            model.run([("images", &images)], ["logits"])?[0].cross_entropy(1, &[3, 1, 4, 1]).item()
        };
        let (before, mut adam) = (loss(&model)?, Optimizer::adam(&model, 0.03)?);
        for _ in 0..25 {
            adam.step(&mut model, |model| {
                model.forward(images.expr()).cross_entropy(1, &[3, 1, 4, 1])
            })?;
        }
        let after = loss(&model)?;
        assert!(after < before * 0.7, "from {before} to {after}");
        assert!(
            (model.forward(images.expr()).cross_entropy(1, &[3, 1, 4, 1]).item()? - after).abs()
                < 1e-5
        );
        Ok(())
    });
}

#[test]
fn gradients_pass_cuts_and_steps_on_weights_alone() {
    let lines = "in x; const w:f32[3]=1,2,3 scales:f32[1]=1 zero:f32[]=0; v = Mul(w, w); h = Mul(x, v); r = Resize(h, , scales)
        kept = Greater(r, zero); y = Compress(r, kept); out y";
    on_present_devices(|| {
        let (mut model, x) = (load(lines)?, blob([3], DType::F32, [1, -1, 2]));
        assert_eq!(Vec::from_iter(model.named().iter().map(|it| it.0.to_string())), ["w"]);
        assert_values(run(&model, &x)?, [1, 18]);
        Optimizer::sgd(&model, 0.125)?.step(&mut model, |model| model.forward(x.expr()).sum(..))?;
        assert_values(model.named()[0].1, [0.75, 2.0, 1.5]);
        assert_values(run(&model, &x)?, [0.5625, 4.5]);
        Ok(())
    });
}

#[test]
fn running_statistics_move_only_in_a_graph_for_training() -> Result<()> {
    for (mode, mean) in [(0, 0.0), (1, 1.5)] {
        let mut model = load(&format!(
            "in x; const scale:f32[1]=1 bias:f32[1]=0 mean:f32[1]=0 var:f32[1]=1
            y = BatchNormalization(x, scale, bias, mean, var) momentum=0.5 training_mode={mode}; out y"
        ))?;
        let x = blob([2, 1], DType::F32, [2, 4]);
        Optimizer::sgd(&model, 0.5)?.step(&mut model, |model| model.forward(x.expr()).sum(..))?;
        assert_values(model.named()[1].1, [-1]);
        assert_values(model.named()[2].1, [mean]);
    }
    Ok(())
}
