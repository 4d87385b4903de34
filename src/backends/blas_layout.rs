//! The layouts that a BLAS takes, on the host or on a GPU.

/// A column-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub struct BlasLayout {
    pub is_transposed: bool,
    /// The distance between the stored columns.
    #[cfg_attr(not(any(feature = "blas", feature = "cuda")), expect(dead_code))]
    pub leading: i32,
}

/// An extent and a stride.
pub type Line = (usize, isize);

impl BlasLayout {
    /// That of a matrix with these axes, if it has one.
    pub fn of([down, across]: [Line; 2]) -> Option<BlasLayout> {
        let as_it_is = leading(down, across);
        Some(BlasLayout {
            is_transposed: as_it_is.is_none(),
            leading: as_it_is.or(leading(across, down))?,
        })
    }
}

/// The distance between columns, if each is dense and none overlaps the next.
fn leading((rows, down): Line, (columns, across): Line) -> Option<i32> {
    let leading = if columns == 1 { rows as isize } else { across };
    let fits = (rows == 1 || down == 1) && leading >= rows as isize;
    i32::try_from(leading).ok().filter(|_| fits)
}
