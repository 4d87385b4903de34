// Scatters rows by index. Each move of a row is an entry, and the entries are sorted by target row. The threads of the
// first move to a row perform all the moves to that row, in order. So no two threads write the same element, and the
// result is deterministic.

#define SHARED_WORDS 1

enum { OUTPUT, SOURCE, ENTRIES, SOURCE_INDEX };

INLINE void body(const Call* call, LOCAL u64* shared) {
    if (WORKER >= MOVES * WIDTH) return;
    u64 move = divide(call, WORKER, WIDTH), column = WORKER - move * WIDTH;
    u64 to = load(call, ENTRIES, 2 * move);
    if (to == NONE || (move > 0 && load(call, ENTRIES, 2 * move - 2) == to)) return;

    i64 at = place(call, 0, OUTPUT, to) + place(call, 1, OUTPUT, column);
    u64 total = load(call, OUTPUT, at);
    for (; move < MOVES && load(call, ENTRIES, 2 * move) == to; move++) {
        u64 from = load(call, ENTRIES, 2 * move + 1);
        if (OPERANDS > SOURCE_INDEX) {
            u64 index = load(call, SOURCE_INDEX, place(call, 0, SOURCE_INDEX, from));
            from = resolve(BOUNDS, DTYPE(SOURCE_INDEX), index, SOURCE_ROWS);
        }
        if (from == NONE) continue;
        u64 value = load(call, SOURCE, place(call, 0, SOURCE, from) + place(call, 1, SOURCE, column));
        total = ACCUMULATES ? apply(OP_Add, DTYPE(OUTPUT), total, value, 0, 0) : value;
    }
    store(call, OUTPUT, at, total);
}
