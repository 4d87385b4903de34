// Gathers rows by index. Each thread copies one element. Set 0 is the row axis, and set 1 has the axes within a row.

#define SHARED_WORDS 1

enum { OUTPUT, SOURCE, INDEX };

INLINE void body(const Call* call, LOCAL u64* shared) {
    if (WORKER >= ITEMS) return;
    u64 to = divide(call, WORKER, WIDTH), column = WORKER - to * WIDTH;
    u64 from = resolve(BOUNDS, DTYPE(INDEX), load(call, INDEX, place(call, 0, INDEX, to)), ROWS);
    if (from == NONE) return;
    u64 value = load(call, SOURCE, place(call, 0, SOURCE, from) + place(call, 1, SOURCE, column));
    store(call, OUTPUT, place(call, 0, OUTPUT, to) + place(call, 1, OUTPUT, column), value);
}
