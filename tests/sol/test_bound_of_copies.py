"""The bound of products whose operands are widened, repeated or partly read, against closed forms."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from sol.bound import after_algebra, bound
from ucutlass.gpus import GPUS

H100 = GPUS["h100-sxm"]
M, K, N = 4096, 2048, 1024
DENSE = 2 * M * K * N
E4M3, BF16, F32 = torch.float8_e4m3fn, torch.bfloat16, torch.float32
TFLOPS = {"tf32": 494.7, "bf16": 989.4, "fp8": 2 * 989.4, "int8": 2 * 989.4}


def export(function, *shapes):
    """A shape stands for an fp32 tensor."""
    module, inputs = (
        torch.nn.Module(),
        (s if torch.is_tensor(s) else torch.empty(s, device="meta") for s in shapes),
    )
    module.forward = function
    return torch.export.export(module, tuple(inputs), strict=False)


def dequantised(codes, scale):
    return (codes.float().unflatten(1, (-1, 128)) * scale[..., None]).flatten(1)


def spread(codes, scale):
    return codes.float() * scale.repeat_interleave(128, 1)


def widened(x, scale):
    return x.float() * 0.5


@pytest.mark.parametrize(
    ("operand", "types", "precision"),
    [
        (widened, (BF16, BF16), "bf16"),
        (dequantised, (E4M3, E4M3), "fp8"),
        (spread, (E4M3, E4M3), "fp8"),
        (dequantised, (torch.int8, torch.int8), "int8"),
        (lambda x, scale: dequantised(x.to(E4M3), scale), (BF16, BF16), "fp8"),
        (widened, (BF16, E4M3), "bf16"),
        (widened, (torch.uint8, torch.int8), "int8"),
        (widened, (torch.bool, BF16), "bf16"),
        (lambda x, scale: x.float().relu(), (BF16, BF16), "bf16"),
        (lambda x, scale: torch.cat([-x.float()[:, 8:], x.float()[:, :8]], 1), (BF16, BF16), "bf16"),
        (lambda x, scale: scale.new_empty(x.shape).copy_(x), (BF16, BF16), "bf16"),
        (dequantised, (BF16, BF16), "bf16"),
        (lambda x, scale: x.float() / scale[:, :1], (BF16, BF16), "bf16"),
        # No narrow type holds both operands of these.
        (widened, (BF16, F32), "tf32"),
        (lambda x, scale: scale[:, :1] / x.float(), (BF16, BF16), "tf32"),
        (widened, (BF16, torch.float16), "tf32"),
        (lambda x, scale: x.float().exp(), (E4M3, E4M3), "tf32"),
        (lambda x, scale: x.float() * x.float().exp(), (E4M3, E4M3), "tf32"),
        (lambda x, scale: torch.cat([x.float()[:, 16:], scale], 1), (BF16, BF16), "tf32"),
    ],
)
def test_a_product_of_widened_operands_is_bounded_at_the_rate_of_their_own_type(operand, types, precision):
    def function(a, b, scale_a, scale_b):
        return (operand(a, scale_a) @ operand(b, scale_b).T).bfloat16()

    a, b = (torch.empty(rows, K, dtype=t, device="meta") for rows, t in zip((M, N), types, strict=True))
    result = bound(export(function, a, b, (M, K // 128), (N, K // 128)), H100)
    assert result.precision == precision
    assert result.compute_ms == pytest.approx(DENSE / TFLOPS[precision] / 1e9)
    assert result.floor_ms == pytest.approx(result.compute_ms)


def overwritten(x, w):
    rows = x.repeat(4, 1)
    rows[1].zero_()
    return F.linear(rows, w)


@pytest.mark.parametrize(
    ("function", "share"),
    [
        (lambda x, w: F.linear(x.expand(8, -1, -1).contiguous() * 2, w), 1 / 8),
        (lambda x, w: x.repeat_interleave(4, 0) @ w.repeat(2, 1).T, 1 / 8),
        (lambda x, w: torch.cat([x, x], 1) @ torch.cat([w, w.exp()], 1).T, 1 / 2),
        (lambda x, w: torch.einsum("mhk,nhk->hmn", *(y[:, None].expand(-1, 4, -1) for y in (x, w))), 1 / 4),
        (lambda x, w: F.linear(x.repeat(4, 1, 1), w), 1 / 4),
        (lambda x, w: F.linear(torch.stack([x, x], 1), w), 1 / 2),
        (lambda x, w: F.linear(F.layer_norm(x.expand(4, -1, -1), [K]), w), 1 / 4),
        (lambda x, w: F.linear(x.expand(4, -1, -1), w).relu() @ w, 1 / 4),
        (lambda x, w: F.linear(x.repeat(4, 1).view(4, M, K), w), 1 / 4),
        (lambda x, w: F.linear(x.repeat_interleave(4, 0).view(M, 4, K)[:, :2], w), 1 / 2),
        (lambda x, w: x[None].repeat(4, 1, 1) @ w.T[None].repeat(4, 1, 1), 1 / 4),
        (lambda x, w: x.view(2, -1, K).repeat(4, 1, 1) @ w.view(2, K, -1).repeat(4, 1, 1), 1 / 4),
        (lambda x, w: F.linear(x.repeat(2, 1) * x.exp().repeat(2, 1), w), 1 / 2),
        (lambda x, w: x.repeat(1, 2) @ w.repeat_interleave(2, 1).T, 1 / 4),
        (lambda x, w: F.linear(x.repeat(2, 1) * x.repeat_interleave(2, 0), w), 1),
        (lambda x, w: F.linear(x.repeat(4, 1)[:M], w), 1),
        (lambda x, w: F.linear(x.repeat(2, 1).flip(0).roll(3, 0), w), 1 / 2),
        (lambda x, w: F.linear(x.repeat_interleave(3, 0)[::2], w), 2 / 3),
        # As in grouped-query attention, each copy meets another matrix.
        (lambda x, w: x.view(4, -1, K) @ w.T.expand(4, -1, -1), 1),
        (lambda x, w: F.linear(x.expand(2, -1, -1) + x.view(2, -1)[:, :1, None], w), 1),
        (lambda x, w: F.linear(torch.cat([x, x.exp()]), w), 1),
        (overwritten, 1),
    ],
)
def test_work_on_copies_of_an_operand_is_counted_once(function, share):
    written = bound(export(function, (M, K), (N, K)), H100)
    left = after_algebra(written)
    assert left.work.matrix_flops == pytest.approx(share * written.work.matrix_flops)
    assert written.work.floor.matrix_flops <= left.work.matrix_flops
    assert ("broadcast or repeated" in left.algebra) == (share < 1)


MOVES = [
    lambda x: x.repeat(2, 1),
    lambda x: x.repeat_interleave(2, 0),
    lambda x: torch.cat([x, x]),
    lambda x: torch.stack([x, x], 1).flatten(0, 1),
    lambda x: x.reshape(2, -1, K).transpose(0, 1).reshape(-1, K),
    lambda x: x.reshape(-1, 2, K).transpose(0, 1).reshape(-1, K),
    lambda x: x[::2],
    lambda x: x[: len(x) // 2],
]


@pytest.mark.parametrize("seed", range(12))
def test_the_work_that_is_left_is_that_of_the_different_rows(seed):
    moves = random.Random(seed).choices(MOVES, k=5)

    def moved(x):
        return functools.reduce(lambda x, move: move(x), moves, x)

    rows = moved(torch.arange(32.0)[:, None].repeat(1, K))[:, 0]
    written = bound(export(lambda x, w: F.linear(moved(x), w), (32, K), (N, K)), H100)
    assert written.work.after_algebra().matrix_flops == 2 * len(rows.unique()) * K * N


@pytest.mark.parametrize(("axis", "weights"), [(1, 1 / 2), (0, 1)])
def test_a_layer_whose_weights_are_an_input_reads_those_of_the_columns_that_are_used(axis, weights):
    def function(x, w):
        shift, scale, gate, *_ = F.linear(x, w).chunk(6, axis)
        return shift + scale * gate

    left = after_algebra(bound(export(function, (6, K), (6 * N, K)), H100))
    assert left.work.read_bytes == pytest.approx(4 * K * (6 + weights * 6 * N))


def test_a_draw_into_a_new_tensor_reads_nothing():
    result = bound(export(lambda x: torch.empty_like(x).normal_(), (M, K)), H100)
    assert result.bytes == 4 * M * K and not result.work.uncounted
