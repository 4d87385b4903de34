// Each thread sets one element of a max pooling, or of its gradient. Neighbours take neighbouring channels.

#define SHARED_WORDS 1

// The greatest under a position, and the tap of the first such element or of the first NaN.
INLINE real greatest(const Call* call, Pixel position, u64 channel, u64* winner) {
    real best = -(real)as_float(0x7f800000u);
    *winner = NONE;
    UNROLL_SOME for (u64 tap = 0; tap < TAPS; tap++) {
        Pixel pixel = position;
        if (!to_element(call, &pixel, tap)) continue;
        real x = element(call, FIRST, pixel, channel);
        if (*winner == NONE || x > best || (x != x && best == best)) best = x, *winner = tap;
    }
    return best;
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 index = divide(call, WORKER, GROUPS), channel = WORKER - index * GROUPS, winner;
    if (index >= ROWS) return;
    u64 width = FORM == Forward ? POSITIONS_ACROSS : WIDTH;
    Pixel pixel = pixel_at(call, index, FORM == Forward ? POSITIONS_DOWN : HEIGHT, width);
#if FORM == Forward
    real result = greatest(call, pixel, channel, &winner);
#else
    real result = 0;
    for (u64 tap = 0; tap < TAPS; tap++) {
        Pixel position = pixel;
        if (!to_position(call, &position, tap)) continue;
        greatest(call, position, channel, &winner);
        if (winner == tap) result += element(call, SECOND, position, channel);
    }
#endif
    finish(call, pixel.image, channel, pixel.row * width + pixel.column, 0, result);
}
