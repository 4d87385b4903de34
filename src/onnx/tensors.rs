//! Converts ONNX's element types to dtypes, and loads its stored tensors as blobs.

use std::io::Read;

use prost::encoding::decode_varint;

use super::{file::Source, proto};
use crate::{
    Blob, DType, Result,
    base::{Shape, ensure, error, file::unreadable},
};

/// The maximum number of elements in one tensor. Axes of size 0 count as 1.
const MAX_ELEMENTS: u64 = 1 << 32;

/// The names of ONNX's element types, indexed by their code.
const TYPES: [&str; 27] = [
    "undefined",
    "float32",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "float64",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
    "float8e4m3fn",
    "float8e4m3fnuz",
    "float8e5m2",
    "float8e5m2fnuz",
    "uint4",
    "int4",
    "float4e2m1",
    "float8e8m0",
    "uint2",
    "int2",
];

pub fn dtype(number: i64) -> Result<DType> {
    match usize::try_from(number).ok().and_then(|it| TYPES.get(it)) {
        Some(name) => name.parse().map_err(|_| error!(Unsupported, "the type {name}")),
        None => Err(error!(Unsupported, "the type number {number}")),
    }
}

/// The number of elements, if that is within the limit.
pub fn checked_len(shape: &[usize]) -> Result<usize> {
    let room = shape.iter().fold(1u64, |room, &extent| room.saturating_mul(extent.max(1) as u64));
    ensure!(
        room <= MAX_ELEMENTS,
        Shape,
        "a tensor of {shape:?} is over the limit of {MAX_ELEMENTS} elements"
    );
    Ok(shape.iter().product())
}

pub fn extents(values: &[i64]) -> Result<Vec<usize>> {
    let extents: Option<Vec<usize>> = values.iter().map(|&it| it.try_into().ok()).collect();
    let extents =
        extents.ok_or_else(|| error!(Shape, "the sizes {values:?} must not be negative"))?;
    checked_len(&extents).map(|_| extents)
}

pub fn load(tensor: &proto::Tensor, source: &mut Source) -> Result<Blob> {
    const EXTERNAL: i32 = 1;
    let fields = &tensor.fields;
    let (dtype, shape) = (dtype(fields.element_type.into())?, extents(&fields.shape)?);
    let (len, size) = (checked_len(&shape)?, dtype.size());
    if fields.location == EXTERNAL {
        let mut file = source.external(&fields.external_data, len.saturating_mul(size))?;
        return Blob::from_bytes(Shape::from(&shape[..]), dtype, |bytes| {
            file.read_exact(bytes).map_err(unreadable)
        });
    }
    // Writers normally use packed encoding, but protobuf also allows a separate tag for each element.
    let mut listed =
        [bytemuck::cast_slice::<_, u8>(&fields.floats), bytemuck::cast_slice(&fields.doubles)]
            .concat();
    let integers =
        fields.int32s.iter().map(|&it| it as u64).chain(fields.int64s.iter().map(|&it| it as u64));
    integers
        .chain(fields.uint64s.iter().copied())
        .for_each(|it| listed.extend(&it.to_le_bytes()[..size]));
    for &span in tensor.spans.iter().filter(|span| span.has_varints) {
        let mut encoded = vec![0; span.len];
        source.at(span)?.read_exact(&mut encoded).map_err(unreadable)?;
        let mut rest = &encoded[..];
        while !rest.is_empty() {
            let value = decode_varint(&mut rest).map_err(|cause| error!(Format, "{cause}"))?;
            listed.extend(&value.to_le_bytes()[..size]);
        }
    }
    let plain = tensor.spans.iter().filter(|span| !span.has_varints);
    let stored = listed.len() + plain.clone().map(|span| span.len).sum::<usize>();
    ensure!(
        stored == len.saturating_mul(size),
        Format,
        "it has {stored} bytes, but {dtype} of {shape:?} needs {}",
        len.saturating_mul(size)
    );
    Blob::from_bytes(Shape::from(&shape[..]), dtype, |bytes| {
        let (first, mut rest) = bytes.split_at_mut(listed.len());
        first.copy_from_slice(&listed);
        for &span in plain {
            let part;
            (part, rest) = rest.split_at_mut(span.len);
            source.at(span)?.read_exact(part).map_err(unreadable)?;
        }
        Ok(())
    })
}

/// Defines functions that convert the elements of a row-major blob as `as` does. Common dtypes are read on the host,
/// without a kernel.
macro_rules! readers {
    ($($name:ident: $To:ty),*) => {$(
        pub fn $name(blob: &Blob) -> Result<Vec<$To>> {
            fn all<T: crate::Element>(blob: &Blob, convert: impl Fn(T) -> $To) -> Result<Vec<$To>> {
                Ok(blob.as_slice()?.iter().copied().map(convert).collect())
            }
            match blob.dtype() {
                DType::I64 => all(blob, |it: i64| it as $To),
                DType::I32 => all(blob, |it: i32| it as $To),
                DType::F32 => all(blob, |it: f32| it as $To),
                DType::Bool => all(blob, |it: bool| u8::from(it).into()),
                _ => blob.expr().cast(<$To as crate::Element>::DTYPE).to_vec(),
            }
        }
    )*};
}

readers!(integers: i64, floats: f64);
