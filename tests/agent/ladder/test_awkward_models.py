"""Models that write to caches, index tables, have odd names, are long, or read their inputs' values."""

import inspect
import runpy
import sys

import pytest
import torch

from agent import ladder
from agent.export import export
from agent.planning import plan
from agent.workload import Workload
from kernelbench_tasks.loading import meta
from kernelbench_tasks.problem import load_problem
from ucutlass.errors import InputError, ProgramError
from ucutlass.language.parser import parse
from ucutlass.language.printer import format_program
from ucutlass.planner.plan import plan_graph

SMALL = (8, 24, 24)
CACHE = {"inputs": "torch.rand(M, K), torch.rand(M, 12, N), torch.tensor([9])", "arguments": "x, cache, at"}
RELATIVE = "at = torch.arange(len(x), device=x.device)\nfar = at[:, None] - at + 599\n"
NAMES = ("layer-1", "layer_1", 'a "b" #(\\', "T", "with_bias")
CASES = {
    "a cache as an argument": ("cache.index_copy_(1, at, self.fc(x)[:, None])\nreturn cache.sum(1)", CACHE),
    "a cache written through a view": ("cache[:, 3] += self.fc(x)\nreturn cache * 2", CACHE),
    "a cache as a buffer": (
        "self.seen[0] += self.fc(x).sum(0)\nreturn self.seen * 2",
        {"init": "self.register_buffer('seen', torch.ones(3, out_features))"},
    ),
    "a recurrent layer": ("return self.fc(self.rnn(x)[0])", {"init": "self.rnn = nn.LSTM(24, 24)"}),
    "a table of distances": (
        RELATIVE + "return (self.table(far)[..., 0] + x[:, :1]).softmax(-1)",
        {"init": "self.table = nn.Embedding(1199, 1)", "sizes": (600, 24, 24)},
    ),
    "a padded vocabulary": (
        "return self.table[x].tanh()",
        {
            "init": "self.table = nn.Parameter(torch.randn(5056, in_features))",
            "inputs": "torch.randint(0, 5000, (M,))",
            "sizes": (8, 96, 24),
        },
    ),
    "a list index": ("return x[:, [2, 1, -1]].relu()", {}),
    "other lists as indices": (
        "y = x * 2\ny[[1, 2], [3, 4]] = 0\nreturn y[range(3)][[True, False, True]], y[:, [[0, 1], [5, 5]]]",
        {},
    ),
    "a long list that follows a size": ("return x[:, [*range(K)][::-1]] * 2", {"sizes": (512, 300, 8)}),
    "tensors that are spelled out": (
        "return x[:, :2] * x.new_tensor([1, 2]) * torch.tensor([[[3]]] * 70)",
        {},
    ),
    "odd names": (
        "return self.aten(x) * self.self(x) * sum(layer(x) for layer in self.layers.values())",
        {
            "init": f"self.layers = nn.ModuleDict({{name: nn.PReLU() for name in {NAMES!r}}})\n"
            "self.aten, self.self = nn.PReLU(), nn.PReLU()"
        },
    ),
    "the least int64": ("return x.masked_fill(x > 3, -(2**63))", {"inputs": "torch.randint(9, (M, K))"}),
    "a string argument": (
        "return x * len(how)",
        {"inputs": "torch.rand(M, K), '#(\"'", "arguments": "x, how"},
    ),
    "a scale that is read": (
        "return self.fc(x * scale)",
        {"inputs": "(x := torch.randn(M, K)), torch.tensor(1 / x.max().item())", "arguments": "x, scale"},
    ),
    "a length that is read": (
        "return x.tanh()",
        {"inputs": "torch.rand(sum(torch.randint(5, 9, (M,)).tolist()), K)"},
    ),
}


@pytest.fixture
def workload_of(write_problem):
    return lambda forward, **options: Workload(
        load_problem(write_problem(forward, **{"sizes": SMALL} | options))
    )


@pytest.mark.wide
@pytest.mark.parametrize("case", CASES)
def test_the_plan_equals_the_model(workload_of, no_compiler, case):
    workload = workload_of(CASES[case][0], **CASES[case][1])
    planned = plan(workload)
    verdict = ladder.check(format_program(planned.program), workload, "equivalent")
    assert verdict.failure is None and planned.launches


def test_a_wrong_list_is_refused(workload_of, no_compiler):
    workload = workload_of(CASES["a list index"][0])
    text = format_program(plan(workload).program).replace("[2, 1, -1]", "[1, 2, -1]")
    assert ladder.check(text, workload, "equivalent").failure.stage == "equivalent"


@pytest.mark.parametrize(
    ("step", "stages"),
    [("x.tanh() * 0.9", 2), ("x.mul_(0.9)", 1), ("x.atan() * 0.9", 121)],
    ids=["fused", "in place", "many stages"],
)
def test_a_chain_longer_than_pythons_stack_is_planned(workload_of, step, stages):
    graph = workload_of(f"x = x * 2\nfor _ in range(120):\n    x = {step}\nreturn x").graph
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        assert len(plan_graph(graph).program.stages) == stages
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.parametrize(
    "number", ["9223372036854775808", "1 - 9223372036854775808", "--9223372036854775808"]
)
def test_two_to_the_63_is_a_number_only_as_a_negative(number):
    with pytest.raises(ProgramError, match="below 2"):
        parse(f"ucutlass 1\ninput x: i64[4]\ny = map(x) >> max(it, {number})\nreturn y")


def test_a_float_that_is_read_costs_no_memory_and_a_size_has_a_limit(workload_of, monkeypatch):
    monkeypatch.setattr(meta, "MOST_DRAWN", 100)
    scaled = workload_of("return x * 2", inputs="(x := torch.randn(M, K)) / float(x.abs().max())")
    assert scaled.problem.inputs()[0].abs().max() == 1 and scaled.sampled_values["x"].abs().max() == 1
    with pytest.raises(InputError, match="draws more than 100 elements"):
        workload_of("return x * 2", inputs="torch.rand(int(torch.rand(M, K).sum()))")


def test_a_python_argument_that_is_read_from_a_draw_is_refused_with_the_fix(workload_of):
    workload = workload_of(
        "return x * top", inputs="(x := torch.rand(M, K)), x.max().item()", arguments="x, top"
    )
    with pytest.raises(InputError, match=r"another top in each draw[\s\S]*as a tensor"):
        ladder.check(format_program(workload.draft), workload, "legal")


@pytest.fixture
def called_with_floats(workload_of, tmp_path, device):
    """Gives the model, its export and their inputs, which are cast as KernelBench's harness casts them."""

    def models(forward, second):
        workload = workload_of(f"return {forward}", inputs=f"torch.rand(M, K), {second}", arguments="x, y")
        ours = runpy.run_path(str(export(plan(workload), workload, tmp_path / "out")))["ModelNew"]
        given = workload.problem.inputs(device)
        both = workload.problem.model(device), workload.problem.model(device, cls=ours)
        return *both, given, [tensor.float() for tensor in given]

    return models


@pytest.mark.wide
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("forward", "second"),
    [("(x * y).cumsum(1)", "torch.rand(M, K) > 0.5"), ("x[y.long()] * 2", "torch.randint(M, (5,))")],
    ids=["a mask", "indices"],
)
def test_integer_inputs_may_come_as_floats(called_with_floats, forward, second):
    reference, ours, given, floats = called_with_floats(forward, second)
    for inputs in (given, floats, [floats[0], floats[1] / 2], given):
        torch.testing.assert_close(ours(*inputs), reference(*inputs))


@pytest.mark.parametrize(
    ("forward", "second"),
    [("F.cross_entropy(x, y)", "torch.randint(K, (M,))"), ("x * (y + y)", "torch.rand(M, K) > 0.5")],
    ids=["the model fails", "the model computes something else"],
)
def test_floats_are_refused_where_the_program_does_not_hold_for_them(called_with_floats, forward, second):
    _, ours, _, floats = called_with_floats(forward, second)
    with pytest.raises(RuntimeError, match=r"y\d? is torch\.float32, but the kernels were made for"):
        ours(*floats)


@pytest.mark.parametrize("order", ["x.sort(-1, True)[1]", "x.argsort()"])
def test_the_open_order_of_equal_elements_is_not_held_against_a_sort(write_problem, order):
    workload = Workload(
        load_problem(write_problem(f"return x.cumsum(1).gather(1, {order})", sizes=(3, 600, 8)))
    )
    assert ladder.check(format_program(plan(workload).program), workload, "equivalent").failure is None
