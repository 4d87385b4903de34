// The tiled matrix product. Set 0 is the batch, set 1 the rows (M), set 2 the columns (N), and set 3 the K dimension.

INLINE real element(const Call* call, int factor, int set, u64 batch, u64 line, u64 lines, u64 k) {
    if (line >= lines || k >= K_SIZE) return 0;
    i64 at = place(call, 0, factor, batch) + place(call, set, factor, line);
    return R(real)(load(call, factor, at + place(call, 3, factor, k)));
}

INLINE void body(const Call* call, LOCAL u64* shared) {
    LOCAL real *a = (LOCAL real*)shared, *b = a + DEPTH * PITCH;
    u64 across = (COLUMNS + SIDE - 1) / SIDE, down = (ROWS + SIDE - 1) / SIDE;
    u64 strip = divide(call, GROUP, across), batch = divide(call, strip, down);
    u64 top = (strip - batch * down) * SIDE, left = (GROUP - strip * across) * SIDE;

    real totals[16], sums[16];
    EACH_SUM totals[sum] = sums[sum] = 0;
    for (u64 first = 0; first < K_SIZE; first += DEPTH) {
        FILL_K_BLOCK(a, A_ALONG_K, element(call, OPERANDS - 2, 1, batch, top + line, ROWS, first + k))
        FILL_K_BLOCK(b, B_ALONG_K, element(call, OPERANDS - 1, 2, batch, left + line, COLUMNS, first + k))
        add_in_blocks(a, b, top + ROW_OF(0) < ROWS && left + COLUMN_OF(0) < COLUMNS, first + DEPTH, sums, totals);
    }

    EACH_SUM {
        u64 row = top + ROW_OF(sum), column = left + COLUMN_OF(sum);
        if (row < ROWS && column < COLUMNS) finish(call, batch, row, column, 0, totals[sum] + sums[sum]);
    }
}
