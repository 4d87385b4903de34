// Makes a sort entry, which is a key and a position, for each element of each row of the source.

#define SHARED_WORDS 1

enum { ENTRIES, SOURCE };

INLINE void body(const Call* call, LOCAL u64* shared) {
    if (WORKER >= ITEMS) return;
    u64 row = divide(call, WORKER, LENGTH);
    u64 position = KEEPS_ORDER ? load(call, ENTRIES, 2 * WORKER + 1) : WORKER - row * LENGTH;
    u64 value = load(call, SOURCE, place(call, 0, SOURCE, row) + place(call, 1, SOURCE, position));
    u64 key = ROWS ? resolve(BOUNDS, DTYPE(SOURCE), value, ROWS) : rank_of(DTYPE(SOURCE), value) ^ FLIP;
    store(call, ENTRIES, 2 * WORKER, key);
    store(call, ENTRIES, 2 * WORKER + 1, position);
}
