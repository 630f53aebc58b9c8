"""Remainders, noise and AdamW in NumPy. Values are looked up in tables; no bits are shifted."""

import numpy as np
import torch

from oracle import exact, magnitudes

NARROW = [torch.bfloat16, torch.float16]
STEP = 2**16  # a remainder counts in this fraction of the gap between 16-bit values


def _position(values, dtype):
    """How many 65536ths of a gap lie between zero and each magnitude, rounded down."""
    table = magnitudes(dtype)
    size = np.minimum(np.abs(np.nan_to_num(values.astype(np.float64))), table[-1])
    below = (np.searchsorted(table, size, side="right") - 1).clip(max=len(table) - 2)
    fraction = (size - table[below]) / (table[below + 1] - table[below])
    return below * STEP + np.floor(fraction * STEP).astype(np.int64)


def _value(index, like, dtype):
    size = np.append(magnitudes(dtype)[:-1], np.inf)[index]
    return torch.tensor(np.where(np.isnan(like), np.nan, np.copysign(size, like))).to(dtype)


def split(values, dtype):
    position = _position(values, dtype)
    nearest = (position + STEP // 2) // STEP
    return _value(nearest, values, dtype), torch.tensor(position - nearest * STEP).short()


def join(param, remainder):
    table, values = magnitudes(param.dtype), exact(param)
    position = _position(values, param.dtype) + remainder.cpu().numpy()
    position = position.clip(0, (len(table) - 1) * STEP)
    if param.dtype == torch.float16:  # A normal one takes only 13 bits to make a float32.
        position = np.where(position >= 1024 * STEP, position // 8 * 8, position)
    size = np.interp(position / STEP, np.arange(len(table)), table)
    size = np.where(size == table[-1], np.inf, size)
    return np.where(np.isnan(values), np.nan, np.copysign(size, values)).astype(np.float32)


def round_with(values, dtype, noise):
    return _value((_position(values, dtype) + noise) // STEP, values, dtype)


def _mix(word):
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
        word = (word ^ (word >> shift)) * factor % 2**32
    return word


def noise(numbers, indices):
    key = 0x9E3779B9
    for word in np.array(numbers, "<i8").view("<u4").tolist():
        key = (_mix(key ^ word) + 0x9E3779B9) % 2**32
    words = np.atleast_1d((indices + key) % 2**32).astype(np.uint64)
    return _mix(words).astype(np.int64).reshape(np.shape(indices))


def stochastic_round(x, dtype, seed):
    values = exact(x)
    if x.dtype == torch.float64:  # to odd
        with np.errstate(over="ignore"):
            near = values.astype(np.float32)
        other = np.nextafter(near, np.where(values > near, np.inf, -np.inf).astype(np.float32))
        values = np.where((near == values) | (near.view(np.int32) % 2 == 1), near, other)
    indices = np.arange(x.numel()).reshape(x.shape)
    return round_with(values, dtype, noise([seed], indices) // STEP)


def memory_indices(tensor):
    """Each element's rank among the tensor's, by address."""
    addresses = np.zeros(tensor.shape, np.int64)
    for indices, stride in zip(np.indices(tensor.shape), tensor.stride(), strict=True):
        addresses += indices * stride
    return addresses.ravel().argsort().argsort().reshape(tensor.shape)


@np.errstate(all="ignore")
def adamw(param, grad, remainder, moments, step, id, offset, options):
    """The new parameter, remainder and moments. Each operation rounds to float32."""
    f, o = np.float32, options
    g, m, v, *top = (exact(tensor).astype(f) for tensor in (grad, *moments))
    g = g * f((-1 if o["maximize"] else 1) / o["grad_scale"])
    m = m + (g - m) * f(1 - o["beta1"])
    v = v * f(o["beta2"]) + f(1 - o["beta2"]) * g * g
    new = [m, v, *(np.maximum(old, v) for old in top)]
    root = np.sqrt(new[-1]) * f((1 - o["beta2"] ** step) ** -0.5)
    weight = join(param, remainder) * f(1 - o["lr"] * o["weight_decay"])
    weight = weight - f(o["lr"] / (1 - o["beta1"] ** step)) * m / (root + f(o["eps"]))
    if moments[0].dtype == torch.float32:
        return [*split(weight, param.dtype), *map(torch.tensor, new)]
    high, low = divmod(noise([o["seed"], step, id], memory_indices(param) + offset), STEP)
    rounded = map(round_with, new, [torch.bfloat16] * 3, [low, high, high])
    return [*split(weight, param.dtype), *rounded]


def hard_values(dtype):
    """Float32 numbers at and beside every finite value of `dtype` and every tie, of either sign."""
    table = magnitudes(dtype)
    points = np.concatenate([table[:-1], (table[:-1] + table[1:]) / 2]).astype(np.float32)
    largest = np.finfo(np.float32).max
    near = [points, np.nextafter(points, 0), np.nextafter(points, largest), [largest]]
    values = np.concatenate(near).astype(np.float32)
    return torch.tensor(np.concatenate([values, -values]))
