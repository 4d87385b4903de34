//! All of a file but its tensors' data. No count is believed until the file has room for it.

use std::{collections::BTreeMap, fs::File, io::BufReader};

use super::kind::{ARRAY, Kind, TEXT, TYPES};
use crate::{
    base::{Result, Shape, ensure, error},
    io::{elements::Stored, reading::Reader, value::Value},
};

/// Ten times what the largest vocabularies take.
pub const MAX_BYTES: u64 = 100_000_000;
/// The most tensors, and the most values, those in arrays of arrays among them.
pub const MAX_COUNT: u64 = 1 << 17;
pub const MAX_DEPTH: usize = 8;
pub const MAX_RANK: usize = 4;

pub struct Tensor {
    pub name: String,
    pub shape: Shape,
    pub code: u32,
    /// Where its data lies in the file.
    pub start: u64,
}

struct Header<'a> {
    reader: Reader<BufReader<&'a File>>,
    len: u64,
    /// So far.
    values: u64,
}

pub fn read(file: &File, len: u64) -> Result<(Vec<Tensor>, BTreeMap<String, Value>)> {
    let mut header = Header { reader: Reader::new(BufReader::new(file), len), len, values: 0 };
    let [_magic, version] = [header.word()?, header.word()?];
    ensure!(!matches!(version.swap_bytes(), 2 | 3), Unsupported, "it is big-endian");
    ensure!(
        matches!(version, 2 | 3),
        Unsupported,
        "it is GGUF version {version}, but must be 2 or 3"
    );
    let (count, entries) = (header.count("tensors", 24)?, header.count("values", 13)?);
    ensure!(count <= MAX_COUNT, Format, "it has {count} tensors, but the limit is {MAX_COUNT}");

    let mut metadata = BTreeMap::new();
    header.expect_values(entries)?;
    for _ in 0..entries {
        let (key, code) = (header.text()?, header.word()?);
        let value = header.value(code, 0).map_err(|error| error.during(shown(&key)))?;
        ensure!(!metadata.contains_key(&key), Format, "it has {} twice", shown(&key));
        metadata.insert(key, value);
    }
    let mut tensors = (0..count).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;
    let alignment = alignment(metadata.get(ALIGNMENT))?;
    place(&mut tensors, header.position().next_multiple_of(alignment), len)?;
    Ok((tensors, metadata))
}

pub const ALIGNMENT: &str = "general.alignment";

/// From the value of [`ALIGNMENT`].
pub fn alignment(value: Option<&Value>) -> Result<u64> {
    let is_valid = |bytes: &f64| (8.0..=65536.0).contains(bytes) && bytes % 8.0 == 0.0;
    let bytes = value.map_or(Some(32.0), Value::number).filter(is_valid);
    bytes
        .map(|it| it as u64)
        .ok_or_else(|| error!(Format, "its {ALIGNMENT} must be a multiple of 8, up to 65536"))
}

/// Makes the tensors' starts those in the file, and checks that each has bytes of its own there.
fn place(tensors: &mut [Tensor], data_start: u64, len: u64) -> Result<()> {
    let mut extents = Vec::new();
    for Tensor { name, shape, code, start } in tensors {
        let (name, mut bytes) = (shown(name), 0);
        // One of another type is refused when it is loaded.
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

/// A name from the file, as an error may show it.
fn shown(name: &str) -> String {
    name.escape_debug().take(100).collect()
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

    /// Of things that follow, each of which takes at least so many bytes.
    fn count(&mut self, things: &str, bytes: u64) -> Result<u64> {
        let (count, left) = (self.long()?, self.reader.left());
        ensure!(
            count <= left / bytes,
            Format,
            "it is cut short or damaged: it claims {count} {things}, but {left} bytes follow"
        );
        let end = self.position() + count * bytes;
        ensure!(
            end <= MAX_BYTES,
            Format,
            "it claims {count} {things}, but the limit of its header is {MAX_BYTES} bytes"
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

    fn text(&mut self) -> Result<String> {
        let len = self.count("bytes of text", 1)?;
        String::from_utf8(self.reader.header(len, MAX_BYTES)?)
            .map_err(|_| error!(Format, "a text is not UTF-8"))
    }

    fn value(&mut self, mut code: u32, depth: usize) -> Result<Value> {
        let is_array = code == ARRAY;
        if is_array {
            code = self.word()?;
        }
        match (code, TYPES.get(code as usize)) {
            (_, Some(&Some(dtype))) => {
                let count =
                    is_array.then(|| self.count("numbers", dtype.size() as u64)).transpose()?;
                let shape = Shape::of(count.map(|count| count as usize));
                let stored = Stored { dtype, shape, is_big_endian: false, is_column_major: false };
                stored.read(&mut self.reader).map(Value::Numbers)
            }
            (TEXT, _) if !is_array => self.text().map(Value::Text),
            (TEXT, _) => (0..self.count("texts", 8)?)
                .map(|_| self.text())
                .collect::<Result<_>>()
                .map(Value::Texts),
            (ARRAY, _) => {
                ensure!(
                    depth < MAX_DEPTH,
                    Format,
                    "its arrays are nested more than {MAX_DEPTH} deep"
                );
                let count = self.count("arrays", 12)?;
                self.expect_values(count)?;
                (0..count)
                    .map(|_| self.value(ARRAY, depth + 1))
                    .collect::<Result<_>>()
                    .map(Value::Arrays)
            }
            _ => Err(error!(Format, "its type is {code}, which no value has")),
        }
    }

    /// Its start counts from that of the data.
    fn tensor(&mut self) -> Result<Tensor> {
        let (name, rank) = (self.text()?, self.word()? as usize);
        ensure!(
            rank <= MAX_RANK,
            Format,
            "{} has {rank} axes, but the limit is {MAX_RANK}",
            shown(&name)
        );
        let extents = (0..rank).map(|_| Ok(self.long()?.try_into().unwrap_or(usize::MAX)));
        // The file has the innermost first.
        let shape = Shape::of(extents.collect::<Result<Vec<_>>>()?.into_iter().rev());
        Ok(Tensor { name, shape, code: self.word()?, start: self.long()? })
    }
}
