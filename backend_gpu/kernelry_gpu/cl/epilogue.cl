// y = activation(sums + bias + residual), for one work-item's ROWS by VECTORS sums.
// BY_RELU and its like are the numbers of the activations.

// options: has a bias, has a residual, the activation, rows may be accessed in whole vectors.
#define EPILOGUE global T* y, global const T* bias, global const T* slopes, \
    global const T* residual, int y_pitch, int columns, int4 options, T alpha
#define EPILOGUE_ARGUMENTS y, bias, slopes, residual, y_pitch, columns, options, alpha

// A work-item's rows and columns lie in runs of 4, which are a work-group's width apart.
#ifdef SIDE
#define ROW_OFFSET(r) ((r) / 4 * 4 * SIDE + (r) % 4)
#define COLUMN_OFFSET(v) ((v) * 4 * SIDE)
#else
#define ROW_OFFSET(r) (r)
#define COLUMN_OFFSET(v) ((v) * LANES)
#endif

#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

// `count` is LANES where the address is aligned, and otherwise how many lanes exist, negated.
INLINE V read_lanes(global const T* address, int count) {
    if (count > 0) return READ(address);
    T lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < -count ? address[i] : 0;
    return FROM_LANES(lanes);
}

INLINE void write_lanes(global T* address, int count, V value) {
    if (count > 0) {
        WRITE(address, value);
        return;
    }
    T lanes[LANES];
    TO_LANES(value, lanes);
    for (int i = 0; i < -count; i++) address[i] = lanes[i];
}

#ifndef MAXIMUM
// The usual case, unrolled so that the sums never leave their registers.
INLINE void finish_clamped(V sums[ROWS][VECTORS], int row, int rows, int column, EPILOGUE) {
    const T low = options.s2 == BY_LINEAR ? -INFINITY : 0;
    const T high = options.s2 == BY_RELU6 ? 6 : INFINITY;
    EACH(v, VECTORS) {
        const int c = column + COLUMN_OFFSET(v);
        if (c < columns) {
            const V shift = options.s0 ? READ(bias + c) : (V)(0);
            EACH(r, ROWS) {
                if (row + ROW_OFFSET(r) < rows) {
                    const int at = (row + ROW_OFFSET(r)) * y_pitch + c;
                    V value = sums[r][v] + shift;
                    if (options.s1) value += READ(residual + at);
                    WRITE(y + at, CLAMPED(value, low, high));
                }
            }
        }
    }
}
#endif

INLINE void store_with_epilogue(V sums[ROWS][VECTORS], int row, int rows, int column, EPILOGUE) {
#ifndef MAXIMUM
    if (options.s3 && (options.s2 == BY_LINEAR || options.s2 == BY_RELU || options.s2 == BY_RELU6)) {
        finish_clamped(sums, row, rows, column, EPILOGUE_ARGUMENTS);
        return;
    }
#endif
    // A copy for the loop to index, which would otherwise force the sums into memory.
    V spilled[ROWS * VECTORS];
    EACH(r, ROWS) EACH(v, VECTORS) spilled[r * VECTORS + v] = sums[r][v];
#pragma unroll 1
    for (int i = 0; i < ROWS * VECTORS; i++) {
        const int r = row + ROW_OFFSET(i / VECTORS), c = column + COLUMN_OFFSET(i % VECTORS);
        if (r >= rows || c >= columns) continue;
        const int at = r * y_pitch + c, count = options.s3 ? LANES : -min(LANES, columns - c);
        V value = spilled[i];
#if !defined(MAXIMUM) && !defined(AVERAGE)
        if (options.s0) value += read_lanes(bias + c, count);
        if (options.s1) value += read_lanes(residual + at, count);
        switch (options.s2) {
            case BY_RELU: value = AT_LEAST(value, 0); break;
            case BY_RELU6: value = CLAMPED(value, 0, 6); break;
            case BY_LEAKYRELU: value = SLOPED(value, alpha); break;
            case BY_PRELU: value = SLOPED(value, read_lanes(slopes + c, count)); break;
            case BY_ELU: value = ELU(value); break;
            case BY_SIGMOID: value = SIGMOID(value); break;
        }
#endif
        write_lanes(y + at, count, value);
    }
}
