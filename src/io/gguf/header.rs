//! Parses the header of a GGUF file: everything but the tensor data. Each count is checked against the file's length
//! before it is used.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::BufReader,
};

use super::{
    kind::{ARRAY, Kind, TEXT, TYPES},
    split,
};
use crate::{
    base::{Result, Shape, ensure, error},
    io::{
        elements::Stored,
        limits::{Allowance, MAX_HEADER},
        reading::{Reader, shown},
        value::Value,
    },
};

/// The maximum number of tensors, and separately of metadata values. Nested arrays count as values.
pub const MAX_COUNT: u64 = 1 << 17;
/// The maximum number of strings in all arrays together. The largest vocabularies have under a million, merges
/// included.
pub const MAX_TEXTS: u64 = 1 << 22;
pub const MAX_DEPTH: usize = 8;
pub const MAX_RANK: usize = 4;

pub struct Tensor {
    pub name: String,
    pub shape: Shape,
    pub code: u32,
    /// The offset of the tensor's data in the file.
    pub start: u64,
}

/// Which metadata [`read`] returns. It checks the rest without keeping it.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// The alignment and the keys of a split file, which are needed to find the tensors.
    Layout,
    All,
}

struct Header<'a> {
    reader: Reader<BufReader<&'a File>>,
    len: u64,
    allowance: &'a mut Allowance,
    /// The number of values so far.
    values: u64,
    /// The number of strings in arrays so far.
    texts: u64,
    /// Holds the string that was read last.
    buffer: Vec<u8>,
}

pub fn read(
    file: &File,
    len: u64,
    keep: Keep,
    allowance: &mut Allowance,
) -> Result<(Vec<Tensor>, BTreeMap<String, Value>)> {
    let reader = Reader::new(BufReader::new(file), len);
    let mut header = Header { reader, len, allowance, values: 0, texts: 0, buffer: Vec::new() };
    let [magic, version] = [header.word()?, header.word()?];
    ensure!(magic.to_le_bytes() == *b"GGUF", Format, "it is not a GGUF file");
    ensure!(!matches!(version.swap_bytes(), 2 | 3), Unsupported, "it is big-endian");
    ensure!(
        matches!(version, 2 | 3),
        Unsupported,
        "it is GGUF version {version}, but must be 2 or 3"
    );
    let (count, entries) = (header.count("tensors", 24)?, header.count("values", 13)?);
    ensure!(count <= MAX_COUNT, Format, "it has {count} tensors, but the limit is {MAX_COUNT}");

    let metadata = header.metadata(entries, keep)?;
    let mut tensors = (0..count).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;
    header.allowance.header(header.position())?;
    let alignment = alignment(metadata.get(ALIGNMENT))?;
    place(&mut tensors, header.position().next_multiple_of(alignment), len)?;
    Ok((tensors, metadata))
}

pub const ALIGNMENT: &str = "general.alignment";

/// The alignment of tensor data in bytes, given the value of the [`ALIGNMENT`] key. The default is 32.
pub fn alignment(value: Option<&Value>) -> Result<u64> {
    let is_valid = |bytes: &f64| (8.0..=65536.0).contains(bytes) && bytes % 8.0 == 0.0;
    let bytes = value.map_or(Some(32.0), Value::number).filter(is_valid);
    bytes
        .map(|it| it as u64)
        .ok_or_else(|| error!(Format, "its {ALIGNMENT} must be a multiple of 8, up to 65536"))
}

/// Converts each tensor's `start` to an offset in the file. Checks that its data is in bounds and overlaps no other
/// tensor's.
fn place(tensors: &mut [Tensor], data_start: u64, len: u64) -> Result<()> {
    let mut extents = Vec::new();
    for Tensor { name, shape, code, start } in tensors {
        let (name, mut bytes) = (shown(name), 0);
        // A tensor of an unsupported type is rejected only when it is loaded.
        if let Ok(kind) = Kind::of(*code) {
            let is_whole = shape.last().unwrap_or(&1).is_multiple_of(kind.block_len());
            ensure!(is_whole, Format, "{name} is {shape}, whose rows are not whole blocks");
            bytes = kind.bytes_of(shape.count().map_err(|error| error.during(&name))?);
        }
        *start = start.saturating_add(data_start);
        let end = u128::from(*start) + bytes;
        ensure!(
            end <= len.into(),
            Format,
            "it is cut short: {name} ends at byte {end}, but it has {len}"
        );
        extents.extend((bytes > 0).then_some((*start, end as u64, name)));
    }
    extents.sort();
    match extents.windows(2).find(|pair| pair[0].1 > pair[1].0) {
        Some(pair) => Err(error!(Format, "the data of {} and {} overlap", pair[0].2, pair[1].2)),
        None => Ok(()),
    }
}

impl Header<'_> {
    fn position(&self) -> u64 {
        self.len - self.reader.left()
    }

    fn word(&mut self) -> Result<u32> {
        self.reader.array().map(u32::from_le_bytes)
    }

    fn long(&mut self) -> Result<u64> {
        self.reader.array().map(u64::from_le_bytes)
    }

    /// Reads a count of `things`, each at least `bytes` long, and checks that they fit in the file and in the header
    /// limit.
    fn count(&mut self, things: &str, bytes: u64) -> Result<u64> {
        let (count, left) = (self.long()?, self.reader.left());
        ensure!(
            count <= left / bytes,
            Format,
            "it is cut short or damaged: it claims {count} {things}, but {left} bytes follow"
        );
        let end = self.position() + count * bytes;
        ensure!(
            end <= MAX_HEADER,
            Format,
            "it claims {count} {things}, but the limit of its header is {MAX_HEADER} bytes"
        );
        Ok(count)
    }

    fn expect_values(&mut self, count: u64) -> Result<()> {
        self.values += count;
        ensure!(
            self.values <= MAX_COUNT,
            Format,
            "it has {} values, but the limit is {MAX_COUNT}",
            self.values
        );
        Ok(())
    }

    fn text(&mut self) -> Result<&str> {
        let len = self.count("bytes of text", 1)? as usize;
        if len > self.buffer.len() {
            self.allowance.memory((len - self.buffer.len()) as u64)?;
            self.buffer = self.reader.header(len as u64, MAX_HEADER)?;
        } else {
            self.reader.fill(&mut self.buffer[..len])?;
        }
        str::from_utf8(&self.buffer[..len]).map_err(|_| error!(Format, "a string is not UTF-8"))
    }

    fn owned_text(&mut self) -> Result<String> {
        let text = self.text()?.to_owned();
        self.allowance.memory((2 * size_of::<String>() + text.len()) as u64).map(|()| text)
    }

    fn metadata(&mut self, entries: u64, keep: Keep) -> Result<BTreeMap<String, Value>> {
        self.expect_values(entries)?;
        let (mut keys, mut metadata) = (BTreeSet::new(), BTreeMap::new());
        for _ in 0..entries {
            let (key, code) = (self.owned_text()?, self.word()?);
            self.allowance.metadata(key.len())?;
            let is_layout = key == ALIGNMENT || split::KEYS.contains(&&key[..]);
            let is_kept = keep == Keep::All || is_layout && !matches!(code, TEXT | ARRAY);
            let value = self.value(code, 0, is_kept).map_err(|error| error.during(shown(&key)))?;
            ensure!(!keys.contains(&key), Format, "it has {} twice", shown(&key));
            if is_kept || is_layout {
                // If a layout key has the wrong type, store a placeholder that is not a number, for later checks to
                // see.
                metadata.insert(key.clone(), value.unwrap_or(Value::Arrays(Vec::new())));
            }
            keys.insert(key);
        }
        Ok(metadata)
    }

    /// Checks a value, and returns it if `is_kept` is set.
    fn value(&mut self, mut code: u32, depth: usize, is_kept: bool) -> Result<Option<Value>> {
        let is_array = code == ARRAY;
        if is_array {
            code = self.word()?;
        }
        match (code, TYPES.get(code as usize)) {
            (_, Some(&Some(dtype))) => {
                let size = dtype.size() as u64;
                let count = is_array.then(|| self.count("numbers", size)).transpose()?;
                if !is_kept {
                    return self.reader.skip(count.unwrap_or(1) * size).map(|()| None);
                }
                let shape = Shape::of(count.map(|count| count as usize));
                let stored = Stored { dtype, shape, is_big_endian: false, is_column_major: false };
                self.allowance.memory(stored.bytes() as u64)?;
                Ok(Some(Value::Numbers(stored.read(&mut self.reader)?)))
            }
            (TEXT, _) if !is_array && is_kept => Ok(Some(Value::Text(self.owned_text()?))),
            (TEXT, _) if !is_array => self.text().map(|_| None),
            (TEXT, _) => {
                let count = self.count("strings", 8)?;
                self.texts += count;
                ensure!(
                    self.texts <= MAX_TEXTS,
                    Format,
                    "its arrays have more strings than the limit of {MAX_TEXTS}"
                );
                if !is_kept {
                    return (0..count).try_for_each(|_| self.text().map(drop)).map(|()| None);
                }
                let texts = (0..count).map(|_| self.owned_text()).collect::<Result<_>>()?;
                Ok(Some(Value::Texts(texts)))
            }
            (ARRAY, _) => {
                ensure!(
                    depth < MAX_DEPTH,
                    Format,
                    "its arrays are nested more than {MAX_DEPTH} deep"
                );
                let count = self.count("arrays", 12)?;
                self.expect_values(count)?;
                self.allowance.memory(u64::from(is_kept) * count * size_of::<Value>() as u64)?;
                let arrays = (0..count)
                    .filter_map(|_| self.value(ARRAY, depth + 1, is_kept).transpose())
                    .collect::<Result<_>>()?;
                Ok(is_kept.then_some(Value::Arrays(arrays)))
            }
            _ => Err(error!(Format, "its type is {code}, which is not a GGUF value type")),
        }
    }

    /// Reads one tensor's description. Its `start` is relative to the start of the data section.
    fn tensor(&mut self) -> Result<Tensor> {
        let (name, rank) = (self.text()?.to_owned(), self.word()? as usize);
        self.allowance.tensor(name.len())?;
        ensure!(
            rank <= MAX_RANK,
            Format,
            "{} has {rank} axes, but the limit is {MAX_RANK}",
            shown(&name)
        );
        let extents = (0..rank).map(|_| Ok(self.long()?.try_into().unwrap_or(usize::MAX)));
        // The file lists the innermost axis first.
        let shape = Shape::of(extents.collect::<Result<Vec<_>>>()?.into_iter().rev());
        Ok(Tensor { name, shape, code: self.word()?, start: self.long()? })
    }
}
