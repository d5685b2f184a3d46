"""NumPy's other names for functions that the Array API standard or the core has already."""

from fusile._core.array import Array as _Array
from fusile._numpy import joining as _joining
from fusile._numpy import pointwise as _pointwise
from fusile._numpy import reductions as _reductions
from fusile._numpy import ufuncs as _ufuncs
from fusile._numpy.ufunc import Ufunc as _Ufunc

ndarray = _Array
ufunc = _Ufunc

concatenate = _joining.concat
row_stack = _joining.vstack
amax = _reductions.max
amin = _reductions.min
around = _pointwise.round

absolute = _ufuncs.abs
conjugate = _ufuncs.conj
fix = _ufuncs.trunc
mod = _ufuncs.remainder
power = _ufuncs.pow
true_divide = _ufuncs.divide

bitwise_not = invert = _ufuncs.bitwise_invert
left_shift = _ufuncs.bitwise_left_shift
right_shift = _ufuncs.bitwise_right_shift

arccos = _ufuncs.acos
arccosh = _ufuncs.acosh
arcsin = _ufuncs.asin
arcsinh = _ufuncs.asinh
arctan = _ufuncs.atan
arctan2 = _ufuncs.atan2
arctanh = _ufuncs.atanh
degrees = _ufuncs.rad2deg
radians = _ufuncs.deg2rad
