//! Layers, and the listing, saving and loading of parameters.

use blobmath::{DType::*, nn::*, *};

use crate::common::*;

pub struct Block {
    norm: LayerNorm,
    layers: Vec<Linear>,
    dropout: Dropout,
    gain: Option<Blob>,
}
parameters!(Block { norm, layers, dropout, gain });

/// Its head is tied to its embedding.
pub struct Model {
    tokens: Embedding,
    blocks: [Box<Block>; 2],
}
parameters!(Model { tokens, blocks });

impl Model {
    pub fn new(width: usize) -> Result<Model> {
        let block = |gain| {
            let layers = vec![Linear::new(width, 48)?, Linear::without_bias(48, width)?];
            let (norm, dropout) = (LayerNorm::new(width)?, Dropout::new(0.25)?);
            Ok(Box::new(Block { norm, layers, dropout, gain }))
        };
        let blocks = [block(None)?, block(Some(Blob::full([], 0.5f32)?))?];
        Ok(Model { tokens: Embedding::new(7, width)?, blocks })
    }

    /// Each token is followed by the next.
    pub fn loss<'a>(&'a self, ids: &'a Blob) -> Expr<'a> {
        let mut x = self.tokens.forward(ids);
        for Block { norm, layers, dropout, gain } in self.blocks.iter().map(|block| &**block) {
            x = x.recompute(|x| {
                let y =
                    dropout.forward(layers[1].forward(layers[0].forward(norm.forward(&x)).gelu()));
                x + gain.iter().fold(y, |y, gain| y * gain)
            });
        }
        x.matmul(self.tokens.weight.t()).cross_entropy(-1, (ids + 1).remainder(7))
    }
}

pub fn all_bits(model: &impl Parameters) -> Vec<Vec<u64>> {
    model.named().into_iter().map(|(_, blob)| bits(blob)).collect()
}

#[test]
fn parameters_have_pytorchs_names_and_shapes() -> Result<()> {
    let model = Model::new(4)?;
    let listed =
        Vec::from_iter(model.named().iter().map(|(name, it)| format!("{name} {}", it.shape())));
    let expected = [
        "tokens.weight (7,4)",
        "blocks.0.norm.weight (4,)",
        "blocks.0.norm.bias (4,)",
        "blocks.0.layers.0.weight (48,4)",
        "blocks.0.layers.0.bias (48,)",
        "blocks.0.layers.1.weight (4,48)",
    ];
    assert_eq!(
        (&listed[..6], listed[11].as_str(), listed.len()),
        (&expected.map(String::from)[..], "blocks.1.gain ()", 12)
    );
    Ok(())
}

#[test]
#[cfg(feature = "io")]
fn a_model_loads_what_it_saved_and_converts_floats() {
    on_every_device(|| {
        let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let (mut saved, mut loaded) = (Model::new(4)?, Model::new(4)?);
        saved.set_dtype(BF16)?;
        saved.save(&file)?;
        loaded.load(&file)?;
        saved.set_dtype(F32)?;
        assert_eq!(all_bits(&loaded), all_bits(&saved));
        Ok(())
    });
}

#[test]
fn entries_that_do_not_fit_are_all_listed_and_change_nothing() -> Result<()> {
    let (other, mut model) = (Model::new(4)?, Model::new(4)?);
    let (before, mut entries, odd) = (all_bits(&model), other.named(), m(F32));
    let whole = Blob::zeros([4], I32)?;
    (entries[0].0, entries[2].1, entries[3].1) = ("head.weight".into(), &whole, &odd);
    entries.push(entries[5].clone());
    let faults = [
        "tokens.weight is missing",
        "head.weight is extra",
        "blocks.0.norm.bias is i32 (4,), but must be f32 (4,)",
        "blocks.0.layers.0.weight is f32 (2,3), but must be f32 (48,4)",
        "blocks.0.layers.1.weight is there twice",
    ];
    assert_error(model.load_from(entries), ErrorKind::Argument, &faults);
    assert_eq!(all_bits(&model), before);
    Ok(())
}

#[test]
fn dropout_has_one_mask_for_all_passes_and_rests_outside_training() {
    on_every_device(|| {
        let (mut model, ids) = (Model::new(4)?, blob([2, 3], I32, [0, 1, 2, 3, 6, 6]));
        model.set_dtype(F64)?;
        let Block { dropout, layers, .. } = &*model.blocks[0];
        check_grad([&noise([3, 4], F64)], |[x]| {
            x.recompute(|x| dropout.forward(layers[0].forward(x).sin()).square()).sum(..)
        })?;
        let kept = dropout.forward(&[3.0; 4000]).eval()?;
        assert_close(kept.mean(..).eval()?, [3.0], 0.1);
        assert_expr(Dropout::new(1.0)?.forward(&[f64::INFINITY, 1.0]), [0, 0]);

        assert_ne!(model.loss(&ids).item()?, model.loss(&ids).item()?);
        model.set_training(false);
        assert_eq!(model.loss(&ids).item()?, model.loss(&ids).item()?);
        Ok(())
    });
}

#[test]
fn a_layers_error_names_it_and_the_line_of_its_caller() -> Result<()> {
    let x = m(F32);
    assert_error(
        Linear::new(4, 2)?.forward(&x).eval(),
        ErrorKind::Shape,
        &["Linear::forward", "must be 4", file!()],
    );
    assert_error(
        LayerNorm::new(1)?.forward(&x).eval(),
        ErrorKind::Shape,
        &["LayerNorm::forward", file!()],
    );
    assert_error(Dropout::new(0.5)?.forward(&[1]).eval(), ErrorKind::DType, &["Dropout::forward"]);
    Ok(())
}
