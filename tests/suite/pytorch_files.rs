//! Files of `torch.save`, and the results of PyTorch that `make_torch_files.py` has put into one.
#![cfg(feature = "io")]

use std::{fs, path::PathBuf};

use blobmath::{DType::*, io::Archive, nn::*, optim::Optimizer, *};

use crate::common::*;

fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures/pt").join(name)
}

#[test]
fn views_of_shared_storages_load_from_each_format() -> Result<()> {
    for name in ["views.pt", "views_protocol_4.pt", "views_old.pth"] {
        let archive = Archive::open(path(name))?;
        let all = archive.load_all()?;
        assert_eq!(all.len(), 18, "{archive:?}");
        assert_values(&all["model.base"], 0..24);
        assert_values(&all["model.tied"], 0..24);
        assert_eq!(values(&all["model.turned"]), values(all["model.base"].t()));
        assert_values(&all["parts.0"], 12..24);
        assert_values(&all["parts.1"], [7, 10, 19, 22]);
        assert_values(&all["parts.2"], [0, 1, 0, 1]);
        assert_eq!((all["parts.3"].shape().len(), all["parts.3"].item()?), (0, 23.0));
        assert_eq!(all["parts.4"].shape(), [0, 6]);
        for (name, blob) in
            all.iter().filter_map(|(name, blob)| Some((name.strip_prefix("dtypes.")?, blob)))
        {
            assert_eq!((blob.dtype(), values(blob)), (name.parse()?, vec![0.0, 1.0, 1.0]));
        }
        assert_eq!([&archive.metadata()["epoch"], &archive.metadata()["note"]], ["3", "naïve"]);
    }
    let others = Archive::open(path("other_dtypes.pt"))?;
    assert_eq!(others.load("wide")?.to_vec::<u64>()?, [1, 1 << 40]);
    assert_error(others.load("complex"), ErrorKind::Unsupported, &["complex", "complex128"]);
    Ok(())
}

/// The three pickles that start a file in the old format, then `pickle` and an empty list of storages.
fn opened(pickle: &[u8]) -> Result<Archive> {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    fs::write(&file, [start, pickle, b"]."].concat()).unwrap();
    Archive::open(&file)
}

#[test]
fn other_objects_are_refused_by_name() {
    assert_error(
        Archive::open(path("namespace.pt")),
        ErrorKind::Unsupported,
        &["argparse.Namespace"],
    );
    assert_error(
        Archive::open(path("whole_model.pt")),
        ErrorKind::Unsupported,
        &["torch.nn.modules.linear.Linear", "state_dict"],
    );
    assert_error(opened(b"cbuiltins\nprint\n)R."), ErrorKind::Unsupported, &["builtins.print"]);
    assert_error(
        io::load_npz(path("views.pt")),
        ErrorKind::Unsupported,
        &["torch.save", "Archive"],
    );
    assert_error(
        io::load_safetensors(path("views_old.pth")),
        ErrorKind::Format,
        &["PyTorch", "Archive"],
    );
}

#[test]
fn containers_that_never_end_are_refused() {
    assert!(opened(b"}.").is_ok());
    assert_error(opened(b"]q\0h\0a."), ErrorKind::Format, &["nested deeper"]);
    // Each tuple holds the one before it twice.
    let doubling = [&b")q\0"[..], &b"h\0\x86q\0".repeat(60), b"."].concat();
    assert_error(opened(&doubling), ErrorKind::Format, &["too many times"]);
    assert_error(opened(b"X\xff\xff\xff\xff."), ErrorKind::Format, &["limit"]);
}

#[test]
fn each_cut_and_a_changed_element_are_errors() {
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let load = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        Archive::open(&file)?.load_all()
    };
    for name in ["views.pt", "views_old.pth"] {
        let whole = fs::read(path(name)).unwrap();
        (0..whole.len())
            .step_by(7)
            .for_each(|len| assert!(load(&whole[..len]).is_err(), "{name} cut to {len}"));
    }
    let mut damaged = fs::read(path("views.pt")).unwrap();
    let at = damaged.windows(4).position(|it| it == 23f32.to_le_bytes()).unwrap();
    damaged[at] ^= 1;
    assert_error(load(&damaged), ErrorKind::Format, &["model.base", "damaged"]);
}

type Forward<L> = for<'a> fn(&'a L, Sequences<'a>) -> (Expr<'a>, Vec<Expr<'a>>);

fn follows_pytorch<L: Parameters>(case: &str, mut layer: L, forward: Forward<L>) -> Result<()> {
    layer.set_dtype(F64)?;
    layer.load_renamed(path("results.pt"), |name| {
        name.strip_prefix(&format!("{case}.weights.")).map(String::from)
    })?;
    let archive = Archive::open(path("results.pt"))?;
    let [x, first, lengths] =
        [0, 1, 2].map(|index| archive.load(&format!("{case}.inputs.{index}")).unwrap());
    let state = Vec::from_iter((0..first.shape()[0]).map(|part| first.expr().index(0, part)));
    let input = match lengths.min(..).item()? < 5.0 {
        // What lies beyond a sequence's end must not count.
        true => {
            Sequences::new(lengths.length_mask(5).unsqueeze(2).select(&x, NAN)).lengths(&lengths)
        }
        false => Sequences::new(&x),
    };
    let (y, last) = forward(&layer, input.state(state));
    let loss = y.clone().sin().sum(..) + stack(0, last.clone()).sin().sum(..);
    let targets = [&x, &first].into_iter().chain(layer.named().into_iter().map(|(_, blob)| blob));
    let results = [y, stack(0, last)].into_iter().chain(targets.map(|target| loss.grad(target)));
    let results = concat(0, Vec::from_iter(results.map(|it| it.flatten(0)))).eval()?;
    assert_close(results, values(archive.load(&format!("{case}.results"))?), 1e-12);
    Ok(())
}

#[test]
fn recurrent_layers_and_their_gradients_follow_pytorch() {
    let both = Layers::new(2).bidirectional();
    let lstm: Forward<Lstm> = |layer, x| {
        let (y, last) = layer.forward(x);
        (y, last.into())
    };
    fn listed<'a>((y, h): (Expr<'a>, Expr<'a>)) -> (Expr<'a>, Vec<Expr<'a>>) {
        (y, vec![h])
    }
    on_every_device(|| {
        follows_pytorch("lstm", Lstm::new(2, 3, both)?, lstm)?;
        follows_pytorch("plain lstm", Lstm::new(2, 3, Layers::new(1).without_bias())?, lstm)?;
        follows_pytorch("gru", Gru::new(2, 3, both)?, |layer, x| listed(layer.forward(x)))?;
        follows_pytorch("tanh", Rnn::new(2, 3, both)?, |layer, x| listed(layer.forward(x)))?;
        follows_pytorch("relu", Rnn::new(2, 3, 1)?.relu(), |layer, x| listed(layer.forward(x)))
    });
}

#[test]
fn optimisers_follow_pytorch_with_unused_parameters_and_across_a_resume() {
    type SetUp = fn(&[Blob; 2]) -> Result<Optimizer>;
    let cases: [(&str, SetUp, f64); 7] = [
        ("adamw", |it| Optimizer::adamw(it, 0.1), 1e-12),
        ("sgd", |it| Optimizer::sgd(it, 0.1)?.momentum(0.9)?.weight_decay(0.1), 1e-12),
        (
            "rmsprop",
            |it| Optimizer::rmsprop(it, 0.1)?.alpha(0.9)?.momentum(0.5)?.weight_decay(0.1),
            1e-12,
        ),
        ("adagrad", |it| Optimizer::adagrad(it, 0.1), 1e-12),
        // PyTorch orthogonalises in bf16.
        ("muon", |it| Optimizer::muon(it, 0.1), 0.02),
        ("sparse adam", |it| Optimizer::adam(it, 0.1)?.eps(0.01)?.sparse(|_, _| true), 1e-12),
        ("sparse adagrad", |it| Optimizer::adagrad(it, 0.1)?.sparse(|_, _| true), 1e-12),
    ];
    on_every_device(|| {
        for (case, set_up, tolerance) in cases {
            let mut tables = [0, 1]
                .map(|index| blob([4, 3], F64, (0..12).map(|at| f64::from(at + index).sin())));
            let new = |tables: &_| set_up(tables)?.allow_unused(|name, _| name == "1");
            let mut optimizer = new(&tables)?;
            for step in 0..6 {
                let (rows, used) =
                    ([step % 4, 1, 1], if [1, 2, 5].contains(&step) { 2 } else { 1 });
                optimizer.step(&mut tables, |tables| {
                    stack(0, Vec::from_iter(tables[..used].iter().map(|it| it.take(0, &rows))))
                        .sin()
                        .sum(..)
                })?;
                if step == 3 {
                    let earlier = std::mem::replace(&mut optimizer, new(&tables)?);
                    optimizer.load_from(earlier.named())?;
                }
            }
            println!("{case}");
            assert_close(
                stack(0, tables).eval()?,
                values(Archive::open(path("results.pt"))?.load(case)?),
                tolerance,
            );
        }
        Ok(())
    });
}
