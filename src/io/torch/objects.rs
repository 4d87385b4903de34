//! The Python objects that a PyTorch file may hold, and the function calls that its pickle may use to build them.

use std::ops::Index;

use crate::{
    base::{DType, Error, Result, ensure, error},
    io::{
        limits::{Allowance, MAX_AXES},
        reading::shown,
    },
};

/// An index into [`Objects`]. Containers hold ids, so objects are never nested in memory.
pub type Id = u32;

#[derive(Default)]
pub struct Objects(Vec<Object>);

pub enum Object {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Alternating keys and values.
    Dict(Vec<Id>),
    Function(Function),
    /// A dtype, or the class of a storage with such elements.
    Kind(Kind),
    Storage(Storage),
    Tensor(Box<Tensor>),
    /// A plain value that the loader does not need, such as bytes or a device.
    Other,
}

#[derive(Clone, Copy)]
pub enum Function {
    Dict,
    List,
    Other,
    Tensor,
    /// Like `Tensor`, but with a dtype that differs from its storage's dtype.
    TensorOfBytes,
    Parameter,
}

/// A position in [`KINDS`].
#[derive(Clone, Copy, PartialEq)]
pub struct Kind(u8);

/// For each dtype: PyTorch's name, the name of its storage class, its size in bytes, and our dtype.
const KINDS: [(&str, &str, usize, Option<DType>); 17] = [
    ("uint8", "ByteStorage", 1, Some(DType::U8)),
    ("float32", "FloatStorage", 4, Some(DType::F32)),
    ("float64", "DoubleStorage", 8, Some(DType::F64)),
    ("float16", "HalfStorage", 2, Some(DType::F16)),
    ("bfloat16", "BFloat16Storage", 2, Some(DType::BF16)),
    ("int64", "LongStorage", 8, Some(DType::I64)),
    ("int32", "IntStorage", 4, Some(DType::I32)),
    ("int16", "ShortStorage", 2, Some(DType::I16)),
    ("int8", "CharStorage", 1, Some(DType::I8)),
    ("bool", "BoolStorage", 1, Some(DType::Bool)),
    ("uint16", "uint16", 2, Some(DType::U16)),
    ("uint32", "uint32", 4, Some(DType::U32)),
    ("uint64", "uint64", 8, Some(DType::U64)),
    ("complex64", "ComplexFloatStorage", 8, None),
    ("complex128", "ComplexDoubleStorage", 16, None),
    ("float8_e4m3fn", "float8_e4m3fn", 1, None),
    ("float8_e5m2", "float8_e5m2", 1, None),
];

#[derive(Clone, Copy)]
pub struct Storage {
    /// The string that names the storage's data in the file.
    pub key: Id,
    pub kind: Kind,
    pub len: u64,
}

/// A strided view of a storage. The offset and the strides count elements.
#[derive(Clone)]
pub struct Tensor {
    pub storage: Storage,
    pub kind: Kind,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl Kind {
    pub fn size(self) -> usize {
        KINDS[usize::from(self.0)].2
    }

    pub fn dtype(self) -> Result<DType> {
        let (name, .., dtype) = KINDS[usize::from(self.0)];
        dtype.ok_or_else(|| error!(Unsupported, "its dtype is {name}, which a blob cannot have"))
    }
}

impl Object {
    /// Resolves a Python global from an allow-list. Any other name is an error.
    pub fn global(module: &str, name: &str) -> Result<Object> {
        let kind = KINDS.iter().position(|it| module == "torch" && [it.0, it.1].contains(&name));
        Ok(Object::Function(match (module, name, kind) {
            (.., Some(kind)) => return Ok(Object::Kind(Kind(kind as u8))),
            ("torch.storage", "UntypedStorage", _) => return Ok(Object::Kind(Kind(0))),
            ("collections", "OrderedDict" | "Counter", _) => Function::Dict,
            ("torch", "Size", _) | ("builtins" | "__builtin__", "set", _) => Function::List,
            ("torch", "device", _) | ("_codecs", "encode", _) => Function::Other,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2", _) => Function::Tensor,
            ("torch._utils", "_rebuild_tensor_v3", _) => Function::TensorOfBytes,
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state", _) => {
                Function::Parameter
            }
            _ => {
                let advice =
                    "but only tensors and plain containers are read: save a `state_dict()` alone";
                return Err(error!(
                    Unsupported,
                    "it holds the Python object {}.{}, {advice}",
                    shown(module),
                    shown(name)
                ));
            }
        }))
    }
}

impl Objects {
    pub fn add(&mut self, object: Object) -> Id {
        self.0.push(object);
        self.0.len() as Id - 1
    }

    pub fn all(&self) -> &[Object] {
        &self.0
    }

    pub fn extend(&mut self, container: Id, items: Vec<Id>, are_pairs: bool) -> Result<()> {
        match &mut self.0[container as usize] {
            Object::List(own) if !are_pairs => own.extend(items),
            Object::Dict(own) if are_pairs && items.len().is_multiple_of(2) => own.extend(items),
            _ => return Err(damaged("it adds items to an object that cannot hold them")),
        }
        Ok(())
    }

    /// Builds a storage from a persistent id: `("storage", class, key, device, length)`. The legacy format appends a
    /// `None`.
    pub fn storage(&self, id: Id) -> Result<Object> {
        let &[_, class, key, _, len, ref view @ ..] = self.list(id)? else {
            return Err(damaged("the description of a storage is incomplete"));
        };
        ensure!(
            view.iter().take(1).all(|&it| matches!(self[it], Object::None)),
            Unsupported,
            "it has views of storages, from before PyTorch 0.4"
        );
        self.text(key)?;
        Ok(Object::Storage(Storage { key, kind: self.kind(class)?, len: self.count(len)? as u64 }))
    }

    pub fn call(&self, function: Id, arguments: Id, allowance: &mut Allowance) -> Result<Object> {
        let Object::Function(function) = self[function] else {
            return Err(damaged("it calls an object that is not a function"));
        };
        let (arguments, copy) = (self.list(arguments)?, &mut |items: &[Id]| {
            allowance.header(size_of_val(items) as u64).map(|()| items.to_vec())
        });
        Ok(match (function, arguments, arguments.first().map(|&first| &self[first])) {
            (Function::Other, ..) => Object::Other,
            (Function::Dict, [], _) => Object::Dict(Vec::new()),
            (Function::Dict, [_], Some(Object::Dict(items))) => Object::Dict(copy(items)?),
            // Python 2 gives an ordered dict its items as pairs.
            (Function::Dict, [_], Some(Object::List(pairs))) => {
                let pair = |id: Id| {
                    <[Id; 2]>::try_from(self.list(id)?)
                        .map_err(|_| damaged("an item of a dict is not a pair"))
                };
                Object::Dict(
                    copy(pairs)?
                        .into_iter()
                        .map(pair)
                        .collect::<Result<Vec<_>>>()?
                        .into_flattened(),
                )
            }
            (Function::List, [_], Some(Object::List(items))) => Object::List(copy(items)?),
            (Function::Parameter, _, Some(Object::Tensor(tensor))) => {
                counted(Tensor::clone(tensor), allowance)?
            }
            (
                Function::Tensor | Function::TensorOfBytes,
                &[_, offset, shape, strides, ref others @ ..],
                Some(&Object::Storage(storage)),
            ) => {
                // The remaining arguments are `requires_grad`, the hooks, perhaps a dtype, and perhaps flags.
                let (kind, flags) = match (function, others) {
                    (Function::TensorOfBytes, [_, _, dtype, flags @ ..]) => {
                        (self.kind(*dtype)?, flags.first())
                    }
                    _ => (storage.kind, others.get(2)),
                };
                let has_flags = flags.is_some_and(
                    |&flags| matches!(&self[flags], Object::Dict(items) if !items.is_empty()),
                );
                ensure!(
                    !has_flags,
                    Unsupported,
                    "a tensor is marked as negated or conjugated: save a `clone()` of it"
                );
                let [shape, strides] = [self.counts(shape)?, self.counts(strides)?];
                ensure!(
                    shape.len() == strides.len(),
                    Format,
                    "a tensor has {} axes but {} strides",
                    shape.len(),
                    strides.len()
                );
                counted(
                    Tensor { storage, kind, offset: self.count(offset)?, shape, strides },
                    allowance,
                )?
            }
            _ => return Err(damaged("it calls a function with the wrong arguments")),
        })
    }

    pub fn text(&self, id: Id) -> Result<&str> {
        if let Object::Text(text) = &self[id] {
            Ok(text)
        } else {
            Err(damaged("expected a string, but found another object"))
        }
    }

    pub fn list(&self, id: Id) -> Result<&[Id]> {
        if let Object::List(items) = &self[id] {
            Ok(items)
        } else {
            Err(damaged("expected a tuple, but found another object"))
        }
    }

    fn kind(&self, id: Id) -> Result<Kind> {
        if let Object::Kind(kind) = self[id] {
            Ok(kind)
        } else {
            Err(damaged("expected a dtype, but found another object"))
        }
    }

    fn count(&self, id: Id) -> Result<usize> {
        let count =
            if let Object::Int(number) = self[id] { usize::try_from(number).ok() } else { None };
        count.ok_or_else(|| damaged("a size, a stride or an offset is not a non-negative integer"))
    }

    fn counts(&self, id: Id) -> Result<Vec<usize>> {
        let items = self.list(id)?;
        ensure!(
            items.len() <= MAX_AXES,
            Format,
            "a tensor has more axes than the limit of {MAX_AXES}"
        );
        items.iter().map(|&item| self.count(item)).collect()
    }
}

impl Index<Id> for Objects {
    type Output = Object;

    fn index(&self, id: Id) -> &Object {
        &self.0[id as usize]
    }
}

fn counted(tensor: Tensor, allowance: &mut Allowance) -> Result<Object> {
    let bytes = size_of::<Tensor>() + 2 * size_of_val(&tensor.shape[..]);
    allowance.header(bytes as u64).map(|()| Object::Tensor(Box::new(tensor)))
}

pub fn damaged(cause: &str) -> Error {
    error!(Format, "its pickle is damaged: {cause}")
}
