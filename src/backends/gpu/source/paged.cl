// Gives `few_queries.cl` access to the page pools of `expr/op/paged.rs`. The axis sets are the tokens, the heads, and
// the elements of a head.

#define NOTHING as_float(0xff800000u)
// A page holds its keys transposed, so reads are coalesced when adjacent threads take adjacent keys.
#define KEYS_ARE_ROWS 0

enum { OUTPUT, SCRATCH, QUERIES, KEYS, VALUES, TABLE, SCALES };

// A query attends to the positions `start..end`. Its pages are listed in the page table, starting at `list`.
typedef struct {
    u64 start, end, token, head, list;
} Query;

INLINE Query query_at(const Call* call, u64 row) {
    u64 token = divide(call, row, HEADS), end = load(call, TABLE, (i64)(2 * token)) + 1;
    Query query = {end > WINDOW ? end - WINDOW : 0, end, token, row - token * HEADS, load(call, TABLE, (i64)(2 * token + 1))};
    return query;
}

// Returns a key's location, as a flat index over the slots of all pages and key heads.
INLINE u64 locate(const Call* call, Query query, u64 position) {
    u64 page = load(call, TABLE, (i64)(query.list + position / PAGE));
    return (page * KEY_HEADS + divide(call, query.head * KEY_HEADS, HEADS)) * PAGE + position % PAGE;
}

// The quantisation scale of a key (`which` = 0) or a value (`which` = 1). Only int8 pools have scales.
INLINE float scale_of(const Call* call, u64 key, int which) {
    if (OPERANDS <= SCALES) return 1.0f;
    return real_f32(load(call, (int)OPERANDS - 1, (i64)((key / PAGE * 2 + which) * PAGE + key % PAGE)));
}

INLINE float pooled(const Call* call, int pool, u64 at) {
    u64 value = load(call, pool, (i64)at);
    return DTYPE(pool) == I8 ? (float)(int)value : real_f32(value);
}

INLINE i64 place_of(const Call* call, int operand, Query query, u64 column) {
    return place(call, 0, operand, query.token) + place(call, 1, operand, query.head) + place(call, 2, operand, column);
}

INLINE float query_element(const Call* call, Query query, u64 k) {
    return real_f32(load(call, QUERIES, place_of(call, QUERIES, query, k)));
}

INLINE float key_element(const Call* call, Query query, u64 key, u64 k) {
    return pooled(call, KEYS, (key / PAGE * WIDTH + k) * PAGE + key % PAGE);
}

INLINE float score_of(const Call* call, Query query, u64 key, float product) {
    return product * (as_float((u32)SCALE) * scale_of(call, key, 0));
}

INLINE float value_element(const Call* call, Query query, u64 key, u64 column) {
    u64 line = (key / PAGE * (VALUE_WIDTH / PAGE) + column / PAGE) * PAGE + key % PAGE;
    return pooled(call, VALUES, line * PAGE + column % PAGE) * scale_of(call, key, 1);
}

INLINE void deliver(const Call* call, Query query, u64 column, float result, float greatest, float total) {
    store(call, OUTPUT, place_of(call, OUTPUT, query, column), value_f32(result));
}
