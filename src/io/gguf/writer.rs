//! [`GgufWriter`], which saves GGUF files.

use std::{fmt, io::Write, path::Path};

use super::{
    header::{ALIGNMENT, MAX_COUNT, MAX_DEPTH, MAX_RANK, MAX_TEXTS, alignment},
    kind::{ARRAY, Kind, TEXT, TYPES},
    split::{self, Split},
};
use crate::{
    base::{DType, Result, Shape, ensure, error},
    blob::View,
    io::{
        elements,
        entries::require_distinct,
        limits::MAX_HEADER,
        value::Value,
        writing::{save, unwritable},
    },
    quantized::Quantized,
};

/// llama.cpp stores a name in 64 bytes, including the terminating NUL.
const MAX_NAME: usize = 63;

/// Builds the doc test of a method. The test adds to a writer `file`, saves it, and opens it as `archive`.
macro_rules! example {
    ($adding:literal, $check:literal) => {
        concat!(
            "```\n# use blobmath::*;\n",
            "# let folder = tempfile::tempdir().unwrap();\n",
            "# let path = folder.path().join(\"model.gguf\");\n",
            "let mut file = io::GgufWriter::new();\n",
            $adding,
            "\nfile.save(&path)?;\n",
            "let archive = io::Archive::open(&path)?;\n",
            $check,
            "\n# Ok::<(), Error>(())\n```"
        )
    };
}

/// Collects metadata and tensors, and saves them as a GGUF file in the order in which they were added.
/// [`Archive`](crate::io::Archive) reads such files.
///
#[doc = example!("let w = Quantized::new(Blob::full([3, 32], 0.5f32)?, Encoding::Q8_0)?;
file.metadata(\"general.name\", \"tiny\").quantized(\"w\", &w);",
"assert_eq!(archive.load_quantized(\"w\", Encoding::Q8_0)?.to_bytes()?, w.to_bytes()?);")]
#[derive(Default)]
pub struct GgufWriter<'a> {
    metadata: Vec<(String, Value)>,
    tensors: Vec<(String, Tensor<'a>)>,
}

enum Tensor<'a> {
    Plain(View<'a>),
    Quantized(&'a Quantized),
}

impl<'a> GgufWriter<'a> {
    /// Creates an empty writer.
    ///
    #[doc = example!("", "assert_eq!(archive.names().len(), 0);")]
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a metadata entry.
    ///
    #[doc = example!("file.metadata(\"llama.block_count\", Blob::full([], 30u32)?);",
    "assert_eq!(archive.load_gguf_metadata()?[\"llama.block_count\"].number(), Some(30.0));")]
    pub fn metadata(&mut self, key: impl Into<String>, value: impl Into<Value>) -> &mut Self {
        self.metadata.push((key.into(), value.into()));
        self
    }

    /// Adds an array of floats or signed integers, of rank 4 or less.
    ///
    #[doc = example!("let bias = Blob::zeros([4], DType::F32)?;\nfile.blob(\"bias\", &bias);",
    "assert_eq!(archive.load(\"bias\")?.shape(), [4]);")]
    pub fn blob(&mut self, name: impl Into<String>, blob: impl Into<View<'a>>) -> &mut Self {
        self.tensors.push((name.into(), Tensor::Plain(blob.into())));
        self
    }

    /// Adds a quantised matrix, which keeps its encoding.
    ///
    #[doc = example!("let w = Quantized::new(Blob::full([3, 32], 0.5f32)?, Encoding::Q4_0)?;\nfile.quantized(\"w\", &w);",
    "assert_eq!(archive.encoding(\"w\")?, Encoding::Q4_0);")]
    pub fn quantized(&mut self, name: impl Into<String>, matrix: &'a Quantized) -> &mut Self {
        self.tensors.push((name.into(), Tensor::Quantized(matrix)));
        self
    }

    /// Saves the file, in version 3 of the format.
    ///
    #[doc = example!("", "assert!(archive.load_gguf_metadata()?.is_empty());")]
    ///
    /// # Errors
    ///
    /// See [the module](crate::io#errors). A tensor's name has at most 63 bytes. A file whose
    /// `split.*` keys make it one part of a model must have that part's name.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save("GgufWriter::save", path.as_ref(), |file| {
            Split::of(split::KEYS.map(|key| self.value(key)), self.tensors.len(), path.as_ref())
                .map_err(|error| error!(Argument, "{error}"))?;
            let alignment = self.alignment()?;
            let padding = |len: u64| vec![0; (len.next_multiple_of(alignment) - len) as usize];
            let header = self.header(alignment)?;
            file.write_all(&[&header[..], &padding(header.len() as u64)].concat())
                .map_err(unwritable)?;
            self.tensors.iter().try_for_each(|(_, tensor)| {
                match tensor {
                    Tensor::Plain(view) => elements::write(view, file)?,
                    Tensor::Quantized(it) => {
                        it.0.for_each_band(&mut |band| file.write_all(band).map_err(unwritable))?
                    }
                }
                file.write_all(&padding(tensor.bytes()?)).map_err(unwritable)
            })
        })
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.metadata.iter().find(|it| it.0 == key).map(|it| &it.1)
    }

    /// The alignment to write with. The check is stricter than our reader's, because llama.cpp accepts fewer values.
    fn alignment(&self) -> Result<u64> {
        let value = self.value(ALIGNMENT);
        let is_u32 =
            value.is_none_or(|it| matches!(it, Value::Numbers(it) if it.dtype() == DType::U32));
        let bytes = alignment(value).ok().filter(|bytes| is_u32 && bytes.is_power_of_two());
        bytes.ok_or_else(|| {
            error!(Argument, "{ALIGNMENT} must be a u32 and a power of two, from 8 to 65536")
        })
    }

    fn header(&self, alignment: u64) -> Result<Vec<u8>> {
        require_distinct(&Vec::from_iter(self.metadata.iter().map(|it| (&it.0[..], ()))))?;
        require_distinct(&Vec::from_iter(self.tensors.iter().map(|it| (&it.0[..], ()))))?;
        let (mut header, mut start) = (Header { bytes: b"GGUF".into(), values: 0, texts: 0 }, 0u64);
        header.word(3).long(self.tensors.len() as u64).long(self.metadata.len() as u64);
        for (key, value) in &self.metadata {
            header.text(key).value(value, 0).map_err(|error| error.during(key))?;
        }
        for (name, tensor) in &self.tensors {
            let (shape, kind) = tensor.description();
            ensure!(
                name.len() <= MAX_NAME,
                Argument,
                "the name {name:?} has more than {MAX_NAME} bytes"
            );
            ensure!(
                shape.len() <= MAX_RANK,
                Shape,
                "{name} is {shape}, but the format has {MAX_RANK} axes at most"
            );
            let code = kind.code().ok_or_else(|| {
                let lacked = match kind {
                    Kind::Blocks(encoding) => format!("{encoding} encoding"),
                    Kind::Elements(_) => "bools or unsigned integers".into(),
                };
                error!(Unsupported, "{name}: the format has no {lacked}")
            })?;
            header.text(name).word(shape.len() as u32);
            shape
                .iter()
                .rev()
                .fold(&mut header, |header, &extent| header.long(extent as u64))
                .word(code)
                .long(start);
            let end = start
                .checked_add(tensor.bytes()?)
                .and_then(|end| end.checked_next_multiple_of(alignment));
            start = end.ok_or_else(|| error!(Shape, "the size of the file overflows"))?;
        }
        let can_be_read = header.bytes.len() as u64 <= MAX_HEADER
            && header.values.max(self.tensors.len() as u64) <= MAX_COUNT
            && header.texts <= MAX_TEXTS;
        ensure!(
            can_be_read,
            Argument,
            "the limits are a header of {MAX_HEADER} bytes, {MAX_COUNT} tensors or values, \
             and {MAX_TEXTS} strings in arrays"
        );
        Ok(header.bytes)
    }
}

impl Tensor<'_> {
    fn description(&self) -> (Shape, Kind) {
        match self {
            Tensor::Plain(view) => (view.shape().clone(), Kind::Elements(view.dtype())),
            Tensor::Quantized(matrix) => (matrix.shape().into(), matrix.encoding().into()),
        }
    }

    fn bytes(&self) -> Result<u64> {
        Ok(match self {
            Tensor::Plain(view) => elements::bytes_of(view)?,
            Tensor::Quantized(matrix) => matrix.byte_len(),
        } as u64)
    }
}

struct Header {
    bytes: Vec<u8>,
    values: u64,
    /// The number of strings in arrays.
    texts: u64,
}

impl Header {
    fn word(&mut self, word: u32) -> &mut Self {
        self.bytes.extend(word.to_le_bytes());
        self
    }

    fn long(&mut self, long: u64) -> &mut Self {
        self.bytes.extend(long.to_le_bytes());
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.long(text.len() as u64).bytes.extend(text.bytes());
        self
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        let (code, len) = match value {
            Value::Text(_) => (TEXT, None),
            Value::Texts(texts) => (TEXT, Some(texts.len())),
            Value::Arrays(arrays) => (ARRAY, Some(arrays.len())),
            Value::Numbers(blob) => {
                let (shape, dtype) = (blob.shape(), blob.dtype());
                ensure!(shape.len() <= 1, Shape, "it is {shape}, but must have rank 0 or 1");
                let code = TYPES.iter().position(|&it| it == Some(dtype));
                (
                    code.ok_or_else(|| error!(Unsupported, "a value cannot be {dtype}"))? as u32,
                    shape.first().copied(),
                )
            }
        };
        self.values += 1;
        match len {
            // A nested array has no `ARRAY` tag, because the outer array has already declared its element type.
            Some(len) if depth > 0 => self.word(code).long(len as u64),
            Some(len) => self.word(ARRAY).word(code).long(len as u64),
            None if depth > 0 => {
                return Err(error!(
                    Argument,
                    "an array of arrays holds a single value, but must hold only arrays"
                ));
            }
            None => self.word(code),
        };
        match value {
            Value::Text(text) => _ = self.text(text),
            Value::Texts(texts) => {
                self.texts += texts.len() as u64;
                texts.iter().for_each(|text| _ = self.text(text));
            }
            Value::Numbers(blob) => elements::write(&blob.view(), &mut self.bytes)?,
            Value::Arrays(arrays) => {
                ensure!(
                    depth < MAX_DEPTH,
                    Argument,
                    "its arrays are nested more than {MAX_DEPTH} deep"
                );
                arrays.iter().try_for_each(|array| self.value(array, depth + 1))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for GgufWriter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "GgufWriter({} values, {} tensors)", self.metadata.len(), self.tensors.len())
    }
}
