// DEPTHWISE convolution, or MAXIMUM or AVERAGE pooling. A work-item computes ROWS adjacent
// pixels, for a run of channel vectors.

kernel void slide(global const T* x, global const T* weights, GEOMETRY, int4 sizes, int2 pitches,
                  T start, EPILOGUE) {
    const int count = sizes.s0, vectors = sizes.s1, run = sizes.s2, multiplier = sizes.s3;
    if (get_global_id(0) >= (size_t)count) return;
    const int id = get_global_id(0);
    const int runs = (vectors - 1) / run + 1, blocks = (result.y - 1) / ROWS + 1;
    const int first = id % runs * run, pixel = id / runs % blocks * ROWS;
    const int line = id / runs / blocks;
    const int top = line % result.x * strides.x - before.x, left = pixel * strides.y - before.y;
    x += line / result.x * image.x * image.y * pitches.s0;

    for (int column = first * LANES; column < (first + run) * LANES; column += LANES) {
        global const T* channel = x + (LANES == 1 ? column / multiplier : column);
        V sums[ROWS][1];
        int cells[ROWS];
        EACH(r, ROWS) {
            sums[r][0] = (V)(start);
            cells[r] = 0;
        }
        for (int i = 0; i < window.x; i++) {
            const int h = top + i * dilations.x;
            for (int j = 0; j < window.y; j++) {
#ifdef DEPTHWISE
                const V weight = READ(weights + (i * window.y + j) * pitches.s1 + column);
#endif
                EACH(r, ROWS) {
                    const int w = left + r * strides.y + j * dilations.y;
                    const bool inside = (uint)h < (uint)image.x && (uint)w < (uint)image.y;
                    V value = (V)(start);
                    if (inside) value = READ(channel + (h * image.y + w) * pitches.s0);
#if defined(DEPTHWISE)
                    sums[r][0] += value * weight;
#elif defined(MAXIMUM)
                    sums[r][0] = LARGER(sums[r][0], value);
#else
                    sums[r][0] += value;
                    cells[r] += inside;
#endif
                }
            }
        }
#ifdef AVERAGE
        EACH(r, ROWS) sums[r][0] /= (T)cells[r];
#endif
        store_with_epilogue(sums, line * result.y + pixel, (line + 1) * result.y, column, EPILOGUE_ARGUMENTS);
    }
}
