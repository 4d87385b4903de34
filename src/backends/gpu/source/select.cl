// Top-k: sorts chunks of rows in local memory, and writes the first `KEPT` entries of each chunk. An entry is a key and
// a position. A work-group handles `CAPACITY / CHUNK` chunks, and a row has `CHUNKS` chunks. Padding entries sort last.

#define SHARED_WORDS (2 * CAPACITY)

enum { CHOSEN, SOURCE };

INLINE void body(const Call* call, LOCAL u64* shared) {
    LOCAL u64* keys = shared;
    LOCAL u64* positions = shared + CAPACITY;
    int width = (int)CHUNK;
    u64 first = GROUP * (CAPACITY / width);
    for (int slot = THREAD; slot < CAPACITY; slot += THREADS) {
        u64 chunk = first + slot / width, row = divide(call, chunk, CHUNKS);
        u64 column = (chunk - row * CHUNKS) * CHUNK + slot % width, key = NONE, position = NONE;
        if (chunk < ITEMS && column < LENGTH && IS_FIRST) {
            u64 value = load(call, SOURCE, place(call, 0, SOURCE, row) + place(call, 1, SOURCE, column));
            key = ~rank_of(DTYPE(SOURCE), value), position = column;
        } else if (chunk < ITEMS && column < LENGTH) {
            key = load(call, SOURCE, 2 * (row * LENGTH + column));
            position = load(call, SOURCE, 2 * (row * LENGTH + column) + 1);
        }
        keys[slot] = key, positions[slot] = position;
    }
    BARRIER();

    // A bitonic sorting network: runs of length `run` alternately ascend and descend, until one run fills its chunk.
    for (int run = 2, gap = 1; run <= width;) {
        for (int pair = THREAD; pair < CAPACITY / 2; pair += THREADS) {
            int low = 2 * pair - (pair & (gap - 1)), high = low + gap;
            u64 key = keys[low], position = positions[low];
            bool is_later = key > keys[high] || (key == keys[high] && position > positions[high]);
            if (is_later == (run == width || !(low & run))) {
                keys[low] = keys[high], positions[low] = positions[high];
                keys[high] = key, positions[high] = position;
            }
        }
        BARRIER();
        gap /= 2;
        if (gap == 0) gap = run, run *= 2;
    }

    for (int slot = THREAD; slot < CAPACITY; slot += THREADS) {
        u64 chunk = first + slot / width, rank = slot % width;
        if (chunk >= ITEMS || rank >= KEPT) continue;
        store(call, CHOSEN, 2 * (chunk * KEPT + rank), keys[slot]);
        store(call, CHOSEN, 2 * (chunk * KEPT + rank) + 1, positions[slot]);
    }
}
