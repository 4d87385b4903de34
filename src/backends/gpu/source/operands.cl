// Addressing, loads and stores for a kernel's operands. `launch.rs` lays out the argument words and defines the
// settings.

#ifdef WORDS_IN_MEMORY
typedef GLOBAL const u64* Words;
#else
typedef const u64* Words;
#endif

typedef struct {
    Words words;
    GLOBAL u8* buffers[BUFFERS];
} Call;

#define DTYPE(operand) ((int)((DTYPES >> 4 * (operand)) & 15))
#define OFFSET(operand) ((i64)call->words[OFFSETS_AT + (operand)])
#define WORKER (GROUP * THREADS + THREAD)

INLINE u64 divide(const Call* call, u64 x, u64 y) {
    return IS_SMALL ? (u64)((u32)x / (u32)y) : x / y;
}

// The axes of a set are stored innermost first. Each axis is its size, followed by each operand's stride.
INLINE Words axes_of(const Call* call, int set) {
    return call->words + ((SETS_AT >> 16 * set) & 0xffff);
}

// The offset of an operand's element from its first element, at a row-major `index` into an axis set. The size of the
// outermost axis is not used, so with a single axis the index may exceed that size.
INLINE i64 place(const Call* call, int set, int operand, u64 index) {
    int rank = (int)((RANKS >> 8 * set) & 0xff);
    i64 distance = 0;
    UNROLL for (int axis = 0; axis < rank; axis++) {
        Words words = axes_of(call, set) + axis * (1 + OPERANDS);
        u64 outer = axis + 1 < rank ? divide(call, index, words[0]) : 0;
        distance += (i64)(index - outer * words[0]) * (i64)words[1 + operand];
        index = outer;
    }
    return distance;
}

INLINE u64 load(const Call* call, int operand, i64 at) {
    int dtype = DTYPE(operand);
    GLOBAL const u8* buffer = call->buffers[operand];
    at += OFFSET(operand);
    if (dtype == COUNTER) return (u64)at;
    switch (size_of(dtype)) {
    case 1: return widen(dtype, buffer[at]);
    case 2: return widen(dtype, ((GLOBAL const u16*)buffer)[at]);
    case 4: return widen(dtype, ((GLOBAL const u32*)buffer)[at]);
    default: return ((GLOBAL const u64*)buffer)[at];
    }
}

INLINE void store(const Call* call, int operand, i64 at, u64 value) {
    GLOBAL u8* buffer = call->buffers[operand];
    u64 bits = narrow(DTYPE(operand), value);
    at += OFFSET(operand);
    switch (size_of(DTYPE(operand))) {
    case 1: buffer[at] = (u8)bits; break;
    case 2: ((GLOBAL u16*)buffer)[at] = (u16)bits; break;
    case 4: ((GLOBAL u32*)buffer)[at] = (u32)bits; break;
    default: ((GLOBAL u64*)buffer)[at] = bits;
    }
}
