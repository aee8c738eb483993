"""Map stages in f64 against PyTorch. The tolerance is so tight that one step in fp32 would miss it."""

import math

import pytest
import torch

import ucutlass
from ucutlass.language.ops import COMPARISONS, IN_F64

pytestmark = pytest.mark.kernel

# Each op's result fills one row, so that a single kernel holds them all.
STEPS = {
    "add": ("x + 0.1", lambda x, y: x + 0.1),
    "sub": ("x - y", lambda x, y: x - y),
    "mul": ("x * (0.1 / sqrt(N))", lambda x, y: x * (0.1 / math.sqrt(len(x)))),
    "div": (f"x / 3 / 1e18 * ({' * '.join('N' * 10)})", lambda x, y: x / 3 / 1e18 * len(x) ** 10),
    "to_f64": ("to_f64(y) * 0.1", lambda x, y: y.double() * 0.1),
    "min": ("min(x, y)", torch.minimum),
    "max": ("max(y, x)", torch.maximum),
    "clamp": ("clamp(x, -0.3, 0.7)", lambda x, y: x.clamp(-0.3, 0.7)),
    "pow": ("pow(x, 3)", lambda x, y: x**3),
    "where": ("where(lt(y, 0), -inf, x)", lambda x, y: torch.where(y < 0, -math.inf, x)),
    "to_f16": ("to_f16(x)", lambda x, y: x.half().double()),
    "to_bf16": ("to_bf16(x)", lambda x, y: x.bfloat16().double()),
    **{op: (f"to_f64({op}(x, 0.1))", lambda x, y, op=op: getattr(x, op)(0.1).double()) for op in COMPARISONS},
    **{
        op: (f"{op}(x)", lambda x, y, op=op: getattr(x, op)())
        for op in ("neg", "abs", "sqrt", "rsqrt", "exp", "log", "floor", "ceil", "round", "trunc")
    },
}
TRIANGLES = """ucutlass 1
input x: f64[M=512, N=1000]
input rows: i64[M, 1]
y, narrow: bf16[M, N] = map(x) >> narrow = triu(it, 1) >> tril(x[rows, :]) + narrow
return y, narrow"""
SUMS = """ucutlass 1
input x: f32[M=8, N=70001]
total = map(x).with_split(3) >> sum(to_f64(it) - amax(it))
return total"""
SCAN = """ucutlass 1
input x: f32[M=4096, N=1001]
y = map(x) >> cumsum(to_f64(it))
return y"""


def same(result, expected, name=""):
    message = f"{name}: {{}}".format
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-13, atol=1e-13, equal_nan=True, msg=message)


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)


def test_every_op_that_takes_f64(device):
    assert {*STEPS, "triu", "tril"} == set(IN_F64)
    steps = "".join(
        f" >> where(eq(position({len(STEPS)}, -2), {row}), {step}, it)"
        for row, (step, _) in enumerate(STEPS.values())
    )
    text = f"ucutlass 1 input x: f64[N=1000] input y: f32[N] z = map(x).with_vector(1){steps} return z"
    special = [math.nan, math.inf, -math.inf, 0, 0.1, 0.1 + 1e-12, 0.1 - 1e-12, 2.5, 1e10, 1e-300]
    x = torch.cat([torch.tensor(special, dtype=torch.float64), 4 * normal(57)])
    y = normal(67, dtype=torch.float32).index_fill(0, torch.tensor(20), math.nan)
    results = ucutlass.compile(text)(x.to(device), y.to(device))
    for result, (name, (_, meaning)) in zip(results, STEPS.items(), strict=True):
        same(result, meaning(x, y), name)


def test_subscripts_triangles_and_a_narrow_result(device):
    x, rows = normal(9, 36), torch.arange(9).flip(0)[:, None]
    y, narrow = ucutlass.compile(TRIANGLES)(x.to(device), rows.to(device))
    same(y, x.flip(0).tril() + x.triu(1))
    same(narrow, x.triu(1).bfloat16())


def test_sums_and_scans_keep_their_digits(device):
    x = normal(3, 2500, dtype=torch.float32) + 5
    same(ucutlass.compile(SUMS)(x.to(device)), (x.double() - x.amax(1, True)).sum(1, True))
    same(ucutlass.compile(SCAN)(x.to(device)), x.double().cumsum(1))


def test_a_model_that_is_all_float64_is_optimized(cli, write_problem, tmp_path):
    problem = write_problem(
        "return (x * 0.1).exp()", "del self.fc", "torch.rand(M, K).double()", sizes=(8, 24, 24)
    )
    run = cli("optimize", problem, "--trials", "0", "--out", tmp_path / "run", "--json")
    assert run.status == 0 and run.json["verified"] and not run.json["torch_ops"]
