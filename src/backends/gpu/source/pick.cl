// For the first `WIDTH` sorted entries of each row, writes their positions, or the source's elements at those
// positions.

#define SHARED_WORDS 1

enum { OUTPUT, ENTRIES, SOURCE };

INLINE void body(const Call* call, LOCAL u64* shared) {
    if (WORKER >= ITEMS) return;
    u64 row = divide(call, WORKER, WIDTH), column = WORKER - row * WIDTH;
    u64 value = load(call, ENTRIES, 2 * (row * LENGTH + column) + 1);
    if (OPERANDS > SOURCE) {
        value = load(call, SOURCE, place(call, 0, SOURCE, row) + place(call, 1, SOURCE, value));
    }
    store(call, OUTPUT, place(call, 0, OUTPUT, row) + place(call, 1, OUTPUT, column), value);
}
