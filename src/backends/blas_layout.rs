//! The matrix layouts that a BLAS library accepts, on the host or on a GPU.

/// A column-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub struct BlasLayout {
    pub is_transposed: bool,
    /// The leading dimension: the distance between stored columns, in elements.
    #[cfg_attr(not(any(feature = "blas", feature = "cuda")), expect(dead_code))]
    pub leading: i32,
}

/// The length and the stride of one axis.
pub type Line = (usize, isize);

impl BlasLayout {
    /// The BLAS layout of a matrix with these two axes, or `None` if BLAS cannot describe it.
    pub fn of([down, across]: [Line; 2]) -> Option<BlasLayout> {
        let as_it_is = leading(down, across);
        Some(BlasLayout {
            is_transposed: as_it_is.is_none(),
            leading: as_it_is.or(leading(across, down))?,
        })
    }
}

/// The leading dimension, if each column is contiguous and none overlaps the next.
fn leading((rows, down): Line, (columns, across): Line) -> Option<i32> {
    let leading = if columns == 1 { rows as isize } else { across };
    let fits = (rows == 1 || down == 1) && leading >= rows as isize;
    i32::try_from(leading).ok().filter(|_| fits)
}
