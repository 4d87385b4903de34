//! A small vector, for lists that are nearly always short.

use std::ops::Deref;

use arrayvec::ArrayVec;

use super::List;

/// A list that stores up to three items inline, and more in a [`List`].
pub(crate) enum Few<T> {
    Inline(ArrayVec<T, 3>),
    More(List<T>),
}

impl<T> Few<T> {
    pub const EMPTY: Few<T> = Few::Inline(ArrayVec::new_const());

    /// Removes and returns the last item.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        match self {
            Few::Inline(items) => items.pop(),
            Few::More(items) => items.pop(),
        }
    }
}

impl<T> Deref for Few<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Few::Inline(items) => items,
            Few::More(items) => items,
        }
    }
}

impl<T> AsRef<[T]> for Few<T> {
    #[inline(always)]
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> FromIterator<T> for Few<T> {
    #[inline(always)]
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let (mut items, mut inline) = (items.into_iter(), ArrayVec::new());
        while let Some(item) = items.next() {
            if let Err(fourth) = inline.try_push(item) {
                return Few::More(
                    inline.into_iter().chain([fourth.element()]).chain(items).collect(),
                );
            }
        }
        Few::Inline(inline)
    }
}

impl<T, const N: usize> From<[T; N]> for Few<T> {
    #[inline(always)]
    fn from(items: [T; N]) -> Self {
        items.into_iter().collect()
    }
}
