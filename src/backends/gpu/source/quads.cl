// A quad is four consecutive elements along set 2, which has a single axis. It is loaded or stored as one vector if the
// operand's bit is set in `VECTORS`.

typedef struct ALIGNED(4) { u8 lanes[4]; } Quad8;
typedef struct ALIGNED(8) { u16 lanes[4]; } Quad16;
typedef struct ALIGNED(16) { u32 lanes[4]; } Quad32;
typedef struct ALIGNED(16) { u64 lanes[4]; } Quad64;

// OpenCL C reserves the name `quad`.
typedef struct {
    u64 outer, row, column;
    // The number of elements, which may be less than four at the end of a row.
    int count;
} Quad;

// `index` counts the quads of set 1 and set 2 in row-major order.
INLINE Quad quad_at(const Call* call, u64 outer, u64 index) {
    u64 per_row = (COLUMNS + 3) / 4, row = (RANKS >> 8) & 0xff ? divide(call, index, per_row) : 0;
    u64 column = 4 * (index - row * per_row);
    Quad four = {outer, row, column, IS_RAGGED && COLUMNS - column < 4 ? (int)(COLUMNS - column) : 4};
    return four;
}

INLINE i64 place_row(const Call* call, int operand, Quad four) {
    return place(call, 0, operand, four.outer) + place(call, 1, operand, four.row);
}

INLINE i64 place_lane(const Call* call, int operand, Quad four, int lane) {
    return place_row(call, operand, four) + place(call, 2, operand, four.column + lane);
}

// A general kernel uses no vector accesses, which would multiply its code size and compile time.
#define IS_VECTOR(operand) (IS_SPECIALISED && ((VECTORS >> (operand)) & 1) && four.count == 4)
#define VECTOR(Type) \
    ((GLOBAL Type*)call->buffers[operand] + ((OFFSET(operand) + place_row(call, operand, four)) >> 2))[four.column / 4]
#define BY_SIZE(move)                  \
    switch (size_of(DTYPE(operand))) { \
    case 1: move(Quad8) break;         \
    case 2: move(Quad16) break;        \
    case 4: move(Quad32) break;        \
    default: move(Quad64)              \
    }
#define EACH_LANE UNROLL for (int lane = 0; lane < 4; lane++)
#define READ(Type) \
    { Type all = VECTOR(Type); EACH_LANE values[lane] = widen(DTYPE(operand), all.lanes[lane]); }
#define WRITE(Type) \
    { Type all; EACH_LANE all.lanes[lane] = narrow(DTYPE(operand), values[lane]); VECTOR(Type) = all; }

INLINE void load_quad(const Call* call, int operand, Quad four, u64* values) {
    if (IS_VECTOR(operand)) {
        BY_SIZE(READ)
        return;
    }
    EACH_LANE {
        bool is_inside = lane < four.count;
        values[lane] = is_inside ? load(call, operand, place_lane(call, operand, four, lane)) : 0;
    }
}

INLINE void store_quad(const Call* call, int operand, Quad four, const u64* values) {
    if (IS_VECTOR(operand)) {
        BY_SIZE(WRITE)
        return;
    }
    EACH_LANE {
        if (lane < four.count) store(call, operand, place_lane(call, operand, four, lane), values[lane]);
    }
}
