// The element-wise kernel: writes the program's value to operand 0. Each thread handles `TURNS` quads.

#define SHARED_WORDS 1

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 first = GROUP * TURNS * THREADS + THREAD, results[MAX_TURNS][4];
    if (first >= QUADS) return;
    // There is no branch or store between the turns, so the loads of all turns are in flight together.
    UNROLL for (int turn = 0; turn < (int)TURNS; turn++) {
        u64 index = first + turn * THREADS;
        run_on_quad(call, quad_at(call, 0, index < QUADS ? index : first), results[turn]);
    }
    UNROLL for (int turn = 0; turn < (int)TURNS; turn++) {
        u64 index = first + turn * THREADS;
        if (index < QUADS) store_quad(call, 0, quad_at(call, 0, index), results[turn]);
    }
}
