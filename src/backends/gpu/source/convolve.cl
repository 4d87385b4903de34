// Each form of a convolution is a product for each group. A spot is a tap and one of the group's channels.
//
//   form         rows        columns    terms
//   Forward      positions   outputs    spots of the image
//   Transposed   elements    channels   spots of the result
//   Weights      spots       outputs    positions, in `PARTS` that each have an output of their own

#define SPOT_CHANNELS (FORM == Transposed ? GROUP_OUTPUTS : GROUP_CHANNELS)
#define COLUMNS (FORM == Transposed ? GROUP_CHANNELS : GROUP_OUTPUTS)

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

INLINE real left_factor(const Call* call, u64 group, u64 row, u64 term) {
    u64 index = FORM == Weights ? term : row, spot = FORM == Weights ? row : term;
    u64 tap = divide(call, spot, SPOT_CHANNELS);
    Pixel pixel = FORM == Transposed ? pixel_at(call, index, HEIGHT, WIDTH)
                                     : pixel_at(call, index, POSITIONS_DOWN, POSITIONS_ACROSS);
    bool exists = FORM == Transposed ? to_position(call, &pixel, tap) : to_element(call, &pixel, tap);
    return exists ? element(call, FIRST, pixel, (group - tap) * SPOT_CHANNELS + spot) : C(0.0);
}

INLINE real right_factor(const Call* call, u64 group, u64 column, u64 term) {
    if (FORM == Weights) {
        Pixel position = pixel_at(call, term, POSITIONS_DOWN, POSITIONS_ACROSS);
        return element(call, SECOND, position, group * GROUP_OUTPUTS + column);
    }
    u64 tap = divide(call, term, SPOT_CHANNELS), within = term - tap * SPOT_CHANNELS;
    u64 down = divide(call, tap, TAPS_ACROSS), output = FORM == Forward ? column : within;
    Pixel weight = {group * GROUP_OUTPUTS + output, (i64)down, (i64)(tap - down * TAPS_ACROSS)};
    return element(call, SECOND, weight, FORM == Forward ? within : column);
}

INLINE void deliver(const Call* call, u64 part, u64 group, u64 row, u64 column, real sum) {
    u64 pixels = FORM == Transposed ? HEIGHT * WIDTH : POSITIONS_DOWN * POSITIONS_ACROSS;
    u64 period = FORM == Weights ? GROUP_CHANNELS : pixels, channel = group * COLUMNS + column;
    u64 outer = divide(call, row, period), inner = row - outer * period;
    if (FORM == Weights) finish(call, channel, inner, outer, part * ROWS * GROUPS * COLUMNS, sum);
    else finish(call, outer, channel, inner, 0, sum);
}

#if IS_NARROW
// With few columns, squares would be nearly empty. So a thread makes one sum.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 line = divide(call, WORKER, GROUPS * COLUMNS), channel = WORKER - line * GROUPS * COLUMNS;
    u64 group = divide(call, channel, COLUMNS), column = channel - group * COLUMNS;
    u64 part = divide(call, line, ROWS), row = line - part * ROWS;
    if (part >= PARTS) return;
    u64 end = (part + 1) * PART_TERMS < TERMS ? (part + 1) * PART_TERMS : TERMS;
    real total = 0;
    for (u64 first = part * PART_TERMS; first < end; first += BLOCK) {
        real sum = 0;
        UNROLL_SOME for (u64 term = first; term < end && term < first + BLOCK; term++) {
            sum = fma(left_factor(call, group, row, term), right_factor(call, group, column, term), sum);
        }
        total += sum;
    }
    deliver(call, part, group, row, column, total);
}
#else
INLINE void body(const Call* call, LOCAL u64* shared) {
    LOCAL real *a = (LOCAL real*)shared, *b = a + DEPTH * PITCH;
    u64 across = (COLUMNS + SIDE - 1) / SIDE, down = (ROWS + SIDE - 1) / SIDE;
    u64 strip = divide(call, GROUP, across), plane = divide(call, strip, down);
    u64 top = (strip - plane * down) * SIDE, left = (GROUP - strip * across) * SIDE;
    u64 part = divide(call, plane, GROUPS), group = plane - part * GROUPS;
    u64 end = (part + 1) * PART_TERMS < TERMS ? (part + 1) * PART_TERMS : TERMS;

    real totals[16], sums[16];
    EACH_SUM totals[sum] = sums[sum] = 0;
    for (u64 first = part * PART_TERMS; first < end; first += DEPTH) {
        FILL_SLAB(a, FORM != Weights, top + line < ROWS && first + term < end
                  ? left_factor(call, group, top + line, first + term) : C(0.0))
        FILL_SLAB(b, FORM == Forward, left + line < COLUMNS && first + term < end
                  ? right_factor(call, group, left + line, first + term) : C(0.0))
        add_in_blocks(a, b, top + ROW_OF(0) < ROWS && left + COLUMN_OF(0) < COLUMNS, first + DEPTH, sums, totals);
    }
    EACH_SUM {
        u64 row = top + ROW_OF(sum), column = left + COLUMN_OF(sum);
        if (row < ROWS && column < COLUMNS) deliver(call, part, group, row, column, totals[sum] + sums[sum]);
    }
}
#endif
