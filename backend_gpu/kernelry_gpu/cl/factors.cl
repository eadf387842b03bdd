// The factors of a product, decoded from how they are stored. Row k of the weights is:
//   PLAIN_WEIGHTS, HALF_WEIGHTS, BFLOAT_WEIGHTS    a float for each column
//   BYTE_WEIGHTS    a level for each column, less that column's zero point; x holds levels too
//   BLOCK_WEIGHTS   one of four levels of BITS in a word, with a scale and a zero for each block

#ifdef BYTE_WEIGHTS
typedef uchar X;
typedef uchar Table;
#else
typedef T X;
typedef T Table;
#endif

// layout: the pitch of the weights and of their tables, the step from one matrix to the next, and
// the logarithm of a block's words.
// levels: for x and then for the weights, what makes a level unsigned, and whether it has a zero.
#define FACTORS global const X* x, global const uchar* x_zero, global const WEIGHT* weights, \
    global const Table* scales, global const Table* zeros, int4 layout, int4 levels
#define FACTOR_ARGUMENTS x, x_zero, weights, scales, zeros, layout, levels

#ifdef BYTE_WEIGHTS
#define CENTRE (levels.s1 ? *x_zero ^ levels.s0 : levels.s0)
#define INPUT(level, centre) ((T)(((level) ^ levels.s0) - (centre)))
#define INPUTS(address, centre) \
    ((CONVERT(uint, *(global const WIDE(uchar)*)(address)) ^ (uint)levels.s0) - (uint)(centre))
#else
#define CENTRE 0
#define INPUT(value, centre) (value)
#define INPUTS(address, centre) READ(address)
#endif

#define STORED(type, address) (*(global const WIDE(type)*)(address))

// `weights` and the tables point at the same column.
INLINE V weight_at(uint k, int column, FACTORS) {
#if defined(PLAIN_WEIGHTS)
    return READ(weights + (int)k * layout.s0 + column);
#elif defined(HALF_WEIGHTS) && LANES == 1
    return vload_half(0, weights + (int)k * layout.s0 + column);
#elif defined(HALF_WEIGHTS)
    return WIDE(vloada_half)(0, weights + (int)k * layout.s0 + column);
#elif defined(BFLOAT_WEIGHTS)
    return REINTERPRETED(float, CONVERT(uint, STORED(ushort, weights + (int)k * layout.s0 + column)) << 16);
#elif defined(BYTE_WEIGHTS)
    const uint flip = levels.s2;
    const V zero = levels.s3 ? CONVERT(uint, STORED(uchar, zeros + column)) : (V)(0);
    return (CONVERT(uint, STORED(uchar, weights + (int)k * layout.s0 + column)) ^ flip) - (zero ^ flip);
#else
    const int word = k / 4, entry = (word >> layout.s3) * layout.s1 + column;
    const WIDE(uint) words = CONVERT(uint, STORED(WEIGHT, weights + word * layout.s0 + column));
    const WIDE(int) level = REINTERPRETED(int, (words >> (k % 4 * BITS)) & ((1u << BITS) - 1));
    const V zero = levels.s3 ? READ(zeros + entry) : (V)(1 << (BITS - 1));
    return (CONVERT(TYPE, level) - zero) * READ(scales + entry);
#endif
}
