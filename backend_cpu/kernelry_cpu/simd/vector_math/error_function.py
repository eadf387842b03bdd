"""The error function: an odd function near 0, and beyond that, 1 less a power of a polynomial."""

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64
from kernelry_cpu.simd.vector_math.arithmetic import polynomial
from kernelry_cpu.simd.vector_math.formats import FORMATS, lowest_bits_as_exponent, with_sign_of
from kernelry_cpu.simd.vectors import Vec

# Where the tail starts, and where erf has reached 1.
_TAIL_RANGE = {FLOAT32: (2.0, 3.9375), FLOAT64: (1.125, 6.0)}
# In float32, erf(x) / x as a quotient of polynomials in x², fitted to a relative error of 2e-8.
_NUMERATOR = [1.1283791, 0.19106804, 0.05282172, 0.0037901667, 0.0002847574, 2.0359287e-06]
_DENOMINATOR = [1.0, 0.50266236, 0.11436941, 0.015018747, 0.0011672401, 3.7939e-05]
# In float64, erf(x) / x - 1 in x², fitted to a relative error in erf of 1e-17.
_NEAR_ZERO = [
    *(0.12837916709551256, -0.37612638903183393, 0.11283791670941169),
    *(-0.026866170642997025, 0.005223977608456795, -0.0008548326218330243),
    *(0.00012055308484567596, -1.4925151124364018e-05, 1.6455153982120874e-06),
    *(-1.6299185648977625e-07, 1.4374457439198956e-08, -1.0451966305015313e-09),
    4.647395737198918e-11,
]
# The eighth root of 1 - erf(x), in the distance from the tail's start: GELU needs that difference.
# float64's is fitted to an error in erf of 3e-17.
_TAIL = {
    FLOAT32: [0.51139253, -0.28242147, 0.018857187, 0.017597008, -0.0035899545],
    FLOAT64: [
        *(0.7602628136945098, -0.2709972466442678, -0.0332194420983373),
        *(0.019817231533614983, 0.001792515900593777, -0.0012963896922557727),
        *(1.7193254514201076e-05, 4.629189732107759e-05, -4.666485566152395e-06),
        *(-1.7141163487590552e-07, -1.1219896389282181e-07, 4.287971360182157e-08),
        *(-2.2853048206456987e-10, -1.7765637547971315e-09, 3.6055920450673614e-10),
        *(-3.317284917065895e-11, 1.2878282607313287e-12),
    ],
}
# log2(1 - erf(x)) / x for x >= 0, fitted to an error in erf of 2e-8. It falls without end.
_LOG_ERFC = [
    *(-1.6279086, -0.9184164, -0.14848162, 0.028253682),
    *(-0.0007746308, -0.0014894408, 0.00044550738, -4.535856e-05),
]
# 2^r for r up to 1 / 2 either way, to 9e-8.
_EXP2 = [1.0, 0.693147, 0.24022242, 0.055507336, 0.009671517, 0.0013264739]


def erf(x: Vec) -> Vec:
    start, end = _TAIL_RANGE[x.dtype]
    size = abs(x).at_most(end)
    square = size * size
    if x.dtype == FLOAT32:
        y = size * polynomial(square, _NUMERATOR) / polynomial(square, _DENOMINATOR)
    else:
        y = size.multiply_add(polynomial(square, _NEAR_ZERO), size)
    tail = polynomial(size - start, _TAIL[x.dtype])
    for _ in range(3):
        tail = tail * tail
    return with_sign_of((size > start).select(x.like(1.0) - tail, y), x)


def one_plus_erf(x: Vec) -> Vec:
    """The heart of GELU, in float32: cheaper than `erf`, which must also keep its digits near 0."""
    size, offset = abs(x), FORMATS[FLOAT32].rounder + 127
    exponent = (size * polynomial(size, _LOG_ERFC)).at_least(-127.0)
    biased = exponent + offset
    rest = exponent - (biased - offset)
    small = polynomial(rest, _EXP2) * lowest_bits_as_exponent(biased)
    return (x < 0.0).select(small, 2.0 - small)
