//! [`LayoutRef`], a layout that is cheap to move.

use std::{cell::RefCell, ops::Deref};

use super::Layout;

/// A layout that is either borrowed or boxed.
///
/// Views and operands are moved many times on their way to a kernel. With an inline layout, the moves would take longer
/// than a small kernel.
#[derive(Clone)]
pub(crate) enum LayoutRef<'a> {
    Borrowed(&'a Layout),
    Owned(Boxed),
}

/// A box from a thread-local pool, so that views do not allocate once the pool is warm. It is `None` only during
/// `drop`.
pub(crate) struct Boxed(Option<Box<Layout>>);

const MAX_SPARES: usize = 4096;

thread_local! {
    #[expect(clippy::vec_box, reason = "the pool exists to reuse the boxes")]
    static SPARE: RefCell<Vec<Box<Layout>>> = const { RefCell::new(Vec::new()) };
}

impl From<Layout> for Boxed {
    #[inline]
    fn from(layout: Layout) -> Boxed {
        Boxed(Some(match SPARE.try_with(|spare| spare.borrow_mut().pop()) {
            Ok(Some(mut boxed)) => {
                *boxed = layout;
                boxed
            }
            _ => Box::new(layout),
        }))
    }
}

impl Clone for Boxed {
    fn clone(&self) -> Boxed {
        Layout::clone(self).into()
    }
}

impl Deref for Boxed {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        self.0.as_deref().expect("the box is empty only during drop")
    }
}

impl Drop for Boxed {
    #[inline(never)]
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARES {
                spare.extend(self.0.take());
            }
        });
    }
}

impl LayoutRef<'_> {
    #[inline]
    pub fn reborrow(&self) -> LayoutRef<'_> {
        LayoutRef::Borrowed(self)
    }
}

impl<'a> From<&'a Layout> for LayoutRef<'a> {
    #[inline]
    fn from(layout: &'a Layout) -> Self {
        LayoutRef::Borrowed(layout)
    }
}

impl From<Layout> for LayoutRef<'_> {
    #[inline]
    fn from(layout: Layout) -> Self {
        LayoutRef::Owned(layout.into())
    }
}

impl Deref for LayoutRef<'_> {
    type Target = Layout;

    #[inline]
    fn deref(&self) -> &Layout {
        match self {
            LayoutRef::Borrowed(layout) => layout,
            LayoutRef::Owned(boxed) => boxed,
        }
    }
}
