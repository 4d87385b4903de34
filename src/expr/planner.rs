//! Where each value is while an expression runs: in memory, or yet to be computed.

use smallvec::SmallVec;

use super::graph::{Form, Graph, ValueId};
use crate::{
    base::{Boxed, Layout, Shape},
    blob::Blob,
    kernels::Fusion,
};

/// This value must be computed first.
pub struct Needs(pub ValueId);

/// The memory of a leaf or of a value in scratch, seen through a layout derived from its own.
pub struct Located {
    pub value: ValueId,
    /// `None` for that very layout.
    pub layout: Option<Boxed>,
}

/// The values that are in scratch.
#[derive(Default)]
pub struct Computed(SmallVec<[(ValueId, Blob); 6]>);

impl Computed {
    #[inline]
    pub fn get(&self, id: ValueId) -> Option<&Blob> {
        self.0.binary_search_by_key(&id, |entry| entry.0).ok().map(|index| &self.0[index].1)
    }

    pub fn insert(&mut self, id: ValueId, blob: Blob) {
        self.0.insert(self.0.partition_point(|entry| entry.0 < id), (id, blob));
    }
}

pub struct Planner<'a, 'g> {
    pub graph: &'a Graph<'g>,
    pub fusion: Fusion,
    pub computed: &'a Computed,
    pub destination: &'a Layout,
    /// Whether this kernel writes the destination, rather than scratch.
    pub is_last: bool,
}

impl<'g> Planner<'_, 'g> {
    /// How a value is made, or `None` if it is in memory.
    #[inline]
    pub fn form(&self, id: ValueId) -> Option<Form<'g>> {
        let form = self.graph[id].form;
        (!matches!(form, Form::View(_) | Form::Destination) && self.computed.get(id).is_none())
            .then_some(form)
    }

    fn layout<'l>(&'l self, Located { value, layout }: &'l Located) -> &'l Layout {
        match (layout, self.computed.get(*value), self.graph[*value].form) {
            (Some(layout), ..) => layout,
            (None, Some(blob), _) => blob.layout(),
            (None, None, Form::View(view)) => view.layout(),
            (None, None, _) => self.destination,
        }
    }

    /// Applies the transpose or reshape `id` to the layout of something under it.
    pub fn relay(&self, located: &mut Located, id: ValueId) -> Result<(), Needs> {
        let (value, inner) = (&self.graph[id], self.graph[id].args[0]);
        self.broadcast(located, &self.graph[inner].shape);
        let layout = match value.form {
            Form::Swap(a, b) => self.layout(located).swapped(a, b),
            _ => self.layout(located).try_reshape(&value.shape).ok_or(Needs(inner))?,
        };
        located.layout = Some(layout.into());
        Ok(())
    }

    pub fn broadcast(&self, located: &mut Located, shape: &Shape) {
        let layout = self.layout(located);
        if layout.shape() != shape {
            located.layout = Some(layout.broadcast(shape).expect("the graph was checked").into());
        }
    }

    /// Whether an operand is the very output. If it only overlaps the output, it needs a copy.
    pub fn is_output(&self, located: &Located) -> Result<bool, Needs> {
        match self.refuse_destination(located.value) {
            Ok(()) => Ok(false),
            Err(_) if self.layout(located).coincides_with(self.destination) => Ok(true),
            Err(needs) => Err(needs),
        }
    }

    pub fn refuse_destination(&self, id: ValueId) -> Result<(), Needs> {
        let is_written = self.is_last
            && matches!(self.graph[id].form, Form::Destination)
            && self.computed.get(id).is_none();
        if is_written { Err(Needs(id)) } else { Ok(()) }
    }
}
