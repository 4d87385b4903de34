// `SPAN` threads work together on one item. They are neighbours if they read `ALONG` memory, and
// otherwise the threads of neighbouring items are.

#define TEAMS (THREADS / (int)SPAN)
#define TEAM (ALONG ? THREAD / (int)SPAN : THREAD % TEAMS)
#define MEMBER (ALONG ? THREAD % (int)SPAN : THREAD / TEAMS)
// The distance between the threads of two members.
#define MEMBER_PITCH (ALONG ? 1 : TEAMS)

#define SHARED_WORDS THREADS

// The value of the member whose number differs from this one's in the bit `gap`. All threads of the
// group call this together. Unless it `is_wide`, a value has 32 bits.
INLINE u64 from_partner(const Call* call, LOCAL u64* shared, int gap, u64 value, bool is_wide) {
    int distance = gap * MEMBER_PITCH;
#if WARP > 1
    if (distance < WARP) {
        u64 high = is_wide ? FROM_NEIGHBOUR((u32)(value >> 32), distance) : 0;
        return high << 32 | FROM_NEIGHBOUR((u32)value, distance);
    }
#endif
    BARRIER();
    shared[THREAD] = value;
    BARRIER();
    return shared[THREAD ^ distance];
}
