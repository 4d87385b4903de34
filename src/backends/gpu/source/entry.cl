// The entry point of every kernel. If the words are too many for one argument, the last buffer holds them.

typedef struct {
    MORE_FIELDS
    u64 words[WORDS];
} Arguments;

#ifdef LOADS_AHEAD
KERNEL_THAT_LOADS_AHEAD
#else
KERNEL
#endif
run(PARAMETERS MORE_PARAMETERS BY_VALUE Arguments arguments) {
    SHARED u64 shared[SHARED_WORDS];
#ifdef WORDS_IN_MEMORY
    Call call = {(Words)LAST_BUFFER, {BUFFER_LIST}};
#else
    Call call = {arguments.words, {BUFFER_LIST}};
#endif
#if MEMBERS > 0
    int next = member_of(&call) * EACH_MEMBER;
    UNROLL for (int operand = 0; operand < BUFFERS; operand++) {
        if (!((VARYING >> operand) & 1)) continue;
        call.buffers[operand] = MORE_BUFFER(next);
        next++;
    }
#endif
    body(&call, shared);
}
