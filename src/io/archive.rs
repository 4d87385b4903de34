//! [`Archive`], which reads named arrays from a file in any supported format.

use std::{collections::BTreeMap, fmt, fs::File, path::Path, sync::Mutex};

use super::{
    container::Container,
    gguf::{Gguf, Split},
    limits::Allowance,
    npz::{Npz, open_zip},
    reading::{Format, shown},
    safetensors::Safetensors,
    shards,
    torch::Torch,
    value::Value,
};
use crate::{
    base::{DType, Encoding, Result, Shape, ensure, error, lock, sort_positions_by_key},
    blob::Blob,
    quantized::Quantized,
};

/// Builds the doc test of a method. The test has an `archive` that holds a matrix `w`.
macro_rules! example {
    ($code:literal) => {
        concat!(
            "```\n# use blobmath::*;\n",
            "# let folder = tempfile::tempdir().unwrap();\n",
            "# let path = folder.path().join(\"model.safetensors\");\n",
            "# let w = Blob::full([2, 3], 0.5f32)?;\n",
            "# io::save_safetensors_with_metadata(&path, [(\"w\", w)], [(\"format\", \"pt\")])?;\n",
            "let archive = io::Archive::open(&path)?;\n",
            $code,
            "\n# Ok::<(), Error>(())\n```"
        )
    };
}

/// An open npz, safetensors, GGUF or PyTorch file, whose arrays are loaded on demand.
///
/// It can also be all the shards that an index file lists, or all parts of a split GGUF file. Only the arrays that you
/// ask for are read, so an array that cannot be loaded does not block the others.
///
/// In a file written by `torch.save`, a tensor's name is the dotted path to it, such as `state_dict.fc.weight`. A file
/// that holds anything but tensors, numbers, strings and plain containers is rejected, and nothing in it is executed.
///
#[doc = example!("for name in archive.names() {
    println!(\"{name}: {} {}\", archive.dtype(name)?, archive.shape(name)?);
}
let w = archive.load(\"w\")?;")]
///
/// # Errors
///
/// See [the module](super#errors).
pub struct Archive {
    /// The operation and the path, which prefix each error message.
    origin: String,
    parts: Vec<Part>,
    /// For each array name, the index of its part and its position within that part.
    members: BTreeMap<String, [usize; 2]>,
    metadata: BTreeMap<String, String>,
    fp8: Option<DType>,
}

struct Part {
    /// The file name, if the archive has several files.
    shard: Option<String>,
    container: Mutex<Box<dyn Container>>,
}

impl Archive {
    /// Opens a file and reads its list of arrays. The format is detected from the file's first bytes, and the files
    /// stay open. Opening any part of a split GGUF file opens the whole model.
    ///
    #[doc = example!("assert_eq!(archive.names().len(), 1);")]
    pub fn open(path: impl AsRef<Path>) -> Result<Archive> {
        Archive::open_as(
            "Archive",
            &[Format::Safetensors, Format::Index, Format::Npz, Format::Gguf, Format::OldTorch],
            path.as_ref(),
        )
    }

    /// Opens a file in one of `formats`. If its first bytes match no known format, `formats[0]` is assumed.
    pub(super) fn open_as(operation: &str, formats: &[Format], path: &Path) -> Result<Archive> {
        let mut archive = Archive {
            origin: format!("{operation}: {}", path.display()),
            parts: Vec::new(),
            members: BTreeMap::new(),
            metadata: BTreeMap::new(),
            fp8: None,
        };
        let outcome = archive.add_file(formats, path);
        outcome.map_err(|error| error.during(&archive.origin)).map(|()| archive)
    }

    fn add_file(&mut self, formats: &[Format], path: &Path) -> Result<()> {
        let (format, file, len) = Format::open(formats, path)?;
        let allowance = &mut Allowance::of_current_context()?;
        match format {
            Format::Npz => {
                let (zip, members) = open_zip(file, len, allowance)?;
                let Some(folder) = Torch::folder_in(&members) else {
                    return self.add(
                        None,
                        Npz(zip),
                        members.iter().map(|(name, at)| (Npz::array_name(name), *at)).collect(),
                    );
                };
                ensure!(
                    formats.contains(&Format::OldTorch),
                    Unsupported,
                    "it is a Python pickle, as `torch.save` writes: use `Archive`"
                );
                self.add_torch(Torch::from_zip(zip, &members, folder, allowance)?)
            }
            Format::OldTorch => self.add_torch(Torch::from_old_file(file, len, allowance)?),
            Format::Gguf => match Gguf::open(path, file, len, allowance)? {
                (whole, None) => self.add_gguf(None, whole),
                (part, Some(split)) => self.add_split(path, part, &split, allowance),
            },
            Format::Index => self.add_shards(path, file, len, allowance),
            _ => {
                let (tensors, metadata) = Safetensors::open(file, len, allowance)?;
                let names = tensors.names().map(String::from).zip(0..).collect();
                self.metadata = metadata;
                self.add(None, tensors, names)
            }
        }
    }

    fn add_torch(&mut self, (tensors, metadata): (Torch, BTreeMap<String, String>)) -> Result<()> {
        let names = tensors.names();
        self.metadata = metadata;
        self.add(None, tensors, names)
    }

    fn add_gguf(&mut self, part: Option<String>, tensors: Gguf) -> Result<()> {
        let names = tensors.names().map(String::from).zip(0..).collect();
        self.add(part, tensors, names)
    }

    /// Adds all parts in their order. `opened` is the part at `path`.
    fn add_split(
        &mut self,
        path: &Path,
        opened: Gguf,
        split: &Split,
        allowance: &mut Allowance,
    ) -> Result<()> {
        let mut opened = Some(opened);
        for index in 0..split.parts {
            let name = split.file_name(index);
            let part = match opened.take_if(|_| index == split.index) {
                Some(part) => Ok(part),
                None => Gguf::open_sibling(&path.with_file_name(&name), split, allowance),
            };
            let added = part.and_then(|part| self.add_gguf(Some(name.clone()), part));
            added.map_err(|error| error.during(name))?;
        }
        let (found, Split { parts, tensors, .. }) = (self.members.len(), split);
        ensure!(
            found == *tensors,
            Format,
            "its {parts} parts have {found} tensors, but split.tensors.count is {tensors}"
        );
        Ok(())
    }

    fn add_shards(
        &mut self,
        path: &Path,
        file: File,
        len: u64,
        allowance: &mut Allowance,
    ) -> Result<()> {
        let index = shards::Index::read(file, len, allowance)?;
        self.metadata = index.metadata;
        for (shard, names) in index.shards {
            let opened = shards::open(path, &shard, names, allowance);
            let (tensors, names, metadata) = opened.map_err(|error| error.during(&shard))?;
            for (key, value) in metadata {
                self.metadata.entry(key).or_insert(value);
            }
            self.add(Some(shard), tensors, names)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        shard: Option<String>,
        container: impl Container + 'static,
        names: Vec<(String, usize)>,
    ) -> Result<()> {
        for (name, position) in names {
            ensure!(
                !self.members.contains_key(&name),
                Format,
                "two of its arrays are called \"{}\"",
                shown(&name)
            );
            self.members.insert(name, [self.parts.len(), position]);
        }
        self.parts.push(Part { shard, container: Mutex::new(Box::new(container)) });
        Ok(())
    }

    /// Makes 8-bit floats load as `dtype`, which must be `F32` or `BF16`. Both hold the values exactly. Scale tensors
    /// that the model stores beside them are not applied.
    ///
    #[doc = example!("let weights = archive.widen_fp8(DType::BF16)?.load_all()?;")]
    pub fn widen_fp8(self, dtype: DType) -> Result<Archive> {
        ensure!(
            matches!(dtype, DType::F32 | DType::BF16),
            DType,
            "widen_fp8: the dtype is {dtype}, but must be f32 or bf16"
        );
        Ok(Archive { fp8: Some(dtype), ..self })
    }

    /// The names of all arrays in sorted order, including arrays that cannot be loaded.
    ///
    #[doc = example!("assert!(archive.names().eq([\"w\"]));")]
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.members.keys().map(String::as_str)
    }

    /// The string metadata of a safetensors file or index, or the numbers and strings in a PyTorch file. It is empty
    /// for other formats.
    ///
    #[doc = example!("assert_eq!(archive.metadata()[\"format\"], \"pt\");")]
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Reads the metadata of a GGUF file. It is not cached, because a vocabulary takes megabytes. For a split file,
    /// this is the first part's metadata without the `split.*` keys. It is empty for other formats.
    ///
    #[doc = example!("assert!(archive.load_gguf_metadata()?.is_empty());")]
    pub fn load_gguf_metadata(&self) -> Result<BTreeMap<String, Value>> {
        let values = self.parts.first().map(|part| lock(&part.container).values());
        values.unwrap_or(Ok(BTreeMap::new())).map_err(|error| error.during(&self.origin))
    }

    /// The shape of an array, even if its dtype is unsupported. This does not read the data.
    ///
    #[doc = example!("assert_eq!(archive.shape(\"w\")?, [2, 3]);")]
    pub fn shape(&self, name: &str) -> Result<Shape> {
        self.with(name, |container, position| container.shape(position))
    }

    /// The dtype that an array loads as. This does not read the data.
    ///
    #[doc = example!("assert_eq!(archive.dtype(\"w\")?, DType::F32);")]
    pub fn dtype(&self, name: &str) -> Result<DType> {
        self.with(name, |container, position| container.dtype(position, self.fp8))
    }

    /// Reads one array.
    ///
    #[doc = example!("assert_eq!(archive.load(\"w\")?.as_slice::<f32>()?, [0.5; 6]);")]
    pub fn load(&self, name: &str) -> Result<Blob> {
        self.with(name, |container, position| container.load(position, self.fp8))
    }

    /// The encoding that a matrix has in the file. Pass it to [`Archive::load_quantized`] to load without conversion.
    ///
    #[doc = example!("assert_eq!(archive.encoding(\"w\")?, Encoding::F32);")]
    pub fn encoding(&self, name: &str) -> Result<Encoding> {
        self.with(name, |container, position| container.encoding(position, self.fp8))
    }

    /// Reads one matrix and converts it to `encoding`. From safetensors and GGUF files, it reads and converts
    /// a few rows at a time.
    ///
    #[doc = example!("assert_eq!(archive.load_quantized(\"w\", Encoding::F16)?.byte_len(), 12);")]
    ///
    /// # Errors
    ///
    /// See [the module](super#errors) and [`Quantized::new`].
    pub fn load_quantized(&self, name: &str, encoding: Encoding) -> Result<Quantized> {
        self.with(name, |container, position| {
            container.load_quantized(position, self.fp8, encoding)
        })
    }

    /// Reads all arrays. If any array has an unsupported dtype, this fails before it reads any data.
    ///
    #[doc = example!("assert_eq!(archive.load_all()?[\"w\"].shape(), [2, 3]);")]
    pub fn load_all(&self) -> Result<BTreeMap<String, Blob>> {
        let mut names = self.names_in_file_order();
        names.clone().try_for_each(|name| self.dtype(name).map(drop))?;
        names.try_fold(BTreeMap::new(), |mut blobs, name| {
            blobs.insert(name.into(), self.load(name)?);
            Ok(blobs)
        })
    }

    /// The names in the order in which the arrays are stored, because sequential reads are fastest.
    pub(crate) fn names_in_file_order(&self) -> impl Iterator<Item = &str> + Clone {
        let members = Vec::from_iter(&self.members);
        let mut order = Vec::from_iter(0..members.len());
        sort_positions_by_key(&mut order, |index| members[index].1);
        order.into_iter().map(move |index| members[index].0.as_str())
    }

    fn with<R>(
        &self,
        name: &str,
        work: impl FnOnce(&mut dyn Container, usize) -> Result<R>,
    ) -> Result<R> {
        let absent = || error!(Argument, "{}: it has no array called {name:?}", self.origin);
        let &[part, position] = self.members.get(name).ok_or_else(absent)?;
        let Part { shard, container } = &self.parts[part];
        work(&mut **lock(container), position).map_err(|error| {
            shard.iter().chain([&self.origin]).fold(error, |error, place| error.during(place))
        })
    }
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {} arrays", self.origin, self.members.len())
    }
}
