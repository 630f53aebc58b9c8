"""Float32 numbers as 16 bits and what rounding to them loses, in ATen ops.

Note [Codes]
A number's code for a 16-bit dtype is 32 bits. The upper half is the number truncated to that dtype,
and the lower half is the fraction of a step that truncation cut off. For bfloat16 that is just the
float32 bits. Every way to round is then an integer addition: add half a step to round to nearest,
or add 16 bits of noise to round stochastically, and keep the upper half.

These functions give the bits of the kernels, which they stand in for on other devices.
"""

import torch
from torch import Tensor

_SIGN = -(2**31)
_INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}
_NAN = {torch.bfloat16: 0x7FC0, torch.float16: 0x7E00}
_FLOAT16_NORMAL = 0x0400  # the smallest normal float16, 2^-14
_REBIAS = (127 - 15) << 23  # from float32's exponent to float16's
_WORD = 2**32 - 1
_GOLDEN = 0x9E3779B9


def _encode(x: Tensor, dtype: torch.dtype) -> Tensor:
    code = x.view(torch.int32)
    if dtype == torch.float16:
        size = x.abs().clamp(max=2.0**16)
        subnormal = (size.clamp(max=2.0**-14) * 2.0**40).to(torch.int32)
        normal = (size.view(torch.int32) - _REBIAS) << 3
        code = torch.where(size < 2.0**-14, subnormal, normal) | (code & _SIGN)
    return torch.where(x.isnan(), _NAN[dtype] << 16, code)


def _decode(code: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:
        return code.view(torch.float32)
    magnitude, infinity = code & ~_SIGN, _INFINITY[dtype] << 16
    normal = ((magnitude >> 3) + _REBIAS).view(torch.float32)
    size = torch.where(magnitude < _FLOAT16_NORMAL << 16, magnitude.float() * 2.0**-40, normal)
    size = torch.where(magnitude == infinity, torch.inf, size)
    size = torch.where(magnitude > infinity, torch.nan, size)
    return (size.view(torch.int32) | (code & _SIGN)).view(torch.float32)


def _upper_half(code: Tensor, dtype: torch.dtype) -> Tensor:
    return (code >> 16).to(torch.int16).view(dtype)


def split(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The nearest `dtype` to a float32 `x`, and the int16 remainder that `join` needs.

    Ties go away from zero: ties to even would need a remainder of 17 bits.
    """
    code = _encode(x, dtype)
    return _upper_half(code + 0x8000, dtype), code.to(torch.int16)


def join(rounded: Tensor, remainder: Tensor) -> Tensor:
    """Undoes `split`.

    `rounded` may have been overwritten since. A remainder that would then carry it below zero or
    beyond infinity, and so make it NaN, is ignored.
    """
    bits = rounded.view(torch.int16)
    magnitude = bits & 0x7FFF
    stale = torch.where(remainder < 0, magnitude == 0, magnitude >= _INFINITY[rounded.dtype])
    return _decode((bits.int() << 16) + remainder.masked_fill(stale, 0), rounded.dtype)


def round_with(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Rounds a float32 `x` stochastically, given 16 bits of noise for each element."""
    return _upper_half(_encode(x, dtype) + noise.int(), dtype)


def _mix(word: Tensor) -> Tensor:
    """Chris Wellons's lowbias32. torch has little arithmetic for uint32, so words are int64."""
    word = ((word ^ (word >> 16)) * 0x7FEB352D) & _WORD
    word = ((word ^ (word >> 15)) * (0x846CA68B - 2**32)) & _WORD  # negative, so as not to overflow
    return word ^ (word >> 16)


def key_of(*numbers: Tensor) -> Tensor:
    """Hashes int64 numbers to one word, which names a stream of noise."""
    key: Tensor = torch.full_like(numbers[0], _GOLDEN)
    for number in numbers:
        for word in (number & _WORD, (number >> 32) & _WORD):
            key = (_mix(key ^ word) + _GOLDEN) & _WORD
    return key


def noise(key: Tensor, start: int, count: int) -> Tensor:
    """`count` words of the stream `key`, from position `start` on."""
    return _mix((torch.arange(count, device=key.device) + (key + start % 2**32)) & _WORD)
