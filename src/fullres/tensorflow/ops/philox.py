"""TensorFlow's random numbers, from Philox4x32-10 in integer ops that any device has.

Each counter gives four words. PyTorch's own Philox ops do not take the counter's upper half.
"""

from math import ceil, pi, sqrt

import torch
from torch import Tensor

_FACTORS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_ROUNDS, _TOP = 10, 1 << 31
_MANTISSAS = {torch.float16: 10, torch.bfloat16: 7, torch.float32: 23}
_SMALLEST = 1e-7  # of the numbers whose logarithm the Box-Muller transform takes
WORKSPACE = 4  # times the size of the words


def _signed(number: int, bits: int = 32) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _halves(wide: Tensor) -> tuple[Tensor, Tensor]:
    pairs = wide.view(torch.int32)
    return pairs[0::2], pairs[1::2]


def lanes(key: int, counter: int, count: int, device: torch.device) -> list[Tensor]:
    """Return the four words of `count` counters in a row, as one int32 vector for each.

    The two words that a round multiplies are kept less 2**31, and their product less 2**63. Signed
    arithmetic then never overflows, and the product's upper half is less 2**31 in turn.
    """
    if (first := 2**32 - counter % 2**32) < count:
        parts = (
            lanes(key, counter, first, device),
            lanes(key, counter + first, count - first, device),
        )
        return [torch.cat(pair) for pair in zip(*parts)]

    def number(value: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.full([1], _signed(value, 8 * dtype.itemsize), dtype=dtype, device=device)

    start = counter % 2**32 - _TOP
    a = torch.arange(start, start + count, dtype=torch.int32, device=device)
    b, c, d = number(counter >> 32), number(counter >> 64 ^ _TOP), number(counter >> 96)
    offsets = [number((factor << 31) - 2**63, torch.int64) for factor in _FACTORS]
    for i in range(_ROUNDS):
        last = _TOP * (i == _ROUNDS - 1)
        keys = [_signed((k + i * step) ^ last) for k, step in zip((key, key >> 32), _KEY_STEPS)]
        low_a, high_a = _halves(offsets[0].add(a, alpha=_FACTORS[0]))
        low_c, high_c = _halves(offsets[1].add(c, alpha=_FACTORS[1]))
        a, b, c, d = _mixed(high_c, b, keys[0]), low_c, _mixed(high_a, d, keys[1]), low_a
    return [a, b, c, d]


def _mixed(x: Tensor, y: Tensor, key: int) -> Tensor:
    """In the first rounds one operand is the same for all counters, and takes the key."""
    small, large = sorted((x, y), key=len)
    return (small ^ key).bitwise_xor_(large) if len(small) == len(large) else small ^ key ^ large


def uniform(words: list[Tensor], out: Tensor, like_xla: bool) -> None:
    """Fill a row of `out` from each counter, with numbers in [0, 1).

    TensorFlow's kernels take a word's low bits, and XLA its high ones.
    """
    if out.dtype == torch.float64:
        for column, pair in zip(out.unbind(1), (words[:2], words[2:])):
            high, low = pair[::-1] if like_xla else pair
            bits = (high.long() << 32 | low.long() & 2**32 - 1) >> 12 * like_xla
            torch.mul((bits & 2**52 - 1).double(), 2.0**-52, out=column)
        return
    takes_high = like_xla and out.dtype != torch.float16
    width = 23 if takes_high else _MANTISSAS[out.dtype]
    unit = torch.full([1], 2.0**-width, dtype=torch.float32, device=out.device)
    for column, word in zip(out.unbind(1), words):
        bits = (word >> 9 if takes_high else word) & 2**width - 1
        if takes_high and out.dtype == torch.bfloat16:  # XLA cuts the digits off.
            column.copy_(((bits * unit).view(torch.int32) & -(2**16)).view(torch.float32))
        else:
            torch.mul(bits, unit, out=column)


def at_least(
    rate: float, dtype: torch.dtype, words: list[Tensor], out: Tensor, like_xla: bool
) -> None:
    """Fill `out` with whether the numbers that `uniform` would give reach a rate below one."""
    for column, word in zip(out.unbind(1), words):
        if like_xla and dtype != torch.float16:
            torch.ge(word ^ -_TOP, (ceil(rate * 2**23) << 9) - _TOP, out=column)
        else:
            torch.ge(
                word & 2 ** _MANTISSAS[dtype] - 1, ceil(rate * 2 ** _MANTISSAS[dtype]), out=column
            )


def normal(words: list[Tensor], out: Tensor, like_xla: bool) -> None:
    numbers = torch.empty_like(out, dtype=torch.promote_types(out.dtype, torch.float32))
    uniform(words, numbers, like_xla)
    if like_xla:
        lowest = torch.finfo(numbers.dtype).eps / 2 - 1
        torch.mul(numbers.mul_(1 - lowest).add_(lowest).erfinv_(), sqrt(2), out=out)
        return
    radius = numbers[:, 0::2].clamp(min=_SMALLEST).log_().mul_(-2).sqrt_()
    angle = 2 * pi * numbers[:, 1::2]
    torch.mul(angle.sin(), radius, out=out[:, 0::2])
    torch.mul(angle.cos(), radius, out=out[:, 1::2])
