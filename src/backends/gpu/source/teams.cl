// A team is `SPAN` threads of a work-group that cooperate on one item. With `ALONG`, an item is contiguous in memory
// and a team's threads are adjacent. Otherwise adjacent threads work on adjacent items.

#define TEAMS (THREADS / (int)SPAN)
#define TEAM (ALONG ? THREAD / (int)SPAN : THREAD % TEAMS)
#define MEMBER (ALONG ? THREAD % (int)SPAN : THREAD / TEAMS)
// The difference in thread index between two consecutive members of a team.
#define MEMBER_PITCH (ALONG ? 1 : TEAMS)

#define SHARED_WORDS THREADS

// A butterfly exchange: returns the value of the team member whose index differs from this member's in the bit `gap`.
// All threads of the work-group must call this together. The value has 32 bits unless `is_wide` is set.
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
