// What the lines of a formula use. SCALARS(X) lists X(name, type).

#define SCALAR_PARAMETER(name, type) type name,
#define SCALAR_ARGUMENT(name, type) name,

// A float16 is held as the float that it rounds to. Adding `large` leaves no room for other bits.
INLINE WIDE(float) rounded_to_half(WIDE(float) x) {
    const WIDE(float) size = fabs(x);
    const WIDE(uint) exponent = max(REINTERPRETED(uint, size) & 0x7F800000u, 113u << 23);
    const WIDE(float) large = REINTERPRETED(float, exponent + (13u << 23));
    return copysign(size >= 65520.0f ? (WIDE(float))(INFINITY) : size + large - large, x);
}

// Under a negative exponent, all but 1 and -1 round to 0.
#define INTEGER_POWER(type, a, b) \
    (b >= 0 ? JOIN(power_, type)(a, b) : abs(a) == 1 ? JOIN(power_, type)(a, b & 1) : 0)
#define DEFINE_POWER(type)                                  \
    INLINE type power_##type(type base, type exponent) {    \
        type product = 1;                                   \
        for (; exponent; exponent >>= 1, base *= base)      \
            if (exponent & 1) product *= base;              \
        return product;                                     \
    }
DEFINE_POWER(uint)
#if !defined(__EMBEDDED_PROFILE__) || defined(cles_khr_int64)
DEFINE_POWER(ulong)
#endif
