/// The operands of one tile: `count` columns of a strip of `a`, and `count` rows of one panel of `b`.
#[derive(Clone, Copy)]
pub struct TileOperands<T> {
    pub a: *const T,
    pub a_stride: isize,
    pub b: *const T,
    pub b_stride: isize,
    pub copy: *mut T,
    pub count: usize,
    /// The address to prefetch, and the bytes by which it advances with every four steps along K.
    pub ahead: *const u8,
    pub ahead_step: isize,
}
