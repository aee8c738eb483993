"""Predicts the rounding errors of tensor cores, for sums that the emulator would take too long over."""

import torch
import torch.nn.functional as F

from ucutlass.codegen.template import Rounding
from ucutlass.codegen.tiles import ceil_div, mma_k
from ucutlass.language import ir
from ucutlass.language.precisions import BLOCK_FORMATS, PRECISIONS

WORKING_ELEMENTS = 2**21
# Small matrices are taken together up to this share of that, which stays in the cache.
BATCH_SHARE = 8
# The sum between two promotions is followed in about this many runs, each with one exponent.
RUNS = 16


def round_operand(values: torch.Tensor, precision: str) -> torch.Tensor:
    """What the tensor core sees of an operand, in float64."""
    values, mode = values.float().contiguous(), PRECISIONS[precision]
    if precision in BLOCK_FORMATS:
        return values.double()
    if mode.element == "f32":
        bits = values.view(torch.int32)
        nearest_even = (bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF
        return torch.where(values.isfinite(), nearest_even.view(torch.float32), values).double()
    high = values.to(getattr(torch, ir.DTYPES[mode.element].torch))
    return (
        high.double() + (values - high.float()).to(high.dtype).double() if mode.parts == 2 else high.double()
    )


def _power(values: torch.Tensor) -> torch.Tensor:
    """Each value's sign and power of two, which is what clearing its mantissa leaves."""
    return (values.float().view(torch.int32) & -0x800000).view(torch.float32).nan_to_num(0, 0, 0)


def _held(running: torch.Tensor, rounding: Rounding, length: int) -> torch.Tensor:
    """What the accumulator holds of the running sums, each `length` elements of K after the last."""
    if not rounding.promotion:
        return running
    starts = torch.arange(len(running)) * length // rounding.promotion * rounding.promotion // length
    promoted = F.pad(running, (0, 0, 0, 0, 0, 0, 1, 0))[starts]
    return running - (promoted.bfloat16() if rounding.keeps_remainder else promoted)


def _truncation(
    left: torch.Tensor, right: torch.Tensor, held: torch.Tensor, rounding: Rounding
) -> torch.Tensor:
    """The expected loss in [runs, B, M, length] times [runs, B, length, N], given the sums `held`.

    The hardware truncates towards zero. That loses half a unit on average, or less for a short mantissa.
    """
    length, mode = left.shape[-1], PRECISIONS[rounding.precision]
    power, left, right = _power(held), left.float(), right.float()
    size = (left.abs() @ right.abs()).nan_to_num_(0, 0, 0) / length
    # While the sum is small, a block's largest product sets the unit.
    unit = torch.maximum(power.abs(), 4 * size) * 2.0**-rounding.kept_bits
    # Products spread around this size, and those whose last bit is above the unit lose nothing.
    grain = size * 2.0 ** (-2 * mode.mantissa - 1)
    each = (unit / (unit + grain)).nan_to_num_(0) * unit / 2
    of_products = torch.minimum(each, size) * (left.sign() @ right.sign())
    # A block's sum is then cut to fp32. The low products of bf16x3 have either sign, and cost only this.
    blocks = length / rounding.block * mode.products
    return (of_products + power * (blocks * max(2.0**-23 - 2.0**-rounding.kept_bits, 0) / 2)).sum(0)


def multiply_rounded(a: torch.Tensor, b: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    """[M, K] times [K, N] in fp32, or a batch of each. Ignores stream-K, whose shorter sums err less."""
    if a.dim() == 2:
        return multiply_rounded(a[None], b[None], rounding)[0]
    (_, m, k), step = a.shape, mma_k(rounding.precision)
    length = step * max(1, min(k, rounding.promotion or k) // (RUNS * step))
    runs = ceil_div(k, length)
    width = max(1, WORKING_ELEMENTS // (runs * max(m, length)))

    def in_runs(values: torch.Tensor, axis: int) -> torch.Tensor:
        padding = (0, 0) * (2 - axis) + (0, runs * length - k)
        padded = F.pad(round_operand(values, rounding.precision), padding)
        return padded.unflatten(axis, (runs, length)).movedim(axis, 0)

    def multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        products = left @ right
        if PRECISIONS[rounding.precision].parts == 2:
            products -= (left - left.bfloat16()) @ (right - right.bfloat16())
        running = products.cumsum(0)
        halfway = _held(running, rounding, length) - products / 2
        return (running[-1] - _truncation(left, right, halfway, rounding)).float()

    results, together = [], max(1, width // (BATCH_SHARE * max(b.shape[-1], length)))
    for some, others in zip(a.split(together), b.split(together), strict=True):
        left = in_runs(some, 2)
        results.append(torch.cat([multiply(left, in_runs(part, 1)) for part in others.split(width, -1)], -1))
    return torch.cat(results)
