// Begins every program. T is the element type, and V a vector of LANES of them.
// Constants are ints or end in f, since a device may have no double.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define INLINE static inline __attribute__((always_inline))

#if LANES == 1
typedef T V;
#define FROM_LANES(array) ((array)[0])
#define TO_LANES(value, array) ((array)[0] = (value))
#else
typedef JOIN(T, LANES) V;
#define FROM_LANES(array) JOIN(vload, LANES)(0, array)
#define TO_LANES(value, array) JOIN(vstore, LANES)(value, 0, array)
#endif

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
