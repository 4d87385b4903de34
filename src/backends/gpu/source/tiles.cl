// The core of the tiled matrix product. A work-group computes one 64 x 64 output tile. One K block of each
// operand at a time is staged in local memory, and each thread keeps 4 x 4 accumulators.

#define SIDE 64
#define DEPTH 16
#define PITCH (SIDE + 1)
#undef SHARED_WORDS
#define SHARED_WORDS (2 * DEPTH * PITCH * sizeof(real) / 8)
// Blocked summation: the accumulators are added to the totals after this many steps along K.
#define BLOCK 256
#define EACH_SUM UNROLL for (int sum = 0; sum < 16; sum++)

// A thread's rows and columns are 16 apart, so that adjacent threads handle adjacent columns.
#define ROW_OF(sum) (THREAD / 16 + (sum) / 4 * 16)
#define COLUMN_OF(sum) (THREAD % 16 + (sum) % 4 * 16)

// Fills a K block with `value`, an expression in `line` (the row of A or column of B) and `k` (the K index). Threads
// read the operand in its memory order, which is along K if `along_k` is set, and otherwise along the lines.
#define FILL_K_BLOCK(k_block, along_k, value)                          \
    UNROLL for (int pass = 0; pass < SIDE * DEPTH / THREADS; pass++) { \
        int index = pass * THREADS + THREAD;                           \
        int line = along_k ? index / DEPTH : index % SIDE;             \
        int k = along_k ? index % DEPTH : index / SIDE;                \
        (k_block)[k * PITCH + line] = value;                           \
    }

INLINE void add_k_blocks(LOCAL const real* a, LOCAL const real* b, real* sums) {
    UNROLL for (int k = 0; k < DEPTH; k++) {
        EACH_SUM sums[sum] = fma(a[k * PITCH + ROW_OF(sum)], b[k * PITCH + COLUMN_OF(sum)], sums[sum]);
    }
}

// Accumulates the product of the K blocks that were just filled. `done` is the number of steps along K that are then
// complete. All threads must call this together, but a thread whose accumulators are all outside the output skips the
// arithmetic.
INLINE void add_in_blocks(LOCAL const real* a, LOCAL const real* b, bool is_inside, u64 done, real* sums,
                          real* totals) {
    BARRIER();
    if (is_inside) add_k_blocks(a, b, sums);
    if (done % BLOCK == 0) {
        EACH_SUM { totals[sum] += sums[sum]; sums[sum] = 0; }
    }
    BARRIER();
}
