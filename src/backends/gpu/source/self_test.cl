// The table from `self_test.rs` has one column for each thread. Each failed check sets a bit in the first row.

typedef struct {
    u64 words[1];
} Arguments;

KERNEL run(GLOBAL u8* buffer, BY_VALUE Arguments arguments) {
    GLOBAL u32* table = (GLOBAL u32*)buffer;
    u32 x = table[THREADS + THREAD], y = table[2 * THREADS + THREAD];
    u32 failures = arguments.words[0] != (u64)0x0123456789abcdef;
#if WARP > 1
    for (int distance = 1; distance < WARP; distance *= 2) {
        if (FROM_NEIGHBOUR(x, distance) != table[THREADS + (THREAD ^ distance)]) failures |= 2;
    }
#endif
    u32 results[5] = {
        to_f16(as_float(x)), to_bf16(as_float(x)), as_uint(from_f16((u16)y)), (u32)add_bytes(THREAD, x, y), mul_hi(x, y),
    };
    for (int check = 0; check < 5; check++) {
        if (results[check] != table[(3 + check) * THREADS + THREAD]) failures |= 4 << check;
    }
    table[THREAD] = failures;
}
