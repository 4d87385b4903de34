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
    shifts: Vec<Shift>,
}

/// A slice whose start is given anew each time.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Shift {
    id: u32,
    /// The start that the layout was worked out for, and the greatest that fits.
    starts: [usize; 2],
    stride: isize,
}

impl Relayout {
    pub fn identity(layout: &Layout) -> Relayout {
        let from = layout.at_offset(0);
        Relayout { to: from.clone(), from, is_identity: true, repeats: false, shifts: Vec::new() }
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

    /// As [`Relayout::picked`], but [`Relayout::shifted`] asks for the start under this `id`.
    pub fn sliding(mut self, id: u32, axis: usize, step: isize, len: usize) -> Relayout {
        let span = len.saturating_sub(1) * step.unsigned_abs();
        let (first, stride) = (if step < 0 { span } else { 0 }, self.to.strides()[axis]);
        let room = self.to.shape()[axis].saturating_sub(span + 1);
        if room > 0 && stride != 0 && len > 0 && self.to.len() > 0 {
            self.shifts.push(Shift { id, starts: [first, first + room], stride });
        }
        self.picked(axis, first, step, len)
    }

    /// Whether both reach the same element at each index, whatever the starts of their slices.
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

    /// [`Relayout::apply`], with each slice at its `start`. Panics unless that fits.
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
        assert!(layout.is_parallel_to(&self.from), "a plan met an operand of another layout");
        let mut offset = layout.offset().wrapping_add(self.to.offset());
        for &Shift { id, starts: [first, last], stride } in &self.shifts {
            let start = start(id);
            assert!((first..=last).contains(&start), "a slice starts outside its array");
            offset = offset.wrapping_add_signed(((start - first) as isize).wrapping_mul(stride));
        }
        self.to.at_offset(offset).into()
    }

    /// Panics unless `layout` has the shape and the strides that this was worked out for.
    #[inline(always)]
    fn apply<'a>(&'a self, layout: &'a Layout) -> LayoutRef<'a> {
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
        assert!(!self.repeats && self.shifts.is_empty(), "an output cannot be broadcast or slide");
        self.apply(layout)
    }
}
