// Defines each variant of a convolution as one matrix product per group. A "spot" is a pair of a kernel tap and one of
// the group's channels.
//
//   variant      rows (M)    columns (N)   depth (K)
//   Forward      positions   outputs       spots of the image
//   Transposed   elements    channels      spots of the result
//   Weights      spots       outputs       positions, split into `PARTS` that each have their own output

#define SPOT_CHANNELS (FORM == Transposed ? GROUP_OUTPUTS : GROUP_CHANNELS)
#define COLUMNS (FORM == Transposed ? GROUP_CHANNELS : GROUP_OUTPUTS)

// Maps a window position to the image element under one of its taps. Returns false if that is in the padding.
INLINE bool to_element(const Call* call, Pixel* pixel, u64 tap) {
    u64 down = divide(call, tap, TAPS_ACROSS), across = tap - down * TAPS_ACROSS;
    pixel->row = pixel->row * (i64)STRIDE_DOWN + (i64)(down * DILATION_DOWN - PADDING_ABOVE);
    pixel->column = pixel->column * (i64)STRIDE_ACROSS + (i64)(across * DILATION_ACROSS - PADDING_LEFT);
    return (u64)pixel->row < HEIGHT && (u64)pixel->column < WIDTH;
}

// The inverse: maps an image element to the window position that has this tap on it. Returns false if there is none.
INLINE bool to_position(const Call* call, Pixel* pixel, u64 tap) {
    u64 down = divide(call, tap, TAPS_ACROSS), across = tap - down * TAPS_ACROSS;
    i64 row = pixel->row + (i64)(PADDING_ABOVE - down * DILATION_DOWN);
    i64 column = pixel->column + (i64)(PADDING_LEFT - across * DILATION_ACROSS);
    if (row < 0 || column < 0) return false;
    pixel->row = divide(call, row, STRIDE_DOWN), pixel->column = divide(call, column, STRIDE_ACROSS);
    bool is_on = pixel->row * (i64)STRIDE_DOWN == row && pixel->column * (i64)STRIDE_ACROSS == column;
    return is_on && (u64)pixel->row < POSITIONS_DOWN && (u64)pixel->column < POSITIONS_ACROSS;
}

INLINE real left_factor(const Call* call, u64 group, u64 row, u64 k) {
    u64 index = FORM == Weights ? k : row, spot = FORM == Weights ? row : k;
    u64 tap = divide(call, spot, SPOT_CHANNELS);
    Pixel pixel = FORM == Transposed ? pixel_at(call, index, HEIGHT, WIDTH)
                                     : pixel_at(call, index, POSITIONS_DOWN, POSITIONS_ACROSS);
    bool exists = FORM == Transposed ? to_position(call, &pixel, tap) : to_element(call, &pixel, tap);
    return exists ? element(call, FIRST, pixel, (group - tap) * SPOT_CHANNELS + spot) : C(0.0);
}

INLINE real right_factor(const Call* call, u64 group, u64 column, u64 k) {
    if (FORM == Weights) {
        Pixel position = pixel_at(call, k, POSITIONS_DOWN, POSITIONS_ACROSS);
        return element(call, SECOND, position, group * GROUP_OUTPUTS + column);
    }
    u64 tap = divide(call, k, SPOT_CHANNELS), within = k - tap * SPOT_CHANNELS;
    u64 down = divide(call, tap, TAPS_ACROSS), output = FORM == Forward ? column : within;
    Pixel weight = {group * GROUP_OUTPUTS + output, (i64)down, (i64)(tap - down * TAPS_ACROSS)};
    return element(call, SECOND, weight, FORM == Forward ? within : column);
}
