//! Files that are damaged, too large, or spread over several.

use std::{env, fs, panic};

use arbitrary::Unstructured;

use super::{text::*, *};
use crate::common::*;

#[test]
fn all_that_is_unsupported_is_listed_at_once() {
    let branch = graph("z = Inner(x); out z", &[]);
    let lines =
        "in x:f32[2] words:string[2]; a = Frobnicate(x); b = my.domain.Relu(a); c = Relu(b) slope=2
        d = Pad(c) mode=spiral; e = Abs(d, x); y = If(e) then_branch=@0 else_branch=@0; out y";
    let parts = [
        "Frobnicate",
        "Relu of my.domain",
        "slope of Relu",
        "\"spiral\" of Pad",
        "input 1 of Abs",
        "Inner",
        "string",
    ];
    assert_error(Model::from_bytes(&model(lines, &[branch])), ErrorKind::Unsupported, &parts);
}

#[test]
fn broken_graphs_are_refused() {
    for (lines, kind, part) in [
        ("in x; a = Add(x, y); y = Relu(a); out y", ErrorKind::Format, "cycle"),
        ("in x; y = Add(x, ghost); out y", ErrorKind::Format, "ghost"),
        ("in x; y = Relu(x); y = Abs(x); out y", ErrorKind::Format, "two values"),
        ("const y:f32[3]=1,2; out y", ErrorKind::Format, "8 bytes"),
        ("const y:f32[4000000000,4000000000]=1; out y", ErrorKind::Shape, "limit"),
    ] {
        assert_error(load(lines), kind, &[part]);
    }
}

#[test]
fn deep_nesting_and_endless_functions_are_refused() {
    let nest = |inner: Vec<u8>, _| graph("y = If(x) then_branch=@0; out y", &[inner]);
    for depth in [28, 2000] {
        let inner = (0..depth).fold(graph("out x", &[]), nest);
        assert_error(
            Model::from_bytes(&model("in x; y = If(x) then_branch=@0; out y", &[inner])),
            ErrorKind::Format,
            &[],
        );
    }
    let function = |name: &str, lines: &[&str]| {
        let nodes = lines.iter().flat_map(|line| field(7, node(line, &[]))).collect();
        field(25, [field(1, name), field(10, "own"), field(4, "a"), field(5, "b"), nodes].concat())
    };
    let with = |functions: Vec<u8>| {
        Model::from_bytes(&[model("in x; y = own.F(x); out y", &[]), functions].concat())
    };
    assert_error(with(function("F", &["b = own.F(a)"])), ErrorKind::Format, &["nest deeper"]);
    let twice = with(
        [function("F", &["c = own.G(a)", "b = own.G(c)"]), function("G", &["b = Add(a, a)"])]
            .concat(),
    )
    .unwrap();
    assert_values(run(&twice, &filled([1], DType::F32, 3)).unwrap(), [12]);
}

#[test]
fn endless_loops_and_absurd_shapes_end() {
    let body = graph("in i go v; out go v", &[]);
    let endless = Model::from_bytes(&model(
        "in x; const on:bool[]=1; y = Loop(, on, x) body=@0; out y",
        &[body],
    ))
    .unwrap();
    assert_error(
        run(&endless, &filled([1], DType::F32, 1)),
        ErrorKind::Argument,
        &["Loop", "100000 loop iterations"],
    );
    let absurd = load("in x; const shape:i64[2]=1e9,1e9; y = Expand(x, shape); out y").unwrap();
    assert_error(run(&absurd, &filled([1], DType::F32, 1)), ErrorKind::Shape, &["Expand", "limit"]);
    for pool in ["AveragePool", "MaxPool", "LpPool"] {
        let node = format!("{pool}(x) kernel_shape=[2,2147483647] auto_pad=SAME_UPPER");
        let absurd = load(&format!("in x; y = {node}; out y")).unwrap();
        let x = filled([1, 4, 4, 4], DType::F32, 1);
        assert_error(run(&absurd, &x), ErrorKind::Shape, &[pool, "limit"]);
    }
}

#[test]
fn external_data_loads_only_from_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    fs::create_dir(&folder).unwrap();
    for place in [&folder, root.path()] {
        fs::write(place.join("data"), [1f32, 2.0].map(f32::to_le_bytes).concat()).unwrap();
    }
    let open = |len: usize, location: &str| {
        fs::write(
            folder.join("m.onnx"),
            model(&format!("in x; const w:f32[{len}]=@{location}; y = Mul(x, w); out y"), &[]),
        )
        .unwrap();
        Model::open(folder.join("m.onnx"))
    };
    assert_values(run(&open(2, "data").unwrap(), &filled([2], DType::F32, 3)).unwrap(), [3, 6]);
    assert_error(open(3, "data"), ErrorKind::Format, &["cut short"]);
    assert_error(open(2, "absent"), ErrorKind::Io, &["absent"]);
    assert_error(open(2, "../data"), ErrorKind::Format, &["own folder"]);
    assert_error(
        open(2, root.path().join("data").to_str().unwrap()),
        ErrorKind::Format,
        &["own folder"],
    );
    #[cfg(unix)]
    {
        use std::os::unix::fs::symlink;
        symlink("../data", folder.join("link")).unwrap();
        assert_error(open(2, "link"), ErrorKind::Format, &["own folder"]);
        // In the hub's cache, the model is a link too.
        fs::rename(folder.join("m.onnx"), root.path().join("blob")).unwrap();
        symlink("../blob", folder.join("m.onnx")).unwrap();
        Model::open(folder.join("m.onnx")).unwrap();
    }
}

#[test]
#[cfg(feature = "io")]
fn an_archive_says_where_to_take_an_onnx_file() {
    assert_error(
        io::Archive::open(CLASSIFIER).map(drop),
        ErrorKind::Format,
        &["onnx::Model::open"],
    );
}

/// `ROUNDS` sets another number of mutants.
fn rounds(default: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..env::var("ROUNDS").map_or(default, |text| text.parse().unwrap())).map(|seed| {
        let mut bytes = vec![0u8; 64];
        on(&Device::cpu(), 1, || {
            current::seed(seed).and_then(|()| sample_integers(0, 256, &mut bytes))
        });
        bytes
    })
}

#[test]
fn cut_and_mutated_files_never_panic() {
    let file = fs::read(CLASSIFIER).unwrap();
    assert_eq!(fuzz::check(&file), [true, true]);
    for len in (0..file.len()).step_by(7) {
        assert_eq!(fuzz::check(&file[..len]), [false, false], "{len} bytes");
    }
    let loaded = rounds(600).filter(|edit| {
        let mut mutant = file.clone();
        mutant[usize::from(u16::from_le_bytes([edit[0], edit[1]])) % file.len()] = edit[2];
        fuzz::check(&mutant)[0]
    });
    assert!(loaded.count() > 50);
}

#[test]
fn nodes_with_wrong_operands_never_panic() {
    let mut failures = Vec::new();
    for node in fuzz::NODES.lines() {
        let valid = fuzz::random_node(node, 0, &mut Unstructured::new(&[])).unwrap();
        assert_eq!(fuzz::check(&valid), [true, true], "{node}");
        for (round, choices) in rounds(20).enumerate() {
            let mutant =
                fuzz::random_node(node, 2 + round % 12, &mut Unstructured::new(&choices)).unwrap();
            failures.extend(
                panic::catch_unwind(|| fuzz::check(&mutant)).is_err().then_some((node, round)),
            );
        }
    }
    assert_eq!(failures, []);
}

#[test]
fn a_failed_download_is_named() {
    for (bytes, part) in [
        ("", "it is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html>\n<html>", "web page"),
    ] {
        assert_error(Model::from_bytes(bytes.as_bytes()), ErrorKind::Format, &[part]);
    }
}
