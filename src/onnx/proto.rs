//! The messages of `onnx.proto`, with the fields that we read.

use prost::{
    DecodeError, Message,
    bytes::{Buf, BufMut},
    encoding::{self, DecodeContext, WireType},
};

/// Declares messages. Each field has its tag, and `prost`'s words for its type.
macro_rules! messages {
    ($($Name:ident { $($tag:tt $field:ident: $Type:ty = ($($kind:tt)*),)* })*) => {$(
        #[derive(Message)]
        pub struct $Name {
            $(#[prost($($kind)*, tag = $tag)] pub $field: $Type,)*
        }
    )*};
}

messages! {
    Model {
        7 graph: Option<Graph> = (message, optional),
        8 opsets: Vec<Opset> = (message, repeated),
        25 functions: Vec<Function> = (message, repeated),
    }
    Opset {
        1 domain: String = (string),
        2 version: i64 = (int64),
    }
    Function {
        1 name: String = (string),
        4 inputs: Vec<String> = (string, repeated),
        5 outputs: Vec<String> = (string, repeated),
        7 nodes: Vec<Node> = (message, repeated),
        9 opsets: Vec<Opset> = (message, repeated),
        10 domain: String = (string),
        11 defaults: Vec<Attribute> = (message, repeated),
        13 overload: String = (string),
    }
    Graph {
        1 nodes: Vec<Node> = (message, repeated),
        5 initializers: Vec<Tensor> = (message, repeated),
        11 inputs: Vec<ValueInfo> = (message, repeated),
        12 outputs: Vec<ValueInfo> = (message, repeated),
        15 sparse_initializers: Vec<()> = (message, repeated),
    }
    Node {
        1 inputs: Vec<String> = (string, repeated),
        2 outputs: Vec<String> = (string, repeated),
        3 name: String = (string),
        4 operator: String = (string),
        5 attributes: Vec<Attribute> = (message, repeated),
        7 domain: String = (string),
        8 overload: String = (string),
    }
    Attribute {
        1 name: String = (string),
        2 float: f32 = (float),
        3 int: i64 = (int64),
        4 text: Vec<u8> = (bytes = "vec"),
        5 tensor: Option<Box<Tensor>> = (message, optional, boxed),
        6 graph: Option<Box<Graph>> = (message, optional, boxed),
        7 floats: Vec<f32> = (float, repeated),
        8 ints: Vec<i64> = (int64, repeated),
        9 texts: Vec<Vec<u8>> = (bytes = "vec", repeated),
        20 kind: i32 = (int32),
        21 reference: String = (string),
    }
    ValueInfo {
        1 name: String = (string),
        2 declared: Option<Type> = (message, optional),
    }
    Type {
        1 tensor: Option<TensorType> = (message, optional),
    }
    TensorType {
        1 element_type: i32 = (int32),
        2 shape: Option<TensorShape> = (message, optional),
    }
    TensorShape {
        1 extents: Vec<Extent> = (message, repeated),
    }
    Extent {
        1 value: Option<i64> = (int64, optional),
        2 name: String = (string),
    }
    TensorFields {
        1 shape: Vec<i64> = (int64, repeated),
        2 element_type: i32 = (int32),
        4 floats: Vec<f32> = (float, repeated),
        5 int32s: Vec<i32> = (int32, repeated),
        7 int64s: Vec<i64> = (int64, repeated),
        8 name: String = (string),
        10 doubles: Vec<f64> = (double, repeated),
        11 uint64s: Vec<u64> = (uint64, repeated),
        13 external_data: Vec<Entry> = (message, repeated),
        14 location: i32 = (int32),
    }
    Entry {
        1 key: String = (string),
        2 value: String = (string),
    }
}

/// A `TensorProto` whose elements stay in the file, so that they can be read straight into a blob.
#[derive(Debug, Default)]
pub struct Tensor {
    pub fields: TensorFields,
    pub spans: Vec<Span>,
}

/// A range of bytes in the model's file that holds tensor elements.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The distance in bytes from the start of the span to the end of the file.
    pub from_end: usize,
    pub len: usize,
    /// Whether the elements are varints. Otherwise they are little-endian, as in memory.
    pub has_varints: bool,
}

/// The tags of `float_data`, `raw_data` and `double_data`.
const PLAIN_DATA: [u32; 3] = [4, 9, 10];
/// The tags of `int32_data`, `int64_data` and `uint64_data`.
const VARINT_DATA: [u32; 3] = [5, 7, 11];

impl Message for Tensor {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let has_varints = VARINT_DATA.contains(&tag);
        if wire_type != WireType::LengthDelimited || !(has_varints || PLAIN_DATA.contains(&tag)) {
            return self.fields.merge_field(tag, wire_type, buffer, context);
        }
        let len = usize::try_from(encoding::decode_varint(buffer)?).unwrap_or(usize::MAX);
        let from_end = buffer.remaining();
        if len > from_end {
            // This gives `prost`'s own error for a file that ends early.
            return encoding::skip_field(WireType::ThirtyTwoBit, tag, &mut &[][..], context);
        }
        self.spans.push(Span { from_end, len, has_varints });
        buffer.advance(len);
        Ok(())
    }

    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.fields.encode_raw(buffer);
    }

    fn encoded_len(&self) -> usize {
        self.fields.encoded_len()
    }

    fn clear(&mut self) {
        *self = Tensor::default();
    }
}
