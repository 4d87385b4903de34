// Gives `few_queries.cl` access to the strided operands of ordinary attention. A key's location is just its position.

#define KEYS_ARE_ROWS 1

// A query attends to the positions `start..end`.
typedef struct {
    u64 start, end, number;
    Head head;
} Query;

INLINE Query query_at(const Call* call, u64 row) {
    u64 plane = divide(call, row, QUERY_COUNT), number = row - plane * QUERY_COUNT, reach = KEY_COUNT + number + 1;
    u64 end = !IS_CAUSAL ? KEY_COUNT : reach > QUERY_COUNT ? reach - QUERY_COUNT : 0;
    Query query = {0, end, number, head_at(call, plane)};
    return query;
}

INLINE u64 locate(const Call* call, Query query, u64 position) {
    return position;
}

INLINE real query_element(const Call* call, Query query, u64 k) {
    return R(real)(load(call, QUERIES, place_in(call, QUERIES, query.head, query.number, k)));
}

INLINE real key_element(const Call* call, Query query, u64 key, u64 k) {
    return R(real)(load(call, KEYS, place_in(call, KEYS, query.head, key, k)));
}

INLINE real score_of(const Call* call, Query query, u64 key, real product) {
    return scored(call, query.head, query.number, key, product);
}

INLINE real value_element(const Call* call, Query query, u64 key, u64 column) {
    return R(real)(load(call, VALUES, place_in(call, VALUES, query.head, key, column)));
}

INLINE void deliver(const Call* call, Query query, u64 column, real result, real greatest, real total) {
    store(call, OUTPUT, place_in(call, OUTPUT, query.head, query.number, column), R(value)(result));
    if (column == 0) keep(call, query.head, query.number, greatest, total);
}
