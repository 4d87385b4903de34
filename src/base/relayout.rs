//! [`Relayout`]: the chain of view operations that a cached plan applies to an operand.

use super::{Layout, LayoutRef, Shape};

/// A change of layout that is computed once, and then applied to operands at any offset.
///
/// It can only be built by deriving one layout from another. So when it is applied to a layout with the original shape
/// and strides, the result reaches only elements which that layout reaches.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Relayout {
    from: Layout,
    to: Layout,
    is_identity: bool,
    /// Whether the change includes a broadcast, so that two indices may reach the same element.
    repeats: bool,
    shifts: Vec<Shift>,
}

/// A slice whose start is supplied each time the relayout is applied.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Shift {
    id: u32,
    /// The start that the layout was computed for, and the largest start that is in bounds.
    starts: [usize; 2],
    stride: isize,
}

impl Relayout {
    pub fn identity(layout: &Layout) -> Relayout {
        let from = layout.at_offset(0);
        Relayout { to: from.clone(), from, is_identity: true, repeats: false, shifts: Vec::new() }
    }

    /// The resulting layout for an operand at offset 0. A negative offset is stored wrapped around.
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

    /// See [`Layout::picked`].
    pub fn picked(self, axis: usize, start: usize, step: isize, len: usize) -> Relayout {
        let to = self.to.picked(axis, start, step, len);
        self.leading_to(to)
    }

    /// Like [`Relayout::picked`], but with a variable start, which [`Relayout::shifted`] looks up by `id`.
    pub fn sliding(mut self, id: u32, axis: usize, step: isize, len: usize) -> Relayout {
        let span = len.saturating_sub(1) * step.unsigned_abs();
        let (first, stride) = (if step < 0 { span } else { 0 }, self.to.strides()[axis]);
        let room = self.to.shape()[axis].saturating_sub(span + 1);
        if room > 0 && stride != 0 && len > 0 && self.to.len() > 0 {
            self.shifts.push(Shift { id, starts: [first, first + room], stride });
        }
        self.picked(axis, first, step, len)
    }

    /// Whether both relayouts reach the same element at each index, wherever their slices start.
    pub fn coincides_with(&self, other: &Relayout) -> bool {
        self.to.coincides_with(&other.to) && self.shifts == other.shifts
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

    /// Like [`Relayout::apply`], but moves each variable slice to `start(id)`. Panics if a slice is out of bounds.
    #[inline(always)]
    pub fn shifted<'a>(
        &'a self,
        layout: &'a Layout,
        start: impl Fn(u32) -> usize,
    ) -> LayoutRef<'a> {
        if self.shifts.is_empty() { self.apply(layout) } else { self.at_starts(layout, &start) }
    }

    #[inline(never)]
    fn at_starts(&self, layout: &Layout, start: &dyn Fn(u32) -> usize) -> LayoutRef<'static> {
        assert!(layout.is_parallel_to(&self.from), "an operand's layout differs from the plan's");
        let mut offset = layout.offset().wrapping_add(self.to.offset());
        for &Shift { id, starts: [first, last], stride } in &self.shifts {
            let start = start(id);
            assert!((first..=last).contains(&start), "a slice starts outside its array");
            offset = offset.wrapping_add_signed(((start - first) as isize).wrapping_mul(stride));
        }
        self.to.at_offset(offset).into()
    }

    /// Applies the change to `layout`. Panics unless `layout` has the shape and strides that the change was computed
    /// for.
    #[inline(always)]
    fn apply<'a>(&'a self, layout: &'a Layout) -> LayoutRef<'a> {
        if self.is_identity {
            return layout.into();
        }
        assert!(layout.is_parallel_to(&self.from), "an operand's layout differs from the plan's");
        match layout.offset() {
            0 => (&self.to).into(),
            offset => self.to.at_offset(offset.wrapping_add(self.to.offset())).into(),
        }
    }

    /// Like [`Relayout::apply`], for an output. Panics if there is a broadcast or a variable slice.
    #[inline(always)]
    pub fn apply_to_output<'a>(&'a self, layout: &'a Layout) -> LayoutRef<'a> {
        assert!(
            !self.repeats && self.shifts.is_empty(),
            "an output cannot be broadcast or have a variable start"
        );
        self.apply(layout)
    }
}
