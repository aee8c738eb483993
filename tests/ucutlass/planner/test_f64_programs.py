"""Programs with f64: what the language refuses, and that the planner never narrows a model's f64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ucutlass
from sol.predict import predict
from ucutlass.compiler.lowering import lower
from ucutlass.errors import ProgramError
from ucutlass.gpus import GPUS
from ucutlass.language.printer import format_program
from ucutlass.planner.plan import plan_graph
from ucutlass.reference.interpreter import simulate

F64 = torch.float64
# A forward of x in f64 and y in f32, and the ops that stay with PyTorch.
CASES = {
    "pointwise": (lambda x, y: (x * 0.1 + y).exp() / 3, ()),
    "positions": (lambda x, y: (torch.arange(24, dtype=F64) * x * 0.1).exp().float(), ()),
    "sums": (lambda x, y: y.cumsum(1, dtype=F64) - x.sum(1, True), ()),
    "fills": (lambda x, y: torch.where(y > 0, torch.full_like(x, 0.1), torch.full_like(x, 0.7)), ()),
    "a narrower fill": (lambda x, y: torch.full_like(y, 0.1, dtype=torch.float16).double() + x, ()),
    "padding": (lambda x, y: F.pad(torch.cat([x, y.exp().sign()], 1), (1, 2), value=0.1), ()),
    "after a product": (lambda x, y: ((y @ y.T).double() * 0.1).floor().float(), ()),
    "before a product": (lambda x, y: ((x > 0.1).float() @ x.round().float().T).round(), ()),
    "before a pool": (lambda x, y: F.max_pool1d((x * 0.1).float(), 2), ()),
    "a step of 0.1": (lambda x, y: x + torch.arange(0, 2.35, 0.1, dtype=F64), ("aten.arange",)),
    "tanh": (lambda x, y: (x * 0.1).tanh() + 1, ("aten.tanh",)),
    "mean": (lambda x, y: x - x.mean(1, True), ("aten.mean",)),
    "matmul": (lambda x, y: x @ x.T + 0.1, ("aten.matmul",)),
    "pool": (lambda x, y: F.max_pool1d(x, 2) + 0.1, ("aten.max_pool1d",)),
    "sort": (lambda x, y: x.sort().values + 0.1, ("aten.sort",)),
    "rounded first": (lambda x, y: (y[0, 0].double() + 1e-12 > y) * x, ("aten.gt",)),
}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def planned(function, *inputs, **options):
    program = plan_graph(torch.export.export(Model(function), inputs, strict=False), **options).program
    return lower(ucutlass.parse(format_program(program)))


@pytest.mark.parametrize("name", CASES)
def test_a_model_in_f64_keeps_its_digits(name):
    (function, left), generator = CASES[name], torch.Generator().manual_seed(0)
    x, y = torch.randn(20, 24, generator=generator, dtype=F64), torch.randn(20, 24, generator=generator)
    lowered = planned(function, x, y)
    assert tuple(lowered.typed.torch_ops) == left
    torch.testing.assert_close(simulate(lowered, [x, y], {})[0], function(x, y), rtol=1e-13, atol=1e-13)


def test_decays_in_f64_are_exact_to_their_last_rounding():
    def decay(x, y):
        sums = x.cumsum(-1)
        return (sums[:, None, :] - sums[:, :, None]).masked_fill(y, -torch.inf).exp(), sums * 2

    x = -4 * torch.rand(3, 200, generator=torch.Generator().manual_seed(0))
    y = torch.ones(200, 200).tril(-1).bool()
    exact = decay(x.double(), y)
    for in_f64 in (False, True):
        results = simulate(planned(decay, x, y, decays_in_f64=in_f64), [x, y], {})
        assert [result.dtype for result in results] == [torch.float32] * 2
        assert torch.allclose(results[0].double(), exact[0], rtol=1e-7, atol=1e-30) == in_f64
        assert torch.allclose(results[1].double(), exact[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("z = map(x) >> tanh(it)", "tanh does not take f64"),
        ("z = map(x) >> it - mean(it)", "mean does not take f64"),
        ("z = map(x) >> it * (N // 0.3)", "floor_divide does not take f64"),
        ("z: f64[M, N] = map(y) >> it * 0.1", "z cannot be stored as f64"),
        ("z: f32[M, P=12] = map(x).window(2) >> amax(it)", "x is f64, which this stage cannot read"),
        ("z = gemm(y, w) >> it + x", "x is f64, which this stage cannot read"),
        ("z = gemm(y, w) >> to_f64(it)", "this stage cannot hold f64"),
    ],
)
def test_f64_is_refused_where_a_kernel_would_narrow_it(statement, message):
    signature = "ucutlass 1 input x: f64[M=20, N=24] input y: f32[M, N] input w: f32[N, N]"
    with pytest.raises(ProgramError, match=message):
        lower(ucutlass.parse(f"{signature} {statement} return z"))


def test_the_estimate_knows_how_slow_f64_is_on_a_consumer_card():
    text = "ucutlass 1 input x: f32[N=100000000] y: f32[N] = map(x) >> exp({}(it)) return y"
    ratios = {}
    for gpu in ("h100-sxm", "rtx-4090"):
        programs = (lower(ucutlass.parse(text.format(op))) for op in ("neg", "to_f64"))
        narrow, wide = (predict(each, GPUS[gpu]).stages[-1].seconds for each in programs)
        ratios[gpu] = wide / narrow
    assert ratios["h100-sxm"] < 1.1 and ratios["rtx-4090"] > 4
