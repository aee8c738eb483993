"""The GEMM for few rows and quantised operands, against PyTorch in float64, and its traffic."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import ucutlass
from ucutlass.compiler.lowering import headers, lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.language.ir import DTYPES
from ucutlass.reference.interpreter import simulate
from ucutlass.transforms.options import with_configs

pytestmark = pytest.mark.kernel

LONG_K = """ucutlass 1
input x: bf16[M=16, K=51200]
param w: bf16[N=64, K]
param b: bf16[N]
y: f32[M, N] = gemm(x, w.T) >> gelu(it + b)
return y"""

GATED = """ucutlass 1
input x: bf16[M=16, K=4096]
param w: bf16[N=28672, K]
y: bf16[M, F=14336] = gemm(x, w.T).window(2) >> silu(take(it, 0)) * take(it, 1)
return y"""

INT4 = """ucutlass 1
input x: bf16[M=8, K=4096]
param w: u8[N=14336, H=2048]
param s: bf16[G=32, N]
scale: bf16[N, G] = aten.t(s)
y = gemm(x, dequantize(w, scale=scale, zero=8, group=128, bits=4).T)
return y"""

INT8_MANY_ROWS = """ucutlass 1
input x: bf16[B=2, M=4096, K=4096]
param w: i8[B, K, N=14336]
param s: f32[B, G=128, N]
param z: f32[B, G, N]
param o: f32[B, G, N]
y = gemm(x, dequantize(w, scale=s, zero=z, offset=o, group=32)).with_output(f32).with_tile(64, 128, 64)
return y"""

BLOCKS = """ucutlass 1
input x: e4m3[M=4096, K=4096]
input xs: f32[M, G=32]
param w: e4m3[N=14336, K]
param s: f32[G, N]
scale: f32[N, G] = aten.t(s)
y: f32[M, N] = gemm(dequantize(x, scale=xs, group=128), dequantize(w, scale=scale, group=128).T)
return y"""

E4M3_WEIGHTS = """ucutlass 1
input x: f16[M=16, K=4096]
param w: e4m3[N=512, K]
y: f32[M, N] = gemm(x, w.T)
return y"""

INTEGERS = """ucutlass 1
input x: i8[M=4096, K=4096]
param w: i8[N=14336, K]
y = gemm(x, w.T)
return y"""

# The least, a ragged tile with a short last group, and several tiles that reuse the pipeline's buffers.
SIZES = [(1, 8, 32), (13, 70, 1000), (67, 264, 2816)]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def codes(*shape, dtype):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def error(result, exact):
    assert result.shape == exact.shape and result.is_contiguous()
    return ((result.cpu().double() - exact).norm() / exact.norm()).item()


def run(text, device, *inputs, **params):
    return ucutlass.compile(text)(
        *(x.to(device) for x in inputs), params={k: v.to(device) for k, v in params.items()}
    )


def for_each_k(table, group, k):
    """From [..., groups, N] to [..., K, N]."""
    return table.double().repeat_interleave(group, -2)[..., :k, :]


def int4_weights(n, k):
    w, s = codes(n, k // 2, dtype=torch.uint8), normal(-(-k // 128), n, dtype=torch.bfloat16)
    values = torch.stack((w % 16, w // 16), -1).flatten(1).T.double() - 8
    return {"w": w, "s": s}, (values * for_each_k(s, 128, k)).bfloat16().double()


@pytest.mark.parametrize(("m", "n", "k"), [*SIZES, (16, 64, 8200)])
def test_parts_of_a_long_k_are_added_in_a_cluster_and_then_by_a_second_kernel(device, m, n, k):
    x, w, b = (normal(*shape, dtype=torch.bfloat16) for shape in ((m, k), (n, k), (n,)))
    assert error(run(LONG_K, device, x, w=w, b=b), F.gelu(x.double() @ w.double().T + b.double())) < 2e-6


def test_the_parts_are_added_in_one_order_however_the_blocks_run():
    x, w, b = (normal(*shape, dtype=torch.bfloat16) for shape in ((16, 8192), (64, 8192), (64,)))
    kernels = [ucutlass.compile(LONG_K, emulator=ucutlass.Emulator(sms, seed=sms)) for sms in (4, 24)]
    assert kernels[0].launches == 2
    assert torch.equal(*(kernel(x, params={"w": w, "b": b}) for kernel in kernels))


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_a_gate_and_its_up_projection_meet_in_the_epilogue(device, m, n, k):
    x, w = normal(m, k, dtype=torch.bfloat16), normal(n, k, dtype=torch.bfloat16)
    gate, up = (x.double() @ w.double().T).unflatten(1, (-1, 2)).unbind(2)
    assert error(run(GATED, device, x, w=w), F.silu(gate) * up) < 3e-3


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_int4_weights_are_expanded_to_what_eager_makes_of_them(device, m, n, k):
    x, (params, weights) = normal(m, k, dtype=torch.bfloat16), int4_weights(n, k)
    assert error(run(INT4, device, x, **params), (x.double() @ weights).bfloat16().double()) < 3e-4


@pytest.mark.wide
def test_a_planted_swap_of_the_nibbles_is_caught(monkeypatch, device):
    planted = headers()["dequantize.cuh"].replace("codes * 0x1001u", "codes << 16 | codes >> 4")
    monkeypatch.setattr("ucutlass.compiler.kernel.headers", lambda: headers() | {"dequantize.cuh": planted})
    x, (params, weights) = normal(8, 256, dtype=torch.bfloat16), int4_weights(64, 256)
    assert error(run(INT4, device, x, **params), x.double() @ weights) > 0.5


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_int8_weights_take_a_scale_a_zero_and_an_offset_for_each_group_of_each_matrix(device, m, n, k):
    x, w = normal(2, m, k, dtype=torch.bfloat16), codes(2, k, n, dtype=torch.int8)
    s, z, o = normal(3, 2, -(-k // 32), n) * torch.tensor([1, 50, 50]).view(3, 1, 1, 1)
    weights = ((w - for_each_k(z, 32, k)) * for_each_k(s, 32, k) + for_each_k(o, 32, k)).bfloat16().double()
    assert error(run(INT8_MANY_ROWS, device, x, w=w, s=s, z=z, o=o), x.double() @ weights) < 1e-4


@pytest.mark.parametrize(("m", "n", "k"), [*SIZES[:2], (131, 136, 1152)])
def test_fp8_sums_are_scaled_for_each_block_as_they_are_promoted(device, m, n, k):
    x, w = normal(m, k, dtype=torch.float8_e4m3fn), normal(n, k, dtype=torch.float8_e4m3fn)
    xs, s = normal(m, -(-k // 128)), normal(-(-k // 128), n)
    exact = (x.double() * for_each_k(xs.T, 128, k).T) @ (w.double().T * for_each_k(s, 128, k))
    assert error(run(BLOCKS, device, x, xs, w=w, s=s), exact) < 3e-4


@pytest.mark.wide
def test_every_e4m3_weight_is_expanded_exactly_on_ampere():
    w = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None].expand(256, 2).contiguous()
    kernel = ucutlass.compile(E4M3_WEIGHTS, gpu="a100-sxm", emulator=ucutlass.Emulator(gpu="a100-sxm"))
    result = kernel(torch.eye(2, dtype=torch.float16), params={"w": w})
    torch.testing.assert_close(result, w.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.wide
@pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm"])
def test_a_product_of_integers_is_exact_beyond_what_a_float_holds(gpu):
    x, w = codes(131, 2200, dtype=torch.int8), codes(70, 2200, dtype=torch.int8)
    x[0], w[0] = 127, -127
    w[0, 0] = 0
    result = ucutlass.compile(INTEGERS, gpu=gpu, emulator=ucutlass.Emulator(gpu=gpu))(x, params={"w": w})
    assert result.dtype == torch.int32 and result[0, 0].float().int() != result[0, 0]
    assert torch.equal(result, x.int() @ w.int().T)


def test_the_simulation_of_rounding_follows_the_kernel():
    x, (params, _) = normal(8, 2048, dtype=torch.bfloat16), int4_weights(64, 2048)
    result = ucutlass.compile(INT4, emulator=ucutlass.Emulator())(x, params=params)
    (simulated,) = simulate(lower(ucutlass.parse(INT4)), [x], params)
    assert error(result, simulated.double()) < 0.1 * error(result, ucutlass.interpret(INT4, x, params=params))


@pytest.mark.parametrize(
    ("text", "sizes"),
    [(INT4, {"N": 512}), (GATED, {"N": 512, "F": 256}), (LONG_K, {}), (BLOCKS, {"M": 256, "N": 256})],
    ids=["int4", "gated", "long K", "blocks"],
)
def test_the_model_counts_the_bytes_that_the_kernel_moves(text, sizes):
    """The kernel is that of the full size, and runs two of its tiles."""
    emulator = ucutlass.Emulator()
    full, gpu = lower(for_gpu(ucutlass.parse(text), emulator.gpu)), emulator.gpu
    if full.configs["y"].options.schedule != "swapped":
        pytest.skip("this card gives the stage to another kernel")
    program = with_configs(full.program, full.configs)
    program = replace(program, dims=tuple((dict(program.dims) | sizes).items()))
    given = {
        x.name: normal(*program.sizes(x.type.shape), dtype=getattr(torch, DTYPES[x.type.dtype].torch))
        for x in program.tensors
    }
    ucutlass.compile(text, emulator=emulator)(*(given[x.name] for x in program.inputs), params=given)
    moved = emulator.counts.global_bytes_read + emulator.counts.global_bytes_written
    assert lower(program).stages["y"].cost(gpu).l2_bytes == pytest.approx(moved, rel=0.005)
    assert text is BLOCKS or moved <= 1.15 * (sum(x.nbytes for x in given.values()))


@pytest.mark.parametrize("text", [LONG_K, GATED, INT4, INT8_MANY_ROWS, BLOCKS], ids=range(5))
def test_no_kernel_spills_or_serialises_its_wgmmas(text):
    for kernel in ucutlass.compile(text).resources:
        assert kernel.registers > 0 and (kernel.spill_bytes, kernel.stack_bytes, kernel.serialized) == (
            0,
            0,
            False,
        )
