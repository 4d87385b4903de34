// Each thread copies one element into a page pool of `expr/op/paged.rs`. The axis sets are the tokens, the heads, and
// the elements of a head.

#define SHARED_WORDS 1

enum { POOL, NEW_ROWS, SLOTS };

INLINE void body(const Call* call, LOCAL u64* shared) {
    if (WORKER >= ITEMS) return;
    u64 row = divide(call, WORKER, WIDTH), column = WORKER - row * WIDTH;
    u64 token = divide(call, row, HEADS), head = row - token * HEADS;
    u64 page = load(call, SLOTS, (i64)(2 * token)), slot = load(call, SLOTS, (i64)(2 * token + 1));
    i64 from = place(call, 0, NEW_ROWS, token) + place(call, 1, NEW_ROWS, head) + place(call, 2, NEW_ROWS, column);
    u64 to = (page * HEADS + head) * PAGE * WIDTH + slot * BETWEEN_TOKENS + column * BETWEEN_ELEMENTS;
    store(call, POOL, (i64)to, load(call, NEW_ROWS, from));
}
