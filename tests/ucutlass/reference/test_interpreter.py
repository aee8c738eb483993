"""The interpreter against closed forms, and the simulation of rounding against known sizes of error."""

import math

import pytest
import torch

import ucutlass
from ucutlass.codegen.template import Rounding
from ucutlass.compiler.lowering import lower
from ucutlass.compiler.targets import for_gpu
from ucutlass.gpus import find_gpu
from ucutlass.language.ops import OPS
from ucutlass.reference.interpreter import simulate
from ucutlass.reference.rounding import multiply_rounded


def softplus(x):
    return math.log1p(math.exp(x))


def unit(x):
    return min(max(x / 6 + 0.5, 0), 1)


CLOSED_FORMS = {
    "add": ("it + 2", lambda x: x + 2),
    "sub": ("2 - it", lambda x: 2 - x),
    "mul": ("it * K", lambda x: x),
    "div": ("3 / it", lambda x: 3 / x),
    "neg": ("-it", lambda x: -x),
    "min": ("min(it, 0.5)", lambda x: min(x, 0.5)),
    "max": ("max(it, 0.5)", lambda x: max(x, 0.5)),
    "clamp": ("clamp(it, -1, 2)", lambda x: min(max(x, -1), 2)),
    "abs": ("abs(it)", abs),
    "pow": ("pow(1.5, it)", lambda x: 1.5**x),
    "sqrt": ("sqrt(it + 5)", lambda x: math.sqrt(x + 5)),
    "rsqrt": ("rsqrt(it + 5)", lambda x: (x + 5) ** -0.5),
    "log": ("log(it + 5)", lambda x: math.log(x + 5)),
    "log1p": ("log1p(it + 4)", lambda x: math.log(x + 5)),
    "exp": ("exp(it)", math.exp),
    "expm1": ("expm1(it)", math.expm1),
    "erf": ("erf(it)", math.erf),
    **{op: (f"{op}(it)", getattr(math, op)) for op in ("sin", "cos", "floor", "ceil", "trunc")},
    "round": ("round(it)", round),
    "relu": ("relu(it)", lambda x: max(x, 0)),
    "leaky_relu": ("leaky_relu(it)", lambda x: max(x, 0.01 * x)),
    "sigmoid": ("sigmoid(it)", lambda x: 1 / (1 + math.exp(-x))),
    "tanh": ("tanh(it)", math.tanh),
    "gelu": ("gelu(it)", lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2)))),
    "gelu_tanh": (
        "gelu_tanh(it)",
        lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "silu": ("silu(it)", lambda x: x / (1 + math.exp(-x))),
    "mish": ("mish(it)", lambda x: x * math.tanh(softplus(x))),
    "hardswish": ("hardswish(it)", lambda x: x * unit(x)),
    "hardsigmoid": ("hardsigmoid(it)", unit),
    "hardtanh": ("hardtanh(it)", lambda x: min(max(x, -1), 1)),
    "softplus": ("softplus(it, 2, 5)", lambda x: x if 2 * x > 5 else softplus(2 * x) / 2),
    "elu": ("elu(it, 0.5)", lambda x: x if x > 0 else 0.5 * math.expm1(x)),
    "selu": ("selu(it)", lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * math.expm1(x))),
    "lt": ("lt(it, 0.75)", lambda x: x < 0.75),
    "le": ("le(it, 0.75)", lambda x: x <= 0.75),
    "gt": ("gt(it, 0.75)", lambda x: x > 0.75),
    "ge": ("ge(it, 0.75)", lambda x: x >= 0.75),
    "eq": ("eq(it, 0.75)", lambda x: x == 0.75),
    "ne": ("ne(it, 0.75)", lambda x: x != 0.75),
    "log2": ("log2(abs(it))", lambda x: math.log2(abs(x))),
    "log10": ("log10(abs(it))", lambda x: math.log10(abs(x))),
    "exp2": ("exp2(it)", lambda x: 2**x),
    # In float64, a cast rounds nothing.
    "to_f16": ("to_f16(it / 3)", lambda x: x / 3),
    "to_bf16": ("to_bf16(it / 3)", lambda x: x / 3),
    "to_f64": ("to_f64(it) / 3", lambda x: x / 3),
    "to_e4m3": ("to_e4m3(it * 1.01)", lambda x: x),
    "to_e8m0": ("to_e8m0(it)", lambda x: 2 ** math.floor(math.log2(abs(x) * 4 / 3))),
    "floor_divide": ("it // 0.4", lambda x: x // 0.4),
    "remainder": ("it % -0.375", lambda x: x % -0.375),
    "fmod": ("fmod(it, 0.375)", lambda x: math.fmod(x, 0.375)),
    "to_i8": ("to_i8(it * 100)", lambda x: (int(x * 100) + 128) % 256 - 128),
    "to_u8": ("to_u8(it * 100)", lambda x: int(x * 100) % 256),
    "to_i16": ("to_i16(it * 10000)", lambda x: (int(x * 10000) + 2**15) % 2**16 - 2**15),
    "to_i32": ("to_i32(to_i64(it) * 1073741824)", lambda x: (int(x) * 2**30 + 2**31) % 2**32 - 2**31),
    "to_i64": ("to_i64(it)", int),
    "and": ("and(to_i64(it), 6)", lambda x: int(x) & 6),
    "or": ("or(to_i64(it), 6)", lambda x: int(x) | 6),
    "xor": ("xor(to_i64(it), 6)", lambda x: int(x) ^ 6),
    "not": ("not(to_i64(it)) + not(gt(it, 0))", lambda x: ~int(x) + (x <= 0)),
    "shift_left": ("shift_left(to_i64(it), 3)", lambda x: int(x) << 3),
    "shift_right": ("shift_right(to_i64(it), 1)", lambda x: int(x) >> 1),
    # Philox2x32-10 gives 0xff1dae59 for the key 0 and the counter 0, which is 0.9965 of the range.
    "keeps": ("keeps(0, to_i64(it) * 0, 0.996) + 2 * keeps(0, to_i64(it) * 0, 0.997)", lambda x: 1),
    "draw_uniform": ("draw_uniform(0, to_i64(it) * 0)", lambda x: 0xFF1DAE / 2**24),
    # Its second word is 0x6cd10df2.
    "draw_normal": (
        "draw_normal(0, to_i64(it) * 0)",
        lambda x: (
            math.sqrt(-2 * math.log((0xFF1DAE59 + 0.5) / 2**32)) * math.cos(math.tau * 0x6CD10DF2 / 2**32)
        ),
    ),
    "checked": ("checked(to_i64(it))", int),
    "where": ("where(it - 0.75, it, 9)", lambda x: 9 if x == 0.75 else x),
    # The points rise down one column, and the third is -0.25.
    "triu": ("triu(it, -2)", lambda x: x * (x <= -0.25)),
    "tril": ("tril(it, -2)", lambda x: x * (x >= -0.25)),
}


@pytest.mark.parametrize("op", OPS)
def test_each_op_means_its_closed_form(op):
    expression, function = CLOSED_FORMS[op]
    points = [-4.0, -1.5, -0.25, 0.75, 2.25, 4.0]
    head = "map(x)" if op == "to_f64" else "gemm(x, w)"
    text = f"ucutlass 1 input x: f32[M=6, K=1] input w: f32[K, 1] y = {head} >> {expression} return y"
    result = ucutlass.interpret(text, torch.tensor(points)[:, None], torch.ones(1, 1))
    assert result.flatten().tolist() == pytest.approx([float(function(x)) for x in points], rel=1e-12)


def test_stages_broadcasts_and_leftover_ops_run_at_any_size():
    text = """ucutlass 1
    input x: f32[B=8, M=512, K=1024]
    input gain: f32[B, M, 1]
    param w: f32[N=4096, K]
    param bias: f32[N]
    h = gemm(x, w.T) >> z = it + bias >> it * gain >> it / sqrt(K) + z
    p: f32[B, M, N] = aten.softmax.int(h, -1)
    y = gemm(p, w) >> it + x
    return y, h"""
    x, gain, w, bias = torch.randn(2, 3, 5), torch.randn(2, 3, 1), torch.randn(7, 5), torch.randn(7)
    y, h = ucutlass.interpret(text, x, gain, params={"w": w, "bias": bias})
    z = x.double() @ w.double().T + bias
    torch.testing.assert_close(h, z * gain / math.sqrt(5) + z)
    torch.testing.assert_close(y, h.softmax(-1) @ w.double() + x)
    with pytest.raises(ucutlass.InputError, match=r"gain has shape \[3, 2, 1\]"):
        ucutlass.interpret(text, x, gain.transpose(0, 1), params={"w": w, "bias": bias})


def simulated_error(options, k, draw, gpu="h100-sxm"):
    text = f"ucutlass 1 input a: f32[M=8, K={k}] input b: f32[K, N=8] y = gemm(a, b){options} return y"
    torch.manual_seed(0)
    a, b = draw(8, k), draw(k, 8)
    (result,) = simulate(lower(for_gpu(ucutlass.parse(text), find_gpu(gpu))), [a, b], {})
    exact = a.double() @ b.double()
    return ((result - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("mode", "error"), [("bf16x3", 4.5e-6), ("tf32", 3e-4), ("fp16", 3e-4), ("bf16", 2.4e-3)]
)
def test_each_mode_is_simulated_with_its_known_error(mode, error):
    assert simulated_error(f".with_precision({mode})", 512, torch.randn) == pytest.approx(error, rel=0.35)


def test_each_matrix_of_a_batch_is_rounded_as_it_is_alone():
    a, b = torch.randn(70, 8, 600), torch.randn(70, 600, 24)
    rounding = Rounding("bf16x3", kept_bits=25, block=16, promotion=256)
    alone = torch.stack([multiply_rounded(*pair, rounding) for pair in zip(a, b, strict=True)])
    torch.testing.assert_close(multiply_rounded(a, b, rounding), alone, rtol=3e-7, atol=1e-6)


def test_a_long_positive_sum_needs_promotion():
    assert simulated_error(".with_schedule(pingpong).with_promotion(0)", 2**17, torch.rand) > 3e-4
    assert simulated_error(".with_schedule(pingpong)", 2**17, torch.rand) < 5e-6
    assert simulated_error("", 2**17, torch.rand) < 1e-5


@pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm"])
@pytest.mark.parametrize("k", [2048, 4096, 8192, 16384, 2**17])
def test_the_default_promotion_keeps_tf32_within_fp32s_tolerance_on_values_of_one_sign(gpu, k):
    assert simulated_error(".with_precision(tf32)", k, torch.rand, gpu) < 4e-5
