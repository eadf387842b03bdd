// y = formula(activation(sums + bias)), with y and each operand seen as [rows, channels].
// BY_RELU and its like are the numbers of the activations. OPERANDS(X) lists X(name, type, access),
// and LINES compute RESULT from them and `sum`.

// `at` is an offset, the steps between rows and between channels, and the channel up to which
// whole vectors may be accessed.
#define PARAMETER(name, type, access) global const STORED_##access(type)* name##_data, int4 name##_at,
#define ARGUMENT(name, type, access) name##_data, name##_at,
#define STORED_PLAIN(type) type
#define STORED_HALF(type) half
#define ONE_PLAIN(address) (*(address))
#define ONE_HALF(address) vload_half(0, address)
#define WHOLE_PLAIN(type, address) (*(global const WIDE(type)*)(address))
#define WHOLE_HALF(type, address) WIDE(vload_half)(0, address)
#define FETCH(name, type, access)                                                              \
    WIDE(type) name;                                                                           \
    {                                                                                          \
        const int at = name##_at.s0 + row * name##_at.s1 + column * name##_at.s2;              \
        if (is_usual || column + LANES <= name##_at.s3) {                                      \
            name = WHOLE_##access(type, name##_data + at);                                     \
        } else if (!name##_at.s2) {                                                            \
            name = (WIDE(type))(ONE_##access(name##_data + at));                               \
        } else {                                                                               \
            type lanes[LANES];                                                                 \
            EACH_LANE(i)                                                                       \
                lanes[i] = ONE_##access(name##_data + at + min(i, end - column - 1) * name##_at.s2); \
            name = FROM_LANES(lanes);                                                          \
        }                                                                                      \
    }

#ifdef HALF_OUTPUT
#define Y half
#define PUT_ONE(address, value) vstore_half(value, 0, address)
#define PUT_WHOLE(address, value) WIDE(vstore_half)(value, 0, address)
#else
#define Y OUTPUT
#define PUT_ONE(address, value) (*(address) = (value))
#define PUT_WHOLE(address, value) (*(global WIDE(OUTPUT)*)(address) = (value))
#endif

// options: whether there is a bias, the activation, and whether this is the usual case: all rows are
// whole vectors, and the activation is a clamp.
#define EPILOGUE global Y* y, int4 y_at, PARAMETER(bias, TYPE, PLAIN) PARAMETER(slopes, TYPE, PLAIN) \
    OPERANDS(PARAMETER) SCALARS(SCALAR_PARAMETER) int4 options, T alpha
#define EPILOGUE_ARGUMENTS y, y_at, ARGUMENT(bias, TYPE, PLAIN) ARGUMENT(slopes, TYPE, PLAIN) \
    OPERANDS(ARGUMENT) SCALARS(SCALAR_ARGUMENT) options, alpha

// Here and below, the channels end at `end`.
INLINE V bias_for(int column, int end, EPILOGUE) {
    if (!options.s0 || column >= end) return (V)((T)-0.0f);  // +0 would lose the sign of a -0
    const int row = 0;
    const bool is_usual = false;
    FETCH(bias, TYPE, PLAIN)
    return bias;
}

INLINE void store_biased(V sum, int row, int column, int end, bool is_usual, EPILOGUE) {
#pragma OPENCL FP_CONTRACT OFF
#ifdef BY_LINEAR
    if (is_usual || options.s1 <= BY_RELU6) {
        const T low = options.s1 == BY_LINEAR ? -INFINITY : 0;
        sum = CLAMPED(sum, low, (T)(options.s1 == BY_RELU6 ? 6 : INFINITY));
    } else if (options.s1 == BY_PRELU) {
        FETCH(slopes, TYPE, PLAIN)
        sum = SLOPED(sum, slopes);
    } else if (options.s1 == BY_LEAKYRELU) {
        sum = SLOPED(sum, alpha);
    } else if (options.s1 == BY_ELU) {
        sum = ELU(sum);
    } else {
        sum = SIGMOID(sum);
    }
#endif
    OPERANDS(FETCH)
    LINES
    y += row * y_at.s1 + column;
    if (is_usual || column + LANES <= y_at.s3) {
        PUT_WHOLE(y, RESULT);
    } else {
        OUTPUT lanes[LANES];
        TO_LANES(RESULT, lanes);
        EACH_LANE(i) if (column + i < end) PUT_ONE(y + i, lanes[i]);
    }
}

INLINE void store_one(V sum, int row, int column, int end, EPILOGUE) {
    sum += bias_for(column, end, EPILOGUE_ARGUMENTS);
    if (column < end) store_biased(sum, row, column, end, false, EPILOGUE_ARGUMENTS);
}

#ifdef VECTORS
// A work-item's rows and columns lie in runs of 4, which are a work-group's width apart.
#ifdef SIDE
#define ROW_OFFSET(r) ((r) / 4 * 4 * SIDE + (r) % 4)
#define COLUMN_OFFSET(v) ((v) * 4 * SIDE)
#else
#define ROW_OFFSET(r) (r)
#define COLUMN_OFFSET(v) ((v) * LANES)
#endif

INLINE void store_tile(V sums[ROWS][VECTORS], int row, int end_row, int column, int end, EPILOGUE) {
    V biases[VECTORS];
    EACH(v, VECTORS) biases[v] = bias_for(column + COLUMN_OFFSET(v), end, EPILOGUE_ARGUMENTS);
#ifdef SHORT_FORMULA
    if (options.s2) {
        EACH(r, ROWS) EACH(v, VECTORS) {
            const int own_row = row + ROW_OFFSET(r), own = column + COLUMN_OFFSET(v);
            if (own_row < end_row && own < end)
                store_biased(sums[r][v] + biases[v], own_row, own, end, true, EPILOGUE_ARGUMENTS);
        }
        return;
    }
#endif
    // Not unrolled, since a formula may be long. The sums move up a row in each turn, because to
    // index them would take them out of their registers.
#pragma unroll 1
    for (int r = 0; r < ROWS && row + ROW_OFFSET(r) < end_row; r++) {
        EACH(v, VECTORS) {
            const int own = column + COLUMN_OFFSET(v);
            const V sum = sums[0][v] + biases[v];
            if (own < end) store_biased(sum, row + ROW_OFFSET(r), own, end, false, EPILOGUE_ARGUMENTS);
            EACH(i, ROWS - 1) sums[i][v] = sums[i + 1][v];
        }
    }
}
#endif
