//! Any bytes as an ONNX model, and any nodes that the table of operators allows: loading and running must not panic.

pub mod text;

use arbitrary::Unstructured;
use blobmath::{
    Blob, Context, DType, Device,
    onnx::{Extent, Model},
};

/// Returns whether the model loads, and whether it then runs on inputs filled with ones.
pub fn check(bytes: &[u8]) -> [bool; 2] {
    let mut context =
        Context::builder(Device::cpu()).threads(1).memory_limit(64 << 20).build().unwrap();
    context.run(|| {
        let Ok(model) = Model::from_bytes(bytes) else { return [false; 2] };
        assert!(model.to_string().contains("of weights"));
        let inputs = model.inputs().iter().filter_map(|port| {
            let extents =
                port.shape()?.iter().map(|it| if let Extent::Fixed(len) = it { *len } else { 4 });
            let zeros =
                Blob::zeros(Vec::from_iter(extents), port.dtype().unwrap_or(DType::F32)).ok()?;
            Some((port.name(), zeros.ones_like().eval().ok()?))
        });
        [
            true,
            model.run(inputs, Vec::from_iter(model.outputs().iter().map(|it| it.name()))).is_ok(),
        ]
    })
}

/// Valid nodes, on the values that [`random_node`] defines.
pub const NODES: &str = include_str!("nodes.txt");

const VALUES: &str = "in image:f32[1,4,4,4] rows:f32[1,4,4] matrix:f32[4,4] vector:f32[4] number:f32[] ids:i64[1,4] codes:u8[4,4] mask:bool[4,4]
    const kernel:f32[4,4,1,1]=~ taps:f32[4,1,2]=~ gates:f32[1,16,4]=~ grid:f32[1,2,2,2]=~ table:f32[4,1]=~ bytes:i8[4,4]=~ pixels:u8[1,4,4,4]=~
    const filters:i8[4,4,1,1]=~ nothing:f32[0,4]= none:i64[0]= zero:i64[]=0 two:i64[]=2 one:i64[1]=1 pair:i64[2]=2,2 four:i64[4]=1,4,2,2
    const lens:i32[1]=3 total:i32[]=4 huge:i64[1]=9e18 least:i64[2]=-9e19,-1 scale:f32[]=0.5 scales:f32[4]=1,1,1.5,0.7 odd:f32[4]=NaN,inf,-1e38,1e38 nibbles:u8[4,1,8]=~";

/// A model of one of [`NODES`], with up to `edits` of its operands and numbers changed.
pub fn random_node(
    node: &str,
    edits: usize,
    choices: &mut Unstructured,
) -> arbitrary::Result<Vec<u8>> {
    let names = Vec::from_iter(
        VALUES.split_whitespace().filter_map(|it| Some(it.split_once(':')?.0)).chain([""]),
    );
    let mut words =
        Vec::from_iter(node.split_inclusive(['(', ')', ',', ' ', '=', '[', ']']).map(String::from));
    for _ in 0..edits {
        let index = choices.choose_index(words.len())?;
        let word = words[index].trim_end_matches([')', ',', ' ', ']']).to_owned();
        let other = match word.parse::<i64>() {
            Ok(_) => choices.choose(&[
                "0",
                "1",
                "2",
                "3",
                "-1",
                "-5",
                "2147483647",
                "9223372036854775807",
                "-9223372036854775808",
            ])?,
            Err(_) if !word.is_empty() && names.contains(&&*word) => choices.choose(&names)?,
            Err(_) => continue,
        };
        words[index] = words[index].replacen(&word, other, 1);
    }
    let outputs = node.split_once(" = ").expect("it has outputs").0.replace(',', "");
    Ok(text::model(
        &format!("{VALUES}; {}; out {outputs}", words.concat()),
        &[text::graph("in a b; c = Add(a, b); out c c", &[])],
    ))
}
