// The operands of attention, and the arithmetic on a single score. Set `i` is axis `i` of every operand.

enum { OUTPUT, OF_VALUES, KEPT, QUERIES, KEYS, VALUES, MASK, UPSTREAM, DOTS };

#define NOTHING (-(real)as_float(0x7f800000u))
#define OWNS_KEYS (STAGE == OfKeys)

typedef struct {
    u64 image, head, key_head;
} Head;

// `plane` is a flat index over the batch items (`image`) and the query heads.
INLINE Head head_at(const Call* call, u64 plane) {
    u64 image = divide(call, plane, KEY_HEADS * SHARING), number = plane - image * KEY_HEADS * SHARING;
    Head head = {image, number, divide(call, number, SHARING)};
    return head;
}

INLINE i64 place_in(const Call* call, int operand, Head head, u64 row, u64 column) {
    bool is_shared = operand == KEYS || operand == VALUES || (OWNS_KEYS && operand <= OF_VALUES);
    return place(call, 0, operand, head.image) + place(call, 1, operand, is_shared ? head.key_head : head.head)
           + place(call, 2, operand, row) + place(call, 3, operand, column);
}

INLINE real element(const Call* call, int operand, Head head, u64 row, u64 column) {
    u64 rows = operand == KEYS || operand == VALUES ? KEY_COUNT : QUERY_COUNT;
    u64 columns = operand == VALUES || operand == UPSTREAM ? VALUE_WIDTH : WIDTH;
    if (row >= rows || (operand != KEPT && column >= columns)) return 0;
    return R(real)(load(call, operand, place_in(call, operand, head, row, column)));
}

INLINE real scored(const Call* call, Head head, u64 query, u64 key, real product) {
    if (query >= QUERY_COUNT || key >= KEY_COUNT) return NOTHING;
    if (IS_CAUSAL && key + QUERY_COUNT > query + KEY_COUNT) return NOTHING;
    real score = product * R(real)(SCALE);
    if (!HAS_MASK) return score;
    u64 mask = load(call, MASK, place_in(call, MASK, head, query, key));
    if (DTYPE(MASK) == Bool) return mask ? score : NOTHING;
    return R(real)(mask) == NOTHING ? NOTHING : score + R(real)(mask);
}

// The same hash that `DropMask` uses.
INLINE u32 mixed(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

// Returns `value`, or 0 if dropout removes this attention weight.
INLINE real dropped(const Call* call, Head head, u64 query, u64 key, real value) {
    if (!HAS_DROPOUT) return value;
    u32 row = (u32)((head.image * KEY_HEADS * SHARING + head.head) * QUERY_COUNT + query);
    u32 start = mixed(mixed(row + (u32)DROP_SEED) ^ (u32)(DROP_SEED >> 32));
    return mixed((u32)key * 0x9e3779b9u + start) >= (u32)DROP_THRESHOLD ? value : C(0.0);
}

// Stores the softmax statistics that the backward pass needs for a query: its maximum score, and the reciprocal of its
// sum of exponentials.
INLINE void keep(const Call* call, Head head, u64 query, real greatest, real total) {
    store(call, KEPT, place_in(call, KEPT, head, query, 0), R(value)(total == 0 ? C(0.0) : greatest));
    store(call, KEPT, place_in(call, KEPT, head, query, 1), R(value)(total == 0 ? C(0.0) : 1 / total));
}

// The softmax backward pass for one score. Replaces `score` with its attention weight, and replaces `grad`, the
// gradient of that weight, with the gradient of the query-key dot product.
INLINE void through_softmax(const Call* call, Head head, u64 query, u64 key, real* score, real* grad) {
    real weight = exp(*score - element(call, KEPT, head, query, 0)) * element(call, KEPT, head, query, 1);
    weight = *score == NOTHING ? C(0.0) : weight;
    real centred = dropped(call, head, query, key, *grad) - element(call, DOTS, head, query, 0);
    *grad = R(mul_or_zero)(weight, centred) * R(real)(SCALE);
    *score = dropped(call, head, query, key, weight);
}

#ifdef SPAN
// Reduces a value over the threads that share a row: the sum if `adds` is set, and otherwise the maximum.
INLINE real over_row(const Call* call, LOCAL u64* shared, real value, bool adds) {
    UNROLL for (int gap = 1; gap < (int)SPAN; gap *= 2) {
        real other = R(real)(from_partner(call, shared, gap, R(value)(value), sizeof(real) > 4));
        value = adds ? value + other : fmax(value, other);
    }
    return value;
}
#endif
