// y = an expression of strided inputs, over up to eight axes of which s0 is the innermost.
// A work-item covers a patch of the two innermost.
// INPUTS(X) lists X(name, type, access), and EXPRESSIONS(X) lists X(number, expression).
// LINES come before them.

// Each op rounds, as it would alone.
#pragma OPENCL FP_CONTRACT OFF

#define LOAD_SCALAR(name, type, at) const type name = name##_data[at];
#define LOAD_HALF(name, type, at) const float name = vload_half(at, name##_data);
#define LOAD_VECTOR(name, type, at) \
    const V name = name##_step.s0 ? READ(name##_data + (at)) : (V)(name##_data[at]);
#define STORE_SCALAR(at, value) y_data[at] = (OUTPUT)(value)
// The factor makes an integer a float, and leaves a float64 to be rounded only once.
#define STORE_HALF(at, value) vstore_half((value) * 1.0f, at, y_data)
#define STORE_VECTOR(at, value) WRITE(y_data + (at), value)
// For expressions that write their own results, each in another type.
#define STORE_NOTHING(at, expression) expression
#define WRITE_AS(type, value) (((global type*)y_data)[AT(y)] = (type)(value))
#define WRITE_HALF(value) vstore_half((value) * 1.0f, AT(y), (global half*)y_data)

#define PARAMETER(name, type, access) global const type* name##_data, int name##_at, int8 name##_step,
#define AT(name) (name##_at + i * name##_step.s0 + j * name##_step.s1)
#define LOAD(name, type, access) LOAD_##access(name, type, AT(name))
#define CASE(number, expression) case number: STORE(AT(y), expression); break;
#define ADVANCE(name, type, access) \
    name##_at += index.s2 * name##_step.s2 + index.s3 * name##_step.s3 + index.s4 * name##_step.s4 \
               + index.s5 * name##_step.s5 + index.s6 * name##_step.s6 + index.s7 * name##_step.s7;

kernel void map(global OUTPUT* y_data, int y_at, int8 y_step, INPUTS(PARAMETER)
                SCALARS(SCALAR_PARAMETER) int8 size, int2 patch, int count, int chosen) {
    uint id = get_global_id(0);
    if (id >= (uint)count) return;
    int8 index;
    index.s0 = patch.s0 * next_digit(&id, patch.s0 == 1 ? size.s0 : (size.s0 - 1) / patch.s0 + 1);
    index.s1 = patch.s1 * next_digit(&id, patch.s1 == 1 ? size.s1 : (size.s1 - 1) / patch.s1 + 1);
    index.s2 = next_digit(&id, size.s2);
    index.s3 = next_digit(&id, size.s3);
    index.s4 = next_digit(&id, size.s4);
    index.s5 = next_digit(&id, size.s5);
    index.s6 = next_digit(&id, size.s6);
    index.s7 = id;
    ADVANCE(y, OUTPUT, NONE)
    INPUTS(ADVANCE)
    const int2 end = min(index.s01 + patch, size.s01);
    for (int j = index.s1; j < end.s1; j++) {
        for (int i = index.s0; i < end.s0; i++) {
            INPUTS(LOAD)
            LINES
            switch (chosen) { EXPRESSIONS(CASE) }
        }
    }
}
