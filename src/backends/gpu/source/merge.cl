// One pass of a stable merge sort over rows of entries, which produces sorted runs of length `RUN`. Each thread finds
// the destination of its own entry by counting the entries that sort before it.

#define SHARED_WORDS 1

enum { TO, FROM };

INLINE void body(const Call* call, LOCAL u64* shared) {
    if (WORKER >= ITEMS) return;
    u64 row = divide(call, WORKER, LENGTH) * LENGTH;
    u64 start = row + ((WORKER - row) & ~(RUN - 1)), middle = start + RUN / 2;
    u64 end = start + RUN < row + LENGTH ? start + RUN : row + LENGTH;
    u64 key = load(call, FROM, 2 * WORKER), to = start;

    if (IS_FIRST) {
        for (u64 other = start; other < end; other++) {
            u64 other_key = load(call, FROM, 2 * other);
            to += other_key < key || (other_key == key && other < WORKER);
        }
    } else {
        // Both halves are sorted, so a binary search counts the entries of the other half that sort before this entry.
        bool is_early = WORKER < middle;
        u64 first = is_early ? middle : start, low = first, high = is_early ? end : middle;
        while (low < high) {
            u64 other = low + (high - low) / 2, other_key = load(call, FROM, 2 * other);
            if (other_key < key || (other_key == key && !is_early)) low = other + 1;
            else high = other;
        }
        to += low - first + WORKER - (is_early ? start : middle);
    }
    store(call, TO, 2 * to, key);
    store(call, TO, 2 * to + 1, load(call, FROM, 2 * WORKER + 1));
}
