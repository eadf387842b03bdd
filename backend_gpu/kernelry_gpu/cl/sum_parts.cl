// Adds up x[part, row, channel] over the parts, and applies the epilogue.

// sizes: the parts, the rows, the channels, and x's pitch.
kernel void sum_parts(global const T* x, int4 sizes, EPILOGUE) {
    const uint id = get_global_id(0), vectors = sizes.s3 / LANES;
    if (id / vectors >= (uint)sizes.s1) return;
    V total = (V)(0);
    for (int part = 0; part < sizes.s0; part++)
        total += READ(x + part * sizes.s1 * sizes.s3 + id * LANES);
    store_one(total, id / vectors, id % vectors * LANES, sizes.s2, EPILOGUE_ARGUMENTS);
}
