//! Nodes, and the counted pointers by which expressions share them.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::RefCell,
    marker::PhantomData,
    mem,
    ops::Deref,
    process,
    ptr::NonNull,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
};

use allocator_api2::boxed::Box;

use super::{
    definition::Applied,
    kind::{Kind, Operation},
    typing::Typing,
};
use crate::{
    base::{Error, Scalar, Shape, error},
    blob::View,
    context::Caller,
    memory::{Few, List, Recycler},
};

pub const MAX_NODES: usize = 1 << 21;

#[cold]
pub fn too_many_nodes() -> Error {
    error!(Argument, "the expression has more than {MAX_NODES} nodes, which is the limit")
}

pub struct Node<'a> {
    pub kind: Kind<'a>,
    pub args: Few<Link<'a>>,
    pub shape: Shape,
    /// What its operands have in common.
    pub operands: Typing,
    pub result: Typing,
    /// The value of a scalar, or of arithmetic on scalars alone, in its own dtype.
    pub constant: Option<Scalar>,
    /// The nodes on the longest way down to a leaf.
    pub depth: u32,
    /// Whether it is a gradient that has yet to be worked out, or is made from one.
    pub has_grad: bool,
    /// Whether it tracks running statistics, or is made from a value that does.
    pub has_statistics: bool,
    /// Whether [`Tracked`](crate::Tracked) has found those, so that somebody will store them.
    pub is_tracked: AtomicBool,
    /// Whether it is the `t()` of an array above rank 2, or is made from one element by element.
    pub is_flattened: bool,
    /// The user's line that made it.
    pub caller: Caller,
}

/// As `Arc<Node>`, but in recycled memory, and dropped without recursion.
///
/// The lifetime stands outside the type that has `Drop`, so that an expression's borrows end at its
/// last use rather than at the end of its scope.
#[derive(Clone)]
pub struct Link<'a>(Owner, PhantomData<View<'a>>);

struct Owner(NonNull<Counted>);

struct Counted {
    owners: AtomicUsize,
    /// Strings together the nodes that wait to be dropped.
    next: Option<NonNull<Counted>>,
    node: Node<'static>,
}

// SAFETY: a node is only read while it is shared, its count is atomic, and views are `Send` and `Sync`.
unsafe impl Send for Owner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Owner {}

impl<'a> Link<'a> {
    #[inline(always)]
    pub fn new(node: impl FnOnce() -> Node<'a>) -> Link<'a> {
        // Made after its memory, the node is written there and not copied.
        let mut memory = Box::<Counted, _>::new_uninit_in(Recycler);
        // SAFETY: a node is only ever shown with its link's own lifetime. Dropping it later than
        // that follows none of its references.
        let node = unsafe { mem::transmute::<Node<'a>, Node<'static>>(node()) };
        memory.write(Counted { owners: AtomicUsize::new(1), next: None, node });
        Link(Owner(NonNull::from(Box::leak(memory)).cast()), PhantomData)
    }

    /// False only if nothing else leads to this node, so that a walk meets it just once.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.0.counted().owners.load(Ordering::Relaxed) > 1
    }
}

impl<'a> Node<'a> {
    /// Tells it from every other node that is alive.
    #[inline]
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// `None` for a leaf or a call.
    #[inline]
    pub fn operation(&self) -> Option<Operation> {
        if let Kind::Apply(operation) = self.kind { Some(operation) } else { None }
    }

    #[inline]
    pub fn applied(&self) -> Option<&Applied> {
        if let Kind::Call(applied) = &self.kind { Some(applied) } else { None }
    }

    /// Its operation, if that is a `T`.
    pub fn call<T: Any>(&self) -> Option<&T> {
        (&self.applied()?.operation as &dyn Any).downcast_ref()
    }

    pub fn name(&self) -> &'static str {
        match &self.kind {
            Kind::View(_) => "view",
            Kind::Owned(_) => "blob",
            Kind::Scalar => "scalar",
            Kind::Argument(..) => "argument",
            Kind::Invalid(..) => "error",
            Kind::Apply(Operation::Output(_)) => self.arg(0).name(),
            Kind::Apply(operation) => operation.name(),
            Kind::Call(applied) => applied.operation.name(),
        }
    }

    /// Panics past its arity.
    #[inline]
    pub fn arg(&self, position: usize) -> &Link<'a> {
        &self.args[position]
    }
}

/// Keeps the nodes alive that are made during a walk.
pub struct Keeper(RefCell<List<Owner>>);

impl Keeper {
    #[inline]
    pub fn new() -> Keeper {
        Keeper(RefCell::new(List::new()))
    }

    pub fn keep<'k>(&'k self, link: Link<'k>) -> &'k Node<'k> {
        let node = std::ptr::from_ref::<Node>(&*link);
        self.0.borrow_mut().push(link.0);
        // SAFETY: a node does not move, and this owner stays until `self` is dropped.
        unsafe { &*node }
    }
}

impl<'a> Deref for Link<'a> {
    type Target = Node<'a>;

    #[inline]
    fn deref(&self) -> &Node<'a> {
        &self.0.counted().node
    }
}

impl Owner {
    #[inline]
    fn counted(&self) -> &Counted {
        // SAFETY: it lives as long as it has an owner.
        unsafe { self.0.as_ref() }
    }

    /// Gives up its share, after which it must not be used. Returns whether that was the last.
    #[inline]
    fn release(&self) -> bool {
        let owners = &self.counted().owners;
        // Nobody can clone a sole owner meanwhile, so most nodes need no atomic write.
        owners.load(Ordering::Acquire) == 1 || owners.fetch_sub(1, Ordering::AcqRel) == 1
    }
}

impl Clone for Owner {
    #[inline]
    fn clone(&self) -> Owner {
        if self.counted().owners.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            process::abort();
        }
        Owner(self.0)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut unowned = self.release().then_some(self.0);
        while let Some(pointer) = unowned {
            // SAFETY: `Link::new` made this box, and its last owner is gone.
            let mut counted = unsafe { Box::from_raw_in(pointer.as_ptr(), Recycler) };
            unowned = counted.next;
            // In this order a chain's leaves are freed with their steps, while both are in the cache.
            for Link(owner, _) in counted.node.args.iter() {
                if owner.release() {
                    // SAFETY: nothing else reaches that node any more.
                    unsafe { (*owner.0.as_ptr()).next = unowned.replace(owner.0) };
                }
            }
            while let Some(released) = counted.node.args.pop() {
                mem::forget(released);
            }
        }
    }
}
