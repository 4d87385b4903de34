// Max pooling and its gradient. Each thread computes one element, and adjacent threads take adjacent channels.

#define SHARED_WORDS 1

// An inclusive range of indices along one axis.
typedef struct {
    i64 first, last;
} Span;

// The image elements under a window position, which are `dilation` apart.
INLINE Span under(const Call* call, i64 position, u64 taps, u64 stride, u64 dilation, u64 padding, u64 extent) {
    i64 first = position * (i64)stride - (i64)padding, last = first + (i64)((taps - 1) * dilation);
    if (first < 0) first += (i64)((divide(call, -first - 1, dilation) + 1) * dilation);
    Span span = {first, last < (i64)extent ? last : (i64)extent - 1};
    return span;
}

// The window positions that span an image element.
INLINE Span over(const Call* call, i64 element, u64 taps, u64 stride, u64 dilation, u64 padding, u64 count) {
    u64 place = element + padding, reach = (taps - 1) * dilation, last = divide(call, place, stride);
    u64 first = place > reach ? divide(call, place - reach - 1, stride) + 1 : 0;
    Span span = {(i64)first, (i64)(last < count ? last : count - 1)};
    return span;
}

#define DOWN(span, place, end) span(call, place, TAPS_DOWN, STRIDE_DOWN, DILATION_DOWN, PADDING_ABOVE, end)
#define ACROSS(span, place, end) span(call, place, TAPS_ACROSS, STRIDE_ACROSS, DILATION_ACROSS, PADDING_LEFT, end)

// Returns the maximum under a window position, and sets `winner` to the index of the first maximum or the first NaN.
INLINE real greatest(const Call* call, Pixel position, u64 channel, i64* winner) {
    Span rows = DOWN(under, position.row, HEIGHT), columns = ACROSS(under, position.column, WIDTH);
    real best = -(real)as_float(0x7f800000u);
    Pixel pixel = position;
    *winner = -1;
    for (pixel.row = rows.first; pixel.row <= rows.last; pixel.row += DILATION_DOWN) {
        for (pixel.column = columns.first; pixel.column <= columns.last; pixel.column += DILATION_ACROSS) {
            real x = element(call, FIRST, pixel, channel);
            if (*winner < 0 || x > best || (x != x && best == best)) best = x, *winner = pixel.row * WIDTH + pixel.column;
        }
    }
    return best;
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 index = divide(call, WORKER, GROUPS), channel = WORKER - index * GROUPS;
    if (index >= ROWS) return;
    u64 width = FORM == Forward ? POSITIONS_ACROSS : WIDTH;
    Pixel pixel = pixel_at(call, index, FORM == Forward ? POSITIONS_DOWN : HEIGHT, width);
    i64 own = pixel.row * width + pixel.column, winner;
#if FORM == Forward
    real result = greatest(call, pixel, channel, &winner);
#else
    Span rows = DOWN(over, pixel.row, POSITIONS_DOWN), columns = ACROSS(over, pixel.column, POSITIONS_ACROSS);
    real result = 0;
    for (pixel.row = rows.first; pixel.row <= rows.last; pixel.row++) {
        for (pixel.column = columns.first; pixel.column <= columns.last; pixel.column++) {
            greatest(call, pixel, channel, &winner);
            if (winner == own) result += element(call, SECOND, pixel, channel);
        }
    }
#endif
    finish(call, pixel.image, channel, own, 0, result);
}
