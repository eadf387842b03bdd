"""Sine, cosine and tangent, from two polynomials in what is left of the angle."""

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64
from kernelry_cpu.simd.vector_math.argument_reduction import Angle, far_angle, near_angle, reach
from kernelry_cpu.simd.vector_math.arithmetic import ordered_sum, polynomial, wide_product
from kernelry_cpu.simd.vector_math.formats import bits_of, flipped
from kernelry_cpu.simd.vectors import Vec

# (sin(r) - r) / r³ in r², up to a little over π / 4, fitted to a relative error in the sine of
# 5e-9 and 4e-18,
_SINE = {
    FLOAT32: [-0.16666654, 0.008332095, -0.0001950554],
    FLOAT64: [
        *(-0.1666666666666663, 0.008333333333321842, -0.000198412698293613),
        *(2.7557313539983993e-06, -2.5050734707701346e-08, 1.5895457587570222e-10),
    ],
}
# and (cos(r) - 1) / r², to 2e-10 and 6e-20.
_COSINE = {
    FLOAT32: [-0.5, 0.04166664, -0.001388713, 2.4412086e-05],
    FLOAT64: [
        *(-0.5, 0.041666666666666595, -0.0013888888888873316),
        *(2.4801587288974324e-05, -2.755731420649744e-07, 2.0875703689259947e-09),
        -1.1358649106174482e-11,
    ],
}


def _sine(angle: Angle) -> Vec:
    quarters, r, _ = angle
    square = r * r
    sine = (r * square).multiply_add(polynomial(square, _SINE[r.dtype]), r)
    cosine = polynomial(square, [1.0, *_COSINE[r.dtype]])
    y = (quarters & 1).equals(0).select(sine, cosine)
    return flipped(y, quarters << 8 * r.dtype.itemsize - 2)


def _cosine(angle: Angle) -> Vec:
    return _sine(angle._replace(quarters=angle.quarters + 1))


def _tangent(angle: Angle) -> Vec:
    """Both sides of the quotient keep their rounding errors, which would add up to 3 ulp."""
    quarters, r, low = angle
    square = r * r
    cosine = square.multiply_add(polynomial(square, _COSINE[r.dtype]), -(r * low))
    sine = (r * square).multiply_add(
        polynomial(square, _SINE[r.dtype]), low.multiply_add(cosine, low)
    )
    sides = list(zip(ordered_sum(r, sine), ordered_sum(r.like(1.0), cosine), strict=True))
    even = (quarters & 1).equals(0)
    above, above_low = (even.select(s, c) for s, c in sides)
    below, below_low = (even.select(c, s) for s, c in sides)
    inverse = 1.0 / below
    y = above * inverse
    back, back_low = wide_product(y, below)
    missing = (above - back) + (above_low - y.multiply_add(below_low, back_low))
    return flipped(missing.multiply_add(inverse, y), quarters << 8 * r.dtype.itemsize - 1)


def _far_sine(size: Vec) -> Vec:
    return _sine(far_angle(size))


def _far_cosine(size: Vec) -> Vec:
    return _cosine(far_angle(size))


def _far_tangent(size: Vec) -> Vec:
    return _tangent(far_angle(size))


def sin(x: Vec) -> Vec:
    size = abs(x)
    y = x.f.patched(size > reach(x), _sine(near_angle(size)), _far_sine, size)
    return flipped(y, bits_of(x))


def cos(x: Vec) -> Vec:
    size = abs(x)
    return x.f.patched(size > reach(x), _cosine(near_angle(size)), _far_cosine, size)


def tan(x: Vec) -> Vec:
    size = abs(x)
    y = x.f.patched(size > reach(x), _tangent(near_angle(size, with_low=True)), _far_tangent, size)
    return flipped(y, bits_of(x))
