// Attention for GPUs. A work-group takes QUERIES queries, and GROUP keys at a time. For each block
// of keys a work-item has three roles in turn:
//   it scores one key against all the queries;
//   in a team for each query, it turns scores into weights;
//   for 4 columns, it adds up a slice of the weighted values for all the queries.

#define TEAM (GROUP / QUERIES)
typedef JOIN(TYPE, 4) Quad;

INLINE Quad quad_at(global const E* row, int d, int depth, bool is_aligned) {
#ifndef HALF_STORAGE
    if (is_aligned && d + 4 <= depth) return *(global const Quad*)(row + d);
#endif
    T lanes[4];
    EACH(i, 4) lanes[i] = d + i < depth ? ELEMENT(row, d + i) : 0;
    return vload4(0, lanes);
}

// `across` quads of columns lie side by side in a work-group, and `blocks` of those in a row.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void attention_local(ATTENTION, int across, int blocks) {
    local Quad queries[QUERIES][DEPTH / 4], parts[GROUP];
    local T weights[QUERIES][GROUP], memory[GROUP], factors[QUERIES];
    local uint remaining;
    START(own, GROUP_ID / blocks, QUERIES)
    const int id = get_local_id(0), depth = sizes.s4, value_depth = sizes.s5;
    const int row = id / TEAM, member = id % TEAM, slice = id / across, slices = GROUP / across;
    const int column = (GROUP_ID % blocks * across + id % across) * 4;

    for (int d = member; d < (depth + 3) / 4; d += TEAM) {
        global const E* line = query + min(own.query + row, sizes.s2 - 1) * query_at.s2;
        queries[row][d] = quad_at(line, 4 * d, depth, false);
    }
    if (id == 0) remaining = 0;
    T top = options.s2 ? ELEMENT(sinks, own.head) : -INFINITY, total = options.s2 && member == 0;
    uint remains = 0;
    Quad sums[QUERIES];
    EACH(r, QUERIES) sums[r] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int k = own.first; k < own.last; k += GROUP) {
        T dots[QUERIES];
        EACH(r, QUERIES) dots[r] = 0;
        global const E* line = key + min(k + id, own.last - 1) * key_at.s2;
        for (int d = 0; d < (depth + 3) / 4; d++) {
            const Quad part = quad_at(line, 4 * d, depth, sizes.s7);
            EACH(r, QUERIES) {
                const Quad q = queries[r][d];
                dots[r] = dots[r] + q.s0 * part.s0 + q.s1 * part.s1 + q.s2 * part.s2 + q.s3 * part.s3;
            }
        }
        EACH(r, QUERIES) weights[r][id] = dots[r];
#pragma unroll 1
        for (int r = 0; r < QUERIES; r++) {
            T counts = 0;
            weights[r][id] = scored(weights[r][id], own, r, k + id, &counts, SCORING_ARGUMENTS);
            remains |= (uint)counts << r;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        const T earlier = top;
        for (int j = member; j < GROUP; j += TEAM) top = LARGER(top, weights[row][j]);
        ACROSS_TEAM(LARGER, top, memory, TEAM, 1)
        const T factor = exp(earlier - BASE(top));
        T added = 0;
        for (int j = member; j < GROUP; j += TEAM)
            added += weights[row][j] = exp(weights[row][j] - BASE(top));
        total = total * factor + added;
        if (member == 0) factors[row] = factor;
        barrier(CLK_LOCAL_MEM_FENCE);

        EACH(r, QUERIES) sums[r] *= factors[r];
        for (int j = slice; j < min(GROUP, own.last - k); j += slices) {
            const Quad part = quad_at(value + (k + j) * value_at.s2, column, value_depth, sizes.s7);
            EACH(r, QUERIES) sums[r] += weights[r][j] * part;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    ACROSS_TEAM(SUMMED, total, memory, TEAM, 1)
    if (member == 0) factors[row] = total;
    atomic_or(&remaining, remains);
#pragma unroll 1
    for (int r = 0; r < QUERIES; r++) {
        parts[id] = sums[0];
        EACH(i, QUERIES - 1) sums[i] = sums[i + 1];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (slice == 0 && own.query + r < sizes.s2) {
            Quad sum = 0;
            for (int s = 0; s < slices; s++) sum += parts[s * across + id];
            const bool is_zero = is_zero_row(factors[r], (remaining >> r) & 1, own, options);
            T lanes[4];
            vstore4(is_zero ? (Quad)(0) : sum / factors[r], 0, lanes);
            global E* line = y + (own.query + r) * y_at.s2;
            EACH(i, 4) if (column + i < value_depth) PUT(line, column + i, lanes[i]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
