//! Graph nodes, and the reference-counted pointers through which expressions share them.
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
    /// The common dtype of its operands.
    pub operands: Typing,
    pub result: Typing,
    /// The value of a scalar, or of constant-folded arithmetic on scalars, in the node's own dtype.
    pub constant: Option<Scalar>,
    /// The number of nodes on the longest path from this node down to a leaf.
    pub depth: u32,
    /// Whether this node, or any node that it depends on, is a `Grad` that has not been expanded yet.
    pub has_grad: bool,
    /// Whether this node, or any node that it depends on, tracks running statistics.
    pub has_statistics: bool,
    /// Whether [`Tracked`](crate::Tracked) has found those running statistics, which means that they will be stored.
    pub is_tracked: AtomicBool,
    /// Whether this node is the `t()` of an array of rank above 2, or is computed element-wise from such a transpose.
    pub is_flattened: bool,
    /// The user's source line that built this node.
    pub caller: Caller,
}

/// Like `Arc<Node>`, but allocated in recycled memory and dropped without recursion.
///
/// The lifetime is kept outside the type that implements `Drop`, so that an expression's borrows end at its last use
/// rather than at the end of its scope.
#[derive(Clone)]
pub struct Link<'a>(Owner, PhantomData<View<'a>>);

struct Owner(NonNull<Counted>);

struct Counted {
    owners: AtomicUsize,
    /// Links the nodes that are waiting to be dropped into a list.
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
        // Allocate first and build the node afterwards, so that it is written in place and not copied.
        let mut memory = Box::<Counted, _>::new_uninit_in(Recycler);
        // SAFETY: the node is only ever exposed with its link's own lifetime. It may be dropped after that lifetime
        // ends, but dropping it dereferences none of its references.
        let node = unsafe { mem::transmute::<Node<'a>, Node<'static>>(node()) };
        memory.write(Counted { owners: AtomicUsize::new(1), next: None, node });
        Link(Owner(NonNull::from(Box::leak(memory)).cast()), PhantomData)
    }

    /// Returns false only if this is the sole link to the node, in which case a graph walk reaches the node just once.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.0.counted().owners.load(Ordering::Relaxed) > 1
    }
}

impl<'a> Node<'a> {
    /// Returns an address that distinguishes this node from every other live node.
    #[inline]
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether the node is an array in memory, rather than the result of an operation.
    pub fn is_stored(&self) -> bool {
        matches!(self.kind, Kind::View(_) | Kind::Owned(_) | Kind::Argument(..))
    }

    /// Returns the node's built-in operation, or `None` for a leaf or a call.
    #[inline]
    pub fn operation(&self) -> Option<Operation> {
        if let Kind::Apply(operation) = self.kind { Some(operation) } else { None }
    }

    #[inline]
    pub fn applied(&self) -> Option<&Applied> {
        if let Kind::Call(applied) = &self.kind { Some(applied) } else { None }
    }

    /// Returns the node's operation if the node is a call of a `T`.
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

    /// Returns the argument at `position`. Panics if there is none.
    #[inline]
    pub fn arg(&self, position: usize) -> &Link<'a> {
        &self.args[position]
    }
}

/// Keeps alive the nodes that are created during a graph walk.
pub struct Keeper(RefCell<List<Owner>>);

impl Keeper {
    #[inline]
    pub fn new() -> Keeper {
        Keeper(RefCell::new(List::new()))
    }

    pub fn keep<'k>(&'k self, link: Link<'k>) -> &'k Node<'k> {
        let node = std::ptr::from_ref::<Node>(&*link);
        self.0.borrow_mut().push(link.0);
        // SAFETY: a node never moves, and the owner that was just pushed keeps it alive until `self` is dropped.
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
        // SAFETY: the allocation lives as long as it has an owner, and `self` is one.
        unsafe { self.0.as_ref() }
    }

    /// Decrements the reference count, and returns whether this was the last owner. `self` must not be used afterwards.
    #[inline]
    fn release(&self) -> bool {
        let owners = &self.counted().owners;
        // No other thread can clone a sole owner concurrently, so most nodes are released without an atomic write.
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
            // In this order, the leaves of a chain are freed together with the steps that use them, while both are in
            // the cache.
            for Link(owner, _) in counted.node.args.iter() {
                if owner.release() {
                    // SAFETY: that was the last owner, so nothing else can reach the argument's node.
                    unsafe { (*owner.0.as_ptr()).next = unowned.replace(owner.0) };
                }
            }
            while let Some(released) = counted.node.args.pop() {
                mem::forget(released);
            }
        }
    }
}
