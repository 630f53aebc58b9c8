"""The ops in NumPy float64, sharing no code with the package, and bounds on their errors."""

import functools

import numpy as np
import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def exact(tensor):
    return tensor.detach().cpu().double().resolve_neg().numpy()


def unit_roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def arithmetic_dtype(*dtypes):
    return torch.float64 if torch.float64 in dtypes else torch.float32


@functools.cache
def magnitudes(dtype):
    """All finite non-negative values of a 16-bit dtype, then the power of two that follows."""
    values = exact(torch.arange(2**15, dtype=torch.int16).view(dtype))
    values = values[np.isfinite(values)]
    return np.append(values, 2 * values[-1] - values[-2])


def round_once(values, dtype):
    """Rounds float64 values to nearest even. For 16 bits it searches the table of all values."""
    values = np.asarray(values)
    if dtype.itemsize > 2:
        return torch.from_numpy(values.copy()).to(dtype)
    table = magnitudes(dtype)
    size = np.minimum(np.abs(values), table[-1])
    above = np.searchsorted(table, size).clip(1, len(table) - 1)
    midpoint = (table[above - 1] + table[above]) / 2
    up = (size > midpoint) | ((size == midpoint) & (above % 2 == 0))
    rounded = np.where(np.isnan(values), np.nan, np.copysign(table[above - 1 + up], values))
    return torch.from_numpy(rounded).to(dtype)  # exact, or an overflow to infinity


def sum_to(terms, shape):
    """Sums in extended precision, so that the oracle's own error is negligible."""
    padded = ((1,) * terms.ndim + tuple(shape))[len(shape) :]
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(terms.sum(axes, dtype=np.longdouble), np.float64).reshape(shape)


def assert_same_bits(actual, expected):
    """Equal, with zeros of the same sign and NaNs in the same places."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = exact(actual), exact(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def assert_rounded(actual, value, error):
    """`actual` is a single rounding of some number within `error` of `value`."""
    assert actual.shape == np.shape(value)
    low, high = (exact(round_once(value + sign * error, actual.dtype)) for sign in (-1, 1))
    got = exact(actual)
    wrong = ~((low <= got) & (got <= high))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are wrong; the first, at {np.argwhere(wrong)[0]}, "
        f"is {got[wrong][0]} and not in [{low[wrong][0]}, {high[wrong][0]}]"
    )


def check_srelu(x, parameters, grad, y, grads):
    """Checks a result, and those of the five gradients that are not None."""
    wide = arithmetic_dtype(x.dtype)
    u = unit_roundoff(wide)
    t_l, t_r, a_l, a_r = (
        exact(torch.tensor(default, dtype=wide) if p is None else p.to(wide))
        for p, default in zip(parameters, [-0.8, 0.8, 0.1, 0.1], strict=True)
    )
    t_l, t_r, a_l, a_r = (p.reshape(()) if p.size == 1 else p for p in (t_l, t_r, a_l, a_r))
    x, g = exact(x), exact(grad)
    right = x >= t_r
    left = ~right & (x <= t_l)
    t, a = np.select([right, left], [t_r, t_l], 0), np.select([right, left], [a_r, a_l], 1)
    # Three roundings, and the oracle's own three when the arithmetic is float64.
    assert_rounded(y, t + a * (x - t), 6 * u * (abs(t) + abs(a * (x - t))) * (left | right))
    if grads[0] is not None:
        assert_rounded(grads[0], g * a, u * abs(g * a))
    terms = [left * (1 - a_l), right * (1 - a_r), left * (x - t_l), right * (x - t_r)]
    for parameter, actual, term in zip(parameters, grads[1:], terms, strict=True):
        if actual is not None:
            assert (actual.dtype, actual.shape) == (parameter.dtype, parameter.shape)
            # The promised bound; in float64, that of any summation order.
            count = x.size / max(parameter.numel(), 1)
            bound = 2e-6 if wide == torch.float32 else (count + 6) * u
            total, scale = (
                sum_to(np.asarray(v), parameter.shape) for v in (g * term, abs(g * term))
            )
            assert_rounded(actual, total, bound * scale)


def pair_indices(pairs, interleaved):
    i = np.arange(pairs)
    return (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)


def rotary(x, cos, sin, interleaved, out_dtype):
    """The exact bits: NumPy rounds each product and sum, as the kernels do."""
    wide = arithmetic_dtype(x.dtype, cos.dtype, sin.dtype, out_dtype)
    x, cos, sin = (t.detach().cpu().to(wide).numpy() for t in (x, cos, sin))
    a, b = pair_indices(cos.shape[-1], interleaved)
    y = x.copy()
    y[..., a] = x[..., a] * cos - x[..., b] * sin
    y[..., b] = x[..., a] * sin + x[..., b] * cos
    return round_once(y.astype(np.float64), out_dtype)


def check_rotary_tables(x, cos, sin, interleaved, grad, grad_cos, grad_sin):
    u = unit_roundoff(arithmetic_dtype(x.dtype, cos.dtype, sin.dtype, grad.dtype))
    a, b = pair_indices(cos.shape[-1], interleaved)
    x, g = exact(x), exact(grad)
    for table, actual, p, q in [
        (cos, grad_cos, g[..., a] * x[..., a], g[..., b] * x[..., b]),
        (sin, grad_sin, g[..., b] * x[..., a], -g[..., a] * x[..., b]),
    ]:
        if actual is not None:
            assert actual.dtype == table.dtype
            # Two roundings per term here and two there, and one per addition.
            bound = (p.size / max(table.numel(), 1) + 4) * u
            scale = sum_to(abs(p) + abs(q), table.shape)
            assert_rounded(actual, sum_to(p + q, table.shape), bound * scale)


def check_product(actual, a, b, wide, addend=0.0):
    """`actual` is `a @ b + addend`, summed in `wide` in any order and rounded once."""
    # One rounding per term, there and here.
    bound = 2 * (a.shape[-1] + 2) * unit_roundoff(wide)
    assert_rounded(actual, a @ b + addend, bound * (abs(a) @ abs(b) + abs(addend)))


def check_rms_norm(x, weight, eps, grad, y, grad_x=None, grad_weight=None):
    """Checks a result, and those of the two gradients that are not None."""
    operands = [x, grad] if weight is None else [x, grad, weight]
    u = unit_roundoff(arithmetic_dtype(*(t.dtype for t in operands)))
    eps = torch.finfo(arithmetic_dtype(x.dtype)).eps if eps is None else eps
    # In extended precision where there is any. Elsewhere the oracle's own roundings count too.
    u *= 1 + np.finfo(np.longdouble).eps / (2 * u)
    given, size = x, max(x.shape[-1], 1)
    x, g, w = (np.asarray(1 if t is None else exact(t), np.longdouble) for t in (x, grad, weight))

    def mean(terms):
        return terms.sum(-1, keepdims=True) / size

    def roundings_in_a_sum(count):
        return min(count, 128) + 2  # Longer sums are cut into runs, which are added in float64.

    def check(actual, value, roundings, scale):
        error = (roundings + 1) * u * scale
        assert_rounded(actual, value.astype(np.float64), error.astype(np.float64))

    r = 1 / np.sqrt(mean(x * x) + eps)
    h = x * r
    in_r = roundings_in_a_sum(size) / 2 + 3  # The root halves the error of the sum.
    check(y, h * w, in_r + 2, abs(h * w))
    if grad_x is not None:
        assert grad_x.dtype == given.dtype
        roundings = 3 * in_r + roundings_in_a_sum(size) + 6  # The second term has r three times.
        scale = r * (abs(g * w) + abs(h) * mean(abs(g * w * h)))
        check(grad_x, r * (g * w - h * mean(g * w * h)), roundings, scale)
    if grad_weight is not None:
        assert grad_weight.dtype == weight.dtype
        total, scale = (sum_to(terms, weight.shape) for terms in (g * h, abs(g * h)))
        check(grad_weight, total, in_r + 2 + roundings_in_a_sum(x.size / size), scale)
