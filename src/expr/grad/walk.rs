//! Graph traversals that do not recurse, and that allocate only recycled memory.

use std::ops::Deref;

use crate::{
    base::{Error, Result},
    expr::graph::{Builder, Kind, Link, MAX_NODES, Node, too_many_nodes},
    memory::{Few, List},
};

/// Nodes in topological order: each appears once, after the arguments that the walk followed from it.
pub struct Order<'a> {
    links: List<Link<'a>>,
    /// For each node, the range of `args` that holds its arguments.
    spans: List<[u32; 2]>,
    /// The id of each argument, or `None` if the walk did not follow it.
    args: List<Option<u32>>,
    ids: Ids,
}

struct Frame<'a> {
    link: Link<'a>,
    stand_in: Option<Link<'a>>,
    span: [u32; 2],
    /// The next argument to look at.
    next: u32,
}

impl<'a> Order<'a> {
    pub fn new() -> Self {
        let (links, spans) = (List::with_capacity(32), List::with_capacity(32));
        Order { links, spans, args: List::with_capacity(64), ids: Ids::new() }
    }

    /// Returns the ids of a node's arguments, with `None` for each argument that was not followed.
    pub fn args(&self, id: usize) -> impl ExactSizeIterator<Item = Option<usize>> + Clone {
        let [start, end] = self.spans[id];
        self.args[start as usize..end as usize].iter().map(|arg| arg.map(|id| id as usize))
    }

    pub fn arg(&self, id: usize, position: usize) -> Option<usize> {
        self.args[self.spans[id][0] as usize + position].map(|id| id as usize)
    }

    pub fn id_of(&self, node: &Node) -> Option<usize> {
        self.ids.get(node.address())
    }

    /// Adds `root`, and every node that is reachable through the arguments for which `accepts` is true. Returns the id
    /// of `root`.
    pub fn visit(
        &mut self,
        root: &Link<'a>,
        accepts: impl Fn(&Link<'a>, usize) -> bool,
    ) -> Result<usize> {
        self.visit_by(root, |_| None, accepts)
    }

    /// Like [`Order::visit`], but if `stand_in` returns a substitute for a node, the substitute counts as that node's
    /// only argument.
    pub fn visit_by(
        &mut self,
        root: &Link<'a>,
        mut stand_in: impl FnMut(&Link<'a>) -> Option<Link<'a>>,
        accepts: impl Fn(&Link<'a>, usize) -> bool,
    ) -> Result<usize> {
        if let Some(id) = self.id_of(root) {
            return Ok(id);
        }
        let mut enter = |link: Link<'a>, args: &mut List<Option<u32>>| {
            let (stand_in, start) = (stand_in(&link), args.len() as u32);
            (0..if stand_in.is_some() { 1 } else { link.args.len() }).for_each(|_| args.push(None));
            Frame { link, stand_in, span: [start, args.len() as u32], next: start }
        };
        let mut stack = List::with_capacity(16);
        stack.push(enter(root.clone(), &mut self.args));
        loop {
            let frame = stack.last_mut().expect("the root is popped last");
            let id = if frame.next < frame.span[1] {
                let position = (frame.next - frame.span[0]) as usize;
                frame.next += 1;
                let arg = match &frame.stand_in {
                    Some(stand_in) => stand_in,
                    None if accepts(&frame.link, position) => frame.link.arg(position),
                    None => continue,
                };
                let Some(id) = self.id_of(arg) else {
                    let frame = enter(arg.clone(), &mut self.args);
                    stack.push(frame);
                    continue;
                };
                id
            } else if self.links.len() == MAX_NODES || self.args.len() > 4 * MAX_NODES {
                return Err(too_many_nodes());
            } else {
                let Frame { link, span, .. } = stack.pop().expect("the stack is not empty");
                self.ids.insert(link.address(), self.links.len());
                self.links.push(link);
                self.spans.push(span);
                self.links.len() - 1
            };
            let Some(parent) = stack.last() else { return Ok(id) };
            self.args[parent.next as usize - 1] = Some(id as u32);
        }
    }
}

impl<'a> Deref for Order<'a> {
    type Target = [Link<'a>];

    fn deref(&self) -> &[Link<'a>] {
        &self.links
    }
}

/// Returns the `roots` with `value` in place of `marker`. Each node between a root and the marker is rebuilt on its new
/// arguments by `make`, which may be `Builder::repeat`.
pub fn substitute<'a>(
    roots: &[&Link<'a>],
    [marker, value]: [&Link<'a>; 2],
    mut make: impl FnMut(&Node<'a>, Few<Link<'a>>) -> Link<'a>,
) -> Result<List<Link<'a>>> {
    // Only a node that is deeper than the marker can depend on it.
    let may_lead = |link: &Link| link.depth > marker.depth || link.address() == marker.address();
    let mut nodes = Order::new();
    let ids =
        roots.iter().map(|root| nodes.visit(root, |node, position| may_lead(node.arg(position))));
    let ids = ids.collect::<Result<List<_>>>()?;
    let mut made: List<Option<Link>> = List::with_capacity(nodes.len());
    for (id, link) in nodes.iter().enumerate() {
        let new = nodes.args(id).map(|arg| made[arg?].as_ref());
        let new = if link.address() == marker.address() {
            Some(value.clone())
        } else {
            let args =
                new.clone().zip(link.args.iter()).map(|(new, old)| new.unwrap_or(old).clone());
            new.clone().any(|it| it.is_some()).then(|| make(link, args.collect()))
        };
        made.push(new);
    }
    Ok(ids
        .into_iter()
        .zip(roots)
        .map(|(id, &root)| made[id].as_ref().unwrap_or(root).clone())
        .collect())
}

/// Copies the graph of `roots`, and substitutes `replacement(node)` for each node for which `is_replaced` is true. All
/// leaves other than scalars must be replaced.
pub fn rebuild<'a, 'b>(
    roots: impl IntoIterator<Item = Link<'a>>,
    is_replaced: impl Fn(&Link<'a>) -> bool,
    mut replacement: impl FnMut(&Link<'a>) -> Link<'b>,
) -> Result<List<Link<'b>>> {
    let mut nodes = Order::new();
    let roots = roots.into_iter().map(|root| nodes.visit(&root, |node, _| !is_replaced(node)));
    let roots = roots.collect::<Result<List<usize>>>()?;
    let mut made: List<Link<'b>> = List::with_capacity(nodes.len());
    for (id, node) in nodes.iter().enumerate() {
        let new = match (&node.kind, node.constant) {
            (Kind::Invalid(kind, message), _) => return Err(Error::new(*kind, message).located()),
            _ if is_replaced(node) => replacement(node),
            (Kind::Scalar, Some(value)) => Builder(node.caller).scalar(value),
            _ => Builder::repeat(
                node,
                nodes.args(id).flatten().map(|arg| made[arg].clone()).collect(),
            ),
        };
        made.push(new);
    }
    Ok(roots.iter().map(|&root| made[root].clone()).collect())
}

/// An open-addressing hash map from addresses to positions. The standard `HashMap` would allocate in every training
/// step.
pub struct Ids {
    /// The number of slots is a power of two, and at most half of them are full. A key of 0 marks a free slot.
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

    /// Inserts `id` for `key`, which must not be 0, and returns the key's previous id.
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

    /// Returns the slot that holds `key`, or the free slot where it would go.
    fn slot_of(&self, key: usize) -> usize {
        let mask = self.slots.len() - 1;
        let mut slot = ((key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & mask;
        while ![0, key].contains(&self.slots[slot].0) {
            slot = (slot + 1) & mask;
        }
        slot
    }
}
