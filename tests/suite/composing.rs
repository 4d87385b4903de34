//! Sequences of layers, weight initialisation, partial loads, and the options of layers and losses.

use blobmath::{DType::*, nn::*, optim::Optimizer, *};

use crate::{common::*, models::all_bits};

#[test]
fn a_tuple_and_a_list_of_layers_are_one_model() {
    on_every_device(|| {
        let mut tuple =
            (Linear::new(3, 4)?, Lambda(|x| x.relu()), Dropout::new(0.5)?, [Linear::new(4, 2)?]);
        let (a, b, c, d) = tuple.clone();
        let mut list: Vec<Box<dyn Module>> =
            vec![Box::new(a), Box::new(b), Box::new(c), Box::new(d)];
        let (x, mut both) = (noise([5, 3], F32), (&mut tuple, &mut list[..]));
        both.set_training(false);
        assert_eq!(both.named()[7].0, "1.3.0.bias");
        Optimizer::sgd(&both, 0.1)?.step(&mut both, |(tuple, list)| {
            (tuple.forward(x.expr()) + list.forward(x.expr())).sum(..)
        })?;
        assert_eq!(all_bits(&tuple), all_bits(&list));
        assert_eq!(
            bits(list.forward(x.expr()).eval()?),
            bits(tuple.3[0].forward(tuple.0.forward(&x).relu()).eval()?)
        );
        Ok(())
    });
}

#[test]
fn first_weights_have_the_same_bits_whenever_and_wherever_they_are_drawn() {
    on(&Device::cpu(), 2, || {
        let (linear, mut narrow, table) = (
            Linear::without_bias(256, 128)?,
            Linear::without_bias(256, 128)?,
            Embedding::new(300, 64)?,
        );
        narrow.set_dtype(BF16)?;
        assert_eq!(current::stats()?.bytes_live, 0);
        current::seed(1)?;
        let uniform = || Blob::uniform([128, 256], -0.0625, 0.0625);
        let expected =
            [uniform()?, uniform()?.cast(BF16).eval()?, Blob::gaussian([300, 64], 0, 1)?];
        let drawn = [&linear.weight, &narrow.weight, &table.weight];
        on_every_device(|| {
            assert_eq!(drawn.map(bits), expected.each_ref().map(bits));
            Ok(())
        });
        Ok(())
    });
}

#[test]
#[cfg(feature = "io")]
fn loading_peaks_at_the_models_size_and_reports_what_is_left() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let new = |count| (0..count).map(|_| Linear::new(256, 256)).collect::<Result<Vec<_>>>();
    let saved = new(16)?;
    saved.save(&file)?;
    for dtype in [F32, BF16] {
        on(&Device::cpu(), 1, || {
            let mut model = new(16)?;
            model.set_dtype(dtype)?;
            model.load(&file)?;
            let (peak, size) =
                (current::stats()?.bytes_peak as usize, 16 * 257 * 256 * dtype.size());
            assert!(peak < size + size / 4, "{peak} for {size}");
            assert_eq!(bits(&model[9].weight), bits(saved[9].weight.cast(dtype).eval()?));
            Ok(())
        });
    }
    let (mut model, kept) = (new(2)?, |name: &str| Some(name.replace("1.bias", "gone")));
    let bias = bits(model[1].bias.as_ref().unwrap());
    let before = all_bits(&model);
    assert_error(
        model.load_renamed(&file, |_| Some("0.bias".into())),
        ErrorKind::Argument,
        &["0.bias is there twice"],
    );
    assert_error(
        model.load_partly(&file, |name| Some(format!("module.{name}"))),
        ErrorKind::Argument,
        &["module.0.bias is extra", "0.bias is missing"],
    );
    assert_eq!(all_bits(&model), before);
    let Unmatched { missing, extra, .. } = model.load_partly(&file, kept)?;
    assert_eq!((missing, extra.len()), (vec!["1.bias".into()], 29));
    assert_eq!(
        (bits(&model[1].weight), bits(model[1].bias.as_ref().unwrap())),
        (bits(&saved[1].weight), bias)
    );
    Ok(())
}

#[test]
fn initialisers_have_their_variances() {
    type Init = fn(&mut Blob) -> Result<()>;
    let cases: [(Init, f64); 6] = [
        (|w| init::xavier_uniform(2.0, w), 8.0 / (300.0 + 600.0)),
        (|w| init::xavier_normal(1.0, w), 2.0 / (300.0 + 600.0)),
        (|w| init::kaiming_uniform(init::Fan::In, w), 2.0 / 300.0),
        (|w| init::kaiming_normal(init::Fan::Out, w), 2.0 / 600.0),
        (|w| init::trunc_normal(0.0, 1.0, [-1.0, 1.0], w), 0.2911),
        (|w| init::orthogonal(3.0, w), 9.0 / 300.0),
    ];
    on(&Device::cpu(), 2, || {
        for (set, variance) in cases {
            let mut w = Blob::zeros([100, 50, 2, 3], F32)?;
            set(&mut w)?;
            assert!((w.square().mean(..).item()? / variance - 1.0).abs() < 0.03, "{variance}");
            assert!(set(&mut Blob::zeros([2, 2], I32)?).is_err());
        }
        for shape in [[3, 7], [7, 3]] {
            let mut w = Blob::zeros(shape, F64)?;
            init::orthogonal(1.0, &mut w)?;
            let gram = if shape[0] == 3 { w.matmul(w.t()) } else { w.t().matmul(&w) };
            assert_close(gram.eval()?, [1, 0, 0, 0, 1, 0, 0, 0, 1], 1e-14);
        }
        assert!(init::trunc_normal(0.0, 1.0, [5.0, 6.0], &mut m(F32)).is_err());
        Ok(())
    });
}

#[test]
fn same_padding_puts_the_odd_element_last() {
    on_every_device(|| {
        let (x, w) = (noise([1, 2, 5, 6], F64), noise([3, 2, 2, 3], F64));
        let by_hand =
            x.conv(&w, Slide::new().dilation([3, 2]).padding([1, 2]).padding_after([2, 2]));
        assert_expr(x.conv(&w, Slide::new().dilation([3, 2]).same()), values(by_hand.eval()?));
        assert_error(
            x.conv(&w, Slide::new().same().stride(2)).eval(),
            ErrorKind::Argument,
            &["stride of 1"],
        );
        Ok(())
    });
}

#[test]
fn losses_are_summed_or_unreduced() {
    on_every_device(|| {
        let (logits, ids, weights) =
            (noise([2, 3, 4], F64), blob([2, 4], I32, [0, 1, -1, 2, 2, -1, 0, 1]), [1.0, 2.0, 4.0]);
        let picked =
            -logits.log_softmax(1).take_along_axis(1, ids.maximum(0).unsqueeze(1)).index(1, 0);
        let terms = ids.ge(0).select(picked, 0);
        let labels = || Labels::new(&ids).ignore(-1);
        let weighted = &terms * Expr::from(&weights).take(0, ids.maximum(0));
        let smooth = &terms * 0.9 - ids.ge(0).select(logits.log_softmax(1).mean(1) * 0.1, 0);
        for (labels, terms) in [
            (labels(), terms),
            (labels().weights(&weights), weighted),
            (labels().label_smoothing(0.1), smooth),
        ] {
            let (sum, each) = (
                logits.cross_entropy(1, labels.clone().summed()),
                logits.cross_entropy(1, labels.unreduced()),
            );
            assert_eq!(each.shape()?, [2, 4]);
            assert_close(each.eval()?, values(terms.clone().eval()?), 1e-14);
            assert_close(
                sum.grad(&logits).eval()?,
                values(terms.clone().sum(..).grad(&logits).eval()?),
                1e-14,
            );
            assert_close(sum.eval()?, [terms.sum(..).item()?], 1e-13);
        }
        assert_expr(
            m(F32).huber_error(Target::new(2).unreduced(), 1.0),
            [0.5, 0.0, 0.5, 1.5, 2.5, 3.5],
        );
        Ok(())
    });
}

#[test]
fn attention_drops_weights_after_the_softmax_and_alike_in_both_passes() {
    on_every_device(|| {
        let (keys, lengths) = (150, [150, 70]);
        let [q, k, v] = [100, keys, keys].map(|len| noise([2, 2, len, 8], F64));
        let attend = |values| {
            current::seed(5)
                .map(|()| {
                    q.attention(&k, values, Attend::new().key_lengths(&lengths).dropout(0.25))
                })
                .into()
        };
        // With the identity as its values, attention gives its weights.
        let dropped: Expr = attend(eye([keys, keys], F64).broadcast([2, 2, keys, keys]));
        let is_kept = dropped.ne(0).eval()?;
        let share = is_kept.index(0, 0)?.cast(F64).mean(..).item()?;
        assert!(
            (share - 0.75).abs() < 0.01
                && is_kept.index(0, 1)?.slice(2, 70..)?.any(..).item()? == 0.0,
            "{share}"
        );
        for axis in [0, 1, 2] {
            let agreeing = is_kept
                .index(0, 0)?
                .eq(is_kept.index(0, 0)?.roll(axis, 1))
                .cast(F64)
                .mean(..)
                .item()?;
            assert!((agreeing - 0.625).abs() < 0.015, "{agreeing}");
        }
        let is_key = Expr::from(&lengths).length_mask(keys).reshape([2, 1, 1, keys]);
        let weights = is_key.select(q.matmul(k.swap_axes(-1, -2)?) / 8f64.sqrt(), -INF).softmax(-1);
        let [fused, by_hand] = [attend(v.expr()), is_kept.select(weights / 0.75, 0).matmul(&v)]
            .map(|y: Expr| {
                let loss = y.clone().sin().sum(..);
                concat(2, [y, loss.grad(&q), loss.grad(&k), loss.grad(&v)]).eval()
            });
        assert_close(fused?, values(by_hand?), 1e-12);
        assert_error(
            q.attention(&k, &v, Attend::new().key_lengths(&[151, 0])).eval(),
            ErrorKind::Index,
            &["151"],
        );
        Ok(())
    });
}

#[test]
fn attention_dropout_takes_linear_memory_and_stops_outside_training() {
    on(&Device::cpu(), 1, || {
        let (mut layer, x) =
            (MultiheadAttention::new(16, 1)?.dropout(0.5)?, noise([1, 2048, 16], F32));
        let gradient = |layer: &MultiheadAttention| {
            layer.forward(&x, Attend::new()).square().sum(..).grad(&x).eval().map(bits)
        };
        assert_ne!(gradient(&layer)?, gradient(&layer)?);
        assert!(current::stats()?.bytes_peak < 2048 * 2048);
        layer.set_training(false);
        assert_eq!(gradient(&layer)?, gradient(&layer)?);
        Ok(())
    });
}

#[test]
fn attention_in_bf16_drops_the_same_weights() {
    on(&Device::cpu(), 1, || {
        let x = noise([1, 2, 60, 32], F32);
        let [exact, narrow] = [Precision::F32, Precision::Bf16].map(|precision| {
            current::seed(0)?;
            let y = current::with_precision(precision, || {
                x.attention(&x, &x, Attend::new().dropout(0.5))
            });
            concat(0, [y.clone().square().sum(..).grad(&x), y]).eval()
        });
        assert_close(narrow?, values(exact?), 0.03);
        Ok(())
    });
}
