// Like `eval.cl`, for when operand `CROSSING` is contiguous along the rows (set 1) and the output along the columns.
// Each tile of that operand is transposed in local memory, so that both the reads and the writes are coalesced.

#define SIDE 32
// One word of padding puts the words of a column in different memory banks.
#define PITCH (SIDE + 1)
#define SHARED_WORDS (SIDE * PITCH)

INLINE void body(const Call* call, LOCAL u64* tile) {
    u64 across = (COLUMNS + SIDE - 1) / SIDE, down = (ROWS + SIDE - 1) / SIDE;
    u64 strip = divide(call, GROUP, across), plane = divide(call, strip, down);
    u64 top = (strip - plane * down) * SIDE, left = (GROUP - strip * across) * SIDE;
    int near = THREAD % SIDE;

    UNROLL for (int pass = 0; pass < SIDE * SIDE / THREADS; pass++) {
        int far = THREAD / SIDE + pass * (THREADS / SIDE);
        if (top + near >= ROWS || left + far >= COLUMNS) continue;
        i64 at = place(call, 0, CROSSING, plane) + place(call, 1, CROSSING, top + near);
        tile[near * PITCH + far] = load(call, CROSSING, at + place(call, 2, CROSSING, left + far));
    }
    BARRIER();
    UNROLL for (int pass = 0; pass < SIDE * SIDE / THREADS; pass++) {
        int far = THREAD / SIDE + pass * (THREADS / SIDE);
        u64 slots[SLOTS], row = top + far, column = left + near;
        if (row >= ROWS || column >= COLUMNS) continue;
        load_slots(call, slots, plane, row, column);
        slots[CROSSING] = tile[far * PITCH + near];
        i64 at = place(call, 0, 0, plane) + place(call, 1, 0, row) + place(call, 2, 0, column);
        store(call, 0, at, run_program(call, slots));
    }
}
