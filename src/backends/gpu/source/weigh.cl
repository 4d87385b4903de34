// The softmax between attention's GEMMs. Each team handles one row of a piece of the scores. A piece has several
// planes, one for each batch item and key head. The rows of a plane are ordered by query, and then by the heads that
// share the key head.
//
// The forward pass writes the exponentials, which are divided by their sum later. The backward pass writes the
// attention weights and the gradient of the scores.

// The scratch buffers take the operand slots that this kernel does not otherwise use.
enum { WEIGHTS = OUTPUT, SCORE_GRADS = OF_VALUES, PRODUCTS = QUERIES, UPSTREAM_PRODUCTS = KEYS };

INLINE void body(const Call* call, LOCAL u64* shared) {
    u64 item = GROUP * TEAMS + TEAM, piece_plane = divide(call, item, PIECE_ROWS);
    u64 row = FIRST_ROW + item - piece_plane * PIECE_ROWS, query = divide(call, row, SHARING);
    Head head = head_at(call, (FIRST_PLANE + piece_plane) * SHARING + row - query * SHARING);
    u64 keys = piece_plane < PIECE_PLANES ? PIECE_KEYS : 0;
    i64 start = (i64)(item * SCORE_PITCH);
#define EACH_KEY UNROLL_SOME for (u64 key = MEMBER; key < keys; key += SPAN)
#define SCORE scored(call, head, query, key, R(real)(load(call, PRODUCTS, start + key)))

#if STAGE == Results
    real greatest = NOTHING, total = 0;
    EACH_KEY greatest = fmax(greatest, SCORE);
    greatest = over_row(call, shared, greatest, false);
    EACH_KEY {
        real exponential = exp(SCORE - (greatest > NOTHING ? greatest : C(0.0)));
        total += exponential;
        store(call, WEIGHTS, start + key, R(value)(dropped(call, head, query, key, exponential)));
    }
    total = over_row(call, shared, total, true);
    if (MEMBER == 0 && keys > 0) keep(call, head, query, greatest, total);
#else
    EACH_KEY {
        real weight = SCORE, grad = R(real)(load(call, UPSTREAM_PRODUCTS, start + key));
        through_softmax(call, head, query, key, &weight, &grad);
        store(call, WEIGHTS, start + key, R(value)(weight));
        store(call, SCORE_GRADS, start + key, R(value)(grad));
    }
#endif
}
