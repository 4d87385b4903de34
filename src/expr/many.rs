use sealed::Sealed;

use crate::memory::List;

/// An array or a `Vec`. A function that takes one gives back the same kind, of the same length. Sealed.
pub trait Many: IntoIterator + Sealed {
    /// The same kind of list, of `U`s.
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
        std::array::from_fn(|_| items.next().expect("there is one for each"))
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
