//! The paths of layers in errors, and the search for a NaN.

use blobmath::{DType::*, nn::*, optim::Optimizer, *};

use crate::common::*;

struct Block {
    up: Linear,
    tokens: Embedding,
}
parameters!(Block { up, tokens });

struct Model {
    blocks: Vec<Block>,
}
parameters!(Model { blocks });

#[test]
fn an_error_names_the_layer_at_fault() -> Result<()> {
    let block = |index| {
        Ok(Block {
            up: Linear::new(if index == 7 { 5 } else { 4 }, 4)?,
            tokens: Embedding::new(3, 4)?,
        })
    };
    let mut model = Model { blocks: (0..12).map(block).collect::<Result<_>>()? };
    let mut sgd = Optimizer::sgd(&model, 0.1)?;
    model.blocks[7].name_layers();
    let failure = sgd.step(&mut model, |model| {
        model.blocks.iter().fold(Expr::from(&[1f32; 4]), |x, it| it.up.forward(x)).sum(..)
    });
    assert!(!format!("{failure:?}").contains("blocks.8"));
    assert_error(failure, ErrorKind::Shape, &["blocks.7.up: Linear::forward", "debugging.rs"]);
    assert_error(
        model.blocks[2].tokens.forward(&[3]).eval(),
        ErrorKind::Index,
        &["blocks.2.tokens.weight"],
    );
    Ok(())
}

fn detecting(body: impl Fn() -> Result<()>) {
    for device in PRESENT.iter() {
        Context::builder(device.clone()).detect_nan(true).build().unwrap().run(&body).unwrap();
    }
}

#[test]
fn the_operation_that_made_a_nan_is_named_with_its_line() {
    detecting(|| {
        let mut x = blob([2], F32, [0, 4]);
        let (root, line) = ((&x - 1).sqrt(), line!());
        let at = format!("debugging.rs:{line}:");
        assert_error(
            (root.clone().exp() * 2).sum(..).eval(),
            ErrorKind::Argument,
            &["sqrt made a NaN", &at],
        );
        // A NaN that a mask hides is not reported, even when the expression also has a NaN that is.
        let hidden = x.gt(1).select(root, 0);
        hidden.clone().eval()?;
        assert_error((hidden + (-&x).log()).eval(), ErrorKind::Argument, &["log made a NaN"]);
        assert_refused(
            &mut x,
            |x| update(x, |x| &x / &x),
            ErrorKind::Argument,
            &["div made a NaN"],
        );

        // Both square roots have an infinite derivative at 0, so the gradient of their difference is NaN.
        let (difference, line) = (x.sqrt() - x.sqrt() * 2, line!());
        let parts = ["the gradient of sqrt made a NaN", &format!("debugging.rs:{line}:")];
        assert_error(difference.sum(..).grad(&x).eval(), ErrorKind::Argument, &parts);

        let ([last], []) = scan([3.0], [range(0, 5, 1, 1)], |[h], _| ([h.log()], []));
        assert_error(last.eval(), ErrorKind::Argument, &["step 3 of the loop", "log made a NaN"]);
        Ok(())
    });
}

#[test]
fn a_nan_that_was_there_before_is_traced_to_its_blob() {
    detecting(|| {
        let (mut model, x) = ((Linear::new(2, 2)?, Gru::new(2, 2, 1)?), filled([1, 3, 2], F32, 1));
        let mut adam = Optimizer::adam(&model, 0.1)?;
        let mut step = |model: &mut (Linear, Gru)| {
            adam.step(model, |it| it.1.forward(it.0.forward(&x)).0.sum(..))
        };
        step(&mut model)?;
        model.0.weight.as_mut_slice()?[1] = f32::NAN;
        assert_error(step(&mut model), ErrorKind::Argument, &["0.weight holds a NaN"]);
        Ok(())
    });
}
