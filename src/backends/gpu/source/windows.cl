// A window on images. Sets 0 and 1 are every operand's first two axes, and set 2 its last two. The
// last two operands are those of the call, which a pooling's forward pass has twice.

#define FIRST (OPERANDS - 2)
#define SECOND (OPERANDS - 1)

// An element of an image, or a position of the window.
typedef struct {
    u64 image;
    i64 row, column;
} Pixel;

INLINE Pixel pixel_at(const Call* call, u64 index, u64 height, u64 width) {
    u64 line = divide(call, index, width), image = divide(call, line, height);
    Pixel pixel = {image, (i64)(line - image * height), (i64)(index - line * width)};
    return pixel;
}

INLINE real element(const Call* call, int operand, Pixel pixel, u64 channel) {
    Words across = axes_of(call, 2) + 1 + operand, down = across + 1 + OPERANDS;
    i64 at = place(call, 0, operand, pixel.image) + place(call, 1, operand, channel);
    return R(real)(load(call, operand, at + pixel.row * (i64)*down + pixel.column * (i64)*across));
}

// Moves from a position to the element under one of its taps, and tells whether that exists.
INLINE bool to_element(const Call* call, Pixel* pixel, u64 tap) {
    u64 down = divide(call, tap, TAPS_ACROSS), across = tap - down * TAPS_ACROSS;
    pixel->row = pixel->row * (i64)STRIDE_DOWN + (i64)(down * DILATION_DOWN - PADDING_ABOVE);
    pixel->column = pixel->column * (i64)STRIDE_ACROSS + (i64)(across * DILATION_ACROSS - PADDING_LEFT);
    return (u64)pixel->row < HEIGHT && (u64)pixel->column < WIDTH;
}

// The other way: to the position that has this tap on the element.
INLINE bool to_position(const Call* call, Pixel* pixel, u64 tap) {
    u64 down = divide(call, tap, TAPS_ACROSS), across = tap - down * TAPS_ACROSS;
    i64 row = pixel->row + (i64)(PADDING_ABOVE - down * DILATION_DOWN);
    i64 column = pixel->column + (i64)(PADDING_LEFT - across * DILATION_ACROSS);
    if (row < 0 || column < 0) return false;
    pixel->row = divide(call, row, STRIDE_DOWN), pixel->column = divide(call, column, STRIDE_ACROSS);
    bool is_on = pixel->row * (i64)STRIDE_DOWN == row && pixel->column * (i64)STRIDE_ACROSS == column;
    return is_on && (u64)pixel->row < POSITIONS_DOWN && (u64)pixel->column < POSITIONS_ACROSS;
}
