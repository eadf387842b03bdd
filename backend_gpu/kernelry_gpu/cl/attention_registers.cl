// Attention for CPU devices. A work-item takes LANES queries, and KEYS keys at a time.

#define KEYS 8

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void attention_registers(ATTENTION) {
    START(own, get_global_id(0), LANES)
    const int depth = sizes.s4, value_depth = sizes.s5, count = min(LANES, sizes.s2 - own.query);
    V queries[DEPTH], sums[DEPTH];
    for (int i = 0; i < LANES; i++) {
        global const E* row = query + (own.query + min(i, count - 1)) * query_at.s2;
        for (int d = 0; d < depth; d++) ((T*)queries)[d * LANES + i] = ELEMENT(row, d);
    }
    for (int d = 0; d < value_depth; d++) sums[d] = (V)(0);
    V top = (V)(options.s2 ? ELEMENT(sinks, own.head) : -INFINITY);
    V total = (V)((T)options.s2), remains = (V)(0);

    for (int k = own.first; k < own.last; k += KEYS) {
        V weights[KEYS];
        global const E* rows[KEYS];
        EACH(j, KEYS) {
            weights[j] = (V)(0);
            rows[j] = key + min(k + j, own.last - 1) * key_at.s2;
        }
        for (int d = 0; d < depth; d++) EACH(j, KEYS) weights[j] += queries[d] * ELEMENT(rows[j], d);
        const V earlier = top;
        EACH(j, KEYS) {
            weights[j] = scored(weights[j], own, 0, k + j, &remains, SCORING_ARGUMENTS);
            top = LARGER(top, weights[j]);
        }
        const V factor = exp(earlier - BASE(top));
        V added = (V)(0);
        EACH(j, KEYS) {
            weights[j] = exp(weights[j] - BASE(top));
            added += weights[j];
            rows[j] = value + min(k + j, own.last - 1) * value_at.s2;
        }
        total = total * factor + added;
        for (int d = 0; d < value_depth; d++) {
            V sum = (V)(0);
            EACH(j, KEYS) sum += weights[j] * ELEMENT(rows[j], d);
            sums[d] = sums[d] * factor + sum;
        }
    }

    T totals[LANES], remaining[LANES];
    TO_LANES(total, totals);
    TO_LANES(remains, remaining);
    for (int d = 0; d < value_depth; d++) sums[d] /= total;
    for (int i = 0; i < count; i++) {
        const bool is_zero = is_zero_row(totals[i], remaining[i] != 0, own, options);
        global E* row = y + (own.query + i) * y_at.s2;
        for (int d = 0; d < value_depth; d++) PUT(row, d, is_zero ? (T)0 : ((T*)sums)[d * LANES + i]);
    }
}
