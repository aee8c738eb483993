"""Ops that move data: each forward must agree with its planned program in float64, at two sets of sizes."""

import pytest
import torch

from experiments.random_modules import agreed_plan
from ucutlass.compiler.lowering import lower
from ucutlass.language.printer import format_program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROTARY = {"x": "BCMK", "c": "MK", "s": "MK"}
PAIRS = "h, g = c[:, ::2].contiguous(), s[:, ::2].contiguous(); "
CACHES = {"k": "BC1K", "v": "BC1K", "keys": "BCNK", "values": "BCNK", "i": "int64 1"}
# A forward, its inputs, and the launches that it takes.
CASES = {
    "half rotary": ("a, b = x.chunk(2, -1); x * c + torch.cat((-b, a), -1) * s", ROTARY, 1),
    "half rotary by slices": ("x * c + torch.cat((-x[..., K // 2 :], x[..., : K // 2]), -1) * s", ROTARY, 1),
    "rotary of halves": (
        "a, b = x.chunk(2, -1); c, s = c[:, : K // 2], s[:, : K // 2]; "
        "torch.cat((a * c - b * s, b * c + a * s), -1)",
        ROTARY,
        1,
    ),
    "interleaved rotary": (
        "x * c + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * s",
        ROTARY,
        1,
    ),
    "rotary of pairs": (
        "a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1); c, s = c[:, : K // 2], s[:, : K // 2]; "
        "torch.stack((a * c - b * s, b * c + a * s), -1).flatten(3).type_as(x)",
        ROTARY,
        1,
    ),
    "rotary at positions": (
        "a, b = x.chunk(2, -1); x * c[i][:, None] + torch.cat((-b, a), -1) * s[i][:, None]",
        {**ROTARY, "i": "int64 BM"},
        1,
    ),
    "cat": (
        "torch.cat([x.relu(), y, torch.ones(M, 2), i], 1).softmax(1)",
        {"x": "MK", "y": "MN", "i": "int64 M1"},
        1,
    ),
    "cat of many": (
        "torch.cat([x[:, :1], *x.split(3, 1)[:3], *y.chunk(2, 1)] * 2, 1)",
        {"x": "MK", "y": "MN"},
        2,
    ),
    "cat of weights": ("x @ torch.cat([weight(K, N), weight(K, M)], 1)", {"x": "MK"}, 2),
    "stack": ("torch.stack([x, y.exp(), x], 1) + 1", {"x": "MK", "y": "MK"}, 1),
    "pad": ("F.pad(x.exp(), (1, 2, -1, 3), value=0.5)", {"x": "BMK"}, 1),
    "pad to a size": ("F.pad(i, (0, N))", {"i": "int64 MK", "x": "N"}, 1),
    **{
        f"{mode} pad": (f"F.pad(x, (2, 1, 0, 3), '{mode}')", {"x": "BMK"}, 1)
        for mode in ("reflect", "replicate", "circular")
    },
    "roll": ("x.roll((1, -3), (0, 2)) + x.flip(0, 1) * x.roll(K // 2, -1)", {"x": "BMK"}, 1),
    "diff": (
        "x.diff(dim=0), (i.diff(prepend=i[:, :1] - 1) != 1).cumsum(-1)",
        {"x": "MK", "i": "int64 MK"},
        2,
    ),
    "windows": ("x.unfold(1, 3, 2).sum(-1) + 1", {"x": "BMK"}, 1),
    "flat roll": ("x.roll(5)", {"x": "MK"}, 1),
    "repeat": ("x.repeat(2, 1, 3).repeat_interleave(2, 1).tile(2)", {"x": "MK"}, 2),
    "nearest": (
        "F.interpolate(x, scale_factor=2) + F.interpolate(y, (2 * M, 2 * K))",
        {"x": "BCMK", "y": "BC42"},
        1,
    ),
    "nearest from centres": (
        "F.interpolate(x, None, 2, 'nearest-exact'), F.interpolate(y, (3, 5), mode='nearest-exact')",
        {"x": "BCMK", "y": "BC42"},
        2,
    ),
    "filled masks": (
        "b = torch.ones_like(x, dtype=torch.bool); "
        "~(b & (x > 0)) * x, ~(x.new_zeros((), dtype=b.dtype) | (x > 0))",
        {"x": "MK"},
        2,
    ),
    "logspace": ("x * torch.logspace(-1, 1, K) + torch.logspace(0, 3, K, 2)", {"x": "MK"}, 1),
    "bilinear": ("F.interpolate(x, scale_factor=1.5, mode='bilinear')", {"x": "BC4K"}, 1),
    "aligned trilinear": (
        "F.interpolate(x, (5, K, 3), mode='trilinear', align_corners=True)",
        {"x": "B2CMK"},
        1,
    ),
    "arange": (
        "x * torch.arange(K) + (torch.arange(1, 2 * M, 2)[:, None] > torch.arange(K)[None])",
        {"x": "MK"},
        1,
    ),
    "constructors": (
        "torch.eye(M, K), torch.linspace(-1, 1, K), x.new_full((M, 2), 3), "
        "torch.arange(M * K).view(M, K) % K, "
        "torch.arange(0.5, K), torch.zeros_like(x, dtype=torch.bool), torch.arange(K) * float(K)",
        {"x": "MK"},
        7,
    ),
    "embedding": (
        "F.layer_norm(F.embedding(i, weight(N, K)) + F.embedding(torch.arange(M), weight(24, K)), (K,))",
        {"i": "int64 BM"},
        1,
    ),
    "gather": ("x.gather(1, i) + x.gather(0, i)", {"x": "MK", "i": "int64 BC"}, 1),
    "take along": (
        "x.take_along_dim(i, 1), x.take_along_dim(99 * i[:1] - 1, -1)",
        {"x": "MK", "i": "int64 MC"},
        2,
    ),
    "mask filled in place": (
        "h = torch.zeros_like(x); h.masked_fill_(y > 0, -9.0); (x + h[None]).softmax(-1)",
        {"x": "MK", "y": "MK"},
        1,
    ),
    "stack of many": ("torch.stack([x, y] * 33)", {"x": "MK", "y": "MK"}, 9),
    "gather at a reduction": ("i.gather(1, x.argmax(1, True))", {"x": "MK", "i": "int64 MK"}, 1),
    "index_select": ("x.index_select(1, i).index_select(0, i[0])", {"x": "BMK", "i": "int64 N"}, 2),
    "advanced": (
        "x[i - 2], x[:, i, -i], x[i, :, i[0]], x[torch.arange(B), i[:, 0]]",
        {"x": "BMK", "i": "int64 BC"},
        4,
    ),
    "cache": ("keys.index_copy_(2, i, k.tanh()); values.index_copy_(2, i, v); keys + values", CACHES, 2),
    "cache by slices": ("keys[:, :, 3:4] = k.tanh(); values[:, :, 3:4] = v; keys + values", CACHES, 2),
    "cache by indices": ("keys[:, :, i] = k.tanh(); values[:, :, i] = v; keys[0] + values[1]", CACHES, 2),
    "one cache for both": ("keys[0, :, i] = k[0]; keys[1, :, i] = v[0]; keys.sum(0)", CACHES, 3),
    "cache that was read": ("h = keys * 2; keys.index_copy_(2, i, k); h + keys", CACHES, 3),
    "stored and returned": ("h = k.exp(); keys.index_copy_(2, i, h); h", CACHES, 1),
    "filled slices": ("h = torch.zeros_like(x); h[:, :2] = x[:, 1:3].exp(); h[1] = 4; h + x", {"x": "MK"}, 4),
    "index_add": (
        "torch.zeros_like(x).index_add(0, i, y.exp(), alpha=2)",
        {"x": "MK", "y": "NK", "i": "int64 N"},
        2,
    ),
    "scatter": (
        "x.scatter(1, i[:, :1], x), x.scatter(0, i, 2.0), x.scatter_add(1, i, x), "
        "x.index_fill(1, i[0] - 1, 7)",
        {"x": "MK", "i": "int64 BC"},
        7,
    ),
    "sorts": ("*x.sort(), *x.topk(3, 0), x.argsort(0, True), x.topk(1, largest=False)[1]", {"x": "MK"}, 4),
    "routing": (
        "w, e = x.softmax(-1).topk(2); e, order = e.flatten().sort(stable=True); "
        "(e[None] <= torch.arange(K)[:, None]).sum(1).int(), x[order // 2] * w.flatten()[order, None]",
        {"x": "MK"},
        5,
    ),
    "any and all": ("(x > 1).any(1), (x > -2).all(0, True), x.relu().any()", {"x": "MK"}, 3),
    "a residual and its norm": ("r = x + y; F.rms_norm(r, (K,), weight(K)), r", {"x": "MK", "y": "MK"}, 1),
    "rotated into a cache": (
        "a, b = k.chunk(2, -1); keys[:, :, i] = k * c[i] + torch.cat((-b, a), -1) * s[i]; "
        "values.index_copy_(2, i, v); keys + values",
        {**CACHES, "c": "MK", "s": "MK"},
        2,
    ),
    "cast after a store": (
        "h = x.clone(); h[0] = y[1]; h.half(), h.to(h.dtype), h.t().reshape(-1), h.t().contiguous()",
        {"x": "MK", "y": "MK"},
        5,
    ),
    "copies before a store": (
        "h = x.exp(); a, b = h.t().reshape(-1), h.t().contiguous(); h[0] = y[1]; a, b, h",
        {"x": "MK", "y": "MK"},
        4,
    ),
    "sums in place": (
        "h = x.clone(); h.index_add_(0, i, y); h.scatter_add_(0, i[:, None], y); h",
        {"x": "MK", "y": "NK", "i": "int64 N"},
        3,
    ),
    "a constant that wraps": ("torch.full((K,), -1).to(torch.uint8) + x", {"x": "MK"}, 1),
    "movedim": ("x.movedim(-1, 0).exp() + x.moveaxis((0, 1), (1, 2))", {"x": "BMK"}, 1),
    "index_put": ("x.index_put((i, i), y, accumulate=True)", {"x": "MK", "y": "N", "i": "int64 N"}, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_stages_move_the_data(name):
    source, inputs, launches = CASES[name]
    program = agreed_plan(source, **inputs).program
    lowered = lower(program)
    assert (lowered.typed.torch_ops, lowered.typed.weight_ops) == ((), ()), format_program(program)
    assert lowered.launches == launches, format_program(program)


@pytest.mark.parametrize(
    "name", ["half rotary", "rotary of pairs", "index_add", "sums in place", "cache", "bilinear"]
)
def test_half_types_are_kept(name):
    source, inputs, _ = CASES[name]
    assert lower(agreed_plan(source, torch.bfloat16, **inputs).program).typed.torch_ops == ()


@pytest.mark.parametrize(
    ("source", "left"),
    [
        ("j.square(), j**3, 2 ** (31 * i - 1), j.relu()", ()),
        ("j**i", ("aten.pow",)),
        ("j.masked_fill(i > 1, 0.0)", ("aten.masked_fill",)),
        ("torch.arange(0.5, 5, 1.5, dtype=torch.int64) + j[0, 0]", ("aten.arange",)),
    ],
)
def test_wide_integers_do_not_pass_through_floats(source, left):
    program = agreed_plan(f"j = (i - 1) * 987654321; {source}", i="int64 MK").program
    assert lower(program).typed.torch_ops == left
    assert "to_i64" not in format_program(program)


def test_a_circular_pad_that_also_crops_wraps_around_the_rest():
    agreed_plan("F.pad(x, (3, -2), 'circular') + 1", x="BMK")


def test_nearest_resampling_stays_with_pytorch_where_fp32_picks_another_neighbour():
    program = agreed_plan("F.interpolate(x, 46) + 1", x="BMN").program
    assert lower(program).typed.torch_ops == ("aten.upsample_nearest1d",)
