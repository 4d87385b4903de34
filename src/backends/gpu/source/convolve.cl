// Convolution as an implicit GEMM: multiplies the two matrices that `patches.cl` defines, reading them in place.

INLINE void deliver(const Call* call, u64 part, u64 group, u64 row, u64 column, real sum) {
    u64 pixels = FORM == Transposed ? HEIGHT * WIDTH : POSITIONS_DOWN * POSITIONS_ACROSS;
    u64 period = FORM == Weights ? GROUP_CHANNELS : pixels, channel = group * COLUMNS + column;
    u64 outer = divide(call, row, period), inner = row - outer * period;
    if (FORM == Weights) finish(call, channel, inner, outer, part * ROWS * GROUPS * COLUMNS, sum);
    else finish(call, outer, channel, inner, 0, sum);
}

#if IS_NARROW
// With few columns, tiles would be nearly empty, so each thread computes one output element.
INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 line = divide(call, WORKER, GROUPS * COLUMNS), channel = WORKER - line * GROUPS * COLUMNS;
    u64 group = divide(call, channel, COLUMNS), column = channel - group * COLUMNS;
    u64 part = divide(call, line, ROWS), row = line - part * ROWS;
    if (part >= PARTS) return;
    u64 end = (part + 1) * PART_K < K_SIZE ? (part + 1) * PART_K : K_SIZE;
    real total = 0;
    for (u64 first = part * PART_K; first < end; first += BLOCK) {
        real sum = 0;
        UNROLL_SOME for (u64 k = first; k < end && k < first + BLOCK; k++) {
            sum = fma(left_factor(call, group, row, k), right_factor(call, group, column, k), sum);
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
    u64 end = (part + 1) * PART_K < K_SIZE ? (part + 1) * PART_K : K_SIZE;

    real totals[16], sums[16];
    EACH_SUM totals[sum] = sums[sum] = 0;
    for (u64 first = part * PART_K; first < end; first += DEPTH) {
        FILL_K_BLOCK(a, FORM != Weights, top + line < ROWS && first + k < end
                  ? left_factor(call, group, top + line, first + k) : C(0.0))
        FILL_K_BLOCK(b, FORM == Forward, left + line < COLUMNS && first + k < end
                  ? right_factor(call, group, left + line, first + k) : C(0.0))
        add_in_blocks(a, b, top + ROW_OF(0) < ROWS && left + COLUMN_OF(0) < COLUMNS, first + DEPTH, sums, totals);
    }
    EACH_SUM {
        u64 row = top + ROW_OF(sum), column = left + COLUMN_OF(sum);
        if (row < ROWS && column < COLUMNS) deliver(call, part, group, row, column, totals[sum] + sums[sum]);
    }
}
#endif
