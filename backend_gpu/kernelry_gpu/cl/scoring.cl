// What the attention kernels share. Both take the keys a block at a time, and keep for each query
// its top score so far, and the sums of its weights and of its weighted values, relative to that.
// The lanes of a V are consecutive queries.

#ifdef HALF_STORAGE
#define E half
#define ELEMENT(address, i) vload_half(i, address)
#define PUT(address, i, value) vstore_half(value, i, address)
#else
#define E T
#define ELEMENT(address, i) ((address)[i])
#define PUT(address, i, value) ((address)[i] = (value))
#endif

enum { NO_MASK, BOOLEAN_MASK, ADDED_MASK };
enum { NEVER, IF_MASKED, IF_NAN };

// Each `at` is the steps between batches, heads and rows, and an offset. The mask's last is its
// step between keys.
// sizes: heads, heads for each of the keys', queries, keys, depth, the values' depth, the mask's
// offset, and whether keys and values are aligned to 4 elements.
// options: the mask's kind, has lengths, has sinks, causal, window, which rows are zeros.
#define ATTENTION global const E* query, int4 query_at, global const E* key, int4 key_at, \
    global const E* value, int4 value_at, global E* y, int4 y_at, global const uchar* mask, \
    int4 mask_at, global const LENGTH* lengths, global const E* sinks, int8 sizes, int8 options, \
    T scale, T softcap

typedef struct {
    // The first query, the key that it lines up with, and the keys that any of the queries sees.
    int query, position, first, last;
    int head, mask;
    bool has_keys;
} Queries;

// Points each tensor at its head, and describes `count` of its queries.
#define START(own, block, count)                                                            \
    Queries own;                                                                            \
    {                                                                                       \
        const uint id = (block), in_head = (sizes.s2 - 1) / (count) + 1;                    \
        const int head = id / in_head % sizes.s0, batch = id / in_head / sizes.s0;          \
        query += query_at.s3 + batch * query_at.s0 + head * query_at.s1;                    \
        key += key_at.s3 + batch * key_at.s0 + head / sizes.s1 * key_at.s1;                 \
        value += value_at.s3 + batch * value_at.s0 + head / sizes.s1 * value_at.s1;         \
        y += y_at.s3 + batch * y_at.s0 + head * y_at.s1;                                    \
        const int length = options.s1 ? convert_int_sat(lengths[batch]) : sizes.s3;         \
        own.query = id % in_head * (count);                                                 \
        own.position = own.query - sizes.s2 + max(length, 0);                               \
        own.first = options.s4 ? max(sub_sat(own.position, options.s4 - 1), 0) : 0;         \
        own.last = min(length, sizes.s3);                                                   \
        own.has_keys = own.last > 0;                                                        \
        if (options.s3) own.last = min(own.last, add_sat(own.position, count));             \
        own.head = head;                                                                    \
        own.mask = sizes.s6 + batch * mask_at.s0 + head * mask_at.s1;                       \
    }

#define SCORING global const uchar* mask, int4 mask_at, int8 sizes, int8 options, T scale, T softcap
#define SCORING_ARGUMENTS mask, mask_at, sizes, options, scale, softcap

INLINE T mask_element(int at, SCORING) {
    return options.s0 == ADDED_MASK ? ELEMENT((global const E*)mask, at) : mask[at] ? 0 : -INFINITY;
}

// For the queries from `row` on and the key `k`. `remains` becomes 1 where that key counts.
INLINE V scored(V dot, Queries own, int row, int k, V* remains, SCORING) {
    const V hidden = (V)(-INFINITY);
    if (k >= own.last) return hidden;
    V score = softcap != 0 ? tanh(dot * (scale / softcap)) * softcap : dot * scale;
    V counts = (V)(1), seen = (V)(1);
    const int ahead = sub_sat(k - own.position, row);
    if (options.s3) counts = (V)((T)ahead) <= lane_numbers() ? counts : (V)(0);
    if (options.s4) counts = (V)((T)add_sat(ahead, options.s4)) > lane_numbers() ? counts : (V)(0);
    if (options.s0) {
        const int at = own.mask + k * mask_at.s3;
        V added = (V)(mask_element(at, SCORING_ARGUMENTS));
        if (mask_at.s2) {
            T lanes[LANES];
            EACH_LANE(i) {
                const int query = min(own.query + row + i, sizes.s2 - 1);
                lanes[i] = mask_element(at + query * mask_at.s2, SCORING_ARGUMENTS);
            }
            added = FROM_LANES(lanes);
        }
        seen = added == hidden ? (V)(0) : seen;
        if (options.s0 == BOOLEAN_MASK) counts *= seen;
        score += added;
    }
    *remains = counts * seen != (V)(0) ? (V)(1) : *remains;
    return counts != (V)(0) ? score : hidden;
}

// What to subtract from the scores: while all are hidden, the top would make NaN of them.
#define BASE(top) ((top) == (V)(-INFINITY) ? (V)(0) : (top))

INLINE bool is_zero_row(T total, bool remains, Queries own, int8 options) {
    return !own.has_keys || (options.s5 == IF_MASKED ? !remains : options.s5 == IF_NAN && !(total > 0));
}
