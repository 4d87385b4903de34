// A group computes one square of a product. Slabs of both factors pass through local memory, and
// each thread keeps 4 by 4 sums.

#define SIDE 64
#define DEPTH 16
#define PITCH (SIDE + 1)
#undef SHARED_WORDS
#define SHARED_WORDS (2 * DEPTH * PITCH * sizeof(real) / 8)
// So many terms are added before their sum joins the total.
#define BLOCK 256
#define EACH_SUM UNROLL for (int sum = 0; sum < 16; sum++)

// A thread's rows and columns lie 16 apart, so that its neighbours' are next to them.
#define ROW_OF(sum) (THREAD / 16 + (sum) / 4 * 16)
#define COLUMN_OF(sum) (THREAD % 16 + (sum) % 4 * 16)

// Sets each `line` and `term` of a slab to `value`. Threads follow the factor through memory, which
// runs along its terms or along its lines.
#define FILL_SLAB(slab, along_terms, value)                            \
    UNROLL for (int pass = 0; pass < SIDE * DEPTH / THREADS; pass++) { \
        int index = pass * THREADS + THREAD;                           \
        int line = along_terms ? index / DEPTH : index % SIDE;         \
        int term = along_terms ? index % DEPTH : index / SIDE;         \
        (slab)[term * PITCH + line] = value;                           \
    }

INLINE void add_slabs(LOCAL const real* a, LOCAL const real* b, real* sums) {
    UNROLL for (int term = 0; term < DEPTH; term++) {
        EACH_SUM sums[sum] = fma(a[term * PITCH + ROW_OF(sum)], b[term * PITCH + COLUMN_OF(sum)], sums[sum]);
    }
}

// Adds the slabs that have just been filled, after which so many terms are `done`. All threads call
// this together, and those whose sums all lie outside the output skip the arithmetic.
INLINE void add_in_blocks(LOCAL const real* a, LOCAL const real* b, bool is_inside, u64 done, real* sums,
                          real* totals) {
    BARRIER();
    if (is_inside) add_slabs(a, b, sums);
    if (done % BLOCK == 0) {
        EACH_SUM { totals[sum] += sums[sum]; sums[sum] = 0; }
    }
    BARRIER();
}
