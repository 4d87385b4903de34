use sealed::Sealed;

use crate::memory::List;

/// An array or a `Vec`. A function that takes a `Many` returns the same kind of list, with the same length. This trait
/// is sealed.
pub trait Many: IntoIterator + Sealed {
    /// The same kind of list, with items of type `U`.
    type Of<U>: IntoIterator<Item = U>;

    #[doc(hidden)]
    fn collect<U>(items: impl Iterator<Item = U>) -> Self::Of<U>;
}

mod sealed {
    pub trait Sealed {}

    impl<T, const N: usize> Sealed for [T; N] {}

    impl<T> Sealed for Vec<T> {}

    impl<T> Sealed for super::List<T> {}
}

impl<T, const N: usize> Many for [T; N] {
    type Of<U> = [U; N];

    fn collect<U>(mut items: impl Iterator<Item = U>) -> [U; N] {
        std::array::from_fn(|_| {
            items.next().expect("the iterator has an item for each element of the array")
        })
    }
}

impl<T> Many for Vec<T> {
    type Of<U> = Vec<U>;

    fn collect<U>(items: impl Iterator<Item = U>) -> Vec<U> {
        items.collect()
    }
}

impl<T> Many for List<T> {
    type Of<U> = List<U>;

    fn collect<U>(items: impl Iterator<Item = U>) -> List<U> {
        items.collect()
    }
}
