//! Writes ONNX files from lines of text, which need not make sense.
//!
//! ```text
//! in x:f32[batch,3]
//! const w:f32[3]=1,2,3
//! y = Softmax(x) axis=-1
//! out y
//! ```
//!
//! An attribute is an integer, a float, `[1,2]`, a word, or `@0` for the first of the subgraphs.

use prost::encoding::{WireType, encode_key, encode_varint};

pub fn int(tag: u32, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::Varint, &mut bytes);
    encode_varint(value as u64, &mut bytes);
    bytes
}

pub fn field(tag: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(content.as_ref().len() as u64, &mut bytes);
    [&bytes, content.as_ref()].concat()
}

fn each(list: &str, encode: impl Fn(&str) -> Vec<u8>) -> Vec<u8> {
    list.split(',').filter(|_| !list.is_empty()).flat_map(encode).collect()
}

/// Parses `name:dtype[extents]` into the name, ONNX's type code and the axis sizes.
fn declaration(text: &str) -> Option<(&str, i64, &str)> {
    let (name, rest) = text.split_once(':')?;
    let (dtype, extents) = rest.strip_suffix(']')?.split_once('[')?;
    let types = ["", "f32", "u8", "i8", "u16", "i16", "i32", "i64", "string", "bool"];
    Some((name, types.iter().position(|it| *it == dtype)? as i64, extents))
}

fn port(text: &str) -> Vec<u8> {
    let Some((name, dtype, extents)) = declaration(text) else { return field(1, text) };
    let extents = each(extents, |it| field(1, it.parse().map_or(field(2, it), |len| int(1, len))));
    [field(1, name), field(2, field(1, [int(1, dtype), field(2, extents)].concat()))].concat()
}

/// The values are listed, or `~` for a pattern, or `@path` for external data.
fn tensor(text: &str) -> Vec<u8> {
    let (head, values) = text.split_once('=').unwrap();
    let (name, dtype, extents) = declaration(head).unwrap();
    let element = |value: f64| match dtype {
        1 => (value as f32).to_le_bytes().to_vec(),
        6 => (value as i32).to_le_bytes().to_vec(),
        7 => (value as i64).to_le_bytes().to_vec(),
        _ => vec![value as i64 as u8],
    };
    let data = match values.strip_prefix('@') {
        Some(path) => {
            [int(14, 1), field(13, [field(1, "location"), field(2, path)].concat())].concat()
        }
        None if values == "~" => {
            let (len, scale): (usize, f64) = (
                extents.split(',').map(|it| it.parse::<usize>().unwrap()).product(),
                if dtype == 1 { 0.5 } else { 100.0 },
            );
            field(
                9,
                Vec::from_iter((0..len).flat_map(|it| element((it as f64).powi(2).sin() * scale))),
            )
        }
        None => field(9, each(values, |it| element(it.parse().unwrap()))),
    };
    [each(extents, |it| int(1, it.parse().unwrap())), int(2, dtype), field(8, name), data].concat()
}

fn attribute(text: &str, subgraphs: &[Vec<u8>]) -> Vec<u8> {
    let (name, value) = text.split_once('=').unwrap();
    let (kind, content) = match (value.split_at(1), value.parse::<i64>(), value.parse::<f32>()) {
        (("@", index), ..) => (5, field(6, &subgraphs[index.parse::<usize>().unwrap()])),
        (("[", list), ..) => {
            (7, each(list.trim_end_matches(']'), |it| int(8, it.parse().unwrap())))
        }
        (_, Ok(value), _) => (2, int(3, value)),
        (_, _, Ok(value)) => (1, [&[2 << 3 | 5][..], &value.to_le_bytes()].concat()),
        _ => (3, field(4, value)),
    };
    [field(1, name), int(20, kind), content].concat()
}

pub fn node(text: &str, subgraphs: &[Vec<u8>]) -> Vec<u8> {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let (operator, rest) = call.split_once('(').unwrap();
    let (inputs, attributes) = rest.split_once(')').unwrap();
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    let attributes =
        attributes.split_whitespace().flat_map(|it| field(5, attribute(it, subgraphs))).collect();
    [
        each(inputs, |it| field(1, it.trim())),
        each(outputs, |it| field(2, it.trim())),
        field(4, operator),
        field(7, domain),
        attributes,
    ]
    .concat()
}

pub fn graph(text: &str, subgraphs: &[Vec<u8>]) -> Vec<u8> {
    let line = |line: &str| match line.split_once(' ').unwrap() {
        ("in", ports) => ports.split(' ').flat_map(|it| field(11, port(it))).collect(),
        ("out", ports) => ports.split(' ').flat_map(|it| field(12, port(it))).collect(),
        ("const", tensors) => tensors.split(' ').flat_map(|it| field(5, tensor(it))).collect(),
        _ => field(1, node(line, subgraphs)),
    };
    text.split([';', '\n']).map(str::trim).filter(|it| !it.is_empty()).flat_map(line).collect()
}

pub fn model(text: &str, subgraphs: &[Vec<u8>]) -> Vec<u8> {
    [int(1, 10), field(7, graph(text, subgraphs)), field(8, int(2, 23))].concat()
}
