// Begins every program. T is the element type, and V a vector of LANES of them.
// Constants are ints or end in f, since a device may have no double.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

// WIDE(float) is float4, and WIDE(vload_half) is vload_half4.
#if LANES == 1
#define WIDE(name) name
#define CONVERT(type, x) ((type)(x))
#define FROM_LANES(array) ((array)[0])
#define TO_LANES(value, array) ((array)[0] = (value))
#else
#define WIDE(name) JOIN(name, LANES)
#define CONVERT(type, x) WIDE(JOIN(convert_, type))(x)
#define FROM_LANES(array) WIDE(vload)(0, array)
#define TO_LANES(value, array) WIDE(vstore)(value, 0, array)
#endif
// A GPU keeps an array in registers only if its loops are unrolled. A CPU's are too long for that.
#if LANES <= 4
#define EACH_LANE(i) EACH(i, LANES)
#else
#define EACH_LANE(i) for (int i = 0; i < LANES; i++)
#endif
#define REINTERPRETED(type, x) WIDE(JOIN(as_, type))(x)

typedef TYPE T;
typedef WIDE(TYPE) V;

// A long launch is cut into several, by offsets that get_group_id would miss.
#define GROUP_ID ((uint)(get_global_id(0) / get_local_size(0)))

// The address must be aligned to a whole vector.
#define READ(address) (*(global const V*)(address))
#define WRITE(address, value) (*(global V*)(address) = (value))

// Comparisons, because fmax, fmin and clamp would turn NaN into a number.
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define AT_LEAST(x, low) ((x) < (V)(low) ? (V)(low) : (x))
#define CLAMPED(x, low, high) (AT_LEAST(x, low) > (V)(high) ? (V)(high) : AT_LEAST(x, low))
#define SUMMED(a, b) ((a) + (b))
#define MULTIPLIED(a, b) ((a) * (b))
#define SLOPED(x, slope) ((x) < (V)(0) ? (x) * (slope) : (x))
#define ELU(x) ((x) < (V)(0) ? expm1(x) : (x))
#define SIGMOID(x) ((V)(1) / ((V)(1) + exp(-(x))))

// A sliding window. Each is (vertical, horizontal); `before` is the padding.
#define GEOMETRY int2 image, int2 result, int2 window, int2 strides, int2 dilations, int2 before

// Removes the lowest digit from a number of mixed bases. Most are 0, and division is slow.
INLINE int next_digit(uint* number, uint base) {
    const uint whole = *number;
    *number = 0;
    if (whole >= base) *number = whole / base;
    return whole - *number * base;
}

// 0, 1, 2 and so on.
INLINE V lane_numbers(void) {
    T lanes[LANES];
    EACH(i, LANES) lanes[i] = i;
    return FROM_LANES(lanes);
}
