"""The attention kernels against PyTorch in float64. Each is built once, and runs at many sizes."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import ucutlass
from ucutlass.errors import InputError

pytestmark = pytest.mark.kernel

KEY, QUERY = "position(it, -1)", "position(it, -2)"
PREFILL = f"""ucutlass 1
input q: bf16[B=2, H=32, T=4096, E=128]
input k: bf16[B, G=8, S=4096, E]
input v: bf16[B, G, S, E]
input cos: bf16[T, E]
input gate: f32[H, 1, 1]
y = attention(q, k, v).order(0, 2, 1, 3)
    >> scores(it * cos + q[:, :, :, (position(it, -1) + E // 2) % E])
    >> where(le({KEY}, {QUERY} + (S - T)), it / sqrt(E), -inf)
    >> attend(safe_softmax(it))
    >> it * gate
return y"""
DECODE = f"""ucutlass 1
input q: f16[B=4, H=32, T=1, E=128]
input k: f16[P=2048, G=8, L=16, E]
input v: f16[P, G, L, E]
input table: i32[B, N=512]
input lengths: i64[B, 1, 1, 1]
y = attention(q, k, v, table).with_split(3) >> softmax(where(lt({KEY}, lengths), it / sqrt(E), -inf))
return y"""
# Soft caps, ALiBi, a bias and a sliding window, for heads of two sizes.
WINDOW = f"""ucutlass 1
input q: f32[B=2, H=8, T=2048, E=72]
input k: f32[B, H, S=2048, E]
input v: f32[B, H, S, V=40]
input bias: f32[T, S]
y = attention(q, k, v){{}}
    >> 5 * tanh(it / 20) + bias + ({KEY} - {QUERY}) * exp2(-1.0 - position(it, 1))
    >> softmax(where(le(abs({QUERY} - {KEY}), 150), it, -inf))
return y"""
RELU = """ucutlass 1
input q: f16[H=12, T=1024, E=16]
input k: f16[H, T, E]
input v: f16[H, T, V=256]
y = attention(q, k, v).with_tile(64, 64, 16).with_split(2) >> tril(relu(it))
return y"""


def error(result, exact):
    assert result.shape == exact.shape
    return ((result.cpu().double() - exact).norm() / exact.norm()).item()


def run(kernel, device, *inputs):
    assert not any(each.spill_bytes or each.serialized for each in kernel.resources)
    return kernel(*(x.to(device) for x in inputs))


def prefill_inputs(b, g, group, t, s, e):
    """Queries, keys and values are views of one tensor, as a fused projection leaves them."""
    both = torch.randn(b, max(t, s), g * (group + 2), e).bfloat16().transpose(1, 2)
    q, k, v = both.split([g * group, g, g], 1)
    return q[:, :, :t], k[:, :, :s], v[:, :, :s], torch.randn(t, e).bfloat16(), torch.randn(g * group, 1, 1)


def prefill(q, k, v, cos, gate):
    q, k, v, cos = (x.double() for x in (q, k, v, cos))
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    rotated = q * cos + q.roll(-(q.shape[3] // 2), 3)
    return (F.scaled_dot_product_attention(rotated, k, v, visible, enable_gqa=True) * gate).transpose(1, 2)


@pytest.mark.parametrize(
    "sizes", [(2, 2, 4, 70, 70, 128), (1, 1, 3, 50, 420, 72), (1, 2, 1, 300, 40, 20), (1, 1, 1, 1, 1, 1)]
)
def test_grouped_causal_heads_with_a_prologue_and_an_epilogue(device, sizes):
    """With more queries than keys, the first see none, and give zeros."""
    torch.manual_seed(0)
    inputs = prefill_inputs(*sizes)
    kernel = ucutlass.compile(PREFILL)
    result = run(kernel, device, *inputs)
    assert error(result, prefill(*inputs)) < 6e-3
    assert kernel.launches == 1 and result.is_contiguous()


def test_a_causal_mask_skips_the_hidden_tiles(card):
    """A B200's block has 256 rows, so more of its tiles lie on the diagonal."""
    emulator = ucutlass.Emulator()
    ucutlass.compile(PREFILL, emulator=emulator)(*prefill_inputs(1, 1, 1, 1024, 1024, 128))
    share = emulator.counts.wgmma_multiply_adds / (2 * 1024 * 1024 * 128)
    assert 0.5 < share <= (0.625 if card == "b200" else 0.6)


def test_sizes_that_the_kernel_cannot_take_are_refused(device):
    kernel = ucutlass.compile(PREFILL)
    with pytest.raises(InputError, match="takes at most 128 elements in a head"):
        run(kernel, device, *prefill_inputs(1, 1, 1, 8, 8, 136))
    q, k, v, cos, gate = prefill_inputs(1, 2, 2, 8, 8, 16)
    with pytest.raises(InputError, match="do not divide"):
        run(kernel, device, q[:, :3], k, v, cos, gate[:3])


def paged_inputs(lengths, group, page, e):
    """Whatever no sequence uses is NaN. Also gives the exact result."""
    count = -(-max(lengths) // page) + 1
    table = torch.randperm(len(lengths) * count).view(-1, count)
    q = torch.randn(len(lengths), 2 * group, 1, e).half()
    k, v = torch.full((2, table.numel(), page, 2, e), math.nan).half().transpose(2, 3)
    exact = torch.full(q.shape, math.nan).double()
    for b, length in enumerate(lengths):
        keys, values = torch.randn(2, 2, length, e).half()
        pages, slots = table[b, torch.arange(length) // page], torch.arange(length) % page
        k[pages, :, slots], v[pages, :, slots] = keys.transpose(0, 1), values.transpose(0, 1)
        if length:
            exact[b] = F.scaled_dot_product_attention(
                q[b].double(), keys.double(), values.double(), enable_gqa=True
            )
    return (q, k, v, table.int(), torch.tensor(lengths).view(-1, 1, 1, 1)), exact


@pytest.mark.parametrize("seed", range(3))
def test_decoding_from_pages_is_split_along_the_keys(device, seed):
    """A plain softmax of no keys is NaN, as in PyTorch."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [rng.randint(400, 700), rng.randint(1, 40), 0]
    inputs, exact = paged_inputs(lengths, rng.randint(1, 20), rng.randint(1, 40), rng.choice([128, 24, 100]))
    kernel = ucutlass.compile(DECODE)
    result = run(kernel, device, *inputs)
    assert error(result[:2], exact[:2]) < 6e-4 and result[2].isnan().all()
    assert kernel.launches == 2


def test_decoding_reads_each_valid_key_once_and_no_other():
    emulator = ucutlass.Emulator()
    ucutlass.compile(DECODE, emulator=emulator)(*paged_inputs([333, 21], 4, 16, 128)[0])
    moved = emulator.counts.bytes_by_tensor
    assert moved["k"] + moved["v"] == 2 * (333 + 21) * 2 * 128 * 2


@pytest.mark.wide
@pytest.mark.parametrize(
    ("gpu", "options", "limit"),
    [
        (None, "", 2e-5),
        ("a100-sxm", "", 2e-5),
        pytest.param("l40s", ".with_precision(fp32)", 2e-6, marks=pytest.mark.wide),
    ],
)
def test_custom_scores_in_fp32(device, gpu, options, limit):
    kernel = ucutlass.compile(WINDOW.format(options), gpu=gpu)
    torch.manual_seed(0)
    for t, s, e, width in [(520, 600, 72, 40), (37, 21, 9, 5)]:
        q, k, v, bias = (
            torch.randn(1, 2, t, e),
            torch.randn(1, 2, s, e),
            torch.randn(1, 2, s, width),
            torch.randn(t, s),
        )
        apart = torch.arange(s) - torch.arange(t)[:, None]
        scores = (
            5 * (q.double() @ k.double().mT / 20).tanh() + bias + apart * torch.tensor([[[0.5]], [[0.25]]])
        )
        exact = scores.masked_fill(apart.abs() > 150, -math.inf).softmax(-1) @ v.double()
        assert error(run(kernel, device, q, k, v, bias), exact) < limit + 2e-6


def test_weights_other_than_a_softmax(device):
    kernel = ucutlass.compile(RELU)
    torch.manual_seed(0)
    for t, e, width in [(330, 16, 256), (17, 8, 136)]:
        q, k, v = (torch.randn(2, t, n).half() for n in (e, e, width))
        assert (
            error(run(kernel, device, q, k, v), (q.double() @ k.double().mT).relu().tril() @ v.double())
            < 6e-4
        )
