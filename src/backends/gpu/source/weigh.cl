// What attention does between its products, where those are plain GEMMs. A team takes one row of a piece of the scores.
// A piece has some planes, one for each image and key head. Their rows go query by query, and within each through
// the heads that share the plane.
//
// The forward pass writes the exponentials, which are divided by their total later. The backward pass writes the
// weights and the gradient of the scores.

// The scratch takes the places of operands that are not read here.
enum { WEIGHTS = OUTPUT, SLOPES = OF_VALUES, PRODUCTS = QUERIES, UPSTREAM_PRODUCTS = KEYS };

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
        real weight = SCORE, slope = R(real)(load(call, UPSTREAM_PRODUCTS, start + key));
        through_softmax(call, head, query, key, &weight, &slope);
        store(call, WEIGHTS, start + key, R(value)(weight));
        store(call, SLOPES, start + key, R(value)(slope));
    }
#endif
}
