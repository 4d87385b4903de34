//! Inputs, threads, shapes that depend on data, and control flow.

use std::thread;

use blobmath::nn::Parameters;

use super::{text::*, *};
use crate::common::*;

#[test]
fn a_wrong_input_names_itself_and_what_was_expected() -> Result<()> {
    let model = load("in x:f32[batch,3] w:f32[batch]; y = Mul(x, w); out y")?;
    let (x, w) = (filled([2, 3], DType::F32, 1), filled([3], DType::F32, 1));
    let run = |inputs: &[(&str, &Blob)], output| model.run(inputs.iter().copied(), [output]);
    assert_error(run(&[("x", &x)], "y"), ErrorKind::Argument, &["missing", "w: f32 (batch)"]);
    assert_error(run(&[("X", &x)], "y"), ErrorKind::Argument, &["\"X\"", "\"x\", \"w\""]);
    assert_error(run(&[("x", &x), ("x", &x)], "y"), ErrorKind::Argument, &["twice"]);
    assert_error(run(&[("x", &w)], "y"), ErrorKind::Shape, &["\"x\" is (3,)", "(batch,3)"]);
    assert_error(
        run(&[("x", &filled([2, 3], DType::F64, 1))], "y"),
        ErrorKind::DType,
        &["f64", "x: f32"],
    );
    assert_error(run(&[("x", &x), ("w", &w)], "z"), ErrorKind::Argument, &["no output \"z\""]);
    assert_error(
        run(&[("x", &x), ("w", &filled([2], DType::F32, 1))], "y"),
        ErrorKind::Shape,
        &["Mul node \"y\""],
    );
    Ok(())
}

#[test]
fn threads_share_a_model_and_get_the_same_bits() {
    let model = Model::open(CLASSIFIER).unwrap();
    let logits = |device: &Device, threads, batch: usize| {
        on(device, threads, || {
            model
                .run([("images", noise([batch, 3, 8 + batch, 12], DType::F32))], ["logits"])
                .map(|[y]| y)
        })
    };
    let all = thread::scope(|scope| {
        let threads =
            [1, 2, 3, 4].map(|batch| scope.spawn(move || logits(&Device::cpu(), batch, batch)));
        threads.map(|it| it.join().unwrap())
    });
    for (index, y) in all.iter().enumerate() {
        assert_eq!(bits(y), bits(logits(&Device::cpu(), 1, index + 1)));
    }
    PRESENT.iter().for_each(|device| assert_close(logits(device, 1, 2), values(&all[1]), 1e-4));
}

#[test]
fn shape_arithmetic_is_done_once_for_each_shape() {
    let lines = "in x; const zero:i64[]=0 one:i64[]=1; s = Shape(x); n = Gather(s, zero); r = Range(zero, n, one)
        f = Cast(r) to=1; a = Add(x, f); b = Add(x, f); y = Mul(a, b); out y";
    let model = load(lines).unwrap();
    assert!(model.to_string().ends_with("\n1 Add, 1 Mul, 1 Shape"), "{model}");
    on(&Device::cpu(), 1, || {
        for (len, is_new) in [(3, true), (2, true), (3, false)] {
            let x = filled([len], DType::F32, 1);
            current::reset_stats()?;
            let y = run(&model, &x)?;
            assert_eq!(current::stats()?.kernel_calls > 1, is_new);
            assert_values(y, [1, 4, 9].into_iter().take(len));
        }
        Ok(())
    });
}

#[test]
fn a_repeated_shape_still_sees_new_inputs_weights_and_random_numbers() {
    on(&Device::cpu(), 1, || {
        let mut model = load("in x; const w:f32[2,2]=1,2,3,4; y = MatMul(x, w); out y")?;
        // These are more shapes than a model caches expressions for.
        for rows in (1..12).chain(1..12) {
            let x = noise([2, rows], DType::F32);
            let [y] = model.run([("x", x.t())], ["y"])?;
            assert_close(y, values(dot(x.t(), model.named()[0].1).eval()?), 1e-6);
        }
        let x = filled([1, 2], DType::F32, 1);
        assert_values(&model.run([("x", &x * 2)], ["y"])?[0], [8, 12]);
        scale(10, model.named_mut().remove(0).1)?;
        assert_values(run(&model, &x)?, [40, 60]);

        let model = load("in x; y = RandomUniformLike(x); out y")?;
        let draws =
            || current::seed(3).and_then(|()| Ok([run(&model, &x)?, run(&model, &x)?].map(bits)));
        let [first, second] = draws()?;
        assert!(first != second && draws()? == [first, second]);
        Ok(())
    });
}

#[test]
fn nothing_is_computed_twice_at_a_cut() {
    let lines = "in x; const w:f32[40,40]=~ zero:f32[]=0 first:i64[]=0; h = MatMul(x, w); m = Greater(h, zero); places = NonZero(m)
        rows = Gather(places, first); y = Gather(h, rows); out y";
    let model = load(lines).unwrap();
    let stats = Context::builder(Device::cpu()).profile(true).build().unwrap().run(|| {
        let y = run(&model, &noise([5, 40], DType::F32)).unwrap();
        assert!(y.shape()[0] > 50 && y.shape()[1] == 40);
        current::stats().unwrap().to_string()
    });
    let products = Vec::from_iter(stats.lines().filter(|line| line.contains("MatMul")));
    assert!(
        matches!(products[..], [only] if only.split_whitespace().any(|it| it == "1")),
        "{stats}"
    );
}

#[test]
fn branches_and_loops_read_outer_values() {
    let body = graph(
        "in i go v; next = Mul(v, x); more = Less(next, limit); out more next next:f32[]",
        &[],
    );
    let lines = "in x; const limit:f32[]=100 most:i64[]=9; go = Less(x, limit); last, y = Loop(most, go, x) body=@0; out y last";
    let looping = Model::from_bytes(&model(lines, &[body])).unwrap();
    let branches = [
        graph("z = Neg(x); out z", &[]),
        graph("const bad:i64[1]=7; z = Reshape(limit, bad); out z", &[]),
    ];
    let lines = "in x; const limit:f32[]=100; go = Less(x, limit); y = If(go) then_branch=@0 else_branch=@1; out y";
    let branching = Model::from_bytes(&model(lines, &branches)).unwrap();
    on_present_devices(|| {
        let number = |value: i32| filled([], DType::F32, value);
        assert_values(run(&looping, &number(3))?, [9, 27, 81, 243]);
        assert_values(run(&looping, &number(1))?, [1; 9]);
        assert_eq!(run(&looping, &number(200))?.shape(), [0]);
        assert_values(run(&branching, &number(3))?, [-3]);
        assert_error(run(&branching, &number(200)), ErrorKind::Shape, &["If node", "Reshape node"]);
        Ok(())
    });
}

#[test]
fn sequences_work_within_a_model() -> Result<()> {
    let lines = "in x; const first:i64[]=0; parts = SplitToSequence(x) keepdims=0; head = SequenceAt(parts, first)
        rest = SequenceErase(parts, first); rotated = SequenceInsert(rest, head); squares = SequenceMap(rotated) body=@0
        y = ConcatFromSequence(squares) axis=0 new_axis=1; out y";
    let model = Model::from_bytes(&model(lines, &[graph("in a; b = Mul(a, a); out b", &[])]))?;
    assert_values(run(&model, &blob([3], DType::F32, [1, 2, 3]))?, [4, 9, 1]);
    Ok(())
}

#[test]
fn a_prepared_model_rounds_its_weights_in_either_layout() {
    for lines in [
        "const w:f32[128,48]=~; y = MatMul(x, w)",
        "const w:f32[48,128]=~; y = Gemm(x, w) transB=1",
    ] {
        on(&Device::cpu(), 1, || {
            let (mut model, x) =
                (load(&format!("in x; {lines}; out y"))?, noise([20, 128], DType::F32));
            let (exact, shape) = (run(&model, &x)?, model.named()[0].1.shape().to_vec());
            model.prepare(Precision::Int8)?;
            let error = ((&run(&model, &x)? - &exact).norm(.., 2) / exact.norm(.., 2)).item()?;
            assert!(1e-4 < error && error < 0.02, "{error}");
            assert_eq!(model.named()[0].1.shape().to_vec(), shape);
            Ok(())
        });
    }
}

#[test]
fn what_follows_from_constants_stays_within_the_memory_limit() -> Result<()> {
    // Only the intermediate value `tall` is large.
    let model = load(
        "in x; const image:u8[1,4,4,4]=~; tall = ConvInteger(image, image) pads=[0,0,3000000,0]
        most = ReduceMax(tall); y = Add(x, most); out y",
    )?;
    Context::builder(Device::cpu()).memory_limit(1 << 20).build()?.run(|| {
        assert_error(run(&model, &filled([], DType::I32, 1)), ErrorKind::OutOfMemory, &["limit"]);
    });
    Ok(())
}

#[test]
#[cfg(feature = "io")]
fn an_exported_model_gives_pytorchs_logits_in_each_precision() {
    on(&Device::cpu(), 2, || {
        let pytorch = io::load_npz("fixtures/onnx/wide.npz")?;
        for (precision, tolerance) in
            [(Precision::F32, 1e-6), (Precision::Bf16, 1e-3), (Precision::Int8, 2e-3)]
        {
            let mut model = Model::open("fixtures/onnx/wide.onnx")?;
            model.prepare(precision)?;
            let has_int8 = model.named().iter().any(|(_, it)| it.encoding() == Some(Encoding::I8));
            assert_eq!(has_int8, precision == Precision::Int8);
            let [logits] = model.run([("images", &pytorch["images"])], ["logits"])?;
            assert_close(logits, values(&pytorch["logits"]), tolerance);
        }
        Ok(())
    });
}

#[test]
fn an_error_names_the_node_but_no_line_of_the_library() -> Result<()> {
    let too_small = Blob::zeros([1, 3, 1, 1], DType::F32)?;
    let error =
        Model::open(CLASSIFIER)?.run([("images", &too_small)], ["logits"]).unwrap_err().to_string();
    assert!(error.contains("the MaxPool node") && !error.contains(".rs:"), "{error}");
    Ok(())
}
