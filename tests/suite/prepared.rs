//! Models that are prepared for serving.

use blobmath::{DType::*, nn::*, optim::Optimizer, *};

use crate::{
    common::*,
    precision::{has_bf16, relative_error},
};

/// A model with every layer that can be packed, some that cannot, and a head that is tied to its embedding table.
#[derive(Debug)]
struct Model {
    convs: [Conv; 6],
    table: Embedding,
    attention: MultiheadAttention,
    odd: [Linear; 2],
    dropout: Dropout,
}
parameters!(Model { convs, table, attention, odd, dropout });

impl Model {
    fn new() -> Result<Model> {
        let slide = Slide::new;
        let convs = [
            Conv::new(3, 32, [3, 3], slide().padding(1))?,
            Conv::new(32, 64, [3, 3], slide().stride(2).padding(1))?,
            Conv::new(64, 64, [3, 3], slide().padding(1).groups(64))?,
            Conv::transposed(64, 96, [2, 2], slide())?,
            Conv::new(96, 32, [1, 1], slide())?,
            Conv::new(32, 256, [2], slide().stride(4))?,
        ];
        let (table, attention) = (Embedding::new(50, 256)?, MultiheadAttention::new(256, 4)?);
        let odd = [Linear::new(256, 33)?, Linear::new(33, 256)?];
        Ok(Model { convs, table, attention, odd, dropout: Dropout::new(0.5)? })
    }

    fn forward<'a>(&'a self, images: impl Into<Expr<'a>>) -> Expr<'a> {
        let [planar @ .., last] = &self.convs;
        let x = planar.iter().fold(images.into(), |x, conv| (conv.forward(x) * 3).gelu());
        let x = last.forward(x.flatten(2)).swap_axes(1, 2) + self.table.forward(&[7]) * 0.1;
        let x =
            self.attention.forward(&x, Attend::new()) + self.attention.cross(&x, &x, Attend::new());
        let x = self.odd.iter().fold(self.dropout.forward(x), |x, layer| layer.forward(x));
        x.matmul(self.table.weight.t())
    }
}

fn copy_of(model: &Model) -> Result<Model> {
    let mut copy = Model::new()?;
    copy.load_from(model.named()).map(|()| copy)
}

type Preparation = fn(&mut Model) -> Result<()>;

/// The preparations, each with the relative error that it may cause.
const PREPARATIONS: [(Preparation, f64); 7] = [
    (|it| it.prepare(Precision::F32), 1e-5),
    (|it| it.prepare(Precision::Bf16), 0.02),
    (|it| it.prepare(Precision::Int8), 0.05),
    (|it| it.quantize(Encoding::F16), 0.002),
    (|it| it.quantize(Encoding::BF16), 0.02),
    (|it| it.quantize(Encoding::I8), 0.05),
    (|it| it.quantize(Encoding::Q4_K), 0.3),
];

#[test]
fn many_lookups_in_a_small_table_give_the_rows_of_single_ones() {
    on_present_devices(|| {
        let (mut table, ids) =
            (Embedding::new(3, 33)?, blob([9], I32, [2, 0, 1, 1, 2, 2, 0, 1, 0]));
        table.quantize(Encoding::BF16)?;
        let one_by_one = (0..9).map(|at| table.forward(ids.expr().slice(0, at..at + 1)));
        assert!(bits(table.forward(&ids).eval()?) == bits(concat(0, one_by_one).eval()?));
        assert_error(table.forward(&ids + 1).eval(), ErrorKind::Index, &["3"]);
        Ok(())
    });
}

#[test]
fn a_prepared_model_gives_nearly_the_same_on_every_device() {
    on_present_devices(|| {
        let (mut exact, images) = (Model::new()?, noise([2, 3, 7, 6], F32));
        exact.set_training(false);
        let both = |model: &Model| {
            let y = model.forward(&images);
            eval_all([y.clone(), y.square().sum(..).grad(&images)])
        };
        let expected = both(&exact)?;
        for (index, (prepare, most)) in PREPARATIONS.into_iter().enumerate() {
            let mut model = copy_of(&exact)?;
            prepare(&mut model)?;
            for (got, expected) in both(&model)?.iter().zip(&expected) {
                assert!(
                    relative_error(got, expected) < most,
                    "{index}: {}",
                    relative_error(got, expected)
                );
            }
        }
        Ok(())
    });
}

#[test]
fn an_image_depends_on_neither_its_batch_nor_the_threads() -> Result<()> {
    let mut images = noise([5, 3, 20, 18], F32);
    scale(100, &mut images.slice_mut(0, 0..1)?)?;
    for precision in [Precision::Bf16, Precision::Int8] {
        let mut model = Model::new()?;
        model.prepare(precision)?;
        let [whole, part] = [(1, 0..5), (3, 3..4)].map(|(threads, some)| {
            on(&Device::cpu(), threads, || model.forward(images.slice(0, some)?).eval())
        });
        assert!(bits(whole.slice(0, 3..4)?) == bits(part), "{precision}");
    }
    Ok(())
}

#[test]
fn preparing_drops_the_originals() {
    let live = || Ok::<_, Error>(current::stats()?.bytes_live as f64 / f64::from(1 << 20));
    for (precision, mebibytes) in
        [(Precision::Int8, 1.0), (Precision::Bf16, if has_bf16() { 2.0 } else { 8.0 })]
    {
        on(&Device::cpu(), 1, || {
            let (mut layer, x) = (Linear::without_bias(1024, 1024)?, noise([1024], F32));
            layer.prepare(precision)?;
            layer.forward(&x).eval()?;
            assert!((live()? / mebibytes - 1.0).abs() < 0.3, "{}", live()?);
            if mebibytes < 4.0 {
                // Any other reader gets the weights decoded, until `evict`.
                let before = live()?;
                assert!(layer.weight.abs().max(..).item()? < 0.04 && live()? >= before + 4.0);
                layer.weight.evict()?;
                assert_eq!(live()?, before);
                assert!(layer.weight.clone().sum(..).item()?.is_finite());
            }
            Ok(())
        });
    }
}

#[test]
fn prepared_weights_read_and_write_as_any_blob() {
    on_present_devices(|| {
        for dtype in [F32, BF16] {
            let mut conv = Conv::new(32, 5, [2, 3], Slide::new())?;
            conv.set_dtype(dtype)?;
            let (original, x) = (conv.weight.clone(), noise([1, 32, 4, 4], dtype));
            conv.quantize(Encoding::I8)?;
            conv.weight.keep_packed(false);
            assert!(relative_error(&conv.weight, &original) < 0.01);
            assert!(
                relative_error(x.conv(&conv.weight, Slide::new()), x.conv(&original, Slide::new()))
                    < 0.03
            );
            assert_error(conv.forward(x.cast(F64)).eval(), ErrorKind::DType, &["one dtype"]);

            // After a write to a part, the rest is still there, and products see both.
            conv.weight.evict()?;
            assign(&mut conv.weight.slice_mut(0, 0..1)?, 0)?;
            assert!(relative_error(conv.weight.slice(0, 1..)?, original.slice(0, 1..)?) < 0.01);
            assert_expr(x.conv(&conv.weight, Slide::new()).slice(1, ..1), [0; 6]);
        }
        Ok(())
    });
}

#[test]
#[cfg(feature = "io")]
fn a_prepared_model_loads_into_its_encoding_and_saves_as_floats() -> Result<()> {
    let (folder, images) = (tempfile::tempdir().unwrap(), noise([1, 3, 7, 6], F32));
    let (path, trained) = (folder.path().join("model.safetensors"), Model::new()?);
    trained.save(&path)?;
    for (prepare, most) in PREPARATIONS {
        let [mut first, mut later, mut from_memory] =
            [copy_of(&trained)?, Model::new()?, Model::new()?];
        [&mut first, &mut later, &mut from_memory].into_iter().try_for_each(prepare)?;
        later.load(&path).and(from_memory.load_from(trained.named()))?;
        let expected = first.forward(&images).eval()?;
        for loaded in [&later, &from_memory] {
            assert!(bits(loaded.forward(&images).eval()?) == bits(&expected));
        }
        let saved = folder.path().join("prepared.safetensors");
        let mut plain = Model::new()?;
        later.save(&saved).and_then(|()| plain.load(&saved))?;
        plain.set_training(false);
        assert!(relative_error(plain.forward(&images), &expected) < most);
    }
    Ok(())
}

#[test]
fn bad_weights_are_named_and_change_nothing_and_prepared_ones_are_frozen() -> Result<()> {
    let (mut layers, x) = ([Linear::new(64, 64)?, Linear::new(64, 2)?], noise([64], F32));
    let (mut good, first) = ([Linear::new(64, 64)?, Linear::new(64, 2)?], bits(&layers[0].weight));
    layers[1].weight.as_mut_slice()?[70] = f32::NAN;
    assert_error(layers.prepare(Precision::Int8), ErrorKind::Argument, &["1.weight", "not finite"]);
    assert!(bits(&layers[0].weight) == first);

    good.prepare(Precision::Int8)?;
    let before = bits(good[0].forward(&x).eval()?);
    assert_error(good.load_from(layers.named()), ErrorKind::Argument, &["1.weight", "not finite"]);
    assert!(bits(good[0].forward(&x).eval()?) == before);
    let step =
        Optimizer::sgd(&good, 0.1)?.step(&mut good, |[a, b]| b.forward(a.forward(&x)).sum(..));
    assert_error(step, ErrorKind::Argument, &["0.weight"]);
    assert_error("int4".parse::<Precision>(), ErrorKind::Argument, &["int4", "bf16"]);
    Ok(())
}
