//! Walks over a graph, without recursion and in recycled memory.

use std::ops::Deref;

use crate::{
    base::Result,
    expr::graph::{Link, MAX_NODES, Node, too_many_nodes},
    memory::List,
};

/// Nodes, each once, and each after the arguments that were followed from it.
pub struct Order<'a> {
    steps: List<Step<'a>>,
    ids: Ids,
}

pub struct Step<'a> {
    pub link: Link<'a>,
    /// The ids of the arguments that were followed.
    pub args: [Option<usize>; 3],
}

impl<'a> Order<'a> {
    pub fn new() -> Self {
        Order { steps: List::with_capacity(32), ids: Ids::new() }
    }

    pub fn id_of(&self, node: &Node) -> Option<usize> {
        self.ids.get(node.address())
    }

    /// Adds `root` and what it leads to, and returns its id. `follow` sees each node once.
    pub fn visit(
        &mut self,
        root: &Link<'a>,
        mut follow: impl FnMut(&Link<'a>) -> [Option<Link<'a>>; 3],
    ) -> Result<usize> {
        let mut stack = List::with_capacity(16);
        stack.extend(self.id_of(root).is_none().then(|| (root.clone(), follow(root))));
        while let Some((_, args)) = stack.last() {
            let ids = args.each_ref().map(|arg| arg.as_ref().map(|arg| self.id_of(arg).ok_or(arg)));
            if let Some(new) = ids.iter().find_map(|id| id.and_then(Result::err)) {
                let frame = (new.clone(), follow(new));
                stack.push(frame);
            } else if self.steps.len() == MAX_NODES {
                return Err(too_many_nodes());
            } else {
                let args = ids.map(|id| id.and_then(Result::ok));
                let (link, _) = stack.pop().expect("it has a last");
                self.ids.insert(link.address(), self.steps.len());
                self.steps.push(Step { link, args });
            }
        }
        Ok(self.id_of(root).expect("it has been visited"))
    }
}

impl<'a> Deref for Order<'a> {
    type Target = [Step<'a>];

    fn deref(&self) -> &[Step<'a>] {
        &self.steps
    }
}

/// `root`, with `value` in place of `marker`. Each node between them is what `make` gives for its
/// new arguments, such as `Builder::repeat`.
pub fn substitute<'a>(
    root: &Link<'a>,
    [marker, value]: [&Link<'a>; 2],
    mut make: impl FnMut(&Link<'a>, [Option<Link<'a>>; 3]) -> Link<'a>,
) -> Result<Link<'a>> {
    // A node lies deeper than all that it is made from.
    let may_lead = |link: &&Link| link.depth > marker.depth || link.address() == marker.address();
    let mut nodes = Order::new();
    let last = nodes.visit(root, |node| {
        node.args.each_ref().map(|arg| arg.as_ref().filter(may_lead).cloned())
    })?;
    let mut made: List<Option<Link>> = List::with_capacity(nodes.len());
    for Step { link, args } in nodes.iter() {
        let new = args.map(|id| made[id?].as_ref());
        let new = if link.address() == marker.address() {
            Some(value.clone())
        } else {
            let arg = |at: usize| new[at].or(link.args[at].as_ref()).cloned();
            new.iter().any(Option::is_some).then(|| make(link, [0, 1, 2].map(arg)))
        };
        made.push(new);
    }
    Ok(made[last].take().unwrap_or_else(|| root.clone()))
}

/// A table from addresses to positions. The standard one would allocate in every step.
pub struct Ids {
    /// A power of two of them, at most half full. A key of 0 marks a free one.
    slots: List<(usize, usize)>,
    len: usize,
}

impl Ids {
    pub fn new() -> Ids {
        Ids { slots: List::repeat((0, 0), 64), len: 0 }
    }

    pub fn get(&self, key: usize) -> Option<usize> {
        let (found, id) = self.slots[self.slot_of(key)];
        (found != 0).then_some(id)
    }

    /// Returns what `key`, which must not be 0, stood for before.
    pub fn insert(&mut self, key: usize, id: usize) -> Option<usize> {
        self.len += 1;
        if 2 * self.len > self.slots.len() {
            let larger = List::repeat((0, 0), 4 * self.slots.len());
            for entry in std::mem::replace(&mut self.slots, larger) {
                let slot = self.slot_of(entry.0);
                self.slots[slot] = entry;
            }
        }
        let slot = self.slot_of(key);
        let (found, before) = std::mem::replace(&mut self.slots[slot], (key, id));
        (found != 0).then_some(before)
    }

    /// The slot that holds `key`, or the free one where it would go.
    fn slot_of(&self, key: usize) -> usize {
        let mask = self.slots.len() - 1;
        let mut slot = ((key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & mask;
        while ![0, key].contains(&self.slots[slot].0) {
            slot = (slot + 1) & mask;
        }
        slot
    }
}
