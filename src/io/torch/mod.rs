//! Reads the files of `torch.save`, which hold a pickle that describes the tensors, and the bytes of their storages.
//!
//! Since PyTorch 1.6 these are the members `data.pkl` and `data/<key>` of a zip archive. A legacy file is five pickles
//! in a row: the fourth has the tensors, and the fifth has the order of the storages. The storages follow, each
//! preceded by its length as eight bytes.

mod names;
mod objects;
mod pickle;

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
};

use names::Contents;
use objects::{Id, Object, Objects, Tensor, damaged};
use zip::CompressionMethod;

use super::{
    container::Container,
    elements::Stored,
    limits::Allowance,
    npz::{Zip, refusal},
    reading::{Reader, shown},
};
use crate::{
    base::{DType, Result, Shape, ensure, error, file::unreadable},
    blob::Blob,
};

/// The magic number at the start of a legacy file, as its pickle encodes it.
pub const MAGIC: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];
/// A stride of 0 lets a small file describe a tensor of any size. A tensor may exceed its storage by this many bytes.
const MAX_REPEATED_BYTES: usize = 256 << 20;

pub struct Torch {
    source: Source,
    is_big_endian: bool,
    tensors: Vec<(String, Tensor, Data)>,
}

enum Source {
    Zip(Zip),
    Plain(File),
}

/// Where the bytes of a storage are.
#[derive(Clone, Copy)]
struct Data {
    /// The position of the zip member, or the byte offset in a legacy file.
    place: u64,
    len: u64,
}

type Opened = (Torch, BTreeMap<String, String>);

impl Torch {
    /// The folder in a zip archive that holds a pickle, if it has one.
    pub fn folder_in(members: &[(String, usize)]) -> Option<&str> {
        members
            .iter()
            .filter_map(|(name, _)| name.strip_suffix("data.pkl"))
            .filter(|it| it.is_empty() || it.ends_with('/'))
            .min_by_key(|it| it.len())
    }

    pub fn from_zip(
        mut zip: Zip,
        members: &[(String, usize)],
        folder: &str,
        allowance: &mut Allowance,
    ) -> Result<Opened> {
        let members: HashMap<_, _> = members
            .iter()
            .filter_map(|(name, position)| Some((name.strip_prefix(folder)?, *position)))
            .collect();
        let pickled = zip.by_index(members["data.pkl"]).map_err(refusal)?;
        let len = pickled.size();
        let read = |bytes: &[u8], allowance: &mut Allowance| {
            pickle::read(&mut Reader::new(bytes, len), allowance)
        };
        let mut reader = Reader::new(pickled, len);
        let (objects, root) = reader.parse_header(len, allowance, read)?;
        reader.finish()?;

        let mut order = Vec::new();
        if let Some(&position) = members.get("byteorder") {
            zip.by_index(position)
                .map_err(refusal)?
                .take(8)
                .read_to_end(&mut order)
                .map_err(unreadable)?;
        }
        let mut storages = HashMap::new();
        for (key, &position) in members
            .iter()
            .filter_map(|(name, position)| Some((name.strip_prefix("data/")?, position)))
        {
            storages.insert(
                key,
                Data {
                    place: position as u64,
                    len: zip.by_index_data(position).map_err(refusal)?.size(),
                },
            );
        }
        Torch::new(Source::Zip(zip), order == b"big", (&objects, root), &storages, allowance)
    }

    pub fn from_old_file(file: File, len: u64, allowance: &mut Allowance) -> Result<Opened> {
        let mut reader = Reader::new(BufReader::new(&file), len);
        // The magic number, the format's version, and the sizes of C's integers.
        (0..3).try_for_each(|_| pickle::read(&mut reader, allowance).map(drop))?;
        let ((objects, root), (keys, list)) =
            (pickle::read(&mut reader, allowance)?, pickle::read(&mut reader, allowance)?);
        let (mut sizes, mut storages) = (HashMap::new(), HashMap::new());
        for object in objects.all() {
            if let Object::Storage(storage) = object {
                let key = objects.text(storage.key)?;
                allowance.header(key.len() as u64)?;
                sizes.entry(key).or_insert(storage.kind.size() as u64);
            }
        }
        for &key in keys.list(list)? {
            let key = keys.text(key)?;
            let size = sizes
                .remove(key)
                .ok_or_else(|| damaged("it lists a storage twice, or one that no tensor has"))?;
            let bytes = u64::from_le_bytes(reader.array()?).saturating_mul(size);
            storages.insert(key, Data { place: len - reader.left(), len: bytes });
            reader.skip(bytes)?;
        }
        Torch::new(Source::Plain(file), false, (&objects, root), &storages, allowance)
    }

    fn new(
        source: Source,
        is_big_endian: bool,
        (objects, root): (&Objects, Id),
        storages: &HashMap<&str, Data>,
        allowance: &mut Allowance,
    ) -> Result<Opened> {
        let Contents { tensors, metadata, .. } = Contents::of(objects, root, allowance)?;
        let with_data = |(name, tensor): (String, Tensor)| {
            let key = objects.text(tensor.storage.key)?;
            allowance.header(key.len() as u64)?;
            let data = storages.get(key).filter(|data| {
                Some(data.len) == tensor.storage.len.checked_mul(tensor.storage.kind.size() as u64)
            });
            let data = data.ok_or_else(|| {
                error!(
                    Format,
                    "{}: its storage {} is absent, or has another size",
                    shown(&name),
                    shown(key)
                )
            })?;
            Ok((name, tensor, *data))
        };
        Ok((
            Torch {
                source,
                is_big_endian,
                tensors: tensors.into_iter().map(with_data).collect::<Result<_>>()?,
            },
            metadata,
        ))
    }

    pub fn names(&self) -> Vec<(String, usize)> {
        self.tensors.iter().map(|(name, ..)| name.clone()).zip(0..).collect()
    }

    fn read(&mut self, position: usize) -> Result<Blob> {
        let (_, Tensor { kind, offset, shape, strides, .. }, data) = &self.tensors[position];
        let (dtype, size, shape) = (kind.dtype()?, kind.size(), Shape::from(&shape[..]));
        let bytes = dtype.size_of(shape.count()?)?;
        if bytes == 0 {
            return Blob::from_bytes(shape, dtype, |_| Ok(()));
        }
        let last = shape.iter().zip(strides).try_fold(0usize, |last, (&extent, &stride)| {
            last.checked_add((extent - 1).checked_mul(stride)?)
        });
        let end = last
            .and_then(|last| last.checked_add(*offset)?.checked_add(1)?.checked_mul(size))
            .filter(|&end| end as u64 <= data.len);
        let end = end
            .ok_or_else(|| error!(Format, "it reaches beyond its storage of {} bytes", data.len))?;
        let (start, span) = (offset * size, end / size - offset);
        ensure!(
            bytes.saturating_sub(end - start) <= MAX_REPEATED_BYTES,
            Format,
            "its strides repeat {span} elements to {shape}, which is over the limit of {MAX_REPEATED_BYTES} bytes"
        );
        let mut inner = 1;
        let is_dense = shape.iter().zip(strides).rev().all(|(&extent, &stride)| {
            let expected = inner;
            inner *= extent;
            extent == 1 || stride == expected
        });
        let stored = Stored {
            dtype,
            shape: if is_dense { shape.clone() } else { [span].into() },
            is_big_endian: self.is_big_endian,
            is_column_major: false,
        };
        let read = self.source.read(*data, start as u64..end as u64, &stored)?;
        if is_dense { Ok(read) } else { gathered(&read, shape, strides) }
    }

    fn named<R>(
        &mut self,
        position: usize,
        work: impl FnOnce(&mut Torch) -> Result<R>,
    ) -> Result<R> {
        work(self).map_err(|error| error.during(shown(&self.tensors[position].0)))
    }
}

impl Source {
    fn read(&mut self, data: Data, part: std::ops::Range<u64>, stored: &Stored) -> Result<Blob> {
        let len = part.end - part.start;
        let zip = match self {
            Source::Zip(zip) => zip,
            Source::Plain(file) => {
                file.seek(SeekFrom::Start(data.place + part.start)).map_err(unreadable)?;
                return stored.read(&mut Reader::new(file, len));
            }
        };
        let (position, is_whole) = (data.place as usize, len == data.len);
        let member = zip.by_index_data(position).map_err(refusal)?;
        // Only a whole member's checksum can be verified, and PyTorch can be told to write no checksums.
        if member.compression() == CompressionMethod::Stored && (!is_whole || member.crc32() == 0) {
            let mut member = zip.by_index_seek(position).map_err(refusal)?;
            member.seek(SeekFrom::Start(part.start)).map_err(unreadable)?;
            return stored.read(&mut Reader::new(member, len));
        }
        let mut member = zip.by_index(position).map_err(refusal)?;
        io::copy(&mut (&mut member).take(part.start), &mut io::sink()).map_err(unreadable)?;
        let mut reader = Reader::new(member, len);
        let blob = stored.read(&mut reader)?;
        if is_whole { reader.finish().map(|()| blob) } else { Ok(blob) }
    }
}

/// The elements that `strides` reach in the vector `span`, in row-major order.
fn gathered(span: &Blob, shape: Shape, strides: &[usize]) -> Result<Blob> {
    let (from, size) = (span.view().into_bytes()?, span.dtype().size());
    let (mut index, mut at) = (vec![0; shape.len()], 0);
    Blob::from_bytes(shape.clone(), span.dtype(), |bytes| {
        for element in bytes.chunks_exact_mut(size) {
            element.copy_from_slice(&from[at * size..][..size]);
            for axis in (0..shape.len()).rev() {
                if index[axis] + 1 < shape[axis] {
                    (index[axis], at) = (index[axis] + 1, at + strides[axis]);
                    break;
                }
                at -= std::mem::take(&mut index[axis]) * strides[axis];
            }
        }
        Ok(())
    })
}

impl Container for Torch {
    fn shape(&mut self, position: usize) -> Result<Shape> {
        Ok(self.tensors[position].1.shape[..].into())
    }

    fn dtype(&mut self, position: usize, _: Option<DType>) -> Result<DType> {
        self.named(position, |torch| torch.tensors[position].1.kind.dtype())
    }

    fn load(&mut self, position: usize, _: Option<DType>) -> Result<Blob> {
        self.named(position, |torch| torch.read(position))
    }
}
