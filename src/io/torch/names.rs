//! Gives each tensor of a pickle the dotted path that leads to it, such as `state_dict.fc.weight`.

use std::collections::BTreeMap;

use super::objects::{Id, Object, Objects, Tensor};
use crate::{
    base::{Result, ensure},
    io::limits::Allowance,
};

/// The maximum nesting depth of containers. It also stops the walk through a container that contains itself.
const MAX_DEPTH: usize = 64;
/// A container may be referenced from several places. The walk may make this many visits per object in the file.
const MAX_VISITS: usize = 16;

#[derive(Default)]
pub struct Contents {
    pub tensors: Vec<(String, Tensor)>,
    /// The pickle's numbers, bools and strings, converted to text.
    pub metadata: BTreeMap<String, String>,
    visits: usize,
}

impl Contents {
    pub fn of(objects: &Objects, root: Id, allowance: &mut Allowance) -> Result<Contents> {
        let mut contents = Contents::default();
        contents.add(objects, root, &mut String::new(), 0, allowance).map(|()| contents)
    }

    fn add(
        &mut self,
        objects: &Objects,
        id: Id,
        path: &mut String,
        depth: usize,
        allowance: &mut Allowance,
    ) -> Result<()> {
        self.visits += 1;
        ensure!(
            depth <= MAX_DEPTH,
            Format,
            "its containers are nested deeper than the limit of {MAX_DEPTH}"
        );
        ensure!(
            self.visits <= MAX_VISITS * (objects.all().len() + 1024),
            Format,
            "it refers to the same containers too many times"
        );
        let mut inside = |key: &str, item: Id| {
            let len = path.len();
            allowance.header(key.len() as u64)?;
            path.extend([if depth > 0 { "." } else { "" }, key]);
            self.add(objects, item, path, depth + 1, allowance).map(|()| path.truncate(len))
        };
        match &objects[id] {
            Object::List(items) => items
                .iter()
                .enumerate()
                .try_for_each(|(index, &item)| inside(&index.to_string(), item)),
            Object::Dict(items) => items.chunks(2).try_for_each(|pair| {
                inside(&plain(&objects[pair[0]]).unwrap_or_default(), pair[1])
            }),
            Object::Tensor(tensor) => {
                allowance.header(path.len() as u64)?;
                allowance.tensor(path.len() + size_of_val(&tensor.shape[..]))?;
                self.tensors.push((path.clone(), Tensor::clone(tensor)));
                Ok(())
            }
            other => {
                let Some(value) = plain(other) else { return Ok(()) };
                allowance.header((path.len() + value.len()) as u64)?;
                allowance.metadata(path.len() + value.len())?;
                self.metadata.insert(path.clone(), value);
                Ok(())
            }
        }
    }
}

fn plain(object: &Object) -> Option<String> {
    match object {
        Object::Bool(value) => Some(value.to_string()),
        Object::Int(value) => Some(value.to_string()),
        Object::Float(value) => Some(value.to_string()),
        Object::Text(text) => Some(text.clone()),
        _ => None,
    }
}
