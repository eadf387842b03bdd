"""Each angle is some eighths of a turn, plus the arcsine or arctangent of at most 1 / 2."""

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vector_math.arithmetic import ordered_sum, polynomial
from kernelry_cpu.simd.vector_math.constants import PI, pieces
from kernelry_cpu.simd.vector_math.formats import with_sign_of
from kernelry_cpu.simd.vectors import Vec

# (asin(t) - t) / t³ in t², fitted to a relative error in the angle of 5e-9 and 2e-17,
_ARCSINE = {
    FLOAT32: [0.16666752, 0.074953094, 0.045469154, 0.024184745, 0.04215838],
    FLOAT64: [
        *(0.16666666666665408, 0.07500000000337192, 0.04464285682816562),
        *(0.03038195914376668, 0.022371757890258376, 0.017359707111091884),
        *(0.013885212987959762, 0.01216935480560546, 0.006527373185509542),
        *(0.019529872311594598, -0.016226720143670548, 0.0319139292244366),
    ],
}
# and (atan(t) - t) / t³, to 5e-9 and 4e-18.
_ARCTANGENT = {
    FLOAT32: [-0.33333233, 0.19994166, -0.14174174, 0.10155518, -0.051243905],
    FLOAT64: [
        *(-0.3333333333333298, 0.19999999999903126, -0.14285714276387415),
        *(0.1111111065969044, -0.09090896245702108, 0.07692073922019167),
        *(-0.06663810663957032, 0.05858298951222057, -0.05122004894955639),
        *(0.04186499317893804, -0.027434835643635122, 0.010116747722390523),
    ],
}
# Three times the first piece is exact.
_EIGHTH = {FLOAT32: pieces(PI / 4, 22), FLOAT64: pieces(PI / 4, 51)}


def _angle(eighths: Vec, t: Vec, square: Vec, series: list[float]) -> Vec:
    high, low = _EIGHTH[t.dtype]
    large, error = ordered_sum(eighths * high, t)
    small = eighths.multiply_add(low, error)
    return large + (t * square).multiply_add(polynomial(square, series), small)


def _half_angle(size: Vec) -> tuple[Condition, Vec, Vec]:
    """Where acos(size) = 2 asin(t) is the better way; the square of t or else of size; and 2t."""
    steep = size > 0.5
    square = steep.select(size.multiply_add(-0.5, 0.5), size * size)
    root = square.intrinsic("sqrt")
    return steep, square, root + root


def asin(x: Vec) -> Vec:
    size = abs(x)
    steep, square, chord = _half_angle(size)
    eighths, t = steep.select(x.like(2.0), x.like(0.0)), steep.select(-chord, size)
    return with_sign_of(_angle(eighths, t, square, _ARCSINE[x.dtype]), x)


def acos(x: Vec) -> Vec:
    steep, square, chord = _half_angle(abs(x))
    eighths = steep.select(2.0 - with_sign_of(x.like(2.0), x), x.like(2.0))
    return _angle(eighths, steep.select(with_sign_of(chord, x), -x), square, _ARCSINE[x.dtype])


def _slope(rise: Vec, run: Vec, unit: Vec) -> tuple[Vec, Vec]:
    """(eighths, t) for a point with no negative coordinate. Their sum times `unit` is finite."""
    difference = rise - run
    steep, flat = difference > run, -difference >= rise

    def by_slope(if_steep: Vec, if_flat: Vec, otherwise: Vec) -> Vec:
        return steep.select(if_steep, flat.select(if_flat, otherwise))

    above = by_slope(-run, rise, difference * unit)
    below = by_slope(rise, run, rise.multiply_add(unit, run * unit))
    return by_slope(rise.like(2.0), rise.like(0.0), rise.like(1.0)), above / below


def atan(x: Vec) -> Vec:
    eighths, t = _slope(abs(x), x.like(1.0), x.like(1.0))
    return with_sign_of(_angle(eighths, t, t * t, _ARCTANGENT[x.dtype]), x)


def atan2(y: Vec, x: Vec) -> Vec:
    rise, run, one = abs(y), abs(x), x.like(1.0)
    eighths, t = _slope(rise, run, (run > 1.0).select(x.like(0.5), one))
    # Two zeros or two infinities have no quotient.
    t = rise.equals(run).select(x.like(0.0), t)
    side = with_sign_of(one, x)
    eighths = (eighths - 2.0).multiply_add(side, 2.0)
    return with_sign_of(_angle(eighths, t * side, t * t, _ARCTANGENT[x.dtype]), y)
