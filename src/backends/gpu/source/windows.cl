// Addressing for sliding windows over images. Sets 0 and 1 are every operand's first two axes, and set 2 is its last
// two. The last two operands are the call's inputs. The forward pass of a pooling passes its one input twice.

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
