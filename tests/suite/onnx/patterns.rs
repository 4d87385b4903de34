//! Each pattern is found, and gives what its nodes give one by one.

use super::*;
use crate::common::*;

const CONSTANTS: &str = "const half:f32[]=0.5 one:f32[]=1 two:f32[]=2 three:f32[]=3 eps:f32[]=1e-5 root:f32[]=1.4142135
    const slope:f32[]=0.79788456 cubic:f32[]=0.044715 lowest:f32[]=-3.4028235e38 minus_inf:f32[]=-inf nought:f32[]=0
    const start:i64[1]=0 middle:i64[1]=3 early:i64[1]=2 end:i64[1]=9e18 last:i64[1]=-1 w:f32[6]=~ mask:f32[6,6]=~";

/// `lines` end in `y`. A `Max` of one input hides a value from the patterns.
#[track_caller]
fn check(name: &str, is_found: bool, lines: &str) {
    let hidden = lines.split([';', '\n']).map(|line| match line.trim().split_once(" = ") {
        Some((output, call)) => format!("plain_{output} = {call}; {output} = Max(plain_{output})"),
        None => line.into(),
    });
    let [fused, plain] = [lines.into(), Vec::from_iter(hidden).join(";")]
        .map(|it| load(&format!("in x; {CONSTANTS}; {it}; out y")).unwrap());
    let has = |model: &Model| model.to_string().contains(&format!("1 {name}"));
    assert_eq!([has(&fused), has(&plain)], [is_found, false], "{fused}");
    on_present_devices(|| {
        for shape in [&[2, 3, 6, 6][..], &[6, 6]] {
            let x = noise(shape, DType::F32);
            let (ours, expected) = (run(&fused, &x)?, run(&plain, &x)?);
            assert_eq!(ours.shape(), expected.shape());
            assert_close(ours, values(expected), 1e-4);
        }
        Ok(())
    });
}

#[test]
fn norms() {
    for (axes, name) in [([-1, -1], "LayerNorm"), ([0, 0], "LayerNorm"), ([0, -1], "RmsNorm")] {
        let [first, second] = axes.map(|axis| format!("axes=[{axis}]"));
        let mean = format!(
            "m = ReduceMean(x) {first}; d = Sub(x, m); p = Pow(d, two); v = ReduceMean(p) {second}"
        );
        check(name, true, &format!("{mean}; e = Add(v, eps); s = Sqrt(e); y = Div(d, s)"));
    }
    let root = "p = Mul(x, x); v = ReduceMean(p, last); e = Add(eps, v); s = Sqrt(e)";
    check("RmsNorm", true, &format!("{root}; r = Div(one, s); y = Mul(x, r)"));
    check("RmsNorm", false, &format!("{root}; r = Div(two, s); y = Mul(x, r)"));
    check("RmsNorm", false, &format!("{root}; y = Div(w, s)"));
}

#[test]
fn activations() {
    let curve = "d = Div(x, root); e = Erf(d); s = Add(e, one)";
    check("Gelu", true, &format!("{curve}; p = Mul(x, s); y = Mul(p, half)"));
    check("Gelu", true, &format!("{curve}; p = Mul(half, s); y = Mul(x, p)"));
    check("Gelu", false, &format!("{curve}; p = Mul(x, s); y = Mul(p, two)"));
    let tanh = "c = Pow(x, three); k = Mul(c, cubic); a = Add(x, k); b = Mul(a, slope); t = Tanh(b); s = Add(t, one)";
    check("Gelu", true, &format!("{tanh}; h = Mul(x, half); y = Mul(h, s)"));
    check("Swish", true, "s = Sigmoid(x); y = Mul(s, x)");
    check(
        "Softmax",
        true,
        "m = ReduceMax(x, start); d = Sub(x, m); e = Exp(d); s = ReduceSum(e, start); y = Div(e, s)",
    );
}

#[test]
fn rotary() {
    for split in ["middle", "early"] {
        let parts = format!(
            "a = Slice(x, start, {split}, last); b = Slice(x, {split}, end, last); n = Neg(b); r = Concat(n, a) axis=-1"
        );
        check("Rotary", true, &format!("{parts}; c = Mul(x, mask); s = Mul(r, w); y = Add(c, s)"));
    }
}

#[test]
fn attention() {
    let scores = "q = Mul(x, half); k = Sin(x); p = MatMul(q, k); s = Div(p, root); seen = Greater(table, nought)
        const table:f32[6,1]=1,1,0,1,0,1";
    for weights in [
        "a = Softmax(s)",
        "a = Softmax(s) axis=0",
        "m = Add(mask, s); a = Softmax(m)",
        "t = Mul(s, w); a = Softmax(t)",
        // Some rows see no key.
        "m = Where(seen, s, lowest); n = Add(m, mask); a = Softmax(n)",
        "m = Where(seen, minus_inf, s); b = Softmax(m); bad = IsNaN(b); a = Where(bad, nought, b)",
    ] {
        check(
            "Attention",
            !weights.contains("Mul"),
            &format!("{scores}; {weights}; y = MatMul(a, x)"),
        );
    }
}

#[test]
fn static_quantisation() {
    let factors = "const step:f32[]=0.02 zero:u8[]=120 codes:i8[6,6]=~ zeros:i8[6]=0,1,2,-3,0,0
        q = QuantizeLinear(x, step, zero); a = DequantizeLinear(q, step, zero)";
    for (axis, product, is_found) in
        [(1, "MatMul(a, b)", true), (0, "MatMul(a, b)", false), (0, "Gemm(a, b, w) transB=1", true)]
    {
        check(
            "MatMulIntegerToFloat",
            is_found,
            &format!("{factors}; b = DequantizeLinear(codes, w, zeros) axis={axis}; y = {product}"),
        );
    }
}

#[test]
fn static_quantisation_of_convolutions() {
    for (zeros, attributes) in
        [("0,0,0", "pads=[1,2,1,0]"), ("1,-2,0", "pads=[2,2,2,2] strides=[2,1]")]
    {
        let lines = format!(
            "const step:f32[]=0.02 zero:u8[]=120 codes:i8[3,6,3,3]=~ zeros:i8[3]={zeros} steps:f32[3]=~ bias:f32[3]=~ image:i64[4]=1,6,-1,3
            r = Reshape(x, image); q = QuantizeLinear(r, step, zero); a = DequantizeLinear(q, step, zero)
            b = DequantizeLinear(codes, steps, zeros) axis=0; y = Conv(a, b, bias) {attributes}"
        );
        check("QuantizedConv", true, &lines);
    }
}

#[test]
fn the_angle_of_a_point_is_0_at_the_origin() {
    let lines = "const pi:f32[]=3.1415927; q = Div(x, re); a = Atan(q); up = Add(a, pi); down = Sub(a, pi)
        above = Greater(x, nought); left = Less(re, nought); t = Where(above, up, down); y = Where(left, t, a)";
    check("Atan2", true, &format!("re = Add(x, w); {lines}"));
    let model = load(&format!("in x; {CONSTANTS} re:f32[4]=0,-0.0,-1,1; {lines}; out y")).unwrap();
    on_present_devices(|| {
        assert_close(
            run(&model, &filled([4], DType::F32, 0))?,
            [0.0, 0.0, -std::f64::consts::PI, 0.0],
            1e-6,
        );
        Ok(())
    });
}

#[test]
fn an_assignment_to_a_slice_or_to_listed_places() {
    for (rows, columns) in [
        ("i64[2,1]=1,2", "i64[3]=3,4,5"),
        ("i64[2,1]=0,1", "i64[3]=0,2,4"),
        ("i64[2,1]=-2,-1", "i64[3]=0,1,2"),
        ("i64[1,3]=0,1,2", "i64[2,1]=0,1"),
    ] {
        let lines = format!(
            "const rows:{rows} columns:{columns} size:i64[2]=2,3 square:i64[3]=6,6,-1 origin:i64[2]=0,0
            data = Reshape(x, square); part = Slice(data, origin, size); values = Neg(part)
            all = Shape(part); both = Slice(all, start, early); i = Expand(rows, both); j = Expand(columns, both)
            a = Unsqueeze(i, last); b = Unsqueeze(j, last)
            places = Concat(a, b) axis=-1; y = ScatterND(data, places, values)"
        );
        check("IndexPut", true, &lines);
        check("IndexPut", false, &format!("{lines} reduction=add"));
    }
}
