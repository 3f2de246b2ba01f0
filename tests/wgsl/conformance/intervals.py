"""The results that WGSL allows for floating-point operations, as intervals in extended precision.

A bound of NaN means that the specification leaves the result open, and it is not checked. It gives no
bounds for f64, which gets f32's in units of its own precision.
"""

from functools import reduce

import numpy as np

WIDE = np.longdouble


class Interval:
    __array_ufunc__ = None  # so that `array * interval` comes here

    def __init__(self, low, high, dtype):
        self.low, self.high = np.asarray(low, WIDE), np.asarray(high, WIDE)
        self.dtype, self.info = dtype, np.finfo(dtype)

    def __getitem__(self, index):
        return Interval(self.low[index], self.high[index], self.dtype)

    def map(self, function):
        """The exact image under a monotonic function, or a rearrangement of the components."""
        return self.span(function(self.low), function(self.high))

    def span(self, *points):
        return Interval(reduce(np.minimum, points), reduce(np.maximum, points), self.dtype)

    def only(self, defined):
        return Interval(np.where(defined, self.low, np.nan), np.where(defined, self.high, np.nan), self.dtype)

    def widened(self, error):
        """Also leaves an overflow open, and lets a subnormal become zero."""
        low, high, tiny = self.low - error, self.high + error, self.info.tiny
        low, high = np.where((low > 0) & (low < tiny), 0, low), np.where((high < 0) & (high > -tiny), 0, high)
        return Interval(low, high, self.dtype).only((low >= self.info.min) & (high <= self.info.max))

    def rounded(self):
        """Either neighbour in the type is correctly rounded."""
        low, high = self.low.astype(self.dtype), self.high.astype(self.dtype)
        infinity = self.info.dtype.type("inf")
        low = np.where(low > self.low, np.nextafter(low, -infinity), low)
        high = np.where(high < self.high, np.nextafter(high, infinity), high)
        return Interval(low, high, self.dtype).widened(0)

    def ulp(self):
        """The smaller gap at a power of two. Subnormals may be flushed, so they get the gap around zero."""
        size = abs(self).high
        exponent = np.frexp(np.nextafter(size, 0))[1]
        return np.where(size <= self.info.tiny, self.info.tiny, np.ldexp(WIDE(self.info.eps), exponent - 1))

    def ulps(self, count):
        return self.widened(count * self.ulp())

    def by_type(self, f32, f16):
        return f16 if self.info.bits == 16 else f32

    def absolute(self, f32, f16):
        return self.widened(self.by_type(f32 * WIDE(self.info.eps) * 2**23, f16))

    def in_divisor_range(self):
        return (abs(self).low >= self.info.tiny) & (abs(self).high <= 1 / WIDE(self.info.tiny))

    def corners(self, function, other):
        other = self._like(other)
        return self.span(*(function(x, y) for x in (self.low, self.high) for y in (other.low, other.high)))

    def _like(self, other):
        return other if isinstance(other, Interval) else Interval(other, other, self.dtype).rounded()

    def __or__(self, other):
        return self.span(self.low, self.high, other.low, other.high)

    def __neg__(self):
        return Interval(-self.high, -self.low, self.dtype)

    def __abs__(self):
        return Interval(
            np.maximum(np.maximum(self.low, -self.high), 0), np.maximum(-self.low, self.high), self.dtype
        )

    def __add__(self, other):
        other = self._like(other)
        return Interval(
            _add_down(self.low, other.low), -_add_down(-self.high, -other.high), self.dtype
        ).rounded()

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __mul__(self, other):
        return self.corners(np.multiply, other).rounded()

    def __truediv__(self, other):
        other = self._like(other)
        return self.corners(np.divide, other).ulps(2.5).only(other.in_divisor_range())

    def __rtruediv__(self, other):
        return self._like(other) / self

    def __mod__(self, other):
        return self - other * (self / other).map(np.trunc)

    def __rmod__(self, other):
        return self._like(other) % self

    __radd__, __rmul__ = __add__, __mul__

    def sum(self, axis=-1):
        """The terms may be added in any order, and each addition may round either way."""
        above, below = np.maximum(self.high, 0).sum(axis), np.minimum(self.low, 0).sum(axis)
        error = (self.low.shape[axis] - 1) * Interval(below, above, self.dtype).rounded().ulp()
        return Interval(self.low.sum(axis), self.high.sum(axis), self.dtype).widened(error)


def _add_down(x, y):
    """A lower bound of x + y, even where extended precision loses the smaller term."""
    total = x + y
    lost = (x - (total - (total - x))) + (y - (total - x))
    return np.where(lost < 0, np.nextafter(total, -np.inf), total)


def where(condition, x, y):
    return Interval(np.where(condition, x.low, y.low), np.where(condition, x.high, y.high), x.dtype)


def if_negative(test, x, y):
    """Either, if the error in `test` leaves its sign open."""
    return where(test.high < 0, x, where(test.low >= 0, y, x | y)).only(~np.isnan(test.low))
