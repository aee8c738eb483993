"""Compiled kernels against PyTorch in float64. `make test-gpu` runs the same tests on hardware.

Each program here costs a build of a minute or so, and so covers several options at once.
"""

import ctypes
import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ucutlass
from ucutlass.codegen.encoding import encode_scalar
from ucutlass.codegen.scalar_function import epilogue_function
from ucutlass.compiler.lowering import headers, lower
from ucutlass.language.ir import DTYPES
from ucutlass.language.kinds.gemm import GemmStage
from ucutlass.language.ops import COMPARISONS, INTEGER_CASTS, OPS, TO_F64
from ucutlass.language.terms import reachable
from ucutlass.language.types import infer_types
from ucutlass.reference.draws import draw_normal, draw_uniform, keeps
from ucutlass.reference.interpreter import simulate
from ucutlass.runtime.devices import open_device
from ucutlass.runtime.plan import Source, evaluate
from ucutlass.runtime.toolchain import build_all

pytestmark = pytest.mark.kernel

compiled = functools.cache(ucutlass.compile)

# What `optimize` makes of the demo's task.
LINEAR = """ucutlass 1
input x: f32[M=1024, K=8192]
param w: f32[N=8192, K]
param b: f32[N]
y = gemm(x, w.T) >> gelu(it + b)
return y"""

STREAM_K = """ucutlass 1
input a: f32[K=65536, M=256]
input b: f32[K, N=250]
y = gemm(a.T, b).with_precision(tf32)
return y"""

OPERANDS = """ucutlass 1
input a: f16[K=512, M=1024]
input b: f16[K, N=512]
input first: f16[M, N]
input second: f32[M, N]
input column: f16[M, 1]
param row: f32[N]
param scalar: f16[]
y = gemm(a.T, b).with_tile(64, 64, 32).with_cluster(2, 2).with_schedule(pingpong)
      .with_raster(along_m).with_swizzle(2).with_output(f32)
    >> z = it * scalar / sqrt(K) >> it * column + row >> (it + first) * second - z
return y"""

EVERY_OP = {
    "add": ("x + 2", lambda x: x + 2),
    "sub": ("2 - x", lambda x: 2 - x),
    "mul": ("x * x", lambda x: x * x),
    "div": ("3 / x + x / 7", lambda x: 3 / x + x / 7),
    "neg": ("-x", torch.neg),
    "min": ("min(x, 0.5)", lambda x: x.clamp(max=0.5)),
    "max": ("max(x, 0.5)", lambda x: x.clamp(min=0.5)),
    "clamp": ("clamp(x, -1, 2)", lambda x: x.clamp(-1, 2)),
    "abs": ("abs(x)", torch.abs),
    "pow": ("pow(x, 5) + pow(x, 3) + pow(x, -1)", lambda x: x**5 + x**3 + x**-1),
    "leaky_relu": ("leaky_relu(x, 0.2)", lambda x: F.leaky_relu(x, 0.2)),
    "gelu_tanh": ("gelu_tanh(x)", lambda x: F.gelu(x, approximate="tanh")),
    "softplus": ("softplus(x, 2, 15)", lambda x: F.softplus(x, 2, 15)),
    "elu": ("elu(x, 0.5)", lambda x: F.elu(x, 0.5)),
    "to_f16": ("to_f16(x)", torch.Tensor.half),
    "to_bf16": ("to_bf16(x)", torch.Tensor.bfloat16),
    "to_e8m0": ("to_e8m0(x)", lambda x: x.to(torch.float8_e8m0fnu)),
    "to_e4m3": ("to_e4m3(x)", lambda x: x.to(torch.float8_e4m3fn)),
    "floor_divide": ("x // 0.75 + x // -2", lambda x: x // 0.75 + x // -2),
    "remainder": ("x % -0.75", lambda x: x % -0.75),
    "fmod": ("fmod(x, 0.75)", lambda x: x.fmod(0.75)),
    **{
        f"to_{name}": (f"to_{name}(x)", lambda x, name=name: x.to(getattr(torch, DTYPES[name].torch)))
        for name in INTEGER_CASTS
    },
    "and": ("and(to_i16(x), 5)", lambda x: x.short() & 5),
    "or": ("or(to_i16(x), 5)", lambda x: x.short() | 5),
    "xor": ("xor(to_i16(x), 5)", lambda x: x.short() ^ 5),
    "not": ("not(to_i16(x))", lambda x: ~x.short()),
    "shift_left": ("shift_left(3, to_i8(x))", lambda x: 3 << x.char().long()),
    "shift_right": ("shift_right(-99, to_i8(x))", lambda x: -99 >> x.char().long()),
    "keeps": ("keeps(77, to_i64(x), 0.4)", lambda x: keeps(torch.tensor(77), x.long(), 0.4)),
    "draw_uniform": (
        "draw_uniform(77, to_i64(x * 99))",
        lambda x: draw_uniform(torch.tensor(77), x.float() * 99),
    ),
    "draw_normal": (
        "draw_normal(77, to_i64(x * 99))",
        lambda x: draw_normal(torch.tensor(77), x.float() * 99),
    ),
    "checked": ("checked(to_i16(x))", torch.Tensor.short),
    "where": ("where(gt(x, 1), x, 3)", lambda x: torch.where(x > 1, x, 3)),
    "triu": ("triu(x, 3)", lambda x: x[None].triu(3)[0]),
    "tril": ("tril(x, 3)", lambda x: x[None].tril(3)[0]),
    **{op: (f"{op}(x, 25)", functools.partial(getattr(torch, op), other=25)) for op in COMPARISONS},
}
PLAIN_OPS = [op for op in OPS if op not in (*EVERY_OP, TO_F64)]
EVERY_OP |= {op: (f"{op}(x)", getattr(F, op, None) or getattr(torch, op)) for op in PLAIN_OPS}


def uniform(*shape, device, dtype=torch.float32):
    return (torch.rand(shape) * 2 - 1).to(device, dtype)


def error(result, exact):
    assert result.shape == exact.shape and result.is_contiguous()
    return ((result.double() - exact).norm() / exact.norm()).item()


def linear_case(m, n, k, device):
    torch.manual_seed(m + n + k)
    x, w, b = uniform(m, k, device=device), uniform(n, k, device=device) / k**0.5, uniform(n, device=device)
    return x, {"w": w, "b": b}, F.gelu(F.linear(x.double(), w.double(), b.double()))


def test_the_default_kernel_is_right_at_ragged_sizes_with_several_tiles_and_promotions(device):
    x, params, exact = linear_case(264, 520, 1608, device)
    assert error(compiled(LINEAR)(x, params=params), exact) < 1e-5


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 200), st.integers(1, 300), st.integers(1, 600))
def test_one_binary_serves_any_size_aligned_or_not(device, m, n, k):
    x, params, exact = linear_case(m, n, k, device)
    torch.testing.assert_close(compiled(LINEAR)(x, params=params).double(), exact, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("text", [LINEAR, STREAM_K], ids=["linear", "stream_k"])
def test_default_kernels_neither_spill_nor_serialise_wgmma(text):
    for kernel in compiled(text).resources:
        assert kernel.registers > 0 and (kernel.spill_bytes, kernel.serialized) == (0, False)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda t: t.mT.contiguous().mT if t.dim() == 2 else t.repeat_interleave(2)[::2],
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
        lambda t: F.pad(t, (1, 2), value=math.nan)[..., 1:-2],
        lambda t: (-t)._neg_view(),
    ],
    ids=["strided", "misaligned", "sliced", "negated"],
)
def test_a_tensor_in_an_unusual_layout_is_read_rightly(device, disguise):
    x, params, exact = linear_case(40, 24, 72, device)
    result = compiled(LINEAR)(disguise(x), params={name: disguise(t) for name, t in params.items()})
    assert error(result, exact) < 1e-5


def test_an_expanded_input_and_an_empty_batch(device):
    x, params, exact = linear_case(1, 24, 72, device)
    assert error(compiled(LINEAR)(x.expand(5, -1), params=params), exact.expand(5, -1)) < 1e-5
    assert compiled(LINEAR)(x[:0], params=params).shape == (0, 24)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, p: ((x[:, 1:],), p), r"x has shape \[8, 71\], not \[M=8, K=72\]|not \[M, K=72\]"),
        (lambda x, p: ((x[0],), p), "x has shape"),
        (lambda x, p: ((x.double(),), p), "made for torch.float32"),
        (lambda x, p: ((x, x), p), "expected 1 inputs"),
        (lambda x, p: ((x.tolist(),), p), "must be a dense tensor"),
        (lambda x, p: ((x,), {"w": p["w"]}), "b must be a dense tensor"),
        (lambda x, p: ((x,), {**p, "b": p["b"].to("meta")}), "b is on meta"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(device, change, words):
    inputs, params = change(*linear_case(8, 24, 72, device)[:2])
    with pytest.raises(ucutlass.InputError, match=words):
        compiled(LINEAR)(*inputs, params=params)


def test_a_weight_is_packed_once_and_again_when_it_changes():
    emulator = ucutlass.Emulator()
    kernel = ucutlass.compile(LINEAR, emulator=emulator)
    x, params, _ = linear_case(8, 24, 72, "cpu")

    def launches_and_error():
        before = emulator.counts.launches
        exact = F.gelu(F.linear(x.double(), params["w"].double(), params["b"].double()))
        return error(kernel(x, params=params), exact) < 1e-5, emulator.counts.launches - before

    assert launches_and_error() == (True, 3)
    assert launches_and_error() == (True, kernel.launches) == (True, 2)
    params["w"].mul_(2)
    assert launches_and_error() == (True, 3)
    params["w"].data.mul_(2)
    assert launches_and_error() == (False, 2)
    kernel.repack()
    assert launches_and_error() == (True, 3)
    with torch.inference_mode():
        params["w"] = params["w"] * 1
        assert launches_and_error() == (True, 3)
        params["w"].mul_(2)
        assert launches_and_error() == (True, 3)


def test_the_simulation_predicts_the_bias_of_a_long_sum(device):
    torch.manual_seed(0)
    x, params = torch.rand(16, 8192), {"w": torch.rand(16, 8192), "b": torch.zeros(16)}
    exact = x.double() @ params["w"].double().T
    result = compiled(LINEAR)(x.to(device), params={name: t.to(device) for name, t in params.items()})
    (predicted,) = simulate(lower(ucutlass.parse(LINEAR)), [x], params)
    bias, predicted_bias = ((values.cpu() / exact - 1).mean().item() for values in (result, predicted))
    assert -6e-6 < bias < 0
    assert bias == pytest.approx(predicted_bias, rel=0.6 if device == "cuda" else 0.2)


@pytest.mark.parametrize(("m", "n", "k"), [(136, 250, 2100), (264, 266, 1100), (5, 3, 7)])
def test_stream_k_in_tf32_with_both_operands_turned_and_a_width_that_tma_cannot_store(device, m, n, k):
    assert lower(ucutlass.parse(STREAM_K)).configs["y"].scheduler == "stream_k"
    a, b = uniform(k, m, device=device), uniform(k, n, device=device)
    for _ in range(2):
        assert 1e-5 < error(compiled(STREAM_K)(a, b), a.double().T @ b.double()) < 6e-4


def test_promotion_keeps_an_infinite_sum_infinite(device):
    a, b = torch.ones(1200, 8, device=device), torch.ones(1200, 8, device=device)
    a[3, 0], a[3, 1], a[3, 2] = math.inf, -math.inf, math.nan
    torch.testing.assert_close(compiled(STREAM_K)(a, b), a.T @ b, equal_nan=True)


@pytest.mark.parametrize(("m", "n", "k"), [(328, 264, 200), (67, 35, 19)])
def test_pingpong_in_fp16_with_a_cluster_and_every_kind_of_epilogue_operand(device, m, n, k):
    half = functools.partial(uniform, device=device, dtype=torch.float16)
    inputs = half(k, m), half(k, n), half(m, n), uniform(m, n, device=device), half(m, 1)
    params = {"row": uniform(n, device=device), "scalar": half() + 2}
    a, b, first, second, column = (tensor.double() for tensor in inputs)
    z = a.T @ b * params["scalar"].double() / math.sqrt(k)
    exact = (z * column + params["row"] + first) * second - z
    assert error(compiled(OPERANDS)(*inputs, params=params), exact) < 2e-6


def test_every_op_matches_torch_on_ordinary_and_extreme_values(device):
    """The ops' C++ is run through the emitter's scalar function, in a plain kernel that builds in seconds."""
    source = '#include "scalar.cuh"\nusing namespace ucutlass;\n'
    rows = ""
    for row, (expression, _) in enumerate(EVERY_OP.values()):
        on_it = re.sub(r"\bx\b", "it", expression)
        text = f"ucutlass 1 input x: f32[1, 1] y = gemm(x, x) >> {on_it} return y"
        body = infer_types(ucutlass.parse(text)).of_kind(GemmStage)["y"].body
        function = epilogue_function(body, reachable([body]))
        scalars = "".join(f"{float(evaluate(encode_scalar(s), {}))}f, " for s in function.scalars)
        source += f"namespace op{row} {{ {function.code} }}\n"
        rows += (
            f"{{ float const s[] = {{{scalars}0}}; y[{row} * 256 + i] = "
            f"op{row}::Function::apply(s, x[i], 0, i); }}\n"
        )
    source += f"__global__ void all(float const* x, float* y) {{ int const i = threadIdx.x;\n{rows} }}\n"
    source += 'extern "C" int run(float* x, float* y) { all<<<1, 256>>>(x, y); return cudaGetLastError(); }'

    extreme = [0.0, -0.0, math.nan, 1e-30, 1e-6, -1e-6, 19.5, 25.0, -25.0, 80.0, -80.0, 200.0, -200.0, 1e6]
    extreme += [2.5, -0.5, 31415.926, -9.87654e7]
    x = torch.cat([torch.tensor(extreme), torch.linspace(-9, 9, 256 - len(extreme))]).to(device)
    y = torch.empty(len(EVERY_OP), 256, device=device)
    runner = open_device(torch.device(device), "sm_90a")
    library = runner.load(build_all([Source(source)], headers())[0])
    with runner.watching({"x": x}, {"y": y}, {}):
        assert library.run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr())) == 0
    for (name, (_, function)), row in zip(EVERY_OP.items(), y, strict=True):
        exact = function(x.double()).float()
        torch.testing.assert_close(
            row, exact, rtol=3e-6, atol=1e-6, equal_nan=True, msg=f"{name}: {{}}".format
        )


@pytest.mark.gpu
def test_a_call_uses_the_current_stream_and_can_be_captured(device):
    x, params, exact = linear_case(264, 520, 1608, device)
    kernel, stream, graph = compiled(LINEAR), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    held = torch.zeros_like(x)
    kernel(held, params=params)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = kernel(held, params=params)
    held.copy_(x)
    graph.replay()
    assert error(result, exact) < 1e-5


@pytest.mark.gpu
def test_offsets_pass_32_bits(device):
    x, params = uniform(2**16 + 128, 32, device=device), linear_case(1, 2**15, 32, device)[1]
    exact = F.gelu(F.linear(x[-256:].double(), params["w"].double(), params["b"].double()))
    assert error(compiled(LINEAR)(x, params=params)[-256:], exact) < 1e-5
