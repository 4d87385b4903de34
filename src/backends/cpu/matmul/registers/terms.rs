/// The columns of a strip's `a`, and the rows of one panel.
#[derive(Clone, Copy)]
pub struct Terms<T> {
    pub a: *const T,
    pub a_stride: isize,
    pub b: *const T,
    pub b_stride: isize,
    pub copy: *mut T,
    pub count: usize,
    /// What to prefetch, and the bytes by which that moves on with every four terms.
    pub ahead: *const u8,
    pub ahead_step: isize,
}
