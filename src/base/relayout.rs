use super::{Layout, LayoutRef, Shape};

/// A change of layout that is worked out once, and then applied to operands at any offset.
///
/// It can only be made by deriving one layout from another. So applied to a layout like the one
/// that it started from, it reaches no element that this one does not.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Relayout {
    from: Layout,
    to: Layout,
    is_identity: bool,
    /// Whether two indices may now reach one element that did not before.
    repeats: bool,
}

impl Relayout {
    pub fn identity(layout: &Layout) -> Relayout {
        let from = layout.at_offset(0);
        Relayout { to: from.clone(), from, is_identity: true, repeats: false }
    }

    /// The result, for an operand at offset 0. Its offset wraps where it lies before that.
    #[inline]
    pub fn result(&self) -> &Layout {
        &self.to
    }

    pub fn swapped(self, a: usize, b: usize) -> Relayout {
        let to = self.to.swapped(a, b);
        self.leading_to(to)
    }

    /// `None` where the strides cannot express `shape`.
    pub fn reshaped(self, shape: &Shape) -> Option<Relayout> {
        if self.to.shape() == shape {
            return Some(self);
        }
        let to = self.to.try_reshape(shape)?;
        Some(self.leading_to(to))
    }

    /// The layout must broadcast to `shape`.
    pub fn broadcast(self, shape: &Shape) -> Relayout {
        if self.to.shape() == shape {
            return self;
        }
        let to = self.to.broadcast(shape).expect("the shapes were checked");
        Relayout { repeats: true, ..self.leading_to(to) }
    }

    /// As [`Layout::picked`].
    pub fn picked(self, axis: usize, start: usize, step: isize, len: usize) -> Relayout {
        let to = self.to.picked(axis, start, step, len);
        self.leading_to(to)
    }

    pub fn diagonal(self) -> Relayout {
        let to = self.to.diagonal();
        self.leading_to(to)
    }

    pub fn without_repeats(self) -> Relayout {
        let to = self.to.without_repeats();
        self.leading_to(to)
    }

    fn leading_to(self, to: Layout) -> Relayout {
        Relayout { is_identity: to == self.from, to, ..self }
    }

    /// Panics unless `layout` has the shape and the strides that this was worked out for.
    #[inline(always)]
    pub fn apply<'a>(&'a self, layout: &'a Layout) -> LayoutRef<'a> {
        if self.is_identity {
            return layout.into();
        }
        assert!(layout.is_parallel_to(&self.from), "a plan met an operand of another layout");
        match layout.offset() {
            0 => (&self.to).into(),
            offset => self.to.at_offset(offset.wrapping_add(self.to.offset())).into(),
        }
    }

    /// As [`Relayout::apply`], for an output.
    #[inline(always)]
    pub fn apply_to_output<'a>(&'a self, layout: &'a Layout) -> LayoutRef<'a> {
        assert!(!self.repeats, "an output cannot be broadcast");
        self.apply(layout)
    }
}
