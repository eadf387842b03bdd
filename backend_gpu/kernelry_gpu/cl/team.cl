// A team is work-items of one work-group that share a reduction. With several columns side by side,
// neighbouring work-items take neighbouring columns, and a team's members lie that far apart.

// Leaves the team's combined `value` with all of its members. `size` and `apart` are powers of two.
#define ACROSS_TEAM(COMBINE, value, memory, size, apart)            \
    for (int gap = (size) / 2 * (apart); gap >= (apart); gap /= 2) { \
        memory[get_local_id(0)] = value;                            \
        barrier(CLK_LOCAL_MEM_FENCE);                               \
        value = COMBINE(value, memory[get_local_id(0) ^ gap]);      \
        barrier(CLK_LOCAL_MEM_FENCE);                               \
    }

// teams: their size, the columns side by side, all the columns, and the lines.
#if TEAMS
#define TEAM_MEMORY(type) local type memory[TEAMS];
#define BY_TEAM(COMBINE, value) ACROSS_TEAM(COMBINE, value, memory, teams.s0, teams.s1)
#else
#define TEAM_MEMORY(type)
#define BY_TEAM(COMBINE, value)
#endif

typedef struct {
    int line, column, member;
    // An idle work-item must still meet the barriers.
    bool is_idle;
} Seat;

INLINE Seat seat_of(int4 teams) {
    const uint id = get_global_id(0), blocks = (teams.s2 - 1) / teams.s1 + 1;
    const uint block = id / teams.s1 / teams.s0, line = block / blocks;
    const int column = block % blocks * teams.s1 + id % teams.s1;
    const bool is_idle = line >= (uint)teams.s3 || column >= teams.s2;
    const Seat seat = {is_idle ? 0 : line, is_idle ? 0 : column, id / teams.s1 % teams.s0, is_idle};
    return seat;
}

// Combines the lanes of a vector, and leaves that in all of them.
#define ACROSS_LANES(COMBINE, value) {                               \
    T lanes[LANES];                                                  \
    TO_LANES(value, lanes);                                          \
    EACH(i, LANES - 1) lanes[0] = COMBINE(lanes[0], lanes[i + 1]);   \
    value = (V)(lanes[0]);                                           \
}
