//! Walks the graph once, to sort its nodes topologically and to build the cache key of its plan.
//!
//! The key holds everything that a plan depends on: the operations, their arguments and their precisions, and the
//! dtypes, shapes and strides of the operands. It omits addresses, the starts of slices and the parameters of calls. Of
//! a scalar's value, it records only whether that is 0.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;

use crate::{
    base::{DType, Error, Layout, Precision, Result, error},
    blob::{View, ViewMut},
    context::Session,
    expr::{
        decompose::Decompositions,
        graph::{
            Applied, Argument, Arguments, Keeper, Kind, Link, MAX_NODES, Mark, Node, Operation,
            too_many_nodes,
        },
    },
    memory::List,
    table::{Query, Spec},
};

/// A position in [`Trace::entries`].
pub type NodeId = u32;

/// The ids of the shared nodes that a walk has visited, keyed by their addresses.
pub type Visited = FxHashMap<usize, NodeId>;

#[derive(Clone, Copy)]
pub struct Roots<'r, 't> {
    pub results: &'r [&'t Link<'t>],
    /// Nodes to schedule first, in this order. Any that no result needs are skipped.
    pub order: &'t [Link<'t>],
}

/// The state that a walk needs besides the graph.
pub struct Walk<'w, 't> {
    pub session: &'w Session,
    pub decompositions: Decompositions<'t>,
    pub keeper: &'t Keeper,
    /// The number of nodes decomposed so far. It is limited, because a user's decomposition might recurse forever.
    pub replaced: usize,
    pub visited: &'w mut Visited,
}

pub struct Trace<'t> {
    /// The nodes in topological order: each comes after its arguments.
    pub entries: List<Entry<'t>>,
    /// The arguments of all entries.
    args: List<NodeId>,
    pub roots: List<NodeId>,
    pub key: List<u64>,
    arguments: Arguments<'t>,
    /// The precision for nodes that have none of their own.
    precision: Precision,
}

#[derive(Clone, Copy)]
pub struct Entry<'t> {
    pub node: &'t Node<'t>,
    /// The position in `Trace::args` where this node's arguments start.
    first_arg: usize,
}

const ID_BITS: usize = MAX_NODES.ilog2() as usize;

/// A node whose arguments are being walked.
struct Frame<'t> {
    entry: Entry<'t>,
    is_shared: bool,
    /// `position` is the argument being walked, and `left` counts the arguments that remain, including that one. If
    /// `left` is 0, the node has been decomposed, and gets the id of its decomposition.
    position: usize,
    left: usize,
}

/// The tag in the first key word of a leaf. An operation's first word has the top bit set, so the two cannot collide.
enum Tag {
    View,
    Counter,
    Destination,
    Scalar,
}

impl<'t> Trace<'t> {
    pub fn new(
        mut walk: Walk<'_, 't>,
        Roots { results: roots, order }: Roots<'_, 't>,
        arguments: Arguments<'t>,
        destinations: &[ViewMut],
    ) -> Result<Trace<'t>> {
        let (entries, key) = (List::with_capacity(32), List::with_capacity(128));
        let (args, ids) = (List::with_capacity(64), List::with_capacity(roots.len()));
        let precision = walk.session.precision();
        let mut trace = Trace { entries, args, roots: ids, key, arguments, precision };
        trace.key.extend([roots.len() as u64, destinations.len() as u64, precision as u64]);
        for destination in destinations {
            trace.push_operand(Tag::Destination, destination.dtype(), destination.layout());
        }
        // Clearing a hash map takes time proportional to its capacity, so shrink it after a large graph.
        let earlier = walk.visited.len();
        walk.visited.clear();
        walk.visited.shrink_to(4 * earlier.max(1024));

        let mut stack = List::with_capacity(16);
        for early in order {
            trace.walk(early, &mut walk, &mut stack)?;
        }
        for root in roots {
            let id = trace.walk(root, &mut walk, &mut stack)?;
            trace.roots.push(id);
        }
        trace.key.extend(trace.roots.iter().map(|&root| u64::from(root)));
        Ok(trace)
    }

    fn walk(
        &mut self,
        root: &'t Link<'t>,
        walk: &mut Walk<'_, 't>,
        stack: &mut List<Frame<'t>>,
    ) -> Result<NodeId> {
        let follow = |link: &'t Link<'t>| (&**link, link.is_shared());
        let (mut node, mut is_shared) = follow(root);
        loop {
            let (args, entry) = (&node.args[..], Entry { node, first_arg: self.args.len() });
            let mut id = match is_shared.then(|| walk.visited.get(&node.address())).flatten() {
                Some(&id) => id,
                None => {
                    if let Some(decomposition) = walk.replacement(node, stack.is_empty())? {
                        stack.extend(is_shared.then_some(Frame {
                            entry,
                            is_shared,
                            position: 0,
                            left: 0,
                        }));
                        is_shared = decomposition.is_shared();
                        node = walk.keeper.keep(decomposition);
                        continue;
                    }
                    if !args.is_empty() {
                        // Walk the deepest argument first, so that fewer intermediate results are live at once.
                        let deeper = |best: usize, it: usize| {
                            if args[it].depth > args[best].depth { it } else { best }
                        };
                        let first = (1..args.len()).fold(0, deeper);
                        args.iter().for_each(|_| self.args.push(0));
                        stack.push(Frame { entry, is_shared, position: first, left: args.len() });
                        (node, is_shared) = follow(&args[first]);
                        continue;
                    }
                    self.push(entry, is_shared.then_some(&mut *walk.visited))?
                }
            };
            (node, is_shared) = loop {
                let Some(frame) = stack.last_mut() else { return Ok(id) };
                if frame.left == 0 {
                    walk.visited.insert(frame.entry.node.address(), id);
                    stack.pop();
                    continue;
                }
                self.args[frame.entry.first_arg + frame.position] = id;
                frame.left -= 1;
                if frame.left > 0 {
                    let args = &frame.entry.node.args[..];
                    frame.position =
                        if frame.position + 1 < args.len() { frame.position + 1 } else { 0 };
                    break follow(&args[frame.position]);
                }
                id = self.push(frame.entry, frame.is_shared.then_some(&mut *walk.visited))?;
                stack.pop();
            };
        }
    }

    #[inline(always)]
    fn push(&mut self, entry: Entry<'t>, visited: Option<&mut Visited>) -> Result<NodeId> {
        let (node, id) = (entry.node, self.entries.len() as NodeId);
        if self.entries.len() == MAX_NODES || self.args.len() > 4 * MAX_NODES {
            return Err(too_many_nodes());
        }
        match &node.kind {
            // Most nodes are element-wise. Their shapes follow from those of their arguments, so the key omits them.
            Kind::Apply(Operation::Map(op)) => self.push_step(
                entry,
                #[inline(always)]
                |words| {
                    words.write_u8(node.constant.is_some().into());
                    op.hash(words)
                },
            ),
            Kind::Apply(operation) => self.push_step(entry, |words| {
                (2u8, operation, precision_byte(node)).hash(words);
                words.write_shape(&node.shape);
            }),
            Kind::Call(applied) => self.push_step(entry, |words| {
                (
                    3u8,
                    applied.traits,
                    precision_byte(node),
                    node.result.dtype(),
                    applied.outputs.len() as isize,
                )
                    .hash(words);
                words.write_shape(&node.shape);
                for Spec { shape, dtype } in applied.outputs.iter() {
                    dtype.hash(words);
                    words.write_shape(shape);
                }
            }),
            Kind::Scalar => {
                let (dtype, is_zero) = (node.result.dtype() as u64, u64::from(is_zero(node)));
                self.key.push(Tag::Scalar as u64 | dtype << 8 | is_zero << 16);
            }
            Kind::Argument(id, _) if *id != self.arguments.id => {
                let rule = "a closure's argument can be evaluated only in that closure's result";
                return Err(error!(Argument, "{rule}").at(node.caller.location));
            }
            &Kind::Argument(_, Argument::Destination(index)) => {
                self.key.push(Tag::Destination as u64 | (index as u64) << 8)
            }
            Kind::View(_) | Kind::Owned(_) | Kind::Argument(..) => {
                let view = self.view_of(node);
                let tag = if view.is_counter() { Tag::Counter } else { Tag::View };
                self.push_operand(tag, node.result.dtype(), view.layout());
            }
            Kind::Invalid(kind, message) => return Err(Error::new(*kind, message).located()),
        }
        self.entries.push(entry);
        visited.map(|visited| visited.insert(node.address(), id));
        Ok(id)
    }

    /// Appends a step to the key: the ids of its first three arguments in one word, then what `describe` writes, then
    /// any further arguments.
    #[inline(always)]
    fn push_step(&mut self, entry: Entry, describe: impl FnOnce(&mut Words)) {
        const { assert!(3 * ID_BITS < 64) };
        let args = &self.args[entry.first_arg..][..entry.node.args.len()];
        let (first, others) = args.split_at(args.len().min(3));
        self.key.push(1 << 63 | first.iter().fold(0, |word, &id| word << ID_BITS | u64::from(id)));
        let mut words = Words::new(&mut self.key);
        words.write_isize(args.len() as isize);
        describe(&mut words);
        others.iter().for_each(|&id| words.write_u32(id));
        words.flush();
    }

    pub fn args(&self, entry: &Entry) -> &[NodeId] {
        &self.args[entry.first_arg..][..entry.node.args.len()]
    }

    #[inline]
    fn push_operand(&mut self, tag: Tag, dtype: DType, layout: &Layout) {
        self.key.push(tag as u64 | (dtype as u64) << 8 | (layout.shape().len() as u64) << 16);
        for (&extent, &stride) in layout.shape().iter().zip(layout.strides()) {
            self.key.push(extent as u64);
            self.key.push(stride as u64);
        }
    }

    #[inline]
    pub fn node(&self, id: NodeId) -> &'t Node<'t> {
        self.entries[id as usize].node
    }

    #[inline]
    pub fn precision(&self, id: NodeId) -> Precision {
        self.node(id).caller.precision.unwrap_or(self.precision)
    }

    /// Returns the node's elements. The node must be a view, a blob, or a closure argument that stands for a view.
    #[inline(always)]
    pub fn view_of(&self, node: &'t Node<'t>) -> View<'t> {
        view_of(node, self.arguments.views)
    }
}

/// Like [`Trace::view_of`], with `arguments` as the views that closure arguments stand for.
#[inline(always)]
pub fn view_of<'t>(node: &'t Node<'t>, arguments: &'t [View<'t>]) -> View<'t> {
    match &node.kind {
        Kind::View(view) => view.reborrow(),
        Kind::Owned(blob) => blob.view(),
        Kind::Argument(_, Argument::View(index)) => arguments[*index].reborrow(),
        _ => unreachable!("the node is not a view"),
    }
}

impl<'t> Walk<'_, 't> {
    /// Returns the node's decomposition if it must be replaced, typically because the kernel table does not support it.
    #[inline(always)]
    fn replacement(&mut self, node: &Node<'t>, is_root: bool) -> Result<Option<Link<'t>>> {
        let is_replaced = match &node.kind {
            &Kind::Apply(Operation::Map(op)) => !self.session.opcodes.has(op),
            &Kind::Apply(Operation::Mark(mark)) => mark != Mark::Upstream,
            Kind::Apply(Operation::Output(_)) => {
                node.arg(0).applied().is_some_and(|applied| !self.supports(node.arg(0), applied))
            }
            Kind::Call(applied) if applied.outputs.is_empty() => {
                applied.traits.prefers_to_fuse && !is_root || !self.supports(node, applied)
            }
            _ => false,
        };
        if !is_replaced {
            return Ok(None);
        }
        self.replaced += 1;
        if self.replaced > MAX_NODES {
            Err(too_many_nodes())
        } else {
            Ok(self.decompositions.of(node))
        }
    }

    fn supports(&self, call: &Node, applied: &Applied) -> bool {
        let spec = |arg: &Link| Spec {
            shape: arg.shape.clone(),
            dtype: arg.result.when_asked(call.operands.dtype()),
        };
        applied.traits.is_loop
            || self.session.supports(Query {
                operation: &applied.operation,
                has_host_kernel: applied.traits.has_host_kernel,
                inputs: &|position| call.args.get(position).map(spec),
            })
    }
}

#[inline(always)]
fn precision_byte(node: &Node) -> u8 {
    node.caller.precision.map_or(0, |precision| precision as u8 + 1)
}

/// Whether a scalar is 0 in at least one of the float dtypes that a matrix product computes in.
#[inline]
pub fn is_zero(node: &Node) -> bool {
    node.constant.is_some_and(|value| value.to_f64() as f32 == 0.0)
}

/// A `Hasher` that appends its input to the key losslessly. It packs up to seven bytes into one word, and uses a whole
/// word for each other number.
struct Words<'a> {
    key: &'a mut List<u64>,
    /// `bytes` holds a leading 1 followed by the latest bytes. `place` is the word of the key that is reserved for
    /// them.
    bytes: u64,
    place: usize,
}

impl<'a> Words<'a> {
    #[inline(always)]
    fn new(key: &'a mut List<u64>) -> Self {
        key.push(0);
        Words { bytes: 1, place: key.len() - 1, key }
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.key[self.place] = self.bytes;
    }

    #[inline(always)]
    fn write_shape(&mut self, shape: &[usize]) {
        self.write_u8(shape.len() as u8);
        shape.iter().for_each(|&extent| self.write_usize(extent));
    }
}

macro_rules! one_word {
    ($($write:ident: $type:ty),*) => {$(
        #[inline(always)]
        fn $write(&mut self, number: $type) {
            self.key.push(number as u64);
        }
    )*};
}

impl Hasher for Words<'_> {
    one_word!(write_u32: u32, write_u64: u64, write_i64: i64, write_usize: usize);

    #[inline(always)]
    fn write_u8(&mut self, byte: u8) {
        if self.bytes >> 56 != 0 {
            self.flush();
            (self.bytes, self.place) = (1, self.key.len());
            self.key.push(0);
        }
        self.bytes = self.bytes << 8 | u64::from(byte);
    }

    /// Most `isize`s are enum discriminants, which fit in a byte.
    #[inline(always)]
    fn write_isize(&mut self, number: isize) {
        match u8::try_from(number) {
            Ok(byte) if byte < u8::MAX => self.write_u8(byte),
            _ => (u8::MAX, number as u64).hash(self),
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u8(byte));
    }

    fn finish(&self) -> u64 {
        unreachable!("the words themselves are the key")
    }
}
